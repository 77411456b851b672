//! The write-ahead journal, which a commit stores before it changes a root, and the names of the files in its folder.
//!
//! These types are stored as they are declared, so a change to any of them needs a new format version.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::disk::metadata::Attr;
use crate::change::{ChangeSet, RelPath, Root, Version, beneath};
use crate::error::Result;
use crate::store::format::{self, Magic};
use crate::store::{Store, relocate, validate};

pub const INTENT: &str = "intent";
pub const JOURNAL: &str = "journal";
/// The journal is renamed to this at the commit point.
pub const LANDED: &str = "landed";
/// The staging area for the state directory's own mount.
pub const SLOTS: &str = "slots";
/// Copies of displaced files that cannot stay in their slots.
pub const COPIES: &str = "copies";

/// What we made in each slot, sorted by path within it. Most slots have one node, and a map of one takes the room of
/// eleven.
pub type Staged = BTreeMap<Slot, Vec<(RelPath, Version)>>;

/// A path in one of the roots.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TreePath {
    pub root: usize,
    pub path: RelPath,
}

/// A numbered name in a staging area. Area 0 is [`SLOTS`]; the others are those of [`Intent::hosts`], in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Slot {
    pub area: usize,
    pub number: u64,
}

impl Slot {
    /// Padded, since ext4 searches a directory's block entry by entry, and a block holds hundreds of short names.
    pub fn name(self) -> String {
        format!("{:032}", self.number)
    }
}

/// One end of a rename: a slot or a path in a root.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Place {
    Slot(Slot),
    /// The inode of the parent says which directory is meant, since a path's meaning changes as directories move.
    Tree {
        tree_path: TreePath,
        parent: u64,
    },
}

/// A step of the commit. One system call carries it out, and one reverses it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Op {
    Rename(Rename),
    Set { tree_path: TreePath, ino: u64, old: Attr, new: Attr },
}

/// Moves `node`. If it displaces another, the two are exchanged.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rename {
    pub from: Place,
    pub to: Place,
    pub node: Version,
    pub displaced: Option<Version>,
}

/// Lists the staging folders inside the roots. It is stored before they are made, so that recovery can find them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Intent {
    /// Tells this commit's staging folders and lock files from anyone else's.
    pub token: u64,
    pub roots: Vec<Root>,
    /// The directories that hold a staging folder.
    pub hosts: Vec<TreePath>,
}

impl Intent {
    pub const MAGIC: &Magic = b"OVRUNINT";

    pub fn read(pending: &Path, store: &Store) -> Result<Option<Self>> {
        let path = pending.join(INTENT);
        let mut intent = format::read::<Self>(&path, Self::MAGIC)?;
        relocate(intent.as_mut().and_then(|intent| intent.roots.first_mut()), store.tree());
        intent.iter().try_for_each(|intent| intent.validate(store)).map_err(|why| format::damaged(&path, why))?;
        Ok(intent)
    }

    fn validate(&self, store: &Store) -> Result<(), String> {
        let ours = self.roots.first().is_some_and(|root| root.path() == store.tree());
        let sound = ours && self.roots.iter().all(|root| root.path().is_absolute());
        if sound { Ok(()) } else { Err("it names other roots than this tree's".into()) }
    }

    pub fn folder_name(&self) -> String {
        format!(".overlay-run-{:016x}", self.token)
    }

    /// What each of our lock files holds.
    pub fn lock_text(&self) -> String {
        format!("overlay-run {:016x}\n", self.token)
    }

    pub fn absolute(&self, tree_path: &TreePath) -> std::path::PathBuf {
        self.roots.get(tree_path.root).map(|root| root.join(&tree_path.path)).unwrap_or_default()
    }
}

/// Everything needed to reverse a commit, or to complete it once it has landed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Journal {
    pub intent: Intent,
    /// The number that the undo record will have.
    pub id: u64,
    /// Whether this is a partial commit, after which the rest of the attempt stays kept.
    pub keeps: bool,
    /// Lock files, each with the slot in which it was staged.
    pub locks: Vec<(Slot, TreePath)>,
    pub ops: Vec<Op>,
    /// Nothing else in a slot is ever deleted before the commit point.
    pub staged: Staged,
    /// The nodes of the old tree whose ctime the steps change.
    pub touched: Vec<(TreePath, Version)>,
    /// Paths in the undo record of displaced files that have other hard links. The record holds copies of them, so
    /// these paths are removed once the commit lands.
    pub aliases: Vec<RelPath>,
    /// Directories to remove once the commit lands, if they are empty: parents first, each with its inode.
    pub emptied: Vec<(TreePath, u64)>,
    /// The changes that undo this commit.
    pub undo: ChangeSet,
    pub note: ByteBuf,
}

/// A step that moves a node of the old tree into a slot.
pub struct Departure<'a> {
    /// The node's path in the old tree.
    pub tree_path: &'a TreePath,
    /// Where the step finds it.
    pub place: &'a Place,
    pub slot: Slot,
    pub version: &'a Version,
}

impl Journal {
    pub const MAGIC: &Magic = b"OVRUNJNL";

    /// Drops the steps that add something for good, so that they are not reversed. These are the steps that an undo
    /// would leave alone. Since an interruption, git may have come to rely on the objects that they brought.
    pub fn keep_additions(&mut self) {
        self.ops.retain(|op| {
            let Op::Rename(Rename {
                from: Place::Slot(slot), to: Place::Tree { tree_path, .. }, displaced: None, ..
            }) = op
            else {
                return true;
            };
            let Some(undo) = self.undo.roots.get(tree_path.root) else { return true };
            let stays = |dir: RelPath| match undo.after.get(&dir) {
                Some(node) => node.existing() == Some(&dir),
                None => !undo.before.contains_key(&dir),
            };
            let is_undone =
                undo.before.contains_key(&tree_path.path) || beneath(&undo.before, &tree_path.path).next().is_some();
            is_undone || !self.staged.contains_key(slot) || !tree_path.path.ancestors().all(stays)
        });
    }

    pub fn read(path: &Path, store: &Store) -> Result<Option<Self>> {
        let Some(mut journal) = format::read::<Self>(path, Self::MAGIC)? else { return Ok(None) };
        relocate(journal.intent.roots.first_mut(), store.tree());
        relocate(journal.undo.roots.first_mut().map(|changes| &mut changes.root), store.tree());
        let valid = journal.intent.validate(store).and_then(|()| validate(&journal.undo, store.tree()));
        valid.map_err(|why| format::damaged(path, why))?;
        Ok(Some(journal))
    }

    pub fn departures(&self) -> Vec<Departure<'_>> {
        let key = |tree_path: &TreePath, version: &Version| (tree_path.root, version.ino, version.mtime);
        let tree_paths: HashMap<_, _> =
            self.touched.iter().map(|(tree_path, version)| (key(tree_path, version), tree_path)).collect();
        let departures = self.ops.iter().filter_map(|op| {
            let (place, slot, version) = match op {
                Op::Rename(Rename { from, to: Place::Slot(slot), node, .. }) => (from, slot, node),
                Op::Rename(Rename { from: Place::Slot(slot), to, displaced: Some(node), .. }) => (to, slot, node),
                _ => return None,
            };
            let Place::Tree { tree_path, .. } = place else { return None };
            Some(Departure { tree_path: tree_paths.get(&key(tree_path, version))?, place, slot: *slot, version })
        });
        departures.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::stat::Stat;

    #[test]
    fn staged_nodes_are_stored_as_format_1_stored_its_maps() {
        let node = |(path, ino)| (RelPath::new(path).unwrap(), Version::from(&Stat { ino, ..Stat::default() }));
        let (slot, nodes) = (Slot { area: 1, number: 300 }, [("", 1), ("a", 2), ("a/b", 3), ("a.b", 4)].map(node));
        let (mut released, mut ours) = (Vec::new(), Vec::new());
        format::write(&mut released, Journal::MAGIC, &BTreeMap::from([(slot, BTreeMap::from(nodes.clone()))])).unwrap();
        format::write(&mut ours, Journal::MAGIC, &Staged::from([(slot, nodes.into())])).unwrap();
        assert_eq!(ours, released);
    }
}
