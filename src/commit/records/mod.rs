//! Undo records: the folders of commits that landed, numbered in order.

pub mod losses;
pub mod part;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use serde::{Deserialize, Serialize};

use self::losses::Losses;
use self::part::Part;
use super::conflicts::attributes::Attributes;
use super::disk::errors::present;
use super::journal::{JOURNAL, Journal, LANDED};
use crate::change::{ChangeSet, Root};
use crate::error::{Context, Error, Result};
use crate::store::Store;
use crate::store::format::{self, Magic};
use crate::sys::dir::Dir;
use crate::sys::stat::{Stat, Time};

/// Shown as the name of a record whose `info` cannot be read. It is not a valid name for an attempt.
const DAMAGED: &str = "(damaged)";

/// A commit, as listed. It is stored as declared, in a small file of its own, so that listing reads no journal.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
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
    /// Whether later commits reversed all of this one, and have not themselves been undone.
    #[serde(skip)]
    pub undone: bool,
    /// The later commits that reversed a part of this one, and have not themselves been undone.
    #[serde(skip)]
    pub undone_parts: Vec<(u64, Part)>,
    /// What this one reversed, if that was not the whole commit.
    #[serde(skip)]
    pub part: Option<Part>,
    #[serde(skip)]
    pub losses: Losses,
}

impl RecordInfo {
    pub(super) const FILE: &str = "info";
    pub(super) const MAGIC: &Magic = b"OVRUNREC";

    /// What the record itself says. It does not tell whether the commit was undone.
    pub fn read(store: &Store, id: u64) -> Result<Option<Self>> {
        let folder = store.commits_dir().join(id.to_string());
        let Some(info) = format::read::<Self>(&folder.join(Self::FILE), Self::MAGIC)? else { return Ok(None) };
        let (part, losses) = (info.undoes.and_then(|_| Part::read(&folder)), Losses::read(store, id, info.at));
        let own_files = || {
            let found =
                std::fs::read_dir(&folder).into_iter().flatten().filter_map(|entry| entry.ok()?.metadata().ok());
            found.filter(|found| found.is_file()).fold(info.bytes, |sum, file| sum.saturating_add(file.len()))
        };
        Ok(Some(Self { id, bytes: losses.bytes.unwrap_or_else(own_files), part, losses, ..info }))
    }

    /// As [`Self::read`], but a damaged record is listed too, so that `undo` never takes an older one for the last.
    fn listed(store: &Store, id: u64) -> Option<Self> {
        Self::read(store, id).ok().flatten().or_else(|| {
            let at = store.commits_dir().join(id.to_string()).metadata().and_then(|found| found.modified()).ok()?;
            Some(Self { id, name: DAMAGED.into(), at: at.into(), ..Self::default() })
        })
    }
}

/// A commit that can be undone. It is not pruned while this is held.
#[derive(Debug)]
pub struct Record {
    pub info: RecordInfo,
    /// The changes that undo it, including those that its losses rule out.
    pub changes: ChangeSet,
    pub note: Vec<u8>,
    /// The content directory of `changes`.
    pub contents: Dir,
    pub(super) attributes: Attributes,
}

impl Record {
    /// Reads the record whose `folder` the caller has opened and locked.
    pub(super) fn read(store: &Store, folder: File, info: RecordInfo) -> Result<Self> {
        let path = store.commits_dir().join(info.id.to_string());
        let missing = || format::damaged(&path.join(LANDED), "it is missing");
        let journal = Journal::read(&path.join(LANDED), store)?.ok_or_else(missing)?;
        let contents: Dir = OwnedFd::from(folder).into();
        let mut attributes: Attributes =
            format::read(&path.join(Attributes::FILE), Attributes::MAGIC)?.unwrap_or_default();
        // The commit renames this folder last, so its ctime marks the end. That comes after the attempt's removal,
        // which changes the ctimes of files that were hard-linked from it.
        attributes.landed_at = Stat::of(&contents).ok().map(|stat| stat.ctime);
        Ok(Self { info, changes: journal.undo, note: journal.note.into_vec(), contents, attributes })
    }
}

/// The commits that can be undone, newest first.
pub fn log(store: &Store) -> Result<Vec<RecordInfo>> {
    let ids = ids(&entries(store).context(|| cannot_read(store))?);
    Ok(mark_undone(ids.into_iter().filter_map(|id| RecordInfo::listed(store, id)).collect()))
}

/// Works out which commits stand, from the undos that come after them.
pub(super) fn mark_undone(mut newest_first: Vec<RecordInfo>) -> Vec<RecordInfo> {
    let (mut undos, mut reversed) = (HashMap::<u64, Vec<(u64, Option<Part>)>>::new(), HashSet::new());
    for info in &mut newest_first {
        let standing = undos.remove(&info.id).unwrap_or_default();
        let completes = |part: &Part| part.is_last && !part.follows.iter().any(|id| reversed.contains(id));
        info.undone = standing.iter().any(|(_, part)| part.as_ref().is_none_or(completes));
        let is_reversed = !standing.is_empty();
        info.undone_parts = standing.into_iter().rev().filter_map(|(id, part)| Some((id, part?))).collect();
        // An undo of which any part was reversed no longer vouches for its paths.
        match info.undoes {
            _ if is_reversed => drop(reversed.insert(info.id)),
            Some(undone) => undos.entry(undone).or_default().push((info.id, info.part.clone())),
            None => {}
        }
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
    let later = ids(&entries(store).context(|| cannot_read(store))?).into_iter().take_while(|&other| other > id);
    let mut infos: Vec<_> = later.filter_map(|other| RecordInfo::read(store, other).ok()?).collect();
    infos.push(RecordInfo::listed(store, id).ok_or_else(missing)?);
    Record::read(store, folder, mark_undone(infos).pop().ok_or_else(missing)?)
}

/// The tree's root as it is stored in the first readable record of `folder`, a tree's folder.
pub fn stored_root(folder: &Path) -> Option<Root> {
    std::fs::read_dir(folder.join("commits")).ok()?.flatten().find_map(|record| {
        let read = |name| format::read::<Journal>(&record.path().join(name), Journal::MAGIC).ok()?;
        read(LANDED).or_else(|| read(JOURNAL))?.intent.roots.into_iter().next()
    })
}

/// The number for the next record. Pruning removes the newest last, so no two records have the same number.
pub(super) fn next_id(store: &Store) -> io::Result<u64> {
    Ok(ids(&entries(store)?).first().map_or(1, |newest| newest.saturating_add(1)))
}

/// The name in the commit folder `folder`, if it has been written.
pub(super) fn name_in(folder: &Path) -> Option<String> {
    Some(format::read::<RecordInfo>(&folder.join(RecordInfo::FILE), RecordInfo::MAGIC).ok()??.name)
}

pub(super) fn entries(store: &Store) -> io::Result<Vec<String>> {
    let names = present(Dir::open(&store.commits_dir()))?.map_or(Ok(Vec::new()), |dir| dir.list(b""))?;
    Ok(names.into_iter().filter_map(|name| String::from_utf8(name).ok()).collect())
}

/// Newest first.
pub(super) fn ids(entries: &[String]) -> Vec<u64> {
    let mut ids: Vec<u64> = entries.iter().filter_map(|name| name.parse().ok()).collect();
    ids.sort_unstable_by(|one, other| other.cmp(one));
    ids
}

pub(super) fn cannot_read(store: &Store) -> String {
    format!("cannot read the undo records in {}", store.commits_dir().display())
}
