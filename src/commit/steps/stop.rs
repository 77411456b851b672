//! The reasons for which a commit stops before its commit point.

use std::io;

use crate::commit::journal::Site;

/// Why a commit stopped short.
pub enum Stop {
    Conflict {
        changed: Vec<Site>,
        open: Vec<Site>,
    },
    /// A step found the tree changed since the check.
    Changed(Site),
    LockHeld(Site),
    /// The new versions of these could not be given the owner, group or inode flags of the old.
    Attributes(Vec<Site>),
    Failed(io::Error),
}

impl Stop {
    pub fn unless_clear(changed: Vec<Site>, open: Vec<Site>) -> Result<(), Self> {
        if changed.is_empty() && open.is_empty() { Ok(()) } else { Err(Self::Conflict { changed, open }) }
    }

    pub fn changed(site: &Site) -> Self {
        Self::Changed(site.clone())
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}
