//! Builds the error for a commit that did not land: the cause, the state of the tree, and the remedy.

use std::path::PathBuf;

use super::journal::TreePath;
use super::recovery::{Recovered, pending_path};
use super::steps::stop::Stop;
use crate::change::ChangeSet;
use crate::error::{Error, Result};
use crate::store::{Name, Store};

/// How many paths a message names. The error itself carries them all.
const NAMED: usize = 5;

/// `attempt` is `None` for an undo. `reversed` says how reversing the steps went.
pub fn explain(
    store: &Store,
    attempt: Option<&Name>,
    changes: &ChangeSet,
    stop: Stop,
    reversed: Result<Recovered>,
) -> Error {
    let absolute = |tree_path: &TreePath| {
        changes.roots.get(tree_path.root).map(|root| root.root.join(&tree_path.path)).unwrap_or_default()
    };
    let list = |tree_paths: &[TreePath]| {
        let shown = |tree_path: &TreePath| {
            if tree_path.root == 0 { tree_path.path.to_string() } else { absolute(tree_path).display().to_string() }
        };
        let named: Vec<_> =
            tree_paths.iter().take(NAMED).map(|tree_path| shown(tree_path).escape_debug().to_string()).collect();
        let more = tree_paths.len().checked_sub(NAMED).filter(|&more| more > 0).map(|more| format!(" and {more} more"));
        named.join(", ") + &more.unwrap_or_default()
    };
    let (verb, elsewhere, again) = match attempt {
        Some(name) => ("committed", "outside the attempt", format!("overlay-run commit {name}")),
        None => ("undone", "since that commit", "overlay-run undo".into()),
    };
    let mut source = None;
    let (cause, hint, tree_paths) = match stop {
        Stop::Failed(error) => {
            (source.insert(error).to_string(), format!("remove the cause, then run `{again}`"), Vec::new())
        }
        Stop::Changed(tree_path) => {
            return explain(
                store,
                attempt,
                changes,
                Stop::Conflict { changed: vec![tree_path], open: Vec::new() },
                reversed,
            );
        }
        Stop::LockHeld(tree_path) => {
            let hint = format!("wait for the program that holds it, or remove it if there is none; then run `{again}`");
            (format!("the lock file {} is held", list(std::slice::from_ref(&tree_path))), hint, vec![tree_path])
        }
        Stop::Attributes(tree_paths) => {
            let hint = format!("`{again} --force` goes ahead, and makes such a file your own");
            (format!("{} would lose its owner, group or inode flags", list(&tree_paths)), hint, tree_paths)
        }
        Stop::Conflict { changed, open } if changed.is_empty() => {
            let hint = format!("stop that program, then run `{again}`; with `--force` its later writes are lost");
            (format!("another program is still writing to {}", list(&open)), hint, open)
        }
        Stop::Conflict { changed, open } => {
            let hint = match attempt {
                Some(name) => format!("see `overlay-run diff {name}`, then `{again}` with `--merge` or `--force`"),
                None => "undo the later commits first, or add `--force`".into(),
            };
            (format!("{} also changed {elsewhere}", list(&changed)), hint, [changed, open].concat())
        }
    };
    let conflicts: Vec<_> = tree_paths.iter().map(absolute).collect();
    let is_news = |path: &PathBuf| !conflicts.iter().any(|conflict| path.starts_with(conflict));
    let state = match reversed {
        Ok(Recovered { missing, rescued, .. }) if missing.iter().any(is_news) => format!(
            "Another program removed files meanwhile, so {} of the tree could not be put back{}",
            missing.len(),
            rescued.map(|folder| format!("; what was saved of them is in {}", folder.display())).unwrap_or_default()
        ),
        Ok(Recovered { rescued: Some(folder), .. }) => format!(
            "The tree is as it was, but for edits made meanwhile; the versions that they replaced are in {}",
            folder.display()
        ),
        Ok(Recovered { left, .. }) if !left.is_empty() => "The tree is as it was, but for edits made meanwhile".into(),
        Ok(_) => "The tree is untouched".into(),
        Err(error) => {
            let hint = format!(
                "keep {}, which has the journal and the displaced files, and run `overlay-run recover`",
                pending_path(store).display()
            );
            return Error::failed(format!("not {verb}: {cause}. The tree may be partly changed: {error}"))
                .with_hint(hint)
                .with_source(error);
        }
    };
    let message = format!("not {verb}: {cause}. {state}");
    let error = if tree_paths.is_empty() { Error::failed(message) } else { Error::conflict(message, conflicts) };
    match source {
        Some(source) => error.with_hint(hint).with_source(source),
        None => error.with_hint(hint),
    }
}
