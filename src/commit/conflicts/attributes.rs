//! Detects conflicts in owners and extended attributes, which a base does not record. Also stores inode flags for undo.
//!
//! An attempt cannot change inode flags, so a new file takes those of the file that it replaces. An attempt can change
//! owners and extended attributes, so a difference in those conflicts if the node has changed outside.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};

use super::compare::is_coarse;
use super::ctimes::Ctimes;
use crate::change::{Altered, Base, Body, Meta, Node, RelPath, digest};
use crate::commit::disk::errors::at;
use crate::commit::disk::metadata::is_security_label;
use crate::commit::journal::TreePath;
use crate::commit::resolved::ResolvedRoot;
use crate::store::format::Magic;
use crate::sys::stat::{Kind, Stat, Time};

/// What an undo needs to know about attributes. An undo record has this file only if it is not empty.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Attributes {
    /// The new [`fingerprint`] of each node whose fingerprint the commit changed.
    pub left: BTreeMap<TreePath, u128>,
    /// The inode flags of the displaced nodes that had any.
    pub flags: BTreeMap<TreePath, u32>,
    /// When the commit ended. A node with no later ctime is as the commit left it.
    #[serde(skip)]
    pub landed_at: Option<Time>,
}

impl Attributes {
    pub const FILE: &str = "attributes";
    pub const MAGIC: &Magic = b"OVRUNATT";

    pub fn is_empty(&self) -> bool {
        self.left.is_empty() && self.flags.is_empty()
    }

    /// Adds those of another root.
    pub fn extend(&mut self, other: Self) {
        self.left.extend(other.left);
        self.flags.extend(other.flags);
    }

    /// The paths in the tree at which `resolved` would drop an owner or an attribute that may have been set outside.
    pub fn overwritten(&self, root: usize, resolved: &ResolvedRoot, ctimes: &Ctimes) -> io::Result<Vec<RelPath>> {
        let mut paths = Vec::new();
        for (to, node) in resolved.after.iter() {
            let Some((path, found)) = resolved.predecessor(to, node) else { continue };
            let Some(base) = resolved.given.before.get(path) else { continue };
            let altered = match node.body {
                Body::Existing { altered } => altered,
                _ => Altered { mode: true, owner: true, xattrs: true, times: true },
            };
            if !(altered.owner || altered.xattrs) || is_unchanged(base, &ctimes.original(found)) {
                continue;
            }
            let left = self.left.get(&TreePath { root, path: path.clone() });
            if left.is_none() && self.landed_at.is_some_and(|landed| found.ctime <= landed) {
                continue;
            }
            let real = resolved.meta(path, found).map_err(at(path))?;
            let other_mode = node.body == Body::Dir && ![base.version.mode, node.meta.mode].contains(&found.mode);
            if other_mode || (left != Some(&fingerprint(&real)) && drops(node, altered, &real, found)) {
                paths.push(path.clone());
            }
        }
        Ok(paths)
    }
}

fn is_unchanged(base: &Base, found: &Stat) -> bool {
    // A coarse clock gives two changes within one tick the same ctime.
    let may_hide = is_coarse(found) && base.since.seconds.saturating_sub(found.ctime.seconds) <= 2;
    found.ctime == base.version.ctime && !may_hide
}

/// Whether committing `node` would lose an owner or an attribute of `real`, the metadata that the tree has now.
fn drops(node: &Node, altered: Altered, real: &Meta, found: &Stat) -> bool {
    if node.existing().is_none() {
        return fingerprint(real) != fingerprint(&node.meta);
    }
    let only_entries_changed = found.kind() == Kind::Dir && found.ctime == found.mtime;
    (altered.owner && !only_entries_changed && (real.uid, real.gid) != (node.meta.uid, node.meta.gid))
        || (altered.xattrs && without_labels(real).any(|(name, value)| node.meta.xattrs.get(name) != Some(value)))
}

/// A hash of a node's owner, group and extended attributes.
pub fn fingerprint(meta: &Meta) -> u128 {
    let mut bytes = [meta.uid.to_le_bytes(), meta.gid.to_le_bytes()].concat();
    for part in without_labels(meta).flat_map(|(name, value)| [name, value]) {
        bytes.extend((part.len() as u64).to_le_bytes());
        bytes.extend(part);
    }
    digest(&bytes)
}

fn without_labels(meta: &Meta) -> impl Iterator<Item = (&Vec<u8>, &Vec<u8>)> {
    meta.xattrs.iter().filter(|(name, _)| !is_security_label(name))
}
