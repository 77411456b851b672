//! `checkpoint`: record the present state of an attempt.

use crate::cli::context::{Global, Which};
use crate::cli::output::{self, Failure};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The attempt [default: the one that this runs in, or else the only one]
    name: Option<String>,
    /// A label, which `show` lists
    #[arg(short, long, value_name = "LABEL")]
    message: Option<String>,
}

pub fn run(global: &Global, Args { name, message }: Args) -> Result<i32, Failure> {
    let number = match overlay_run::checkpoint_from_inside(name.as_deref(), message.as_deref())? {
        Some(number) => number,
        None => {
            let tree = global.open_tree()?;
            tree.checkpoint(&Which { name }.resolve_or_running(&tree)?, message.as_deref())?
        }
    };
    output::print(&format!("{number}\n"))
}
