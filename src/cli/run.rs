//! The main job: run a command, then commit, keep or roll back.

use std::ffi::OsString;
use std::time::Duration;

use overlay_run::{AttemptOptions, CommitOptions, Ending, Job, Reason, Report, Verdict};

use super::args::Global;
use super::output::Failure;
use super::report_file::ReportFile;
use super::values;

#[derive(Debug, clap::Args)]
pub struct RunArgs {
    /// What to do with an attempt that passes [default: commit]
    #[arg(long, value_name = "ACTION")]
    on_success: Option<OnSuccess>,
    /// What to do with an attempt that fails [default: rollback]
    #[arg(long, value_name = "ACTION")]
    on_failure: Option<OnFailure>,
    /// Keep the attempt either way
    #[arg(short, long, conflicts_with_all = ["on_success", "on_failure"])]
    keep: bool,
    /// List the changes, and roll back either way
    #[arg(short = 'n', long, conflicts_with_all = ["on_success", "on_failure", "keep"])]
    dry_run: bool,
    /// Name the attempt, or continue the kept one of that name
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    report: ReportFile,
    /// The limit for each step: 90, 90s, 5m, 1h
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    timeout: Option<Duration>,
    /// Record the attempt's own changes as a git commit
    #[arg(long, value_name = "MESSAGE", value_parser = values::message)]
    git_commit: Option<String>,
    /// After that, push the branch
    #[arg(long, requires = "git_commit", conflicts_with = "keep")]
    push: bool,
    /// Commit git hooks and config instead of holding them back
    #[arg(long)]
    allow_git_config: bool,
    /// Leave GIT_DIR and its kin in the steps' environment
    #[arg(long)]
    keep_git_env: bool,
    /// Let git ask for credentials on the terminal
    #[arg(long)]
    allow_prompts: bool,
    /// The command to run, and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum OnSuccess {
    Commit,
    Keep,
    Rollback,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum OnFailure {
    Rollback,
    Keep,
}

pub fn run(global: &Global, args: RunArgs) -> Result<i32, Failure> {
    args.report.around(global, || attempt(global, &args))
}

fn attempt(global: &Global, args: &RunArgs) -> overlay_run::Result<Report> {
    let mut options = AttemptOptions::default();
    options.name.clone_from(&args.name);
    (options.keep_git_env, options.allow_prompts) = (args.keep_git_env, args.allow_prompts);
    options.git_timeout = args.timeout;
    let _signals = overlay_run::forward_signals(&options.control)?;
    let mut attempt = global.open_tree()?.begin(&options)?;
    let mut job = Job::default();
    (job.builder, job.timeout) = (args.command.clone(), args.timeout);
    (job.git_commit, job.allow_git_config) = (args.git_commit.clone(), args.allow_git_config);
    let verdict = job.run(&mut attempt);
    Ok(attempt.end(args.ending(&verdict)))
}

impl RunArgs {
    fn ending(&self, verdict: &Verdict) -> Ending {
        let mut commit = CommitOptions::default();
        (commit.allow_git_config, commit.push) = (self.allow_git_config, self.push);
        match (verdict.passed(), self.on_success, self.on_failure) {
            _ if self.dry_run => Ending::RollBack,
            _ if self.keep || verdict.reason == Reason::GitCommitFailed => Ending::Keep,
            (true, None | Some(OnSuccess::Commit), _) => Ending::Commit(commit),
            (true, Some(OnSuccess::Keep), _) | (false, _, Some(OnFailure::Keep)) => Ending::Keep,
            (true, Some(OnSuccess::Rollback), _) | (false, _, None | Some(OnFailure::Rollback)) => Ending::RollBack,
        }
    }
}
