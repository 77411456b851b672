//! Rewrites the `.git` and `commondir` files with relative paths, for mounts made with `--elsewhere`.
//!
//! Those mounts have the same positions relative to each other as the roots do, so a relative path works among them.
//! Any other path would lead git to the real repository, or to none.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use super::config::{Key, read};
use crate::error::{Error, Result};
use crate::git::layout::{Layout, relative_path};

/// Returns each file that the mount must replace, with its new contents. Fails if that cannot make git work there.
pub fn portable_pointers(layout: &Layout) -> Result<Vec<(PathBuf, Vec<u8>)>> {
    let Some(repository) = &layout.started_in else { return Ok(Vec::new()) };
    let (work_tree, git_dir, common_dir) = (&repository.work_tree, &repository.git_dir, &repository.common_dir);
    let refuse = |why: String, hint: String| Err(Error::usage(format!("--elsewhere cannot {why}")).with_hint(hint));
    if !layout.roots.iter().any(|root| work_tree.starts_with(root)) {
        let why = "cover only a part of a git work tree, since git would take the rest for deleted";
        return refuse(why.into(), format!("leave out --tree, to cover all of {}", work_tree.display()));
    }
    let dot_git = work_tree.join(".git");
    if dot_git.read_link().is_ok_and(|target| !is_shortest_path(work_tree, &target, git_dir)) {
        let hint = format!("make it point to {}", relative_path(work_tree, git_dir).display());
        return refuse(format!("follow the symlink {}, which is not relative", dot_git.display()), hint);
    }
    // A linked worktree takes this setting from its own file alone.
    for file in ["config", "config.worktree"].map(|name| git_dir.join(name)) {
        let Some(config) = read(&file) else { continue };
        let named = config.last(&Key::new("core", "worktree")).map(|named| Path::new(OsStr::from_bytes(named)));
        if named.is_some_and(|named| !is_shortest_path(git_dir, named, work_tree)) {
            let why = format!("be used while core.worktree in {} is no relative path to the tree", file.display());
            return refuse(why, format!("set it to {}", relative_path(git_dir, work_tree).display()));
        }
    }

    let pointers = [(dot_git, &b"gitdir: "[..], git_dir), (git_dir.join("commondir"), b"", common_dir)];
    let rewritten = pointers.into_iter().filter(|(file, ..)| file.is_file()).filter_map(|(file, prefix, target)| {
        let (text, dir) = (std::fs::read(&file).ok()?, file.parent()?);
        let named = Path::new(OsStr::from_bytes(text.strip_prefix(prefix)?.trim_ascii_end()));
        let portable = [prefix, relative_path(dir, target).as_os_str().as_bytes(), b"\n"].concat();
        (!is_shortest_path(dir, named, target)).then_some((file, portable))
    });
    Ok(rewritten.collect())
}

/// Whether `path` is exactly the shortest relative path from `from` to `to`.
fn is_shortest_path(from: &Path, path: &Path, to: &Path) -> bool {
    let steps = |path| Path::components(path).filter(|step| *step != Component::CurDir);
    steps(path).eq(steps(&relative_path(from, to)))
}
