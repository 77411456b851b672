//! Makes a git commit from a [`Selection`]: on the current branch inside an attempt, or on a new branch of the real
//! repository.

mod pending;
mod replay;
mod sign;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

pub use self::replay::{Recorded, Replay, Staged};
use super::selection::Selection;
use crate::change::{Body, ChangeSet, RelPath};
use crate::error::{Context, Error, Result};
use crate::git::layout::Layout;
use crate::git::program::{self, Git, line};
use crate::sys::dir::Dir;

/// A commit made inside an attempt, with a pack of the objects that the real repository lacks.
pub struct Packed {
    pub commit: String,
    pack: Vec<u8>,
}

impl Layout {
    /// Where the repository's hooks are, as `core.hooksPath` has it.
    pub fn hooks_dir(&self) -> Option<PathBuf> {
        let repository = self.checked_out()?;
        let mut path = program::run(repository, &["rev-parse", "--git-path", "hooks"], program::BUDGET).ok()?;
        path.pop();
        Some(repository.work_tree.join(OsString::from_vec(path)).components().collect())
    }

    /// The files that `git commit` removes or overwrites, but that the user's own next commit needs.
    pub fn pending_files(&self) -> Vec<PathBuf> {
        let dirs = self.checked_out().into_iter().map(|repository| &repository.git_dir);
        dirs.flat_map(|dir| pending::FILES.iter().chain(&pending::REFS).map(|name| dir.join(name))).collect()
    }

    /// The repository's git directories: the work tree's own, then the shared one.
    pub fn checked_out_dirs(&self) -> Vec<&Path> {
        self.checked_out().into_iter().flat_map(|repository| [&*repository.git_dir, &*repository.common_dir]).collect()
    }

    /// The paths at and beneath which a step could change what git runs, and as whom it commits.
    pub fn settings(&self) -> Vec<PathBuf> {
        let dirs = self.checked_out().into_iter().flat_map(|repository| [&repository.git_dir, &repository.common_dir]);
        dirs.flat_map(|dir| ["config", "config.worktree", "hooks"].map(|name| dir.join(name))).collect()
    }
}

impl Selection {
    /// Commits as `git commit` does, hooks and all, and brings the index up to date. Returns whether there was
    /// anything to record.
    pub fn commit(&self, git: &Git<'_>, message: &str) -> Result<bool> {
        if self.entries.is_empty() {
            return Ok(false);
        }
        pending::check_none_unfinished(git)?;
        let mut commit = vec!["commit", "--quiet", "--message", message];
        commit.extend(git.signer.as_ref().map(|_| "--no-gpg-sign"));
        pending::without_refs(git, || self.staged(git)?.run(&commit))?;
        let made = git.head()?.unwrap_or_default();
        let signed = git.sign_outside(&made)?;
        if let Some(signed) = &signed {
            git.run(&["update-ref", "-m", "commit (amend): signed outside the sandbox", "HEAD", signed, &made])?;
        }
        // A hook may have added to the commit, so the index follows what it really holds.
        let mut entries: BTreeMap<_, _> = self.entries.clone();
        entries.extend(git.changed_by("HEAD")?);
        for (path, entry) in &self.restaged {
            match entry {
                Some(entry) => entries.insert(path.clone(), Some(entry.clone())),
                None => entries.remove(path),
            };
        }
        git.set_entries(&entries, &made)?;
        git.set_flags(&self.flagged).map(|()| true)
    }

    /// Fails if the commit would revert a change that was made outside after the attempt read the file.
    pub fn check_is_current(&self) -> Result<()> {
        if self.outdated.is_empty() {
            return Ok(());
        }
        let names: Vec<_> = self.outdated.iter().map(ToString::to_string).collect();
        Err(Error::failed(format!("{} also changed outside the attempt", names.join(", ")))
            .with_hint("to land both sides, use `overlay-run commit --merge`, which also takes --git-commit"))
    }

    /// Makes the commit without moving any ref, and packs what a repository that has `known` lacks of it. `None` if
    /// the attempt adds nothing to `known`.
    pub fn pack(&self, git: &Git<'_>, message: &str, known: Option<&str>) -> Result<Option<Packed>> {
        let commit = if self.entries.is_empty() {
            self.head.clone().filter(|head| Some(head.as_str()) != known)
        } else {
            let tree = line(&self.staged(git)?.run(&["write-tree"])?);
            let message = format!("{}\n", message.trim_end_matches('\n'));
            Some(git.commit_tree(&tree, self.head.as_deref(), message.as_bytes())?)
        };
        let Some(commit) = commit else { return Ok(None) };
        let range = format!("{commit}\n{}", known.map(|known| format!("^{known}\n")).unwrap_or_default());
        let pack = git.feed(&["pack-objects", "--revs", "--stdout", "--quiet"], range.as_bytes())?;
        Ok(Some(Packed { commit, pack }))
    }

    /// Returns a `Git` whose temporary index holds the commit to be made.
    fn staged<'a>(&self, git: &Git<'a>) -> Result<Git<'a>> {
        let scratch = git.scratch_index(self.head.as_deref())?;
        let any_id = self.head.as_ref().or(self.entries.values().flatten().map(|entry| &entry.id).next());
        scratch.set_entries(&self.entries, any_id.map_or("", String::as_str))?;
        // Copy the flags, so that `git add` in a hook skips the same files as it would for the user.
        scratch.set_flags(&self.flagged).map(|()| scratch)
    }
}

/// Fails unless the real repository can have a new branch of this name.
pub fn check_new_branch(git: &Git<'_>, branch: &str) -> Result<()> {
    let name = format!("refs/heads/{branch}");
    if branch.starts_with('-') || branch == "HEAD" || git.ask(&["check-ref-format", &name])?.is_none() {
        return Err(
            Error::usage(format!("{branch:?} cannot be the name of a branch")).with_hint("see git-check-ref-format(1)")
        );
    }
    let is_current = git.ask(&["symbolic-ref", "--quiet", "HEAD"])?.is_some_and(|current| current == name);
    if is_current || git.ask(&["rev-parse", "--quiet", "--verify", &name])?.is_some() {
        return Err(Error::failed(format!("the branch {branch} exists already")).with_hint("choose another name"));
    }
    Ok(())
}

impl Packed {
    /// Adds the commit to the real repository, on a new branch. `inside` is what the mount that made it wrote.
    pub fn unpack(&self, git: &Git<'_>, branch: &str, inside: &ChangeSet, contents: &Dir) -> Result<()> {
        let lfs = git.repository.common_dir.join("lfs/objects");
        copy_lfs_objects(&lfs, inside, contents).context(|| format!("cannot add to {}", lfs.display()))?;
        git.feed(&["unpack-objects", "-q", "--strict"], &self.pack)?;
        git.run(&["update-ref", "-m", "overlay-run export", &format!("refs/heads/{branch}"), &self.commit, ""])
            .map(drop)
    }
}

/// Copies the Git LFS objects that the clean filter stored inside the mount to the real repository.
fn copy_lfs_objects(store: &Path, inside: &ChangeSet, contents: &Dir) -> io::Result<()> {
    for changes in &inside.roots {
        let Some(top) = RelPath::within(changes.root.path(), store) else { continue };
        for (path, node) in crate::change::beneath(&changes.after, &top) {
            let is_hash =
                path.strip(&top).is_some_and(|name| name.iter().all(|byte| byte.is_ascii_hexdigit() || *byte == b'/'));
            let (Body::File { content, .. }, true) = (&node.body, is_hash) else { continue };
            let target = changes.root.join(path);
            let Some(folder) = target.parent().filter(|_| !target.exists()) else { continue };
            fs::create_dir_all(folder)?;
            let copy = tempfile::NamedTempFile::new_in(folder)?;
            content.open(contents)?.copy_to(copy.as_file())?;
            copy.as_file().set_permissions(std::os::unix::fs::PermissionsExt::from_mode(node.meta.mode & 0o666))?;
            copy.as_file().sync_all()?;
            copy.persist(target)?;
        }
    }
    Ok(())
}
