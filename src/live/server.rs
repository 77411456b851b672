//! The server's loop: it answers requests one at a time, and owns the processes of the commands.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::sys::signalfd::SignalFd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::attempt::Host;
use crate::error::{Context, Error, Result};
use crate::process::{Exit, Lifeline};
use crate::report::Outcome;
use crate::socket::{ClientId, Detached, Event, Listener, Reply, Request};
use crate::store::LIVE_SOCKET;

/// How long processes get between `SIGTERM` and `SIGKILL`, and then to be gone.
const GRACE: Duration = Duration::from_secs(2);

pub struct Server {
    host: Host,
    listener: Listener,
    /// Of each command that is attached, or has left processes in the background.
    lifelines: BTreeMap<ClientId, Lifeline>,
    signals: SignalFd,
    /// Reports that the socket was removed, as with the whole state directory. Nobody could stop the server then.
    removal: Option<OwnedFd>,
}

impl Server {
    pub fn new(host: Host, listener: Listener, signals: SignalFd) -> Self {
        let watch =
            |watcher: &OwnedFd| inotify::add_watch(watcher, host.folder().join(LIVE_SOCKET), WatchFlags::ATTRIB);
        let removal = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok().filter(|it| watch(it).is_ok());
        Self { host, listener, lifelines: BTreeMap::new(), signals, removal }
    }

    /// Serves until it is stopped, and keeps the attempt.
    pub fn run(mut self) {
        let stopper = loop {
            let watched =
                Vec::from_iter([self.signals.as_fd()].into_iter().chain(self.removal.as_ref().map(AsFd::as_fd)));
            match self.listener.next(&watched) {
                Event::Woken if self.must_stop() => break None,
                Event::Woken => {}
                Event::Left(client) => self.abandon(client),
                Event::Request(client, Request::Stop { stop }) => match self.check_none_attached(stop) {
                    Ok(()) => break Some(client),
                    Err(error) => self.listener.reply(client, &Err(error).into(), &[]),
                },
                Event::Request(client, request) => {
                    if let Err(error) = self.host.check_served() {
                        let hint = format!("it is kept: see `overlay-run status {}`", self.host.name());
                        self.listener.reply(client, &Err(error.with_hint(hint)).into(), &[]);
                        break None;
                    }
                    self.serve(client, request);
                }
            }
        };
        self.stop(stopper);
    }

    fn must_stop(&self) -> bool {
        if let Some(removal) = &self.removal {
            let mut buffer = [MaybeUninit::uninit(); 1024];
            let mut events = inotify::Reader::new(removal, &mut buffer);
            while events.next().is_ok() {}
        }
        matches!(self.signals.read_signal(), Ok(Some(_))) || !self.host.folder().join(LIVE_SOCKET).exists()
    }

    fn serve(&mut self, client: ClientId, request: Request) {
        let reply = match request {
            Request::Attach { .. } if self.lifelines.contains_key(&client) => {
                Err(Error::failed("a connection can run only one command"))
            }
            Request::Attach { id, command } => match self.attach(client, &id, &command) {
                Ok(()) => return,
                Err(error) => self.host.detach(client, None).and(Err(error)),
            },
            // The command was ended here, and its client has been answered. It must not add a checkpoint after a return.
            Request::Detach { .. } if !self.is_attached(client) => Ok(Reply::Detached(Detached::default())),
            Request::Detach { exit, checkpoint } => self.host.detach(client, exit).and_then(|warnings| {
                let checkpoint = checkpoint.then(|| self.host.checkpoint(None)).transpose()?;
                Ok(Reply::Detached(Detached { checkpoint, warnings }))
            }),
            Request::Checkpoint { label } => self.host.checkpoint(label).map(Reply::Number),
            Request::Return { to, stop, no_trash } => self.return_to(to, stop, no_trash).map(|()| Reply::done()),
            Request::FillTrash => self.host.fill_trash().map(|()| Reply::done()),
            request => self.host.answer(request),
        };
        self.listener.reply(client, &reply.into(), &[]);
    }

    fn attach(&mut self, client: ClientId, id: &str, command: &[String]) -> Result<()> {
        let attached = Vec::from_iter(self.host.attached().map(|(client, _)| client));
        self.lifelines.retain(|client, lifeline| attached.contains(client) || !has_ended(lifeline, Instant::now()));
        let (lifeline, commands_end) =
            Lifeline::new().context(|| "the attempt's server cannot take another command")?;
        let (attached, mut descriptors) = self.host.attach(client, id, command, !self.lifelines.is_empty())?;
        descriptors.insert(0, commands_end.as_fd());
        self.listener.attach(client);
        self.listener.reply(client, &Reply::Attached(attached), &descriptors);
        self.lifelines.insert(client, lifeline);
        Ok(())
    }

    fn is_attached(&self, client: ClientId) -> bool {
        self.host.attached().any(|(attached, _)| attached == client)
    }

    /// Ends the command of a client that has gone, unless it had ended already.
    fn abandon(&mut self, client: ClientId) {
        if self.is_attached(client) {
            if let Some(lifeline) = self.lifelines.get(&client) {
                lifeline.kill();
                // Its last writes must come before a checkpoint or a return that finds nothing attached.
                has_ended(lifeline, Instant::now() + GRACE);
            }
            self.record_end(client, libc::SIGKILL);
        }
    }

    fn record_end(&mut self, client: ClientId, signal: i32) {
        if let Err(error) = self.host.detach(client, Some(Exit::Signal(signal))) {
            tracing::debug!("cannot log the end of a command: {error}");
        }
    }

    fn return_to(&mut self, number: usize, stop: bool, no_trash: bool) -> Result<()> {
        self.host.check_number(number)?;
        self.check_none_attached(stop)?;
        self.end_commands(false, &format!("the command was ended, because the attempt returned to number {number}"));
        self.host.return_to(number, no_trash)
    }

    fn check_none_attached(&self, may_stop: bool) -> Result<()> {
        let mut attached = self.host.attached().map(|(_, step)| step.short_command());
        let Some(first) = attached.next().filter(|_| !may_stop) else { return Ok(()) };
        let who = match attached.count() {
            0 => format!("`{first}` is"),
            more => format!("`{first}` and {more} more are"),
        };
        Err(Error::failed(format!("{who} still running in the attempt {}", self.host.name()))
            .with_hint("wait for that to end, or add --stop to end it now"))
    }

    /// Ends the attached commands, and with `all` also the processes that earlier ones left. `why` is for the clients.
    fn end_commands(&mut self, all: bool, why: &str) {
        let attached = Vec::from_iter(self.host.attached().map(|(client, _)| client));
        // Each client reads this in answer to its next request.
        let notice = Reply::Detached(Detached { checkpoint: None, warnings: vec![why.into()] });
        attached.iter().for_each(|&client| self.listener.reply(client, &notice, &[]));
        let ending = self.lifelines.iter().filter(|(client, _)| all || attached.contains(client));
        let mut ending = Vec::from_iter(ending.map(|(_, lifeline)| lifeline));
        for order in [Lifeline::terminate, Lifeline::kill] {
            ending.iter().for_each(|lifeline| order(lifeline));
            let deadline = Instant::now() + GRACE;
            ending.retain(|lifeline| !has_ended(lifeline, deadline));
        }
        attached.into_iter().for_each(|client| self.record_end(client, libc::SIGTERM));
    }

    fn stop(mut self, stopper: Option<ClientId>) {
        self.listener.close();
        self.end_commands(true, "the command was ended, because the attempt was stopped");
        let report = self.host.stop();
        let reply = match (report.outcome, report.verdict.message) {
            (Outcome::Kept, message) => {
                Ok(Reply::Done { warnings: report.warnings.into_iter().chain(message).collect() })
            }
            (_, message) => {
                let error = Error::failed(message.unwrap_or_default()).because("cannot keep the attempt");
                Err(report.verdict.hint.into_iter().fold(error, Error::with_hint))
            }
        };
        if let Some(client) = stopper {
            self.listener.reply(client, &reply.into(), &[]);
        }
    }
}

/// Waits until no process of a command is left, or until `deadline`.
fn has_ended(lifeline: &Lifeline, deadline: Instant) -> bool {
    let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).unwrap_or_default();
    poll(&mut [PollFd::new(lifeline, PollFlags::IN)], Some(&left)) == Ok(1)
}
