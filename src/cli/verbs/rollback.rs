//! `rollback`: discard a kept attempt, or its later runs.

use crate::cli::context::{Global, Which};
use crate::cli::output::Failure;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Keep the attempt, as it was at the end of its Nth run
    #[arg(long, value_name = "N")]
    to: Option<usize>,
    /// Discard it even if it is damaged, or was kept by a newer overlay-run
    #[arg(long, conflicts_with = "to")]
    force: bool,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let tree = global.open_tree()?;
    let name = args.which.resolve(&tree)?;
    if let Some(run) = args.to {
        tree.rewind(&name, run)?;
        global.tell(&format!("returned {name} to the end of run {run}. The tree is untouched."));
        return Ok(0);
    }
    if !args.force {
        tree.view(&name)?;
    }
    tree.discard(&name)?;
    global.tell(&format!("discarded {name}. The tree is untouched."));
    Ok(0)
}
