//! Recreates a staging folder that was deleted before the commit point, from the copies in the pending folder.
//!
//! Each slot gets a copy of what a step had moved there, so that reversing the steps restores the old tree.

use std::collections::HashSet;
use std::io;

use crate::change::{Body, Content, Node, RelPath, beneath};
use crate::commit::disk::Writer;
use crate::commit::disk::errors::present;
use crate::commit::journal::{COPIES, Departure, Journal};
use crate::commit::staging::stage::apply_metadata;
use crate::commit::staging::staging_area::{OpenDirs, OpenEntry};
use crate::sys::dir::Dir;
use crate::sys::stat::Stat;

/// Returns whether any folder was missing. If so, `open_dirs` must be opened again.
pub fn staging_folders(writer: &Writer, open_dirs: &OpenDirs, pending: &Dir, journal: &Journal) -> io::Result<bool> {
    let (intent, mut any) = (&journal.intent, false);
    for (area, host) in (1..).zip(&intent.hosts).filter(|(area, _)| matches!(open_dirs.areas.get(*area), Some(None))) {
        let Some(host) = open_dirs.dir(host)? else { continue };
        let folder = writer.make_dir((&host, intent.folder_name().as_bytes()))?;
        let made: HashSet<_> = journal.staged.values().flatten().map(|(_, made)| made.ino).collect();
        let mut built = Vec::new();
        for departure in journal.departures().into_iter().filter(|departure| departure.slot.area == area) {
            let Some(undo) = journal.undo.roots.get(departure.tree_path.root) else { continue };
            let Some(top) = undo.after.get_key_value(&departure.tree_path.path) else { continue };
            if top.1.existing().is_none() && was_taken(open_dirs, &departure, &made)? {
                let unnamed = format!("{}.new", departure.slot.name());
                let nodes = std::iter::once(top).chain(beneath(&undo.after, top.0));
                let within = |path: &RelPath| {
                    RelPath::root().join(unnamed.as_bytes()).join(path.strip(top.0).unwrap_or_default())
                };
                build(writer, &folder, pending, nodes.map(|(path, node)| (within(path), node)).collect())?;
                built.push((unnamed, departure.slot.name()));
            }
        }
        // Only what is whole and durable may go back into the tree.
        writer.dirtied_filesystem(&folder)?;
        writer.sync()?;
        for (unnamed, name) in built {
            present(writer.rename((&folder, unnamed.as_bytes()), (&folder, name.as_bytes())))?;
        }
        any = true;
    }
    Ok(any)
}

/// Whether the step was carried out: the node's place is gone, is empty, or holds an inode that the commit `made`.
fn was_taken(open_dirs: &OpenDirs, departure: &Departure, made: &HashSet<u64>) -> io::Result<bool> {
    let found = open_dirs.place(departure.place)?.as_ref().map_or(Ok(None), OpenEntry::stat)?;
    Ok(found.is_none_or(|found| made.contains(&found.ino)))
}

/// Builds `nodes`, which come parents first, at their paths in `folder`. One of which there is no copy is left out.
fn build(writer: &Writer, folder: &Dir, pending: &Dir, nodes: Vec<(RelPath, &Node)>) -> io::Result<()> {
    for (path, node) in &nodes {
        let Some(parent) = present(folder.dir(&path.parent().unwrap_or_default()))? else { continue };
        let to = (&parent, path.name());
        match &node.body {
            Body::Dir => drop(writer.make_dir(to)?),
            Body::Symlink { target } => writer.symlink(to, target)?,
            Body::Special { rdev } => writer.make_special(to, node.meta.mode, *rdev)?,
            Body::File { content: content @ Content::Stored(copy), .. } if copy.starts_with(COPIES.as_bytes()) => {
                if let Some(source) = present(content.open(pending))? {
                    writer.create(to, |file| source.copy_to(file))?;
                }
            }
            Body::File { .. } | Body::Existing { .. } => {}
        }
    }
    for (index, (path, node)) in nodes.iter().enumerate().rev() {
        let Some(made) = present(folder.node(path))? else { continue };
        // A directory cannot be moved without write permission.
        let mut meta = node.meta.clone();
        meta.mode |= if index == 0 && node.body == Body::Dir { 0o200 } else { 0 };
        apply_metadata(writer, &made, &Stat::of(&made)?, &meta)?;
    }
    Ok(())
}
