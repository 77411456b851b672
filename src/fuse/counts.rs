//! Counts the requests served, by kind. Each request is a round trip, so the counts show where a slow run spent its
//! time.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

macro_rules! requests {
    ($($kind:ident)*) => {
        /// A kind of request.
        #[derive(Clone, Copy, Debug)]
        pub enum Op { $($kind),* }

        const ALL: &[Op] = &[$(Op::$kind),*];
    };
}

requests!(Lookup Forget Getattr Setattr Readlink Create Mkdir Symlink Link Unlink Rmdir Rename Read Write Readdir
    Statfs Getxattr Setxattr Fallocate Lseek);

/// Counters for all of an attempt's mounts.
#[derive(Debug, Default)]
pub struct Counts([AtomicU64; ALL.len()]);

impl Counts {
    pub(super) fn add(&self, op: Op) {
        self.0[op as usize].fetch_add(1, Relaxed);
    }

    /// The kinds that occurred, in lower case, with their counts.
    pub fn by_kind(&self) -> impl Iterator<Item = (String, u64)> {
        let counts = ALL.iter().map(|&op| (format!("{op:?}").to_lowercase(), self.0[op as usize].load(Relaxed)));
        counts.filter(|(_, count)| *count > 0)
    }
}
