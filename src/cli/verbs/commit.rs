//! `commit`: land a kept attempt, or part of it.

use std::path::PathBuf;

use overlay_run::{Attempt, CommitOptions, Control, Ending, Report, StopOptions};

use crate::cli::context::{GitCalls, Global, Which};
use crate::cli::output::Failure;
use crate::cli::report_file::ReportFile;
use crate::cli::{pick, progress, values};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Choose hunks on the terminal; the rest stays kept
    #[arg(long)]
    patch: bool,
    /// A command that must exit 0 on exactly what would land; its own writes do not land; repeatable
    #[arg(long, value_name = "CMD", value_parser = values::command)]
    verify: Vec<String>,
    /// Merge text files that also changed outside; one that does not merge cleanly is still a conflict
    #[arg(long)]
    merge: bool,
    /// Take the attempt's side in a conflict, and land protected files, conflict markers and files that lack a write; `undo` brings back what that displaces
    #[arg(long)]
    force: bool,
    /// Leave out the damaged paths, which stay kept, and commit the rest
    #[arg(long)]
    skip_damaged: bool,
    /// If the attempt is live, end the commands that are still running in it
    #[arg(long)]
    stop: bool,
    /// Record the attempt's own changes as a git commit
    #[arg(long, value_name = "MESSAGE", value_parser = values::message)]
    git_commit: Option<String>,
    /// Then push the branch, if the attempt added a git commit to it
    #[arg(long)]
    push: bool,
    #[command(flatten)]
    git: GitCalls,
    /// Commit git hooks and config instead of holding them back
    #[arg(long)]
    allow_git_config: bool,
    #[command(flatten)]
    report: ReportFile,
    /// Commit only the changes at or beneath these paths or globs; the rest stays kept
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn run(global: &Global, args: Args) -> Result<i32, Failure> {
    let tree = global.open_tree()?;
    let mut which = args.git.options(args.which.resolve(&tree)?);
    which.progress = progress::bar(global);
    let _signals = overlay_run::forward_signals(&which.control)?;
    let mut how = CommitOptions::default();
    (how.paths, how.merge, how.force) = (args.paths, args.merge, args.force);
    (how.git_commit, how.push, how.allow_git_config) = (args.git_commit, args.push, args.allow_git_config);
    (how.skip_damaged, how.verify, how.verify_timeout) = (args.skip_damaged, args.verify, which.git_timeout);
    if args.patch {
        pick::check_has_terminal()?;
    }
    let mut stop = StopOptions::default();
    stop.unless_attached = !args.stop;
    args.report.around(global, || {
        let warnings = tree.stop(which.name.as_deref().unwrap_or_default(), &stop)?;
        let mut attempt = tree.open(&which)?;
        let how = if args.patch { pick::choose(&mut attempt, &which.control, how)? } else { Some(how) };
        let mut report = match how {
            Some(how) => attempt.end(Ending::Commit(how)),
            None => nothing_chosen(attempt, &which.control)?,
        };
        report.warnings.extend(warnings.into_iter().flatten());
        Ok(report)
    })
}

/// The status is that of this command, and not of the attempt's last run.
fn nothing_chosen(mut attempt: Attempt, control: &Control) -> overlay_run::Result<Report> {
    let mut report = attempt.status()?;
    report.verdict.exit_code = control.received().map_or(0, |signal| 128 + signal);
    (report.verdict.message, report.verdict.hint) = (Some("nothing was chosen".into()), None);
    Ok(report)
}
