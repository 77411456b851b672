//! `diff`: an attempt as a patch.

use std::path::PathBuf;

use anstyle::Style;
use overlay_run::FileDiff;

use super::show;
use crate::cli::context::{Global, Which};
use crate::cli::output::{self, Failure, GREEN, RED, count, table};
use crate::cli::patch;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Count the lines added and removed in each file instead
    #[arg(long)]
    stat: bool,
    /// Start from this run or checkpoint; 0 is the start of the attempt
    #[arg(long, value_name = "N")]
    from: Option<usize>,
    /// End at this run or checkpoint [default: now]
    #[arg(long, value_name = "M")]
    to: Option<usize>,
    /// Show only the changes at or beneath these paths
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let tree = global.open_tree()?;
    let name = args.which.resolve(&tree)?;
    if args.from.or(args.to).is_some() {
        return print(args, tree.compare(&name, args.from.unwrap_or(0), args.to)?.diff(&args.paths)?);
    }
    match show::unless_kept(global, &tree, &name)? {
        Some(mut view) => print(args, view.diff(&args.paths)?),
        None => print(args, tree.view(&name)?.diff(&args.paths)?),
    }
}

fn print(args: &Args, files: impl Iterator<Item = overlay_run::Result<FileDiff>>) -> Result<i32, Failure> {
    if args.stat { output::print(&stat(files)?) } else { patch::show(files) }
}

fn stat(files: impl Iterator<Item = overlay_run::Result<FileDiff>>) -> overlay_run::Result<String> {
    const WIDEST_BAR: usize = 40;
    let files = files.map(|file| file.map(|mut file| (std::mem::take(&mut file.patch), file).1));
    let files = files.collect::<overlay_run::Result<Vec<_>>>()?;
    files.iter().for_each(patch::warn_of_damage);
    let most = files.iter().map(|file| file.added + file.removed).max().unwrap_or(0).max(WIDEST_BAR);
    let bar = |mark: &str, lines: usize| mark.repeat((lines * WIDEST_BAR).div_ceil(most));
    let rows = files.iter().map(|file| {
        let from = file.from.as_deref().map(|from| format!("{} => ", output::path(from))).unwrap_or_default();
        let size = if file.binary { "| Bin".into() } else { format!("| {}", file.added + file.removed) };
        let (plus, minus) = (bar("+", file.added), bar("-", file.removed));
        let bar = if file.added + file.removed == 0 {
            String::new()
        } else {
            format!("{GREEN}{plus}{GREEN:#}{RED}{minus}{RED:#}")
        };
        [from + &output::path(&file.path), size, bar].map(|cell| (Style::new(), cell)).to_vec()
    });
    let [added, removed] = [files.iter().map(|file| file.added).sum(), files.iter().map(|file| file.removed).sum()];
    let totals = [count(files.len(), "file"), count(added, "insertion"), count(removed, "deletion")];
    Ok(format!("{} {} changed, {}(+), {}(-)\n", table(" ", &Vec::from_iter(rows)), totals[0], totals[1], totals[2]))
}
