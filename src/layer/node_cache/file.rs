//! Saved nodes, in a file in memory. Each is read only when it is first needed, so a run pays for what it touches.
//!
//! The file has the records, and then an index that is sorted by id. Saving appends the nodes that were loaded, and
//! writes a new index. Only the same binary reads the file, so the format is free to change.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashSet;
use parking_lot::Mutex;
use rustix::fs::MemfdFlags;
use serde::{Deserialize, Serialize};
use serde_bytes::Bytes;

use crate::change::RelPath;
use crate::layer::node::{Id, Node, Origin, State};
use crate::sys::stat::{Kind, Stat};

/// The epoch of everything that an earlier attempt saw or read. A layer's own epochs start after it.
pub const INHERITED: u32 = 0;
/// The file is compacted once it has more dead records than live ones, and at least this many bytes of them.
const MIN_GARBAGE: u64 = 1 << 20;

/// A node's id, and the offset and the length of its record.
type Slot = [u8; 16];

#[derive(Serialize, Deserialize)]
struct Record<'a> {
    parent: Id,
    dir: Arc<RelPath>,
    name: &'a Bytes,
    stat: Stat,
    lookups: u64,
    generation: u32,
    /// The kernel may have its pages, and would serve a read without asking.
    is_cached: bool,
    is_marked: bool,
    #[serde(borrow)]
    children: Vec<(&'a Bytes, Id)>,
}

pub struct NodeFile {
    file: File,
    index_at: u64,
    index: Vec<u8>,
    /// The nodes that have been loaded, whose records are out of date.
    loaded: Mutex<HashSet<Id>>,
}

/// The records that are to be saved.
#[derive(Default)]
pub struct Batch {
    bytes: Vec<u8>,
    slots: Vec<(Id, usize, usize)>,
}

impl Batch {
    /// Adds a node as a seen one with the status `stat`. `children` are its entries.
    pub fn add(&mut self, node: &Node, state: &State, stat: Stat, children: Vec<(&Bytes, Id)>) -> io::Result<()> {
        let Origin { parent, dir, name } = node.origin.as_ref().ok_or(io::ErrorKind::InvalidInput)?;
        let State { lookups, generation, first_read_epoch, .. } = *state;
        let is_empty = stat.kind() == Kind::File && stat.size == 0;
        let is_cached =
            is_empty || (stat.kind() == Kind::File && first_read_epoch.is_some()) || state.is_cached.load(Relaxed);
        let is_marked = state.dir.as_ref().is_some_and(|entries| entries.is_marked);
        let (parent, dir, name) = (*parent, dir.clone(), Bytes::new(name));
        let record = Record { parent, dir, name, stat, lookups, generation, is_cached, is_marked, children };
        let at = self.bytes.len();
        postcard::to_io(&record, &mut self.bytes).map_err(io::Error::other)?;
        self.slots.push((node.id, at, self.bytes.len() - at));
        Ok(())
    }
}

impl NodeFile {
    pub fn empty() -> io::Result<Self> {
        Self::open(rustix::fs::memfd_create("overlay-run-nodes", MemfdFlags::CLOEXEC)?.into(), 0)
    }

    pub fn open(file: File, index_at: u64) -> io::Result<Self> {
        let mut index = vec![0; file.metadata()?.len().saturating_sub(index_at) as usize];
        file.read_exact_at(&mut index, index_at)?;
        Ok(Self { file, index_at, index, loaded: Mutex::default() })
    }

    /// Passes the node `id` to `add`, unless there is none or it was loaded before. A concurrent call waits for `add`.
    pub fn load(&self, id: Id, add: impl FnOnce(Node)) -> io::Result<()> {
        let Some(slot) = self.find(id) else { return Ok(()) };
        let mut loaded = self.loaded.lock();
        if loaded.contains(&id) {
            return Ok(());
        }
        let (_, at, length) = decode(slot);
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, at as u64)?;
        let Record { parent, dir, name, stat, lookups, generation, is_cached, is_marked, children } =
            postcard::from_bytes(&bytes).map_err(io::Error::other)?;
        let mut node = Node::seen(id, Origin { parent, dir, name: name[..].into() }, stat);
        let state = node.state.get_mut();
        (state.lookups, state.generation, state.seen) = (lookups, generation, INHERITED);
        state.is_cached = is_cached.into();
        if let Some(entries) = &mut state.dir {
            entries.is_marked = is_marked;
            entries.seen = children.into_iter().map(|(name, id)| (name[..].into(), id)).collect();
        }
        add(node);
        loaded.insert(id);
        Ok(())
    }

    /// Takes the nodes that are here and have not been loaded out of `ids`.
    pub fn remove_unloaded(&self, ids: &mut Vec<Id>) {
        ids.sort_unstable();
        let (loaded, mut saved) = (self.loaded.lock(), self.slots().iter().map(|slot| decode(slot).0).peekable());
        ids.retain(|id| {
            while saved.next_if(|saved| saved < id).is_some() {}
            saved.peek() != Some(id) || loaded.contains(id)
        });
    }

    /// How many nodes have not been loaded.
    pub fn count(&self) -> usize {
        self.slots().len() - self.loaded.lock().len()
    }

    /// Replaces the nodes that were loaded with `batch`. Returns the arguments for the next [`Self::open`]. Nothing may be
    /// loaded afterwards.
    pub fn save(&self, Batch { bytes, mut slots }: Batch) -> io::Result<(File, u64)> {
        let mut index_at = self.index_at + bytes.len() as u64;
        u32::try_from(index_at).map_err(io::Error::other)?;
        self.file.write_all_at(&bytes, self.index_at)?;
        slots.sort_unstable();
        let mut loaded = Vec::from_iter(self.loaded.lock().iter().copied());
        loaded.sort_unstable();
        let (mut loaded, mut added) = (loaded.into_iter().peekable(), slots.into_iter().peekable());
        let place = |(id, at, length)| encode(id, self.index_at as usize + at, length);
        let mut index = Vec::with_capacity(self.slots().len() + added.len());
        for slot in self.slots() {
            let id = decode(slot).0;
            index.extend(std::iter::from_fn(|| added.next_if(|new| new.0 < id)).map(place));
            if loaded.next_if_eq(&id).is_none() {
                index.push(*slot);
            }
        }
        index.extend(added.map(place));
        let live = index.iter().map(|slot| decode(slot).2 as u64).sum::<u64>();
        if index_at - live > live.max(MIN_GARBAGE) {
            index_at = self.compact(&mut index, index_at)?;
        }
        self.file.write_all_at(index.as_flattened(), index_at)?;
        self.file.set_len(index_at + index.as_flattened().len() as u64)?;
        Ok((self.file.try_clone()?, index_at))
    }

    /// Moves the live records to the start of the file, and returns where they end.
    fn compact(&self, index: &mut [Slot], end: u64) -> io::Result<u64> {
        let (mut old, mut new) = (vec![0; end as usize], Vec::new());
        self.file.read_exact_at(&mut old, 0)?;
        for slot in index {
            let (id, at, length) = decode(slot);
            *slot = encode(id, new.len(), length);
            new.extend_from_slice(old.get(at..at + length).ok_or(io::ErrorKind::InvalidData)?);
        }
        self.file.write_all_at(&new, 0).map(|()| new.len() as u64)
    }

    fn slots(&self) -> &[Slot] {
        self.index.as_chunks().0
    }

    fn find(&self, id: Id) -> Option<&Slot> {
        self.slots().get(self.slots().binary_search_by_key(&id, |slot| decode(slot).0).ok()?)
    }
}

fn encode(id: Id, at: usize, length: usize) -> Slot {
    (u128::from(id) << 64 | (at as u128) << 32 | length as u128).to_ne_bytes()
}

fn decode(slot: &Slot) -> (Id, usize, usize) {
    let bits = u128::from_ne_bytes(*slot);
    ((bits >> 64) as Id, (bits >> 32) as u32 as usize, bits as u32 as usize)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// Each round drops, changes and adds nodes. There are enough rounds for the file to be compacted.
    #[test]
    fn nodes_survive_many_saves_and_the_file_stays_small() {
        let (mut file, mut model) = (NodeFile::empty().unwrap(), BTreeMap::new());
        for round in 1..60 {
            let mut batch = Batch::default();
            for id in (2..1000).filter(|id| (id + round) % 3 == 0) {
                let mut found = None;
                file.load(id, |node| found = Some(node.attr().stat.size)).unwrap();
                assert_eq!(found, model.remove(&id));
                file.load(id, |_| panic!("{id} was loaded twice")).unwrap();
                if (id * round) % 7 != 0 {
                    let stat = Stat { size: id * round, mode: libc::S_IFREG, ..Stat::default() };
                    let node =
                        Node::seen(id, Origin { parent: 1, dir: Arc::default(), name: [b'n'; 250].into() }, stat);
                    batch.add(&node, &node.state.read(), stat, Vec::new()).unwrap();
                    model.insert(id, stat.size);
                }
            }
            let (saved, index_at) = file.save(batch).unwrap();
            assert!(saved.metadata().unwrap().len() < 2 * MIN_GARBAGE);
            file = NodeFile::open(saved, index_at).unwrap();
            assert_eq!(file.count(), model.len());
        }
    }
}
