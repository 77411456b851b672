//! Starts and owns the processes of an attempt.
//!
//! ```text
//! the host               serves the mounts from outside their namespace
//! ├─ keeper              makes the namespaces and mounts; aborts the mounts when the host is done, or dead
//! ├─ proxies             make the host's calls that can wait on its own mounts
//! └─ launcher            one for each step: joins those namespaces, and ends the step if the supervisor is killed
//!    └─ supervisor       reaps, signals and reports; ends the step if the launcher is killed
//!       └─ the command
//! ```
//!
//! A step has the host's process ids, and both the launcher and the supervisor are subreapers. In a sandbox the
//! supervisor is instead the init of the step's own PID namespace. Where there can be
//! no namespace at all, `elsewhere` takes the keeper's place.
//!
//! The host may have many threads, so the code that runs in forked processes (`keeper`, `launcher`, `supervisor`,
//! `descendants`, a proxy, `Mounter`, `Program::exec`, `Channel`, and the sandbox's `Builder` and `Cell`) never allocates, locks
//! or logs. It works from data prepared before the fork, and reports a failure as a stage and an errno, which the host
//! puts into words.

mod child;
mod control;
mod elsewhere;
mod helper_pool;
mod mount_holder;
mod namespace;
mod sandbox;
mod step;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

pub use control::{Control, SignalGuard, forward_signals};
pub use elsewhere::{Elsewhere, sweep_sites, try_landlock};
pub use helper_pool::{Answer, Proxy};
pub use namespace::{Namespace, check_kernel, try_device, try_user_namespace};
pub use sandbox::{Place, Walls};
pub use step::launcher::try_fresh_proc;

/// Where to mount.
#[derive(Clone, Debug)]
pub struct MountPlan {
    /// Directories, none inside another.
    pub points: Vec<PathBuf>,
    /// Shown as the source in `mountinfo`, beside the type `fuse.overlay-run`.
    pub source: String,
}

/// What to run as a step. The umask, resource limits, ignored signals, signal mask and inheritable descriptors are
/// those of the calling thread.
#[derive(Debug)]
pub struct Launch {
    pub argv: Vec<OsString>,
    /// The whole environment. Its `PATH` is searched, inside the mounts, as by `execvp`.
    pub env: Vec<(OsString, OsString)>,
    pub cwd: PathBuf,
    /// `None` inherits.
    pub stdio: [Option<OwnedFd>; 3],
    pub timeout: Option<Duration>,
    /// Whether the step shares the caller's process group and terminal. If not, it has a session of its own.
    pub foreground: bool,
}

/// How a step ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(i32),
    Signal(i32),
    TimedOut,
}
