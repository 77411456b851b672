//! Takes the steps of a journal, looking before and after each, since the tree may change at any moment.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::stop::Stop;
use crate::change::Version;
use crate::commit::disk::Writer;
use crate::commit::disk::errors::{at, present};
use crate::commit::disk::metadata::Attr;
use crate::commit::disk::read_only::remove_from_root;
use crate::commit::journal::{Journal, Op, Place, Rename, Site};
use crate::commit::staging::staging_area::{Ground, Spot};
use crate::sys::dir::is_absent;
use crate::sys::stat::{Kind, Stat};

/// How long to wait for lock files that others hold.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

pub fn take_locks(writer: &Writer, ground: &Ground, journal: &Journal) -> Result<(), Stop> {
    let deadline = Instant::now() + LOCK_PATIENCE;
    for (slot, site) in &journal.locks {
        let (from, to) = ground.slot(*slot).zip(ground.site(site)?).ok_or_else(|| Stop::changed(site))?;
        while let Err(error) = writer.rename(from.entry(), to.entry()) {
            if error.kind() != io::ErrorKind::AlreadyExists {
                return Err(at(&site.path)(error).into());
            }
            if Instant::now() > deadline {
                return Err(Stop::LockHeld(site.clone()));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    Ok(())
}

/// Removes the lock files that hold our token, and no others.
pub fn release_locks(writer: &Writer, ground: &Ground, journal: &Journal) -> io::Result<()> {
    let text = journal.intent.lock_text();
    for (_, site) in &journal.locks {
        if let Some(spot) = ground.site(site)?
            && spot.stat()?.is_some_and(|stat| stat.kind() == Kind::File && stat.size == text.len() as u64)
            && spot.dir.read(&spot.name).is_ok_and(|found| found == text.as_bytes())
        {
            remove_from_root(writer, spot.entry())?;
        }
    }
    Ok(())
}

pub fn apply(writer: &Writer, ground: &Ground, op: &Op) -> Result<(), Stop> {
    match op {
        Op::Rename(step) => rename(writer, ground, step),
        Op::Set { site, ino, old, new } => set(writer, ground, site, *ino, (old, new)),
    }
}

fn rename(writer: &Writer, ground: &Ground, step: &Rename) -> Result<(), Stop> {
    let ((Place::Tree { site, .. }, _) | (_, Place::Tree { site, .. })) = (&step.to, &step.from) else {
        return Err(io::Error::from(Errno::INVAL).into());
    };
    let require = |holds: bool| if holds { Ok(()) } else { Err(Stop::changed(site)) };
    let (from, to) = ground.place(&step.from)?.zip(ground.place(&step.to)?).ok_or_else(|| Stop::changed(site))?;
    let (at_from, at_to) = (from.stat()?, to.stat()?);
    require(is(at_from, Some(step.node)) && is(at_to, step.displaced))?;
    // What leaves the tree is met here for the first time, so its ctime counts too, unless another name can move that.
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
        return Err(at(&site.path)(io::Error::new(io::ErrorKind::CrossesDevices, why)).into());
    }
    require(!done.as_ref().is_err_and(|error| is_absent(error) || error.kind() == io::ErrorKind::AlreadyExists))?;
    done.map_err(at(&site.path))?;
    // Only what left the tree counts. What went in is the user's to change from this moment on.
    let left_by_to = matches!(step.from, Place::Tree { .. });
    require(
        (!left_by_to || holds(&to, Some(step.node))?) && (step.displaced.is_none() || holds(&from, step.displaced)?),
    )
}

fn holds(spot: &Spot, expected: Option<Version>) -> io::Result<bool> {
    Ok(is(spot.stat()?, expected))
}

fn is(found: Option<Stat>, expected: Option<Version>) -> bool {
    match (expected, found) {
        (Some(version), Some(found)) => version.matches_but_for_ctime(&found),
        (expected, found) => expected.is_none() && found.is_none(),
    }
}

fn set(writer: &Writer, ground: &Ground, site: &Site, ino: u64, (old, new): (&Attr, &Attr)) -> Result<(), Stop> {
    let is_times = matches!(new, Attr::Times { .. });
    let Some((node, stat)) = find(ground, site, ino)? else {
        return if is_times { Ok(()) } else { Err(Stop::changed(site)) };
    };
    // Setting the times of a file that was just edited would hide the edit.
    if is_times && stat.kind() != Kind::Dir && !old.holds(node.as_fd(), &stat)? {
        return Ok(());
    }
    // Only the permission bits, since the system may have dropped the others.
    if let (Attr::Mode(old), Attr::Mode(new)) = (old, new)
        && stat.kind() == Kind::File
        && [old, new].iter().all(|&mode| (mode ^ stat.mode) & 0o777 != 0)
    {
        return Err(Stop::changed(site));
    }
    writer.dirtied(&node)?;
    Ok(writer.set(&node, new).map_err(at(&site.path))?)
}

/// The node at `site`, if it is the inode `ino`.
pub fn find(ground: &Ground, site: &Site, ino: u64) -> io::Result<Option<(std::os::fd::OwnedFd, Stat)>> {
    let Some(node) = ground.root(site).map_or(Ok(None), |root| present(root.node(&site.path)))? else {
        return Ok(None);
    };
    let stat = Stat::of(&node)?;
    Ok((stat.ino == ino).then_some((node, stat)))
}
