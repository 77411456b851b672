//! Lists directories.
//!
//! There are no directory handles in which to keep a position. So an entry's position (its cookie) is a hash of its
//! name, and entries are listed in that order. A listing can resume from any position. Entries that were added or
//! removed meanwhile do not cause others to be repeated or skipped.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::change::{RelPath, Version};
use crate::layer::Layer;
use crate::layer::node::{Attr, Id, Listing, ListingStamp, Name, Node, ROOT};
use crate::sys::dir::{Dir, is_absent};
use crate::sys::stat::{Kind, Stat, Time};

/// Positions 1 and 2 follow `.` and `..`.
const FIRST_COOKIE: u64 = 3;
/// A shorter listing is not worth reusing.
const LONG_LISTING: usize = 256;
/// FAT's timestamps are this coarse.
const COARSEST_TICK_SECONDS: i64 = 2;

impl Layer {
    /// Calls `accept` with each entry after the position `after`, until it returns false. Pass 0 to start. Every
    /// accepted entry except `.` and `..` counts as a lookup.
    pub fn list(&self, id: Id, after: u64, mut accept: impl FnMut(u64, &[u8], &Attr) -> bool) -> io::Result<()> {
        let dir = self.table.get(id)?;
        let (under_way, path) = {
            let state = dir.state.read();
            (state.entries()?.listing.clone(), state.entries()?.source.clone())
        };
        let open = || path.as_ref().map(|path| self.open_source(path)).transpose().map(Option::flatten);
        let (listing, source) = match under_way {
            Some(listing) if after != 0 => (listing, None),
            unfinished => {
                let source = open()?;
                (self.begin_listing(&dir, source.as_ref(), unfinished)?, source)
            }
        };
        if (after < 1 && !accept(1, b".", &dir.attr())) || (after < 2 && !accept(2, b"..", &self.parent(&dir).attr())) {
            return Ok(());
        }
        let first = listing.names.partition_point(|(cookie, _)| *cookie <= after).max(listing.removed.load(Relaxed));
        let rest = &listing.names[first..];
        let source = if source.is_some() || rest.is_empty() { source } else { open()? };
        let mut at_end = after >= 2;
        for (index, (cookie, name)) in (first..).zip(rest) {
            let Some(attr) = self.find(&dir, name, source.as_ref(), |node| node.add_lookup())? else {
                let _ = listing.removed.compare_exchange(index, index + 1, Relaxed, Relaxed);
                continue;
            };
            at_end = false;
            if !accept(*cookie, name, &attr) {
                self.forget(attr.id, 1);
                break;
            }
        }
        if at_end {
            dir.state.write().entries_mut()?.listing = None;
        }
        Ok(())
    }

    /// Reuses a long listing that was left `unfinished`, if no name can have appeared since. Otherwise a loop that opens
    /// a directory and removes its first entry would take quadratic time.
    fn begin_listing(
        &self,
        dir: &Node,
        source: Option<&Dir>,
        unfinished: Option<Arc<Listing>>,
    ) -> io::Result<Arc<Listing>> {
        let unfinished = unfinished.filter(|listing| listing.names.len() >= LONG_LISTING);
        let stamp = if unfinished.is_some() { stamp_listing(dir, source)? } else { None };
        if let Some(listing) = unfinished.filter(|listing| stamp.is_some() && listing.stamp == stamp) {
            return Ok(listing);
        }
        let mut names: Box<[_]> = names(dir, source)?.into_iter().map(|name| (cookie(&name), name)).collect();
        names.sort_unstable();
        let listing = Arc::new(Listing { names, removed: 0.into(), stamp });
        Ok(dir.state.write().entries_mut()?.listing.insert(listing).clone())
    }

    /// Every name in `dir`, hidden ones included.
    pub(in crate::layer) fn names(&self, dir: &Node) -> io::Result<Vec<Name>> {
        let path = dir.state.read().entries()?.source.clone();
        names(dir, path.map(|path| self.open_source(&path)).transpose()?.flatten().as_ref())
    }

    /// Returns the seen subdirectories of `dir` whose names sort after `after`, in order of name.
    pub fn known_dirs(&self, dir: Id, after: &[u8]) -> Vec<Id> {
        let Ok(dir) = self.table.get(dir) else { return Vec::new() };
        let state = dir.state.read();
        let later = state.dir.iter().flat_map(|entries| &entries.seen).filter(|(name, _)| name[..] > *after);
        let later: Vec<_> = later.map(|(_, id)| *id).collect();
        drop(state);
        let mut dirs: Vec<_> = later.into_iter().filter_map(|id| Some((self.source_of(id)?, id))).collect();
        dirs.sort_unstable();
        dirs.into_iter().map(|(_, id)| id).collect()
    }

    /// Up to `most` of the directories that have changes, from the top down. It looks at a bounded number of entries.
    pub fn top_changed_dirs(&self, most: usize) -> Vec<RelPath> {
        let (mut found, mut next, mut budget) = (vec![(ROOT, RelPath::root())], 0, 32 * most);
        while let Some((id, path)) = found.get(next).cloned().filter(|_| found.len() <= most) {
            next += 1;
            let Ok(dir) = self.table.get(id) else { continue };
            let state = dir.state.read();
            let own = state.dir.iter().flat_map(|entries| &entries.own).take(budget / 2);
            let own = Vec::from_iter(own.filter_map(|(name, entry)| Some((entry.node?, name.clone()))));
            drop(state);
            budget -= own.len();
            let is_dir = |id: Id| self.table.get(id).is_ok_and(|node| node.kind() == Kind::Dir);
            found.extend(own.iter().filter(|(id, _)| is_dir(*id)).map(|(id, name)| (*id, path.join(name))));
        }
        found.into_iter().skip(1).take(most).map(|(_, path)| path).collect()
    }

    /// The path that the directory `id` has now.
    pub fn path_of(&self, id: Id) -> io::Result<RelPath> {
        let name_of = |dir: Arc<Node>| match &dir.state.read().own {
            Some(own) => own.links.first().map(|(_, name)| name.clone()),
            None => dir.origin.as_ref().map(|origin| origin.name.clone()),
        };
        let names: Vec<_> = self.ancestors(&self.table.get(id)?).filter_map(name_of).collect();
        Ok(names.iter().rev().fold(RelPath::root(), |path, name| path.join(name)))
    }

    /// Returns the parent of `dir`. The root and a removed directory are their own parents.
    pub(in crate::layer) fn parent(&self, dir: &Arc<Node>) -> Arc<Node> {
        let id = match &dir.state.read().own {
            Some(own) => own.links.first().map(|(parent, _)| *parent),
            None => dir.origin.as_ref().map(|origin| origin.parent),
        };
        id.and_then(|id| self.table.get(id).ok()).unwrap_or_else(|| dir.clone())
    }
}

/// `source` is the tree's directory, if there is one.
fn names(dir: &Node, source: Option<&Dir>) -> io::Result<Vec<Name>> {
    let mut names = Vec::new();
    match source.map(|source| source.each_name(b"", |name| names.push(Name::from(name)))) {
        Some(Err(error)) if !is_absent(&error) => return Err(error),
        _ => {}
    }
    let state = dir.state.read();
    let own = &state.entries()?.own;
    names.retain(|name| own.get(name).is_none_or(|own| !own.overrides_tree()));
    names.extend(own.iter().filter(|(_, entry)| entry.node.is_some()).map(|(name, _)| name.clone()));
    Ok(names)
}

/// `None` if the tree's directory changed so recently that its next change may get the same ctime.
fn stamp_listing(dir: &Node, source: Option<&Dir>) -> io::Result<Option<ListingStamp>> {
    let (additions, in_tree) = (dir.state.read().entries()?.additions, source.map(Stat::of).transpose()?);
    let is_settled = in_tree.is_none_or(|found| found.ctime.seconds < Time::now().seconds - COARSEST_TICK_SECONDS);
    Ok(is_settled.then(|| (additions, in_tree.as_ref().map(Version::from))))
}

fn cookie(name: &[u8]) -> u64 {
    (xxhash_rust::xxh3::xxh3_64(name) >> 2) + FIRST_COOKIE
}
