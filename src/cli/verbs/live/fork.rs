//! `fork`: make a kept attempt from the state of another.

use overlay_run::ForkOptions;

use crate::cli::context::Global;
use crate::cli::output::Failure;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The attempt to begin from; it may be kept, running or live
    name: String,
    /// The name of the new attempt
    new: String,
    /// Begin as NAME was at this run or checkpoint [default: as it is now]
    #[arg(long, value_name = "N")]
    at: Option<usize>,
}

pub fn run(global: &Global, Args { name, new, at }: Args) -> Result<i32, Failure> {
    let mut options = ForkOptions::default();
    options.at = at;
    global.open_tree()?.fork(&name, &new, &options)?;
    let at = at.map(|number| format!(" at number {number}")).unwrap_or_default();
    global.tell(&format!("forked {name}{at}, and kept that as {new}."));
    Ok(0)
}
