//! `exec`: run a command in a live attempt.

use std::ffi::OsString;
use std::time::Duration;

use overlay_run::{ExecOptions, LiveAttempt, Step};

use crate::cli::context::Global;
use crate::cli::output::{self, Failure};
use crate::cli::{daemons, summary, values};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The attempt; a kept one is made live first
    name: String,
    /// Take a checkpoint when the command has ended
    #[arg(long)]
    checkpoint: bool,
    /// End the command after this long: 90, 90s, 5m, 1h
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    timeout: Option<Duration>,
    /// Let git ask for credentials on the terminal
    #[arg(long)]
    allow_prompts: bool,
    /// The command to run, and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(global: &Global, args: Args) -> Result<i32, Failure> {
    let live = global.open_tree()?.join(&args.name)?;
    daemons::warn(&args.command);
    let mut options = ExecOptions::default();
    (options.checkpoint, options.allow_prompts) = (args.checkpoint, args.allow_prompts);
    execute(global, &live, Step::new("exec", args.command).timeout(args.timeout), &options)
}

/// Runs `step`, and returns its exit status.
pub fn execute(global: &Global, live: &LiveAttempt, step: Step, options: &ExecOptions) -> Result<i32, Failure> {
    output::say(&summary::note_lines(live.warnings()));
    let _signals = overlay_run::forward_signals(&options.control)?;
    let executed = live.exec(step, options)?;
    output::say(&summary::note_lines(&executed.warnings));
    if executed.step.timed_out {
        output::say(&output::headline("the command timed out."));
    }
    if let Some(number) = executed.checkpoint {
        global.tell(&format!("checkpoint {number}"));
    }
    Ok(executed.step.exit_code)
}
