//! Builds every new node in a slot, in its final form, so that landing it takes one rename.
//!
//! A directory is built whole. It stays open to its owner until the last steps of the plan, since moving it needs that.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;

use super::area::{Areas, Spot};
use super::attr::{Attr, SET_ID};
use super::check::at;
use super::compare::DIGEST_LIMIT;
use super::disk::{Entry, Writer};
use super::journal::Slot;
use super::landing::Landing;
use crate::change::{Body, Content, Known, Meta, Node, RelPath, Version, digest};
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Stat};
use crate::sys::threads::beside;

/// A node that has been built.
pub struct Staged {
    pub slot: Slot,
    /// Its path within the slot, which is empty unless it is in a new directory.
    pub within: RelPath,
    pub version: Version,
    pub known: Known,
}

pub struct Stager<'a> {
    pub writer: &'a Writer<'a>,
    pub contents: &'a Dir,
    /// The content files that outlive the commit, and so must be copied. `None` if they all do.
    pub kept: Option<HashSet<&'a RelPath>>,
    pub advance: &'a dyn Fn(),
}

impl Stager<'_> {
    /// Builds the new nodes of `landing`, and returns them by their final paths.
    pub fn stage(&self, landing: &Landing, areas: &mut Areas) -> io::Result<BTreeMap<RelPath, Staged>> {
        let bodies = landing.after.iter().map(|(path, node)| (path, &node.body, self.source_dir(landing, path)));
        let bodies: Vec<_> = bodies.collect();
        let recognise_all = || -> io::Result<Vec<_>> {
            bodies.iter().map(|(path, body, dir)| recognise(body, dir).map_err(at(path))).collect()
        };
        let (known, staged) = beside(bodies.len(), recognise_all, || self.build_all(landing, areas));
        let mut staged = staged?;
        for (path, known) in landing.after.keys().zip(known?) {
            if let Some(node) = staged.get_mut(path) {
                node.known = known;
            }
        }
        Ok(staged)
    }

    /// Where the stored content of the file at `path` is.
    fn source_dir<'a>(&'a self, landing: &'a Landing, path: &RelPath) -> &'a Dir {
        if landing.copies.contains(path) { &landing.dir } else { self.contents }
    }

    fn build_all(&self, landing: &Landing, areas: &mut Areas) -> io::Result<BTreeMap<RelPath, Staged>> {
        let mut staged: BTreeMap<RelPath, Staged> = BTreeMap::new();
        let mut groups: HashMap<(u64, usize), &RelPath> = HashMap::new();
        for (path, node) in landing.after.iter().filter(|(_, node)| node.existing().is_none()) {
            let (slot, within) = match path.parent().and_then(|parent| staged.get(&parent)) {
                Some(parent) => (parent.slot, parent.within.join(path.name())),
                None => (areas.slot_for(landing, &landing.anchor(path))?, RelPath::root()),
            };
            let spot = locate(areas, slot, &within)?;
            let first = node.link.and_then(|link| staged.get(*groups.entry((link, slot.area)).or_insert(path)));
            let version = match first {
                Some(first) => {
                    self.writer
                        .link(locate(areas, first.slot, &first.within)?.entry(), spot.entry())
                        .map_err(at(path))?;
                    first.version
                }
                None => self.build(landing, path, node, spot.entry()).map_err(at(path))?,
            };
            staged.insert(path.clone(), Staged { slot, within, version, known: Known::Stamp });
            (self.advance)();
        }
        // A directory comes last, since filling it moves its mtime, and its default ACL must not reach its entries.
        for (path, node) in landing.after.iter().rev().filter(|(_, node)| node.body == Body::Dir) {
            let Some(Staged { slot, within, .. }) = staged.get(path) else { continue };
            let spot = locate(areas, *slot, within)?;
            let meta = Meta { mode: node.meta.mode | 0o700, ..node.meta.clone() };
            self.dress(spot.dir.node(&spot.name)?, &meta).map_err(at(path))?;
        }
        Ok(staged)
    }

    fn build(&self, landing: &Landing, path: &RelPath, node: &Node, to: Entry) -> io::Result<Version> {
        let made: OwnedFd = match &node.body {
            Body::File { content, .. } if !landing.copies.contains(path) && self.link(content, &node.meta, to)? => {
                let file = to.0.file(to.1)?;
                self.writer.dirtied(&file)?;
                file.into()
            }
            Body::File { content, .. } => {
                let source = content.open(self.source_dir(landing, path))?;
                self.writer.create(to, |file| source.copy_to(file))?.into()
            }
            Body::Symlink { target } => {
                self.writer.symlink(to, target)?;
                to.0.node(to.1)?
            }
            Body::Special { rdev } => {
                self.writer.make_special(to, node.meta.mode, *rdev)?;
                to.0.node(to.1)?
            }
            Body::Dir => return Ok(Version::from(&Stat::of(self.writer.make_dir(to)?)?)),
            Body::Existing { .. } => return Err(Errno::INVAL.into()),
        };
        self.dress(&made, &node.meta)?;
        Ok(Version::from(&Stat::of(made)?))
    }

    /// Gives a content file a second name, where that does it no harm should the commit fail.
    fn link(&self, content: &Content, meta: &Meta, to: Entry) -> io::Result<bool> {
        let Content::Stored(name) = content else { return Ok(false) };
        let spare = self.kept.as_ref().is_some_and(|kept| !kept.contains(name)) && name.names().count() == 1;
        let harmless = |stat: Stat| stat.kind() == Kind::File && stat.nlink == 1 && stat.uid == meta.uid;
        if !(spare
            && meta.mode & 0o400 != 0
            && meta.xattrs.is_empty()
            && self.contents.stat(name)?.is_some_and(harmless))
        {
            return Ok(false);
        }
        match self.writer.link((self.contents, name), to) {
            Err(error)
                if matches!(Errno::from_io_error(&error), Some(Errno::XDEV | Errno::PERM | Errno::OPNOTSUPP)) =>
            {
                Ok(false)
            }
            done => done.map(|()| true),
        }
    }

    fn dress(&self, node: impl AsFd, meta: &Meta) -> io::Result<()> {
        let owned = |stat: Stat| (stat.uid, stat.gid) == (meta.uid, meta.gid);
        let (found, mut mode) = (Stat::of(&node)?, meta.mode);
        if !owned(found) {
            self.writer.set(&node, &Attr::Owner { uid: meta.uid, gid: meta.gid })?;
            if found.kind() == Kind::File && !owned(Stat::of(&node)?) {
                // It was meant to run as someone else, and must not run as us instead.
                mode &= !SET_ID;
            }
        }
        // In reverse, `user.*` comes before an ACL that may take away the right to write it.
        for (name, value) in meta.xattrs.iter().rev() {
            self.writer.set(&node, &Attr::Xattr { name: name.clone(), value: Some(value.clone()) })?;
        }
        if found.kind() != Kind::Symlink {
            self.writer.set(&node, &Attr::Mode(mode))?;
        }
        self.writer.set(&node, &Attr::times(meta))
    }
}

/// How an undo will know that a new node with `body` has not changed since.
fn recognise(body: &Body, contents: &Dir) -> io::Result<Known> {
    Ok(match body {
        Body::File { content, .. } => match content.open(contents)? {
            source if source.size()? <= DIGEST_LIMIT => Known::Digest(digest(&source.read()?)),
            _ => Known::Stamp,
        },
        Body::Symlink { target } => Known::Digest(digest(target)),
        _ => Known::Stamp,
    })
}

fn locate(areas: &Areas, slot: Slot, within: &RelPath) -> io::Result<Spot> {
    let top = areas.spot(slot)?;
    let Some((parent, name)) = within.split() else { return Ok(top) };
    Ok(Spot { dir: top.dir.dir(&RelPath::root().join(&top.name).join(&parent))?.into(), name: name.into() })
}
