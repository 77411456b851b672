//! The main job: run a command, then commit, keep or roll back.

use std::ffi::OsString;

use crate::cli::context::Global;
use crate::cli::daemons;
use crate::cli::output::Failure;
use crate::cli::run_options::RunOptions;

#[derive(Debug, clap::Args)]
pub struct RunArgs {
    /// The command to run, and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    options: RunOptions,
}

pub fn run(global: &Global, RunArgs { command, options }: RunArgs) -> Result<i32, Failure> {
    options.report.around(global, || {
        let how = options.for_attempt(global);
        if how.sandbox.is_none() {
            daemons::warn(&command);
        }
        let _signals = overlay_run::forward_signals(&how.control)?;
        let mut attempt = global.open_tree()?.begin(&how)?;
        let mut job = options.job();
        job.builder = command;
        let verdict = job.run(&mut attempt);
        Ok(options.end(attempt, &verdict, &how, global))
    })
}
