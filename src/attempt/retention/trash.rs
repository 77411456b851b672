//! Keeps the trash within its limits.

use std::time::SystemTime;

use super::collected::Collected;
use super::limits::Retention;
use crate::error::{Context, Result};
use crate::store::{Store, Trashed};

/// The trash holds at most this many attempts with changes, and as many notes of attempts that had none. Each attempt's
/// end lists it.
const MOST: usize = 1000;

pub fn empty(store: &Store, collected: &mut Collected) -> Result<()> {
    remove(store, &store.trash()?, collected)
}

pub fn prune(store: &Store, retention: &Retention, collected: &mut Collected) -> Result<()> {
    let is_too_old = |entry: &Trashed| SystemTime::from(entry.at).elapsed().is_ok_and(|age| age > retention.trash_age);
    let mut counts = [0, 0];
    let (mut doomed, kept): (Vec<_>, Vec<_>) = store.trash()?.into_iter().partition(|entry| {
        let count = &mut counts[usize::from(entry.has_changes)];
        *count += 1;
        *count > MOST || is_too_old(entry)
    });
    // The newest stays whole, since its summary has just said how to restore it.
    let newest = kept.iter().position(|entry| entry.has_changes);
    // If it alone is too large, removing the others would not help.
    let taken = newest.map(|at| kept[at].bytes).filter(|&bytes| bytes <= retention.trash_size).unwrap_or(0);
    let mut older =
        Vec::from_iter(kept.into_iter().enumerate().filter(|(at, _)| Some(*at) != newest).map(|(_, entry)| entry));
    let mut total = older.iter().fold(taken, |sum: u64, entry| sum.saturating_add(entry.bytes));
    while let Some(entry) = older.pop_if(|_| total > retention.trash_size) {
        total = total.saturating_sub(entry.bytes);
        doomed.push(entry);
    }
    remove(store, &doomed, collected)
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
