//! The copy-on-write tree: one root, as an attempt sees it. Knows nothing of FUSE or git, and never writes to the root.
//!
//! Names and metadata live in memory, contents in [`Contents`]. A node starts out *seen*: a cached view of an entry of
//! the tree, dropped when its user forgets it or the tree moves on. Its first change makes it, and every directory above
//! it, *owned*, and owned nodes are all that a change set is made of.
//!
//! Locks are taken in the order ledger, directory, entry. Only changes take the ledger, so lookups and reads share no
//! lock. The caller checks permissions, and does not overlap a change to a directory with a lookup in it.

mod acl;
mod change_set;
mod change_tracker;
mod node;
mod node_table;
mod ops;
mod savepoint;
mod storage;
#[cfg(test)]
mod tests;
mod tree;

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use dashmap::DashMap;
use parking_lot::Mutex;

use self::change_tracker::{Clock, Ledger};
pub use self::change_tracker::{Mark, Stale};
pub use self::node::{Attr, Id, ROOT};
use self::node::{FirstRead, Node, Origin};
use self::node_table::Table;
pub use self::ops::metadata::{NewMeta, XattrMode};
pub use self::ops::names::{NewNode, RenameMode};
pub use self::storage::contents::Contents;
pub use self::storage::quota::Limits;
use self::storage::write_behind::Behind;
use self::tree::external_readers::Readers;
use self::tree::hidden_inodes::Secrets;
use self::tree::pins::Pins;
use crate::change::{RelPath, Root};
use crate::error::{Context, Result};
use crate::sys::dir::Dir;
use crate::sys::stat::Stat;

/// The name of the process behind a change, where it is known.
pub type Process = Option<Arc<str>>;

/// Told of each entry of the tree as it comes into view: its directory, its name and its status. It is called with
/// that directory locked, so it must not call the layer.
pub type Observer = Box<dyn Fn(&RelPath, &[u8], &Stat) + Send + Sync>;

/// How a layer treats its root.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Paths that do not show, and that cannot be replaced, moved or removed.
    pub hidden: Vec<RelPath>,
    /// Hidden likewise, and so is any other name of what is at or beneath them.
    pub secret: Vec<RelPath>,
    /// Set when the steps can name no group but this one, nor copy an access list. A file that replaces another then
    /// takes over both.
    pub only_group: Option<u32>,
    /// Picks the files whose base is saved when they are replaced, however large and whatever they hold.
    pub keeps_base: Option<fn(&RelPath) -> bool>,
    /// Picks the files whose bytes never change in place, so that new times outside do not stop a reader.
    pub is_immutable: Option<fn(&RelPath) -> bool>,
}

/// One root with an attempt's changes on top.
pub struct Layer {
    root: Root,
    tree: Dir,
    options: Options,
    observer: Option<Observer>,
    secrets: Secrets,
    contents: Arc<Contents>,
    table: Table,
    ledger: Mutex<Ledger>,
    /// Moves on at every step and savepoint. A node already changed in this epoch needs no bookkeeping.
    epoch: AtomicU32,
    clock: Clock,
    behind: Behind,
    /// The version first read of each file whose node has since been dropped.
    served: DashMap<RelPath, FirstRead>,
    pins: Pins,
    readers: Readers,
}

impl Layer {
    pub fn new(root: Root, contents: Arc<Contents>, mut options: Options) -> Result<Self> {
        let opening = || format!("cannot open {}", root.path().display());
        let tree = Dir::open(root.path()).context(opening)?;
        let stat = Stat::of(&tree).context(opening)?;
        let origin = Origin { parent: ROOT, dir: Arc::default(), name: Arc::default() };
        let table = Table::new(Node::seen(ROOT, origin, stat));
        let secrets = Secrets::find(&tree, &options.secret).context(|| "cannot read what is to be hidden")?;
        options.hidden.append(&mut options.secret);
        let (ledger, clock, behind, served, pins, readers) = Default::default();
        Ok(Self {
            root,
            tree,
            options,
            observer: None,
            secrets,
            contents,
            table,
            ledger,
            epoch: AtomicU32::new(1),
            clock,
            behind,
            served,
            pins,
            readers,
        })
    }

    pub fn observed_by(self, observer: Observer) -> Self {
        Self { observer: Some(observer), ..self }
    }

    pub fn root(&self) -> &Root {
        &self.root
    }

    /// The real directory beneath the layer.
    pub fn tree(&self) -> &Dir {
        &self.tree
    }

    /// Where written bytes go.
    pub fn contents(&self) -> &Contents {
        &self.contents
    }

    pub fn attr(&self, id: Id) -> io::Result<Attr> {
        Ok(self.table.get(id)?.attr())
    }

    /// The tree's files that were opened outside after the attempt had replaced or removed them, since the last call.
    pub fn take_read_outside(&self) -> Vec<RelPath> {
        self.readers.take_opened(&self.tree)
    }

    /// Begins the slow part of dropping the layer, so that it overlaps with the end of the mount.
    pub fn stop_watching(&self) {
        self.readers.close();
    }

    fn is_hidden(&self, dir: &RelPath, name: &[u8]) -> bool {
        self.options.hidden.iter().any(|hidden| hidden.strip(dir) == Some(name))
    }
}
