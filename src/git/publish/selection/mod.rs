//! Selects which of an attempt's changes go into a git commit, and with what contents.
//!
//! Each file is committed as its version in `HEAD` plus the attempt's change to it. The user's own uncommitted hunks
//! therefore stay out. If the two overlap, selection fails.
//!
//! Git runs twice: in a mount with no changes, to read the user's state, and in a mount with the attempt's changes.
//! Neither run can write to the real repository.

mod hidden_edits;
mod merger;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use self::hidden_edits::HiddenEdit;
pub(super) use self::merger::Merger;
use crate::change::{Authors, Base, Known, RelPath, RootChanges};
use crate::error::{Context, Error, Result};
use crate::git::program::Git;
use crate::git::program::plumbing::{Entries, Entry, Flagged, GITLINK};
use crate::git::{GitDirs, Layout};
use crate::sys::dir::Dir;
use crate::sys::stat::Kind;

/// A file that may belong in the commit. Paths are within git's work tree.
struct Candidate {
    from: Option<RelPath>,
    existed: bool,
    exists: bool,
    /// Whether the real tree has a file there now.
    is_in_tree: bool,
    /// Whether the tree no longer has what the change was made against.
    is_outdated: bool,
}

/// The files that the attempt's authors changed.
pub struct Candidates {
    files: BTreeMap<RelPath, Candidate>,
    /// The repositories within the tree in which they changed something.
    pub nested: BTreeSet<RelPath>,
}

/// The candidates as they were before the attempt: in `HEAD`, in the index and on disk.
pub struct UserState {
    pub head: Option<String>,
    committed: Entries,
    staged: Entries,
    on_disk: Entries,
    /// The contents of the files on disk that differ from `HEAD`, by id.
    blobs: HashMap<String, Vec<u8>>,
    /// The flags of those entries whose files are on disk.
    flagged: Flagged,
    /// The edits hidden by assume-unchanged or skip-worktree, in any file, whether or not it is a candidate.
    hidden_edits: Vec<HiddenEdit>,
}

/// The entries to commit, and the updates to the index that follow.
#[derive(Default)]
pub struct Selection {
    /// The commit that it goes on top of.
    pub head: Option<String>,
    pub entries: BTreeMap<RelPath, Option<Entry>>,
    /// What the index is to hold where the user had staged something; `None` leaves it as it is.
    pub restaged: BTreeMap<RelPath, Option<Entry>>,
    /// Those of the entries whose files have changed outside.
    pub outdated: Vec<RelPath>,
    /// The flags that hide the user's edits, which the index must still have afterwards.
    pub flagged: Flagged,
    /// The edited files that are left out because they are marked assume-unchanged or skip-worktree.
    pub overlooked: Vec<RelPath>,
}

impl Candidates {
    /// `is_author` says whose changes count.
    pub fn of(
        layout: &Layout,
        changes: &RootChanges,
        tree: &Dir,
        contents: &Dir,
        is_author: impl Fn(&Authors) -> bool,
    ) -> Result<Self> {
        let work_tree = &layout.require_repository()?.work_tree;
        let in_work_tree = |path: &RelPath| RelPath::within(work_tree, &changes.root.join(path));
        let top = RelPath::within(&layout.tree, work_tree).unwrap_or_default();
        let kind_in_tree = |path: &RelPath| tree.stat(path).ok().flatten().map(|found| found.kind());
        let mut is_repository = HashMap::new();
        let mut holds_git = |dir: &RelPath| {
            let dot_git = dir.join(b".git");
            let in_tree = || {
                kind_in_tree(&dot_git).is_some()
                    || changes.place_in_tree(&dot_git).is_some_and(|was| kind_in_tree(&was).is_some())
            };
            *is_repository.entry(dir.clone()).or_insert_with(|| changes.after.contains_key(&dot_git) || in_tree())
        };
        let gits = GitDirs::find(changes, tree);
        // The author of a directory's rename counts as an author of every file in it, whoever else changed that file.
        let (moved_from, moved_to): (BTreeSet<_>, BTreeSet<_>) = (changes.after.iter())
            .filter(|(_, node)| node.kind() == Kind::Dir && is_author(&node.by))
            .filter_map(|(to, node)| node.existing().filter(|from| *from != to).map(|from| (from, to)))
            .unzip();
        let (mut files, mut nested) = (BTreeMap::new(), BTreeSet::new());
        for (path, file) in changes.files(tree).context(|| "cannot read a renamed directory")? {
            let is_theirs = file.before.iter().chain(&file.after).any(|side| is_author(side.by))
                || (file.before.is_some() && path.ancestors().any(|dir| moved_from.contains(&dir)))
                || (file.from.is_some() && path.ancestors().any(|dir| moved_to.contains(&dir)));
            if !is_theirs || gits.contains(&path) || path.names().any(|name| name.eq_ignore_ascii_case(b".git")) {
                continue;
            }
            if let Some(other) = path.ancestors().find(|dir| !top.is_within(dir) && holds_git(dir)) {
                nested.insert(in_work_tree(&other).unwrap_or(other));
                continue;
            }
            let Some(name) = in_work_tree(&path) else { continue };
            let is_in_tree = matches!(kind_in_tree(&path), Some(Kind::File | Kind::Symlink));
            let (existed, exists) = (file.before.is_some(), file.after.is_some());
            let mut bases = file.from.iter().chain([&path]).filter_map(|path| changes.before.get_key_value(path));
            let is_outdated =
                (is_in_tree && !existed) || bases.any(|(path, base)| !still_has(tree, path, base, contents));
            let from = file.from.as_ref().and_then(in_work_tree);
            files.insert(name, Candidate { from, existed, exists, is_in_tree, is_outdated });
        }
        Ok(Self { files, nested })
    }

    fn paths(&self) -> BTreeSet<&RelPath> {
        self.files.iter().flat_map(|(path, file)| std::iter::once(path).chain(&file.from)).collect()
    }

    /// Reads the user's state. `git` must run in a mount with no changes.
    pub fn user_state(&self, git: &Git<'_>) -> Result<UserState> {
        let (head, mut paths) = (git.head()?, self.paths());
        let (mut staged, mut flagged) = git.entries_and_flags(|path| paths.contains(path))?;
        hidden_edits::keep_those_on_disk(&mut flagged, &git.repository.work_tree);
        if !flagged.is_empty() {
            paths.extend(flagged.keys());
            staged = git.entries(&paths)?;
        }
        let scratch = git.scratch_index(head.as_deref())?;
        let (committed, to_clear) = scratch.entries_and_flags(|path| paths.contains(path))?;
        let tracked = self.files.iter().filter(|(path, file)| file.is_in_tree && staged.contains_key(path));
        let on_disk = scratch.stage(&tracked.map(|(path, _)| path).chain(flagged.keys()).collect(), to_clear)?;
        let old = |path: &RelPath| committed.get(path).or(staged.get(path).filter(|_| flagged.contains_key(path)));
        let edited =
            || on_disk.iter().filter_map(|(path, new)| Some((path, old(path).filter(|old| old.id != new.id)?, new)));
        let hidden = || edited().filter(|(path, ..)| flagged.contains_key(path));
        let ids = edited().map(|(.., new)| new).chain(hidden().map(|(_, old, _)| old));
        let blobs = git.blobs(ids.map(|entry| entry.id.as_str()).collect())?;
        let hidden_edits = hidden().map(|(path, old, new)| HiddenEdit::new(path, old, new, &blobs)).collect();
        Ok(UserState { head, committed, staged, on_disk, blobs, flagged, hidden_edits })
    }

    /// Selects the entries to commit. `git` must run in a mount with the attempt's changes.
    pub fn select(&self, git: &Git<'_>, user: &UserState) -> Result<Selection> {
        let (head, paths) = (git.head()?, self.paths());
        let (staged, flagged) = git.entries_and_flags(|path| paths.contains(path))?;
        let scratch = git.scratch_index(head.as_deref())?;
        let (committed, to_clear) = scratch.entries_and_flags(|path| paths.contains(path))?;

        let is_tracked = |path: &RelPath| user.staged.contains_key(path);
        let in_submodule =
            |path: &RelPath| path.ancestors().any(|dir| staged.get(&dir).is_some_and(|entry| entry.mode == GITLINK));
        let mut files: BTreeMap<_, _> = self.files.iter().collect();
        // A file that was untracked before the attempt stays untracked, even if it was renamed.
        files.retain(|path, file| {
            (is_tracked(path) || file.from.as_ref().map_or(!file.existed, is_tracked)) && !in_submodule(path)
        });
        let new = files.iter().filter(|(path, file)| file.exists && !is_tracked(path));
        let ignored = git.ignored(new.map(|(path, _)| *path))?;
        files.retain(|path, _| !ignored.contains(path));
        let existing = files.iter().filter(|(_, file)| file.exists).map(|(path, _)| *path);
        let results = scratch.stage(&existing.collect(), to_clear)?;

        let mut merger = Merger { git, blobs: user.blobs.clone() };
        let (mut selection, mut overlapping) = (Selection { head, ..Selection::default() }, Vec::new());
        let sources: BTreeSet<_> = files.values().filter_map(|file| file.from.as_ref()).collect();
        for (&path, file) in &files {
            let origin = file.from.as_ref().filter(|from| is_tracked(from)).unwrap_or(path);
            let [was_committed, was_staged, was] =
                [&user.committed, &user.staged, &user.on_disk].map(|entries| entries.get(origin));
            let (now_committed, result) = (committed.get(path), results.get(path));
            if result == now_committed
                || (result.is_some() && result == was && (origin == path || was_committed.is_none()))
            {
                continue;
            }
            let flags = flagged.get(path).copied().unwrap_or_default();
            let Some(result) = result else {
                // A file that leaves a sparse checkout is gone from the disk, and not from the repository.
                if flags.skip_worktree && !sources.contains(path) {
                    continue;
                }
                selection.entries.insert(path.clone(), None);
                if was_staged != was_committed && !sources.contains(path) {
                    selection.restaged.insert(path.clone(), None);
                }
                continue;
            };
            if origin == path && flags.any() && user.flagged.contains_key(path) {
                selection.overlooked.push(path.clone());
                continue;
            }
            if let Some(&flags) = user.flagged.get(origin).filter(|_| origin != path) {
                selection.flagged.insert(path.clone(), flags);
            }
            let Some(entry) = merger.without_users_hunks(was_committed, was, now_committed, result)? else {
                overlapping.push(path);
                continue;
            };
            if Some(&entry) == now_committed {
                continue;
            }
            if let Some((base, theirs)) = was_committed.zip(was_staged).filter(|(base, theirs)| base != theirs) {
                match merger.merge(base, theirs, &entry)? {
                    Some(both) => drop(selection.restaged.insert(path.clone(), Some(both))),
                    None => overlapping.push(path),
                }
            }
            selection.entries.insert(path.clone(), Some(entry));
        }
        if overlapping.is_empty() {
            hidden_edits::leave_out(&user.hidden_edits, &mut selection.entries, &committed, &mut merger)?;
        }
        let still_hidden = user.hidden_edits.iter().filter_map(|edit| flagged.get_key_value(&edit.path));
        selection.flagged.extend(still_hidden.map(|(path, flags)| (path.clone(), *flags)));
        // A submodule's commit is recorded where a step staged it.
        for (path, _) in staged.iter().chain(&user.staged).filter(|(_, entry)| entry.mode == GITLINK) {
            let entry = staged.get(path);
            if entry != user.staged.get(path) && entry != committed.get(path) && !files.contains_key(path) {
                selection.entries.insert(path.clone(), entry.cloned());
            }
        }
        let outdated = selection.entries.keys().filter(|path| files.get(path).is_some_and(|file| file.is_outdated));
        selection.outdated = outdated.cloned().collect();
        if overlapping.is_empty() {
            return Ok(selection);
        }
        let names: Vec<_> = overlapping.iter().map(ToString::to_string).collect();
        Err(Error::failed(format!(
            "the attempt's changes to {} cannot be separated from your uncommitted ones",
            names.join(", ")
        ))
        .with_hint("commit your own changes there with git first, or land the attempt without a git commit"))
    }
}

/// Whether the tree still has `base` at `path`, or a file with the same bytes and mode.
fn still_has(tree: &Dir, path: &RelPath, base: &Base, contents: &Dir) -> bool {
    let Ok(Some(found)) = tree.stat(path) else { return false };
    let has_same_bytes = || match &base.known {
        Known::Bytes(old) if found.kind() == Kind::File => {
            old.open(contents).and_then(|old| Ok(old.read()? == tree.read(path)?)).unwrap_or(false)
        }
        _ => false,
    };
    base.version.matches_but_for_ctime(&found)
        || ((found.mode, found.size) == (base.version.mode, base.version.size) && has_same_bytes())
}
