//! Tracks the repositories that steps look up through the mount. This avoids searching the tree for them.
//!
//! Two cases matter. Part of a repository can lie outside the roots, where a change cannot be rolled back. A repository
//! can also belong to another user, and git must still refuse it inside the mount.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::{Layout, Repository, common_dir, real_path};
use crate::change::{RelPath, digest};
use crate::git::program::{Git, Place};
use crate::process::Control;
use crate::sys::stat::{Kind, Stat};

pub struct VisitedRepositories {
    roots: Vec<PathBuf>,
    /// The git directories of the tree's own repository, which can have any name.
    git_dirs: Vec<PathBuf>,
    /// The parts of repositories outside the roots, each with its fingerprint when it was first seen.
    outside: Mutex<BTreeMap<PathBuf, u128>>,
    /// Whether git refuses each repository of another owner.
    refused: Mutex<BTreeMap<PathBuf, bool>>,
}

impl VisitedRepositories {
    pub fn new(layout: &Layout) -> Self {
        let own = layout.started_in.iter().map(|repository| repository.common_dir.clone());
        let git_dirs = own.chain(layout.roots.iter().filter_map(|root| common_dir(root))).collect();
        Self { roots: layout.roots.clone(), git_dirs, outside: Mutex::default(), refused: Mutex::default() }
    }

    /// Called for each entry that the mount shows. If it is a `.git`, or a symlink in a git directory, records its
    /// target.
    pub fn note(&self, root: &Path, dir: &RelPath, name: &[u8], stat: &Stat) {
        if name == b".git" {
            let found = Repository::at(&root.join(dir.as_path()));
            found
                .into_iter()
                .flat_map(|found| [found.common_dir, found.git_dir])
                .for_each(|dir| self.track_if_outside(dir));
        } else if stat.kind() == Kind::Symlink {
            let link = root.join(dir.as_path()).join(OsStr::from_bytes(name));
            if dir.names().any(|name| name.ends_with(b".git")) || self.git_dirs.iter().any(|dir| link.starts_with(dir))
            {
                self.track_if_outside(real_path(&link));
            }
        }
    }

    /// What [`Self::note`] has recorded.
    pub fn parts_outside(&self) -> Vec<PathBuf> {
        self.outside.lock().keys().cloned().collect()
    }

    /// Whether any repository was another user's. What git makes of that can change with its settings.
    pub fn has_foreign(&self) -> bool {
        !self.refused.lock().is_empty()
    }

    pub fn track_if_outside(&self, part: PathBuf) {
        let mut outside = self.outside.lock();
        let is_device = part.starts_with("/dev") && !part.starts_with("/dev/shm");
        if !is_device && !self.roots.iter().chain(outside.keys()).any(|known| part.starts_with(known)) {
            let first_seen = fingerprint(&part);
            outside.insert(part, first_seen);
        }
    }

    /// The parts of repositories outside the roots that have changed since a step first looked them up.
    pub fn changed_outside(&self) -> Vec<PathBuf> {
        let outside = self.outside.lock();
        outside
            .iter()
            .filter(|(part, first_seen)| fingerprint(part) != **first_seen)
            .map(|(part, _)| part.clone())
            .collect()
    }

    /// The owner of the repository whose work tree or git directory is `top`, if git refuses it for being another
    /// user's. Git itself is asked, since what `safe.directory` can say depends on its version.
    pub fn distrusted_owner(&self, top: &Path) -> Option<u32> {
        let bare = || Some(Repository { work_tree: top.into(), git_dir: top.into(), common_dir: common_dir(top)? });
        let repository = Repository::at(top).or_else(bare)?;
        let checked = [top, &top.join(".git"), &repository.git_dir].map(|path| path.symlink_metadata().ok());
        let user = rustix::process::geteuid().as_raw();
        let owner = checked.into_iter().flatten().map(|found| found.uid()).find(|&owner| owner != user)?;
        let known = self.refused.lock().get(top).copied();
        let is_refused = known.unwrap_or_else(|| is_refused(repository));
        self.refused.lock().insert(top.into(), is_refused);
        is_refused.then_some(owner)
    }

    /// As [`Self::distrusted_owner`], for the repository in which steps start.
    pub fn distrusts_own(&self, layout: &Layout) -> bool {
        let top = layout.started_in.as_ref().map_or(&layout.tree, |repository| &repository.work_tree);
        self.distrusted_owner(top).is_some()
    }
}

/// Asks git whether it refuses `repository`. This is safe because `git rev-parse` runs no configured program.
fn is_refused(repository: Repository) -> bool {
    let (mut layout, control) = (Layout::plain(&repository.work_tree), Control::default());
    layout.repository = Some(repository);
    let git = Git::new(&layout, Place::Outside(&control), std::env::vars_os().collect(), false, None);
    git.and_then(|git| git.run(&["rev-parse", "--git-dir"])).is_err()
}

/// Hashes the status of everything at or beneath `top`. For loose objects, which are many, only their directories
/// count.
fn fingerprint(top: &Path) -> u128 {
    let (mut waiting, mut sum) = (vec![top.to_owned()], 0_u128);
    while let Some(path) = waiting.pop() {
        let Ok(found) = path.symlink_metadata() else { continue };
        let state = [found.ino(), found.size(), found.ctime() as u64, found.ctime_nsec() as u64];
        sum = sum.wrapping_add(digest(state.map(u64::to_le_bytes).as_flattened()));
        let holds_objects = path.file_name().is_some_and(|name| name.len() == 2)
            && path.parent().is_some_and(|dir| dir.ends_with("objects"));
        // A worktree can lie within a git directory, and is no part of it.
        if found.is_dir() && !holds_objects && (path == top || !path.join(".git").exists()) {
            waiting.extend(path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
        }
    }
    sum
}
