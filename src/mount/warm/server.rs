//! The warm server: a process that holds the descriptors of an idle mount, and lends them to one run at a time.
//!
//! It answers no FUSE request and reads no event of the tree. It holds nothing open in the tree either, so it never
//! keeps that from being unmounted. When it ends, the descriptors close, and the kernel frees the mount.

use std::ffi::OsString;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Instant;

use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::message::{Reply, Request, SERVE_FLAG};
use crate::socket::packet::{self, Received};
use crate::sys::{fork, peer, signal};

/// Beyond this many clients that have asked nothing, the oldest is dropped.
const MAX_CLIENTS: usize = 64;

struct Server {
    socket: PathBuf,
    socket_inode: u64,
    listener: OwnedFd,
    signals: SignalFd,
    /// Reports that the socket or a root was removed, moved or unmounted.
    removals: OwnedFd,
    socket_watch: i32,
    state: State,
    clients: Vec<OwnedFd>,
}

enum State {
    /// The run that started the server has yet to be heard.
    New,
    /// `until` is `None` if that is too far off to count.
    Idle {
        key: String,
        descriptors: Stash,
        until: Option<Instant>,
    },
    Lent(OwnedFd),
}

/// Holds descriptors as an unread message, where `/proc` does not show them. Otherwise a program such as `lsof` would
/// ask for the status of the idle mount, and wait for an answer that nobody gives.
struct Stash(OwnedFd);

impl Stash {
    fn of(descriptors: &[OwnedFd]) -> Option<Self> {
        let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
        let (sender, receiver) = rustix::net::socketpair(family, SocketType::SEQPACKET, flags, None).ok()?;
        packet::send(sender, &(), &Vec::from_iter(descriptors.iter().map(AsFd::as_fd))).ok().map(|()| Self(receiver))
    }

    fn take(&self) -> Option<Vec<OwnedFd>> {
        let mut descriptors = Vec::new();
        matches!(packet::receive(&self.0, Some(&mut descriptors)), Received::Message(())).then_some(descriptors)
    }
}

/// Serves and exits if this process was started as a warm server, with its listening socket as stdin.
pub fn serve_if_requested() {
    let mut arguments = std::env::args_os().skip(1);
    if arguments.next().is_some_and(|first| first == SERVE_FLAG) {
        let served = fork::daemonize().ok().and_then(|()| Server::new(arguments)).map(Server::run);
        std::process::exit(i32::from(served.is_none()));
    }
}

impl Server {
    fn new(mut arguments: impl Iterator<Item = OsString>) -> Option<Self> {
        let _ = rustix::thread::set_name(c"overlay-warm");
        let stops = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP];
        stops.into_iter().for_each(|number| signal::set_ignored(number, false));
        let stops = SigSet::from_iter(stops.into_iter().filter_map(|number| number.try_into().ok()));
        stops.thread_set_mask().ok()?;
        let signals = SignalFd::with_flags(&stops, SfdFlags::SFD_CLOEXEC).ok()?;
        let socket_inode = arguments.next()?.to_str()?.parse().ok()?;
        let socket = PathBuf::from(arguments.next()?);
        let removals = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
        let socket_watch = inotify::add_watch(&removals, &socket, WatchFlags::ATTRIB).ok()?;
        for root in arguments {
            inotify::add_watch(&removals, root, WatchFlags::MOVE_SELF | WatchFlags::DELETE_SELF).ok()?;
        }
        let listener = std::io::stdin().as_fd().try_clone_to_owned().ok()?;
        let (state, clients) = (State::New, Vec::new());
        Some(Self { socket, socket_inode, listener, signals, removals, socket_watch, state, clients })
            .filter(Self::has_its_socket)
    }

    fn run(mut self) {
        while self.serve_next().is_some() {}
        if self.has_its_socket() {
            let _ = std::fs::remove_file(&self.socket);
        }
        // Freeing a large mount takes a while, and no new client is to wait for that.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        while rustix::net::accept(&self.listener).is_ok() {}
        self.state = State::New;
    }

    /// Waits for one event, and handles it. Returns `None` if the server is to end.
    fn serve_next(&mut self) -> Option<()> {
        let (borrower, until) = match &self.state {
            State::New => (None, None),
            State::Idle { until, .. } => (None, *until),
            State::Lent(borrower) => (Some(borrower), None),
        };
        let left = until.map(|until| until.saturating_duration_since(Instant::now()));
        // In the order of their turns. So a run finds the mount that was parked just before it connected.
        let sources = [self.signals.as_fd(), self.removals.as_fd()].into_iter();
        let sources = sources.chain(borrower.into_iter().chain(&self.clients).chain([&self.listener]).map(AsFd::as_fd));
        let mut sources = Vec::from_iter(sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        match poll(&mut sources, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
            Err(Errno::INTR) => return Some(()),
            polled => polled.ok()?,
        };
        let (first_client, last) = (2 + usize::from(borrower.is_some()), sources.len() - 1);
        match sources.iter().position(|source| !source.revents().is_empty())? {
            0 => None,
            1 => self.check_nothing_removed(),
            ready if ready == last => self.accept(),
            ready if ready >= first_client => self.answer(ready - first_client),
            _ => self.take_back(),
        }
    }

    fn has_its_socket(&self) -> bool {
        self.socket.symlink_metadata().is_ok_and(|found| found.ino() == self.socket_inode)
    }

    fn check_nothing_removed(&self) -> Option<()> {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = inotify::Reader::new(&self.removals, &mut buffer);
        while let Ok(event) = events.next() {
            if event.wd() != self.socket_watch {
                return None;
            }
        }
        self.has_its_socket().then_some(())
    }

    fn accept(&mut self) -> Option<()> {
        let client = match rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => return Some(()),
            accepted => accepted.ok()?,
        };
        if peer::of(client.as_fd()).is_ok_and(|peer| peer.uid == rustix::process::geteuid().as_raw()) {
            self.clients.drain(..(self.clients.len() + 1).saturating_sub(MAX_CLIENTS));
            self.clients.push(client);
        }
        Some(())
    }

    /// If the borrower hangs up instead, the mount is gone.
    fn take_back(&mut self) -> Option<()> {
        let (State::Lent(borrower), mut descriptors) = (&self.state, Vec::new()) else { return None };
        let Received::Message(Request::Park { key, idle_for }) = packet::receive(borrower, Some(&mut descriptors))
        else {
            return None;
        };
        self.state =
            State::Idle { key, descriptors: Stash::of(&descriptors)?, until: Instant::now().checked_add(idle_for) };
        Some(())
    }

    fn answer(&mut self, index: usize) -> Option<()> {
        let (client, mut descriptors) = (self.clients.remove(index), Vec::new());
        match (packet::receive(&client, Some(&mut descriptors)), &self.state) {
            (Received::Message(Request::Park { key, idle_for }), State::New) => {
                self.state = State::Idle {
                    key,
                    descriptors: Stash::of(&descriptors)?,
                    until: Instant::now().checked_add(idle_for),
                };
            }
            (Received::Message(Request::Take { key }), State::Idle { key: held, descriptors, until })
                if key == *held =>
            {
                let lent = descriptors.take()?;
                self.state = match packet::send(&client, &Reply::Lent, &Vec::from_iter(lent.iter().map(AsFd::as_fd))) {
                    Ok(()) => State::Lent(client),
                    Err(_) => State::Idle { key, descriptors: Stash::of(&lent)?, until: *until },
                };
            }
            (Received::Message(Request::Take { .. }), State::Lent(_)) => _ = packet::send(&client, &Reply::Busy, &[]),
            (Received::Message(Request::Stop), _) => {
                let _ = packet::send(&client, &Reply::Stopping, &[]);
                // It hears the hang-up once the mount is freed.
                self.clients = vec![client];
                return None;
            }
            // Of two runs that both began cold, the first to end has left its mount.
            (Received::Message(Request::Park { .. }) | Received::Closed, State::Idle { .. } | State::Lent(_)) => {}
            // The client needs another mount, or is another version. It starts a server of its own.
            _ => {
                let _ = self.has_its_socket().then(|| std::fs::remove_file(&self.socket));
                return None;
            }
        }
        Some(())
    }
}
