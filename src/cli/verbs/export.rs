//! `export`: write a kept attempt as a git commit on a new branch.

use crate::cli::context::{GitCalls, Global, Which};
use crate::cli::output::{self, Failure};
use crate::cli::values;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// The branch to make
    #[arg(long)]
    branch: String,
    /// The git commit's message [default: one that names the attempt]
    #[arg(short, long, value_parser = values::message)]
    message: Option<String>,
    #[command(flatten)]
    git: GitCalls,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let tree = global.open_tree()?;
    let name = args.which.resolve(&tree)?;
    let options = args.git.options(name.clone());
    let _signals = overlay_run::forward_signals(&options.control)?;
    let message = args.message.clone().unwrap_or_else(|| format!("Export the attempt {name}"));
    let commit = tree.open(&options)?.export(&args.branch, &message)?;
    global.tell(&format!("exported {name} to the branch {}. It stays kept, and the tree is untouched.", args.branch));
    output::print(&format!("{commit}\n"))
}
