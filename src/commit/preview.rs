//! Finds the conflicts that a commit or an undo would meet, without writing anything.

use super::conflicts::attributes::Attributes;
use super::conflicts::compare::WriterProbe;
use super::conflicts::ctimes::Ctimes;
use super::conflicts::detect::ConflictDetector;
use super::explain::explain;
use super::journal::TreePath;
use super::records::Record;
use super::recovery::Recovered;
use super::staging::staging_area::open_root;
use super::steps::stop::Stop;
use crate::change::{ChangeSet, RelPath};
use crate::error::{Context, Result};
use crate::store::Store;
use crate::sys::dir::Dir;

/// Fails as the commit of `changes`, which derive from `record`, would on finding a conflict.
pub fn check_undo(store: &Store, record: &Record, changes: &ChangeSet, force: bool) -> Result<()> {
    let (contents, attributes, ctimes) = (&record.contents, &record.attributes, &Ctimes::load(store));
    let detector = ConflictDetector { contents, ctimes, attributes, force, writers: WriterProbe::new() };
    let untouched = |stop| explain(store, None, changes, stop, Ok(Recovered::default()));
    let (mut changed, mut open, mut held) = (Vec::new(), Vec::new(), None);
    for (root, given) in changes.roots.iter().enumerate() {
        let checked = detector.check(root, given, open_root(&given.root)?);
        let (resolved, conflicts) = checked.map_err(|error| untouched(error.into()))?;
        let tree_path = |path| TreePath { root, path };
        changed.extend(conflicts.changed.into_iter().map(tree_path));
        open.extend(conflicts.open.into_iter().map(tree_path));
        let taken = resolved.locks().find(|(path, _)| matches!(resolved.dir.stat(path), Ok(Some(_))));
        held = held.or(taken.map(|(path, _)| tree_path(path.clone())));
    }
    Stop::if_conflicts(changed, open).and(held.map(Stop::LockHeld).map_or(Ok(()), Err)).map_err(untouched)
}

/// The paths of an attempt's `changes` that also changed outside, each with the number of its root, in order.
pub fn find_conflicts(store: &Store, changes: &ChangeSet, contents: &Dir) -> Result<Vec<(usize, RelPath)>> {
    let (attributes, ctimes) = (&Attributes::default(), &Ctimes::load(store));
    let detector = ConflictDetector { contents, ctimes, attributes, force: false, writers: WriterProbe::new() };
    let mut found = Vec::new();
    for (root, given) in changes.roots.iter().enumerate() {
        let checked = detector.check(root, given, open_root(&given.root)?);
        let (_, conflicts) = checked.context(|| format!("cannot compare with {}", given.root.path().display()))?;
        found.extend(conflicts.changed.into_iter().map(|path| (root, path)));
    }
    Ok(found)
}
