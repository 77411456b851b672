//! The options with which an attempt is begun.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::layer::Limits;
use crate::process::Control;
use crate::sandbox::Sandbox;

/// How to begin an attempt.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct AttemptOptions {
    /// Its name. If the tree has a kept attempt of this name, that one is continued.
    pub name: Option<String>,
    /// Cover these directories too: capture, roll back and commit their changes with the tree's. Each is absolute, or
    /// relative to the directory from which the tree was found. A kept attempt goes on covering them.
    pub cover: Vec<PathBuf>,
    /// Lets another thread interrupt its steps.
    pub control: Control,
    /// Leave `GIT_DIR` and the related variables in the steps' environment.
    pub keep_git_env: bool,
    /// Let git ask for credentials on the terminal, and start an editor or a pager.
    pub allow_prompts: bool,
    /// The limit for each of our own git calls, where it is shorter than their usual one.
    pub git_timeout: Option<Duration>,
    /// Run every step in a sandbox. An attempt that was once sandboxed stays sandboxed when it is continued, with the
    /// options of its earlier runs besides these. Of a variable, only the name is remembered.
    pub sandbox: Option<Sandbox>,
    /// For hosts without user namespaces: mount at a private path through `fusermount3`, run steps there, and have
    /// Landlock refuse their writes to the real roots. It cannot be used with a sandbox.
    pub elsewhere: bool,
    /// Reject the attempt if its steps write more bytes than this. In a sandbox the default is 32 GiB.
    pub max_size: Option<u64>,
    /// Reject the attempt if its steps make or write more files than this. In a sandbox the default is 1,000,000.
    pub max_files: Option<u64>,
    /// If the attempt is rolled back, delete it at once and leave no entry in the history. By default it goes to the
    /// trash, from which it can be restored.
    pub no_trash: bool,
    /// If this process dies before the attempt has ended, keep the attempt. By default it then counts as rolled back.
    pub keep_if_interrupted: bool,
    /// Use the tree's warm mount, and leave it idle for this long afterwards, so that the next attempt finds the kernel's
    /// caches full. If it cannot serve this attempt, the attempt starts cold. A live attempt ignores this.
    ///
    /// A server holds the idle mount. That is this program if it has called [`crate::serve_if_requested`], and otherwise
    /// the `overlay-run` on `PATH`. `docs/warm.md` lists the outside edits that a warm mount can miss.
    pub warm: Option<Duration>,
    /// Called during a commit with the amount of work done and the total.
    pub progress: Option<Arc<dyn Fn(u64, u64) + Send + Sync>>,
}

impl AttemptOptions {
    pub(super) fn limits(&self) -> Limits {
        let in_sandbox = |limit| self.sandbox.as_ref().map(|_| limit);
        Limits { size: self.max_size.or(in_sandbox(32 << 30)), files: self.max_files.or(in_sandbox(1_000_000)) }
    }
}
