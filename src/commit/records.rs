//! Undo records: the folders of commits that landed, numbered in order, and how long they are kept.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::conflicts::attributes::Attributes;
use super::disk::errors::present;
use super::journal::{Journal, LANDED};
use crate::change::ChangeSet;
use crate::error::{Context, Error, Result};
use crate::store::Store;
use crate::store::format::{self, Magic};
use crate::sys::dir::Dir;
use crate::sys::remove::remove_all;
use crate::sys::stat::{Stat, Time};

/// Starts the name of a record that is being removed.
const PRUNED: &str = ".pruned.";

/// Shown as the name of a record whose `info` cannot be read. It is not a valid name for an attempt.
const DAMAGED: &str = "(damaged)";

/// A commit, as listed. It is stored as declared, in a small file of its own, so that listing reads no journal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecordInfo {
    pub id: u64,
    /// The attempt that was committed, or whose commit was undone.
    pub name: String,
    pub at: Time,
    /// How many paths changed.
    pub changes: u64,
    /// The space that the record takes.
    pub bytes: u64,
    /// The commit that this one reversed.
    pub undoes: Option<u64>,
    /// Whether a later commit reversed this one, and has not itself been undone.
    #[serde(skip)]
    pub undone: bool,
}

impl RecordInfo {
    pub(super) const FILE: &str = "info";
    pub(super) const MAGIC: &Magic = b"OVRUNREC";

    fn read(store: &Store, id: u64) -> Result<Option<Self>> {
        let folder = store.commits_dir().join(id.to_string());
        let info = format::read::<Self>(&folder.join(Self::FILE), Self::MAGIC)?;
        let journal = folder.join(LANDED).metadata().map_or(0, |found| found.len());
        Ok(info.map(|info| Self { id, bytes: info.bytes.saturating_add(journal), ..info }))
    }

    /// As [`Self::read`], but a damaged record is listed too, so that `undo` never takes an older one for the last.
    fn listed(store: &Store, id: u64) -> Option<Self> {
        Self::read(store, id).ok().flatten().or_else(|| {
            let at = store.commits_dir().join(id.to_string()).metadata().and_then(|found| found.modified()).ok()?;
            Some(Self { id, name: DAMAGED.into(), at: at.into(), changes: 0, bytes: 0, undoes: None, undone: false })
        })
    }
}

/// A commit that can be undone. It is not pruned while this is held.
#[derive(Debug)]
pub struct Record {
    pub info: RecordInfo,
    /// The changes that undo it.
    pub changes: ChangeSet,
    pub note: Vec<u8>,
    /// The content directory of `changes`.
    pub contents: Dir,
    pub(super) attributes: Attributes,
}

/// How many undo records to keep. The newest is always kept.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub count: usize,
    pub age: Duration,
    pub size: u64,
}

#[cfg(test)]
impl Default for Retention {
    fn default() -> Self {
        Self { count: 50, age: Duration::from_secs(30 * 24 * 60 * 60), size: 2 << 30 }
    }
}

/// What pruning removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pruned {
    pub records: usize,
    pub bytes: u64,
}

/// The commits that can be undone, newest first.
pub fn log(store: &Store) -> Result<Vec<RecordInfo>> {
    let ids = ids(&entries(store).context(|| cannot_read(store))?);
    Ok(mark_undone(ids.into_iter().filter_map(|id| RecordInfo::listed(store, id)).collect()))
}

fn mark_undone(mut newest_first: Vec<RecordInfo>) -> Vec<RecordInfo> {
    let mut undone = HashSet::new();
    for info in &mut newest_first {
        info.undone = undone.contains(&info.id);
        undone.extend(info.undoes.filter(|_| !info.undone));
    }
    newest_first
}

pub fn record(store: &Store, id: u64) -> Result<Record> {
    let missing = || {
        Error::failed(format!("this tree has no commit {id} to undo"))
            .with_hint("`overlay-run log` shows the commits that can be undone")
    };
    let path = store.commits_dir().join(id.to_string());
    let folder = present(File::open(&path)).context(|| cannot_read(store))?.ok_or_else(missing)?;
    folder.lock_shared().context(|| cannot_read(store))?;
    let lost = || if path.exists() { format::damaged(&path.join(LANDED), "it is missing") } else { missing() };
    let journal = Journal::read(&path.join(LANDED), store)?.ok_or_else(lost)?;
    let later = ids(&entries(store).context(|| cannot_read(store))?).into_iter().take_while(|&other| other > id);
    let mut infos: Vec<_> = later.filter_map(|other| RecordInfo::read(store, other).ok()?).collect();
    infos.push(RecordInfo::listed(store, id).ok_or_else(missing)?);
    let info = mark_undone(infos).pop().ok_or_else(missing)?;
    let contents: Dir = std::os::fd::OwnedFd::from(folder).into();
    let mut attributes: Attributes = format::read(&path.join(Attributes::FILE), Attributes::MAGIC)?.unwrap_or_default();
    // The commit renames this folder last, so its ctime marks the end. That comes after the attempt's removal, which
    // changes the ctimes of files that were hard-linked from it.
    attributes.landed_at = Stat::of(&contents).ok().map(|stat| stat.ctime);
    Ok(Record { info, changes: journal.undo, note: journal.note.into_vec(), contents, attributes })
}

/// Removes the oldest records, down to `retention`. One that is damaged or in use is left in place.
pub fn prune(store: &Store, retention: &Retention) -> Result<Pruned> {
    let entries = entries(store).context(|| cannot_read(store))?;
    let mut doomed: Vec<_> =
        entries.iter().filter(|name| name.starts_with(PRUNED)).map(|name| (name.clone(), None)).collect();
    let (now, mut total, mut over) = (SystemTime::now(), 0u64, false);
    for (newer, id) in ids(&entries).into_iter().enumerate() {
        let Ok(Some(info)) = RecordInfo::read(store, id) else { continue };
        total = total.saturating_add(info.bytes);
        let too_old = now.duration_since(info.at.into()).is_ok_and(|age| age > retention.age);
        over |= newer > 0 && (newer >= retention.count || total > retention.size || too_old);
        doomed.extend(over.then(|| (id.to_string(), Some(info.bytes))));
    }
    let (mut pruned, mut failure) = (Pruned::default(), Ok(()));
    for (name, bytes) in doomed.iter().rev() {
        match (remove(&store.commits_dir(), name), bytes) {
            (Ok(true), Some(bytes)) => {
                pruned = Pruned { records: pruned.records + 1, bytes: pruned.bytes.saturating_add(*bytes) };
            }
            (Ok(_), _) => {}
            // Carry on, so that one failure does not keep the other records from being pruned.
            (Err(error), _) => failure = Err(error),
        }
    }
    failure.context(|| format!("cannot remove an old undo record from {}", store.commits_dir().display()))?;
    Ok(pruned)
}

fn remove(commits: &Path, name: &str) -> io::Result<bool> {
    let Some(folder) = present(File::open(commits.join(name)))? else { return Ok(false) };
    let doomed = format!("{PRUNED}{}", name.trim_start_matches(PRUNED));
    if folder.try_lock().is_err() || present(std::fs::rename(commits.join(name), commits.join(&doomed)))?.is_none() {
        return Ok(false);
    }
    remove_all(&Dir::open(commits)?, doomed.as_bytes()).map(|()| true)
}

/// The number for the next record. Pruning spares the newest, so no number is used twice.
pub(super) fn next_id(store: &Store) -> io::Result<u64> {
    Ok(ids(&entries(store)?).first().map_or(1, |newest| newest.saturating_add(1)))
}

/// The name in the commit folder `folder`, if it has been written.
pub(super) fn name_in(folder: &Path) -> Option<String> {
    Some(format::read::<RecordInfo>(&folder.join(RecordInfo::FILE), RecordInfo::MAGIC).ok()??.name)
}

fn entries(store: &Store) -> io::Result<Vec<String>> {
    let names = present(Dir::open(&store.commits_dir()))?.map_or(Ok(Vec::new()), |dir| dir.list(b""))?;
    Ok(names.into_iter().filter_map(|name| String::from_utf8(name).ok()).collect())
}

/// Newest first.
fn ids(entries: &[String]) -> Vec<u64> {
    let mut ids: Vec<u64> = entries.iter().filter_map(|name| name.parse().ok()).collect();
    ids.sort_unstable_by(|one, other| other.cmp(one));
    ids
}

fn cannot_read(store: &Store) -> String {
    format!("cannot read the undo records in {}", store.commits_dir().display())
}
