//! Saves the original contents of files that the attempt replaces or deletes, for a later diff or merge.
//!
//! They go in the pack, because few are ever read again. One file is much cheaper to write, sync and remove than a file
//! for each base.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::version::Placement;
use crate::change::Content;
use crate::change::content::checksum;
use crate::change::content::ranges::{Piece, Place, read_pieces};

/// How many bytes of deleted files are saved. The limit keeps the removal of a huge directory fast.
const DELETED_FILES_BUDGET: u64 = 32 << 20;

#[derive(Default)]
pub struct Bases {
    of_deletions: AtomicU64,
    /// The packed bases by checksum, so that a retry does not save them again.
    packed: Mutex<HashMap<u64, Place>>,
}

impl Bases {
    /// Adds `size` to the bytes saved of deleted files, and returns whether they still fit the budget.
    pub fn may_save_deletion(&self, size: u64) -> bool {
        self.of_deletions.fetch_add(size, Relaxed).saturating_add(size) <= DELETED_FILES_BUDGET
    }

    /// Saves the bytes of one base.
    pub fn save(&self, bytes: Vec<u8>, placement: &Placement) -> io::Result<Content> {
        let (length, checksum) = (bytes.len() as u64, checksum::of_blocks(0, &bytes));
        let read = |place| read_pieces([(0, Piece { length, place: Some(place) })], |id| placement.files.readable(id));
        let saved = self.packed.lock().get(&checksum).copied();
        let Place { file, offset } = match saved.filter(|place| read(*place).is_ok_and(|saved| saved == bytes)) {
            Some(place) if length > 0 => place,
            _ if placement.takes_inline(length) => return Ok(Content::inline(bytes)),
            _ => placement.files.pack_for_good(&bytes)?,
        };
        self.packed.lock().insert(checksum, Place { file, offset });
        Ok(Content::Range { file: file.name(), offset, length, checksum })
    }
}
