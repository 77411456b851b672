//! The [`Layer`] type: its options, its fields and its constructor. The subfolders add its operations.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use dashmap::DashMap;
use parking_lot::Mutex;

use super::change_tracker::ChangeTracker;
use super::clock::Clock;
use super::node::{Attr, FirstRead, Id, Node, Origin, ROOT};
use super::node_table::NodeTable;
use super::storage::contents::Contents;
use super::storage::write_behind::{WriteBehind, WriteBehindGuard};
use super::tree::external_readers::ExternalReaders;
use super::tree::hidden_inodes::HiddenInodes;
use super::tree::pins::Pins;
use crate::change::{RelPath, Root};
use crate::error::{Context, Result};
use crate::sys::dir::Dir;
use crate::sys::stat::Stat;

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
    pub(super) root: Root,
    pub(super) tree: Dir,
    pub(super) options: Options,
    pub(super) observer: Option<Observer>,
    pub(super) hidden_inodes: HiddenInodes,
    pub(super) contents: Arc<Contents>,
    pub(super) table: Arc<NodeTable>,
    pub(super) tracker: Mutex<ChangeTracker>,
    /// Moves on at every step and savepoint. A node already changed in this epoch needs no bookkeeping.
    pub(super) epoch: AtomicU32,
    pub(super) clock: Clock,
    pub(super) write_behind: Arc<WriteBehind>,
    /// The version first read of each file whose node has since been dropped.
    pub(super) first_reads: DashMap<RelPath, FirstRead>,
    pub(super) pins: Pins,
    pub(super) readers: ExternalReaders,
}

impl Layer {
    pub fn new(root: Root, contents: Arc<Contents>, mut options: Options) -> Result<Self> {
        let opening = || format!("cannot open {}", root.path().display());
        let tree = Dir::open(root.path()).context(opening)?;
        let stat = Stat::of(&tree).context(opening)?;
        let origin = Origin { parent: ROOT, dir: Arc::default(), name: Arc::default() };
        let table = Arc::new(NodeTable::new(Node::seen(ROOT, origin, stat)));
        let write_behind = Arc::new(WriteBehind::new(table.clone(), contents.clone()));
        let hidden_inodes =
            HiddenInodes::find(&tree, &options.secret).context(|| "cannot read what is to be hidden")?;
        options.hidden.append(&mut options.secret);
        let (tracker, clock, first_reads, pins, readers) = Default::default();
        Ok(Self {
            root,
            tree,
            options,
            observer: None,
            hidden_inodes,
            contents,
            table,
            tracker,
            epoch: AtomicU32::new(1),
            clock,
            write_behind,
            first_reads,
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

    /// Credits what follows to `step`.
    pub fn begin_step(&self, step: &str) {
        let mut tracker = self.tracker.lock();
        tracker.attribution.begin_step(step);
        self.epoch.fetch_add(1, Relaxed);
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

    /// Writes small files to disk in the background, until the result is dropped.
    pub fn write_behind(self: &Arc<Self>) -> WriteBehindGuard {
        self.write_behind.start()
    }

    pub(super) fn is_hidden(&self, dir: &RelPath, name: &[u8]) -> bool {
        self.options.hidden.iter().any(|hidden| hidden.strip(dir) == Some(name))
    }
}
