//! Merges an attempt's changes, three ways, with edits made to the same files outside it.
//!
//! Only the change set is edited. A merged change gets the tree's current file as its base. A change that does not
//! merge cleanly is left alone, and the commit reports it as a conflict. Only `resolve` asks for conflict markers.

use std::collections::BTreeSet;
use std::io;

use git2::{MergeFileInput, MergeFileOptions};

use crate::change::{Base, Body, ChangeSet, Content, Known, Meta, Node, Opened, RelPath, RootChanges, Version};
use crate::error::{Context, Result};
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Stat, Time};
use crate::sys::xattr;

/// The largest file that is merged.
pub const LARGEST: u64 = 64 << 20;
/// The lines that begin a conflict, divide it and end it.
pub const MARKERS: [&str; 3] = ["<<<<<<< attempt", "=======", ">>>>>>> tree"];

/// As [`merge_with_tree`], for each root.
pub fn merge_with_roots(changes: &mut ChangeSet, contents: &Dir) -> Result<()> {
    changes.roots.iter_mut().try_for_each(|changes| {
        let root = changes.root.path();
        let dir = Dir::open(root).context(|| format!("cannot open {}", root.display()))?;
        merge_with_tree(changes, &dir, contents);
        Ok(())
    })
}

/// Merges what can be merged. `tree` is the real directory.
pub fn merge_with_tree(changes: &mut RootChanges, tree: &Dir, contents: &Dir) {
    let (mut restated, mut unresolved) = (Vec::new(), BTreeSet::new());
    for (path, node) in &changes.after {
        let Some(source) = node.from.clone().or_else(|| changes.place_in_tree(path)) else { continue };
        let Some(base) = changes.before.get(&source) else { continue };
        match merge_node(node, (&source, base), tree, contents) {
            Ok(Some((node, base))) => restated.push((path.clone(), node, source, base)),
            failed => {
                let _ = failed.inspect_err(|error| tracing::debug!("cannot merge {path}: {error}"));
                unresolved.insert(source);
            }
        }
    }
    // A base is replaced only if every node that depends on it was merged.
    for (path, node, source, base) in restated.into_iter().filter(|(_, _, source, _)| !unresolved.contains(source)) {
        changes.after.insert(path, node);
        changes.before.insert(source, base);
    }
}

fn merge_node(
    node: &Node,
    (source, base): (&RelPath, &Base),
    tree: &Dir,
    contents: &Dir,
) -> io::Result<Option<(Node, Base)>> {
    let Some(found) = tree.stat(source)?.filter(|found| found.kind() == base.version.kind()) else { return Ok(None) };
    let mut node = node.clone();
    if found.kind() == Kind::Dir {
        // Entries that were added to a directory outside move with it when it is renamed.
        return Ok(node.existing().is_some().then(|| (node, Base { since: Time::now(), ..base.clone() })));
    }
    if base.version.matches(&found) || node.link.is_some() || node.kind() != found.kind() {
        return Ok(None);
    }
    if !merge_metadata(&mut node.meta, Some(base.version.mode), (tree, source, &found))? {
        return Ok(None);
    }
    let known = match (&mut node.body, &base.known) {
        // The attempt only moved it or changed its metadata, so the outside contents and mtime are kept.
        (Body::Existing { altered }, _) => {
            altered.times = false;
            if !(altered.owner || altered.xattrs) {
                return Ok(Some((
                    node,
                    Base { version: Version::from(&found), known: Known::Nothing, ..base.clone() },
                )));
            }
            Known::Stamp
        }
        (Body::File { content, size }, Known::Bytes(old)) if found.size.max(*size) <= LARGEST => {
            let Some(theirs) = read_if_unchanged(tree, source, &Version::from(&found))? else { return Ok(None) };
            let (old, ours) = (old.open(contents)?.read()?, content.open(contents)?.read()?);
            let Some(merged) = merge_text(&old, &ours, &theirs) else { return Ok(None) };
            if merged != ours {
                (*size, *content, node.meta.mtime) = (merged.len() as u64, Content::inline(merged), Time::now());
            }
            Known::Bytes(Content::inline(theirs))
        }
        _ => return Ok(None),
    };
    // Keeping the old ctime makes the commit compare the owner and xattrs, which may have changed outside.
    let version = Version { ctime: base.version.ctime, ..Version::from(&found) };
    Ok(Some((node, Base { version, known, ..base.clone() })))
}

/// Brings the mode and the xattrs of the tree's file at `path` into `ours`. Says whether they merge.
pub fn merge_metadata(
    ours: &mut Meta,
    old_mode: Option<u32>,
    (tree, path, found): (&Dir, &RelPath, &Stat),
) -> io::Result<bool> {
    if old_mode == Some(ours.mode) {
        ours.mode = found.mode;
    } else if old_mode != Some(found.mode) && ours.mode != found.mode {
        return Ok(false);
    }
    // Only `user.*` attributes are merged. The others grant permissions, which the attempt may have removed.
    let mut theirs = xattr::read_all(tree.node(path)?)?.into_iter().filter(|(name, _)| name.starts_with(b"user."));
    Ok(theirs.all(|(name, value)| *ours.xattrs.entry(name).or_insert_with(|| value.clone()) == value))
}

/// The bytes of the tree's file at `path`, if it has `version` once they have been read.
pub fn read_if_unchanged(tree: &Dir, path: &RelPath, version: &Version) -> io::Result<Option<Vec<u8>>> {
    let file = tree.file(path)?;
    let bytes = Opened::File(file.try_clone()?).read()?;
    Ok(version.matches(&Stat::of(&file)?).then_some(bytes))
}

/// The text with the changes of both sides; `None` if they overlap, or if any of the three is binary.
pub fn merge_text(base: &[u8], ours: &[u8], theirs: &[u8]) -> Option<Vec<u8>> {
    if base == theirs || ours == theirs {
        return Some(ours.to_vec());
    }
    if base == ours {
        return Some(theirs.to_vec());
    }
    merge_with_markers(base, ours, theirs).and_then(|(text, is_clean)| is_clean.then_some(text))
}

/// As [`merge_text`], but lines that overlap come between [`MARKERS`]. Also says whether there are none.
pub fn merge_with_markers(base: &[u8], ours: &[u8], theirs: &[u8]) -> Option<(Vec<u8>, bool)> {
    if [base, ours, theirs].iter().any(|bytes| bytes.contains(&0)) {
        return None;
    }
    let [base, ours, theirs] = [base, ours, theirs].map(|bytes| {
        let mut input = MergeFileInput::new();
        input.content(bytes);
        input
    });
    // `merge_file` does not initialise libgit2, so make a call that does.
    git2::Config::new().ok()?;
    let merged =
        git2::merge_file(&base, &ours, &theirs, Some(MergeFileOptions::new().our_label("attempt").their_label("tree")))
            .ok()?;
    Some((merged.content().to_vec(), merged.is_automergeable()))
}
