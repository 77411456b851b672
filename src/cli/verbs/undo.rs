//! `undo`: reverse a commit, or a part of it.

use std::path::PathBuf;

use overlay_run::{Outcome, PastCommit, Report, UndoOptions};

use crate::cli::context::Global;
use crate::cli::output::{self, Failure, headline, hint_line};
use crate::cli::summary::{self, Detail};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The attempt whose last commit to reverse, or `@N` as `log` shows it [default: the last commit, even an undo]
    name: Option<String>,
    /// Only say what it would do, and which conflicts it would meet
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Overwrite what was edited since; a second `undo` brings that back
    #[arg(long)]
    force: bool,
    /// Reverse only the changes at or beneath these paths; the rest can be undone later
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let tree = global.open_tree()?;
    let log = tree.log()?;
    let Some(past) = find(&log, args) else {
        let of = args.name.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
        return Err(Failure::new(
            format!("this tree has no commit{of} to undo"),
            "`overlay-run log` shows those that it has",
        ));
    };
    let mut options = UndoOptions::default();
    (options.force, options.dry_run, options.paths) = (args.force, args.dry_run, args.paths.clone());
    let report = tree.undo(past.id, &options).map_err(|error| Failure::from(error).within(tree.path()))?;
    let is_whole = args.paths.is_empty() && past.lost.is_empty();
    let share = if !is_whole {
        "part of "
    } else if past.partly_undone {
        "the rest of "
    } else {
        ""
    };
    let kind = if past.undoes.is_some() { "undo" } else { "commit" };
    let what = format!("{share}@{}, the {kind} of {}", past.id, past.attempt);
    let body = summary::body(&report, if global.verbose { Detail::Full } else { Detail::Short });
    if args.dry_run {
        output::say(&(headline(&preview(&report, &what)) + &body + &hint_line(report.verdict.hint.as_deref())));
    } else if !global.quiet {
        output::say(&(headline(&format!("undid {what}.")) + &body));
        output::say(&hint_line(Some("`overlay-run undo` again reverses this")));
    } else if !past.lost.is_empty() {
        report.warnings.iter().for_each(|warning| output::say(&headline(warning)));
    }
    Ok(report.verdict.exit_code)
}

/// The commit that `args` mean.
///
/// An undo of some paths is passed over by a name or by more paths, as long as the rest of its commit still stands. So
/// `undo NAME -- a` and then `undo NAME -- b` reverse two parts of one commit.
fn find<'a>(log: &'a [PastCommit], args: &Args) -> Option<&'a PastCommit> {
    if let Some(past) = log.iter().find(|past| args.name == Some(format!("@{}", past.id))) {
        return Some(past);
    }
    let last = log.iter().find(|past| args.name.as_ref().is_none_or(|name| past.attempt == *name))?;
    let goes_on = last.undoes_part && (args.name.is_some() || !args.paths.is_empty());
    log.iter().find(|past| goes_on && Some(past.id) == last.undoes && past.partly_undone).or(Some(last))
}

fn preview(report: &Report, what: &str) -> String {
    match report.verdict.message.as_deref().filter(|_| report.outcome == Outcome::Conflict) {
        Some(cause) => {
            format!("would not undo {what}: {}.", cause.trim_start_matches("not undone: ").trim_end_matches('.'))
        }
        None => format!("would undo {what}. The tree is untouched."),
    }
}
