//! The top of the command line.

use super::context::Global;
use super::verbs::live::{checkpoint, exec, fork, start, stop};
use super::verbs::run::RunArgs;
use super::verbs::{
    commit, completions, diff, doctor, export, gc, list, log, man, race, recover, resolve, restore, rollback, shell,
    show, status, undo,
};

const EXAMPLES: &str = "\
Examples:
  Land every change if the command exits 0, and none otherwise:
    overlay-run -- ./improve

  See what it would change:
    overlay-run --dry-run -- ./improve

  Look first, then land it:
    overlay-run --keep -- ./improve
    overlay-run diff
    overlay-run commit

  Confine it, and land it only if the tests pass:
    overlay-run --sandbox --verify ./test --protect 'tests/**' -- ./improve

  Run many commands in one attempt, and go back to a checkpoint:
    overlay-run start work
    overlay-run exec work --checkpoint -- ./test
    overlay-run exec work -- ./improve
    overlay-run rollback work --to 1
    overlay-run stop work

  Take back the last commit:
    overlay-run undo

  To run a coding agent that can reach only its model, add `-p claude`, `-p codex` or `-p aider`.";

const STATUSES: &str = "\
Exit status:
  0 if the attempt passed, or the builder's own if it failed. Otherwise:
  121  rejected by --verify, --score, --protect or a limit, or --git-commit failed
  122  conflict: the tree is untouched, and the attempt is kept
  123  committed, but the push failed
  124  a step timed out
  125  overlay-run itself failed
  126  COMMAND cannot be run
  127  COMMAND was not found
  2    wrong usage";

/// Run a command in a copy-on-write overlay of the working tree.
///
/// If the command exits 0, all its changes land in the tree. Otherwise the tree stays exactly as it was, untracked and
/// ignored files included.
#[derive(Debug, clap::Parser)]
#[command(name = "overlay-run", version, arg_required_else_help = true, subcommand_negates_reqs = true)]
#[command(subcommand_value_name = "VERB", subcommand_help_heading = "Verbs")]
#[command(after_help = EXAMPLES, after_long_help = format!("{EXAMPLES}\n\n{STATUSES}"))]
pub struct Args {
    #[command(subcommand)]
    pub verb: Option<Verb>,
    #[command(flatten)]
    pub run: RunArgs,
    #[command(flatten)]
    pub global: Global,
}

// Building the options of every verb would be a tenth of a short run. They are then added after the verb's
// description, which a doc comment on a struct of options would replace. So those have plain comments.
#[derive(Debug, clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// List the kept, live and running attempts
    List(list::Args),
    /// List the changes of an attempt
    Status(status::Args),
    /// Show an attempt as a patch that `git apply` takes
    Diff(diff::Args),
    /// Commit a kept attempt, or part of it
    Commit(commit::Args),
    /// Bring outside edits into an attempt, with conflict markers where lines overlap
    Resolve(resolve::Args),
    /// Move a kept attempt, its later runs or some of its changes to the trash
    #[command(visible_aliases = ["discard", "abort"])]
    Rollback(rollback::Args),
    /// Bring a discarded attempt back from the trash
    Restore(restore::Args),
    /// Start a shell inside a live attempt, or a new or kept one, which is kept afterwards
    Shell(shell::Args),
    /// Make a new or kept attempt live, so that it stays mounted, and print its name
    Start(start::Args),
    /// Run a command in a live attempt; it never commits or rolls back
    Exec(exec::Args),
    /// End a live attempt's processes and its server, and keep it
    Stop(stop::Args),
    /// Record the present state of an attempt, and print its number
    Checkpoint(checkpoint::Args),
    /// Make a kept attempt that begins as another is now, or was
    Fork(fork::Args),
    /// Run several builders at once, and commit the first to pass or the best by --score
    Race(Box<race::Args>),
    /// Write a kept attempt as a git commit on a new branch, leaving the tree alone
    Export(export::Args),
    /// List the past commits that can be undone, or every attempt that ended
    Log(log::Args),
    /// Show an attempt in any state: its steps, what failed, and its changes
    Show(show::Args),
    /// Reverse a commit
    Undo(undo::Args),
    /// Finish an interrupted commit; every other verb does this first
    Recover(recover::Args),
    /// Drop old undo records, and what dead runs left
    Gc(gc::Args),
    /// Try each kernel feature for real; name what is missing and the remedy
    Doctor(doctor::Args),
    /// Print a shell's completion script
    Completions(completions::Args),
    /// Write the man pages to a directory
    Man(man::Args),
}
