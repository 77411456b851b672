//! Deletes the directories that a landed commit displaced. It may be cut short at any call and run again.
//!
//! A process may still have such a directory as its working directory, and would then write into the undo record.
//! Deleting the directory makes those writes fail. Its files first move to a new directory, which takes its name in the
//! record.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use super::rescue::Rescue;
use crate::change::{Body, Node, RelPath, beneath};
use crate::commit::disk::errors::present;
use crate::commit::disk::metadata::Attr;
use crate::commit::disk::{Entry, Writer};
use crate::commit::journal::{Departure, Journal, SLOTS, TreePath};
use crate::commit::staging::staging_area::OpenEntry;
use crate::commit::steps::undo_plan::numbered_name;
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Stat};
use crate::sys::threads::try_spread;

/// Holds the new directories until the old ones are gone.
const REBUILT: &[u8] = b"rebuilt";
/// How often to empty a directory that someone keeps writing to.
const TRIES: usize = 8;

/// A displaced directory, with all that is beneath it.
struct Removed<'a> {
    area: usize,
    slot: OpenEntry,
    /// Where the tree had it.
    tree_path: &'a TreePath,
    /// What the commit displaced, by path in the tree.
    nodes: &'a BTreeMap<RelPath, Node>,
}

/// Returns the directories in the record that we may not delete.
pub fn delete_directories(rescue: &Rescue, pending: &Dir, journal: &Journal) -> io::Result<Vec<PathBuf>> {
    let (writer, all, mut left) = (rescue.writer, find(rescue, journal)?, Vec::new());
    if all.iter().any(Removed::is_in_record) {
        for removed in all.iter().filter(|removed| removed.is_in_record()) {
            match writer.ensure_dir((pending, REBUILT)).and_then(|rebuilt| removed.make_directories(writer, &rebuilt)) {
                // The deletion below then stops at the first directory that has no replacement.
                Err(error) if is_refusal(&error) => {}
                done => done?,
            }
        }
        // No file may move into a directory that a power cut could take away.
        writer.sync()?;
    }
    let rebuilt = present(pending.dir(REBUILT))?;
    for removed in &all {
        match (removed.delete(rescue, rebuilt.as_ref()), removed.is_in_record()) {
            (Err(error), true) if is_refusal(&error) => {
                rebuilt.iter().try_for_each(|rebuilt| removed.move_back(writer, rebuilt))?;
                let slots = rescue.store.commits_dir().join(journal.id.to_string()).join(SLOTS);
                left.push(slots.join(&*String::from_utf8_lossy(&removed.slot.name)));
            }
            // It is reported along with its staging folder, which cannot be removed either.
            (Err(error), false) if is_refusal(&error) => {}
            (done, _) => done?,
        }
    }
    if let Some((rebuilt, slots)) = rebuilt.zip(present(pending.dir(SLOTS.as_bytes()))?) {
        rebuilt.list(b"")?.iter().try_for_each(|name| writer.rename((&rebuilt, name), (&slots, name)))?;
        writer.remove_dir((pending, REBUILT))?;
    }
    Ok(left)
}

/// Whether `error` may be permanent. Such an error is tolerated, or it would block every later command.
fn is_refusal(error: &io::Error) -> bool {
    use io::ErrorKind::{
        CrossesDevices, DirectoryNotEmpty, PermissionDenied, QuotaExceeded, ResourceBusy, StorageFull,
    };
    matches!(
        error.kind(),
        PermissionDenied | ResourceBusy | DirectoryNotEmpty | CrossesDevices | StorageFull | QuotaExceeded
    )
}

/// The directories that the steps left in slots, and that are still there.
fn find<'a>(rescue: &Rescue, journal: &'a Journal) -> io::Result<Vec<Removed<'a>>> {
    let mut all = Vec::new();
    let is_dir = |node: &Node| node.body == Body::Dir;
    if !journal.undo.roots.iter().any(|undo| undo.after.values().any(is_dir)) {
        return Ok(all);
    }
    for Departure { tree_path, slot, version, .. } in journal.departures() {
        if version.kind() == Kind::Dir
            && let Some((open_entry, undo)) = rescue.open_dirs.slot(slot).zip(journal.undo.roots.get(tree_path.root))
            && open_entry.stat()?.is_some_and(|found| version.matches(&found))
        {
            all.push(Removed { area: slot.area, slot: open_entry, tree_path, nodes: &undo.after });
        }
    }
    Ok(all)
}

impl Removed<'_> {
    /// Whether its slot is inside the undo record. If not, the record has copies of its files.
    fn is_in_record(&self) -> bool {
        self.area == 0
    }

    /// Its directories, parents first: each by its path in the tree and in the staging area.
    fn directories(&self) -> Vec<(&RelPath, RelPath)> {
        let (top, slot) = (&self.tree_path.path, RelPath::root().join(&self.slot.name));
        let within = beneath(self.nodes, top).filter(|(_, node)| node.body == Body::Dir).map(|(path, _)| path);
        std::iter::once(top).chain(within).map(|path| (path, slot.join(path.strip(top).unwrap_or_default()))).collect()
    }

    fn make_directories(&self, writer: &Writer, within: &Dir) -> io::Result<()> {
        for (_, path) in self.directories() {
            if let Some(parent) = present(within.dir(&path.parent().unwrap_or_default()))? {
                writer.ensure_dir((&parent, path.name()))?;
            }
        }
        Ok(())
    }

    fn delete(&self, rescue: &Rescue, rebuilt: Option<&Dir>) -> io::Result<()> {
        let (writer, area) = (rescue.writer, &self.slot.dir);
        let directories = self.directories();
        for (_, path) in &directories {
            if let Some(dir) = present(area.dir(path))?
                && Stat::of(&dir)?.mode & 0o700 != 0o700
            {
                writer.set(&dir, &Attr::Mode(0o700))?;
            }
        }
        for (in_tree, path) in directories.iter().rev() {
            let Some(old) = present(area.dir(path))? else { continue };
            let new = rebuilt.map_or(Ok(None), |rebuilt| present(rebuilt.dir(path)))?.filter(|_| self.is_in_record());
            if new.is_none() && self.is_in_record() {
                return Err(io::ErrorKind::StorageFull.into());
            }
            let parent = area.dir(&path.parent().unwrap_or_default())?;
            for tries in 1.. {
                let clear = |name: &Vec<u8>| self.clear(rescue, (&old, name), &in_tree.join(name), new.as_ref());
                try_spread(&old.list(b"")?, clear)?;
                match writer.remove_dir((&parent, path.name())) {
                    Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty && tries < TRIES => {}
                    done => {
                        done?;
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    /// Moves or deletes the entry that the tree had at `path`. One that was written after the commit's last check is
    /// rescued.
    fn clear(&self, rescue: &Rescue, entry: Entry, path: &RelPath, new: Option<&Dir>) -> io::Result<()> {
        let Some(found) = entry.0.stat(entry.1)? else { return Ok(()) };
        let node = self.nodes.get(path).filter(|node| node.existing().is_none() && node.kind() == found.kind());
        match (node.map(|node| (&node.body, node.meta.mtime)), new) {
            (Some((Body::File { .. }, _)), Some(new)) => match rescue.writer.rename(entry, (new, entry.1)) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                done => return done,
            },
            (Some((Body::Dir, _)), _) => {}
            (Some((_, mtime)), _) if mtime == found.mtime => return rescue.writer.remove(entry),
            _ => {}
        }
        rescue.take(self.area, entry, &numbered_name(found.ino, path))
    }

    /// Gives up on the deletion, and moves the files back to the paths that the undo record names.
    fn move_back(&self, writer: &Writer, rebuilt: &Dir) -> io::Result<()> {
        for (_, path) in self.directories() {
            let Some(new) = present(rebuilt.dir(&path))? else { continue };
            let parent = present(self.slot.dir.dir(&path.parent().unwrap_or_default()))?;
            let old = match parent.map(|parent| writer.ensure_dir((&parent, path.name()))) {
                Some(Err(error)) if is_refusal(&error) => continue,
                Some(old) => old?,
                None => continue,
            };
            for name in new.list(b"")? {
                if new.stat(&name)?.is_some_and(|found| found.kind() != Kind::Dir) {
                    writer.replace((&new, &name), (&old, &name))?;
                }
            }
        }
        writer.remove((rebuilt, &self.slot.name))
    }
}
