//! The manifest: an attempt's whole state at one moment. Replaying its log gives one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::format::Magic;
use super::log::marks::Numbered;
use crate::change::{Body, ChangeSet, Known, RelPath, Root};

/// The folder of content files within an attempt's folder.
pub const CONTENTS: &str = "contents";

/// Up to this many files are synced one by one. Beyond it, syncing their whole filesystem is quicker.
pub const FEW_FILES: usize = 8;

/// An attempt as it stood at one moment. Format 1 stores this as it is declared.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub changes: ChangeSet,
    /// Opaque data of higher modules. A content file that only a note refers to is not kept.
    pub notes: BTreeMap<String, ByteBuf>,
    /// Opaque data about a run that has not ended. No kept run has any.
    #[serde(skip)]
    pub unfinished: Option<ByteBuf>,
    /// Where the tree was when this was written, if it has moved since. Absolute paths in `notes` must follow it.
    #[serde(skip)]
    pub moved_from: Option<PathBuf>,
    /// The runs and checkpoints up to this state.
    #[serde(skip)]
    pub numbered: Vec<Numbered>,
}

/// Compares the states, and not the ways in which they were reached.
impl PartialEq for Manifest {
    fn eq(&self, other: &Self) -> bool {
        (&self.changes, &self.notes, &self.unfinished) == (&other.changes, &other.notes, &other.unfinished)
    }
}

impl Manifest {
    pub const MAGIC: &Magic = b"OVRUNMAN";
}

/// The content files that `changes` names, some perhaps more than once.
pub fn stored_contents(changes: &ChangeSet) -> impl Iterator<Item = &RelPath> {
    changes.roots.iter().flat_map(|root| {
        let bases = root.before.values().flat_map(|base| match &base.known {
            Known::Bytes(content) => content.files(),
            _ => &[],
        });
        bases.chain(root.after.values().flat_map(|node| match &node.body {
            Body::File { content, .. } => content.files(),
            _ => &[],
        }))
    })
}

/// Updates the path of a stored root if the tree has moved: that is, if its inode and birth time match those at `tree`.
/// Returns the old path if so.
pub fn relocate(stored: Option<&mut Root>, tree: &Path) -> Option<PathBuf> {
    let stored = stored.filter(|stored| stored.path() != tree && stored.born.is_some())?;
    let is_same = Root::at(tree).is_ok_and(|now| (now.ino, now.born) == (stored.ino, stored.born));
    is_same.then(|| std::mem::replace(&mut stored.path, tree.into()).into())
}
