//! Replays the commits of `--git-commit` on a branch that has moved since, as `git rebase` would.
//!
//! Each commit keeps its message and its author, and no commit hook runs again. The attempt's changes to the index are
//! then applied to the current index, so whatever the user has staged meanwhile stays.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use super::pending;
use super::sign::{CommitText, unreadable};
use crate::change::RelPath;
use crate::error::{Error, Result};
use crate::git::program::plumbing::{Entry, Flagged, Updates};
use crate::git::program::{Git, line};
use crate::git::publish::selection::Merger;

/// The commits that `--git-commit` made in an attempt whose steps made none. It is stored as JSON.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Recorded {
    /// The full name of their branch; `None` if `HEAD` was detached.
    pub branch: Option<String>,
    /// The parent of the first; `None` if the branch was unborn.
    pub base: Option<String>,
    /// Oldest first. Each is the parent of the next.
    pub commits: Vec<String>,
}

/// The commits and index changes to replay.
pub struct Replay<'a> {
    pub recorded: &'a Recorded,
    pub staged: Staged<'a>,
}

/// What the attempt did to the index.
#[derive(Clone, Copy)]
pub enum Staged<'a> {
    /// It staged only what its commits hold.
    Commits,
    /// A step wrote the index too, and may have staged what is in no commit. These are copies of the index as the
    /// attempt found it and as it left it. A missing file is an empty index.
    BySteps([&'a Path; 2]),
}

impl Replay<'_> {
    /// `git` runs in a mount that has the attempt's objects, and the real `HEAD`, branch and index.
    pub fn run(&self, git: &Git<'_>) -> Result<Recorded> {
        let Recorded { branch, base, commits } = self.recorded;
        let head = git.head()?;
        let descends = |base: &str, head: &str| git.ask(&["merge-base", "--is-ancestor", base, head]);
        let has_left = match (branch, base, &head) {
            (None, Some(base), Some(head)) => descends(base, head)?.is_none(),
            _ => false,
        };
        if git.branch()? != *branch || has_left {
            return Err(Error::failed("something else is checked out now"));
        }
        pending::check_none_unfinished(git)?;

        let mut again = Recorded { branch: branch.clone(), base: head.clone(), commits: Vec::new() };
        let (mut old_parent, mut touched) = (base.as_deref(), BTreeSet::new());
        for commit in commits {
            let updates = git.changed_by(commit)?;
            let parent = again.commits.last().or(head.as_ref()).map(String::as_str);
            let made = if parent == old_parent {
                Some(commit.clone())
            } else {
                pick(git, commit, &updates, [old_parent, parent])?
            };
            again.commits.extend(made);
            touched.extend(updates.into_keys());
            old_parent = Some(commit);
        }
        if let Some(tip) = again.commits.last() {
            let why = "commit: overlay-run --git-commit";
            git.run(&["update-ref", "-m", why, "HEAD", tip, head.as_deref().unwrap_or_default()])?;
        }
        self.restage(git, &touched, old_parent.unwrap_or_default()).map(|()| again)
    }

    /// Repeats the attempt's changes to the index. `touched` are the paths that its commits changed.
    fn restage(&self, git: &Git<'_>, touched: &BTreeSet<RelPath>, any_id: &str) -> Result<()> {
        let is_wanted = |path: &RelPath| matches!(self.staged, Staged::BySteps(_)) || touched.contains(path);
        let [found, left] = match self.staged {
            Staged::BySteps(copies) => {
                copies.map(|index| git.with("GIT_INDEX_FILE", index).entries_and_flags(is_wanted))
            }
            // The index may have been replaced outside while the commits were made, so only they show what changed.
            Staged::Commits => [self.recorded.base.as_ref(), self.recorded.commits.last()].map(|commit| {
                let (entries, _) = git.scratch_index(commit.map(String::as_str))?.entries_and_flags(is_wanted)?;
                Ok((entries, Default::default()))
            }),
        };
        let ((found, found_flags), (left, left_flags)) = (found?, left?);
        let (now, now_flags) = git.entries_and_flags(is_wanted)?;
        let (mut updates, mut flagged) = (Updates::new(), Flagged::new());
        for path in found.keys().chain(left.keys()).filter(|path| is_wanted(path)).collect::<BTreeSet<_>>() {
            let has_same_flags = found_flags.get(path) == left_flags.get(path);
            if found.get(path) == left.get(path) && has_same_flags {
                continue;
            }
            // `git add --intent-to-add` leaves an entry that is listed as an empty file, and must not become one.
            if !touched.contains(path) && !found.contains_key(path) && left.get(path).is_some_and(is_empty_file) {
                return Err(Error::failed(format!("a step staged {path}")));
            }
            updates.insert(path.clone(), merge(git, path, found.get(path), now.get(path), left.get(path))?);
            let flags = if has_same_flags { &now_flags } else { &left_flags };
            flagged.extend(flags.get(path).map(|flags| (path.clone(), *flags)));
        }
        git.set_entries(&updates, any_id)?;
        git.set_flags(&flagged)
    }
}

/// Cherry-picks `commit` from the old parent onto the new one. Returns `None` if its changes are there already.
fn pick(git: &Git<'_>, commit: &str, updates: &Updates, parents: [Option<&str>; 2]) -> Result<Option<String>> {
    let ([old_parent, parent], paths) = (parents, updates.keys().collect());
    let old = git.scratch_index(old_parent)?.entries(&paths)?;
    let scratch = git.scratch_index(parent)?;
    let now = scratch.entries(&paths)?;
    let mut merged = Updates::new();
    for (path, ours) in updates {
        let entry = merge(git, path, old.get(path), now.get(path), ours.as_ref())?;
        if entry.as_ref() != now.get(path) {
            merged.insert(path.clone(), entry);
        }
    }
    if merged.is_empty() {
        return Ok(None);
    }
    scratch.set_entries(&merged, commit)?;
    let tree = line(&scratch.run(&["write-tree"])?);
    let text = git.run(&["cat-file", "commit", commit])?;
    let text = CommitText::parse(commit, &text)?;
    let as_author = text.with_identity(git, "author").ok_or_else(|| unreadable(commit))?;
    let made = as_author.commit_tree(&tree, parent, text.message)?;
    // Where one side has a file and the other a directory, git has replaced the one by the other.
    match git.changed_by(&made)?.into_keys().find(|path| !merged.contains_key(path)) {
        Some(path) => Err(overlap(&path)),
        None => Ok(Some(made)),
    }
}

/// What `path` holds with the changes of both sides. `None` is no entry.
fn merge(
    git: &Git<'_>,
    path: &RelPath,
    base: Option<&Entry>,
    theirs: Option<&Entry>,
    ours: Option<&Entry>,
) -> Result<Option<Entry>> {
    match (base, theirs, ours) {
        _ if theirs == base || theirs == ours => Ok(ours.cloned()),
        _ if ours == base => Ok(theirs.cloned()),
        (Some(base), Some(theirs), Some(ours)) => {
            Merger { git, blobs: HashMap::new() }.merge(base, ours, theirs)?.map(Some).ok_or_else(|| overlap(path))
        }
        _ => Err(overlap(path)),
    }
}

fn overlap(path: &RelPath) -> Error {
    Error::failed(format!("its change to {path} overlaps one that was made outside"))
}

fn is_empty_file(entry: &Entry) -> bool {
    const SHA_1: &str = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391";
    const SHA_256: &str = "473a0f4c3be8a93681a267e3b1e9a7dcda1185436fe141f7749120a303721813";
    [SHA_1, SHA_256].contains(&entry.id.as_str())
}
