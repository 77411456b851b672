//! The store for an attempt's file contents, which all its layers share. Small files are kept in memory, and the rest
//! in content files.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::bases::Bases;
use super::descriptors::FileKey;
use super::faults::Faults;
use super::files::ContentFiles;
use super::quota::{Limits, Quota};
use super::version::Placement;
use crate::change::Content;
use crate::change::content::checksum::BLOCK;
use crate::error::Result;
use crate::sys::dir::Dir;

/// The largest file that is held in memory.
const MAX_IN_MEMORY_FILE: u64 = 256 * 1024;
/// The most memory that small files take together.
const MEMORY_BUDGET: u64 = 64 * 1024 * 1024;

/// The store for an attempt's file contents.
pub struct Contents {
    pub(super) placement: Arc<Placement>,
    pub(super) in_memory: AtomicU64,
    pub(in crate::layer) bases: Bases,
    pub(in crate::layer) faults: Faults,
    pub(in crate::layer) quota: Quota,
}

impl Contents {
    /// Files go in `dir`, numbered from `first_number`.
    pub fn new(dir: Dir, first_number: u64, limits: Limits) -> Arc<Self> {
        let (in_memory, bases, faults) = Default::default();
        let placement = Placement::new(ContentFiles::new(dir, first_number));
        Arc::new(Self { placement, in_memory, bases, faults, quota: Quota::new(limits) })
    }

    pub fn dir(&self) -> &Dir {
        &self.files().dir
    }

    pub(super) fn files(&self) -> &Arc<ContentFiles> {
        &self.placement.files
    }

    /// Counts bytes that were stored before the layers were made against the size limit. They are never freed.
    pub fn count_stored(&self, bytes: u64) {
        self.quota.size.replace(0, bytes);
    }

    /// About how much room the content files take. Each is taken to waste a whole block.
    pub fn estimated_room(&self) -> u64 {
        self.quota.size.used().saturating_add(self.files_made().saturating_mul(BLOCK))
    }

    pub fn files_made(&self) -> u64 {
        self.quota.files.used()
    }

    /// Fails if a write was lost or a limit was exceeded. The layer then no longer holds what the steps wrote.
    pub fn check(&self) -> Result<()> {
        self.quota.check()?;
        self.faults.check()
    }

    /// Makes every later [`Self::check`] fail with `message`, and marks the whole attempt as damaged.
    pub fn record_fault(&self, message: String) {
        self.faults.record_anywhere(message, None);
    }

    /// Like [`Self::record_fault`], for a `message` that describes `cause`.
    pub fn record_io_fault(&self, message: String, cause: &io::Error) {
        self.faults.record_anywhere(message, Some(cause));
    }

    /// Returns the cached descriptor for `key`, or else calls `open` and caches the result.
    pub fn descriptor(&self, key: FileKey, open: impl FnOnce() -> io::Result<File>) -> io::Result<Arc<File>> {
        self.files().descriptors.get_or_open(key, open)
    }

    /// Saves the bytes of a base, for a later diff or merge.
    pub(in crate::layer) fn save_base(&self, bytes: Vec<u8>) -> io::Result<Content> {
        self.bases.save(bytes, &self.placement)
    }

    /// Notes that the attempt had earlier runs. Later ones store next to nothing inline, which keeps the log short.
    pub(in crate::layer) fn continue_attempt(&self) {
        self.placement.end_inline_budget();
    }

    /// Sends all later writes to new ranges and files. Call this if they can outlast the attempt's lock.
    pub fn freeze(&self) {
        self.files().freeze();
    }

    /// Whether a file of `size` bytes may be in memory, if that takes `growth` more.
    pub(super) fn has_room(&self, size: u64, growth: u64) -> bool {
        size <= MAX_IN_MEMORY_FILE && (growth == 0 || self.in_memory.load(Relaxed) + growth <= MEMORY_BUDGET)
    }
}
