//! The socket by which a live attempt's server ends the processes of a command that another process started.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::child::channel::{Channel, Order};

/// The server's end. Dropping it, or the server's death, kills the command and all that it left in the background.
///
/// The command's launcher and supervisor hold the other end. So this one becomes readable once no process is left.
pub struct Lifeline(Channel);

impl Lifeline {
    /// Also returns the other end, for [`super::Entrance::run`].
    pub fn new() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = Channel::pair()?;
        Ok((Self(ours), theirs.into()))
    }

    /// Asks every process to end.
    pub fn terminate(&self) {
        self.0.send(Order::Terminate);
    }

    pub fn kill(&self) {
        self.0.send(Order::Kill);
    }
}

impl AsFd for Lifeline {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
