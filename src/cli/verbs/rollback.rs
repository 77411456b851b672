//! `rollback`: move a kept attempt, or its later runs, to the trash.

use overlay_run::RollbackOptions;

use crate::cli::context::{Global, Which};
use crate::cli::output::{self, Failure, hint_line};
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
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let tree = global.open_tree()?;
    let name = args.which.resolve(&tree)?;
    let mut options = RollbackOptions::default();
    (options.to, options.force, options.no_trash) = (args.to, args.force, args.no_trash);
    options.stop = args.stop;
    let rolled_back = tree.roll_back(&name, &options)?;
    global.tell(&match args.to {
        Some(number) => format!("returned {name} to its run or checkpoint {number}. The tree is untouched."),
        None => format!("discarded {name}. The tree is untouched."),
    });
    output::say(&summary::note_lines(&rolled_back.warnings));
    if !global.quiet {
        let hint = rolled_back.in_trash.then(|| summary::restore_hint(&name, args.to.is_some()));
        output::say(&hint_line(hint.as_deref()));
    }
    Ok(0)
}
