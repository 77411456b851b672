//! `undo`: reverse a commit.

use overlay_run::{PastCommit, UndoOptions};

use crate::cli::context::Global;
use crate::cli::output::{self, Failure, headline, hint_line};
use crate::cli::summary::{self, Detail};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The attempt whose last commit to reverse, or `@N` as `log` shows it [default: the last commit, even an undo]
    name: Option<String>,
    /// Overwrite what was edited since; a second `undo` brings that back
    #[arg(long)]
    force: bool,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let tree = global.open_tree()?;
    let is_meant = |past: &PastCommit| {
        args.name.as_ref().is_none_or(|name| [&past.attempt, &format!("@{}", past.id)].contains(&name))
    };
    let Some(past) = tree.log()?.into_iter().find(is_meant) else {
        let of = args.name.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
        return Err(Failure::new(
            format!("this tree has no commit{of} to undo"),
            "`overlay-run log` shows those that it has",
        ));
    };
    let mut options = UndoOptions::default();
    options.force = args.force;
    let report = tree.undo(past.id, &options).map_err(|error| Failure::from(error).within(tree.path()))?;
    if !global.quiet {
        let what = if past.undoes.is_some() { "undo" } else { "commit" };
        output::say(&headline(&format!("undid @{}, the {what} of {}.", past.id, past.attempt)));
        output::say(&summary::body(&report, if global.verbose { Detail::Full } else { Detail::Short }));
        output::say(&hint_line(Some("`overlay-run undo` again reverses this")));
    }
    Ok(0)
}
