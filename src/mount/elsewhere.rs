//! Mounts an attempt at a private path instead of over its roots, for `--elsewhere`.
//!
//! Git's pointer files between the roots are rewritten to relative paths, so that they lead to the mounts. The new
//! contents are written to the layers like any change, and are later removed from the change set.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::options::MountOptions;
use crate::change::{ChangeSet, RelPath};
use crate::error::{Context, Error, Result};
use crate::git;
use crate::layer::Layer;
use crate::process::{Elsewhere, MountPlan};

/// The id to which the pointers' new contents are credited.
const STEP: &str = "elsewhere";

/// The pointers that the mounts show with other contents.
#[derive(Default, Serialize, Deserialize)]
pub struct GitPointers(Vec<Pointer>);

#[derive(Serialize, Deserialize)]
struct Pointer {
    root: usize,
    path: RelPath,
    text: Vec<u8>,
}

/// Mounts the roots of `kept`, or says why this attempt cannot run elsewhere.
pub fn mount(
    plan: &MountPlan,
    kept: &ChangeSet,
    options: &MountOptions,
) -> Result<(Elsewhere, Vec<OwnedFd>, GitPointers)> {
    if options.sandbox.is_some() {
        return Err(Error::usage(
            "a sandboxed attempt cannot run with --elsewhere, since the sandbox needs namespaces",
        )
        .with_hint("`overlay-run doctor` says how to allow them"));
    }
    let locate = |(file, text): (PathBuf, _)| {
        let mut roots = kept.roots.iter().enumerate();
        let (root, changes, path) =
            roots.find_map(|(index, changes)| Some((index, changes, RelPath::within(changes.root.path(), &file)?)))?;
        let is_as_in_tree = !changes.before.contains_key(&path) && changes.place_in_tree(&path).as_ref() == Some(&path);
        let has_stayed =
            path.ancestors().all(|dir| !changes.before.contains_key(&dir) || changes.after.contains_key(&dir));
        (is_as_in_tree && has_stayed).then_some(Pointer { root, path, text })
    };
    let pointers = GitPointers(git::portable_pointers(options.layout)?.into_iter().filter_map(locate).collect());
    let (mounts, devices) = Elsewhere::create(plan, options.store.state_dir(), &options.store.mounts_dir())?;
    Ok((mounts, devices, pointers))
}

impl GitPointers {
    /// Writes the pointers' new contents. The FUSE servers must already be running.
    pub fn show(&self, mounts: &Elsewhere, layers: &[Arc<Layer>]) -> Result<()> {
        for Pointer { root, path, text } in &self.0 {
            layers.get(*root).into_iter().for_each(|layer| layer.begin_step(STEP));
            mounts.write(*root, path, text).context(|| format!("cannot point {path} at the mounted git directory"))?;
        }
        Ok(())
    }

    /// Takes out of `changes` each pointer that no step has touched.
    pub fn leave_out(&self, changes: &mut ChangeSet) {
        for Pointer { root, path, .. } in &self.0 {
            if let Some(changes) = changes.roots.get_mut(*root)
                && changes.after.get(path).is_some_and(|node| node.by.steps.iter().all(|step| &**step == STEP))
            {
                changes.before.remove(path);
                changes.after.remove(path);
            }
        }
    }
}
