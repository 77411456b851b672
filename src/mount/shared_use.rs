//! What a live attempt needs of its mounts, which other processes use at any time.

use std::os::fd::BorrowedFd;

use super::flusher::Flusher;
use super::{Marks, Mounted, Mounts};
use crate::change::ChangeSet;
use crate::error::{Context, Error, Result};
use crate::fuse::Server;
use crate::process::EntrancePlan;

impl Mounted {
    /// What another process needs to run a command in the mounts.
    pub fn entrance(&mut self) -> Result<(EntrancePlan, Vec<BorrowedFd<'_>>)> {
        match &mut self.mounts {
            Some(Mounts::InPlace(namespace)) => namespace.entrance(),
            Some(Mounts::Elsewhere(mounts)) => Ok((mounts.entrance(), Vec::new())),
            None => Err(Error::failed("the attempt is not mounted")),
        }
    }

    /// Ends every process in the sandbox that commands share, if there is one.
    pub fn end_shared_sandbox(&mut self) {
        if let Some(Mounts::InPlace(namespace)) = &mut self.mounts {
            namespace.end_shared_sandbox();
        }
    }

    /// Lets later writes build on the edits made outside so far, as those of a new run would. If `is_in_use`, a process
    /// may still act on what it read before them. That leaves only git's own files, which git reads anew to change them.
    pub fn forget_outdated_reads(&self, is_in_use: bool) {
        for (number, layer) in self.layers.iter().enumerate() {
            layer.forget_outdated_reads(|path| !is_in_use || number > 0 || path.names().any(|name| name == b".git"));
        }
    }

    /// How many files and names are marked as damaged.
    pub fn damage_count(&self) -> usize {
        self.layers.iter().map(|layer| layer.damage_count()).sum()
    }

    /// Fails every later request. The changes are then final, whoever still holds a mount.
    pub fn shut(&self) {
        self.servers.iter().for_each(|server| {
            server.wait_until_idle();
            server.gate().shut();
        });
    }

    /// The savepoint from before the kept changes were applied, if [`super::MountOptions::marks_start`] was set.
    pub fn start(&self) -> Option<Marks> {
        self.start.clone()
    }

    /// Discards every change made since `marks`, and then applies `changes`, if any. Returns a savepoint of the result.
    ///
    /// A process that holds one of the changed files open can no longer read or write it through the layer.
    pub fn return_in_use(&mut self, marks: &Marks, changes: Option<&ChangeSet>) -> Result<Marks> {
        self.savepoints.retain(|&serial| serial <= marks.serial);
        self.servers.iter().for_each(Server::wait_until_idle);
        let held = self.flusher.as_ref().map(Flusher::hold);
        let closed = Vec::from_iter(self.servers.iter().map(|server| server.gate().close()));
        let mut stale = vec![Vec::new(); self.layers.len()];
        let mut parts = self.layers.iter().zip(&self.servers).zip(&marks.marks).zip(&mut stale).enumerate();
        let returned = parts.try_for_each(|(number, (((layer, server), &mark), stale))| {
            let renumber = || {
                let (files, stale) = layer.changed_since(mark);
                server.gate().renumber(files.into_iter());
                stale
            };
            stale.extend(renumber());
            stale.extend(layer.undo_changes(mark).context(|| "cannot return to the checkpoint")?);
            let Some(changes) = changes.and_then(|changes| changes.roots.get(number)) else { return Ok(()) };
            let _ = layer.take_reverted();
            let resumed = self.restatement.resume(number, changes, layer);
            stale.extend(renumber());
            resumed
        });
        let result = Marks::of(&self.layers);
        drop(closed);
        self.servers.iter().zip(&stale).for_each(|(server, stale)| server.invalidate(stale));
        drop(held);
        returned.inspect_err(|error: &Error| self.contents.record_fault(error.to_string()))?;
        if let (Some(Mounts::Elsewhere(mounts)), Some(_)) = (&self.mounts, changes) {
            self.restatement.pointers.show(mounts, &self.layers)?;
            return Ok(self.mark());
        }
        self.savepoints.push(result.serial);
        Ok(result)
    }
}
