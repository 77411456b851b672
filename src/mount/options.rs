//! What a mount needs to know about the tree and the attempt.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crate::git::Layout;
use crate::layer::Limits;
use crate::sandbox::{Sandbox, TrafficLog};
use crate::store::Store;

pub struct MountOptions<'a> {
    pub layout: &'a Layout,
    pub store: &'a Store,
    /// The directory in which steps start. The sandbox's relative paths are relative to it.
    pub start: &'a Path,
    pub sandbox: Option<&'a Sandbox>,
    /// Whether the sandbox has the attempt's kept home, if it keeps one. Otherwise it has a fresh one.
    pub has_kept_home: bool,
    /// Counts the connections through the sandbox's proxy.
    pub traffic: &'a Arc<TrafficLog>,
    pub limits: Limits,
    /// How much of the size limit is taken before any step runs.
    pub stored_bytes: u64,
    /// Mount at a private path through `fusermount3`, instead of over the roots.
    pub elsewhere: bool,
    /// Steps keep `GIT_DIR` and the related variables.
    pub keep_git_env: bool,
    /// Also mount the tree at this directory, in the host's own namespace.
    pub visible_at: Option<&'a Path>,
    /// Take a savepoint before the kept changes are applied.
    pub marks_start: bool,
    /// Use the tree's warm mount if possible, and leave it for this long afterwards.
    pub warm: Option<Duration>,
}
