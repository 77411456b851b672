//! Builds one batch. It is given values, and writes a record only for each that differs from what the log has.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::LazyLock;

use serde::Serialize;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::delta::{Delta, Notes, Scope};
use super::frames::FrameWriter;
use super::header::Position;
use super::marks::MarkKind;
use super::splice;
use super::state::{Location, Record, State, Table, Value};
use crate::change::{RelPath, RootChanges};
use crate::store::manifest::Manifest;
use crate::sys::copy::read_range;
use crate::sys::stat::Time;

/// A shorter value is written whole.
const MIN_SPLICED: usize = 160;

/// The seed is secret, so that a step cannot craft a change that looks like none.
pub(super) fn digest(bytes: &[u8]) -> u128 {
    static SEED: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0));
    xxh3_128_with_seed(bytes, *SEED)
}

/// After an error, the state no longer matches the log.
pub struct Batch<'a> {
    file: &'a File,
    frames: FrameWriter<'a>,
    state: &'a mut State,
}

impl<'a> Batch<'a> {
    pub(super) fn new(file: &'a File, at: Position, state: &'a mut State) -> Self {
        Self { file, frames: FrameWriter::new(file, at), state }
    }

    pub(super) fn finish(self) -> io::Result<Position> {
        self.frames.finish()
    }

    /// Sets these notes, and leaves the others.
    pub fn set_notes(&mut self, notes: &Notes) -> io::Result<()> {
        notes.iter().try_for_each(|(name, note)| self.set(Table::Notes, &note_path(name)?, note))
    }

    /// Sets [`Manifest::unfinished`].
    pub fn set_unfinished(&mut self, note: &[u8]) -> io::Result<()> {
        self.set(Table::Unfinished, &RelPath::root(), note)
    }

    pub fn update_root(&mut self, number: usize, delta: &Delta) -> io::Result<()> {
        self.update_within(number, &delta.set, [&delta.before, &delta.after])
    }

    /// Makes the changes and the notes those of `manifest`.
    pub fn set_manifest(&mut self, manifest: &Manifest) -> io::Result<()> {
        let (roots, all) = (&manifest.changes.roots, Scope::all());
        let tables = Vec::from_iter(self.state.tables.keys().copied());
        for table in tables {
            if matches!(table, Table::Root(root) | Table::Before(root) | Table::After(root) if root >= roots.len()) {
                self.remove(table, &all, |_| false)?;
            }
        }
        self.remove(Table::Notes, &all, |name| manifest.notes.contains_key(&name.to_string()))?;
        self.set_notes(&manifest.notes)?;
        roots.iter().enumerate().try_for_each(|(number, changes)| self.update_within(number, changes, [&all, &all]))
    }

    /// Makes the state equal to `other`, which belongs to the log whose bytes are `log`.
    pub(super) fn set_state(&mut self, other: &State, log: &[u8]) -> io::Result<()> {
        for table in Vec::from_iter(self.state.tables.keys().copied()) {
            let entries = other.tables.get(&table);
            self.remove(table, &Scope::all(), |path| entries.is_some_and(|entries| entries.contains_key(path)))?;
        }
        for (&table, entries) in &other.tables {
            entries.iter().try_for_each(|(path, value)| self.set(table, path, value.read(log)))?;
        }
        Ok(())
    }

    /// It must be the last thing in the batch.
    pub(super) fn mark(&mut self, at: Time, kind: &MarkKind, files: Vec<RelPath>) -> io::Result<()> {
        self.frames.add(&Record::Mark(at, kind.clone(), Cow::Borrowed(&files)))?;
        self.state.mark(kind, files);
        Ok(())
    }

    fn update_within(&mut self, number: usize, set: &RootChanges, [before, after]: [&Scope; 2]) -> io::Result<()> {
        let root = RootChanges { root: set.root.clone(), rules: set.rules.clone(), ..RootChanges::default() };
        self.set(Table::Root(number), &RelPath::root(), &postcard::to_stdvec(&root).map_err(io::Error::other)?)?;
        self.update(Table::Before(number), &set.before, before)?;
        self.update(Table::After(number), &set.after, after)
    }

    fn update<T: Serialize>(&mut self, table: Table, set: &BTreeMap<RelPath, T>, scope: &Scope) -> io::Result<()> {
        self.remove(table, scope, |path| set.contains_key(path))?;
        let mut encoded = Vec::new();
        for (path, value) in set {
            encoded.clear();
            postcard::to_io(value, &mut encoded).map_err(io::Error::other)?;
            self.set(table, path, &encoded)?;
        }
        Ok(())
    }

    fn remove(&mut self, table: Table, scope: &Scope, stays: impl Fn(&RelPath) -> bool) -> io::Result<()> {
        let Some(entries) = self.state.tables.get_mut(&table) else { return Ok(()) };
        for path in Vec::from_iter(scope.keys_in(entries).filter(|path| !stays(path)).cloned()) {
            if entries.remove(&path).is_some() {
                self.frames.add(&Record::Remove(table, Cow::Owned(path)))?;
            }
        }
        Ok(())
    }

    fn set(&mut self, table: Table, path: &RelPath, new: &[u8]) -> io::Result<()> {
        let (entries, digest) = (self.state.tables.entry(table).or_default(), digest(new));
        let old = entries.get(path);
        if old.is_some_and(|old| old.digest == digest) {
            return Ok(());
        }
        let old_bytes = old.filter(|_| new.len() >= MIN_SPLICED).and_then(|old| read_back(self.file, old));
        let splices = old_bytes.map(|old| splice::between(&old, new));
        let saves_half = |splices: &Vec<splice::Splice>| {
            splices.iter().map(|splice| splice.inserted.len() + 8).sum::<usize>() < new.len() / 2
        };
        let value = if let Some(splices) = splices.filter(saves_half) {
            let record = self.frames.add(&Record::Splice(table, Cow::Borrowed(path), splices))?;
            let cost = (old.map_or(0, |old| old.cost) + record.end - record.start).min((path.len() + new.len()) as u64);
            Value { bytes: Location::Memory(new.to_vec()), digest, cost }
        } else {
            let record = self.frames.add(&Record::Set(table, Cow::Borrowed(path), new))?;
            let bytes = Location::Log { offset: record.end - new.len() as u64, length: new.len() };
            Value { bytes, digest, cost: record.end - record.start }
        };
        entries.insert(path.clone(), value);
        Ok(())
    }
}

/// The bytes of `value`; `None` if they cannot be read, as when they belong to a frame that is not written yet.
fn read_back<'a>(file: &File, value: &'a Value) -> Option<Cow<'a, [u8]>> {
    match &value.bytes {
        Location::Memory(bytes) => Some(Cow::Borrowed(bytes)),
        Location::Log { offset, length } => {
            read_range(file, *offset, *length).ok().filter(|bytes| digest(bytes) == value.digest).map(Cow::Owned)
        }
    }
}

fn note_path(name: &str) -> io::Result<RelPath> {
    RelPath::new(name).ok_or_else(|| io::Error::other(format!("{name:?} cannot be the name of a note")))
}
