//! The records of a log, and the state that they build: a few tables, each from a path to an encoded value.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::marks::MarkKind;
use super::splice::{self, Splice};
use crate::change::{RelPath, RootChanges};
use crate::store::manifest::Manifest;
use crate::sys::stat::Time;

/// A number is that of a root. A table with one value has it under the empty path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Table {
    /// [`Manifest::notes`].
    Notes,
    /// [`Manifest::unfinished`]. The end of a run empties it.
    Unfinished,
    /// The root's changes, with `before` and `after` left empty.
    Root(usize),
    Before(usize),
    After(usize),
}

#[derive(Serialize, Deserialize)]
pub enum Record<'a> {
    /// The value comes last, so it lies at the end of the record.
    Set(Table, Cow<'a, RelPath>, #[serde(with = "serde_bytes")] &'a [u8]),
    Splice(Table, Cow<'a, RelPath>, Vec<Splice<'a>>),
    Remove(Table, Cow<'a, RelPath>),
    /// Ends its batch. It lists the content files that the state needs and that no earlier mark lists.
    Mark(Time, MarkKind, Cow<'a, [RelPath]>),
}

pub struct Value {
    pub bytes: Location,
    /// Lets a writer see that a value is unchanged without reading it. A reader leaves it 0.
    pub digest: u128,
    /// About how many bytes of the unfinished run it would take if that were compacted.
    pub cost: u64,
}

pub enum Location {
    Log {
        offset: u64,
        length: usize,
    },
    /// It was built from splices.
    Memory(Vec<u8>),
}

impl Value {
    /// Its bytes, given all those of the log.
    pub fn read<'a>(&'a self, log: &'a [u8]) -> &'a [u8] {
        match &self.bytes {
            Location::Log { offset, length } => log.get(*offset as usize..*offset as usize + length).unwrap_or(&[]),
            Location::Memory(bytes) => bytes,
        }
    }
}

#[derive(Default)]
pub struct State {
    pub tables: BTreeMap<Table, BTreeMap<RelPath, Value>>,
    /// The content files that the marks need.
    pub held: HashSet<RelPath>,
}

impl State {
    /// Applies a record that ends at offset `end` of `log`. Returns `None` if it does not fit the state.
    pub fn apply(&mut self, record: Record, end: usize, log: &[u8]) -> Option<()> {
        match record {
            Record::Set(table, path, value) => {
                let bytes = Location::Log { offset: (end - value.len()) as u64, length: value.len() };
                self.tables.entry(table).or_default().insert(path.into_owned(), Value { bytes, digest: 0, cost: 0 });
            }
            Record::Splice(table, path, splices) => {
                let value = self.tables.get_mut(&table)?.get_mut(&path)?;
                if let Location::Log { .. } = value.bytes {
                    value.bytes = Location::Memory(value.read(log).to_vec());
                }
                let Location::Memory(bytes) = &mut value.bytes else { return None };
                splice::apply(bytes, &splices)?;
            }
            Record::Remove(table, path) => drop(self.tables.get_mut(&table)?.remove(&path)?),
            Record::Mark(_, kind, files) => self.mark(&kind, files.into_owned()),
        }
        Some(())
    }

    pub fn mark(&mut self, kind: &MarkKind, files: Vec<RelPath>) {
        if kind.is_kept() {
            self.tables.remove(&Table::Unfinished);
        }
        self.held.extend(files);
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        self.tables.values_mut().flat_map(BTreeMap::values_mut)
    }

    pub fn decode(&self, log: &[u8]) -> postcard::Result<Manifest> {
        let bytes =
            |table| self.entries(table).map(|(name, value)| (name.to_string(), value.read(log).to_vec().into()));
        let unfinished = bytes(Table::Unfinished).next().map(|(_, note)| note);
        let mut manifest = Manifest { notes: bytes(Table::Notes).collect(), unfinished, ..Manifest::default() };
        for number in 0.. {
            let Some((_, root)) = self.decode_table(Table::Root(number), log)?.pop_first() else { break };
            let before = self.decode_table(Table::Before(number), log)?;
            let after = self.decode_table(Table::After(number), log)?;
            manifest.changes.roots.push(RootChanges { before, after, ..root });
        }
        Ok(manifest)
    }

    fn decode_table<T: DeserializeOwned>(&self, table: Table, log: &[u8]) -> postcard::Result<BTreeMap<RelPath, T>> {
        self.entries(table).map(|(path, value)| Ok((path.clone(), postcard::from_bytes(value.read(log))?))).collect()
    }

    fn entries(&self, table: Table) -> impl Iterator<Item = (&RelPath, &Value)> {
        self.tables.get(&table).into_iter().flatten()
    }
}
