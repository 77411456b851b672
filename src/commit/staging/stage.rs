//! Builds every new node in a slot, in its final form, so that landing it takes one rename.
//!
//! A directory is built with all its entries. Its owner keeps full access until the last steps of the plan, because
//! renaming a directory needs write permission on it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use rustix::io::Errno;

use super::staging_area::{OpenEntry, StagingAreas};
use crate::change::content::checksum::damage;
use crate::change::{Body, Content, Known, Meta, Node, Opened, RelPath, Version, digest};
use crate::commit::conflicts::compare::DIGEST_LIMIT;
use crate::commit::disk::errors::{at, lacks_links};
use crate::commit::disk::metadata::{Attr, SET_ID};
use crate::commit::disk::{Entry, Writer};
use crate::commit::journal::Slot;
use crate::commit::options::BATCH_SIZE;
use crate::commit::resolved::ResolvedRoot;
use crate::sys::copy::copy_contents;
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Stat};
use crate::sys::threads::try_spread;
use crate::sys::xattr;

/// A node that has been built.
pub struct Staged {
    pub slot: Slot,
    /// Its path within the slot, which is empty unless it is in a new directory.
    pub within: RelPath,
    pub version: Version,
    /// How an undo will know that it has not changed since.
    pub known: Known,
    /// The owner and group that it got, which only root may choose freely.
    pub owner: (u32, u32),
    /// Whether its filesystem refused its inode flags.
    pub lacks_flags: bool,
}

pub struct Stager<'a> {
    pub writer: &'a Writer<'a>,
    pub contents: &'a Dir,
    /// The content files that outlive the commit, and so must be copied. `None` in an undo, where all do.
    pub kept: Option<HashSet<&'a RelPath>>,
    /// The content files that have been hard-linked into a slot.
    pub taken: Mutex<HashSet<RelPath>>,
}

/// A new node, and where to build it.
struct BuildJob<'a> {
    path: &'a RelPath,
    node: &'a Node,
    slot: Slot,
    within: RelPath,
    /// The root, if the node's stored content is a path in it instead of a content file.
    copied_from: Option<&'a Dir>,
    flags: u32,
}

impl Stager<'_> {
    /// Builds the new nodes of `resolved`, and returns them by their final paths. `advance` is called for each.
    /// `former_flags` gives the inode flags of a path that an undo brings back.
    pub fn stage(
        &self,
        resolved: &ResolvedRoot,
        areas: &mut StagingAreas,
        former_flags: impl Fn(&RelPath) -> Option<u32>,
        advance: impl Fn(),
    ) -> io::Result<BTreeMap<RelPath, Staged>> {
        let mut staged: BTreeMap<RelPath, Staged> = BTreeMap::new();
        let mut groups: HashMap<(u64, usize), &RelPath> = HashMap::default();
        // Nothing depends on files without hard links, so they are built in parallel.
        let mut lone_files = Vec::new();
        for (path, node) in resolved.after.iter().filter(|(_, node)| node.existing().is_none()) {
            let (slot, within) = match path.parent().and_then(|parent| staged.get(&parent)) {
                Some(parent) => (parent.slot, parent.within.join(path.name())),
                None => (areas.slot_for(resolved, &resolved.anchor(path))?, RelPath::root()),
            };
            let copied_from = resolved.copies.contains(path).then_some(&*resolved.dir);
            let replaced = (!resolved.flags.is_empty()).then(|| resolved.predecessor(path, node)).flatten();
            let flags = replaced.and_then(|(old, _)| resolved.flags.get(old).copied()).or_else(|| former_flags(path));
            let job = BuildJob { path, node, slot, within, copied_from, flags: flags.unwrap_or_default() };
            let built = match node.link.and_then(|link| staged.get(*groups.entry((link, slot.area)).or_insert(path))) {
                Some(first) => self.hard_link(first, job, areas),
                None if node.link.is_none() && node.kind() == Kind::File => {
                    lone_files.push(job);
                    continue;
                }
                None => self.build(&job, areas),
            };
            staged.insert(path.clone(), built.map_err(at(path))?);
            advance();
        }
        for jobs in lone_files.chunks(BATCH_SIZE) {
            let built = try_spread(jobs, |job| self.build(job, areas).map_err(at(job.path)))?;
            for (job, built) in jobs.iter().zip(built) {
                staged.insert(job.path.clone(), built);
                advance();
            }
        }
        // Directories get their metadata last: adding entries changes the mtime, and they must not inherit a default
        // ACL.
        for (path, node) in resolved.after.iter().rev().filter(|(_, node)| node.body == Body::Dir) {
            let Some(Staged { slot, within, .. }) = staged.get(path) else { continue };
            let open_entry = locate(areas, *slot, within)?;
            let (dir, meta) =
                (open_entry.dir.node(&open_entry.name)?, Meta { mode: node.meta.mode | 0o700, ..node.meta.clone() });
            apply_metadata(self.writer, &dir, &Stat::of(&dir)?, &meta).map_err(at(path))?;
        }
        Ok(staged)
    }

    fn hard_link(
        &self,
        first: &Staged,
        BuildJob { slot, within, .. }: BuildJob,
        areas: &StagingAreas,
    ) -> io::Result<Staged> {
        let (from, to) = (locate(areas, first.slot, &first.within)?, locate(areas, slot, &within)?);
        self.writer.link(from.entry(), to.entry()).map_err(|error| explain_missing_links(error, "hard links"))?;
        Ok(Staged { slot, within, known: first.known.clone(), ..*first })
    }

    fn build(&self, job: &BuildJob, areas: &StagingAreas) -> io::Result<Staged> {
        let (BuildJob { node, slot, within, .. }, mut known) = (job, Known::Stamp);
        let open_entry = locate(areas, *slot, within)?;
        let to = open_entry.entry();
        let lacks_flags = Cell::new(false);
        let with_status = |made: OwnedFd| Stat::of(&made).map(|stat| (made, stat));
        let (made, stat) = match &node.body {
            Body::File { content, size } => {
                let source = self.open(job, content, *size)?;
                // This read also checks the checksum, so a small file is read only once.
                let bytes = (source.size()? <= DIGEST_LIMIT).then(|| source.read()).transpose()?;
                known = bytes.as_deref().map_or(Known::Stamp, |bytes| Known::Digest(digest(bytes)));
                let whole = whole_file(content, &source)?;
                let is_linked = whole.as_ref().map(|(name, _, stat)| self.link(job, name, stat, to)).transpose()?;
                if let (Some((_, file, stat)), Some(true)) = (&whole, is_linked) {
                    self.writer.dirtied_with(file, stat);
                    return self.finish(job, file, stat, known, false);
                }
                let fill = |file: &File| {
                    // Some flags, such as btrfs's `+C`, can only be set on an empty file.
                    lacks_flags.set(job.flags != 0 && xattr::set_flags(file, job.flags).is_err());
                    match (&whole, &bytes, &source) {
                        (Some((_, whole, stat)), ..) => copy_contents(whole, file, stat.size),
                        (_, Some(bytes), Opened::Pieces(reader)) if !reader.has_holes() => file.write_all_at(bytes, 0),
                        _ => source.copy_to(file),
                    }
                };
                with_status(self.writer.create(to, fill)?.into())?
            }
            Body::Symlink { target } => {
                known = Known::Digest(digest(target));
                self.writer.symlink(to, target).map_err(|error| explain_missing_links(error, "symlinks"))?;
                with_status(to.0.node(to.1)?)?
            }
            Body::Special { rdev } => {
                self.writer.make_special(to, node.meta.mode, *rdev)?;
                with_status(to.0.node(to.1)?)?
            }
            Body::Dir => {
                let version = Version::from(&Stat::of(self.writer.make_dir(to)?)?);
                let lacks_flags = job.flags != 0 && !self.writer.set_flags(to.0.file(to.1)?, job.flags)?;
                let owner = (node.meta.uid, node.meta.gid);
                return Ok(Staged { slot: *slot, within: within.clone(), version, known, owner, lacks_flags });
            }
            Body::Existing { .. } => return Err(Errno::INVAL.into()),
        };
        self.finish(job, made, &stat, known, lacks_flags.get())
    }

    /// Opens the bytes of a new file, and checks that there are `size` of them.
    fn open(&self, job: &BuildJob, content: &Content, size: u64) -> io::Result<Opened> {
        match (job.copied_from, &self.kept) {
            (Some(root), _) => content.open(root),
            (None, Some(_)) => content.open_sized(self.contents, size),
            // A file in an undo record can be longer: a program that had it open may have appended since.
            (None, None) => {
                content.open(self.contents).and_then(|file| if file.size()? < size { Err(damage()) } else { Ok(file) })
            }
        }
    }

    /// Gives the node that was `made` for `job`, whose status is `stat`, its metadata.
    fn finish(
        &self,
        job: &BuildJob,
        made: impl AsFd,
        stat: &Stat,
        known: Known,
        lacks_flags: bool,
    ) -> io::Result<Staged> {
        apply_metadata(self.writer, &made, stat, &job.node.meta)?;
        let stat = Stat::of(made)?;
        let (version, owner) = (Version::from(&stat), (stat.uid, stat.gid));
        Ok(Staged { slot: job.slot, within: job.within.clone(), version, known, owner, lacks_flags })
    }

    /// Hard-links the content file `name`, whose status is `stat`, to save a copy. It does so only if no other attempt
    /// has a link to it, and it would be unharmed by a failed commit. Returns whether it did.
    fn link(&self, job: &BuildJob, name: &RelPath, stat: &Stat, to: Entry) -> io::Result<bool> {
        let meta = &job.node.meta;
        if job.copied_from.is_some() {
            return Ok(false);
        }
        let spare = self.kept.as_ref().is_some_and(|kept| !kept.contains(name)) && name.names().count() == 1;
        let fits = (stat.kind(), stat.nlink, stat.uid) == (Kind::File, 1, meta.uid);
        if !(spare && fits && meta.mode & 0o400 != 0 && meta.xattrs.is_empty() && job.flags == 0) {
            return Ok(false);
        }
        // Several files can share a content file, but only one of them may be a hard link to it.
        if !self.taken.lock().insert(name.clone()) {
            return Ok(false);
        }
        match self.writer.link((self.contents, name), to) {
            Err(error) if lacks_links(&error) || error.kind() == io::ErrorKind::CrossesDevices => Ok(false),
            done => done.map(|()| true),
        }
    }
}

/// Gives a node that was just made, whose status is `found`, its metadata.
pub fn apply_metadata(writer: &Writer, node: impl AsFd, found: &Stat, meta: &Meta) -> io::Result<()> {
    let owned = |stat: Stat| (stat.uid, stat.gid) == (meta.uid, meta.gid);
    let mut mode = meta.mode;
    if !owned(*found) {
        writer.set(&node, &Attr::Owner { uid: meta.uid, gid: meta.gid })?;
        if found.kind() == Kind::File && !owned(Stat::of(&node)?) {
            // It was meant to run as someone else, and must not run as us instead.
            mode &= !SET_ID;
        }
    }
    // Reverse order sets `user.*` before an ACL, which may take away the permission to set it.
    for (name, value) in meta.xattrs.iter().rev() {
        writer.set(&node, &Attr::Xattr { name: name.clone(), value: Some(value.clone()) })?;
    }
    if found.kind() != Kind::Symlink {
        writer.set(&node, &Attr::Mode(mode))?;
    }
    writer.set(&node, &Attr::times(meta))
}

/// The new nodes that lack the inode flags, or the owner or group, that the file had before the attempt edited it.
pub fn lost_attributes<'a>(
    resolved: &'a ResolvedRoot,
    staged: &'a BTreeMap<RelPath, Staged>,
) -> impl Iterator<Item = &'a RelPath> {
    let lacks_owner = |path, (uid, gid)| {
        resolved.after.get(path).is_some_and(|Node { from, meta, .. }| {
            // After `chown -R USER`, files often have a group that the user cannot assign. Losing it is harmless if it
            // grants no more and no less than others have.
            let group_matters = (meta.mode >> 3 ^ meta.mode) & 0o7 != 0 || meta.mode & libc::S_ISGID != 0;
            // Only git's own files have treatments. In a shared repository, each belongs to whoever made it last.
            let is_gits = resolved.given.rules.treatments.contains_key(path);
            from.is_some() && !is_gits && (meta.uid != uid || (meta.gid != gid && group_matters))
        })
    };
    staged.iter().filter(move |(path, node)| node.lacks_flags || lacks_owner(*path, node.owner)).map(|(path, _)| path)
}

fn explain_missing_links(error: io::Error, of: &str) -> io::Error {
    if lacks_links(&error) { io::Error::other(format!("its filesystem has no {of}")) } else { error }
}

/// The file that holds exactly the bytes of `content`, with its name and status, if there is one. Fails if they do not
/// match their checksum.
fn whole_file<'a>(content: &Content, opened: &'a Opened) -> io::Result<Option<(RelPath, &'a File, Stat)>> {
    Ok(match (content, opened) {
        (Content::Stored(name), Opened::File(file)) => Some((name.clone(), file, Stat::of(file)?)),
        (_, Opened::Pieces(reader)) => reader.whole_file()?.map(|(id, file, stat)| (id.name(), file, stat)),
        _ => None,
    })
}

fn locate(areas: &StagingAreas, slot: Slot, within: &RelPath) -> io::Result<OpenEntry> {
    let top = areas.open_entry(slot)?;
    let Some((parent, name)) = within.split() else { return Ok(top) };
    Ok(OpenEntry { dir: top.dir.dir(&RelPath::root().join(&top.name).join(&parent))?.into(), name: name.into() })
}
