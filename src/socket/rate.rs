//! A token bucket, which bounds the work that a sandbox can ask for.

use std::time::{Duration, Instant};

/// A connection takes one token, and so does each packet. That allows 10 checkpoints a second, after a burst of 20.
const INTERVAL: Duration = Duration::from_millis(50);
const BURST: u32 = 40;

pub struct Rate {
    /// When the bucket will be full again.
    full_at: Instant,
}

impl Rate {
    pub fn new() -> Self {
        Self { full_at: Instant::now() }
    }

    /// How long it is until there is a token. `None` if there is one.
    pub fn wait(&self) -> Option<Duration> {
        self.full_at.saturating_duration_since(Instant::now()).checked_sub(INTERVAL * BURST)
    }

    pub fn take(&mut self) {
        self.full_at = self.full_at.max(Instant::now()) + INTERVAL;
    }
}
