//! Maps ids to nodes, and allocates the ids.
//!
//! A node from the tree gets its real inode number, so that git's index stays valid. That number may already be in use
//! by a hard link, another mount or an older version of the file. The node then gets the same low 32 bits, which are
//! all that git stores, with new high bits. Ids stay below 2^53 for as long as possible, because JavaScript holds them
//! in a double.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dashmap::{DashMap, Entry};
use rustix::io::Errno;

use super::node::{Id, Node, Origin, OwnedState, ROOT};
use crate::sys::stat::Stat;

/// The ids of nodes that the attempt made. None is used twice.
const MADE: std::ops::Range<Id> = 1 << 48..1 << 49;

pub struct NodeTable {
    nodes: DashMap<Id, Arc<Node>, foldhash::fast::RandomState>,
    next_made: AtomicU64,
    next_high: AtomicU64,
}

impl NodeTable {
    pub fn new(root: Node) -> Self {
        let nodes = DashMap::from_iter([(ROOT, Arc::new(root))]);
        Self { nodes, next_made: AtomicU64::new(MADE.start + 2), next_high: AtomicU64::new(MADE.end >> 32) }
    }

    pub fn get(&self, id: Id) -> io::Result<Arc<Node>> {
        Ok(self.nodes.get(&id).ok_or(Errno::STALE)?.clone())
    }

    pub fn add_seen(&self, origin: Origin, stat: Stat) -> Arc<Node> {
        let mut id = stat.ino;
        loop {
            if id > ROOT
                && !MADE.contains(&id)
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
