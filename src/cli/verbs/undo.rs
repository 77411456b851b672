//! `undo`: reverse a commit, or a part of it.

use std::path::PathBuf;

use overlay_run::{Outcome, PastCommit, Report, Tree, UndoOptions};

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
    /// Reverse only the changes at or beneath these paths or globs; the rest can be undone later
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let tree = global.open_tree()?;
    let log = tree.log()?;
    let restore = restore_hint(&tree, &log, args);
    let outcome = undo(global, args, &tree, &log, restore.is_some()).unwrap_or_else(Failure::announce);
    output::say(&hint_line(restore.as_deref()));
    Ok(outcome)
}

/// For someone who may have meant to reverse a rollback: one that came after the last commit that `args` could mean.
fn restore_hint(tree: &Tree, log: &[PastCommit], args: &Args) -> Option<String> {
    let is_meant = |attempt: &String| args.name.as_ref().is_none_or(|name| name == attempt);
    let last = tree.last_discarded().ok()?.filter(|last| is_meant(&last.attempt))?;
    if log.iter().any(|past| is_meant(&past.attempt) && past.at > last.at) {
        return None;
    }
    let is_name_taken = tree.attempts().is_ok_and(|all| all.iter().any(|other| other.name == last.attempt));
    let how = summary::restore_hint(&last.attempt, is_name_taken);
    Some(format!("`undo` reverses commits, not the rollback of {}. {how}", last.attempt))
}

/// If it `may_surprise`, it says what it reversed even with `--quiet`.
fn undo(global: &Global, args: &Args, tree: &Tree, log: &[PastCommit], may_surprise: bool) -> Result<i32, Failure> {
    let Some(past) = find(log, args) else {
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
    } else if !global.quiet || may_surprise {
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
