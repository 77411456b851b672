//! What to run as a step, and how it ended.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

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

impl Launch {
    /// Adds `variables`, each in place of any that has its name.
    pub fn set_variables(&mut self, variables: Vec<(OsString, OsString)>) {
        self.env.retain(|(name, _)| variables.iter().all(|(new, _)| new != name));
        self.env.extend(variables);
    }
}

/// How a step ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
    TimedOut,
}
