//! A network namespace for all steps of a sandbox, with listeners on its loopback that the host serves.
//!
//! A socket belongs to the namespace in which it was made, whoever holds it. The namespace has no other interface.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::error::{Context, Error, Result};
use crate::process::child::channel::{Channel, Report};
use crate::process::child::failure::{At, Failure, Stage};
use crate::process::mount_holder::out_of_descriptors;
use crate::sys::{fork, isolation};

const BACKLOG: i32 = 512;

/// Returns the namespace, and a listener for each of `addresses`. A kernel without IPv6 gives none for those.
/// `users` is the user namespace that is to own it, unless that is the host's.
pub fn build(users: Option<&OwnedFd>, addresses: &[SocketAddr]) -> Result<(OwnedFd, Vec<TcpListener>)> {
    let (channel, builders_end) = Channel::pair().context(|| "cannot create a socket")?;
    let mut kept = Vec::from_iter(users.iter().map(|users| users.as_raw_fd()));
    kept.push(builders_end.as_fd().as_raw_fd());
    kept.sort_unstable();
    let mut run_in_child = || {
        fork::close_all_but(&kept);
        if let Err(failure) = listen_in_new_namespace(users, addresses, &builders_end) {
            builders_end.send(Report::Failed(failure));
        }
    };
    let explain = |failure: Failure| failure.explain(Path::new("/"));
    let pid = fork::spawn(CloneFlags::empty(), &mut run_in_child).at(Stage::Fork).map_err(explain)?;
    drop(builders_end);
    let mut listeners = Vec::new();
    let built = loop {
        match channel.receive_with() {
            Some((Report::Failed(failure), _)) => break Err(explain(failure)),
            Some((Report::Listening, [Some(listener), ..])) => listeners.push(listener.into()),
            Some((Report::Namespaces, [Some(namespace), ..])) => break Ok((namespace, listeners)),
            Some(_) => break Err(out_of_descriptors()),
            None => break Err(Error::failed("the process that builds the sandbox's network was killed")),
        }
    };
    channel.hang_up();
    fork::reap(pid);
    built
}

fn listen_in_new_namespace(users: Option<&OwnedFd>, addresses: &[SocketAddr], host: &Channel) -> Result<(), Failure> {
    users.map_or(Ok(()), |users| setns(users, CloneFlags::CLONE_NEWUSER)).at(Stage::Join)?;
    unshare(CloneFlags::CLONE_NEWNET).and_then(|()| isolation::bring_up_loopback()).at(Stage::Network)?;
    for address in addresses {
        let listener = match listen(address) {
            Err(_) if address.is_ipv6() => continue,
            listener => listener.at(Stage::Network)?,
        };
        host.send_with(Report::Listening, &[listener.as_fd()]).at(Stage::Handover)?;
    }
    let namespace = rustix::fs::open(c"/proc/self/ns/net", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
    namespace.and_then(|namespace| host.send_with(Report::Namespaces, &[namespace.as_fd()])).at(Stage::Handover)
}

fn listen(address: &SocketAddr) -> rustix::io::Result<OwnedFd> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket =
        rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    rustix::net::bind(&socket, address)?;
    rustix::net::listen(&socket, BACKLOG).map(|()| socket)
}
