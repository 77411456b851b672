//! Prunes the state of trees that are not where they were.
//!
//! Such a tree may have moved, or be on a disk that is not mounted. Nobody can get a file back for it now. So its kept
//! attempts and its only copies stay, and the rest gets the standing limits, not those of one `gc`. Only the state of a
//! nested run goes whole: its tree was a mount, and no later mount has the same key.

use super::collected::Orphan;
use super::limits::Retention;
use super::pass::Pass;
use crate::attempt::past_commit::PastCommit;
use crate::commit;
use crate::error::{Context, Result};
use crate::store::{self, Store};

/// The names in a tree's folder that hold nothing of the user's.
const CACHES: [&str; 2] = [commit::RETENTION, "ctimes"];

pub fn collect(store: &Store, retention: &Retention) -> Result<Vec<Orphan>> {
    let stored_root = |folder: &_| commit::stored_root(folder).or_else(|| store::stored_root(folder));
    let found = store.orphans(stored_root).context(|| format!("cannot list {}", store.state_dir().display()))?;
    let orphans = found.iter().map(|orphan| prune(orphan, retention)).collect();
    store.remove_stale_links();
    Ok(orphans)
}

fn prune(orphan: &store::Orphan, retention: &Retention) -> Orphan {
    let (store, nested) = (&orphan.store, orphan.was_nested);
    let failure = if nested { None } else { Pass::thorough(None, retention).run(store).failure };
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
        error: failure.or(removed.err()).map(|error| error.to_string()),
    }
}
