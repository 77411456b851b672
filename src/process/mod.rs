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
//! `descendants`, a proxy, `Mounter`, `Program::exec`, `Channel`, and the sandbox's `Builder` and `Confiner`) never allocates, locks
//! or logs. It works from data prepared before the fork, and reports a failure as a stage and an errno, which the host
//! puts into words.

mod child;
mod control;
mod elsewhere;
mod helper_pool;
mod launch;
mod mount_holder;
mod mount_plan;
mod namespace;
mod probe;
mod sandbox;
mod step;
#[cfg(test)]
mod tests;

pub use control::{Control, SignalGuard, forward_signals};
pub use elsewhere::{Elsewhere, sweep_mount_dirs as sweep_sites, try_landlock};
pub use helper_pool::{HelperPool as Proxy, HelperResult as Answer};
pub use launch::{Exit, Launch};
pub use mount_plan::MountPlan;
pub use namespace::Namespace;
pub use probe::{check_kernel, try_device, try_fresh_proc, try_user_namespace};
pub use sandbox::{Confinement as Walls, Place};
