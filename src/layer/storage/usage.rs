//! Works out how much of the size limit one file takes.
//!
//! Each byte counts once. What a file shares with its version in a savepoint or an earlier run was counted there.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::change::content::checksum::BLOCK;

/// What an edit does to the bytes of a file.
pub struct Extent {
    /// How many of the existing bytes it keeps, at most.
    pub keep: u64,
    /// The highest offset that it reaches.
    pub end: u64,
    pub written: Range<u64>,
}

#[derive(Default)]
pub struct Usage {
    /// The file's size, or more if space was allocated past its end.
    reach: u64,
    /// How many bytes at its start came from the earlier version.
    inherited: u64,
    /// Which blocks of those were overwritten since.
    overwritten: BTreeSet<u64>,
}

impl Usage {
    /// For a file that shares all its `size` bytes.
    pub fn inherited(size: u64) -> Self {
        Self { reach: size, inherited: size, overwritten: BTreeSet::new() }
    }

    pub fn bytes(&self) -> u64 {
        cost(self.reach, self.inherited, self.overwritten.len())
    }

    /// What [`Self::bytes`] would be after `edit`.
    pub fn bytes_after(&self, edit: &Extent) -> u64 {
        let cut = self.overwritten.range(edit.keep.div_ceil(BLOCK)..).count();
        let added = self.blocks_written(edit).filter(|block| !self.overwritten.contains(block)).count();
        let reach = self.reach.min(edit.keep).max(edit.end);
        cost(reach, self.inherited.min(edit.keep), self.overwritten.len() - cut + added)
    }

    pub fn apply(&mut self, edit: &Extent) {
        self.overwritten.extend(self.blocks_written(edit));
        if edit.keep < self.inherited {
            self.overwritten.split_off(&edit.keep.div_ceil(BLOCK));
        }
        (self.reach, self.inherited) = (self.reach.min(edit.keep).max(edit.end), self.inherited.min(edit.keep));
    }

    /// The inherited blocks that `edit` overwrites. An append sends the last block again, which does not count.
    fn blocks_written(&self, Extent { written, keep, .. }: &Extent) -> Range<u64> {
        let inherited = self.inherited.min(*keep);
        let end = if written.end > inherited { inherited / BLOCK } else { written.end.div_ceil(BLOCK) };
        written.start / BLOCK..end
    }
}

fn cost(reach: u64, inherited: u64, overwritten_blocks: usize) -> u64 {
    reach - inherited + inherited.min(overwritten_blocks as u64 * BLOCK)
}
