//! The socket between the host and a process that it forked, and the messages on it. Nothing here allocates.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Result, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, Shutdown, SocketFlags, SocketType,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::descriptors::above_stdio;
use super::failure::Failure;

const MAX_BYTES: usize = 32;
const MAX_DESCRIPTORS: usize = 3;

/// A message from the host to a step's supervisor.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Order {
    /// Signal the command.
    Signal(i32),
    /// The terminal sent this signal to the host's process group. Pass it on if the command leads a group of its own.
    TerminalSignal(i32),
    /// The same for Ctrl-Z, which does not end a step.
    Suspend,
    /// If the command is stopped now, answer with [`Report::StillStopped`], and wait for [`Order::Resume`].
    ConfirmStop,
    /// The host is running again. With `continues_command`, also continue the command, and its process group if it
    /// leads one.
    Resume { continues_command: bool },
    /// Ask every process to end, and wait for them all.
    Terminate,
    /// End every process now.
    Kill,
}

/// A message from a forked process to the host.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Report {
    Failed(Failure),
    /// Carries the mount holder's mount namespace, root directory and user namespace, or some of an init's.
    Namespaces,
    /// Carries a mount's device and its root, and a detached copy if it is to be used again.
    Mounted,
    /// The mounts that are to be used again have been unmounted, and nothing was using them.
    Detached,
    /// Carries a sandbox's mount namespace, root directory and directory of shared files.
    SandboxBuilt,
    /// Carries a listener in a sandbox's network namespace.
    Listening,
    /// The command stopped. If the host stopped too, this is out of date by the time it is read.
    Stopped,
    /// The command is still stopped, by this signal.
    StillStopped(i32),
    /// Wakes a host that stopped with the command, which has since been continued or has ended.
    Wake,
    /// Comes before [`Report::Ended`] if processes stay in the background, which takes a lifeline.
    LeavesProcesses,
    /// The command ended with this wait status, and no other process of the step is left.
    Ended(i32),
}

pub struct Channel(OwnedFd);

impl Channel {
    pub fn pair() -> Result<(Self, Self)> {
        Self::pair_of(SocketType::SEQPACKET)
    }

    /// A stream socket pair, for receiving a single message from a program that expects a stream.
    pub fn stream_pair() -> Result<(Self, Self)> {
        Self::pair_of(SocketType::STREAM)
    }

    fn pair_of(kind: SocketType) -> Result<(Self, Self)> {
        let (one, other) = rustix::net::socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)?;
        Ok((Self(above_stdio(one)?), Self(above_stdio(other)?)))
    }

    /// Sends without blocking, and ignores errors. They mean that the peer has gone, or has stopped reading.
    pub fn send(&self, message: impl Serialize) {
        let _ = self.transmit(message, &[], SendFlags::DONTWAIT);
    }

    pub fn send_with(&self, message: impl Serialize, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        self.transmit(message, descriptors, SendFlags::empty())
    }

    fn transmit(&self, message: impl Serialize, descriptors: &[BorrowedFd<'_>], flags: SendFlags) -> Result<()> {
        let mut bytes = [0; MAX_BYTES];
        let bytes = [IoSlice::new(postcard::to_slice(&message, &mut bytes).or(Err(rustix::io::Errno::MSGSIZE))?)];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            rights.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        retry_on_intr(|| rustix::net::sendmsg(self, &bytes, &mut rights, flags | SendFlags::NOSIGNAL)).map(drop)
    }

    /// Waits for a message; `None` when the peer has gone.
    pub fn receive<T: DeserializeOwned>(&self) -> Option<T> {
        self.receive_with().map(|(message, _)| message)
    }

    pub fn receive_with<T: DeserializeOwned>(&self) -> Option<(T, [Option<OwnedFd>; MAX_DESCRIPTORS])> {
        let mut bytes = [0; MAX_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        let length = loop {
            match rustix::net::recvmsg(self, &mut [IoSliceMut::new(&mut bytes)], &mut rights, RecvFlags::CMSG_CLOEXEC) {
                // A peer that left messages unread causes one reset, ahead of the messages that it had sent.
                Err(rustix::io::Errno::INTR | rustix::io::Errno::CONNRESET) => {}
                result => break result.ok()?.bytes,
            }
        };
        let mut descriptors = [const { None }; MAX_DESCRIPTORS];
        if let Some(RecvAncillaryMessage::ScmRights(received)) = rights.drain().next() {
            descriptors.iter_mut().zip(received).for_each(|(slot, fd)| *slot = above_stdio(fd).ok());
        }
        Some((postcard::from_bytes(bytes.get(..length)?).ok()?, descriptors))
    }

    /// Gives the peer end-of-file, even while some other forked process holds a copy of this descriptor.
    pub fn hang_up(&self) {
        let _ = rustix::net::shutdown(self, Shutdown::Both);
    }
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
