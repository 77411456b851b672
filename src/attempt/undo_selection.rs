//! Narrows the changes of an undo record to what an undo can and should reverse.
//!
//! It leaves out what retention has removed, what earlier undos have reversed, and the paths that were not asked for.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::review::pathspec::Pathspec;
use super::tree::Tree;
use crate::change::{Body, ChangeSet, Node, RelPath, RootChanges, beneath};
use crate::commit::{Part, RecordInfo, outermost, top_of};
use crate::error::{Error, Result};
use crate::git::{GitDirs, Preconditions, StandingGitDirs};
use crate::report::sentence;
use crate::sys::dir::Dir;

/// What an undo leaves aside.
#[derive(Default)]
pub struct Selection {
    /// For the undo's own record, unless it reverses the whole commit.
    pub part: Option<Part>,
    /// Names the selected paths that cannot be brought back.
    pub warning: Option<String>,
}

/// Narrows `changes`, those of the record `info`, to the changes at `wanted`. With no path, all are wanted. `notes` then
/// cover only the repositories that the undo still concerns. With `force`, a path can be undone a second time.
pub fn select(
    tree: &Tree,
    info: &RecordInfo,
    (changes, notes): (&mut ChangeSet, &mut Preconditions),
    wanted: Vec<RelPath>,
    force: bool,
) -> Result<Selection> {
    let wanted = Some(outermost(wanted)).filter(|wanted| !wanted.contains(&RelPath::root())).unwrap_or_default();
    let done = if info.undone { &[][..] } else { &info.undone_parts };
    if changes.roots.is_empty() || (wanted.is_empty() && done.is_empty() && info.losses.lost.is_empty()) {
        return Ok(Selection::default());
    }
    let changed_in_git = git_paths(changes);
    let git_is_lost = leave_out_losses(changes, info);
    let mut remaining = changes.clone();
    for (_, part) in done {
        let paths = outermost(part.paths.iter().cloned());
        remaining.roots[0] = split(&remaining.roots[0], |path| top_of(&paths, path).is_some()).1;
        remaining.roots.iter_mut().skip(1).filter(|_| part.is_last).for_each(clear);
    }
    let follows = done.iter().map(|(id, _)| *id).collect();
    let part = if wanted.is_empty() {
        *changes = remaining;
        let is_above_a_part =
            |path: &&RelPath| done.iter().flat_map(|(_, part)| &part.paths).any(|top| top.is_within(path));
        let paths = Vec::from_iter(outermost(paths(&changes.roots[0]).filter(|path| !is_above_a_part(path)).cloned()));
        (!done.is_empty()).then_some(Part { paths, is_last: true, follows })
    } else {
        let is_wanted = |path: &RelPath| top_of(&wanted, path).is_some();
        let is_repeated = check_paths(tree, info, [&changes.roots[0], &remaining.roots[0]], &wanted, force)?;
        let (now, rest) = split(&remaining.roots[0], is_wanted);
        let is_last =
            rest.only_retimes() && remaining.roots.iter().skip(1).all(RootChanges::only_retimes) && !info.undone;
        changes.roots[0] = if is_repeated { split(&changes.roots[0], is_wanted).0 } else { now };
        changes.roots.iter_mut().skip(1).for_each(clear);
        (!is_last || !done.is_empty()).then(|| Part { paths: wanted.iter().cloned().collect(), is_last, follows })
    };
    let selected_in_git = git_paths(changes);
    let is_among = |paths: &[Vec<RelPath>], root: usize, dir: &RelPath| {
        paths.get(root).is_some_and(|paths| paths.iter().any(|path| path.is_within(dir)))
    };
    notes.retain(|root, git_dir| match is_among(&changed_in_git, root, git_dir) {
        true => !git_is_lost && is_among(&selected_in_git, root, git_dir),
        false => wanted.is_empty(),
    });
    for (changes, in_git) in changes.roots.iter_mut().zip(&selected_in_git) {
        changes.rules.locks.retain(|_| !in_git.is_empty());
    }
    let mut lost = info.losses.lost.clone();
    lost.retain(|lost| wanted.is_empty() || (lost.root == 0 && top_of(&wanted, &lost.path).is_some()));
    let lost = info.losses.shown(&lost).into_iter().map(|path| path.display().to_string());
    let warning = sentence("left as they are, because retention removed their earlier contents", lost);
    if wanted.is_empty() && changes.roots.iter().all(RootChanges::only_retimes) {
        let why = warning.map(|warning| format!(". These are {warning}")).unwrap_or_default();
        return Err(Error::failed(format!("nothing of commit {} is left to undo{why}", info.id))
            .with_hint("`overlay-run log` shows what each commit can still bring back"));
    }
    Ok(Selection { part, warning })
}

/// The paths of the tree that `paths` name. One that matches nothing stays, so that [`select`] can say why.
pub fn expand_globs(tree: &Tree, changes: &ChangeSet, paths: &[PathBuf]) -> Result<Vec<RelPath>> {
    let pathspec = Pathspec::among(tree, &Vec::from_iter(changes.roots.first()), paths, |_| Vec::new())?;
    Ok(pathspec.in_tree().cloned().collect())
}

/// Fails unless each of `wanted` can be undone. Returns whether one of them has been undone already.
fn check_paths(
    tree: &Tree,
    info: &RecordInfo,
    [whole, remaining]: [&RootChanges; 2],
    wanted: &BTreeSet<RelPath>,
    force: bool,
) -> Result<bool> {
    let (id, gits, mut is_repeated) = (info.id, GitDirs::find(whole, &tree.dir()?), false);
    for path in wanted {
        let is_in = |changes: &RootChanges| {
            changes.before.range(path..).next().is_some_and(|(first, _)| first.is_within(path))
                || changes.after.range(path..).next().is_some_and(|(first, _)| first.is_within(path))
        };
        let mut lost = info.losses.lost.iter().filter(|lost| lost.root == 0).map(|lost| &lost.path);
        if !is_in(whole) && lost.any(|lost| lost.is_within(path) || path.is_within(lost)) {
            return Err(Error::failed(format!("commit {id} can no longer bring back {path}: retention removed it"))
                .with_hint("`overlay-run log` shows what each commit has lost"));
        }
        if !is_in(whole) {
            return Err(Error::failed(format!("commit {id} has no change at {path}"))
                .with_hint(format!("`overlay-run undo -n @{id}` lists its changes")));
        }
        if gits.contains(path) && path.parent().is_some_and(|dir| gits.contains(&dir)) {
            return Err(Error::usage(format!("{path} is part of a git directory, whose changes are undone together"))
                .with_hint("name the git directory itself"));
        }
        is_repeated |= !is_in(remaining);
        if is_repeated && !force {
            return Err(Error::failed(format!("the change of commit {id} at {path} has been undone already"))
                .with_hint("add `--force` to bring back that version once more"));
        }
    }
    Ok(is_repeated)
}

/// Drops the changes at the lost paths. Git's files only make sense together, so if one is lost, the changes to the
/// others are dropped too. Returns whether that happened.
fn leave_out_losses(changes: &mut ChangeSet, info: &RecordInfo) -> bool {
    let losses = &info.losses;
    let dirs = Vec::from_iter(changes.roots.iter().map(|changes| Dir::open(changes.root.path()).ok()));
    let in_git = changes.roots.iter().zip(&dirs).map(|(changes, dir)| {
        let Some(dir) = dir.as_ref().filter(|_| !losses.lost.is_empty()) else { return BTreeSet::new() };
        let mut standing = StandingGitDirs::find(changes, dir);
        paths(changes).filter(|path| standing.holding(path).is_some()).cloned().collect()
    });
    let in_git = Vec::from_iter(in_git);
    let git_is_lost =
        losses.lost.iter().any(|lost| in_git.get(lost.root).is_some_and(|paths| paths.contains(&lost.path)));
    for (root, changes) in changes.roots.iter_mut().enumerate().filter(|_| !losses.lost.is_empty()) {
        let lost = outermost(losses.lost.iter().filter(|lost| lost.root == root).map(|lost| lost.path.clone()));
        let is_saved = |path| {
            changes.after.get(path).is_some_and(|node| matches!(node.body, Body::File { .. } | Body::Symlink { .. }))
        };
        let others_in_git = BTreeSet::from_iter(in_git[root].iter().filter(|path| git_is_lost && !is_saved(*path)));
        let (mut kept, _) = split(changes, |path| top_of(&lost, path).is_none() && !others_in_git.contains(path));
        // Beneath a directory that moves back, a lost file has another path now. What is there stays too.
        let sources = BTreeSet::from_iter(kept.after.values().filter_map(Node::existing).cloned());
        for path in lost.iter().filter(|path| !kept.after.contains_key(path)) {
            if let Some(now) = kept.place_in_tree(path).filter(|now| now != path && !sources.contains(now)) {
                let doomed =
                    Vec::from_iter(beneath(&kept.before, &now).map(|(path, _)| path.clone()).chain([now.clone()]));
                doomed.iter().filter(|path| !sources.contains(path)).for_each(|path| drop(kept.before.remove(path)));
            }
        }
        *changes = kept;
    }
    git_is_lost
}

/// As [`RootChanges::split`], but both sides keep the rules, which an undo cannot work out again.
fn split(changes: &RootChanges, wanted: impl Fn(&RelPath) -> bool) -> (RootChanges, RootChanges) {
    let (mut now, mut rest) = changes.split(wanted);
    (now.rules, rest.rules) = (changes.rules.clone(), changes.rules.clone());
    (now, rest)
}

fn clear(changes: &mut RootChanges) {
    *changes = RootChanges { root: changes.root.clone(), ..RootChanges::default() };
}

fn paths(changes: &RootChanges) -> impl Iterator<Item = &RelPath> {
    changes.before.keys().chain(changes.after.keys())
}

/// For each root, the changed paths that are git's own.
fn git_paths(changes: &ChangeSet) -> Vec<Vec<RelPath>> {
    let of_root = |changes: &RootChanges| {
        let gits = Dir::open(changes.root.path()).map(|dir| GitDirs::find(changes, &dir)).unwrap_or_default();
        paths(changes).filter(|path| gits.contains(path)).cloned().collect()
    };
    changes.roots.iter().map(of_root).collect()
}
