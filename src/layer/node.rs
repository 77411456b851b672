//! The layer's nodes, as data.

use std::io;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::RwLock;
use rustix::io::Errno;

use super::attribution::SharedAuthors;
use super::storage::contents::Blob;
use crate::change::{Content, RelPath, Version};
use crate::sys::stat::{Kind, Stat, Time};
use crate::sys::xattr::Xattrs;

/// Names a node, and is the inode number that it shows.
pub type Id = u64;

/// The root directory. It alone shows another inode number than its id.
pub const ROOT: Id = 1;

pub type Name = Arc<[u8]>;

/// What a node shows.
#[derive(Clone, Copy, Debug)]
pub struct Attr {
    pub id: Id,
    /// Moves on when a return to a savepoint makes whatever was cached under this id wrong.
    pub generation: u32,
    pub stat: Stat,
}

pub struct Node {
    pub id: Id,
    /// The entry of the tree that this node began as.
    pub origin: Option<Origin>,
    pub state: RwLock<State>,
}

pub struct Origin {
    pub parent: Id,
    pub dir: Arc<RelPath>,
    pub name: Name,
}

impl Origin {
    pub fn path(&self) -> RelPath {
        self.dir.join(&self.name)
    }
}

pub struct State {
    pub stat: Stat,
    /// How many times the node was handed out and not yet forgotten.
    pub lookups: u64,
    pub generation: u32,
    /// The epoch in which it was found in the tree.
    pub seen: u32,
    /// The epoch in which the tree's bytes were first read through this node.
    pub first_read_epoch: Option<u32>,
    pub dir: Option<Box<Entries>>,
    pub own: Option<Box<OwnedState>>,
}

/// The version of a file that was read first, and the epoch in which that was.
#[derive(Clone, Copy)]
pub struct FirstRead {
    pub version: Version,
    pub epoch: u32,
}

/// A directory's entries: the tree's, overlaid by the layer's own.
#[derive(Default)]
pub struct Entries {
    /// The directory of the tree that shows through, unless the attempt made this one.
    pub source: Option<Arc<RelPath>>,
    pub seen: HashMap<Name, Id>,
    pub own: HashMap<Name, Entry>,
    /// The names and their cookies, while a listing is under way.
    pub listing: Option<Arc<[(u64, Name)]>>,
}

/// A name that the attempt has used.
#[derive(Clone, Default)]
pub struct Entry {
    pub node: Option<Id>,
    /// The tree's entry of this name was taken over, and no longer shows through.
    pub hides_tree_entry: bool,
    /// Who wrote what last had this name, to be credited with whatever has it next.
    pub by: SharedAuthors,
}

impl Entry {
    /// Whether this settles what the name means, with no need to ask the tree.
    pub fn overrides_tree(&self) -> bool {
        self.hides_tree_entry || self.node.is_some()
    }
}

/// What an owned node has beyond its status. A savepoint keeps a clone.
#[derive(Clone)]
pub struct OwnedState {
    /// The last epoch in which it was prepared for a change, and for one to its bytes.
    pub epoch: u32,
    pub edited: u32,
    /// The last epoch in which a return to a savepoint gave it a new mtime.
    pub refreshed: u32,
    /// Its names: one at most for a directory, and none once it is unlinked.
    pub links: Vec<(Id, Name)>,
    pub body: Body,
    /// `None` while they are the tree's.
    pub xattrs: Option<Arc<Xattrs>>,
    /// Its times were set outright.
    pub retimed: bool,
    pub by: SharedAuthors,
    pub taken: Option<Box<Taken>>,
}

/// The tree's side of an owned node that began there.
#[derive(Clone)]
pub struct Taken {
    /// The tree's node, as it was when the layer took it over.
    pub source: Stat,
    /// Older than `source` if an earlier version had been read.
    pub base: Version,
    pub saved: Option<Content>,
    /// When it first left its place.
    pub moved: Option<Time>,
}

#[derive(Clone)]
pub enum Body {
    /// Still the tree's.
    Tree,
    File(Arc<Blob>),
    Dir,
    Symlink(Arc<[u8]>),
    Special,
}

impl Node {
    /// A view of the tree's entry at `origin`.
    pub fn seen(id: Id, origin: Origin, stat: Stat) -> Self {
        let source = (stat.kind() == Kind::Dir).then(|| Arc::new(origin.path()));
        Self::new(id, Some(origin), stat, source, None)
    }

    /// A node that the attempt made.
    pub fn made(id: Id, stat: Stat, own: OwnedState) -> Self {
        Self::new(id, None, stat, None, Some(Box::new(own)))
    }

    fn new(
        id: Id,
        origin: Option<Origin>,
        stat: Stat,
        source: Option<Arc<RelPath>>,
        own: Option<Box<OwnedState>>,
    ) -> Self {
        let dir = (stat.kind() == Kind::Dir).then(|| Box::new(Entries { source, ..Entries::default() }));
        Self {
            id,
            origin,
            state: RwLock::new(State { stat, lookups: 0, generation: 0, seen: 0, first_read_epoch: None, dir, own }),
        }
    }

    pub fn attr(&self) -> Attr {
        self.state.read().attr(self.id)
    }

    pub fn kind(&self) -> Kind {
        self.state.read().stat.kind()
    }

    /// Counts one more use, which [`super::Layer::forget`] takes back.
    pub fn add_lookup(&self) -> Attr {
        let mut state = self.state.write();
        state.lookups += 1;
        state.attr(self.id)
    }

    pub fn tree_path(&self) -> io::Result<RelPath> {
        Ok(self.origin.as_ref().ok_or(Errno::STALE)?.path())
    }
}

impl State {
    pub fn attr(&self, id: Id) -> Attr {
        let ino = if id == ROOT { self.stat.ino } else { id };
        let nlink = if self.is_unlinked() { 0 } else { self.stat.nlink };
        Attr { id, generation: self.generation, stat: Stat { ino, nlink, ..self.stat } }
    }

    pub fn entries(&self) -> io::Result<&Entries> {
        Ok(self.dir.as_deref().ok_or(Errno::NOTDIR)?)
    }

    pub fn entries_mut(&mut self) -> io::Result<&mut Entries> {
        Ok(self.dir.as_deref_mut().ok_or(Errno::NOTDIR)?)
    }

    /// Sets or clears the layer's own entry for `name` in this directory, and returns the previous one.
    pub fn replace_entry(&mut self, name: &Name, entry: Option<Entry>) -> io::Result<Option<Entry>> {
        let own = &mut self.entries_mut()?.own;
        Ok(match entry {
            Some(entry) => own.insert(name.clone(), entry),
            None => own.remove(name),
        })
    }

    pub fn own_mut(&mut self) -> io::Result<&mut OwnedState> {
        Ok(self.own.as_deref_mut().ok_or(Errno::STALE)?)
    }

    pub fn body(&self) -> &Body {
        self.own.as_ref().map_or(&Body::Tree, |own| &own.body)
    }

    /// The tree's node that this one shows, or showed until it was changed.
    pub fn source(&self) -> &Stat {
        self.own.as_ref().and_then(|own| own.taken.as_ref()).map_or(&self.stat, |taken| &taken.source)
    }

    pub fn is_unlinked(&self) -> bool {
        self.own.as_ref().is_some_and(|own| own.links.is_empty())
    }
}

impl OwnedState {
    pub fn new(epoch: u32, body: Body) -> Self {
        let xattrs = (!matches!(body, Body::Tree)).then(Arc::default);
        Self {
            epoch,
            edited: 0,
            refreshed: 0,
            links: Vec::new(),
            body,
            xattrs,
            retimed: false,
            by: SharedAuthors::default(),
            taken: None,
        }
    }
}
