//! Keeps a tree's undo records and its trash within their limits.

pub(super) mod limits;

use serde::Serialize;

use self::limits::Retention;
use super::tree::Tree;
use crate::commit;
use crate::error::Result;

/// What [`Tree::collect_garbage`] removed.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Collected {
    /// Undo records.
    pub records: usize,
    /// The space that they took.
    pub bytes: u64,
    /// The layers left by runs that crashed or were killed.
    pub layers: usize,
}

impl Tree {
    /// Removes the undo records beyond `retention`, and the layers and mounts of runs that died. Kept attempts and
    /// unfinished commits are never touched.
    pub fn collect_garbage(&self, retention: &Retention) -> Result<Collected> {
        let Retention { count, age, size, .. } = *retention;
        let unmounted = crate::process::sweep_mount_dirs(&self.store.mounts_dir());
        let (layers, pruned) =
            (self.store.sweep()?, commit::prune(&self.store, &commit::Retention { count, age, size })?);
        unmounted.map(|()| Collected { records: pruned.records, bytes: pruned.bytes, layers })
    }

    /// Applies the tree's own retention at the end of an attempt. Returns the warnings for its report.
    pub(super) fn prune(&self) -> Vec<String> {
        self.store.start_deleting();
        Vec::from_iter(self.collect_garbage(&self.retention).err().map(|error| error.to_string()))
    }
}
