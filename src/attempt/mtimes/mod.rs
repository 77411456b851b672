//! Gives new mtimes to files whose bytes change late: by an undo, a return to a savepoint or an earlier run, or the
//! commit of a kept attempt.
//!
//! Build tools skip a source that is older than its output. Such a file would come with the time at which it was
//! written, which may be before something was built from the bytes that it replaces.

mod change_set;
mod later_undos;
mod outputs;
mod periods;
mod schedule;

use std::collections::BTreeSet;
use std::io;

use self::change_set::{Operation, retime};
pub use self::later_undos::accept_mtimes_of_later_undos;
use self::outputs::IncomingFile;
pub use self::periods::Periods;
use self::schedule::schedule;
use super::tree::Tree;
use crate::change::{Base, ChangeSet, Known, RootChanges, Version};
use crate::fuse::Server;
use crate::git::GitDirs;
use crate::layer::Layer;
use crate::store::Claim;
use crate::sys::dir::Dir;
use crate::sys::stat::Time;

/// A run that commits at once keeps its times, so that what it built outside the tree stays fresh too.
pub fn before_commit(tree: &Tree, periods: &Periods, changes: &mut ChangeSet, contents: &Dir) {
    let Some(changes) = changes.roots.first_mut() else { return };
    let was_read_outside = || {
        let gits = tree.dir().map(|dir| GitDirs::find(changes, &dir)).unwrap_or_default();
        periods.read_outside.iter().any(|path| changes.before.contains_key(path) && !gits.contains(path))
    };
    if periods.was_kept() || (!periods.read_outside.is_empty() && was_read_outside()) {
        warn(retime(tree, changes, contents, &Operation::Commit(periods)));
    }
}

pub fn before_undo(tree: &Tree, changes: &mut ChangeSet, contents: &Dir) {
    if let Some(changes) = changes.roots.first_mut() {
        warn(retime(tree, changes, contents, &Operation::Undo));
    }
}

/// `changes` are those of the `count`th run of a kept attempt, whose later runs are about to be removed. Says whether
/// those left other bytes anywhere.
pub fn before_rewind(tree: &Tree, periods: &Periods, changes: &mut ChangeSet, claim: &Claim, count: usize) -> bool {
    let (Some(changes), Ok(dir)) = (changes.roots.first_mut(), tree.dir()) else { return false };
    let mut differing = BTreeSet::new();
    // A damaged run must not stand in the way of its own removal.
    for later in (count + 1..).map_while(|run| claim.load_run(run).ok()?) {
        if let Some(later) = later.changes.roots.first() {
            warn(change_set::differences(changes, later, &dir).map(|paths| differing.extend(paths)));
        }
    }
    warn(retime(tree, changes, claim.contents(), &Operation::Rewind(periods, &differing)));
    !differing.is_empty()
}

/// Follows a return to a savepoint. `has_steps` says whether the attempt had done anything by that savepoint.
pub fn after_return(tree: &Tree, periods: &Periods, (layer, server): (&Layer, &Server), has_steps: bool) {
    let mut stale = Vec::new();
    warn(layer.take_reverted().and_then(|mut files| {
        let base = |version| Base { version, known: Known::Nothing, since: Time::default(), by: Default::default() };
        let before = files.iter().map(|file| (file.path.clone(), base(Version::from(&file.stat)))).collect();
        let gits = GitDirs::find(&RootChanges { before, ..RootChanges::default() }, layer.tree());
        files.retain(|file| !gits.contains(&file.path) && (!file.is_retimed || periods.contain(file.stat.mtime)));
        let incoming = files.iter().map(|file| IncomingFile {
            path: file.path.clone(),
            mtime: file.stat.mtime,
            size: file.stat.size,
            replaced: file.replaced.as_ref().map(Version::from),
            is_change: true,
            is_new: false,
            by: file.by.clone(),
            content: None,
        });
        let times = schedule(tree, layer.tree(), layer.contents().dir(), &Vec::from_iter(incoming), has_steps);
        files
            .iter()
            .zip(times)
            .try_for_each(|(file, time)| time.map_or(Ok(()), |time| layer.refresh(&file.path, time, &mut stale)))
    }));
    server.invalidate(&stale);
}

/// Times are no reason to refuse the user their files.
fn warn(result: io::Result<()>) {
    if let Err(error) = result {
        tracing::warn!("some files keep their old times, so a build tool may not notice them: {error}");
    }
}
