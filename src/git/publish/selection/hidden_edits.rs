//! Keeps the edits that the user hides with assume-unchanged or skip-worktree out of a git commit.
//!
//! Such an edit is often a password. The layer tracks renames, but a copy looks like any new file. So every file to be
//! committed is searched for the lines that the edit added.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::merger::Merger;
use crate::change::RelPath;
use crate::error::{Error, Result};
use crate::git::program::plumbing::{Entries, Entry, Flagged, GITLINK, Updates};

/// If the added lines total fewer bytes than this, they could be in an unrelated file by chance.
const MIN_DISTINCTIVE_BYTES: usize = 8;
/// How many files are in memory at once.
const AT_ONCE: usize = 128;

/// A hidden edit to one file.
pub struct HiddenEdit {
    pub path: RelPath,
    public: Entry,
    edited: Entry,
    /// The lines that only the edited file has, and those that both have.
    added: Vec<Vec<u8>>,
    shared: Vec<Vec<u8>>,
}

impl HiddenEdit {
    /// `blobs` has the bytes of both entries.
    pub fn new(path: &RelPath, public: &Entry, edited: &Entry, blobs: &HashMap<String, Vec<u8>>) -> Self {
        let [old, new] = [public, edited].map(|entry| lines(blobs, Some(entry)));
        let (shared, added) = new.into_iter().map(<[u8]>::to_vec).partition(|line| old.contains(&line[..]));
        Self { path: path.clone(), public: public.clone(), edited: edited.clone(), added, shared }
    }

    /// Whether a file whose lines go from `old` to `new` gains this edit.
    fn is_gained(&self, old: &HashSet<&[u8]>, new: &HashSet<&[u8]>) -> bool {
        let gained = || self.added.iter().filter(|line| new.contains(&line[..]) && !old.contains(&line[..]));
        let has_all = self.added.iter().all(|line| new.contains(&line[..]));
        (self.resembles(new) && gained().next().is_some())
            || (has_all && gained().map(Vec::len).sum::<usize>() >= MIN_DISTINCTIVE_BYTES)
    }

    /// Whether `lines` include most of the rest of the edited file.
    fn resembles(&self, lines: &HashSet<&[u8]>) -> bool {
        2 * self.shared.iter().filter(|line| lines.contains(&line[..])).count() > self.shared.len()
    }
}

/// Removes the `edits` from any of the `updates` that copied one. Fails if they cannot be separated.
pub fn leave_out(edits: &[HiddenEdit], updates: &mut Updates, committed: &Entries, merger: &mut Merger) -> Result<()> {
    if edits.is_empty() {
        return Ok(());
    }
    let files = updates.iter_mut().filter_map(|(path, entry)| Some((path, entry.as_mut()?)));
    let mut files: Vec<_> = files.filter(|(_, entry)| entry.mode != GITLINK).collect();
    for files in files.chunks_mut(AT_ONCE) {
        let old_entry = |path: &RelPath| committed.get(path).filter(|entry| entry.mode != GITLINK);
        let entries = files.iter().flat_map(|(path, entry)| old_entry(path).into_iter().chain([&**entry]));
        let ids = entries.map(|entry| entry.id.as_str());
        let (known, unknown): (Vec<_>, Vec<_>) = ids.partition(|id| merger.blobs.contains_key(*id));
        let mut blobs = merger.git.blobs(unknown.into_iter().collect())?;
        blobs.extend(known.into_iter().filter_map(|id| Some((id.to_owned(), merger.blobs.get(id)?.clone()))));
        for (path, entry) in files {
            let (old, new) = (lines(&blobs, old_entry(path)), lines(&blobs, Some(entry)));
            for edit in edits {
                let is_copy = entry.id == edit.edited.id && !new.is_empty();
                if !is_copy && !edit.is_gained(&old, &new) {
                    continue;
                }
                let without = merger.merge(&edit.edited, &edit.public, entry)?;
                let without = without.ok_or_else(|| inseparable(path, edit))?;
                if !is_copy {
                    let left = merger.git.blobs([without.id.as_str()].into())?;
                    if edit.is_gained(&old, &lines(&left, Some(&without))) {
                        return Err(inseparable(path, edit));
                    }
                }
                entry.id = without.id;
            }
        }
    }
    updates.retain(|path, entry| entry.is_none() || entry.as_ref() != committed.get(path));
    Ok(())
}

fn inseparable(path: &RelPath, edit: &HiddenEdit) -> Error {
    let source = &edit.path;
    Error::failed(format!("{path} holds your edit to {source}, which is marked assume-unchanged or skip-worktree"))
        .with_hint("land the attempt without a git commit, then commit what may be published")
}

/// The lines of an entry's blob, trimmed, without those that are only punctuation.
fn lines<'a>(blobs: &'a HashMap<String, Vec<u8>>, entry: Option<&Entry>) -> HashSet<&'a [u8]> {
    let bytes = entry.and_then(|entry| blobs.get(&entry.id)).map_or(&[][..], Vec::as_slice);
    let says_something = |line: &&[u8]| line.iter().any(|byte| byte.is_ascii_alphanumeric() || !byte.is_ascii());
    bytes.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).filter(says_something).collect()
}

/// Drops the entries that have no file in `work_tree`, as most have none in a sparse checkout.
pub fn keep_those_on_disk(flagged: &mut Flagged, work_tree: &Path) {
    let kind = |path: &RelPath| work_tree.join(path.as_path()).symlink_metadata().map(|found| found.file_type());
    let mut missing: Option<RelPath> = None;
    flagged.retain(|path, _| {
        if missing.as_ref().is_some_and(|dir| path.is_within(dir)) {
            return false;
        }
        let mut dirs: Vec<_> = path.ancestors().filter(|dir| !dir.is_empty()).collect();
        dirs.sort_by_key(|dir| dir.len());
        missing = dirs.into_iter().find(|dir| !kind(dir).is_ok_and(|kind| kind.is_dir()));
        missing.is_none() && kind(path).is_ok_and(|kind| kind.is_file() || kind.is_symlink())
    });
}
