//! The options that a run shares with `race` and `shell`, and their translation into the library's options.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use overlay_run::{Attempt, AttemptOptions, CommitOptions, Ending, Job, Reason, Report, Verdict};

use super::context::Global;
use super::report_file::ReportFile;
use super::sandbox_options::SandboxOptions;
use super::{ask, progress, values};

#[derive(Debug, clap::Args)]
pub struct RunOptions {
    /// What to do with an attempt that passes [default: commit]
    #[arg(long, value_name = "ACTION")]
    on_success: Option<OnSuccess>,
    /// What to do with an attempt that fails [default: rollback]
    #[arg(long, value_name = "ACTION")]
    on_failure: Option<OnFailure>,
    /// Keep the attempt either way
    #[arg(short, long, conflicts_with_all = ["on_success", "on_failure"])]
    keep: bool,
    /// List the changes, and roll back either way; implies --no-trash
    #[arg(short = 'n', long, conflicts_with_all = ["on_success", "on_failure", "keep"])]
    dry_run: bool,
    /// If the attempt is rolled back, delete it at once instead of moving it to the trash
    #[arg(long)]
    no_trash: bool,
    /// Name the attempt, or continue the kept one of that name
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    pub report: ReportFile,
    /// The limit for each step: 90, 90s, 5m, 1h
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    timeout: Option<Duration>,
    /// Leave the mount idle afterwards, so that the next run with --warm on this tree starts with full caches
    #[arg(long)]
    warm: bool,
    /// How long the warm mount lasts without use [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = values::duration, requires = "warm")]
    warm_for: Option<Duration>,

    /// The builder's exit statuses that count as success, as in 0,1 [default: 0]
    #[arg(long, value_name = "STATUSES", value_parser = values::statuses, help_heading = JUDGING)]
    ok_exit: Option<BTreeSet<u8>>,
    /// A command that must exit 0 for the attempt to pass; repeatable
    #[arg(long, value_name = "CMD", value_parser = values::command, help_heading = JUDGING)]
    verify: Vec<String>,
    /// If verification fails, run this and verify again; repeatable, tried in order
    #[arg(long, value_name = "CMD", value_parser = values::command, help_heading = JUDGING)]
    fix: Vec<String>,
    /// A command whose last line is a number; the attempt passes if that is no higher than before
    #[arg(long, value_name = "CMD", value_parser = values::command, help_heading = JUDGING)]
    score: Option<String>,
    /// After a failure, return to the start and run the builder again, up to N more times
    #[arg(long, value_name = "N", help_heading = JUDGING)]
    retries: Option<u32>,
    /// Fail if a matching path changes; gitignore syntax; repeatable
    #[arg(long, value_name = "GLOB", help_heading = JUDGING)]
    protect: Vec<String>,
    /// Fail if an untracked file is overwritten or deleted, unless it is in an ignored directory
    #[arg(long, help_heading = JUDGING)]
    protect_untracked: bool,

    /// Record the attempt's own changes as a git commit
    #[arg(long, value_name = "MESSAGE", value_parser = values::message, help_heading = GIT)]
    git_commit: Option<String>,
    /// After that, push the branch
    #[arg(long, requires = "git_commit", conflicts_with = "keep", help_heading = GIT)]
    push: bool,
    /// Commit git hooks and config instead of holding them back
    #[arg(long, help_heading = GIT)]
    allow_git_config: bool,
    /// Let git ask for credentials on the terminal
    #[arg(long, help_heading = GIT)]
    allow_prompts: bool,
    #[command(flatten)]
    steps: StepOptions,
}

// Options for the environment of every step.
#[derive(Debug, clap::Args)]
pub struct StepOptions {
    /// Cover this directory too: capture, roll back and commit its changes with the tree's; repeatable
    #[arg(long, value_name = "DIR")]
    cover: Vec<PathBuf>,
    /// Leave GIT_DIR and its kin in the steps' environment
    #[arg(long, help_heading = GIT)]
    keep_git_env: bool,
    /// For hosts without user namespaces: run in a mount at a private path, and refuse writes to the real tree
    #[arg(long)]
    elsewhere: bool,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

/// A rollback of more changes than this leaves them out of its summary, since describing them takes too long.
const DESCRIBED: usize = 20_000;
const DESCRIBED_WHEN_QUIET: usize = 256;
const WARM_FOR: Duration = Duration::from_secs(10 * 60);
const JUDGING: &str = "Judging";
const GIT: &str = "Git";

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum OnSuccess {
    Commit,
    Keep,
    Rollback,
    Ask,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum OnFailure {
    Rollback,
    Keep,
}

impl StepOptions {
    pub fn for_attempt(&self) -> AttemptOptions {
        let mut options = AttemptOptions::default();
        (options.keep_git_env, options.elsewhere) = (self.keep_git_env, self.elsewhere);
        options.cover.clone_from(&self.cover);
        self.sandbox.apply(&mut options);
        options
    }
}

impl RunOptions {
    pub fn for_attempt(&self, global: &Global) -> AttemptOptions {
        let mut options = self.steps.for_attempt();
        (options.name, options.allow_prompts) = (self.name.clone(), self.allow_prompts);
        (options.git_timeout, options.progress) = (self.timeout, progress::bar(global));
        options.warm = self.warm.then(|| self.warm_for.unwrap_or(WARM_FOR));
        options.no_trash = self.no_trash || self.dry_run;
        options.keep_if_interrupted = self.keep
            || matches!(self.on_failure, Some(OnFailure::Keep))
            || matches!(self.on_success, Some(OnSuccess::Ask));
        options
    }

    /// The job that these options describe, without its builder.
    pub fn job(&self) -> Job {
        let mut job = Job::default();
        (job.verify, job.fix, job.score) = (self.verify.clone(), self.fix.clone(), self.score.clone());
        (job.retries, job.protect, job.timeout) = (self.retries.unwrap_or(0), self.protect.clone(), self.timeout);
        (job.git_commit, job.allow_git_config) = (self.git_commit.clone(), self.allow_git_config);
        job.ok_exit = self.ok_exit.iter().flatten().copied().collect();
        job.protect_untracked = self.protect_untracked;
        job
    }

    /// Ends `attempt` in the way that its verdict calls for.
    pub fn end(&self, mut attempt: Attempt, verdict: &Verdict, options: &AttemptOptions, global: &Global) -> Report {
        let mut commit = CommitOptions::default();
        (commit.allow_git_config, commit.push) = (self.allow_git_config, self.push);
        let ending = match (verdict.passed(), self.on_success, self.on_failure) {
            // Wrong usage is found before any step, so there is nothing to keep.
            _ if self.dry_run || (verdict.reason == Reason::Error && verdict.exit_code == 2) => Ending::RollBack,
            _ if self.keep || verdict.reason == Reason::GitCommitFailed => Ending::Keep,
            (true, None | Some(OnSuccess::Commit), _) => Ending::Commit(commit),
            (true, Some(OnSuccess::Ask), _) => ask::choose(&mut attempt, &options.control, commit),
            (true, Some(OnSuccess::Keep), _) | (false, _, Some(OnFailure::Keep)) => Ending::Keep,
            (true, Some(OnSuccess::Rollback), _) | (false, _, None | Some(OnFailure::Rollback)) => Ending::RollBack,
        };
        let is_push_put_off = self.push && verdict.passed() && matches!(ending, Ending::Keep);
        // A kept attempt needs the flag again at its commit, so its report still lists what is held back.
        let holds_nothing_back = self.allow_git_config && matches!(ending, Ending::RollBack);
        let mut report = attempt.end(match ending {
            Ending::RollBack if !(self.report.is_wanted() || global.verbose) => {
                Ending::Discard(if global.quiet { DESCRIBED_WHEN_QUIET } else { DESCRIBED })
            }
            ending => ending,
        });
        if holds_nothing_back {
            (report.held_back, report.held_back_keys) = Default::default();
        }
        report.warnings.extend(is_push_put_off.then(|| "nothing is pushed until `overlay-run commit --push`".into()));
        report
    }
}
