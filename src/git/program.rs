//! The one place that starts the `git` program.
//!
//! It acts on the repository that it is given and no other, runs no fsmonitor, takes no optional lock, and is ended,
//! with its process group, when its time is up. Its output goes to memory files rather than pipes, so a descendant
//! that outlives it cannot keep us waiting.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::MemfdFlags;
use rustix::process::{Pid, PidfdFlags, Signal};

use super::layout::Repository;
use crate::error::{Context, Error, Result};

/// How long a call that only reads the repository may take.
pub const BUDGET: Duration = Duration::from_secs(30);

/// The `GIT_*` variables that say how the user's git is set up. The rest may say where to act, and are dropped.
const INHERITED: [&str; 2] = ["GIT_CONFIG_", "GIT_EXEC_PATH"];

/// Runs git with `args` on `repository` and returns its stdout. Any exit status but 0 is an error.
pub fn run(repository: &Repository, args: &[&str], budget: Duration) -> Result<Vec<u8>> {
    let name = || format!("`git {}`", args.join(" "));
    let (status, stdout, stderr) =
        capture(command(repository).args(args), budget).context(|| format!("cannot run {}", name()))?;
    match status {
        Some(status) if status.success() => Ok(stdout),
        Some(status) => {
            Err(Error::failed(format!("{} failed ({status}): {}", name(), String::from_utf8_lossy(&stderr).trim())))
        }
        None => Err(Error::failed(format!("{} did not finish in {}", name(), humantime::format_duration(budget)))),
    }
}

fn command(repository: &Repository) -> Command {
    let mut command = Command::new("git");
    for (name, _) in std::env::vars_os().filter(|(name, _)| is_dropped(name)) {
        command.env_remove(name);
    }
    command
        .current_dir(&repository.work_tree)
        .envs([("GIT_DIR", &repository.git_dir), ("GIT_WORK_TREE", &repository.work_tree)])
        // With no protocol allowed, a partial clone cannot fetch an object that it lacks.
        .envs([("GIT_OPTIONAL_LOCKS", "0"), ("GIT_TERMINAL_PROMPT", "0"), ("GIT_ALLOW_PROTOCOL", "")])
        .args(["--no-pager", "-c", "core.fsmonitor="])
        .stdin(Stdio::null())
        .process_group(0);
    command
}

fn is_dropped(name: &OsStr) -> bool {
    let name = name.as_encoded_bytes();
    name.starts_with(b"GIT_") && !INHERITED.iter().any(|kept| name.starts_with(kept.as_bytes()))
}

/// The status, or `None` if time ran out, with stdout and stderr.
fn capture(command: &mut Command, budget: Duration) -> io::Result<(Option<ExitStatus>, Vec<u8>, Vec<u8>)> {
    let memory_file = || rustix::fs::memfd_create("git-output", MemfdFlags::CLOEXEC).map(File::from);
    let (stdout, stderr) = (memory_file()?, memory_file()?);
    let mut child = command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?).spawn()?;
    let exited = exits_within(&child, budget);
    if !matches!(exited, Ok(true)) {
        // The child is not reaped yet, so the group of that number is still its own.
        rustix::process::kill_process_group(Pid::from_child(&child), Signal::KILL)?;
    }
    let status = child.wait()?;
    Ok((exited?.then_some(status), contents(stdout)?, contents(stderr)?))
}

fn exits_within(child: &Child, budget: Duration) -> io::Result<bool> {
    let exited = rustix::process::pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    let started = Instant::now();
    let ready = rustix::io::retry_on_intr(|| {
        let left = Timespec::try_from(budget.saturating_sub(started.elapsed())).ok();
        rustix::event::poll(&mut [PollFd::new(&exited, PollFlags::IN)], left.as_ref())
    })?;
    Ok(ready > 0)
}

fn contents(mut file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}
