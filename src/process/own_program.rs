//! Knows whether this process's executable can act as overlay-run's server.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static CAN_SERVE: AtomicBool = AtomicBool::new(false);

pub fn note_that_it_can_serve() {
    CAN_SERVE.store(true, Relaxed);
}

pub fn can_serve() -> bool {
    CAN_SERVE.load(Relaxed)
}

/// The executable, if it can serve. A sandbox shows it, so that a step can take a checkpoint with it.
pub fn path() -> Option<PathBuf> {
    can_serve().then(std::env::current_exe)?.ok()
}
