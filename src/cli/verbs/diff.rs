//! `diff`: an attempt as a patch.

use std::io::Write;
use std::path::PathBuf;

use anstyle::Style;
use overlay_run::{AttemptView, Comparison, FileDiff, KeptView};

use super::show;
use crate::cli::context::{Global, Which};
use crate::cli::output::{self, Failure, GREEN, RED, count, table};
use crate::cli::{pager, patch};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Count the lines added and removed in each file instead
    #[arg(long)]
    stat: bool,
    /// Print only the path of each changed file
    #[arg(long, conflicts_with = "stat")]
    name_only: bool,
    /// With --name-only, end each path with NUL, and print it exactly
    #[arg(short = 'z', long, requires = "name_only")]
    null: bool,
    /// Start from this run or checkpoint; 0 is the start of the attempt
    #[arg(long, value_name = "N")]
    from: Option<usize>,
    /// End at this run or checkpoint [default: now]
    #[arg(long, value_name = "M")]
    to: Option<usize>,
    /// Show only the changes at or beneath these paths or globs
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let tree = global.open_tree()?;
    let name = args.which.resolve(&tree)?;
    let mut source = if args.from.or(args.to).is_some() {
        Source::Comparison(tree.compare(&name, args.from.unwrap_or(0), args.to)?.into())
    } else if let Some(view) = show::unless_kept(global, &tree, &name)? {
        Source::Any(view.into())
    } else {
        Source::Kept(tree.view(&name)?.into())
    };
    let mut unseen =
        Vec::from_iter(args.paths.iter().map(|path| (path, std::path::absolute(path).unwrap_or_default())));
    let files = source.diff(&args.paths)?.inspect(|file| {
        let paths = file.iter().map(|file| tree.path().join(&file.path));
        paths.for_each(|path| unseen.retain(|(_, given)| !path.starts_with(given)));
    });
    let status = if args.name_only {
        names(files, args.null)?
    } else if args.stat {
        output::print(&stat(files)?)?
    } else {
        pager::page(&tree, |out| patch::write(out, files))?
    };
    for (path, _) in unseen {
        if source.diff(std::slice::from_ref(path))?.next().is_none() {
            output::say(&output::headline(&format!("{name} has no change at {}.", path.display())));
        }
    }
    Ok(status)
}

enum Source {
    Comparison(Box<Comparison>),
    Any(Box<AttemptView>),
    Kept(Box<KeptView>),
}

impl Source {
    fn diff(
        &mut self,
        paths: &[PathBuf],
    ) -> overlay_run::Result<Box<dyn Iterator<Item = overlay_run::Result<FileDiff>> + '_>> {
        Ok(match self {
            Self::Comparison(states) => Box::new(states.diff(paths)?),
            Self::Any(view) => Box::new(view.diff(paths)?),
            Self::Kept(view) => Box::new(view.diff(paths)?),
        })
    }
}

fn names(files: impl Iterator<Item = overlay_run::Result<FileDiff>>, is_exact: bool) -> Result<i32, Failure> {
    let mut text = Vec::new();
    for file in files {
        let path = file?.path;
        match is_exact {
            true => text.extend([path.as_os_str().as_encoded_bytes(), b"\0"].concat()),
            false => text.extend((output::path(&path) + "\n").into_bytes()),
        }
    }
    output::printed(std::io::stdout().write_all(&text).and_then(|()| std::io::stdout().flush()))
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
