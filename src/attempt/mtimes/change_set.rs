//! Rewrites the mtimes in a change set.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::outputs::IncomingFile;
use super::periods::Periods;
use super::schedule::schedule;
use crate::attempt::tree::Tree;
use crate::change::{Altered, Base, Body, Known, Meta, Node, RelPath, RootChanges, Version, above};
use crate::git::GitDirs;
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Stat, Time};

pub enum Operation<'a> {
    Commit(&'a Periods),
    Undo,
    /// A return to an earlier run, with the paths whose contents differed in the later runs.
    Rewind(&'a Periods, &'a BTreeSet<RelPath>),
}

impl Operation<'_> {
    fn was_set_explicitly(&self, node: &Node) -> bool {
        let (Self::Commit(periods) | Self::Rewind(periods, _)) = self else { return false };
        !matches!(node.body, Body::Existing { altered } if !altered.times) && !periods.contain(node.meta.mtime)
    }
}

pub fn retime(tree: &Tree, changes: &mut RootChanges, contents: &Dir, operation: &Operation) -> io::Result<()> {
    let dir = Dir::open(changes.root.path())?;
    let gits = GitDirs::find(changes, &dir);
    let (mut incoming, mut unlisted) = (Vec::new(), BTreeMap::new());
    let paths = match operation {
        Operation::Rewind(_, paths) => (*paths).clone(),
        _ => changes.after.keys().cloned().chain(replaced_by_moved_directories(changes, &dir)?).collect(),
    };
    for path in paths.into_iter().filter(|path| !gits.contains(path) && !path.names().any(|name| name == b".git")) {
        if let Some(node) = changes.after.get(&path) {
            incoming.extend(listed(changes, &dir, path, node, operation)?);
        } else if let Some((place, stat)) = showing_through(changes, &dir, &path)? {
            let (mtime, size, by) = (stat.mtime, stat.size, Default::default());
            let replaced = dir.stat(&path)?.as_ref().map(Version::from);
            unlisted.insert(path.clone(), (place, stat));
            incoming.push(IncomingFile {
                path,
                mtime,
                size,
                replaced,
                is_change: true,
                is_new: false,
                by,
                content: None,
            });
        }
    }
    let times = schedule(tree, &dir, contents, &incoming, matches!(operation, Operation::Rewind(..)));
    for (IncomingFile { path, .. }, time) in incoming.into_iter().zip(times) {
        let Some(time) = time else { continue };
        if let Some((place, stat)) = unlisted.remove(&path) {
            let base =
                Base { version: Version::from(&stat), known: Known::Nothing, since: time, by: Default::default() };
            let (body, meta) = (Body::Existing { altered: Altered::default() }, Meta::new(&stat, Default::default()));
            let node = Node { body, meta, from: Some(place.clone()), link: None, by: Default::default() };
            changes.before.insert(place, base);
            changes.after.insert(path.clone(), node);
        }
        changes.after.get_mut(&path).into_iter().for_each(|node| set_mtime(node, time));
    }
    Ok(())
}

fn set_mtime(node: &mut Node, time: Time) {
    node.meta.mtime = time;
    if let Body::Existing { altered } = &mut node.body {
        altered.times = true;
    }
}

/// Describes the node of `changes.after` at `path`. Returns `None` if it must keep its mtime in any case.
fn listed(
    changes: &RootChanges,
    dir: &Dir,
    path: RelPath,
    node: &Node,
    operation: &Operation,
) -> io::Result<Option<IncomingFile>> {
    let replaced = changes.before.get(&path).map(|base| base.version);
    let is_rewind = matches!(operation, Operation::Rewind(..));
    let (is_change, size, content) = match (&node.body, node.existing()) {
        _ if operation.was_set_explicitly(node) => return Ok(None),
        (Body::File { content, size }, _) => (true, *size, Some(content.clone())),
        (Body::Symlink { .. }, _) => (true, 0, None),
        (Body::Dir, _) if !matches!(operation, Operation::Undo) => (false, 0, None),
        (Body::Existing { altered }, Some(from)) if node.kind() != Kind::Dir => {
            // A file that was only renamed to a free path replaces no contents, and its mtime may matter to the user.
            let is_change =
                is_rewind || (*from != path && (replaced.is_some() || matches!(operation, Operation::Undo)));
            // Skip a file with several hard links. With a new mtime it would land as a copy, which would break the
            // links.
            let found = dir.stat(from)?.filter(|found| found.nlink == 1 && (is_change || altered.times));
            let Some(found) = found else { return Ok(None) };
            (is_change, found.size, None)
        }
        _ => return Ok(None),
    };
    let is_new = replaced.is_none() && node.existing().is_none() && matches!(operation, Operation::Commit(_));
    Ok(Some(IncomingFile {
        path,
        mtime: node.meta.mtime,
        size,
        replaced,
        is_change,
        is_new,
        by: node.by.clone(),
        content,
    }))
}

/// The paths that have a file now, and get another when a directory is moved there.
fn replaced_by_moved_directories(changes: &RootChanges, dir: &Dir) -> io::Result<Vec<RelPath>> {
    let takes_a_place = |(path, node): (&RelPath, &Node)| {
        node.kind() == Kind::Dir
            && node.existing().is_some_and(|from| from != path)
            && changes.before.contains_key(path)
    };
    if !changes.after.iter().any(takes_a_place) {
        return Ok(Vec::new());
    }
    let files = changes.files(dir)?.into_iter();
    Ok(files.filter(|(_, file)| file.before.is_some() && file.from.is_some()).map(|(path, _)| path).collect())
}

/// The tree's file that will be at `path` although `changes` do not list it. Returns its current path and status.
fn showing_through(changes: &RootChanges, dir: &Dir, path: &RelPath) -> io::Result<Option<(RelPath, Stat)>> {
    let Some(place) = changes.place_in_tree(path).filter(|place| !changes.before.contains_key(place)) else {
        return Ok(None);
    };
    let holder = above(&changes.before, &place).next();
    // Adding a file to the change set would hide the conflict if it was edited outside beneath a moved directory.
    let is_unedited = |found: &Stat| match holder {
        Some((top, _)) if place == *path => changes.after.get(top).and_then(Node::existing) == Some(top),
        Some((_, base)) => base.known == Known::Stamp || found.ctime <= base.since,
        None => true,
    };
    let found = dir.stat(&place)?.filter(|found| found.kind() == Kind::File && found.nlink == 1 && is_unedited(found));
    Ok(found.map(|found| (place, found)))
}

/// The paths at which two change sets over one tree may leave different bytes.
pub fn differences(one: &RootChanges, other: &RootChanges, dir: &Dir) -> io::Result<Vec<RelPath>> {
    let (one, other) = (one.files(dir)?, other.files(dir)?);
    let differs = |path: &&RelPath| {
        let [one, other] = [&one, &other].map(|files| Some(files.get(*path)?.after.as_ref().map(|side| &side.source)));
        one != other
    };
    Ok(one.keys().chain(other.keys()).filter(differs).cloned().collect())
}
