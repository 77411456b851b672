//! `rollback`: move a kept attempt, its later runs or some of its changes to the trash.

use std::path::PathBuf;

use overlay_run::RollbackOptions;

use crate::cli::context::{Global, Which};
use crate::cli::output::{self, Failure, count, hint_line};
use crate::cli::summary;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Return the attempt to its run or checkpoint N; a live one stays live
    #[arg(long, value_name = "N")]
    to: Option<usize>,
    /// Discard it even if it is damaged, or was kept by a newer overlay-run
    #[arg(long, conflicts_with = "to")]
    force: bool,
    /// Delete it at once instead of moving it to the trash
    #[arg(long)]
    no_trash: bool,
    /// If the attempt is live, end the commands that are still running in it
    #[arg(long)]
    stop: bool,
    /// Take only the changes at or beneath these paths or globs out of the attempt, which stays
    #[arg(last = true, value_name = "PATH", conflicts_with_all = ["to", "force"])]
    paths: Vec<PathBuf>,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let tree = global.open_tree()?;
    let name = args.which.resolve(&tree)?;
    let mut options = RollbackOptions::default();
    (options.to, options.force, options.no_trash) = (args.to, args.force, args.no_trash);
    (options.stop, options.paths) = (args.stop, args.paths.clone());
    let rolled_back = tree.roll_back(&name, &options)?;
    global.tell(&match args.to {
        Some(number) => format!("returned {name} to its run or checkpoint {number}. The tree is untouched."),
        None if !args.paths.is_empty() => {
            format!("took {} out of {name}. The tree is untouched.", count(rolled_back.paths.len(), "change"))
        }
        None => format!("discarded {name}. The tree is untouched."),
    });
    let named = if global.verbose { usize::MAX } else { summary::SHORT };
    for path in rolled_back.paths.iter().take(named).filter(|_| !global.quiet) {
        output::say(&format!("  {}\n", output::path(path)));
    }
    output::say(&summary::note_lines(&rolled_back.warnings));
    if !global.quiet {
        let hint =
            rolled_back.in_trash.then(|| summary::restore_hint(&name, args.to.is_some() || !args.paths.is_empty()));
        output::say(&hint_line(hint.as_deref()));
    }
    Ok(0)
}
