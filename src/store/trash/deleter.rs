//! Deletes files off the foreground.
//!
//! What is to be deleted is first renamed into the state directory's `garbage` folder. Nothing reads that folder, so a
//! deleter can be killed at any moment, and the next one goes on. Whoever empties it holds its `flock`.
//!
//! A few small files are deleted at once, which is cheaper than a fork. For more, a forked child does the work. It may
//! outlive this process, and it is the copy of a threaded program, so [`Deleter`] never allocates.

use std::ffi::CStr;
use std::fs;
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sched::CloneFlags;
use nix::sys::signal::SigSet;
use rustix::fs::{AtFlags, CWD, FlockOperation, Mode, OFlags, RawDir, ResolveFlags, SeekFrom};
use rustix::io::{Errno, retry_on_intr};

use crate::error::{Context, Result};
use crate::store::{Store, make_private};
use crate::sys::dir::Dir;
use crate::sys::remove::remove_all;
use crate::sys::stat::Stat;
use crate::sys::threads::detach;
use crate::sys::{fork, signal, title};

const GARBAGE: &str = "garbage";
/// How much is deleted in the foreground. Each name costs 1, and each [`BLOCKS_PER_UNIT`] of a file cost 1 more.
const FOREGROUND_BUDGET: u64 = 32;
/// 128 KiB.
const BLOCKS_PER_UNIT: u64 = 256;
const NICE: i32 = 10;

impl Store {
    fn garbage_dir(&self) -> PathBuf {
        self.state_dir.join(GARBAGE)
    }

    /// Takes `path`, a file or folder in the state directory, out of its place by one rename. Returns whether it was
    /// there. Follow with [`Self::start_deleting`] or [`Self::finish_deleting`].
    pub fn delete_later(&self, path: &Path) -> io::Result<bool> {
        let garbage = self.garbage_dir();
        // If the disk is too full for the folder, the rename fails too.
        let _ = make_private(&garbage);
        let moved = fs::symlink_metadata(path).and_then(|found| match found.is_file() && found.nlink() > 1 {
            // This frees nothing, so it is quick. And a rename onto another link to the file would do nothing.
            true => fs::remove_file(path),
            false => fs::rename(path, garbage.join(found.ino().to_string())),
        });
        match (moved, path.parent().zip(path.file_name())) {
            (Ok(()), _) => Ok(true),
            (Err(_), _) if fs::symlink_metadata(path).is_err_and(|error| error.kind() == io::ErrorKind::NotFound) => {
                Ok(false)
            }
            // A rename can need space, and deleting must work on a full disk.
            (Err(_), Some((parent, name))) => remove_all(&Dir::open(parent)?, name.as_encoded_bytes()).map(|()| true),
            (Err(error), None) => Err(error),
        }
    }

    /// Sees to it that all garbage is deleted, including what a killed deleter left. It waits for little of that.
    pub fn start_deleting(&self) {
        let Ok(garbage) = open_folder(CWD, &self.garbage_dir()) else { return };
        let mut deleter = Deleter { garbage: garbage.as_fd(), budget: Some(FOREGROUND_BUDGET), removed: 0 };
        if deleter.run_unless_locked() == Err(OVER_BUDGET)
            && let Err(error) = delete_in_child(garbage.as_fd())
        {
            tracing::debug!("the garbage is left for a later command: {error}");
        }
    }

    /// Deletes all garbage, and returns once its space is free.
    pub fn finish_deleting(&self) -> Result<()> {
        let path = self.garbage_dir();
        let finish = || {
            let garbage = match open_folder(CWD, &path) {
                Err(Errno::NOENT) => return Ok(()),
                garbage => garbage?,
            };
            retry_on_intr(|| rustix::fs::flock(&garbage, FlockOperation::LockExclusive))?;
            let dir = Dir::from(garbage);
            // One failure must not keep the rest from being removed.
            let remove_each = |names: Vec<Vec<u8>>| Vec::from_iter(names.iter().map(|name| remove_all(&dir, name)));
            let removed =
                dir.list(b"").map(remove_each).and_then(|results| results.into_iter().collect::<io::Result<()>>());
            // Closing is not enough while a child that another thread forked still shares the descriptor.
            rustix::fs::flock(&dir, FlockOperation::Unlock)?;
            removed
        };
        finish().context(|| format!("cannot empty {}", path.display()))
    }
}

fn open_folder(parent: impl AsFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    rustix::fs::openat(parent, path, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

/// Forks a deleter. On return it has let go of all that it inherited: descriptors, and so pipes and locks, the
/// terminal and the working directory.
fn delete_in_child(garbage: BorrowedFd<'_>) -> io::Result<()> {
    let (mut is_detached, tell) = io::pipe()?;
    let mut keep = [garbage.as_raw_fd(), tell.as_raw_fd()];
    keep.sort_unstable();
    let child = fork::spawn(CloneFlags::empty(), &mut || {
        let _ = rustix::process::setsid();
        let _ = rustix::process::chdir(c"/");
        fork::close_all_but(&keep);
        title::set(c"overlay-delete");
        let _ = (&tell).write(b"!");
        fork::close(tell.as_raw_fd());
        signal::reset_for_exec();
        let _ = SigSet::empty().thread_set_mask();
        let _ = rustix::process::nice(NICE);
        let _ = Deleter { garbage, budget: None, removed: 0 }.run_unless_locked();
    })?;
    drop(tell);
    // If this process ends first, the child goes to init. A second fork would not do: this process may be a subreaper.
    detach("reap-deleter", move || fork::reap(child));
    is_detached.read_exact(&mut [0])
}

const OVER_BUDGET: Errno = Errno::TIMEDOUT;

struct Deleter<'a> {
    garbage: BorrowedFd<'a>,
    budget: Option<u64>,
    /// How many names it has removed or moved up.
    removed: u64,
}

impl Deleter<'_> {
    /// Empties the folder, as far as that is possible. It stops if another deleter is at work, since that one looks
    /// for more after it has released the lock.
    fn run_unless_locked(&mut self) -> rustix::io::Result<()> {
        let garbage = self.garbage;
        while has_entries(garbage)? {
            rustix::fs::flock(garbage, FlockOperation::NonBlockingLockExclusive)?;
            let before = self.removed;
            let passed = each_entry(garbage, |name| self.remove(name));
            rustix::fs::flock(garbage, FlockOperation::Unlock)?;
            passed?;
            if self.removed == before {
                break;
            }
        }
        Ok(())
    }

    /// Removes an entry of the garbage folder. Its subfolders are moved up for a later pass, so any depth takes the same
    /// stack and descriptors. What cannot be removed is skipped.
    fn remove(&mut self, name: &CStr) -> rustix::io::Result<()> {
        if !self.unlink_unless_folder(self.garbage, name)? {
            return Ok(());
        }
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let beneath = ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS;
        let Ok(folder) = rustix::fs::openat2(self.garbage, name, flags, Mode::empty(), beneath) else { return Ok(()) };
        each_entry(folder.as_fd(), |name| {
            if self.unlink_unless_folder(folder.as_fd(), name)? {
                self.removed += u64::from(self.move_up(folder.as_fd(), name).is_ok());
            }
            Ok(())
        })?;
        self.removed += u64::from(rustix::fs::unlinkat(self.garbage, name, AtFlags::REMOVEDIR).is_ok());
        Ok(())
    }

    /// Returns whether `name` is a folder, which is then made writable.
    fn unlink_unless_folder(&mut self, dir: BorrowedFd<'_>, name: &CStr) -> rustix::io::Result<bool> {
        if let Some(budget) = &mut self.budget {
            let blocks = Stat::at(dir, name.to_bytes()).map_or(0, |found| found.blocks);
            *budget = budget.checked_sub(1 + blocks / BLOCKS_PER_UNIT).ok_or(OVER_BUDGET)?;
        }
        let unlinked = rustix::fs::unlinkat(dir, name, AtFlags::empty());
        self.removed += u64::from(unlinked.is_ok());
        let is_folder = unlinked == Err(Errno::ISDIR);
        let status = || rustix::fs::statx(dir, name, AtFlags::SYMLINK_NOFOLLOW, rustix::fs::StatxFlags::MODE);
        if is_folder && status().is_ok_and(|found| found.stx_mode & 0o700 != 0o700) {
            let _ = rustix::fs::chmodat(dir, name, Mode::RWXU, AtFlags::empty());
        }
        Ok(is_folder)
    }

    /// Renames a folder into the garbage folder, under its inode number. This fails for a mount point.
    fn move_up(&self, dir: BorrowedFd<'_>, name: &CStr) -> rustix::io::Result<()> {
        let inode = rustix::fs::statx(dir, name, AtFlags::SYMLINK_NOFOLLOW, rustix::fs::StatxFlags::INO)?.stx_ino;
        rustix::fs::renameat(dir, name, self.garbage, rustix::path::DecInt::new(inode).as_c_str())
    }
}

fn has_entries(dir: BorrowedFd<'_>) -> rustix::io::Result<bool> {
    match each_entry(dir, |_| Err(Errno::NOTEMPTY)) {
        Err(Errno::NOTEMPTY) => Ok(true),
        listed => listed.map(|()| false),
    }
}

fn each_entry(dir: BorrowedFd<'_>, mut visit: impl FnMut(&CStr) -> rustix::io::Result<()>) -> rustix::io::Result<()> {
    rustix::fs::seek(dir, SeekFrom::Start(0))?;
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut entries = RawDir::new(dir, &mut buffer);
    while let Some(entry) = entries.next() {
        let entry = entry?;
        if entry.file_name() != c"." && entry.file_name() != c".." {
            visit(entry.file_name())?;
        }
    }
    Ok(())
}
