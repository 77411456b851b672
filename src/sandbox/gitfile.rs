//! Refuses to commit a `.git` file or symlink from a sandboxed attempt if it may point outside the roots.
//!
//! Such a file chooses the git directory that the next attempt covers, and can therefore write to. A list of alternates
//! chooses the objects that it can read, and is refused too.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use crate::change::{Body, ChangeSet, RelPath, RootChanges};
use crate::error::{Context, Error, Result};
use crate::sys::dir::Dir;
use crate::sys::stat::Kind;

/// Fails if `changes` create a `.git` that is not a directory, unless it clearly points nowhere outside the roots.
pub fn check(changes: &ChangeSet, contents: &Dir) -> Result<()> {
    let refuse = |pointer: &Path| {
        let why = format!("the sandboxed attempt's {} may lead to another repository", pointer.display());
        Err(Error::failed(why).with_hint("discard the attempt, or commit it with --allow-git-config"))
    };
    for in_root in &changes.roots {
        let mut new = in_root.after.iter().filter(|(path, node)| node.existing() != Some(path));
        if let Some((list, _)) = new.find(|(path, _)| path.ends_with(b"objects/info/alternates")) {
            return refuse(&in_root.root.join(list));
        }
        let named = in_root.after.iter().filter(|(path, node)| path.name() == b".git" && node.kind() != Kind::Dir);
        for (path, node) in named.filter(|(path, node)| node.existing() != Some(path)) {
            let pointer = in_root.root.join(path);
            let text = match node.body {
                Body::File { size, .. } if size <= libc::PATH_MAX as u64 => {
                    read(in_root, path, contents).context(|| format!("cannot read {}", pointer.display()))?
                }
                _ => None,
            };
            if !text.is_some_and(|text| is_harmless(changes, &pointer, &text)) {
                return refuse(&pointer);
            }
        }
    }
    Ok(())
}

fn read(changes: &RootChanges, path: &RelPath, contents: &Dir) -> std::io::Result<Option<Vec<u8>>> {
    let tree = Dir::open(changes.root.path())?;
    let files = changes.files(&tree)?;
    let Some(side) = files.get(path).and_then(|file| file.after.as_ref()) else { return Ok(None) };
    side.open(&tree, contents)?.map(|opened| opened.read()).transpose()
}

/// Whether `text` names no git directory, or one that lies in a root and is reached through no symlink.
fn is_harmless(changes: &ChangeSet, pointer: &Path, text: &[u8]) -> bool {
    let Some(target) = text.strip_prefix(b"gitdir: ") else { return true };
    let target = target.strip_suffix(b"\n").unwrap_or(target);
    if target.iter().any(u8::is_ascii_control) {
        return false;
    }
    let mut reached = PathBuf::new();
    for part in pointer.with_file_name(OsStr::from_bytes(target)).components() {
        match part {
            Component::ParentDir => drop(reached.pop()),
            part => reached.push(part),
        }
        if will_be_symlink(changes, &reached) {
            return false;
        }
    }
    changes.roots.iter().any(|changes| reached.starts_with(changes.root.path()))
}

fn will_be_symlink(changes: &ChangeSet, path: &Path) -> bool {
    let found = changes.roots.iter().find_map(|changes| Some((changes, RelPath::within(changes.root.path(), path)?)));
    let Some((changes, path)) = found else { return path.is_symlink() };
    match changes.after.get(&path) {
        Some(node) => node.kind() == Kind::Symlink,
        None => changes.place_in_tree(&path).is_some_and(|place| changes.root.join(&place).is_symlink()),
    }
}
