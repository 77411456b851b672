//! The change set: plain data that says what an attempt changed. The layer produces it, and commits and reports read
//! it.
//!
//! A root's changes are two maps. `before` names every node of the tree that the attempt removed, replaced, moved or
//! altered, by its path **in the tree**. `after` names every node that it made, moved or altered, by its path **once
//! the changes have landed**. The two kinds of path differ only beneath a renamed directory. The result is the tree,
//! less `before`, plus `after`. These hold for every change set:
//!
//! - A node with [`Body::Existing`] has a `from`, which is in `before`, and no other such node has the same one.
//!   An existing directory brings along every entry that is not itself in `before`.
//! - A directory in `before` that no existing node comes from was removed, and each entry it had is in `before`.
//! - The parent of a path in `after` is a directory in `after`, or one of the tree's that is not in `before`.
//!   A directory that only gained or lost entries is in neither map.
//!
//! These types are stored as they are declared, so a change to any of them needs a new format version.

pub mod content;
mod damage;
mod files;
mod path;
mod rules;
mod split;
mod version;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use self::content::ranges::absent_is_damage;
pub use self::content::{Bytes, Content, Opened, digest};
pub use self::damage::Damage;
pub use self::files::{FileChange, Side, Source};
pub use self::path::{MAX_DEPTH, RelPath, above, beneath};
pub use self::rules::{Phase, Policy, Rules, Treatment};
pub use self::version::Version;
use crate::sys::stat::{Kind, Stat, Time};
use crate::sys::xattr::Xattrs;

/// Everything that an attempt changed. The first root is the tree.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ChangeSet {
    pub roots: Vec<RootChanges>,
}

impl ChangeSet {
    pub fn is_empty(&self) -> bool {
        self.roots.iter().all(RootChanges::is_empty)
    }

    /// Retargets the changes at the directories that are now at the roots' paths. Each changed path is still checked for
    /// a conflict.
    pub fn accept_replaced_roots(&mut self) {
        for changes in &mut self.roots {
            if let Ok(now) = Root::at(changes.root.path()) {
                changes.root = now;
            }
        }
    }
}

/// The changes within one root.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RootChanges {
    pub root: Root,
    pub before: BTreeMap<RelPath, Base>,
    pub after: BTreeMap<RelPath, Node>,
    pub rules: Rules,
}

impl RootChanges {
    pub fn is_empty(&self) -> bool {
        self.before.is_empty() && self.after.is_empty()
    }

    /// The path in the tree that corresponds to the final `path`. They differ only if a directory above it was renamed.
    /// `None` inside a directory that the attempt made.
    pub fn place_in_tree(&self, path: &RelPath) -> Option<RelPath> {
        let Some((dir, node)) = above(&self.after, path).next() else {
            return Some(path.clone());
        };
        Some(node.existing()?.join(path.strip(dir)?))
    }

    /// The final path of the tree's `path`, after renames of the directories above it; `None` inside a removed one.
    pub fn final_path(&self, path: &RelPath) -> Option<RelPath> {
        let Some((dir, _)) = above(&self.before, path).next() else { return Some(path.clone()) };
        let is_its = |node: &Node| node.existing() == Some(dir);
        let in_place = self.after.get_key_value(dir).filter(|(_, node)| is_its(node));
        Some(in_place.or_else(|| self.after.iter().find(|(_, node)| is_its(node)))?.0.join(path.strip(dir)?))
    }

    /// Whether nothing changes but timestamps.
    pub fn only_retimes(&self) -> bool {
        self.before.len() == self.after.len() && self.after.iter().all(|(path, node)| node.is_only_retimed_at(path))
    }

    /// Each entry of `after` with its former path. Unlike [`Self::place_in_tree`], this treats a directory that was
    /// removed and made again as the same directory.
    pub fn with_former_paths(&self) -> impl Iterator<Item = (&RelPath, RelPath, &Node)> {
        let mut existing: Vec<(&RelPath, &RelPath)> = Vec::new();
        self.after.iter().map(move |(path, node)| {
            while existing.pop_if(|(dir, _)| !path.is_within(dir)).is_some() {}
            let moved = existing.last().and_then(|(dir, from)| Some(from.join(path.strip(dir)?)));
            existing.extend(node.existing().map(|from| (path, from)));
            (path, moved.unwrap_or_else(|| path.clone()), node)
        })
    }
}

/// A directory that an attempt overlays.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Root {
    /// Absolute, with no symlink in it.
    pub path: OsString,
    /// With `born`, distinguishes the directory from one that is later created at the same path.
    pub ino: u64,
    /// The birth time, where the filesystem records one.
    pub born: Option<Time>,
}

impl Root {
    /// The directory that is at `path` now.
    pub fn at(path: &Path) -> std::io::Result<Self> {
        use std::os::unix::fs::MetadataExt;
        let found = std::fs::metadata(path)?;
        Ok(Self { path: path.into(), ino: found.ino(), born: found.created().ok().map(Time::from) })
    }

    pub fn path(&self) -> &Path {
        Path::new(&self.path)
    }

    pub fn join(&self, path: &RelPath) -> PathBuf {
        if path.is_empty() { self.path().into() } else { self.path().join(path.as_path()) }
    }
}

/// The node of the tree that a change was made against.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Base {
    pub version: Version,
    pub known: Known,
    /// When the attempt first changed it. Anything newer beneath a renamed directory was changed outside.
    pub since: Time,
    pub by: Authors,
}

/// What is known of a base's bytes, or of a symlink's target. It lets a commit recognise the same contents after the
/// version has changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Known {
    Nothing,
    Bytes(Content),
    /// Their [`digest`].
    Digest(u128),
    /// The bytes are assumed equal if size, mode and mtime are. Used for large files that a commit wrote.
    Stamp,
}

/// A node as the attempt left it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub body: Body,
    pub meta: Meta,
    /// The path in the tree of the node that this one began as. Unless the body is [`Body::Existing`], it only serves
    /// to report a rename.
    pub from: Option<RelPath>,
    /// Nodes of one root with the same number are hard links to one file. Their body is never [`Body::Existing`].
    pub link: Option<u64>,
    pub by: Authors,
}

impl Node {
    /// Whether it is the tree's own node at `path`, with nothing changed but timestamps.
    pub fn is_only_retimed_at(&self, path: &RelPath) -> bool {
        self.from.as_ref() == Some(path) && matches!(self.body, Body::Existing { altered } if !altered.beyond_times())
    }

    pub fn kind(&self) -> Kind {
        Kind::of(self.meta.mode)
    }

    /// The node's path in the tree, if its body is [`Body::Existing`].
    pub fn existing(&self) -> Option<&RelPath> {
        self.from.as_ref().filter(|_| matches!(self.body, Body::Existing { .. }))
    }
}

/// What a node holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    /// The tree's own node at `from`, with its contents. Of `meta`, only the parts in `altered` are to be applied.
    Existing {
        altered: Altered,
    },
    File {
        content: Content,
        size: u64,
    },
    /// A new directory, which holds only what `after` puts in it.
    Dir,
    Symlink {
        target: Vec<u8>,
    },
    /// A FIFO, a socket or a device node, as the mode says.
    Special {
        rdev: u64,
    },
}

/// Which metadata of an existing node the attempt changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Altered {
    pub mode: bool,
    pub owner: bool,
    pub xattrs: bool,
    /// On a node that does not move, new timestamps alone never conflict. They are skipped if the node changed outside.
    pub times: bool,
}

impl Altered {
    pub fn beyond_times(&self) -> bool {
        self.mode || self.owner || self.xattrs
    }
}

/// A node's metadata, with real owner and group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Meta {
    /// The type and the permission bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub atime: Time,
    pub mtime: Time,
    pub xattrs: Xattrs,
}

impl Meta {
    pub fn new(stat: &Stat, xattrs: Xattrs) -> Self {
        Self { mode: stat.mode, uid: stat.uid, gid: stat.gid, atime: stat.atime, mtime: stat.mtime, xattrs }
    }
}

/// Who made a change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Authors {
    /// The ids of the steps, in the order in which they first wrote.
    pub steps: Vec<std::sync::Arc<str>>,
    /// The name of the last process known to have written.
    pub process: Option<std::sync::Arc<str>>,
}
