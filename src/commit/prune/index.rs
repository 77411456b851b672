//! A list of the undo records with their times and sizes, so that the end of a run need not open each one.
//!
//! It is only a cache, and is never synced. It says where there is work. The record itself is read before that is done.

use std::fs::File;
use std::io::{self, Seek};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::tiers::Tier;
use crate::commit::records::RecordInfo;
use crate::commit::records::losses::RETENTION;
use crate::store::format::{self, Magic};
use crate::store::{Store, make_private};
use crate::sys::stat::Time;

const MAGIC: &Magic = b"OVRUNIDX";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub id: u64,
    pub at: Time,
    pub bytes: u64,
    pub undoes: Option<u64>,
    /// The record is known to hold nothing of a lower tier.
    pub lowest: Tier,
    /// Whether the files that its commit wrote have been added to [`super::written`].
    pub is_noted: bool,
    pub announced: Option<Time>,
}

impl From<&RecordInfo> for Entry {
    fn from(info: &RecordInfo) -> Self {
        let RecordInfo { id, at, bytes, undoes, .. } = *info;
        Self { id, at, bytes, undoes, lowest: Tier::Ignored, is_noted: false, announced: info.losses.announced }
    }
}

fn path(store: &Store) -> PathBuf {
    store.folder().join(RETENTION).join("index")
}

/// Oldest first. A damaged index counts as empty.
pub fn read(store: &Store) -> Vec<Entry> {
    format::read(&path(store), MAGIC).ok().flatten().unwrap_or_default()
}

/// The entries for the records `ids`, oldest first. A damaged record has none. With `reread`, nothing is taken from
/// `cached` that the record itself can tell.
pub fn refresh(store: &Store, cached: &[Entry], ids: &[u64], reread: bool) -> Vec<Entry> {
    let mut entries: Vec<Entry> = Vec::with_capacity(ids.len());
    for &id in ids.iter().rev() {
        let known = cached.binary_search_by_key(&id, |entry| entry.id).ok().map(|at| cached[at]);
        if let Some(entry) = known.filter(|_| !reread) {
            entries.push(entry);
        } else if let Ok(Some(info)) = RecordInfo::read(store, id) {
            // An undo gives files back, so the record that it reversed may hold no only copy now.
            if let Some(undone) = info.undoes.and_then(|undone| entries.iter_mut().rfind(|entry| entry.id == undone)) {
                undone.lowest = Tier::Ignored;
            }
            let is_noted = known.is_some_and(|known| known.at == info.at && known.is_noted);
            entries.push(Entry { is_noted, ..Entry::from(&info) });
        }
    }
    entries
}

pub fn write(store: &Store, entries: &[Entry]) -> io::Result<()> {
    let path = path(store);
    path.parent().map(make_private).transpose()?;
    // In place, because ext4 starts writing a file out at once if it was emptied first or renamed over another.
    let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
    format::write(&file, MAGIC, &entries)?;
    let length = file.stream_position()?;
    file.set_len(length)
}
