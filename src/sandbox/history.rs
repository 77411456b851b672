//! What an attempt remembers of its sandboxed runs: their options, the paths that were hidden, and what was stripped
//! from its changes.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::kept_options::KeptOptions;
use super::options::Sandbox;
use crate::change::{Body, ChangeSet, RelPath, RootChanges};
use crate::error::{Error, Result};
use crate::git::Layout;
use crate::report::sentence;
use crate::sys::stat::Kind;

/// Kept with an attempt that has had a sandboxed run.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SandboxHistory {
    /// The absolute paths that its runs hid.
    hidden: BTreeSet<OsString>,
    #[serde(skip_serializing_if = "KeptOptions::is_empty")]
    options: KeptOptions,
    /// Descriptions of what was stripped from its changes.
    pub(super) withheld: BTreeSet<String>,
}

impl SandboxHistory {
    /// Merges the stored `history` with the sandbox that is `asked` for, and updates both. An attempt that was once
    /// sandboxed holds unreviewed code. So it stays sandboxed with the same options, and the same paths stay hidden.
    ///
    /// `kept_home` gives the changes in that, if there is one. Returns a warning for each path to hide or to show that
    /// does not exist.
    pub fn carry_over(
        history: &mut Option<Self>,
        changes: &ChangeSet,
        kept_home: impl Fn() -> Result<Option<RootChanges>>,
        asked: &mut Option<Sandbox>,
        start: &Path,
    ) -> Result<Vec<String>> {
        let mut notes = Vec::new();
        if history.is_none() && asked.is_none() {
            return Ok(notes);
        }
        let (kept, asked) = (history.get_or_insert_default(), asked.get_or_insert_default());
        asked.check_names().and(asked.check_added_files()).and(asked.proxy_rules())?;
        for path in asked.hide.iter().map(|path| start.join(path)) {
            if path.symlink_metadata().is_err() {
                notes.push(format!("there was nothing to hide at {}", path.display()));
            }
            for name in name_and_target(&path).into_iter().filter(|name| kept.hidden.insert(name.into())) {
                if changes.roots.iter().chain(&kept_home()?).any(|changes| has_changed(changes, &name)) {
                    return Err(Error::usage(format!(
                        "cannot hide {}: the kept attempt has changed it",
                        name.display()
                    ))
                    .with_hint("commit or discard that attempt first, or begin another"));
                }
            }
        }
        let gone = kept.options.merge(asked, start).into_iter();
        notes.extend(sentence("no longer shown, since they are gone or lead elsewhere", gone));
        asked.hide = kept.hidden.iter().map(Into::into).collect();
        Ok(notes)
    }

    /// Keeps the hidden paths inside the tree hidden after the tree has moved.
    pub fn follow_move(&mut self, from: &Path, to: &Path) {
        let moved =
            |path: OsString| Path::new(&path).strip_prefix(from).map_or(path.clone(), |rest| to.join(rest).into());
        self.hidden = std::mem::take(&mut self.hidden).into_iter().map(moved).collect();
    }

    /// Takes out of `changes` the removal of the git directory of a worktree that the sandbox did not show. That holds
    /// the worktree's index and `HEAD`, and the worktree itself is still there.
    pub fn keep_other_worktrees(&mut self, changes: &mut ChangeSet, layout: &Layout) {
        let removes_a_list = |changes: &RootChanges| {
            changes.before.keys().any(|path| path.name() == b"gitdir" && !changes.after.contains_key(path))
        };
        for changes in changes.roots.iter_mut().filter(|changes| removes_a_list(changes)) {
            for other in layout.other_worktrees() {
                let Some(dir) = RelPath::within(changes.root.path(), &other.git_dir) else { continue };
                let pointer = dir.join(b"gitdir");
                if changes.before.contains_key(&pointer) && !changes.after.contains_key(&pointer) {
                    let within = changes.before.keys().filter(|path| path.is_within(&dir)).cloned().collect();
                    let rules = std::mem::take(&mut changes.rules);
                    *changes = RootChanges { rules, ..changes.split_around(|_| true, &within).0 };
                    let place = other.dot_git.with_file_name("");
                    self.withheld.insert(format!("the removal of the worktree {}", place.display()));
                }
            }
        }
    }

    /// Removes device nodes, setuid and setgid bits, and file capabilities from `changes`. They could give a program
    /// more rights than its user has.
    pub fn strip_privileges(&mut self, changes: &mut ChangeSet) {
        const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;
        for changes in &mut changes.roots {
            changes.after.retain(|path, node| {
                let is_device = matches!(node.meta.mode & libc::S_IFMT, libc::S_IFCHR | libc::S_IFBLK);
                let is_file = node.kind() == Kind::File;
                let altered = match &mut node.body {
                    Body::Existing { altered } if !altered.beyond_times() => return true,
                    Body::Existing { altered } => Some(altered),
                    _ if is_device => {
                        self.withheld.insert(format!("the device node {path}"));
                        return false;
                    }
                    _ => None,
                };
                if is_file && node.meta.mode & SET_ID != 0 {
                    node.meta.mode &= !SET_ID;
                    altered.into_iter().for_each(|altered| altered.mode = true);
                    self.withheld.insert(format!("the setuid or setgid bit of {path}"));
                }
                if node.meta.xattrs.remove(&b"security.capability"[..]).is_some() {
                    self.withheld.insert(format!("the capabilities of {path}"));
                }
                true
            });
        }
    }
}

/// Whether `changes` touch `path` or anything in it, or move a directory above it. Such a path cannot be hidden,
/// because a layer hides only the tree's own files.
fn has_changed(changes: &RootChanges, path: &Path) -> bool {
    let Some(path) = RelPath::within(changes.root.path(), path) else { return false };
    let mut moves =
        changes.after.iter().filter_map(|(to, node)| Some((node.existing().filter(|&from| from != to)?, to)));
    changes.before.keys().chain(changes.after.keys()).any(|changed| changed.is_within(&path))
        || moves.any(|(from, to)| path.is_within(from) || path.is_within(to))
}

/// The two paths of the node at `path`: with symlinks resolved in its parents only, and fully resolved.
fn name_and_target(path: &Path) -> Vec<PathBuf> {
    let own =
        path.ancestors().skip(1).find_map(|dir| Some(dir.canonicalize().ok()?.join(path.strip_prefix(dir).ok()?)));
    let own = own.filter(|own| !own.components().any(|part| part == Component::ParentDir));
    own.into_iter().chain(path.canonicalize().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::{Content, Meta, Node};

    /// A sandboxed step cannot make these, so this second line of defence is tested with a hand-made change set.
    #[test]
    fn device_nodes_and_capabilities_are_taken_out() {
        let node = |mode, body, xattr: &[u8]| {
            let meta = Meta { mode, xattrs: [(xattr.to_vec(), vec![1])].into(), ..Meta::default() };
            Node { body, meta, from: None, link: None, by: Default::default() }
        };
        let file = Body::File { content: Content::inline(Vec::new()), size: 0 };
        let after = [
            ("capable", node(libc::S_IFREG | 0o755, file, b"security.capability")),
            ("disk", node(libc::S_IFBLK | 0o666, Body::Special { rdev: 1 }, b"user.a")),
            ("fifo", node(libc::S_IFIFO | 0o666, Body::Special { rdev: 0 }, b"user.a")),
            ("memory", node(libc::S_IFCHR | 0o666, Body::Special { rdev: 1 }, b"user.a")),
        ];
        let after = after.map(|(path, node)| (RelPath::new(path).unwrap(), node)).into();
        let mut changes = ChangeSet { roots: vec![RootChanges { after, ..RootChanges::default() }] };
        SandboxHistory::default().strip_privileges(&mut changes);
        let left: Vec<_> =
            changes.roots[0].after.iter().map(|(path, node)| (path.to_string(), node.meta.xattrs.len())).collect();
        assert_eq!(left, [("capable".into(), 0), ("fifo".into(), 1)]);
    }
}
