//! Keeps git's `safe.directory` check working in a mount that shows every file as the user's own.
//!
//! Git refuses a repository that another user owns, because its settings and hooks could run anything. If git refuses
//! one outside, the mount shows its git directory with an owner that is not the user.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use crate::change::RelPath;
use crate::fuse::Identity;
use crate::git::{Layout, VisitedRepositories};
use crate::layer::Layer;
use crate::sys::stat::{Kind, Stat};

/// Observes each entry that `layer` shows. All are reported to `visited`, and repositories that git refuses are
/// marked in `identity`.
pub fn observe(layer: Layer, visited: &Arc<VisitedRepositories>, identity: &Identity) -> Layer {
    let (root, visited, identity) = (layer.root().path().to_owned(), visited.clone(), identity.clone());
    if let Ok(stat) = Stat::of(layer.tree()) {
        mark_if_distrusted(&root, &RelPath::root(), b"", &stat, &visited, &identity);
    }
    layer.observed_by(Box::new(move |dir, name, stat| {
        visited.note(&root, dir, name, stat);
        mark_if_distrusted(&root, dir, name, stat, &visited, &identity);
    }))
}

fn mark_if_distrusted(
    root: &Path,
    dir: &RelPath,
    name: &[u8],
    stat: &Stat,
    visited: &VisitedRepositories,
    identity: &Identity,
) {
    let Identity::Only { uid, .. } = identity else { return };
    let top = match name {
        b".git" => root.join(dir.as_path()),
        _ if stat.uid != *uid && stat.kind() == Kind::Dir => root.join(dir.as_path()).join(OsStr::from_bytes(name)),
        _ => return,
    };
    // Mark only the `.git` of a work tree. That is enough for git, and the work tree stays writable.
    if (name == b".git" || !top.join(".git").exists())
        && let Some(owner) = visited.distrusted_owner(&top)
    {
        identity.show_as_foreign(stat, owner);
    }
}

/// Whether git has to be told that the tree's repository is another user's. In a user namespace every other owner shows
/// as the overflow user, usually `nobody`, so to that user all files look like its own.
pub fn needs_owner_override(layout: &Layout, visited: &VisitedRepositories) -> bool {
    let user = rustix::process::geteuid().as_raw();
    let overflow = || std::fs::read_to_string("/proc/sys/kernel/overflowuid").ok()?.trim().parse().ok();
    user != 0 && visited.distrusts_own(layout) && user == overflow().unwrap_or(65534)
}
