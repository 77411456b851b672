//! Signals and reaps every process of a step. Runs in the forked process that is the ancestor of them all.

use std::ffi::CStr;
use std::mem::MaybeUninit;

use rustix::fs::{Mode, OFlags, RawDir};
use rustix::io::Errno;
use rustix::process::{Pid, getpid, set_child_subreaper};

use crate::process::child::stack_string::StackString;
use crate::sys::{fork, signal};

/// Bounds a walk up the process tree, which changes while it is being read.
const MAX_DEPTH: usize = 4096;

#[derive(Clone, Copy)]
pub struct Descendants {
    /// Whether this is the init of a PID namespace, so that `kill(-1)` reaches them. If not, they are found through
    /// `/proc`.
    is_namespace_init: bool,
}

impl Descendants {
    /// `None` unless this is PID 1, the only process for which "everyone else" means its descendants.
    pub fn of_init() -> Option<Self> {
        getpid().is_init().then_some(Self { is_namespace_init: true })
    }

    pub fn of_subreaper() -> rustix::io::Result<Self> {
        // The numbers in another PID namespace's /proc would name the wrong processes.
        let mut link = [0; 16];
        let length = rustix::fs::readlinkat_raw(rustix::fs::CWD, c"/proc/self", &mut link[..]).unwrap_or(0);
        if link.get(..length).and_then(parse_pid) != Some(getpid()) {
            return Err(Errno::NOENT);
        }
        // The kernel takes any pid here as "true".
        set_child_subreaper(Some(getpid()))?;
        Ok(Self { is_namespace_init: false })
    }

    /// Whether the kernel ends them all when this process dies.
    pub fn die_with_this_process(self) -> bool {
        self.is_namespace_init
    }

    pub fn signal(self, number: i32) {
        if self.is_namespace_init {
            return signal::send_to_all(number);
        }
        let Ok(proc) = rustix::fs::open(c"/proc", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()) else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut entries = RawDir::new(proc, &mut buffer);
        let us = getpid();
        while let Some(Ok(entry)) = entries.next() {
            let Some(pid) = parse_pid(entry.file_name().to_bytes()) else { continue };
            if descends_from(us, pid) {
                signal::send(pid, number);
            }
        }
    }

    /// Asks them all to end, even those that are stopped.
    pub fn terminate(self) {
        self.signal(libc::SIGTERM);
        self.signal(libc::SIGCONT);
    }

    /// Kills and reaps them all, and calls `reaped` with each one's wait status. A process that is forked during a pass
    /// is reparented to us when its parent dies, and the next pass finds it.
    pub fn kill_and_reap(self, mut reaped: impl FnMut(Pid, i32)) {
        let mut flags = libc::WNOHANG;
        while let Ok(ended) = fork::wait_any(flags) {
            flags = match ended {
                Some((pid, status)) => {
                    reaped(pid, status);
                    libc::WNOHANG
                }
                None => {
                    self.signal(libc::SIGKILL);
                    0
                }
            };
        }
    }
}

pub fn descends_from(ancestor: Pid, pid: Pid) -> bool {
    std::iter::successors(parent(pid), |&pid| parent(pid)).take(MAX_DEPTH).any(|pid| pid == ancestor)
}

fn parent(pid: Pid) -> Option<Pid> {
    let mut buffer = [0; 256];
    let stat = read(StackString::new(format_args!("/proc/{pid}/stat")).as_c_str(), &mut buffer)?;
    // "pid (name) state ppid ...", where the name may hold anything.
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    after_name.split(|&byte| byte == b' ').nth(2).and_then(parse_pid)
}

fn read<'a>(path: &CStr, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let file = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let length = rustix::io::read(file, &mut *buffer).ok()?;
    buffer.get(..length)
}

fn parse_pid(digits: &[u8]) -> Option<Pid> {
    str::from_utf8(digits).ok()?.parse().ok().filter(|&pid| pid > 0).and_then(Pid::from_raw)
}
