//! The host's handle on a mount holder.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use nix::errno::Errno;
use rustix::process::Pid;

use crate::error::{Context, Error, Result};
use crate::process::child::channel::{Channel, Report};
use crate::process::child::failure::{Failure, Stage};
use crate::sys::fork;

/// A running mount holder, and the thread that forked it.
///
/// The kernel sends the parent-death signal when the parent *thread* exits. So a dedicated thread forks the holder and
/// lives as long as this handle, whichever threads create and use the namespace.
pub struct MountHolderHandle {
    channel: Channel,
    parent: Option<JoinHandle<()>>,
}

impl MountHolderHandle {
    /// Calls `fork` on a new thread. Returns the value that `fork` gives along with the child's pid.
    pub fn start<T: Copy + Send + 'static>(
        channel: Channel,
        fork: impl FnOnce() -> Result<(Pid, T), Failure> + Send + 'static,
    ) -> Result<(Self, T)> {
        let (tell, told) = mpsc::channel();
        let parent = thread::Builder::new().name("keeper".into()).spawn(move || {
            let forked = fork();
            let _ = tell.send(forked);
            if let Ok((pid, _)) = forked {
                fork::reap(pid);
            }
        });
        let handle = Self { channel, parent: Some(parent.context(|| "cannot start a thread")?) };
        let forked = told.recv().context(|| "cannot start the process that mounts")?;
        let (_, told) = forked.map_err(|failure| failure.explain(Path::new("/")))?;
        Ok((handle, told))
    }

    /// Receives the descriptors of the holder's next report. `subject` is the path to name in an error.
    pub fn receive(&self, subject: &Path) -> Result<(OwnedFd, OwnedFd, Option<OwnedFd>)> {
        match self.channel.receive_with() {
            Some((Report::Failed(failure), _)) => Err(failure.explain(subject)),
            Some((_, [Some(first), Some(second), third])) => Ok((first, second, third)),
            Some(_) => Err(out_of_descriptors()),
            None => Err(Error::failed("the process that mounts was killed")),
        }
    }

    /// Tells the holder to end, without waiting for that.
    pub fn hang_up(&self) {
        self.channel.hang_up();
    }

    /// Has the holder unmount the mounts that are to be used again, and end. Returns whether nothing was using them.
    pub fn detach(self) -> bool {
        self.channel.send(true);
        matches!(self.channel.receive(), Some(Report::Detached))
    }
}

impl Drop for MountHolderHandle {
    fn drop(&mut self) {
        self.channel.hang_up();
        if let Some(parent) = self.parent.take() {
            let _ = parent.join();
        }
    }
}

/// The error for a report that lacks its descriptors. The kernel drops them when the receiver is at its limit.
pub fn out_of_descriptors() -> Error {
    Failure::new(Stage::Handover, Errno::EMFILE).explain(Path::new("/"))
}
