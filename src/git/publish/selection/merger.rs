//! Merges index entries, three ways.

use std::collections::HashMap;

use crate::error::Result;
use crate::git::merge::merge_text;
use crate::git::program::Git;
use crate::git::program::plumbing::Entry;
use crate::sys::stat::Kind;

pub struct Merger<'a> {
    pub git: &'a Git<'a>,
    /// Blobs that `git` may not have, by id.
    pub blobs: HashMap<String, Vec<u8>>,
}

impl Merger<'_> {
    /// Returns `result` without the user's edit from `committed` to `was`, or `None` if they cannot be separated.
    /// `now_committed` differs from `committed` if a step made commits of its own.
    pub fn without_users_hunks(
        &mut self,
        committed: Option<&Entry>,
        was: Option<&Entry>,
        now_committed: Option<&Entry>,
        result: &Entry,
    ) -> Result<Option<Entry>> {
        let Some(was) = was else { return Ok(Some(result.clone())) };
        let Some(committed) = committed else { return Ok(None) };
        if let Some(now) = now_committed.filter(|now| *now != committed && was != committed)
            && self.merge(was, committed, now)?.is_some_and(|without| without != *now)
        {
            // A step has committed the user's edit already, so leaving it out would revert it.
            return Ok(Some(result.clone()));
        }
        self.merge(was, committed, result)
    }

    /// The entry with the changes of both sides; `None` if they overlap.
    pub fn merge(&mut self, base: &Entry, ours: &Entry, theirs: &Entry) -> Result<Option<Entry>> {
        let mode = if theirs.mode == base.mode { ours.mode } else { theirs.mode };
        let id = if theirs.id == base.id || theirs.id == ours.id {
            ours.id.clone()
        } else if ours.id == base.id {
            theirs.id.clone()
        } else if [base, ours, theirs].iter().any(|entry| Kind::of(entry.mode) != Kind::File) {
            return Ok(None);
        } else {
            let ids = [base, ours, theirs].map(|entry| entry.id.as_str());
            let lacking = self.git.blobs(ids.into_iter().filter(|id| !self.blobs.contains_key(*id)).collect())?;
            let [base, ours, theirs] =
                ids.map(|id| self.blobs.get(id).or(lacking.get(id)).map_or(&[][..], Vec::as_slice));
            let Some(merged) = merge_text(base, ours, theirs) else { return Ok(None) };
            self.git.write_blob(&merged)?
        };
        Ok(Some(Entry { mode, id }))
    }
}
