//! The data of a node (the layer's inode) and of a directory's entries.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use parking_lot::RwLock;
use rustix::io::Errno;

use super::attribution::SharedAuthors;
use super::storage::blob::Blob;
use crate::change::{Content, RelPath, Version};
use crate::sys::stat::{Kind, Stat, Time};
use crate::sys::xattr::Xattrs;

/// Identifies a node. It is also the inode number that the node reports.
pub type Id = u64;

/// The root directory. It is the only node whose inode number differs from its id.
pub const ROOT: Id = 1;

pub type Name = Arc<[u8]>;

/// The attributes that a node reports.
#[derive(Clone, Copy, Debug)]
pub struct Attr {
    pub id: Id,
    /// Increases when a return to a savepoint invalidates everything that was cached under this id.
    pub generation: u32,
    pub stat: Stat,
}

pub struct Node {
    pub id: Id,
    /// The entry of the tree that this node came from. `None` if the attempt created the node.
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
    /// The lookup count: how many times the node was returned to the caller and not yet forgotten.
    pub lookups: u64,
    pub generation: u32,
    /// The epoch in which it was found in the tree.
    pub seen: u32,
    /// The epoch in which the tree's bytes were first read through this node.
    pub first_read_epoch: Option<u32>,
    /// It is inherited from an earlier layer, and the kernel may serve its bytes without asking.
    pub is_cached: AtomicBool,
    /// Another program had the file open for writing at that read. It is set only for [`super::Options::is_carried_over`].
    pub had_writer: bool,
    pub dir: Option<Box<Entries>>,
    pub own: Option<Box<OwnedState>>,
}

/// The version of a file that was read first, and the epoch of that read.
#[derive(Clone, Copy)]
pub struct FirstRead {
    pub version: Version,
    pub epoch: u32,
}

/// A directory's entries: the tree's, overlaid by the layer's own.
#[derive(Default)]
pub struct Entries {
    /// The directory of the tree whose entries appear in this one. `None` if the attempt created this directory.
    pub source: Option<Arc<RelPath>>,
    pub seen: HashMap<Name, Id>,
    pub own: HashMap<Name, Entry>,
    /// Counts the changes to `own` that may have made a name appear.
    pub additions: u64,
    /// The latest listing, until it has been read to its end.
    pub listing: Option<Arc<Listing>>,
    /// The kernel's inode has a fanotify mark, which reports the files that are opened in it.
    pub is_marked: bool,
}

/// The names that a directory had at one moment.
pub struct Listing {
    /// In the order of their readdir cookies.
    pub names: Box<[(u64, Name)]>,
    /// How many of the first names are known to have been removed since.
    pub removed: AtomicUsize,
    /// For as long as the directory has this stamp, it has no other names.
    pub stamp: Option<ListingStamp>,
}

/// [`Entries::additions`], and the version of the tree's directory if there is one.
pub type ListingStamp = (u64, Option<Version>);

/// A name that the attempt has used.
#[derive(Clone, Default)]
pub struct Entry {
    pub node: Option<Id>,
    /// The tree's entry of this name was taken over, so it is no longer visible. With no `node`, this is a whiteout.
    pub hides_tree_entry: bool,
    /// The authors of the last node that had this name. They are also credited with the next node that gets it.
    pub by: SharedAuthors,
}

impl Entry {
    /// Whether this entry alone resolves the name, so that the tree need not be consulted.
    pub fn overrides_tree(&self) -> bool {
        self.hides_tree_entry || self.node.is_some()
    }
}

/// The extra state of an owned node. The undo log keeps a clone of it.
#[derive(Clone)]
pub struct OwnedState {
    /// `epoch` is the last epoch in which the node was prepared for any change. `edited` is the same for a change to
    /// its contents.
    pub epoch: u32,
    pub edited: u32,
    /// The last epoch in which a return to a savepoint gave it a new mtime.
    pub refreshed: u32,
    /// The node's names, each with its directory. A directory has at most one. An unlinked node has none.
    pub links: Vec<(Id, Name)>,
    pub body: Body,
    /// `None` while the extended attributes are still read from the tree.
    pub xattrs: Option<Arc<Xattrs>>,
    /// The timestamps were set explicitly, as by `touch`.
    pub retimed: bool,
    pub by: SharedAuthors,
    pub taken: Option<Box<Taken>>,
}

/// What an owned node remembers about the entry of the tree that it was taken over from.
#[derive(Clone)]
pub struct Taken {
    /// The tree's node, as it was when the layer took it over.
    pub source: Stat,
    /// The version that the commit checks for conflicts. It is older than `source` if a step had read an earlier
    /// version.
    pub base: Version,
    pub saved: Option<Content>,
    /// When the node was taken over.
    pub at: Time,
    /// When the node was first renamed or unlinked.
    pub moved: Option<Time>,
}

#[derive(Clone)]
pub enum Body {
    /// Not copied up: the contents are still read from the tree.
    Tree,
    File(Arc<Blob>),
    Dir,
    Symlink(Arc<[u8]>),
    Special,
}

impl Node {
    /// Creates a seen node for the tree's entry at `origin`.
    pub fn seen(id: Id, origin: Origin, stat: Stat) -> Self {
        let source = (stat.kind() == Kind::Dir).then(|| Arc::new(origin.path()));
        Self::new(id, Some(origin), stat, source, None)
    }

    /// Creates a node that has no counterpart in the tree.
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
            state: RwLock::new(State {
                stat,
                lookups: 0,
                generation: 0,
                seen: 0,
                first_read_epoch: None,
                had_writer: false,
                is_cached: AtomicBool::new(false),
                dir,
                own,
            }),
        }
    }

    pub fn attr(&self) -> Attr {
        self.state.read().attr(self.id)
    }

    pub fn kind(&self) -> Kind {
        self.state.read().stat.kind()
    }

    /// Increments the lookup count and returns the attributes. [`super::Layer::forget`] decrements it.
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
        let Entries { own, additions, .. } = self.entries_mut()?;
        let (has_node, hides) = entry.as_ref().map_or((false, false), |it| (it.node.is_some(), it.hides_tree_entry));
        let was = match entry {
            Some(entry) => own.insert(name.clone(), entry),
            None => own.remove(name),
        };
        *additions += u64::from(has_node || (!hides && was.as_ref().is_some_and(|was| was.hides_tree_entry)));
        Ok(was)
    }

    pub fn own_mut(&mut self) -> io::Result<&mut OwnedState> {
        Ok(self.own.as_deref_mut().ok_or(Errno::STALE)?)
    }

    pub fn body(&self) -> &Body {
        self.own.as_ref().map_or(&Body::Tree, |own| &own.body)
    }

    /// The status of the tree's node. For an owned node, that is its status when it was taken over.
    pub fn source(&self) -> &Stat {
        self.own.as_ref().and_then(|own| own.taken.as_ref()).map_or(&self.stat, |taken| &taken.source)
    }

    pub fn is_unlinked(&self) -> bool {
        self.own.as_ref().is_some_and(|own| own.links.is_empty())
    }
}

/// Nearly every file has no attribute, and all of those share one map.
pub fn share_xattrs(xattrs: Xattrs) -> Arc<Xattrs> {
    static NONE: LazyLock<Arc<Xattrs>> = LazyLock::new(Arc::default);
    if xattrs.is_empty() { NONE.clone() } else { Arc::new(xattrs) }
}

impl OwnedState {
    pub fn new(epoch: u32, body: Body) -> Self {
        let xattrs = (!matches!(body, Body::Tree)).then(|| share_xattrs(Xattrs::new()));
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
