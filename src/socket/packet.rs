//! Sends and receives one message as one packet: a magic, the protocol's version, and JSON.
//!
//! The magic and the version keep their places in every release, since the binary may be upgraded under a server.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAGIC: &[u8; 4] = b"OVRN";
const VERSION: u32 = 1;
const MAX_BYTES: usize = 128 << 10;
/// The kernel's limit.
const MAX_DESCRIPTORS: usize = 253;

pub enum Received<T> {
    Message(T),
    OtherVersion,
    Garbage,
    Closed,
}

pub fn new_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?)
}

/// An address holds only 108 bytes, so it goes through a descriptor of the socket's directory.
pub fn address(dir: BorrowedFd<'_>, name: &str) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new(format!("/proc/thread-self/fd/{}/{name}", dir.as_raw_fd()))?)
}

/// It never blocks.
pub fn send(socket: impl AsFd, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let packet = [&MAGIC[..], &VERSION.to_le_bytes(), &serde_json::to_vec(message)?].concat();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    if packet.len() > MAX_BYTES
        || !(descriptors.is_empty() || rights.push(SendAncillaryMessage::ScmRights(descriptors)))
    {
        return Err(Errno::MSGSIZE.into());
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    Ok(retry_on_intr(|| rustix::net::sendmsg(&socket, &[IoSlice::new(&packet)], &mut rights, flags)).map(drop)?)
}

/// Call this once `socket` is readable. Descriptors go to `descriptors`. If that is `None`, none is accepted.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd, descriptors: Option<&mut Vec<OwnedFd>>) -> Received<T> {
    let mut bytes = vec![0; MAX_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut rights = RecvAncillaryBuffer::new(if descriptors.is_some() { &mut space } else { &mut [] });
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let length = loop {
        match rustix::net::recvmsg(&socket, &mut [IoSliceMut::new(&mut bytes)], &mut rights, flags) {
            // A peer that left messages unread causes one reset, ahead of the messages that it had sent.
            Err(Errno::INTR | Errno::CONNRESET) => {}
            Ok(received) if received.bytes > 0 => break received.bytes.min(MAX_BYTES),
            _ => return Received::Closed,
        }
    };
    if let (Some(descriptors), Some(RecvAncillaryMessage::ScmRights(received))) = (descriptors, rights.drain().next()) {
        descriptors.extend(received);
    }
    match bytes[..length].strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk) {
        Some((version, _)) if u32::from_le_bytes(*version) != VERSION => Received::OtherVersion,
        Some((_, body)) => serde_json::from_slice(body).map_or(Received::Garbage, Received::Message),
        None => Received::Garbage,
    }
}
