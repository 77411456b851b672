//! Starts the server of an attempt, or finds the one that it has.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::client::LiveAttempt;
use super::startup::{Answer, SERVE_FLAG, Started, Startup};
use crate::attempt::{AttemptOptions, HostOptions, Protection, Tree};
use crate::error::{Context, Error, Result};
use crate::process::own_program;
use crate::socket::Refusal;
use crate::store::Name;

/// How long to wait for an attempt that another process is starting, stopping or forking.
const MAX_WAIT: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// How to make an attempt live.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct StartOptions {
    /// Its name, roots, sandbox and limits, `keep_git_env` and `elsewhere`. They hold for every command in it.
    pub attempt: AttemptOptions,
    /// Also mount it at this directory, for editors. The directory must be empty or new, and outside the tree.
    pub mount: Option<PathBuf>,
    /// Refuse to commit a change to a path that matches one of these, in gitignore syntax.
    pub protect: Vec<String>,
    /// Refuse to commit the loss of an untracked file, unless it is in an ignored directory.
    pub protect_untracked: bool,
    /// The program to run as its server. By default that is this one if it has called [`crate::serve_if_requested`],
    /// and otherwise the `overlay-run` on `PATH`.
    pub server: Option<PathBuf>,
}

impl Tree {
    /// Makes a new or kept attempt live. It stays so, even after this process has ended, until [`Self::stop`].
    ///
    /// If it is live already, that is an error only if `options` ask for more than its name.
    pub fn start(&self, options: &StartOptions) -> Result<LiveAttempt> {
        self.make_live(options, false)
    }

    /// Returns the live attempt `name`, and first makes it live if it is kept.
    pub fn join(&self, name: &str) -> Result<LiveAttempt> {
        let attempt = AttemptOptions { name: Some(name.into()), ..AttemptOptions::default() };
        self.make_live(&StartOptions { attempt, ..StartOptions::default() }, true)
    }

    fn make_live(&self, options: &StartOptions, must_exist: bool) -> Result<LiveAttempt> {
        let name = options.attempt.name.as_deref().map(Name::new).transpose()?;
        let began = Instant::now();
        loop {
            if let Some(name) = &name
                && self.connect_to_live(name)?.is_some()
            {
                return options.check_asks_nothing(name).map(|()| LiveAttempt::new(self, name.clone(), Vec::new()));
            }
            if let Some(name) = &name
                && began.elapsed() < MAX_WAIT
                && self.is_changing_hands(name)?
            {
                std::thread::sleep(RETRY_INTERVAL);
                continue;
            }
            let error = match self.spawn_server(options, must_exist) {
                Ok(Started { name, warnings }) => return Ok(LiveAttempt::new(self, Name::new(&name)?, warnings)),
                Err(error) => error,
            };
            let Some(name) = &name else { return Err(error) };
            if began.elapsed() > MAX_WAIT || !self.is_changing_hands(name)? {
                return Err(error);
            }
        }
    }

    fn is_changing_hands(&self, name: &Name) -> Result<bool> {
        Ok(self.store.is_locked(name) && self.connect_to_running(name)?.is_none())
    }

    fn spawn_server(&self, options: &StartOptions, must_exist: bool) -> Result<Started> {
        let default = if own_program::can_serve() { "/proc/self/exe" } else { "overlay-run" };
        let program = options.server.as_deref().unwrap_or(Path::new(default));
        let protection = Protection { globs: options.protect.clone(), untracked: options.protect_untracked };
        let (attempt, mount) = (options.attempt.clone(), options.mount.clone());
        let startup = Startup::new(self, HostOptions { attempt, mount, protection, must_exist });
        let talk = || -> io::Result<Answer> {
            let (mut socket, servers_end) = UnixStream::pair()?;
            let mut command = Command::new(program);
            command.arg0("overlay-run").arg(SERVE_FLAG).args(&options.attempt.name).arg(self.path());
            command.stdin(OwnedFd::from(servers_end)).stdout(Stdio::null()).stderr(Stdio::null());
            let mut child = command.spawn()?;
            drop(command);
            let sent = socket.write_all(&serde_json::to_vec(&startup)?).and_then(|()| socket.shutdown(Shutdown::Write));
            // It exits as soon as the server has forked from it. If this process ignores `SIGCHLD`, waiting fails.
            let _ = child.wait();
            sent.and_then(|()| Ok(serde_json::from_reader(io::BufReader::new(socket))?))
        };
        let answer = talk().context(|| format!("cannot start {} as the attempt's server", program.display()));
        let hint = "it must be this version of overlay-run, or a program that calls `serve_if_requested`";
        answer.map_err(|error| error.with_hint(hint))?.map_err(Refusal::into_error)
    }
}

impl StartOptions {
    fn check_asks_nothing(&self, name: &Name) -> Result<()> {
        let AttemptOptions { sandbox, keep_git_env, elsewhere, max_size, max_files, .. } = &self.attempt;
        let has_limit = max_size.or(*max_files).is_some();
        let protects = self.protect_untracked || !self.protect.is_empty();
        let has_roots = !self.attempt.cover.is_empty();
        if sandbox.is_some()
            || has_roots
            || *keep_git_env
            || *elsewhere
            || has_limit
            || protects
            || self.mount.is_some()
        {
            return Err(Error::failed(format!("the attempt {name} is live already, so its options cannot change"))
                .with_hint(format!("run `overlay-run stop {name}` first")));
        }
        Ok(())
    }
}
