//! The version of a file in the tree, by which a commit tells whether it changed outside.

use serde::{Deserialize, Serialize};

use crate::sys::stat::{Kind, Stat, Time};

/// What identifies a file's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub ino: u64,
    pub size: u64,
    /// The type and the permission bits.
    pub mode: u32,
    pub mtime: Time,
    pub ctime: Time,
}

impl Version {
    pub fn kind(&self) -> Kind {
        Kind::of(self.mode)
    }

    /// Whether `stat` shows this version. A directory is identified by its inode alone.
    pub fn matches(&self, stat: &Stat) -> bool {
        match self.kind() {
            Kind::Dir => stat.kind() == Kind::Dir && stat.ino == self.ino,
            _ => *self == Self::from(stat),
        }
    }

    /// As [`Self::matches`], but ignores the ctime, which a rename or a change to another hard link updates.
    pub fn matches_but_for_ctime(&self, stat: &Stat) -> bool {
        Self { ctime: stat.ctime, ..*self }.matches(stat)
    }
}

impl From<&Stat> for Version {
    fn from(stat: &Stat) -> Self {
        Self { ino: stat.ino, size: stat.size, mode: stat.mode, mtime: stat.mtime, ctime: stat.ctime }
    }
}
