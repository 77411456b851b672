//! Divides the edit of a text file into hunks, and makes the text that has only some of them.
//!
//! Lines are bytes, and keep their ends. So CRLF, a missing final newline and any encoding come through unchanged.

use std::ops::Range;

use git2::{DiffOptions, Patch};

/// How many unchanged lines are shown on each side of a hunk.
const CONTEXT: usize = 3;

#[derive(Debug)]
pub struct TextEdit {
    old: Vec<u8>,
    new: Vec<u8>,
    /// The lines that each removes and adds, from 0. At least one unchanged line lies between two.
    hunks: Vec<(Range<usize>, Range<usize>)>,
}

impl TextEdit {
    /// `None` if either side is binary, or if they are equal.
    pub fn new(old: Vec<u8>, new: Vec<u8>) -> Option<Self> {
        if old.contains(&0) || new.contains(&0) {
            return None;
        }
        let mut options = DiffOptions::new();
        options.context_lines(0).interhunk_lines(0).force_text(true).indent_heuristic(true);
        let patch = Patch::from_buffers(&old, None, &new, None, Some(&mut options)).ok()?;
        // An empty side is numbered by the line before it.
        let lines = |start: u32, count: u32| {
            let first = (start - u32::from(count > 0)) as usize;
            first..first + count as usize
        };
        let hunk = |index| {
            let (hunk, _) = patch.hunk(index).ok()?;
            Some((lines(hunk.old_start(), hunk.old_lines()), lines(hunk.new_start(), hunk.new_lines())))
        };
        let hunks: Vec<_> = (0..patch.num_hunks()).map(hunk).collect::<Option<_>>()?;
        drop(patch);
        // What lands is built from these ranges, so they must account for every byte.
        Some(Self { old, new, hunks }).filter(|edit| !edit.hunks.is_empty() && edit.with(|_| true) == edit.new)
    }

    /// Each hunk in the form of a unified diff.
    pub fn patches(&self) -> Vec<Vec<u8>> {
        let (old, new) = (lines(&self.old), lines(&self.new));
        let patch = |(index, (removed, added)): (usize, &(Range<usize>, Range<usize>))| {
            let previous_end = index.checked_sub(1).map_or(0, |previous| self.hunks[previous].0.end);
            let next_start = self.hunks.get(index + 1).map_or(old.len(), |(next, _)| next.start);
            let before = removed.start.saturating_sub(CONTEXT).max(previous_end)..removed.start;
            let after = removed.end..next_start.min(removed.end + CONTEXT);
            let span = |own: &Range<usize>| {
                let count = before.len() + own.len() + after.len();
                format!("{},{count}", own.start.saturating_sub(before.len()) + usize::from(count > 0))
            };
            let mut text = format!("@@ -{} +{} @@\n", span(removed), span(added)).into_bytes();
            for (mark, side, range) in
                [(b" ", &old, &before), (b"-", &old, removed), (b"+", &new, added), (b" ", &old, &after)]
            {
                for line in side.get(range.clone()).unwrap_or_default() {
                    let end: &[u8] = if line.ends_with(b"\n") { b"" } else { b"\n\\ No newline at end of file\n" };
                    text.extend([mark, *line, end].concat());
                }
            }
            text
        };
        self.hunks.iter().enumerate().map(patch).collect()
    }

    /// The old text with the hunks that are chosen.
    pub fn with(&self, is_chosen: impl Fn(usize) -> bool) -> Vec<u8> {
        let (old, new) = (lines(&self.old), lines(&self.new));
        let (mut parts, mut passed) = (Vec::new(), 0);
        for (_, (removed, added)) in self.hunks.iter().enumerate().filter(|(index, _)| is_chosen(*index)) {
            parts.extend_from_slice(old.get(passed..removed.start).unwrap_or_default());
            parts.extend_from_slice(new.get(added.clone()).unwrap_or_default());
            passed = removed.end;
        }
        parts.extend_from_slice(old.get(passed..).unwrap_or_default());
        parts.concat()
    }
}

fn lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|&byte| byte == b'\n').collect()
}
