//! Keeps the undo records within their limits, giving up the cheapest loss first. `docs/retention.md` has the rules.
//!
//! This runs at the end of every attempt. So it reads one [`index`], and opens a record only once that is past a limit.
//! A record that is damaged or in use is left in place.

mod index;
pub mod tiers;
mod trim;
mod written;

use std::fs::File;
use std::io;
use std::time::{Duration, SystemTime};

use self::index::Entry;
use self::tiers::{Classifier, Tier, top_of};
use super::disk::errors::present;
use super::disk::{Disk, Writer};
use super::records::losses::Losses;
use super::records::{self, Record, RecordInfo};
use crate::error::{Context, Result};
use crate::store::Store;
use crate::sys::dir::Dir;
use crate::sys::stat::Time;

/// Starts the name of a record that is being removed.
const PRUNED: &str = ".pruned.";

/// The limits, and how to apply them.
#[derive(Clone, Copy)]
pub struct Policy<'a> {
    pub count: usize,
    pub age: Duration,
    pub size: u64,
    /// Only copies are removed only if that was announced before this time.
    pub announced_before: SystemTime,
    /// Waits for another process that is pruning, and ranks every file anew.
    pub is_thorough: bool,
    /// Spares all only copies. Lets the newest record go too, once it is too old and the only one left.
    pub tree_is_gone: bool,
    pub classifier: &'a dyn Classifier,
}

/// What pruning did.
#[derive(Debug, Default)]
pub struct Pruned {
    /// How many records were removed, and the space that they took.
    pub records: usize,
    pub bytes: u64,
    /// How many records lost a part of their contents, and the space that this freed.
    pub trimmed: usize,
    pub trimmed_bytes: u64,
    /// The records whose only copies are to go at a later time, each with the time of the announcement.
    pub expiring: Vec<(u64, Time)>,
    /// The records that were removed with their only copies.
    pub expired: Vec<RecordInfo>,
    /// The first error. It did not keep the other records from being pruned.
    pub failure: Option<crate::error::Error>,
}

pub(super) fn prune_on(disk: &dyn Disk, store: &Store, policy: &Policy) -> Result<Pruned> {
    let cannot_read = || records::cannot_read(store);
    let Some(folder) = present(File::open(store.commits_dir())).context(cannot_read)? else {
        return Ok(Pruned::default());
    };
    let Some(_lock) = Exclusive::take(folder, policy.is_thorough).context(cannot_read)? else {
        return Ok(Pruned::default());
    };
    let (names, cached) = (records::entries(store).context(cannot_read)?, index::read(store));
    let ids = records::ids(&names);
    let entries = index::refresh(store, &cached, &ids, policy.is_thorough);
    let commits = Dir::open(&store.commits_dir()).context(cannot_read)?;
    let mut pruner = Pruner { disk, store, policy, commits, ids, entries, pruned: Pruned::default() };
    for name in names.iter().filter(|name| name.starts_with(PRUNED)) {
        let deleted = pruner.delete(name);
        pruner.carry_on(deleted);
    }
    pruner.run();
    if pruner.entries != cached
        && let Err(error) = index::write(store, &pruner.entries)
    {
        tracing::debug!("the index of the undo records is left as it was: {error}");
    }
    Ok(pruner.pruned)
}

struct Pruner<'a> {
    disk: &'a dyn Disk,
    store: &'a Store,
    policy: &'a Policy<'a>,
    commits: Dir,
    /// Of all records, damaged ones included. Newest first.
    ids: Vec<u64>,
    /// Oldest first.
    entries: Vec<Entry>,
    pruned: Pruned,
}

impl Pruner<'_> {
    fn run(&mut self) {
        let Some(&newest) = self.ids.first() else { return };
        let last_counted = self.ids.get(self.policy.count.saturating_sub(1)).copied().unwrap_or(0);
        let older = |pruner: &Self| Vec::from_iter(pruner.entries.iter().filter(|entry| entry.id != newest).copied());
        for entry in older(self) {
            if entry.id < last_counted || self.is_too_old(&entry) {
                self.keep_from(Tier::OnlyCopy, &entry);
            }
        }
        for tier in [Tier::Replaceable, Tier::OnlyCopy] {
            for entry in older(self).iter().filter(|entry| entry.lowest < tier) {
                if self.entries.iter().fold(0, |sum: u64, entry| sum.saturating_add(entry.bytes)) <= self.policy.size {
                    break;
                }
                self.keep_from(tier, entry);
            }
        }
        // Only copies compete for the space with each other alone, so that one huge commit does not push them all out.
        let mut room = self.policy.size;
        for entry in older(self).iter().rev() {
            let is_held = entry.lowest == Tier::OnlyCopy;
            let left = room.checked_sub(entry.bytes).filter(|_| !self.is_too_old(entry));
            room = left.filter(|_| is_held).unwrap_or(room);
            self.expire_if(is_held && left.is_none() && !self.policy.tree_is_gone, entry);
        }
        if self.policy.tree_is_gone
            && self.ids == [newest]
            && let Some(last) = self.entries.first().copied().filter(|last| self.is_too_old(last))
        {
            self.keep_from(Tier::OnlyCopy, &last);
        }
    }

    fn is_too_old(&self, entry: &Entry) -> bool {
        SystemTime::from(entry.at).elapsed().is_ok_and(|age| age > self.policy.age)
    }

    /// Gives up all that the record holds below `tier`. With no only copy to keep, that is the whole record.
    fn keep_from(&mut self, tier: Tier, entry: &Entry) {
        if entry.lowest < tier {
            let done = self.try_to_keep_from(tier, entry);
            self.carry_on(done);
        }
    }

    fn try_to_keep_from(&mut self, tier: Tier, entry: &Entry) -> io::Result<()> {
        let Some((lock, info)) = self.open(entry)? else { return Ok(()) };
        let Ok(record) = Record::read(self.store, lock.0.try_clone()?, info) else {
            // Nothing is known of its files, so they all count as the user's.
            self.update(entry.id, |entry| entry.lowest = Tier::OnlyCopy);
            return Ok(());
        };
        let ignored = tiers::outermost(self.policy.classifier.ignored_dirs(&record));
        if !entry.is_noted {
            let is_noted = written::note(self.store, &record, |path| top_of(&ignored, path).is_some()).is_ok();
            self.update(entry.id, |entry| entry.is_noted = is_noted);
        }
        let mut saved = tiers::saved(&record, &ignored);
        if tier == Tier::OnlyCopy {
            tiers::mark_replaceable(self.store, &record, self.policy.classifier, &mut saved);
            if saved.iter().all(|file| file.tier < tier) {
                return self.remove(&record.info);
            }
        }
        let losses = trim::trim((&Writer::new(self.disk), self.store), &record, &saved, &ignored, tier)?;
        let bytes = losses.bytes.unwrap_or(record.info.bytes);
        self.pruned.trimmed += usize::from(losses.lost != record.info.losses.lost);
        self.pruned.trimmed_bytes += record.info.bytes.saturating_sub(bytes);
        self.update(entry.id, |entry| (entry.lowest, entry.bytes) = (tier, bytes));
        Ok(())
    }

    /// Announces that a record must go with its only copies, or removes it if that was announced earlier. Withdraws the
    /// announcement if it no longer must go.
    fn expire_if(&mut self, must_go: bool, entry: &Entry) {
        let is_due = |announced: Option<Time>| announced.is_some_and(|at| at < self.policy.announced_before.into());
        if must_go != entry.announced.is_some() || is_due(entry.announced) {
            let done = self.open(entry).and_then(|opened| {
                let Some((_lock, info)) = opened else { return Ok(()) };
                if must_go && is_due(info.losses.announced) {
                    return self.remove(&info).map(|()| self.pruned.expired.push(info));
                }
                let announced = must_go.then(|| info.losses.announced.unwrap_or_else(Time::now));
                Losses { announced, ..info.losses }.write(&Writer::new(self.disk), self.store, entry.id)?;
                self.update(entry.id, |entry| entry.announced = announced);
                Ok(())
            });
            self.carry_on(done);
        }
        let announced = self.position(entry.id).and_then(|at| self.entries[at].announced).filter(|_| must_go);
        self.pruned.expiring.extend(announced.map(|at| (entry.id, at)));
    }

    /// Locks a record and reads its `info`. `None` if it is in use, or is not the one that `entry` describes.
    fn open(&mut self, entry: &Entry) -> io::Result<Option<(Exclusive, RecordInfo)>> {
        let Some(folder) = present(self.commits.file(entry.id.to_string().as_bytes()))? else { return Ok(None) };
        let Some(lock) = Exclusive::take(folder, false)? else { return Ok(None) };
        let Some(info) = RecordInfo::read(self.store, entry.id).ok().flatten().filter(|info| info.at == entry.at)
        else {
            self.entries.retain(|other| other.id != entry.id);
            return Ok(None);
        };
        let (mut chain, mut infos) = (vec![entry.id], vec![info]);
        for undo in self.entries.iter().filter(|undo| undo.id > entry.id) {
            if undo.undoes.is_some_and(|undone| chain.contains(&undone)) {
                // An undo that cannot be read may have reversed an earlier one, so then none counts.
                let Ok(Some(info)) = RecordInfo::read(self.store, undo.id) else {
                    infos.truncate(1);
                    break;
                };
                chain.push(undo.id);
                infos.push(info);
            }
        }
        infos.reverse();
        Ok(records::mark_undone(infos).pop().map(|info| (lock, info)))
    }

    /// Removes a record that the caller has locked. It is renamed first, so no record is ever seen half removed.
    fn remove(&mut self, info: &RecordInfo) -> io::Result<()> {
        let (name, doomed) = (info.id.to_string(), format!("{PRUNED}{}", info.id));
        Writer::new(self.disk).replace((&self.commits, name.as_bytes()), (&self.commits, doomed.as_bytes()))?;
        self.ids.retain(|&id| id != info.id);
        self.entries.retain(|entry| entry.id != info.id);
        self.pruned.records += 1;
        self.pruned.bytes = self.pruned.bytes.saturating_add(info.bytes);
        self.delete(&doomed)
    }

    /// Deletes the folder `doomed`, which was a record, and the file of its losses.
    fn delete(&self, doomed: &str) -> io::Result<()> {
        if let Ok(id) = doomed.trim_start_matches(PRUNED).parse() {
            let path = Losses::path(self.store, id);
            for path in [path.with_extension("new"), path].iter().filter(|_| !self.ids.contains(&id)) {
                present(std::fs::remove_file(path))?;
            }
        }
        self.store.delete_later(&self.store.commits_dir().join(doomed)).map(drop)
    }

    fn position(&self, id: u64) -> Option<usize> {
        self.entries.binary_search_by_key(&id, |entry| entry.id).ok()
    }

    fn update(&mut self, id: u64, change: impl FnOnce(&mut Entry)) {
        self.position(id).map(|at| &mut self.entries[at]).map(change);
    }

    fn carry_on(&mut self, done: io::Result<()>) {
        let done =
            done.context(|| format!("cannot prune an old undo record in {}", self.store.commits_dir().display()));
        self.pruned.failure = self.pruned.failure.take().or(done.err());
    }
}

/// An exclusive `flock`.
struct Exclusive(File);

impl Exclusive {
    fn take(file: File, wait: bool) -> io::Result<Option<Self>> {
        if wait {
            rustix::io::retry_on_intr(|| rustix::fs::flock(&file, rustix::fs::FlockOperation::LockExclusive))?;
        } else if file.try_lock().is_err() {
            return Ok(None);
        }
        Ok(Some(Self(file)))
    }
}

impl Drop for Exclusive {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread forked still shares the descriptor.
        let _ = self.0.unlock();
    }
}
