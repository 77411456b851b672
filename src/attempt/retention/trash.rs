//! Keeps the trash within its limits.

use std::time::SystemTime;

use super::collected::Collected;
use super::limits::Retention;
use crate::attempt::tree::Tree;
use crate::error::{Context, Result};
use crate::store::{Store, Trashed};

/// The trash holds at most this many attempts with changes, and as many notes of attempts that had none. Each attempt's
/// end lists it.
const MOST: usize = 1000;

pub fn empty(store: &Store, collected: &mut Collected) -> Result<()> {
    remove(store, &store.trash()?, collected)
}

/// `tree` is the tree of `store`, unless that is gone.
pub fn prune(store: &Store, tree: Option<&Tree>, retention: &Retention, collected: &mut Collected) -> Result<()> {
    let is_too_old = |entry: &Trashed| SystemTime::from(entry.at).elapsed().is_ok_and(|age| age > retention.trash_age);
    let mut counts = [0, 0];
    let (mut doomed, mut kept): (Vec<_>, Vec<_>) = store.trash()?.into_iter().partition(|entry| {
        let count = &mut counts[usize::from(entry.has_changes)];
        *count += 1;
        *count > MOST || is_too_old(entry)
    });
    // The newest stays whole, since its summary has just said how to restore it. It takes no room from the others,
    // because it may be mostly build output, which can go only later.
    kept.iter().position(|entry| entry.has_changes).map(|newest| kept.remove(newest));
    let measured = |entry: Trashed| if entry.is_estimated { store.measure_in_trash(&entry) } else { Some(entry) };
    let mut kept = Vec::from_iter(kept.into_iter().filter_map(measured));
    if let Some(tree) = tree {
        trim(tree, &mut kept, retention.trash_size, collected);
    }
    // Newer ones win, but one that does not fit leaves the room to older ones.
    let mut room = retention.trash_size;
    for entry in kept {
        match room.checked_sub(entry.bytes) {
            Some(left) => room = left,
            None => doomed.push(entry),
        }
    }
    remove(store, &doomed, collected)
}

/// Takes the ignored directories out of `entries`, largest first, until they fit in `size`. An entry that another
/// process is restoring or trimming is dropped from the list, so that its size pushes out no other.
fn trim(tree: &Tree, entries: &mut Vec<Trashed>, size: u64, collected: &mut Collected) {
    while entries.iter().fold(0, |sum: u64, entry| sum.saturating_add(entry.bytes)) > size {
        let whole = entries.iter().enumerate().filter(|(_, entry)| entry.has_changes && !entry.is_trimmed);
        let Some((at, entry)) = whole.max_by_key(|(_, entry)| entry.bytes) else { return };
        match tree.store.trim_in_trash(entry, |attempt_lock| tree.drop_ignored_dirs(attempt_lock)) {
            Some(trimmed) => {
                collected.trash_bytes = collected.trash_bytes.saturating_add(entry.bytes.saturating_sub(trimmed.bytes));
                entries[at] = trimmed;
            }
            None => drop(entries.remove(at)),
        }
    }
}

fn remove(store: &Store, entries: &[Trashed], collected: &mut Collected) -> Result<()> {
    let mut outcome = Ok(());
    for entry in entries {
        match store.remove_from_trash(entry).context(|| format!("cannot remove {}", entry.path.display())) {
            Ok(true) => {
                collected.trash += 1;
                collected.trash_bytes = collected.trash_bytes.saturating_add(entry.bytes);
            }
            done => outcome = outcome.and(done.map(drop)),
        }
    }
    outcome
}
