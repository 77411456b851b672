//! Starts and owns the processes of an attempt. "The host" is the process that calls this library.
//!
//! ```text
//! the host               serves the mounts from outside their namespace
//! ├─ mount holder        makes the namespaces and mounts; aborts the mounts when the host is done, or dead
//! ├─ helpers             make the host's calls that can block on its own mounts
//! └─ launcher            one for each step: joins those namespaces, and ends the step if the supervisor is killed
//!    └─ supervisor       reaps, signals and reports; ends the step if the launcher is killed
//!       └─ the command
//! ```
//!
//! A step runs in the host's PID namespace, and both the launcher and the supervisor are subreapers. In a sandbox the
//! supervisor is instead the init of the step's own PID namespace. Where no namespace is allowed at all, `elsewhere`
//! takes the mount holder's place.
//!
//! In a live attempt the host is the server, and each client forks its own launcher through an [`Entrance`]. The
//! supervisor then outlives its command for as long as any process of it does, and the server ends those through a
//! [`Lifeline`]. In a sandbox, one init serves all commands.
//!
//! The host may have many threads, so code that runs in a forked child must never allocate, lock or log. That covers
//! each `run_in_child`, the helpers, `Program::exec`, and all that they call. A child works from data prepared before
//! the fork. It reports a failure as a stage and an errno, which the host turns into a message.

mod child;
mod control;
mod elsewhere;
mod entrance;
mod helper_pool;
mod launch;
mod lifeline;
mod mount_holder;
mod mount_plan;
mod namespace;
pub mod own_program;
mod probe;
mod sandbox;
mod step;
#[cfg(test)]
mod tests;

pub use control::{Control, SignalGuard, forward_signals};
pub use elsewhere::{Elsewhere, VisibleMount, sweep_mount_dirs, try_landlock, unmount_if_dead};
pub use entrance::{Entrance, EntrancePlan};
pub use helper_pool::{HelperPool, HelperResult, Syncer, mark_dirs};
pub use launch::{Exit, Launch};
pub use lifeline::Lifeline;
pub use mount_plan::MountPlan;
pub use namespace::{DetachedMounts, EndingNamespace, Namespace};
pub use probe::{check_kernel, try_device, try_fresh_proc, try_user_namespace};
pub use sandbox::{Confinement, Place};
