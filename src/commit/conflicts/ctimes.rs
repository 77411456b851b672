//! Records the ctimes that an aborted commit changed, so that our own renames are not mistaken for outside edits.
//!
//! Losing this file costs a false conflict at worst, so one that cannot be read counts as empty.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};

use crate::change::Version;
use crate::commit::disk::Writer;
use crate::store::Store;
use crate::store::format::{self, Magic};
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Stat, Time};

const FILE: &str = "ctimes";
const MAGIC: &Magic = b"OVRUNCTM";
/// How many entries from earlier aborted commits are kept.
const CARRIED: usize = 20_000;

/// Maps an inode to the ctime that we left on it and the ctime that it had before.
#[derive(Default, Serialize, Deserialize)]
pub struct Ctimes(BTreeMap<u64, (Time, Time)>);

impl Ctimes {
    pub fn load(store: &Store) -> Self {
        format::read(&store.folder().join(FILE), MAGIC).ok().flatten().unwrap_or_default()
    }

    /// `stat`, with the ctime that it had before any aborted commit.
    pub fn original(&self, stat: &Stat) -> Stat {
        match self.0.get(&stat.ino) {
            Some(&(left, ctime)) if left == stat.ctime => Stat { ctime, ..*stat },
            _ => *stat,
        }
    }

    /// Whether `stat` differs from `version` only by our own changes. On overlayfs, those include a new inode number.
    pub fn explains(&self, version: &Version, stat: &Stat) -> bool {
        let is_ours = self.0.get(&stat.ino).is_some_and(|&(left, _)| left == stat.ctime);
        let ino = if stat.kind() == Kind::Dir { stat.ino } else { version.ino };
        is_ours && version.matches(&Stat { ino, ..self.original(stat) })
    }

    /// Adds entries. Each item of `moved` is a node's present status and its original ctime.
    pub fn record(store: &Store, writer: &Writer, moved: &[(Stat, Time)]) -> io::Result<()> {
        if moved.is_empty() {
            return Ok(());
        }
        let mut entries: Vec<_> = Self::load(store).0.into_iter().collect();
        entries.sort_by_key(|&(_, (left, _))| std::cmp::Reverse(left));
        entries.truncate(CARRIED);
        let mut all = BTreeMap::from_iter(entries);
        all.extend(moved.iter().map(|(stat, ctime)| (stat.ino, (stat.ctime, *ctime))));
        writer.publish((&Dir::open(store.folder())?, FILE.as_bytes()), MAGIC, &Self(all))
    }
}
