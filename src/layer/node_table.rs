//! Maps ids to nodes, and allocates the ids.
//!
//! A node from the tree gets its real inode number, so that git's index stays valid. That number may already be in use
//! by a hard link, another mount or an older version of the file. The node then gets the same low 32 bits, which are
//! all that git stores, with new high bits. Ids stay below 2^53 for as long as possible, because JavaScript holds them
//! in a double.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use dashmap::{DashMap, Entry};
use rustix::io::Errno;

use super::node::{Id, Node, Origin, OwnedState, ROOT};
use super::node_cache::file::NodeFile;
use crate::sys::stat::Stat;
use crate::sys::threads::sharded_map;

/// The ids of nodes that the attempt made. None is used twice.
const MADE: std::ops::Range<Id> = 1 << 48..1 << 49;

pub struct NodeTable {
    nodes: DashMap<Id, Arc<Node>, foldhash::fast::RandomState>,
    next_made: AtomicU64,
    next_high: AtomicU64,
    /// The nodes of an earlier layer. Each moves to `nodes` when it is first needed.
    inherited: OnceLock<NodeFile>,
}

impl NodeTable {
    pub fn new(root: Node) -> Self {
        let nodes = sharded_map();
        nodes.insert(ROOT, Arc::new(root));
        let (next_made, next_high) = (AtomicU64::new(MADE.start + 2), AtomicU64::new(MADE.end >> 32));
        Self { nodes, next_made, next_high, inherited: OnceLock::new() }
    }

    pub fn get(&self, id: Id) -> io::Result<Arc<Node>> {
        if let Some(node) = self.nodes.get(&id) {
            return Ok(node.clone());
        }
        self.load(id)?;
        Ok(self.nodes.get(&id).ok_or(Errno::STALE)?.clone())
    }

    /// Call this while the table has only its root. `next_high` is that of the table that saved `file`.
    pub fn inherit(&self, file: NodeFile, next_high: u64) -> io::Result<()> {
        let root = self.get(ROOT)?;
        file.load(ROOT, |saved| root.state.write().dir = saved.state.into_inner().dir)?;
        self.next_high.store(next_high, Relaxed);
        self.inherited.set(file).or(Err(Errno::EXIST.into()))
    }

    /// The inherited nodes, of which there may be none.
    pub fn node_file(&self) -> io::Result<&NodeFile> {
        match self.inherited.get() {
            Some(file) => Ok(file),
            None => NodeFile::empty().map(|file| self.inherited.get_or_init(|| file)),
        }
    }

    pub fn next_high(&self) -> u64 {
        self.next_high.load(Relaxed)
    }

    fn load(&self, id: Id) -> io::Result<()> {
        self.inherited.get().map_or(Ok(()), |file| file.load(id, |node| _ = self.nodes.insert(id, Arc::new(node))))
    }

    pub fn add_seen(&self, origin: Origin, stat: Stat) -> Arc<Node> {
        let mut id = stat.ino;
        loop {
            if id > ROOT
                && !MADE.contains(&id)
                && self.load(id).is_ok()
                && let Entry::Vacant(free) = self.nodes.entry(id)
            {
                return free.insert(Arc::new(Node::seen(id, origin, stat))).clone();
            }
            id = self.spare_id(stat.ino);
        }
    }

    /// An id that was never given out, with the low 32 bits of `like`.
    pub fn spare_id(&self, like: u64) -> Id {
        self.next_high.fetch_add(1, Relaxed) << 32 | like & 0xffff_ffff
    }

    pub fn add_made(&self, stat: Stat, own: OwnedState) -> Arc<Node> {
        let node = Arc::new(Node::made(self.next_made.fetch_add(1, Relaxed), stat, own));
        self.put_back(&node);
        node
    }

    /// Keeps [`Self::add_made`] from using `id`, which an earlier run gave a node. Returns whether it is such an id.
    pub fn reserve_made(&self, id: Id) -> bool {
        let is_made = (MADE.start..MADE.start.midpoint(MADE.end)).contains(&id);
        if is_made {
            self.next_made.fetch_max(id + 1, Relaxed);
        }
        is_made
    }

    /// Leaves out the inherited nodes that nothing has needed.
    pub fn all(&self) -> Vec<Arc<Node>> {
        self.nodes.iter().map(|node| node.clone()).collect()
    }

    pub fn put_back(&self, node: &Arc<Node>) {
        self.nodes.insert(node.id, node.clone());
    }

    pub fn remove(&self, node: &Arc<Node>) {
        self.nodes.remove_if(&node.id, |_, found| Arc::ptr_eq(found, node));
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.nodes.len()
    }
}
