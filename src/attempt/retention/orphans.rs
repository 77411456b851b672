//! Prunes the state of trees that are not where they were.
//!
//! Such a tree may have moved, or be on a disk that is not mounted. So it gets the usual retention, and its kept attempts
//! stay. Only the state of a nested run goes whole: its tree was a mount, and no later mount has the same key.

use super::collected::Orphan;
use super::pass::Pass;
use crate::attempt::past_commit::PastCommit;
use crate::commit;
use crate::error::{Context, Result};
use crate::store::{self, Store};

/// The names in a tree's folder that hold nothing of the user's.
const CACHES: [&str; 2] = [commit::RETENTION, "ctimes"];

pub fn collect(store: &Store, pass: &Pass) -> Result<Vec<Orphan>> {
    let stored_root = |folder: &_| commit::stored_root(folder).or_else(|| store::stored_root(folder));
    let found = store.orphans(stored_root).context(|| format!("cannot list {}", store.state_dir().display()))?;
    let orphans = found.iter().map(|orphan| prune(orphan, pass)).collect();
    store.remove_stale_links();
    Ok(orphans)
}

fn prune(orphan: &store::Orphan, pass: &Pass) -> Orphan {
    let (store, nested) = (&orphan.store, orphan.was_nested);
    let outcome = (!nested).then(|| Pass { tree_is_gone: true, ..*pass }.run(store)).unwrap_or_default();
    let kept = store.kept().unwrap_or_default().into_iter().map(|kept| kept.name.to_string()).collect();
    let commits =
        commit::log(store).unwrap_or_default().into_iter().filter(|_| !nested).map(PastCommit::from).collect();
    let bytes = orphan.bytes();
    let removed = if nested { orphan.remove().map(|()| true) } else { orphan.remove_if_empty(&CACHES) };
    let removed = removed.context(|| format!("cannot remove {}", store.folder().display()));
    Orphan {
        tree: store.tree().into(),
        folder: store.folder().into(),
        nested,
        removed: matches!(removed, Ok(true)),
        bytes,
        kept,
        commits,
        expired: outcome.report.expired,
        error: outcome.failure.or(removed.err()).map(|error| error.to_string()),
    }
}
