//! Marks an undo that reversed only some paths of a commit. It is a file in that undo's own record, so it lands with it.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::change::RelPath;
use crate::store::format::{self, Magic};

/// Stored as declared.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Part {
    /// It reversed the changes at and beneath these paths of the tree.
    pub paths: Vec<RelPath>,
    /// Whether it left nothing of the commit to undo.
    pub is_last: bool,
    /// The undos that had reversed other parts of the commit.
    pub follows: Vec<u64>,
}

impl Part {
    pub const FILE: &str = "part";
    pub const MAGIC: &Magic = b"OVRUNPRT";

    /// `None` for an undo of a whole commit. If the file is damaged, no path counts as reversed.
    pub fn read(record: &Path) -> Option<Self> {
        format::read(&record.join(Self::FILE), Self::MAGIC).unwrap_or_else(|_| Some(Self::default()))
    }
}
