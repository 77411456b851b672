//! Records the failures after which the layer no longer holds what the steps wrote.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::error::{Error, Result};

pub const DISK_HINT: &str =
    "if the disk is full, free some space or move OVERLAY_RUN_STATE_DIR; then run the command again";

/// Keeps the first fault.
#[derive(Default)]
pub struct Faults {
    first: OnceLock<Fault>,
    may_affect_any_path: AtomicBool,
}

/// A failure that stops the attempt from committing.
struct Fault {
    message: String,
    hint: &'static str,
    /// The cause. It is kept as a number because every check returns it, and an [`io::Error`] cannot be cloned.
    errno: Option<i32>,
}

impl Faults {
    /// Fails if a fault was recorded.
    pub fn check(&self) -> Result<()> {
        let Some(fault) = self.first.get() else { return Ok(()) };
        let error = Error::failed(fault.message.clone()).with_hint(fault.hint);
        Err(match fault.errno {
            Some(errno) => error.with_source(io::Error::from_raw_os_error(errno)),
            None => error,
        })
    }

    /// Whether there was a fault whose damage is not marked on paths.
    pub fn may_affect_any_path(&self) -> bool {
        self.may_affect_any_path.load(Relaxed)
    }

    /// Records a fault that cannot be tied to paths.
    pub fn record_anywhere(&self, message: String, cause: Option<&io::Error>) {
        self.may_affect_any_path.store(true, Relaxed);
        self.record(message, DISK_HINT, cause);
    }

    /// Records a fault whose damage the caller marks.
    pub fn record(&self, message: String, hint: &'static str, cause: Option<&io::Error>) {
        tracing::debug!("{message}");
        let _ = self.first.set(Fault { message, hint, errno: cause.and_then(io::Error::raw_os_error) });
    }
}
