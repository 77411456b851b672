//! Carries out the steps of a journal. It checks before and after each step, since the tree may change at any moment.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::stop::Stop;
use crate::change::{RelPath, Version};
use crate::commit::disk::Writer;
use crate::commit::disk::errors::{at, present};
use crate::commit::disk::metadata::Attr;
use crate::commit::disk::read_only::remove_from_root;
use crate::commit::journal::{Journal, Op, Place, Rename, TreePath};
use crate::commit::staging::staging_area::{OpenDirs, OpenEntry};
use crate::sys::dir::is_absent;
use crate::sys::stat::{Kind, Stat};

/// How long to wait for lock files that others hold.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

pub fn take_locks(writer: &Writer, open_dirs: &OpenDirs, journal: &Journal) -> Result<(), Stop> {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    for (slot, tree_path) in &journal.locks {
        // If the lock's directory is gone, as after `git pack-refs`, so is the file that it locks.
        let gone = || {
            let path = tree_path.path.strip_suffix(b".lock").and_then(RelPath::new);
            Stop::Changed(TreePath { root: tree_path.root, path: path.unwrap_or_else(|| tree_path.path.clone()) })
        };
        let (from, to) = open_dirs.slot(*slot).zip(open_dirs.tree_path(tree_path)?).ok_or_else(gone)?;
        while let Err(error) = writer.rename(from.entry(), to.entry()) {
            if is_absent(&error) {
                return Err(gone());
            }
            if error.kind() != io::ErrorKind::AlreadyExists {
                return Err(at(&tree_path.path)(error).into());
            }
            if Instant::now() > deadline {
                return Err(Stop::LockHeld(tree_path.clone()));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    Ok(())
}

/// Removes the lock files that hold our token, and no others.
pub fn release_locks(writer: &Writer, open_dirs: &OpenDirs, journal: &Journal) -> io::Result<()> {
    let text = journal.intent.lock_text();
    for (_, tree_path) in &journal.locks {
        if let Some(open_entry) = open_dirs.tree_path(tree_path)?
            && open_entry.stat()?.is_some_and(|stat| stat.kind() == Kind::File && stat.size == text.len() as u64)
            && open_entry.dir.read(&open_entry.name).is_ok_and(|found| found == text.as_bytes())
        {
            remove_from_root(writer, open_entry.entry())?;
        }
    }
    Ok(())
}

pub fn apply(writer: &Writer, open_dirs: &OpenDirs, op: &Op) -> Result<(), Stop> {
    match op {
        Op::Rename(step) => rename(writer, open_dirs, step),
        Op::Set { tree_path, ino, old, new } => set(writer, open_dirs, tree_path, *ino, (old, new)),
    }
}

fn rename(writer: &Writer, open_dirs: &OpenDirs, step: &Rename) -> Result<(), Stop> {
    let ((Place::Tree { tree_path, .. }, _) | (_, Place::Tree { tree_path, .. })) = (&step.to, &step.from) else {
        return Err(io::Error::from(Errno::INVAL).into());
    };
    let require = |holds: bool| if holds { Ok(()) } else { Err(Stop::changed(tree_path)) };
    let (from, to) =
        open_dirs.place(&step.from)?.zip(open_dirs.place(&step.to)?).ok_or_else(|| Stop::changed(tree_path))?;
    let (at_from, at_to) = (from.stat()?, to.stat()?);
    require(is(at_from, Some(step.node)) && is(at_to, step.displaced))?;
    // No earlier step has touched a node that leaves the tree, so its ctime is compared too. The exception is a file
    // with hard links, since a step on another link changes its ctime.
    let leaving = if matches!(step.to, Place::Slot(_)) {
        Some((at_from, step.node))
    } else {
        step.displaced.map(|version| (at_to, version))
    };
    if let Some((found, version)) = leaving {
        require(found.is_some_and(|found| found.nlink > 1 || version.matches(&found)))?;
    }
    let done = match step.displaced {
        Some(_) => writer.exchange(from.entry(), to.entry()),
        None => writer.rename(from.entry(), to.entry()),
    };
    if done.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::CrossesDevices) {
        let why = "its filesystem cannot rename it. That happens to a directory from a container's image on overlayfs, \
            and between quota projects or encryption policies";
        return Err(at(&tree_path.path)(io::Error::new(io::ErrorKind::CrossesDevices, why)).into());
    }
    require(!done.as_ref().is_err_and(|error| is_absent(error) || error.kind() == io::ErrorKind::AlreadyExists))?;
    done.map_err(at(&tree_path.path))?;
    // Check only what left the tree. The user is free to change what went in.
    let left_by_to = matches!(step.from, Place::Tree { .. });
    require(
        (!left_by_to || holds(&to, Some(step.node))?) && (step.displaced.is_none() || holds(&from, step.displaced)?),
    )
}

fn holds(open_entry: &OpenEntry, expected: Option<Version>) -> io::Result<bool> {
    Ok(is(open_entry.stat()?, expected))
}

fn is(found: Option<Stat>, expected: Option<Version>) -> bool {
    match (expected, found) {
        (Some(version), Some(found)) => version.matches_but_for_ctime(&found),
        (expected, found) => expected.is_none() && found.is_none(),
    }
}

fn set(
    writer: &Writer,
    open_dirs: &OpenDirs,
    tree_path: &TreePath,
    ino: u64,
    (old, new): (&Attr, &Attr),
) -> Result<(), Stop> {
    let is_times = matches!(new, Attr::Times { .. });
    let Some((node, stat)) = find(open_dirs, tree_path, ino)? else {
        return if is_times { Ok(()) } else { Err(Stop::changed(tree_path)) };
    };
    // Setting the times of a file that was just edited would hide the edit.
    if is_times && stat.kind() != Kind::Dir && !old.holds(node.as_fd(), &stat)? {
        return Ok(());
    }
    // Compare only the permission bits, since the kernel may have cleared the set-id bits.
    if let (Attr::Mode(old), Attr::Mode(new)) = (old, new)
        && stat.kind() == Kind::File
        && [old, new].iter().all(|&mode| (mode ^ stat.mode) & 0o777 != 0)
    {
        return Err(Stop::changed(tree_path));
    }
    writer.dirtied(&node)?;
    Ok(writer.set(&node, new).map_err(at(&tree_path.path))?)
}

/// The node at `tree_path`, if it is the inode `ino`.
pub fn find(open_dirs: &OpenDirs, tree_path: &TreePath, ino: u64) -> io::Result<Option<(std::os::fd::OwnedFd, Stat)>> {
    let Some(node) = open_dirs.root(tree_path).map_or(Ok(None), |root| present(root.node(&tree_path.path)))? else {
        return Ok(None);
    };
    let stat = Stat::of(&node)?;
    Ok((stat.ino == ino).then_some((node, stat)))
}
