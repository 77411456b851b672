//! Enforces `--max-size` and `--max-files`. A change that would exceed a limit fails with `ENOSPC`. The attempt is then
//! rejected, even if its steps ignore the error.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::io::Errno;

use crate::error::{Error, ErrorKind, Result};

/// How much the layers may hold.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// The most bytes. This counts the files that steps wrote, symlinks, xattrs, saved bases, and the versions
    /// that savepoints and earlier runs keep.
    pub size: Option<u64>,
    /// The most names. This counts everything that steps created or wrote, including directories.
    pub files: Option<u64>,
}

#[derive(Default)]
pub struct Quota {
    pub size: Gauge,
    pub files: Gauge,
}

/// One limit, and how much of it is in use.
#[derive(Default)]
pub struct Gauge {
    limit: Option<u64>,
    used: AtomicU64,
    passed: OnceLock<()>,
}

impl Quota {
    pub fn new(limits: Limits) -> Self {
        let gauge = |limit| Gauge { limit, ..Gauge::default() };
        Self { size: gauge(limits.size), files: gauge(limits.files) }
    }

    pub fn check(&self) -> Result<()> {
        let gauges = [(&self.size, "bytes", "--max-size"), (&self.files, "files", "--max-files")];
        let Some((gauge, unit, option)) = gauges.into_iter().find(|(gauge, ..)| gauge.passed.get().is_some()) else {
            return Ok(());
        };
        Err(Error::new(
            ErrorKind::Limit,
            format!("the attempt passed its limit of {} {unit}", gauge.limit.unwrap_or_default()),
        )
        .with_hint(format!("raise it with {option}")))
    }
}

impl Gauge {
    /// Fails unless there is room for `more`.
    pub fn admit(&self, more: u64) -> io::Result<()> {
        if more > 0 && self.limit.is_some_and(|limit| self.used().saturating_add(more) > limit) {
            let _ = self.passed.set(());
            return Err(Errno::NOSPC.into());
        }
        Ok(())
    }

    /// Like [`Self::admit`], but also counts `more` as used. It is never given back.
    pub fn spend(&self, more: u64) -> io::Result<()> {
        self.admit(more).map(|()| self.replace(0, more))
    }

    /// Changes the usage by the difference between `old` and `new`.
    pub fn replace(&self, old: u64, new: u64) {
        self.used.fetch_add(new.wrapping_sub(old), Relaxed);
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }
}
