//! Reads a commit from its undo record.
//!
//! The record holds the changes that reverse the commit, so it has the old bytes of each file. Of the new bytes it has
//! only a digest or a stamp. Those are looked for in the record's own files, in the tree, and in the other records.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::record_files;
use crate::attempt::diff::{reverse_diff, selection};
use crate::attempt::tree::Tree;
use crate::attempt::work::Work;
use crate::change::{Base, Body, Content, Known, Node, RelPath, RootChanges, digest};
use crate::commit::{self, Record};
use crate::error::{Context, Error, Result};
use crate::git::{Baseline, Disposition, GitDirs};
use crate::report::{Action, FileDiff, Outcome, Report, sentence};
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Time};

pub struct Committed {
    record: Record,
    /// The folder of all records.
    records: Dir,
    /// The record's changes to the tree, with the new bytes as their bases. Content files are relative to `records`.
    reverse: RootChanges,
}

impl Committed {
    pub fn open(tree: &Tree, id: u64) -> Result<Self> {
        let record = commit::record(&tree.store, id)?;
        let records = Dir::open(&tree.store.commits_dir()).context(|| "cannot read the undo records")?;
        Ok(Self { record, records, reverse: RootChanges::default() })
    }

    pub fn report(&self, tree: &Tree) -> Result<Report> {
        let (id, name) = (self.record.info.id, &self.record.info.name);
        let stored = record_files::report(&tree.store, id);
        let lacks_steps = stored.is_none() && self.record.info.undoes.is_none();
        let mut report = stored.unwrap_or_default().into_report(name, tree.path(), Outcome::Committed);
        report.commit = Some(id);
        match record_files::changes(&tree.store, id) {
            Some(changes) => report.changes = changes.listed(),
            None => self.list_from_reverse(tree, &mut report)?,
        }
        report.warnings.extend(lacks_steps.then(|| "its steps were not recorded".into()));
        Ok(report)
    }

    /// Lists what an undo would change, and turns that round.
    fn list_from_reverse(&self, tree: &Tree, report: &mut Report) -> Result<()> {
        let mut reverse = report.clone();
        let mut work = Work::default().with_changes(self.record.changes.clone());
        work.list(tree, &Baseline::take(&tree.layout), &self.record.contents, &mut reverse)?;
        report.changes = reverse.changes;
        report.git.refs = reverse.git.refs;
        for change in &mut report.changes {
            match (change.action, &mut change.from) {
                (Action::Renamed, Some(from)) => std::mem::swap(from, &mut change.path),
                (Action::Added, _) => change.action = Action::Deleted,
                (Action::Deleted, _) => change.action = Action::Added,
                _ => {}
            }
            change.disposition = match (change.action, change.disposition) {
                (Action::Added | Action::Renamed, _) => Disposition::New,
                (_, Disposition::Tracked) => Disposition::Tracked,
                _ => Disposition::UntrackedExisting,
            };
        }
        report.changes.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(())
    }

    /// The patch. If some files' bytes are gone, it ends with an error that names them.
    pub fn diff<'a>(
        &'a mut self,
        tree: &Tree,
        paths: &[PathBuf],
    ) -> Result<impl Iterator<Item = Result<FileDiff>> + use<'a>> {
        let (id, dir) = (self.record.info.id, tree.dir()?);
        self.reverse = self.record.changes.roots.first().cloned().unwrap_or_default();
        let mut gone = self.find_new_bytes(tree, &dir);
        for (path, node) in &mut self.reverse.after {
            if let Body::File { content, .. } = &mut node.body {
                *content = within_record(id, content);
                gone.extend(content.open(&self.records).is_err().then(|| path.clone()));
            }
        }
        let (gits, is_wanted) = (GitDirs::find(&self.reverse, &dir), selection(tree, &self.reverse, paths)?);
        let named = gone.iter().filter(|path| !gits.contains(path) && is_wanted(path)).map(ToString::to_string);
        let incomplete = sentence(&format!("the patch of @{id} lacks files whose bytes are no longer stored"), named)
            .map(|message| Error::failed(message).with_hint(format!("`overlay-run show @{id}` lists all its changes")));
        let files =
            reverse_diff(tree, &self.reverse, &self.records, move |path| is_wanted(path) && !gone.contains(path))?;
        Ok(files.chain(incomplete.map(Err)))
    }

    /// Makes each base of `self.reverse` lead to the bytes that the commit wrote. Returns the paths where none can.
    fn find_new_bytes(&mut self, tree: &Tree, dir: &Dir) -> BTreeSet<RelPath> {
        let (id, RootChanges { before, after, .. }) = (self.record.info.id, &mut self.reverse);
        let mut written = record_files::changes(&tree.store, id).unwrap_or_default().written;
        let unwritten: BTreeSet<_> = after.values().filter_map(Node::existing).collect();
        let mut missing = Vec::new();
        for (path, base) in before.iter_mut().filter(|(path, _)| !unwritten.contains(path)) {
            match written.remove(path) {
                Some(content) => base.known = Known::Bytes(content),
                None if matches!(base.version.kind(), Kind::Dir | Kind::Special) || is_in_tree(base, dir, path) => {}
                None => missing.push((path, base)),
            }
        }
        let mut others = Vec::from_iter(commit::log(&tree.store).unwrap_or_default().iter().map(|info| info.id));
        others.sort_by_key(|other| other.abs_diff(id));
        for other in others.into_iter().filter(|&other| other != id) {
            if missing.is_empty() {
                break;
            }
            let Ok(record) = commit::record(&tree.store, other) else { continue };
            missing.retain_mut(|(path, base)| {
                let found = displaced_by(&record, path, base);
                found.map(|content| base.known = Known::Bytes(content)).is_none()
            });
        }
        missing.into_iter().map(|(path, _)| path.clone()).collect()
    }
}

/// `content` of the record `id`, relative to the folder of all records.
fn within_record(id: u64, content: &Content) -> Content {
    match content {
        Content::Stored(path) => Content::Stored(RelPath::root().join(id.to_string().as_bytes()).join(path)),
        other => other.clone(),
    }
}

fn is_in_tree(base: &Base, dir: &Dir, path: &RelPath) -> bool {
    let Ok(Some(found)) = dir.stat(path) else { return false };
    let read = || if found.kind() == Kind::Symlink { dir.read_link(path).ok() } else { dir.read(path).ok() };
    found.kind() == base.version.kind() && is_same(base, found.size, found.mtime, read)
}

/// The bytes of `base`, if the commit of `record` took them out of the tree at `path`.
fn displaced_by(record: &Record, path: &RelPath, base: &Base) -> Option<Content> {
    let node = record.changes.roots.first()?.after.get(path).filter(|node| node.kind() == base.version.kind())?;
    let (content, size) = match &node.body {
        Body::File { content, size } => (content.clone(), *size),
        Body::Symlink { target } => (Content::inline(target.clone()), target.len() as u64),
        _ => return None,
    };
    let opened = content.open(&record.contents).ok()?;
    is_same(base, size, node.meta.mtime, || opened.read().ok()).then(|| within_record(record.info.id, &content))
}

fn is_same(base: &Base, size: u64, mtime: Time, read: impl FnOnce() -> Option<Vec<u8>>) -> bool {
    size == base.version.size
        && match base.known {
            Known::Digest(expected) => read().is_some_and(|bytes| digest(&bytes) == expected),
            _ => mtime == base.version.mtime,
        }
}
