//! The [`Layer`] type: its options, its fields and its constructor. The subfolders add its operations.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use dashmap::DashMap;
use parking_lot::Mutex;

use super::change_tracker::ChangeTracker;
use super::clock::Clock;
use super::damage::DamageMarks;
use super::dirty::Dirty;
use super::node::{Attr, FirstRead, Id, Node, Origin, ROOT};
use super::node_cache::cached_reads::CachedReads;
use super::node_cache::file::INHERITED;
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
use crate::sys::threads::sharded_map;

/// A callback for each entry of the tree that the layer finds. It gets the entry's directory, name and status. It runs
/// with that directory locked, so it must not call the layer.
pub type Observer = Box<dyn Fn(&RelPath, &[u8], &Stat) + Send + Sync>;

/// How a layer treats its root.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Paths that are invisible in the layer. They cannot be replaced, moved or removed.
    pub hidden: Vec<RelPath>,
    /// Lets a step make a file of its own at a hidden path. That suits a layer which is never committed.
    pub can_shadow_hidden: bool,
    /// Like `hidden`, but also hides every other name, such as a hard link, of the files at or beneath these paths.
    pub secret: Vec<RelPath>,
    /// Set when this is the only group that the steps' namespace maps. Such steps cannot copy a file's group or ACL. So
    /// a file that replaces another inherits both from it.
    pub only_group: Option<u32>,
    /// Selects the files whose base is always saved when they are replaced, even if they are large or binary.
    pub keeps_base: Option<fn(&RelPath) -> bool>,
    /// Selects the files that are never modified in place. An external change to their timestamps does not fail a read.
    pub is_immutable: Option<fn(&RelPath) -> bool>,
    /// Set if a later layer may inherit its nodes.
    pub is_carried_over: bool,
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
    pub(super) dirty: Arc<Dirty>,
    /// Increases at every step and savepoint. A node that was already changed in this epoch needs no new undo record.
    pub(super) epoch: AtomicU32,
    pub(super) clock: Clock,
    pub(super) write_behind: Arc<WriteBehind>,
    /// For each file whose node has been dropped, the version that was read first.
    pub(super) first_reads: DashMap<RelPath, FirstRead>,
    /// Set if the layer has inherited nodes.
    pub(super) cached_reads: OnceLock<CachedReads>,
    pub(super) pins: Pins,
    pub(super) damage: DamageMarks,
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
        let (clock, pins, readers) = Default::default();
        let tracker = ChangeTracker::default();
        Ok(Self {
            root,
            tree,
            options,
            observer: None,
            hidden_inodes,
            contents,
            table,
            dirty: tracker.dirty.clone(),
            tracker: tracker.into(),
            epoch: AtomicU32::new(1),
            clock,
            write_behind,
            first_reads: sharded_map(),
            cached_reads: OnceLock::new(),
            pins,
            damage: DamageMarks::default(),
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

    /// Credits all later changes to `step`.
    pub fn begin_step(&self, step: &str) {
        let mut tracker = self.tracker.lock();
        tracker.attribution.begin_step(step);
        let epoch = self.epoch.fetch_add(1, Relaxed) + 1;
        if tracker.first_step.is_none() {
            tracker.first_step = Some(epoch);
            // No step of this attempt can have read a version that was gone from the cache before the first one began.
            self.cached_reads.get().inspect(|reads| reads.clear());
            self.first_reads.retain(|_, read| read.epoch != INHERITED);
        }
    }

    pub fn attr(&self, id: Id) -> io::Result<Attr> {
        Ok(self.table.get(id)?.attr())
    }

    /// Returns the files that the attempt replaced or removed, and that another program has opened in the tree since
    /// the last call.
    pub fn take_externally_opened(&self) -> Vec<RelPath> {
        self.readers.take_opened(&self.tree)
    }

    /// Another descriptor of the inotify instance that detects those, if there is one.
    pub fn inotify(&self) -> Option<std::os::fd::OwnedFd> {
        self.readers.inotify()
    }

    /// How many of the tree's nodes it has taken over.
    pub fn taken_count(&self) -> usize {
        self.tracker.lock().taken.len()
    }

    /// Starts closing the inotify instance. That is the slow part of dropping the layer, and this lets it overlap with
    /// the unmount.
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
