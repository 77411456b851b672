//! `recover`: finish an interrupted commit.

use crate::cli::context::Global;
use crate::cli::output::{self, Failure};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print JSON: what was done, or null
    #[arg(long)]
    json: bool,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    match global.find_tree()?.recover()? {
        recovery if args.json => return output::print_json(&recovery),
        Some(recovery) => output::say(&output::headline(&format!("{recovery}."))),
        None => global.tell("no commit was interrupted."),
    }
    Ok(0)
}
