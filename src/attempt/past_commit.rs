//! A past commit as `log` lists it, with what retention has done to its undo record.

use std::path::PathBuf;
use std::time::SystemTime;

use serde::Serialize;

use crate::commit::RecordInfo;
use crate::report::{all_lossy, sentence, timestamp};

/// A commit that can be undone.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PastCommit {
    /// Its number; a tree's commits are numbered in order.
    pub id: u64,
    /// The attempt that it landed, or whose commit it undid.
    pub attempt: String,
    /// When it landed.
    #[serde(serialize_with = "timestamp")]
    pub at: SystemTime,
    /// How many paths it changed.
    pub changes: u64,
    /// The space that its undo record takes.
    pub bytes: u64,
    /// The commit that it undid.
    pub undoes: Option<u64>,
    /// Whether a later commit undid it, and still stands.
    pub undone: bool,
    /// Whether it undid only some paths of that commit.
    pub undoes_part: bool,
    /// Whether later commits undid some of its paths, but not all.
    pub partly_undone: bool,
    /// The files and ignored directories whose earlier contents retention has removed. An undo leaves them as they are.
    #[serde(serialize_with = "all_lossy")]
    pub lost: Vec<PathBuf>,
    /// The user's files that exist only in its undo record. They are known once the record is past a limit.
    #[serde(serialize_with = "all_lossy")]
    pub only_copies: Vec<PathBuf>,
    /// Whether its undo record is about to be removed, with those files.
    pub expiring: bool,
}

impl PastCommit {
    /// What people should know about its undo record, in sentences. The paths in them are not escaped.
    pub fn notes(&self) -> Vec<String> {
        let only_copies = match self.expiring {
            true => Some(self.about_only_copies("is about to be removed")),
            false => sentence("kept for the only copy of", shown(&self.only_copies)),
        };
        only_copies.into_iter().chain(sentence("can no longer bring back", shown(&self.lost))).collect()
    }

    /// The announcement that its only copies are to go, with the ways to save them.
    pub fn expiry_warning(&self) -> String {
        format!(
            "the undo record of @{id} ({}) {}. Get a file back with `overlay-run undo @{id} -- PATH`, or raise `age` or \
             `size` in your config",
            self.attempt,
            self.about_only_copies("is about to be removed"),
            id = self.id,
        )
    }

    /// The report that its only copies are gone.
    pub fn removal_notice(&self) -> String {
        format!(
            "the undo record of @{} ({}) {}",
            self.id,
            self.attempt,
            self.about_only_copies("was removed as announced")
        )
    }

    fn about_only_copies(&self, what: &str) -> String {
        sentence(&format!("{what}, with the only copy of"), shown(&self.only_copies))
            .unwrap_or_else(|| format!("{what}; it is damaged, so its files cannot be named"))
    }
}

fn shown(paths: &[PathBuf]) -> impl Iterator<Item = String> {
    paths.iter().map(|path| path.display().to_string())
}

impl From<RecordInfo> for PastCommit {
    fn from(
        RecordInfo { id, name, at, changes, bytes, undoes, undone, undone_parts, part, losses }: RecordInfo,
    ) -> Self {
        let was_given_back = |path: &PathBuf| {
            undone || undone_parts.iter().flat_map(|(_, part)| &part.paths).any(|top| path.starts_with(top.as_path()))
        };
        let mut only_copies = losses.shown(&losses.only_copies);
        only_copies.retain(|path| !was_given_back(path));
        Self {
            id,
            attempt: name,
            at: at.into(),
            changes,
            bytes,
            undoes,
            undone,
            undoes_part: part.is_some(),
            partly_undone: !undone && !undone_parts.is_empty(),
            lost: losses.shown(&losses.lost),
            expiring: losses.announced.is_some() && only_copies.is_empty() == losses.only_copies.is_empty(),
            only_copies,
        }
    }
}
