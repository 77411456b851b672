//! Records the failures after which the layer no longer holds what the steps wrote.

use std::io;
use std::sync::OnceLock;

use crate::error::{Error, Result};

pub const DISK_HINT: &str =
    "if the disk is full, free some space or move OVERLAY_RUN_STATE_DIR; then run the command again";

/// Keeps the first fault.
#[derive(Default)]
pub struct Faults(OnceLock<Fault>);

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
        let Some(fault) = self.0.get() else { return Ok(()) };
        let error = Error::failed(fault.message.clone()).with_hint(fault.hint);
        Err(match fault.errno {
            Some(errno) => error.with_source(io::Error::from_raw_os_error(errno)),
            None => error,
        })
    }

    pub fn record(&self, message: String, hint: &'static str, cause: Option<&io::Error>) {
        tracing::debug!("{message}");
        let _ = self.0.set(Fault { message, hint, errno: cause.and_then(io::Error::raw_os_error) });
    }
}
