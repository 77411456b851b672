//! Runs the `git` program, outside an attempt or in its mount. No other code starts git.
//!
//! Only a few calls run at once. Each has a timeout that starts when it gets its turn, and then its process group is
//! killed. Output goes to memory files rather than pipes, so a descendant that outlives the call cannot block us.
//! Credentials are redacted from errors.

pub(super) mod plumbing;
mod redact;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::MemfdFlags;
use rustix::process::{Pid, PidfdFlags, Signal};

use self::redact::redact;
use super::environment::{EnvPolicy, Variables};
use super::layout::{Layout, Repository};
use crate::error::{Context, Error, Result};
use crate::process::{Control, Exit, Launch};

/// How long a call may take, unless it is a push.
pub const BUDGET: Duration = Duration::from_secs(30);
pub const PUSH_BUDGET: Duration = Duration::from_secs(5 * 60);
/// The time between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
/// How many calls run at once in this process.
pub const AT_ONCE: usize = 4;
/// How much of git's output an error repeats.
const QUOTED_LINES: usize = 20;

/// These would change what the paths that we pass mean.
const PATHSPEC_MODES: [&str; 4] =
    ["GIT_LITERAL_PATHSPECS", "GIT_GLOB_PATHSPECS", "GIT_NOGLOB_PATHSPECS", "GIT_ICASE_PATHSPECS"];

/// Where git runs.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    /// On the real repository, until it ends or the control receives a signal.
    Outside(&'a Control),
    /// In an attempt's mount, through this function that runs a step.
    Inside(&'a dyn Fn(Launch) -> Result<Exit>),
}

/// Git, set up for one repository.
#[derive(Clone)]
pub struct Git<'a> {
    pub(super) repository: &'a Repository,
    place: Place<'a>,
    variables: Variables,
    allow_prompts: bool,
    /// An upper limit on the timeout of every call.
    limit: Option<Duration>,
    /// Signs its commits, if it runs in a sandbox.
    pub(super) signer: Option<Box<Git<'a>>>,
}

/// How a call ended, if it did so in time.
pub struct Output {
    pub code: i32,
    pub stdout: Vec<u8>,
    stderr: Vec<u8>,
}

/// Runs a read-only command on the real `repository`. It takes no locks, fetches nothing and runs no fsmonitor.
pub fn run(repository: &Repository, args: &[&str], budget: Duration) -> Result<Vec<u8>> {
    feed(repository, args, b"", budget)
}

/// As [`run`], with `input` on stdin.
pub fn feed(repository: &Repository, args: &[&str], input: &[u8], budget: Duration) -> Result<Vec<u8>> {
    let layout = Layout {
        tree: repository.work_tree.clone(),
        roots: Vec::new(),
        repository: Some(repository.clone()),
        started_in: None,
    };
    let control = Control::default();
    let git = Git::new(&layout, Place::Outside(&control), std::env::vars_os().collect(), false, Some(budget))?;
    let git = git.with("GIT_DIR", &repository.git_dir).with("GIT_WORK_TREE", &repository.work_tree);
    // With no protocol allowed, a partial clone cannot fetch an object that it lacks.
    git.with("GIT_OPTIONAL_LOCKS", "0").with("GIT_ALLOW_PROTOCOL", "").feed(args, input)
}

impl<'a> Git<'a> {
    /// `GIT_DIR` is not set, so that no hook inherits it. Git finds the repository from its working directory.
    pub fn new(
        layout: &'a Layout,
        place: Place<'a>,
        mut variables: Variables,
        allow_prompts: bool,
        limit: Option<Duration>,
    ) -> Result<Self> {
        variables.retain(|name, _| !PATHSPEC_MODES.iter().any(|mode| name == mode));
        let inside_attempt = matches!(place, Place::Inside(_));
        EnvPolicy { keep_git_env: false, allow_prompts, inside_attempt }.apply(&mut variables);
        Ok(Self { repository: layout.require_repository()?, place, variables, allow_prompts, limit, signer: None })
    }

    /// The same, but its commits are signed by `outside`, which can read the key.
    pub fn signed_by(self, outside: Self) -> Self {
        Self { signer: Some(outside.into()), ..self }
    }

    /// The same, with one more variable.
    pub(super) fn with(&self, name: &str, value: impl Into<OsString>) -> Self {
        let mut git = self.clone();
        git.variables.insert(name.into(), value.into());
        git
    }

    /// Returns stdout. Any exit status but 0 is an error.
    pub(super) fn run(&self, args: &[&str]) -> Result<Vec<u8>> {
        self.feed(args, b"")
    }

    /// As [`Self::run`], with `input` on stdin.
    pub(super) fn feed(&self, args: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        self.call(args, input, BUDGET)?.checked(args)
    }

    /// The line that git prints; `None` if it exits 1, which is how it says that there is no such thing.
    pub(super) fn ask(&self, args: &[&str]) -> Result<Option<String>> {
        let output = self.call(args, b"", BUDGET)?;
        if output.code == 1 { Ok(None) } else { output.checked(args).map(|text| Some(line(&text))) }
    }

    pub(super) fn call(&self, args: &[&str], input: &[u8], budget: Duration) -> Result<Output> {
        self.call_with(args, None, input, budget)
    }

    /// As [`Self::call`], with a `last` argument that need not be UTF-8.
    pub(super) fn call_with(
        &self,
        args: &[&str],
        last: Option<&OsStr>,
        input: &[u8],
        budget: Duration,
    ) -> Result<Output> {
        let budget = self.limit.map_or(budget, |limit| limit.min(budget));
        let cannot = || format!("cannot run {}", name(args));
        let [stdin, stdout, stderr] = [input, b"", b""].map(memory_file);
        let files = [stdin.context(cannot)?, stdout.context(cannot)?, stderr.context(cannot)?];
        let [stdin, stdout, stderr] = files.each_ref().map(|file| file.try_clone().map(Into::into));
        let launch = Launch {
            argv: ["git", "--no-pager", "-c", "core.fsmonitor="]
                .iter()
                .chain(args)
                .map(OsStr::new)
                .chain(last)
                .map(Into::into)
                .collect(),
            env: self.variables.clone().into_iter().collect(),
            cwd: self.repository.work_tree.clone(),
            stdio: [Some(stdin.context(cannot)?), Some(stdout.context(cannot)?), Some(stderr.context(cannot)?)],
            timeout: Some(budget),
            foreground: self.allow_prompts,
        };
        let permit = Permit::wait();
        let exit = match self.place {
            Place::Outside(control) => interruptible(control, || run_outside(launch, budget, control).context(cannot))?,
            Place::Inside(run) => run(launch)?,
        };
        drop(permit);
        let [_, stdout, stderr] = files.map(contents);
        let code = match exit {
            Exit::Code(code) => code,
            Exit::Signal(signal) => 128 + signal,
            Exit::TimedOut => {
                let message = format!("{} did not finish in {}", name(args), humantime::format_duration(budget));
                return Err(Error::failed(message).with_hint("a hook, a filter or a credential helper may be waiting"));
            }
        };
        Ok(Output { code, stdout: stdout.context(cannot)?, stderr: stderr.context(cannot)? })
    }
}

impl Output {
    /// Whether git's messages hold `text`.
    pub fn says(&self, text: &str) -> bool {
        String::from_utf8_lossy(&self.stderr).contains(text)
    }

    /// Returns stdout on success. Otherwise the error has git's main message, and the hint has the last lines of its
    /// output.
    pub fn checked(self, args: &[&str]) -> Result<Vec<u8>> {
        if self.code == 0 {
            return Ok(self.stdout);
        }
        let said = redact(&String::from_utf8_lossy(if self.stderr.is_empty() { &self.stdout } else { &self.stderr }));
        let lines: Vec<_> = said.lines().map(str::trim_end).filter(|line| !line.is_empty()).collect();
        let is_gist = |line: &&&str| line.starts_with("fatal: ") || line.starts_with("error: ");
        let gist = lines.iter().find(is_gist).or(lines.last()).map(|gist| format!(": {gist}")).unwrap_or_default();
        let error = Error::failed(format!("{} exited {}{gist}", name(args), self.code));
        let quoted = lines.iter().skip(lines.len().saturating_sub(QUOTED_LINES)).map(|line| format!("> {line}"));
        Err(if lines.len() > 1 { error.with_hint(Vec::from_iter(quoted).join("\n")) } else { error })
    }
}

/// Calls `run`, and fails if `control` receives a signal meanwhile, even if git and its hooks ignore it.
pub fn interruptible(control: &Control, run: impl FnOnce() -> Result<Exit>) -> Result<Exit> {
    let earlier = control.received();
    let exit = run()?;
    match control.received() {
        Some(signal) if Some(signal) != earlier || exit == Exit::Signal(signal) => Err(Error::interrupted(signal)),
        _ => Ok(exit),
    }
}

/// The text of a one-line answer.
pub(super) fn line(output: &[u8]) -> String {
    String::from_utf8_lossy(output).trim_end_matches('\n').into()
}

/// Names a call by its subcommand alone, since an argument can hold a secret.
fn name(args: &[&str]) -> String {
    let subcommand = args.iter().find(|arg| !arg.starts_with('-') && !arg.contains('='));
    format!("`git {}`", subcommand.unwrap_or(&""))
}

/// A semaphore permit for one call.
struct Permit;

static RUNNING: Mutex<usize> = Mutex::new(0);
static FREED: Condvar = Condvar::new();

impl Permit {
    fn wait() -> Self {
        let mut running = RUNNING.lock();
        FREED.wait_while(&mut running, |running| *running >= AT_ONCE);
        *running += 1;
        Self
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        *RUNNING.lock() -= 1;
        FREED.notify_one();
    }
}

fn run_outside(launch: Launch, budget: Duration, control: &Control) -> io::Result<Exit> {
    let (Some((program, args)), [Some(stdin), Some(stdout), Some(stderr)]) = (launch.argv.split_first(), launch.stdio)
    else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let mut command = Command::new(program);
    command.args(args).env_clear().envs(launch.env).current_dir(launch.cwd).stdin(stdin).stdout(stdout).stderr(stderr);
    // Only the terminal's foreground group can read a password from it.
    if !launch.foreground {
        command.process_group(0);
    }
    let mut child = command.spawn()?;
    let cut_short = wait_for_exit(&child, budget, control);
    if !matches!(cut_short, Ok(None)) {
        // The child is not reaped yet, so its process group id cannot have been reused.
        let pid = Pid::from_child(&child);
        // Git removes its lock files on SIGTERM, so it gets that first.
        let _ = rustix::process::kill_process_group(pid, Signal::TERM);
        let _ = rustix::process::kill_process(pid, Signal::TERM);
        let _ = wait_for_exit(&child, GRACE, &Control::default());
        let _ = rustix::process::kill_process_group(pid, Signal::KILL);
        let _ = child.kill();
    }
    let status = child.wait()?;
    Ok(cut_short?.unwrap_or(status.code().map_or(Exit::Signal(status.signal().unwrap_or(0)), Exit::Code)))
}

/// Waits for `child` to exit, and returns `None`. Returns the reason instead if it times out or a signal arrives.
fn wait_for_exit(child: &Child, budget: Duration, control: &Control) -> io::Result<Option<Exit>> {
    const POLL_INTERVAL: Duration = Duration::from_millis(100);
    let exited = rustix::process::pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    let (started, earlier) = (Instant::now(), control.received());
    while let Some(left) = budget.checked_sub(started.elapsed()) {
        let wait = Timespec::try_from(left.min(POLL_INTERVAL)).ok();
        if rustix::event::poll(&mut [PollFd::new(&exited, PollFlags::IN)], wait.as_ref()).is_ok_and(|ready| ready > 0) {
            return Ok(None);
        }
        if let Some(signal) = control.received().filter(|&signal| Some(signal) != earlier) {
            return Ok(Some(Exit::Signal(signal)));
        }
    }
    Ok(Some(Exit::TimedOut))
}

fn memory_file(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create("git", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    file.rewind().map(|()| file)
}

fn contents(mut file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}
