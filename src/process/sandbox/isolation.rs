//! Sets up a sandbox's IPC, UTS and network namespaces and its `/proc`, in its init.

use std::ffi::CStr;

use nix::sched::{CloneFlags, unshare};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountFlags, mount, mount_bind, mount_remount};

use crate::process::child::failure::{At, Failure, Stage};
use crate::process::child::stack_string::StackString;
use crate::sys::isolation;

/// How many processes and threads a step may have at once.
pub const MAX_PROCESSES: u64 = 8192;

/// Files in `/proc` that tell uid 0 about the host, even without capabilities. Each is covered with `/dev/null`.
const MASKED_PROC_FILES: [&CStr; 6] = [
    c"/proc/keys",
    c"/proc/kpagecgroup",
    c"/proc/kpagecount",
    c"/proc/kpageflags",
    c"/proc/timer_list",
    c"/proc/vmallocinfo",
];

/// The namespaces that an init sets up.
#[derive(Clone, Copy)]
pub struct Isolation {
    /// Whether steps use the host's network.
    pub net: bool,
    /// Whether init has joined the network namespace of a proxy, and so needs none of its own.
    pub has_proxy: bool,
    /// Whether the commands of a live attempt share these namespaces.
    pub is_shared: bool,
    /// Root is exempt from `RLIMIT_NPROC`, so its namespace is given only so many process ids.
    limits_pids: bool,
}

impl Isolation {
    pub fn new(net: bool, is_shared: bool) -> Self {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        Self {
            net,
            has_proxy: false,
            is_shared,
            limits_pids: rustix::process::getuid().is_root() && has_own_pid_max(&release),
        }
    }

    pub fn shared(self) -> Self {
        Self { is_shared: true, ..self }
    }

    /// Runs in init, which has its own PID and mount namespaces.
    pub fn set_up(self) -> Result<(), Failure> {
        unshare(CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWUTS).at(Stage::Isolate)?;
        if !self.net && !self.has_proxy {
            unshare(CloneFlags::CLONE_NEWNET).and_then(|()| isolation::bring_up_loopback()).at(Stage::Network)?;
        }
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        // Landlock keeps one command from tracing another, so `hidepid` would hide them from each other.
        mount(c"proc", c"/proc", c"proc", flags, (!self.is_shared).then_some(c"hidepid=ptraceable")).at(Stage::Proc)?;
        if self.limits_pids {
            limit_pids().at(Stage::ProcessLimit)?;
        }
        // Uid 0 needs no capability to write to most of /proc/sys.
        mount_remount(c"/proc", flags | MountFlags::BIND | MountFlags::RDONLY, c"").at(Stage::Proc)?;
        for path in MASKED_PROC_FILES {
            match mount_bind(c"/dev/null", path) {
                Err(rustix::io::Errno::NOENT) => {}
                result => result.at(Stage::Proc)?,
            }
        }
        Ok(())
    }
}

/// Whether each PID namespace has its own `pid_max`. In an older kernel, writing it would change the whole machine's.
fn has_own_pid_max(release: &str) -> bool {
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    (numbers.next(), numbers.next()) >= (Some(6u32), Some(14))
}

fn limit_pids() -> rustix::io::Result<()> {
    let file = rustix::fs::open(c"/proc/sys/kernel/pid_max", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, StackString::new(format_args!("{MAX_PROCESSES}")).as_c_str().to_bytes()).map(drop)
}

#[cfg(test)]
mod tests {
    #[test]
    fn pid_max_is_written_only_where_it_belongs_to_the_namespace() {
        for release in ["6.14.0-1-amd64", "6.14-rc2", "7.0.1", "10.1"] {
            assert!(super::has_own_pid_max(release), "{release}");
        }
        for release in ["6.13.12", "6.8.0-60-generic", "5.15.0", "6", "", "v7.1"] {
            assert!(!super::has_own_pid_max(release), "{release}");
        }
    }
}
