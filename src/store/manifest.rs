//! Manifests: one file for each run of a kept attempt. A manifest is written whole and then renamed into place.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::format::{self, Magic};
use super::validate::validate;
use crate::change::{Body, ChangeSet, Known, RelPath, Root};
use crate::error::{Context, Result};
use crate::sys::dir::Dir;

/// The folder of content files within an attempt's folder.
pub const CONTENTS: &str = "contents";

/// An attempt as it stood at the end of a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub changes: ChangeSet,
    /// Opaque data of higher modules. A content file that only a note refers to is not kept.
    pub notes: BTreeMap<String, ByteBuf>,
    /// Where the tree was when this was written, if it has moved since. Absolute paths in `notes` must follow it.
    #[serde(skip)]
    pub moved_from: Option<PathBuf>,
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

pub fn run_file(number: u64) -> String {
    format!("run.{number}")
}

/// The numbers of the manifests in an attempt's folder, in order. They need not start at 1.
pub fn runs(attempt: &Dir) -> io::Result<Vec<u64>> {
    let number = |name: &Vec<u8>| str::from_utf8(name).ok()?.strip_prefix("run.")?.parse().ok();
    let mut runs: Vec<u64> = attempt.list(b"")?.iter().filter_map(number).collect();
    runs.sort_unstable();
    Ok(runs)
}

pub(super) fn latest(attempt: &Path, tree: &Path) -> Result<Option<Manifest>> {
    let runs =
        Dir::open(attempt).and_then(|dir| runs(&dir)).context(|| format!("cannot list {}", attempt.display()))?;
    runs.last().map_or(Ok(None), |&last| read(attempt, last, tree))
}

pub(super) fn read(attempt: &Path, run: u64, tree: &Path) -> Result<Option<Manifest>> {
    let path = attempt.join(run_file(run));
    let Some(mut manifest) = format::read::<Manifest>(&path, Manifest::MAGIC)? else { return Ok(None) };
    manifest.moved_from = relocate(manifest.changes.roots.first_mut().map(|changes| &mut changes.root), tree);
    validate(&manifest.changes, tree).map_err(|why| format::damaged(&path, why))?;
    Ok(Some(manifest))
}

/// Updates the path of a stored root if the tree has moved: that is, if its inode and birth time match those at `tree`.
/// Returns the old path if so.
pub fn relocate(stored: Option<&mut Root>, tree: &Path) -> Option<PathBuf> {
    let stored = stored.filter(|stored| stored.path() != tree && stored.born.is_some())?;
    let is_same = Root::at(tree).is_ok_and(|now| (now.ino, now.born) == (stored.ino, stored.born));
    is_same.then(|| std::mem::replace(&mut stored.path, tree.into()).into())
}
