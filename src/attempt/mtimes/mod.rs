//! Gives new mtimes to files whose contents change long after they were written. That happens in an undo, a return to a
//! savepoint or an earlier run, and the commit of a kept attempt.
//!
//! Build tools skip a source that is older than its output. Such a file would otherwise keep the time at which it was
//! written. That may be earlier than an output built from the contents that it replaces.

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
use crate::store::AttemptLock;
use crate::sys::dir::Dir;
use crate::sys::stat::Time;

/// A rewind compares its target with at most this many of the latest runs and checkpoints, since it must read each.
const COMPARED_STATES: usize = 32;

/// Updates the mtimes if the attempt was kept, or if a file that it replaces was read outside meanwhile. Otherwise the
/// times stay, so that what the attempt built outside the tree stays up to date too.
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

/// Updates the mtimes in `changes`, the `count`th run of a kept attempt, before the later runs are removed. Returns
/// whether any file had other contents in those runs.
pub fn before_rewind(
    tree: &Tree,
    periods: &Periods,
    changes: &mut ChangeSet,
    attempt_lock: &AttemptLock,
    count: usize,
) -> bool {
    let (Some(changes), Ok(dir)) = (changes.roots.first_mut(), tree.dir()) else { return false };
    let mut differing = BTreeSet::new();
    let latest = attempt_lock.load_latest().ok().flatten();
    let last = latest.as_ref().map_or(count + COMPARED_STATES, |latest| latest.numbered.len());
    let numbers = (count + 1).max(last.saturating_sub(COMPARED_STATES) + 1)..=last;
    // Stop at a run that cannot be read, so that damage does not prevent its removal.
    for later in numbers.map_while(|run| attempt_lock.load_run(run).ok()?).chain(latest) {
        if let Some(later) = later.changes.roots.first() {
            warn(change_set::differences(changes, later, &dir).map(|paths| differing.extend(paths)));
        }
    }
    warn(retime(tree, changes, attempt_lock.contents(), &Operation::Rewind(periods, &differing)));
    !differing.is_empty()
}

/// Updates the mtimes in `changes`, which are about to replace `former` in a kept attempt.
pub fn before_amending(tree: &Tree, periods: &Periods, changes: &mut ChangeSet, former: &ChangeSet, contents: &Dir) {
    let (Some(changes), Some(former), Ok(dir)) = (changes.roots.first_mut(), former.roots.first(), tree.dir()) else {
        return;
    };
    warn(change_set::differences(changes, former, &dir).and_then(|differing| {
        retime(tree, changes, contents, &Operation::Rewind(periods, &BTreeSet::from_iter(differing)))
    }));
}

/// Updates the mtimes after a return to a savepoint. `has_steps` says whether any step had run before that savepoint.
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

/// Logs a failure to update mtimes. It is not worth failing the whole operation for.
fn warn(result: io::Result<()>) {
    if let Err(error) = result {
        tracing::warn!("some files keep their old times, so a build tool may not notice them: {error}");
    }
}
