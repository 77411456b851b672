//! Counts the holders of each byte of the content files.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;

use crate::change::content::ranges::FileId;

/// Has only the files of which something is held.
#[derive(Default)]
pub struct Holders(HashMap<FileId, Counts>);

/// Each entry gives the count from its offset up to the next entry. Neighbours differ, and the last count is 0.
#[derive(Default)]
struct Counts(BTreeMap<u64, u32>);

impl Holders {
    /// Adds `change` to the count of each byte of `range`. Returns the parts that nobody holds afterwards.
    pub fn add(&mut self, file: FileId, range: Range<u64>, change: i32) -> Vec<Range<u64>> {
        if range.is_empty() {
            return Vec::new();
        }
        let counts = self.0.entry(file).or_default();
        let freed = counts.add(range, change);
        if counts.0.is_empty() {
            self.0.remove(&file);
        }
        freed
    }

    /// Whether each byte of `range` has exactly `count` holders.
    pub fn is_exactly(&self, file: FileId, range: &Range<u64>, count: u32) -> bool {
        let counts = self.of(file);
        counts.at(range.start) == count && counts.next_edge(range.start).is_none_or(|edge| edge >= range.end)
    }

    pub fn holds_any(&self, file: FileId) -> bool {
        self.0.contains_key(&file)
    }

    /// The gaps that overlap or touch `range`, each in its whole length. The last gap of a file ends at `u64::MAX`.
    pub fn gaps_around(&self, file: FileId, range: &Range<u64>) -> Vec<Range<u64>> {
        let counts = self.of(file);
        let first = counts.entry_at(range.start.saturating_sub(1)).map_or(0, |(start, _)| start);
        let starts = std::iter::successors(Some(first), |start| counts.next_edge(*start));
        let gaps = starts.take_while(|start| *start <= range.end).filter(|start| counts.at(*start) == 0);
        gaps.map(|start| start..counts.next_edge(start).unwrap_or(u64::MAX)).collect()
    }

    fn of(&self, file: FileId) -> &Counts {
        static NONE: Counts = Counts(BTreeMap::new());
        self.0.get(&file).unwrap_or(&NONE)
    }
}

impl Counts {
    fn add(&mut self, range: Range<u64>, change: i32) -> Vec<Range<u64>> {
        for edge in [range.start, range.end] {
            self.0.insert(edge, self.at(edge));
        }
        let (mut freed, mut end) = (Vec::new(), range.end);
        for (start, count) in self.0.range_mut(range.clone()).rev() {
            *count = count.saturating_add_signed(change);
            freed.extend((*count == 0).then_some(*start..end));
            end = *start;
        }
        for edge in [range.start, range.end] {
            if self.at(edge) == edge.checked_sub(1).map_or(0, |before| self.at(before)) {
                self.0.remove(&edge);
            }
        }
        freed
    }

    fn at(&self, offset: u64) -> u32 {
        self.entry_at(offset).map_or(0, |(_, count)| count)
    }

    fn entry_at(&self, offset: u64) -> Option<(u64, u32)> {
        self.0.range(..=offset).next_back().map(|(start, count)| (*start, *count))
    }

    fn next_edge(&self, after: u64) -> Option<u64> {
        self.0.range(after.checked_add(1)?..).next().map(|(edge, _)| *edge)
    }
}
