//! The limits on a tree's undo records and on its trash.

use std::time::Duration;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// How much of a tree's history to keep. The newest undo record and the newest attempt in the trash are kept whatever
/// their size.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Retention {
    /// At most this many undo records. An older one stays if it holds the only copy of a file that was the user's.
    pub count: usize,
    /// No undo record older than this.
    pub age: Duration,
    /// At most this many bytes in all undo records.
    pub size: u64,
    /// No attempt in the trash for longer than this.
    pub trash_age: Duration,
    /// At most this many bytes in the trash, besides its newest attempt.
    pub trash_size: u64,
}

impl Default for Retention {
    fn default() -> Self {
        Self { count: 50, age: 30 * DAY, size: 2 << 30, trash_age: 7 * DAY, trash_size: 2 << 30 }
    }
}
