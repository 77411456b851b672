//! Finding the tree and its git directories, by reading the filesystem alone.
//!
//! `GIT_DIR` and its kin are never consulted: under a git hook they name a repository that the user did not choose.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::error::{Context, Error, Result};

/// The directories that an attempt covers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub tree: PathBuf,
    /// Canonical, the tree first, and none within another.
    pub roots: Vec<PathBuf>,
    /// The repository whose work tree is the tree or holds it.
    pub(super) repository: Option<Repository>,
    /// The repository in which steps start. It is the same, unless the tree was widened to a git directory.
    pub(super) started_in: Option<Repository>,
}

impl Layout {
    /// That of the canonical directory `tree`, whatever repository is around it.
    pub fn plain(tree: &Path) -> Self {
        Self { tree: tree.into(), roots: vec![tree.into()], repository: None, started_in: None }
    }
}

/// A work tree and its git directories, all canonical.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Repository {
    pub work_tree: PathBuf,
    /// Holds `HEAD` and the index.
    pub git_dir: PathBuf,
    /// Holds objects, refs and config. It differs from `git_dir` in a linked worktree.
    pub common_dir: PathBuf,
}

impl Repository {
    /// The repository whose work tree is exactly `work_tree`.
    pub fn at(work_tree: &Path) -> Option<Self> {
        let dot_git = work_tree.join(".git");
        let git_dir = if dot_git.metadata().ok()?.is_dir() {
            dot_git.canonicalize().ok()?
        } else {
            follow(&dot_git, b"gitdir: ")?
        };
        Some(Self { work_tree: work_tree.into(), common_dir: common_dir(&git_dir)?, git_dir })
    }
}

/// The layout for a command started in `cwd`, where `tree` is the user's own choice, if any.
///
/// A tree that lies inside its own git directory, as worktrees of a bare repository often do, is widened to that
/// directory, since roots cannot nest and git's files must be covered.
pub fn find_layout(cwd: &Path, tree: Option<&Path>) -> Result<Layout> {
    let start = match tree {
        Some(tree) => directory(&cwd.join(tree)).map_err(|cause| {
            Error::usage(format!("cannot use {} as the tree: {cause}", tree.display()))
                .with_hint("give --tree a directory that exists")
        })?,
        None => directory(cwd).context(|| format!("cannot use the current directory, {}", cwd.display()))?,
    };
    let (repository, git_dirs) = discover(&start);
    let chosen = match &repository {
        Some(repository) if tree.is_none() => repository.work_tree.clone(),
        _ => start,
    };
    let mut roots = vec![chosen];
    for dir in git_dirs {
        match roots.iter_mut().find(|root| root.starts_with(&dir) || dir.starts_with(root)) {
            Some(root) if root.starts_with(&dir) => *root = dir,
            Some(_) => {}
            None => roots.push(dir),
        }
    }
    let tree = roots[0].clone();
    roots.retain(|root| *root == tree || !root.starts_with(&tree));
    if tree.parent().is_none() {
        return Err(Error::usage("the tree cannot be /, because a mount there would not cover the command")
            .with_hint("start in the directory to protect, or name it with --tree"));
    }
    let started_in = repository.clone();
    let repository = repository.filter(|repository| tree.starts_with(&repository.work_tree));
    Ok(Layout { tree, roots, repository, started_in })
}

/// The repository around `start`, and its git directories, the common one first. A bare one has only the latter.
fn discover(start: &Path) -> (Option<Repository>, Vec<PathBuf>) {
    let device = |dir: &Path| dir.metadata().ok().map(|status| status.dev());
    let start_device = device(start);
    let mut bare = Vec::new();
    // Like git, stop at the edge of the filesystem.
    for dir in start.ancestors().take_while(|dir| device(dir) == start_device) {
        let mut found = Repository::at(dir);
        if let (None, Some(common)) = (&found, common_dir(dir)) {
            // A linked worktree's git directory names its work tree. Any other may lie within its own.
            let named = follow(&dir.join("gitdir"), b"").and_then(|dot_git| Repository::at(dot_git.parent()?));
            found = named.filter(|repository| repository.git_dir == dir);
            if bare.is_empty() {
                bare = vec![common, dir.into()];
            }
        }
        match found {
            Some(found) if bare.is_empty() || start.starts_with(&found.common_dir) => {
                let dirs = vec![found.common_dir.clone(), found.git_dir.clone()];
                return (Some(found), dirs);
            }
            Some(_) => break,
            None => {}
        }
    }
    (None, bare)
}

/// The relative path from one canonical path to another.
pub(super) fn way(from: &Path, to: &Path) -> PathBuf {
    let shared = from.iter().zip(to).take_while(|(one, other)| one == other).count();
    from.iter().skip(shared).map(|_| OsStr::new("..")).chain(to.iter().skip(shared)).collect()
}

fn directory(path: &Path) -> io::Result<PathBuf> {
    let path = path.canonicalize()?;
    if path.is_dir() { Ok(path) } else { Err(io::ErrorKind::NotADirectory.into()) }
}

/// The common directory of `dir`, if its contents make it a git directory.
fn common_dir(dir: &Path) -> Option<PathBuf> {
    dir.join("HEAD").symlink_metadata().ok().filter(|head| !head.is_dir())?;
    let common = follow(&dir.join("commondir"), b"").unwrap_or_else(|| dir.into());
    (common.join("objects").is_dir() && common.join("refs").is_dir()).then_some(common)
}

/// The path that `file` holds after `prefix`, which may be relative to the file's directory.
fn follow(file: &Path, prefix: &[u8]) -> Option<PathBuf> {
    let mut text = Vec::new();
    open(file).ok()?.take(libc::PATH_MAX as u64).read_to_end(&mut text).ok()?;
    let line = text.strip_prefix(prefix)?.split(|byte| b"\r\n".contains(byte)).next()?;
    file.parent()?.join(OsStr::from_bytes(line)).canonicalize().ok()
}

/// Opens one of git's files for reading, without waiting if it is a FIFO.
pub(super) fn open(path: &Path) -> io::Result<fs::File> {
    fs::File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}
