//! What pruning has taken from an undo record, and which only copies keep the record from being removed.
//!
//! This is stored beside the record and not in it, because the ctime of a record's folder marks the end of its commit.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::change::{Body, ChangeSet};
use crate::commit::disk::Writer;
use crate::commit::journal::{Journal, LANDED, TreePath};
use crate::store::Store;
use crate::store::format::{self, Magic};
use crate::sys::dir::Dir;
use crate::sys::stat::Time;

/// The folder of pruning's own files, within a tree's folder.
pub const RETENTION: &str = "retention";

/// Stored as declared.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Losses {
    /// When the commit landed. It tells the record from an earlier one with the same number.
    pub at: Time,
    /// The files, and whole ignored directories, that an undo no longer brings back.
    pub lost: Vec<TreePath>,
    /// The user's files that exist nowhere else. Empty until the record is past a limit.
    pub only_copies: Vec<TreePath>,
    /// When it was first announced that the record is to be removed with those files.
    pub announced: Option<Time>,
    /// The space that the record takes now, if it has lost anything.
    pub bytes: Option<u64>,
    /// The paths of the record's roots.
    pub roots: Vec<std::ffi::OsString>,
}

impl Losses {
    const MAGIC: &Magic = b"OVRUNLOS";

    pub fn path(store: &Store, id: u64) -> PathBuf {
        store.folder().join(RETENTION).join(id.to_string())
    }

    /// The losses of the record `id`, which landed `at`. If their file is damaged, the missing contents tell them.
    pub fn read(store: &Store, id: u64, at: Time) -> Self {
        let found = format::read::<Self>(&Self::path(store, id), Self::MAGIC).unwrap_or_else(|_| {
            let folder = store.commits_dir().join(id.to_string());
            let journal = Journal::read(&folder.join(LANDED), store).ok()??;
            Some(Self::of_missing(&journal.undo, &Dir::open(&folder).ok()?, at))
        });
        found.filter(|losses| losses.at == at).unwrap_or(Self { at, ..Self::default() })
    }

    fn of_missing(undo: &ChangeSet, contents: &Dir, at: Time) -> Self {
        let mut losses = Self { at, ..Self::default() };
        for (root, changes) in undo.roots.iter().enumerate() {
            losses.roots.push(changes.root.path.clone());
            for (path, node) in &changes.after {
                if let Body::File { content, .. } = &node.body
                    && content.files().first().is_some_and(|file| matches!(contents.stat(file), Ok(None)))
                {
                    losses.lost.push(TreePath { root, path: path.clone() });
                }
            }
        }
        losses
    }

    /// Stores them. If anything is lost, they are durable on return, and so before the first file is deleted.
    pub fn write(&self, writer: &Writer, store: &Store, id: u64) -> io::Result<()> {
        let folder = writer.ensure_dir((&Dir::open(store.folder())?, RETENTION.as_bytes()))?;
        let name = id.to_string();
        match self.lost.is_empty() {
            true => writer.store((&folder, name.as_bytes()), Self::MAGIC, self).map(drop),
            false => writer.publish((&folder, name.as_bytes()), Self::MAGIC, self),
        }
    }

    /// Relative to the tree, or absolute if they are in another root.
    pub fn shown(&self, paths: &[TreePath]) -> Vec<PathBuf> {
        let top = |root| self.roots.get(root).filter(|_| root > 0).map_or(Path::new(""), Path::new);
        paths.iter().map(|TreePath { root, path }| top(*root).join(path.as_path())).collect()
    }
}
