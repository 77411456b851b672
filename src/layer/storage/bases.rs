//! Saves the original contents of files that the attempt replaces or deletes, for a later diff or merge.
//!
//! The first few are kept in memory. The rest are appended to one pack file, because few are ever read again. One file
//! is much cheaper to write, sync and remove than a file for each base.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;

use crate::change::{Content, RelPath};
use crate::sys::copy::start_writeback;

/// How many bytes are kept in memory, so that a small attempt needs no pack file.
const INLINE_BUDGET: u64 = 1 << 20;
/// How many bytes of deleted files are saved. The limit keeps the removal of a huge directory fast.
const DELETED_FILES_BUDGET: u64 = 32 << 20;
/// Writeback is started each time that the pack file has grown by this many bytes.
const WRITEBACK_EVERY: u64 = 4 << 20;

#[derive(Default)]
pub struct Bases(Mutex<State>);

#[derive(Default)]
struct State {
    inline: u64,
    of_deletions: u64,
    pack: Option<(RelPath, File)>,
    end: u64,
}

impl Bases {
    /// Adds `size` to the bytes saved of deleted files, and returns whether they still fit the budget.
    pub fn may_save_deletion(&self, size: u64) -> bool {
        let mut state = self.0.lock();
        state.of_deletions = state.of_deletions.saturating_add(size);
        state.of_deletions <= DELETED_FILES_BUDGET
    }

    /// Saves the bytes of one base. `new_pack` creates the pack file, the first time that it is needed.
    pub fn save(&self, bytes: Vec<u8>, new_pack: impl FnOnce() -> io::Result<(RelPath, File)>) -> io::Result<Content> {
        let (state, length) = (&mut *self.0.lock(), bytes.len() as u64);
        if state.inline + length <= INLINE_BUDGET {
            state.inline += length;
            return Ok(Content::inline(bytes));
        }
        let (name, file) = match state.pack.take() {
            Some(pack) => state.pack.insert(pack),
            None => state.pack.insert(new_pack()?),
        };
        let offset = state.end;
        file.write_all_at(&bytes, offset)?;
        state.end += length;
        if offset / WRITEBACK_EVERY < state.end / WRITEBACK_EVERY {
            start_writeback(file);
        }
        Ok(Content::Packed { file: name.clone(), offset, length })
    }
}
