//! The parts of the tree's repository that lie elsewhere: the object stores that it borrows from, and its other
//! worktrees.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{Layout, follow, open};

/// How deep git follows alternates that have alternates.
const MAX_DEPTH: usize = 5;
const LONGEST_LIST: u64 = 1 << 20;

/// A linked worktree that lies in no root.
pub struct OtherWorktree {
    /// Its directory under the repository's `worktrees`.
    pub git_dir: PathBuf,
    /// Its `.git` file. If that is missing, `git worktree prune` removes `git_dir`.
    pub dot_git: PathBuf,
}

impl Layout {
    /// The object directories in the repository's list of alternates, and in theirs. It does not read the list of one
    /// that `is_untrusted`.
    pub fn alternates(&self, is_untrusted: impl Fn(&Path) -> bool) -> Vec<PathBuf> {
        let mut level = Vec::from_iter(self.started_in.iter().map(|repository| repository.common_dir.join("objects")));
        let mut all = Vec::new();
        for _ in 0..=MAX_DEPTH {
            level = level.iter().flat_map(|objects| alternates_of(objects)).filter(|it| !all.contains(it)).collect();
            all.extend(level.iter().cloned());
            level.retain(|objects| objects.canonicalize().is_ok_and(|real| !is_untrusted(&real)));
        }
        all
    }

    pub fn other_worktrees(&self) -> Vec<OtherWorktree> {
        let lists =
            self.started_in.iter().filter_map(|repository| repository.common_dir.join("worktrees").read_dir().ok());
        let other = |git_dir: PathBuf| {
            let dot_git = follow(&git_dir.join("gitdir"), b"")?;
            // A step may have written the first pointer, but not the one that leads back.
            let is_linked = dot_git.ends_with(".git") && follow(&dot_git, b"gitdir: ")? == git_dir;
            let is_outside = !self.roots.iter().any(|root| dot_git.starts_with(root));
            (is_linked && is_outside).then_some(OtherWorktree { git_dir, dot_git })
        };
        lists.flatten().flatten().filter_map(|entry| other(entry.path())).collect()
    }
}

fn alternates_of(objects: &Path) -> Vec<PathBuf> {
    let mut list = Vec::new();
    let _ = open(&objects.join("info/alternates")).and_then(|file| file.take(LONGEST_LIST).read_to_end(&mut list));
    let lines = list.split(|&byte| byte == b'\n').filter(|line| !line.is_empty() && !line.starts_with(b"#"));
    lines.map(|line| objects.join(OsStr::from_bytes(line))).filter(|dir| dir.join("pack").is_dir()).collect()
}
