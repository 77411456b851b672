//! Reaches the process that has an attempt, and stops a live one.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use crate::attempt::tree::Tree;
use crate::error::{Context, Error, Result};
use crate::socket::{Connection, Reply, Request};
use crate::store::{LIVE_SOCKET, Name, RUN_SOCKET};

/// How long a reader waits for a flush. After that it reads what has been logged.
const FLUSH_LIMIT: Duration = Duration::from_secs(5);
/// How long a server that cannot answer gets to end.
const STOP_LIMIT: Duration = Duration::from_secs(60);

/// How to stop a live attempt.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StopOptions {
    /// Fail, and name the command, while one is attached. By default it is ended.
    pub unless_attached: bool,
}

impl Tree {
    /// Ends the processes and the server of the live attempt `name`, which is then kept. Returns the warnings for the
    /// user, or `None` if it was not live.
    pub fn stop(&self, name: &str, options: &StopOptions) -> Result<Option<Vec<String>>> {
        let name = Name::new(name)?;
        let Some(mut server) = self.connect_to_live(&name)? else { return Ok(None) };
        match server.ask(&Request::Stop { stop: !options.unless_attached }) {
            Ok(Reply::Done { warnings }) => Ok(Some(warnings)),
            Ok(_) => Err(server.unexpected()),
            // It was killed, or another client was stopping it.
            Err(_) if server.has_ended() => self.wait_until_free(&name, server.server()).map(|()| None),
            Err(error) if server.is_other_version() && !options.unless_attached => {
                self.stop_by_signal(&name, server.server().ok_or(error)?).map(|()| Some(Vec::new()))
            }
            Err(error) => Err(error),
        }
    }

    /// Every version of the server takes `SIGTERM` for a stop.
    fn stop_by_signal(&self, name: &Name, server: Pid) -> Result<()> {
        rustix::process::kill_process(server, Signal::TERM).context(|| format!("cannot stop the attempt {name}"))?;
        self.wait_until_free(name, Some(server))
    }

    fn wait_until_free(&self, name: &Name, server: Option<Pid>) -> Result<()> {
        let started = Instant::now();
        // An `exec` may have started another server meanwhile.
        let is_replaced = || matches!(self.connect_to_live(name), Ok(Some(new)) if new.server() != server);
        while self.store.is_locked(name) && !is_replaced() {
            if started.elapsed() > STOP_LIMIT {
                let server = server.map_or_else(|| "PID".into(), |pid| pid.to_string());
                return Err(Error::failed(format!("the server of the attempt {name} does not end"))
                    .with_hint(format!("`kill -9 {server}` ends it, and keeps the attempt")));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    pub(crate) fn connect_to_live(&self, name: &Name) -> Result<Option<Connection>> {
        self.connect_at(name, LIVE_SOCKET)
    }

    pub(crate) fn connect_to_running(&self, name: &Name) -> Result<Option<Connection>> {
        self.connect_at(name, RUN_SOCKET)
    }

    /// Connects to the attempt, if it is live or running.
    pub(in crate::attempt) fn connect(&self, name: &Name) -> Result<Option<Connection>> {
        self.connect_to_live(name)?.map_or_else(|| self.connect_to_running(name), |server| Ok(Some(server)))
    }

    fn connect_at(&self, name: &Name, socket: &str) -> Result<Option<Connection>> {
        Connection::open(&self.store.attempts_dir().join(name.as_str()).join(socket), name.as_str())
    }

    /// Has the attempt log its changes so far, if it is live or running. With `keeps_bytes`, they can still be read
    /// after it has replaced them.
    pub(in crate::attempt) fn flush(&self, name: &Name, keeps_bytes: bool) {
        let request = if keeps_bytes { Request::Snapshot } else { Request::Flush };
        let flushed =
            self.connect(name).and_then(|it| it.map(|mut it| it.ask_briefly(&request, FLUSH_LIMIT)).transpose());
        if let Err(error) = flushed {
            tracing::debug!("the attempt is read as it was last logged: {error}");
        }
    }

    /// Has each live attempt put what its returns discarded in the trash. They put that off, since it takes long.
    pub(in crate::attempt) fn fill_trash(&self) {
        for name in self.store.names().unwrap_or_default() {
            let ask = |mut server: Connection| {
                // A server that is stopped must not hang this.
                server.ask_briefly(&Request::Flush, FLUSH_LIMIT).and_then(|_| server.ask(&Request::FillTrash))
            };
            if let Err(error) = self.connect_to_live(&name).and_then(|server| server.map(ask).transpose()) {
                tracing::debug!("the trash may lack what {name} has discarded: {error}");
            }
        }
    }
}
