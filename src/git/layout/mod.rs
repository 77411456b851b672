//! Finds the tree and its git directories by reading the filesystem, without running git.
//!
//! `GIT_DIR` and similar variables are ignored. In a git hook they name a repository that the user did not choose.

mod elsewhere;
mod visited;

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

pub use self::visited::VisitedRepositories;
use crate::error::{Context, Error, Result};

/// The directories that an attempt covers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub tree: PathBuf,
    /// The directories to overlay, as canonical paths. The tree is first, and none is inside another.
    pub roots: Vec<PathBuf>,
    /// The repository whose work tree is the tree or holds it.
    pub(super) repository: Option<Repository>,
    /// The repository in which steps start. It differs from `repository` only if the tree was widened to a git
    /// directory.
    pub(super) started_in: Option<Repository>,
}

impl Layout {
    /// A layout of only the canonical directory `tree`, ignoring any repository around it.
    pub fn plain(tree: &Path) -> Self {
        Self { tree: tree.into(), roots: vec![tree.into()], repository: None, started_in: None }
    }

    /// Fails unless the tree is in a git work tree.
    pub fn check_repository(&self) -> Result<()> {
        self.require_repository().map(drop)
    }

    /// The repository that git commits go to. Its work tree holds the tree, or lies in a tree that was widened.
    pub(super) fn checked_out(&self) -> Option<&Repository> {
        self.repository.as_ref().or(self.started_in.as_ref().filter(|found| found.work_tree.starts_with(&self.tree)))
    }

    pub(super) fn require_repository(&self) -> Result<&Repository> {
        self.checked_out().ok_or_else(|| {
            Error::usage(format!("{} is not in a git work tree", self.tree.display()))
                .with_hint("run `git init` there first")
        })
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
                .with_source(cause)
        })?,
        None => directory(cwd).context(|| format!("cannot use the current directory, {}", cwd.display()))?,
    };
    let (repository, git_dirs) = find_repository(&start);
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

/// Finds the repository that contains `start`, and its git directories, the common one first. For a bare repository,
/// only the directories are returned.
fn find_repository(start: &Path) -> (Option<Repository>, Vec<PathBuf>) {
    let device = |dir: &Path| dir.metadata().ok().map(|status| status.dev());
    let start_device = device(start);
    let mut bare = Vec::new();
    let ceilings = ceilings();
    // Like git, stop at a filesystem boundary and below any of `GIT_CEILING_DIRECTORIES`.
    let is_in_reach = |dir: &&Path| device(dir) == start_device && (*dir == start || !ceilings.contains(&dir.into()));
    for dir in start.ancestors().take_while(is_in_reach) {
        let mut found = Repository::at(dir);
        if let (None, Some(common)) = (&found, common_dir(dir)) {
            // A linked worktree's git directory names its work tree. For any other, keep looking in the parents.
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

/// The directories in `GIT_CEILING_DIRECTORIES`. Git resolves the symlinks in those that come before an empty entry.
fn ceilings() -> Vec<PathBuf> {
    let list = std::env::var_os("GIT_CEILING_DIRECTORIES").unwrap_or_default();
    let mut resolves = true;
    let ceiling = |entry: PathBuf| {
        resolves &= !entry.as_os_str().is_empty();
        let entry = Some(entry).filter(|entry| entry.is_absolute())?;
        if resolves { entry.canonicalize().ok() } else { Some(entry) }
    };
    std::env::split_paths(&list).filter_map(ceiling).collect()
}

/// Resolves the symlinks in the absolute `path`, which need not exist.
pub(super) fn real_path(path: &Path) -> PathBuf {
    real_paths(path).1
}

/// The symlinks that are followed on the way to [`real_path`], and that path.
pub(super) fn real_paths(path: &Path) -> (Vec<PathBuf>, PathBuf) {
    /// The kernel's limit on symlinks in one lookup.
    const MAX_LINKS: usize = 40;
    fn walk(path: &Path, reached: &mut PathBuf, links: &mut Vec<PathBuf>) {
        for part in path.components() {
            match part {
                Component::CurDir => continue,
                Component::ParentDir => drop(reached.pop()),
                part => reached.push(part),
            }
            if let Some(target) = reached.read_link().ok().filter(|_| links.len() < MAX_LINKS) {
                links.push(reached.clone());
                reached.pop();
                walk(&target, reached, links);
            }
        }
    }
    let (mut links, mut reached) = Default::default();
    walk(path, &mut reached, &mut links);
    (links, reached)
}

/// The relative path from one canonical path to another.
pub(super) fn relative_path(from: &Path, to: &Path) -> PathBuf {
    let shared = from.iter().zip(to).take_while(|(one, other)| one == other).count();
    from.iter().skip(shared).map(|_| OsStr::new("..")).chain(to.iter().skip(shared)).collect()
}

fn directory(path: &Path) -> io::Result<PathBuf> {
    let path = path.canonicalize()?;
    if path.is_dir() { Ok(path) } else { Err(io::ErrorKind::NotADirectory.into()) }
}

/// The common directory of `dir`, if its contents make it a git directory.
pub(super) fn common_dir(dir: &Path) -> Option<PathBuf> {
    dir.join("HEAD").symlink_metadata().ok().filter(|head| !head.is_dir())?;
    let pointer = dir.join("commondir");
    let common = if pointer.exists() { follow(&pointer, b"")? } else { dir.into() };
    (common.join("objects").is_dir() && common.join("refs").is_dir()).then_some(common)
}

/// Reads a pointer file such as `.git` or `commondir`, and resolves the path after `prefix` from the file's directory.
pub(super) fn follow(file: &Path, prefix: &[u8]) -> Option<PathBuf> {
    let mut text = Vec::new();
    open(file).ok()?.take(libc::PATH_MAX as u64).read_to_end(&mut text).ok()?;
    while text.pop_if(|last| b"\r\n".contains(last)).is_some() {}
    let line = text.strip_prefix(prefix)?;
    file.parent()?.join(OsStr::from_bytes(line)).canonicalize().ok()
}

/// Opens one of git's files for reading, without waiting if it is a FIFO.
pub(super) fn open(path: &Path) -> io::Result<fs::File> {
    fs::File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}
