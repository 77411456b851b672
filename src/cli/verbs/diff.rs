//! `diff`: a kept attempt as a patch.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;

use anstyle::Style;
use overlay_run::FileDiff;

use crate::cli::args::{Global, Which};
use crate::cli::output::{self, BOLD, CYAN, Failure, GREEN, RED, count, escape, table};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Count the lines added and removed in each file instead
    #[arg(long)]
    stat: bool,
    /// Show only the changes at or beneath these paths
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let tree = global.open_tree()?;
    let view = tree.view(&args.which.resolve(&tree)?)?;
    let files = view.diff(&args.paths)?;
    if args.stat { output::print(&stat(files)?) } else { show(files) }
}

/// Prints the patch: exactly for a program, and made safe and coloured for a terminal.
pub fn show(files: impl Iterator<Item = overlay_run::Result<FileDiff>>) -> Result<i32, Failure> {
    let coloured = anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never;
    let for_a_person = coloured || io::stdout().is_terminal();
    let mut out = BufWriter::new(io::stdout().lock());
    for file in files {
        let patch = file?.patch;
        let patch = if for_a_person { readable(&patch, coloured).into_bytes() } else { patch };
        if let Err(error) = out.write_all(&patch) {
            return output::printed(Err(error));
        }
    }
    output::printed(out.flush())
}

fn readable(patch: &[u8], coloured: bool) -> String {
    let (mut text, mut in_header, mut in_binary) = (String::new(), true, false);
    for line in patch.strip_suffix(b"\n").unwrap_or(patch).split(|&byte| byte == b'\n') {
        if line.starts_with(b"diff --git ") {
            (in_header, in_binary) = (true, false);
        }
        in_header &= !line.starts_with(b"@@");
        let style = match line.first() {
            _ if in_binary => continue,
            _ if !coloured => Style::new(),
            _ if in_header => BOLD,
            Some(b'@') => CYAN,
            Some(b'+') => GREEN,
            Some(b'-') => RED,
            _ => Style::new(),
        };
        in_binary = in_header && line == b"GIT binary patch";
        let cells: Vec<_> = line.split(|&byte| byte == b'\t').map(escape).collect();
        text += &format!("{style}{}{style:#}\n", cells.join("\t"));
    }
    text
}

fn stat(files: impl Iterator<Item = overlay_run::Result<FileDiff>>) -> overlay_run::Result<String> {
    const WIDEST_BAR: usize = 40;
    let files = files.map(|file| file.map(|mut file| (std::mem::take(&mut file.patch), file).1));
    let files = files.collect::<overlay_run::Result<Vec<_>>>()?;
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
