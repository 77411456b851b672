//! Accepts clients and reads their requests, on one thread. Nothing that a client does can block it.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::AtFlags;
use rustix::io::Errno;
use rustix::net::SocketFlags;

use super::message::{Reply, Request};
use super::packet::{self, Received};
use super::rate::Rate;
use crate::error::Error;
use crate::sys::peer;

const BACKLOG: i32 = 1024;
/// Beyond this many clients of one socket that run no command, the oldest is dropped.
const MAX_IDLE_CLIENTS: usize = 64;
/// How long to wait when there is no descriptor left for a client.
const BACK_OFF: Duration = Duration::from_millis(50);

pub type ClientId = u64;

/// What the clients of a socket may ask.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Full,
    /// Only checkpoints, at a bounded rate.
    Checkpoints,
}

pub enum Event {
    Request(ClientId, Request),
    /// A client that was [attached](Listener::attach) has gone.
    Left(ClientId),
    /// One of the caller's own descriptors is readable.
    Woken,
}

pub struct Listener {
    sockets: Vec<Socket>,
    clients: BTreeMap<ClientId, Client>,
    next_client: ClientId,
    rate: Rate,
    events: VecDeque<Event>,
}

/// Dropping it removes its file.
struct Socket {
    fd: OwnedFd,
    access: Access,
    dir: OwnedFd,
    name: &'static str,
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = rustix::fs::unlinkat(&self.dir, self.name, AtFlags::empty());
    }
}

struct Client {
    fd: OwnedFd,
    access: Access,
    is_attached: bool,
}

#[derive(Clone, Copy)]
enum Source {
    Callers,
    Socket(usize),
    Client(ClientId),
}

impl Listener {
    pub fn new() -> Self {
        let (sockets, clients, events) = Default::default();
        Self { sockets, clients, next_client: 0, rate: Rate::new(), events }
    }

    /// Listens at `name` in `dir`, which must be the caller's alone to write.
    pub fn listen(&mut self, dir: BorrowedFd<'_>, name: &'static str, access: Access) -> io::Result<()> {
        let socket = Socket { fd: packet::new_socket()?, access, dir: dir.try_clone_to_owned()?, name };
        // A process that was killed leaves its socket behind.
        let _ = rustix::fs::unlinkat(dir, name, AtFlags::empty());
        rustix::net::bind(&socket.fd, &packet::address(dir, name)?)?;
        peer::refuse_descriptors(socket.fd.as_fd());
        rustix::net::listen(&socket.fd, BACKLOG)?;
        self.sockets.push(socket);
        Ok(())
    }

    /// Takes no more clients. Those that it has can still be answered.
    pub fn close(&mut self) {
        self.sockets.clear();
    }

    /// Waits for the next event. It uses no processor meanwhile.
    pub fn next(&mut self, callers: &[BorrowedFd<'_>]) -> Event {
        loop {
            if let Some(event) = self.events.pop_front() {
                return event;
            }
            for source in self.wait(callers) {
                match source {
                    Source::Callers => self.events.push_back(Event::Woken),
                    Source::Socket(index) => self.accept(index),
                    Source::Client(id) => self.read(id),
                }
            }
        }
    }

    /// Never drops the client to make room, and reports when it leaves.
    pub fn attach(&mut self, id: ClientId) {
        match self.clients.get_mut(&id) {
            Some(client) => client.is_attached = true,
            None => self.events.push_back(Event::Left(id)),
        }
    }

    /// A client that does not read its replies is dropped.
    pub fn reply(&mut self, id: ClientId, reply: &Reply, descriptors: &[BorrowedFd<'_>]) {
        let Some(client) = self.clients.get(&id) else { return };
        if let Err(error) = packet::send(&client.fd, reply, descriptors) {
            let refusal = Error::failed(format!("the attempt's server cannot send its answer: {error}"));
            let _ = packet::send(&client.fd, &Reply::Refused((&refusal).into()), &[]);
            self.drop_client(id);
        }
    }

    fn wait(&self, callers: &[BorrowedFd<'_>]) -> Vec<Source> {
        let delay = self.rate.wait();
        let is_heard = |access| access == Access::Full || delay.is_none();
        let clients = self.clients.iter().filter(|(_, client)| is_heard(client.access));
        let sockets = self.sockets.iter().enumerate().filter(|(_, socket)| is_heard(socket.access));
        let (sources, mut fds): (Vec<_>, Vec<_>) = (callers.iter().map(|fd| (Source::Callers, *fd)))
            .chain(clients.map(|(id, client)| (Source::Client(*id), client.fd.as_fd())))
            .chain(sockets.map(|(index, socket)| (Source::Socket(index), socket.fd.as_fd())))
            .map(|(source, fd)| (source, PollFd::from_borrowed_fd(fd, PollFlags::IN)))
            .unzip();
        let _ = poll(&mut fds, delay.and_then(|delay| Timespec::try_from(delay).ok()).as_ref());
        sources.into_iter().zip(fds).filter(|(_, fd)| !fd.revents().is_empty()).map(|(source, _)| source).collect()
    }

    /// Says whether a client with this `access` may be served now, and counts it if so.
    fn admit(&mut self, access: Access) -> bool {
        access == Access::Full || self.rate.wait().is_none().then(|| self.rate.take()).is_some()
    }

    fn accept(&mut self, index: usize) {
        let access = self.sockets[index].access;
        if !self.admit(access) {
            return;
        }
        let fd = match rustix::net::accept_with(&self.sockets[index].fd, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            Ok(fd) => fd,
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => return,
            Err(_) => return std::thread::sleep(BACK_OFF),
        };
        if !peer::of(fd.as_fd()).is_ok_and(|peer| peer.uid == rustix::process::geteuid().as_raw()) {
            let refusal = Error::failed("the attempt is another user's").with_hint("run this as that user");
            let _ = packet::send(&fd, &Reply::Refused((&refusal).into()), &[]);
            return;
        }
        let idle = self.clients.iter().rev().filter(|(_, client)| client.access == access && !client.is_attached);
        if let Some(oldest) = idle.map(|(id, _)| *id).nth(MAX_IDLE_CLIENTS - 1) {
            self.drop_client(oldest);
        }
        self.clients.insert(self.next_client, Client { fd, access, is_attached: false });
        self.next_client += 1;
    }

    fn read(&mut self, id: ClientId) {
        let Some(Client { fd, access, .. }) = self.clients.get(&id) else { return };
        let (access, has_left) = (*access, rustix::io::ioctl_fionread(fd) == Ok(0));
        if has_left {
            return self.drop_client(id);
        }
        if !self.admit(access) {
            return;
        }
        let refusal = match packet::receive(&self.clients[&id].fd, None) {
            Received::Message(request) if access == Access::Full || matches!(request, Request::Checkpoint { .. }) => {
                return self.events.push_back(Event::Request(id, request));
            }
            Received::Closed => return self.drop_client(id),
            Received::Message(_) => "a step can only take a checkpoint of its attempt",
            // The client sees the version in front of this.
            Received::OtherVersion | Received::Garbage => "the attempt's server cannot read the request",
        };
        self.reply(id, &Reply::Refused((&Error::failed(refusal)).into()), &[]);
        self.drop_client(id);
    }

    fn drop_client(&mut self, id: ClientId) {
        if self.clients.remove(&id).is_some_and(|client| client.is_attached) {
            self.events.push_back(Event::Left(id));
        }
    }
}
