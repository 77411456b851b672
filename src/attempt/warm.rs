//! Ends a tree's warm mount.

use super::tree::Tree;
use crate::error::Result;
use crate::mount::warm;

impl Tree {
    /// Ends the mount that an attempt with [`warm`](super::AttemptOptions::warm) left, and returns whether there was one.
    /// If an attempt is using it, that goes on, and the mount ends with it.
    pub fn stop_warm(&self) -> Result<bool> {
        warm::stop(self.store.folder())
    }
}
