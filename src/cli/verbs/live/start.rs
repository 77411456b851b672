//! `start`: make a new or kept attempt live.

use std::path::PathBuf;

use overlay_run::StartOptions;

use crate::cli::context::Global;
use crate::cli::output::{self, Failure};
use crate::cli::run_options::StepOptions;
use crate::cli::summary;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The attempt to continue or begin [default: a new one]
    name: Option<String>,
    /// Also mount the attempt at this empty or new directory, for an editor
    #[arg(long, value_name = "DIR")]
    mount: Option<PathBuf>,
    /// Refuse to commit a change to a matching path; gitignore syntax; repeatable
    #[arg(long, value_name = "GLOB")]
    protect: Vec<String>,
    /// Refuse to commit the loss of an untracked file, unless it is in an ignored directory
    #[arg(long)]
    protect_untracked: bool,
    #[command(flatten)]
    steps: StepOptions,
}

pub fn run(global: &Global, args: Args) -> Result<i32, Failure> {
    let mut options = StartOptions::default();
    options.attempt = args.steps.for_attempt();
    (options.attempt.name, options.mount) = (args.name, args.mount);
    (options.protect, options.protect_untracked) = (args.protect, args.protect_untracked);
    let live = global.open_tree()?.start(&options)?;
    output::say(&summary::note_lines(live.warnings()));
    output::print(&format!("{}\n", live.name()))
}
