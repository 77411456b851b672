//! Counts the holders of each byte of the content files.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::change::content::ranges::FileId;

/// Each entry gives the count from its offset up to the next entry. Neighbours differ, and a file's last count is 0.
#[derive(Default)]
pub struct Holders(BTreeMap<(FileId, u64), u32>);

impl Holders {
    /// Adds `change` to the count of each byte of `range`. Returns the parts that nobody holds afterwards.
    pub fn add(&mut self, file: FileId, range: Range<u64>, change: i32) -> Vec<Range<u64>> {
        if range.is_empty() {
            return Vec::new();
        }
        for edge in [range.start, range.end] {
            self.0.insert((file, edge), self.at(file, edge));
        }
        let (mut freed, mut end) = (Vec::new(), range.end);
        for ((_, start), count) in self.0.range_mut((file, range.start)..(file, range.end)).rev() {
            *count = count.saturating_add_signed(change);
            freed.extend((*count == 0).then_some(*start..end));
            end = *start;
        }
        for edge in [range.start, range.end] {
            if self.at(file, edge) == edge.checked_sub(1).map_or(0, |before| self.at(file, before)) {
                self.0.remove(&(file, edge));
            }
        }
        freed
    }

    /// Whether each byte of `range` has exactly `count` holders.
    pub fn is_exactly(&self, file: FileId, range: &Range<u64>, count: u32) -> bool {
        self.at(file, range.start) == count && self.next_edge(file, range.start).is_none_or(|edge| edge >= range.end)
    }

    pub fn holds_any(&self, file: FileId) -> bool {
        self.0.range((file, 0)..=(file, u64::MAX)).next().is_some()
    }

    /// The gaps that overlap or touch `range`, each in its whole length. The last gap of a file ends at `u64::MAX`.
    pub fn gaps_around(&self, file: FileId, range: &Range<u64>) -> Vec<Range<u64>> {
        let first = self.entry_at(file, range.start.saturating_sub(1)).map_or(0, |(start, _)| start);
        let starts = std::iter::successors(Some(first), |start| self.next_edge(file, *start));
        let gaps = starts.take_while(|start| *start <= range.end).filter(|start| self.at(file, *start) == 0);
        gaps.map(|start| start..self.next_edge(file, start).unwrap_or(u64::MAX)).collect()
    }

    fn at(&self, file: FileId, offset: u64) -> u32 {
        self.entry_at(file, offset).map_or(0, |(_, count)| count)
    }

    fn entry_at(&self, file: FileId, offset: u64) -> Option<(u64, u32)> {
        self.0.range((file, 0)..=(file, offset)).next_back().map(|((_, start), count)| (*start, *count))
    }

    fn next_edge(&self, file: FileId, after: u64) -> Option<u64> {
        self.0.range((file, after.checked_add(1)?)..=(file, u64::MAX)).next().map(|((_, edge), _)| *edge)
    }
}
