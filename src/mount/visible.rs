//! Mounts a live attempt at a directory that editors can open, for `--mount`.

use std::os::fd::OwnedFd;
use std::path::Path;

use super::options::MountOptions;
use crate::error::{Error, Result};
use crate::git;
use crate::process::{MountPlan, Namespace, VisibleMount};

/// Mounts the tree at `dir`, and binds that over the tree for the steps. Returns the mount's device.
pub fn mount(plan: &MountPlan, dir: &Path, options: &MountOptions) -> Result<(Namespace, OwnedFd)> {
    let refuse = |why: &str, hint: &str| Err(Error::usage(format!("--mount cannot be used {why}")).with_hint(hint));
    let instead = "leave out --mount; `overlay-run shell` and `overlay-run diff` show the attempt";
    if options.sandbox.is_some() {
        return refuse("with a sandboxed attempt, since an editor would run whatever a step planted there", instead);
    } else if options.elsewhere {
        return refuse("with --elsewhere", "leave out one of the two");
    }
    let stays_inside = git::portable_pointers(options.layout).is_ok_and(|pointers| pointers.is_empty());
    if !stays_inside {
        return refuse("here, since git run in it would reach a real git directory, as in a linked worktree", instead);
    }
    let [tree] = &plan.points[..] else {
        return refuse("with a root outside the tree, as with --cover or in a linked worktree", instead);
    };
    let (visible, device) = VisibleMount::create(tree, dir, &plan.source, &[tree, options.store.state_dir()])?;
    Ok((Namespace::create_with_bind(plan, visible)?, device))
}
