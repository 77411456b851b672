//! Turns this process into a server: it lets go of its caller, mounts the attempt, and says how that went.

use std::fs::File;
use std::os::fd::AsFd;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::process::{Resource, Rlimit};

use super::server::Server;
use super::startup::{Answer, SERVE_FLAG, Started, Startup};
use crate::attempt::Host;
use crate::error::{Context, ErrorKind, Result};
use crate::process::own_program;
use crate::sys::{fork, signal};

/// Lets this program be the server of the live attempts and the warm mounts that it starts. Call it first in `main`,
/// before any thread.
///
/// If the process was started as such a server, this serves the attempt and exits. Otherwise it returns at once.
/// A program that does not call it needs `overlay-run` on its `PATH`, or in [`crate::StartOptions::server`].
pub fn serve_if_requested() {
    own_program::note_that_it_can_serve();
    crate::mount::warm::serve_if_requested();
    if std::env::args_os().nth(1).is_some_and(|first| first == SERVE_FLAG) {
        std::process::exit(if serve().is_some() { 0 } else { ErrorKind::Failed.exit_code() });
    }
}

fn serve() -> Option<()> {
    let startup =
        serde_json::from_reader::<_, Startup>(std::io::stdin().lock()).context(|| "cannot read what to serve");
    fork::daemonize().ok()?;
    let caller = File::from(std::io::stdin().as_fd().try_clone_to_owned().ok()?);
    let (answer, server): (Answer, _) = match startup.and_then(start) {
        Ok((started, server)) => (Ok(started), Some(server)),
        Err(error) => (Err((&error).into()), None),
    };
    let _ = serde_json::to_vec(&answer).map(|answer| std::io::Write::write_all(&mut &caller, &answer));
    let _ = rustix::net::shutdown(caller, rustix::net::Shutdown::Both);
    server.map(Server::run)
}

fn start(startup: Startup) -> Result<(Started, Server)> {
    let _ = rustix::thread::set_name(c"overlay-run");
    let stops = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    // Every later thread inherits the mask. A signal that was ignored would never reach the signalfd.
    stops.thread_set_mask().context(|| "cannot block signals")?;
    stops.iter().chain([Signal::SIGCHLD]).for_each(|number| signal::set_ignored(number as i32, false));
    let signals = SignalFd::with_flags(&stops, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK);
    let signals = signals.context(|| "cannot watch for signals")?;
    // Each command takes two descriptors here, and has its own limits from its client.
    let Rlimit { maximum, .. } = rustix::process::getrlimit(Resource::Nofile);
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let (tree, options) = startup.open()?;
    let (mut host, listener) = Host::start(&tree, options)?;
    let _ = rustix::process::chdir(c"/");
    let started = Started { name: host.name().to_string(), warnings: host.take_warnings() };
    Ok((started, Server::new(host, listener, signals)))
}
