//! `resolve`: bring outside edits into an attempt.

use std::path::PathBuf;

use overlay_run::{ErrorKind, Resolution, ResolveOptions, Side};

use crate::cli::context::{Global, Which};
use crate::cli::output::{self, Failure, GREEN, RED, count, headline, hint_line};
use crate::cli::summary;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Take this side, whole, of each path that does not merge
    #[arg(long, value_name = "SIDE")]
    take: Option<Take>,
    /// If the attempt is live, end the commands that are still running in it
    #[arg(long)]
    stop: bool,
    /// Take that side only at these paths or globs
    #[arg(last = true, value_name = "PATH", requires = "take")]
    paths: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Take {
    Attempt,
    Tree,
}

pub fn run(global: &Global, args: Args) -> Result<i32, Failure> {
    let tree = global.open_tree()?;
    let name = args.which.resolve(&tree)?;
    let mut options = ResolveOptions::default();
    options.take = args.take.map(|take| if matches!(take, Take::Attempt) { Side::Attempt } else { Side::Tree });
    (options.paths, options.stop) = (args.paths, args.stop);
    let Resolution { merged, taken, marked, undecided, warnings, .. } = tree.resolve(&name, &options)?;
    let left = marked.len() + undecided.len();
    if left == 0 && global.quiet {
        return Ok(0);
    }
    let mut text = headline(&match left {
        0 => format!("{name} has no conflict now. The tree is untouched."),
        _ => format!("{name} has {} left. The tree is untouched.", count(left, "conflict")),
    });
    let side = if options.take == Some(Side::Tree) { "took the tree's" } else { "took the attempt's" };
    for (style, label, paths) in [(GREEN, "merged", &merged), (GREEN, side, &taken), (RED, "markers", &marked)] {
        text.extend(paths.iter().map(|path| format!("  {style}{label}:{style:#} {}\n", output::path(path))));
    }
    text.extend(
        undecided.iter().map(|(path, why)| format!("  {RED}conflict:{RED:#} {} ({why})\n", output::path(path))),
    );
    let hints = [
        (!marked.is_empty())
            .then(|| format!("mend the markers with `overlay-run shell {name}` or `exec`, then commit")),
        (!undecided.is_empty())
            .then(|| format!("choose with `overlay-run resolve {name} --take attempt -- PATH`, or `--take tree`")),
        (options.take == Some(Side::Tree) && !taken.is_empty()).then(|| summary::restore_hint(&name, true)),
    ];
    text += &summary::note_lines(&warnings);
    text.extend(hints.iter().map(|hint| hint_line(hint.as_deref())));
    output::say(&text);
    Ok(if left == 0 { 0 } else { ErrorKind::Conflict.exit_code() })
}
