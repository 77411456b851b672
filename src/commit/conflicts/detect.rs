//! Detects conflicts, by comparing a root's changes with the tree as it is now. It writes nothing.
//!
//! The same pass builds the [`ResolvedRoot`], which leaves out changes that the tree already has.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use foldhash::HashMap;

use super::attributes::Attributes;
use super::compare::{WriterProbe, is_base, is_coarse, is_equal};
use super::ctimes::Ctimes;
use crate::change::{
    Altered, Base, Body, Known, MAX_DEPTH, Meta, Node, Policy, RelPath, RootChanges, Version, absent_is_damage,
};
use crate::commit::disk::Entry;
use crate::commit::disk::errors::at;
use crate::commit::resolved::movable;
use crate::commit::resolved::path_map::PathMap;
use crate::commit::resolved::reused_directories;
use crate::commit::resolved::{ResolvedRoot, place_after, survivors};
use crate::sys::dir::{Dir, is_absent};
use crate::sys::stat::{Kind, Stat, Time};
use crate::sys::threads::spread_batches;
use crate::sys::xattr::{self, CHOSEN_FLAGS, PROTECTING_FLAGS};

/// The settings and state that conflict detection shares across the roots of a commit.
pub struct ConflictDetector<'a> {
    pub contents: &'a Dir,
    pub ctimes: &'a Ctimes,
    /// Empty unless this is an undo.
    pub attributes: &'a Attributes,
    pub force: bool,
    pub writers: WriterProbe,
}

/// The paths of one root that conflict.
#[derive(Default)]
pub struct Conflicts {
    pub changed: BTreeSet<RelPath>,
    /// Files to be displaced that are open for writing, whose later writes would be lost.
    pub open: BTreeSet<RelPath>,
}

impl ConflictDetector<'_> {
    /// Resolves `given` against the directory `dir`. The result must not be used if there are conflicts.
    pub fn check<'a>(
        &self,
        root: usize,
        given: &'a RootChanges,
        dir: Dir,
    ) -> io::Result<(ResolvedRoot<'a>, Conflicts)> {
        let mut check = RootCheck {
            detector: self,
            given,
            given_before: given.before.keys().map(|path| (path.clone(), ())).collect(),
            given_survivors: survivors(&given.after),
            resolved: ResolvedRoot::new(given, dir),
            amended: HashMap::default(),
            conflicts: Conflicts::default(),
        };
        let found =
            visit_all(&check.resolved.dir, &Vec::from_iter(given.before.keys()), |_, (dir, name)| dir.stat(name));
        for (found, (path, base)) in found.into_iter().zip(&given.before) {
            found.and_then(|found| check.check_base(path, base, found)).map_err(at(path))?;
        }
        for (path, node) in &given.after {
            check.check_node(path, node).map_err(at(path))?;
        }
        check.resolved.survivors = survivors(&check.resolved.after);
        check.check_removed_directories()?;
        check.conflicts.changed.extend(self.broken_guards(&check.resolved)?);
        for path in self.attributes.overwritten(root, &check.resolved, self.ctimes)? {
            check.force_or_record_conflict(&path);
        }
        if check.conflicts.changed.is_empty() {
            reused_directories::keep_directories(&mut check.resolved)?;
            movable::rewrite_for_rename(&mut check.resolved)?;
        }
        check.check_displaced_nodes()?;
        Ok((check.resolved, check.conflicts))
    }

    pub fn broken_guards(&self, resolved: &ResolvedRoot) -> io::Result<Vec<RelPath>> {
        let mut broken = self.missing(resolved)?;
        // A known conflict is passed as a guard with the default version, which no node has. `force` overrides only
        // those. Any other guard breaks only through a race, after which the changes must be prepared again.
        let is_compared = |(path, guard): &(&RelPath, &Option<Version>)| {
            resolved.policy(path) != Policy::AddPermanently && !(self.force && **guard == Some(Version::default()))
        };
        for (path, guard) in resolved.given.rules.guards.iter().filter(is_compared) {
            let holds = match (guard, resolved.dir.stat(path).map_err(at(path))?) {
                (Some(version), Some(found)) => self.is_version(version, &found),
                (guard, found) => guard.is_none() && found.is_none(),
            };
            broken.extend((!holds).then(|| path.clone()));
        }
        Ok(broken)
    }

    /// The files that the changes depend on and that are gone. `force` cannot make up for one.
    pub fn missing(&self, resolved: &ResolvedRoot) -> io::Result<Vec<RelPath>> {
        let mut missing = Vec::new();
        for path in resolved.given.rules.guards.keys().filter(|path| resolved.policy(path) == Policy::AddPermanently) {
            missing.extend(resolved.dir.stat(path).map_err(at(path))?.is_none().then(|| path.clone()));
        }
        Ok(missing)
    }

    fn is_version(&self, version: &Version, found: &Stat) -> bool {
        version.matches(found) || self.ctimes.explains(version, found)
    }
}

struct RootCheck<'a, 'b> {
    detector: &'b ConflictDetector<'b>,
    given: &'a RootChanges,
    given_before: PathMap<()>,
    given_survivors: BTreeMap<RelPath, RelPath>,
    resolved: ResolvedRoot<'a>,
    /// Corrections to existing nodes of `after`: `None` drops the node, and a body recreates it.
    amended: HashMap<RelPath, Option<Body>>,
    conflicts: Conflicts,
}

impl RootCheck<'_, '_> {
    /// Returns true if the attempt's side is forced at `path`. Otherwise records a conflict there.
    fn force_or_record_conflict(&mut self, path: &RelPath) -> bool {
        let is_forced = self.is_forced(path);
        self.conflicts.changed.extend((!is_forced).then(|| path.clone()));
        is_forced
    }

    fn is_forced(&self, path: &RelPath) -> bool {
        self.detector.force || self.resolved.policy(path) == Policy::Overwrite
    }

    fn is_base(&self, path: &RelPath, found: &Stat, base: &Base) -> io::Result<bool> {
        let is_ours = self.detector.ctimes.explains(&base.version, found);
        Ok((is_ours && (!is_coarse(found) || base.known == Known::Nothing))
            || is_base((&self.resolved.dir, path), found, base, self.detector.contents)?)
    }

    /// Whether the attempt's result at `path` equals what the tree has there.
    fn is_equal_after(&self, path: &RelPath, found: &Stat) -> io::Result<bool> {
        self.given.after.get(path).map_or(Ok(false), |node| {
            let both_dirs = node.body == Body::Dir && found.kind() == Kind::Dir;
            Ok(both_dirs || is_equal((&self.resolved.dir, path), found, node, self.detector.contents)?)
        })
    }

    fn check_base(&mut self, path: &RelPath, base: &Base, found: Option<Stat>) -> io::Result<()> {
        let place = place_after(&self.given_before, &self.given_survivors, path);
        let stays_in_before = match self.given_survivors.get(path).cloned() {
            Some(to) => self.check_surviving_base(path, base, found.as_ref(), &to, place.as_ref() == Some(&to))?,
            None => self.check_removed_base(path, base, found.as_ref(), place.as_ref())?,
        };
        if let Some(found) = found.filter(|_| stays_in_before) {
            self.resolved.before.insert(path.clone(), found);
        }
        Ok(())
    }

    fn check_removed_base(
        &mut self,
        path: &RelPath,
        base: &Base,
        found: Option<&Stat>,
        place: Option<&RelPath>,
    ) -> io::Result<bool> {
        let replaced = place.is_some_and(|place| self.given.after.contains_key(place));
        let Some(found) = found else {
            if replaced || self.is_behind_a_non_directory(path)? {
                self.force_or_record_conflict(path);
            }
            return Ok(false);
        };
        // Whether a removed directory conflicts depends on its entries, which are checked later.
        if (base.version.kind() == Kind::Dir && found.kind() == Kind::Dir) || self.is_base(path, found, base)? {
            return Ok(true);
        }
        // If the attempt replaces the node, `Self::check_node` finds the name taken and handles it as if both sides created
        // it.
        Ok(!replaced && (self.is_equal_after(path, found)? || self.force_or_record_conflict(path)))
    }

    /// Whether `path` only seems to be gone, because something else has taken the name of a directory above it.
    fn is_behind_a_non_directory(&self, path: &RelPath) -> io::Result<bool> {
        for dir in path.ancestors() {
            if let Some(found) = self.resolved.dir.stat(&dir)? {
                return Ok(found.kind() != Kind::Dir && !self.given.before.contains_key(&dir));
            }
        }
        Ok(false)
    }

    fn check_surviving_base(
        &mut self,
        path: &RelPath,
        base: &Base,
        found: Option<&Stat>,
        to: &RelPath,
        stays: bool,
    ) -> io::Result<bool> {
        let Some(Node { body: Body::Existing { altered }, meta, .. }) = self.given.after.get(to) else {
            return Ok(false);
        };
        let found = found.filter(|found| found.kind() == base.version.kind());
        if let Some(found) = found
            && self.is_base(path, found, base)?
            && (!altered.mode || [base.version.mode, meta.mode].contains(&found.mode))
        {
            // Undo moves a directory back with whatever is in it by then.
            if !stays && found.kind() == Kind::Dir && base.known != Known::Stamp && !self.is_forced(path) {
                self.check_renamed_directory(path, found, base.since)?;
            }
            return Ok(true);
        }
        let already_so = match found {
            _ if stays && !altered.beyond_times() => true,
            Some(found) => stays && !altered.owner && !altered.xattrs && found.mode == meta.mode,
            None => !stays && self.has_moved_already(base, to, *altered)?,
        };
        if already_so {
            self.amended.insert(to.clone(), None);
            return Ok(false);
        }
        if self.force_or_record_conflict(path) && found.is_none() {
            match self.remake(base)? {
                Some(body) => drop(self.amended.insert(to.clone(), Some(body))),
                None => drop(self.conflicts.changed.insert(path.clone())),
            }
        }
        Ok(found.is_some())
    }

    /// Whether the same rename was also made outside the attempt.
    fn has_moved_already(&self, base: &Base, to: &RelPath, altered: Altered) -> io::Result<bool> {
        let place = self.given.place_in_tree(to).filter(|place| !self.given.before.contains_key(place));
        let Some(place) = place.filter(|_| base.version.kind() != Kind::Dir && !altered.beyond_times()) else {
            return Ok(false);
        };
        let Some(found) = self.resolved.dir.stat(&place)? else { return Ok(false) };
        Ok(base.version.matches_but_for_ctime(&found) || self.is_base(&place, &found, base)?)
    }

    /// Rebuilds the body of a node that the tree no longer has, if its base records enough.
    fn remake(&self, base: &Base) -> io::Result<Option<Body>> {
        Ok(match (base.version.kind(), &base.known) {
            (Kind::Dir, _) => Some(Body::Dir),
            (Kind::File, Known::Bytes(content)) => {
                Some(Body::File { content: content.clone(), size: base.version.size })
            }
            (Kind::Symlink, Known::Bytes(content)) => {
                Some(Body::Symlink { target: content.open(self.detector.contents).map_err(absent_is_damage)?.read()? })
            }
            _ => None,
        })
    }

    fn check_renamed_directory(&mut self, top: &RelPath, found: &Stat, since: Time) -> io::Result<()> {
        let mut waiting = vec![(top.clone(), *found)];
        while let Some((path, found)) = waiting.pop() {
            if self.detector.ctimes.original(&found).ctime > since {
                self.conflicts.changed.insert(path.clone());
            }
            let names = match (found.kind() == Kind::Dir).then(|| self.resolved.dir.list(&path)) {
                Some(Err(error)) if is_absent(&error) || error.kind() == io::ErrorKind::PermissionDenied => continue,
                Some(names) => names?,
                None => continue,
            };
            for entry in names.iter().map(|name| path.join(name)) {
                let Some(found) = self.resolved.dir.stat(&entry)? else { continue };
                let stays = |to| place_after(&self.given_before, &self.given_survivors, &entry).as_ref() == Some(to);
                let comes_along = found.kind() == Kind::Dir && self.given_survivors.get(&entry).is_some_and(stays);
                if comes_along || !self.given.before.contains_key(&entry) {
                    waiting.push((entry, found));
                }
            }
        }
        Ok(())
    }

    fn check_node(&mut self, path: &RelPath, node: &Node) -> io::Result<()> {
        let node = match self.amended.remove(path) {
            Some(None) => return Ok(()),
            Some(Some(body)) => Node { body, ..node.clone() },
            None => node.clone(),
        };
        let is_permanent = self.resolved.policy(path) == Policy::AddPermanently;
        if let Some(parent) = self.resolved.place_in_tree(path).and_then(|place| place.parent())
            && self.resolved.visit(&parent)?.is_none()
            && (is_permanent || self.force_or_record_conflict(path))
        {
            self.make_parents(path, &node.meta)?;
        }
        if let Some(place) = self.resolved.place_in_tree(path).filter(|place| !self.resolved.before.contains_key(place))
            && let Some(found) = self.resolved.dir.stat(&place)?
        {
            let needless = match node.body {
                Body::Existing { .. } => false,
                Body::Dir => found.kind() == Kind::Dir,
                _ => is_permanent || is_equal((&self.resolved.dir, &place), &found, &node, self.detector.contents)?,
            };
            if needless {
                return Ok(());
            }
            if is_permanent || self.force_or_record_conflict(path) {
                self.resolved.before.insert(place, found);
            }
        }
        self.resolved.after.insert(path.clone(), node);
        Ok(())
    }

    fn make_parents(&mut self, path: &RelPath, like: &Meta) -> io::Result<()> {
        let (mut mode, now) = (libc::S_IFDIR | 0o755, Time::now());
        for dir in path.ancestors().collect::<Vec<_>>().into_iter().rev() {
            if let Some(place) = self.resolved.origin(&dir) {
                if let Some(found) = self.resolved.visit(&place)? {
                    mode = found.mode | 0o700;
                    continue;
                }
                if let Some(found) = self.resolved.dir.stat(&place)?
                    && self.force_or_record_conflict(&dir)
                {
                    self.resolved.before.insert(place, found);
                }
            }
            let meta = Meta { mode, uid: like.uid, gid: like.gid, atime: now, mtime: now, ..Meta::default() };
            let made = Node { body: Body::Dir, meta, from: None, link: None, by: Default::default() };
            if !self.resolved.after.contains_key(&dir) {
                self.resolved.after.insert(dir, made);
            }
        }
        Ok(())
    }

    /// Every entry of a removed directory must be one that the attempt removed or moved.
    fn check_removed_directories(&mut self) -> io::Result<()> {
        let ResolvedRoot { before, survivors, .. } = &self.resolved;
        let removed = before.iter().filter(|(path, stat)| stat.kind() == Kind::Dir && !survivors.contains_key(path));
        let mut waiting: Vec<_> = removed.map(|(path, _)| path.clone()).collect();
        waiting.retain(|path| !self.conflicts.changed.contains(path) && !self.given_survivors.contains_key(path));
        while let Some(dir) = waiting.pop() {
            if dir.names().count() > MAX_DEPTH {
                return Err(at(&dir)(io::Error::other(format!("it lies over {MAX_DEPTH} directories deep"))));
            }
            for path in self.resolved.dir.list(&dir).map_err(at(&dir))?.iter().map(|name| dir.join(name)) {
                if !self.resolved.before.contains_key(&path)
                    && let Some(found) = self.resolved.dir.stat(&path).map_err(at(&path))?
                    && (self.is_equal_after(&path, &found).map_err(at(&path))? || self.force_or_record_conflict(&path))
                {
                    waiting.extend((found.kind() == Kind::Dir).then(|| path.clone()));
                    self.resolved.before.insert(path, found);
                }
            }
        }
        Ok(())
    }

    /// Opens each node that will be displaced, to learn its inode flags, and whether it has a writer or extended
    /// attributes.
    fn check_displaced_nodes(&mut self) -> io::Result<()> {
        let ResolvedRoot { dir, before, survivors, .. } = &self.resolved;
        let can_open = before.iter().filter(|(_, stat)| matches!(stat.kind(), Kind::File | Kind::Dir));
        let paths: Vec<_> = can_open.map(|(path, _)| path).filter(|path| !survivors.contains_key(path)).collect();
        let (writers, force) = (&self.detector.writers, self.detector.force);
        let found = visit_all(dir, &paths, |path, (dir, name)| {
            let Ok(file) = dir.file(name) else { return (0, false, None) };
            let as_file = before.get(path).filter(|stat| stat.kind() == Kind::File);
            let minds_writers = as_file.is_some() && !force && self.resolved.policy(path) != Policy::Overwrite;
            let without_xattrs = as_file.filter(|_| xattr::has_none(&file)).map(|stat| (stat.mount, stat.ino));
            (xattr::flags(&file), minds_writers && writers.has_writer(&file), without_xattrs)
        });
        let without_xattrs = found.iter().filter_map(|(.., without_xattrs)| *without_xattrs).collect();
        let mut all_flags = HashMap::default();
        for (path, (flags, held, _)) in paths.into_iter().zip(found) {
            if flags & PROTECTING_FLAGS != 0 {
                return Err(at(path)(io::Error::other("it is immutable or append-only, as `lsattr` shows")));
            }
            all_flags.extend((flags & CHOSEN_FLAGS != 0).then(|| (path.clone(), flags & CHOSEN_FLAGS)));
            self.conflicts.open.extend(held.then(|| path.clone()));
        }
        (self.resolved.flags, self.resolved.without_xattrs) = (all_flags, without_xattrs);
        Ok(())
    }
}

/// Calls `look` for each of `paths`, in parallel. Consecutive paths in one directory share a descriptor for it.
fn visit_all<R: Send>(root: &Dir, paths: &[&RelPath], look: impl Fn(&RelPath, Entry) -> R + Sync) -> Vec<R> {
    spread_batches(paths, |batch| {
        let mut found = Vec::with_capacity(batch.len());
        for neighbours in batch.chunk_by(|one, other| one.is_beside(other)) {
            let dir = neighbours.get(1).and_then(|path| root.dir(&path.parent()?).ok());
            found.extend(
                neighbours.iter().map(|path| look(path, dir.as_ref().map_or((root, path), |dir| (dir, path.name())))),
            );
        }
        found
    })
}
