//! Which descriptors a step inherits: its stdio, and whatever the host has left open across exec.
//!
//! A directory descriptor belongs to the host's mount namespace, so paths resolved from it would pass beneath the
//! mounts, even if it names a directory outside every root. Each is therefore opened afresh by its path, or closed if
//! that fails. An open file stays as it is: `overlay-run -- make > log` asks for the real `log`.

use std::ffi::CString;
use std::fs;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;

use rustix::fs::{Mode, OFlags};

use crate::error::{Context, Result};
use crate::sys::fork;

const TABLE: &str = "/proc/thread-self/fd";

pub struct Descriptors {
    stdio: [Option<OwnedFd>; 3],
    /// The descriptors to keep open, in ascending order.
    kept: Vec<RawFd>,
    directories: Vec<Directory>,
}

struct Directory {
    number: RawFd,
    /// Empty if the directory has no path, so that reopening it fails.
    path: CString,
    flags: OFlags,
}

impl Descriptors {
    /// Lists the descriptors that the step will inherit. Runs in the host. `own` are those that the launcher needs for
    /// itself.
    pub fn collect(stdio: [Option<OwnedFd>; 3], own: &[BorrowedFd<'_>]) -> Result<Self> {
        let mut kept: Vec<RawFd> = own.iter().map(AsRawFd::as_raw_fd).collect();
        let mut this = Self { stdio: [None, None, None], kept: Vec::new(), directories: Vec::new() };
        let mut replaced = Vec::new();
        for ((number, slot), fd) in (0..).zip(&mut this.stdio).zip(stdio) {
            *slot = fd.map(above_stdio).transpose().context(|| "cannot pass descriptors to the command")?;
            if let Some(fd) = slot {
                replaced.extend([number, fd.as_raw_fd()]);
                kept.push(number);
            }
        }
        for entry in fs::read_dir(TABLE).context(|| format!("cannot list {TABLE}"))? {
            let entry = entry.context(|| format!("cannot list {TABLE}"))?;
            let Some(number) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
            let Some(flags) = fork::inheritable_flags(number).filter(|_| !replaced.contains(&number)) else { continue };
            kept.push(number);
            if fs::metadata(entry.path()).is_ok_and(|metadata| metadata.is_dir()) {
                let path = fs::read_link(entry.path()).unwrap_or_default().into_os_string().into_vec();
                let flags = if flags & libc::O_PATH == 0 { OFlags::RDONLY } else { OFlags::PATH };
                this.directories.push(Directory { number, path: CString::new(path).unwrap_or_default(), flags });
            }
        }
        kept.sort_unstable();
        Ok(Self { kept, ..this })
    }

    /// Passes on nothing but stdio.
    pub fn keep_only_stdio(&mut self, own: &[BorrowedFd<'_>]) {
        self.kept.retain(|&number| number <= 2 || own.iter().any(|fd| fd.as_raw_fd() == number));
        self.directories.clear();
    }

    /// Installs stdio, and closes every descriptor that the step must not inherit. Runs in the launcher.
    pub fn apply(&self) -> nix::Result<()> {
        for (number, fd) in (0..).zip(&self.stdio) {
            if let Some(fd) = fd {
                fork::install(fd.as_fd(), number)?;
            }
        }
        fork::close_all_but(&self.kept);
        Ok(())
    }

    /// Runs in the command's process, inside the mounts.
    pub fn reopen_directories(&self) {
        for Directory { number, path, flags } in &self.directories {
            let reopened = rustix::fs::open(&**path, *flags | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
            if !reopened.is_ok_and(|fd| fork::install(fd.as_fd(), *number).is_ok()) {
                fork::close(*number);
            }
        }
    }
}

/// Moves `fd` above 2, so that installing a step's stdio cannot replace it. It can be that low only in a host that has
/// closed its own stdio.
pub fn above_stdio(fd: OwnedFd) -> rustix::io::Result<OwnedFd> {
    if fd.as_raw_fd() > 2 { Ok(fd) } else { rustix::io::fcntl_dupfd_cloexec(&fd, 3) }
}
