//! Every write that a commit makes goes through [`Writer`]. Each call passes through a [`Disk`], where tests inject
//! faults. The writer remembers what is dirty until the next [`Writer::sync`].

pub mod errors;
pub mod metadata;
pub mod read_only;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use parking_lot::Mutex;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use serde::Serialize;

use self::errors::is_unsupported;
use self::metadata::Attr;
use crate::store::FEW_FILES;
use crate::store::format::{self, Magic};
use crate::sys::dir::{Dir, path_of};
use crate::sys::remove::remove_all;
use crate::sys::stat::{Kind, Stat};
use crate::sys::xattr;

/// The kinds of call that change the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Create,
    Write,
    Link,
    Set,
    Rename,
    RenameNoReplace,
    Exchange,
    Remove,
    Sync,
}

/// Carries out a call. Tests implement this to make calls fail.
pub trait Disk: Sync {
    fn perform(&self, call: Call, act: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()>;
}

pub struct RealDisk;

impl Disk for RealDisk {
    fn perform(&self, _: Call, act: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> {
        act()
    }
}

/// A name in a directory.
pub type Entry<'a> = (&'a Dir, &'a [u8]);

pub struct Writer<'a> {
    disk: &'a dyn Disk,
    unsynced: Mutex<Unsynced>,
}

#[derive(Default)]
struct Unsynced {
    /// The dirty nodes, by mount and inode. Once `many` is set, whole filesystems are synced, so one node for each
    /// further mount is enough.
    nodes: HashMap<(u64, u64), Option<File>>,
    many: bool,
}

impl<'a> Writer<'a> {
    pub fn new(disk: &'a dyn Disk) -> Self {
        Self { disk, unsynced: Mutex::default() }
    }

    fn call<T, E: Into<io::Error>>(&self, call: Call, mut act: impl FnMut() -> Result<T, E>) -> io::Result<T> {
        let mut outcome = None;
        self.disk.perform(call, &mut || act().map(|value| outcome = Some(value)).map_err(Into::into))?;
        outcome.ok_or_else(|| Errno::IO.into())
    }

    /// Makes a file with mode 0600, which must not exist yet.
    pub fn create(&self, (dir, name): Entry, fill: impl Fn(&File) -> io::Result<()>) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let file = File::from(self.call(Call::Create, || dir.open_with(name, flags))?);
        self.call(Call::Write, || fill(&file))?;
        self.dirtied_dir(dir)?;
        self.dirtied(&file)?;
        Ok(file)
    }

    /// Writes a state file, replacing any that a crash left under the name.
    pub fn store(&self, at: Entry, magic: &Magic, value: &impl Serialize) -> io::Result<File> {
        self.remove(at)?;
        self.create(at, |file| format::write(file, magic, value))
    }

    /// Writes a state file atomically. It is renamed to `at` once it, and every earlier write, is durable.
    pub fn publish(&self, at: Entry, magic: &Magic, value: &impl Serialize) -> io::Result<()> {
        let unnamed = [at.1, b".new"].concat();
        self.store((at.0, &unnamed), magic, value)?;
        self.sync()?;
        self.replace((at.0, &unnamed), at)?;
        self.sync()
    }

    /// Makes a directory with mode 0700.
    pub fn make_dir(&self, (dir, name): Entry) -> io::Result<Dir> {
        self.call(Call::Create, || rustix::fs::mkdirat(dir, name, Mode::RWXU))?;
        let made = dir.dir(name)?;
        self.dirtied_dir(dir)?;
        self.dirtied(&made)?;
        Ok(made)
    }

    pub fn ensure_dir(&self, at: Entry) -> io::Result<Dir> {
        match at.0.stat(at.1)?.is_none().then(|| self.make_dir(at)) {
            // Another thread may have made it meanwhile.
            Some(Err(error)) if error.kind() == io::ErrorKind::AlreadyExists => at.0.dir(at.1),
            made => made.unwrap_or_else(|| at.0.dir(at.1)),
        }
    }

    pub fn symlink(&self, (dir, name): Entry, target: &[u8]) -> io::Result<()> {
        self.call(Call::Create, || rustix::fs::symlinkat(target, dir, name))?;
        self.dirtied_dir(dir)
    }

    pub fn make_special(&self, (dir, name): Entry, mode: u32, rdev: u64) -> io::Result<()> {
        self.call(Call::Create, || rustix::fs::mknodat(dir, name, FileType::from_raw_mode(mode), Mode::RUSR, rdev))?;
        self.dirtied_dir(dir)
    }

    pub fn link(&self, from: Entry, to: Entry) -> io::Result<()> {
        self.call(Call::Link, || rustix::fs::linkat(from.0, from.1, to.0, to.1, AtFlags::empty()))?;
        self.dirtied_dir(to.0)
    }

    pub fn set(&self, node: impl AsFd, attr: &Attr) -> io::Result<()> {
        self.call(Call::Set, || attr.set(node.as_fd()))
    }

    /// Sets the inode flags of an open node, and says whether its filesystem took them.
    pub fn set_flags(&self, node: impl AsFd, flags: u32) -> io::Result<bool> {
        self.call(Call::Set, || io::Result::Ok(xattr::set_flags(&node, flags).is_ok()))
    }

    /// Renames over whatever is at `to`: for the state directory only.
    pub fn replace(&self, from: Entry, to: Entry) -> io::Result<()> {
        self.rename_with(Call::Rename, from, to, RenameFlags::empty())
    }

    /// Renames, unless something is at `to`.
    pub fn rename(&self, from: Entry, to: Entry) -> io::Result<()> {
        match self.rename_with(Call::RenameNoReplace, from, to, RenameFlags::NOREPLACE) {
            Err(error) if is_unsupported(&error) && to.0.stat(to.1)?.is_some() => Err(Errno::EXIST.into()),
            Err(error) if is_unsupported(&error) => self.replace(from, to),
            done => done,
        }
    }

    pub fn exchange(&self, one: Entry, other: Entry) -> io::Result<()> {
        self.rename_with(Call::Exchange, one, other, RenameFlags::EXCHANGE)
    }

    fn rename_with(&self, call: Call, from: Entry, to: Entry, flags: RenameFlags) -> io::Result<()> {
        self.dirtied_dir(from.0)?;
        self.dirtied_dir(to.0)?;
        self.call(call, || match call {
            Call::Rename => rustix::fs::renameat(from.0, from.1, to.0, to.1),
            _ => rustix::fs::renameat_with(from.0, from.1, to.0, to.1, flags),
        })
    }

    /// Removes something of our own, with all that is in it, if it is there.
    pub fn remove(&self, (dir, name): Entry) -> io::Result<()> {
        if dir.stat(name)?.is_none() {
            return Ok(());
        }
        self.call(Call::Remove, || remove_all(dir, name))?;
        self.dirtied_dir(dir)
    }

    /// Removes a directory, if it is empty.
    pub fn remove_dir(&self, (dir, name): Entry) -> io::Result<()> {
        self.call(Call::Remove, || rustix::fs::unlinkat(dir, name, AtFlags::REMOVEDIR))?;
        self.dirtied_dir(dir)
    }

    /// Includes `node` in the next sync.
    pub fn dirtied(&self, node: impl AsFd) -> io::Result<()> {
        Stat::of(&node).map(|stat| self.dirtied_with(node, &stat))
    }

    /// As [`Self::dirtied`], where its status is at hand.
    pub fn dirtied_with(&self, node: impl AsFd, stat: &Stat) {
        self.note(node, (stat.mount, stat.ino), stat.kind());
    }

    fn dirtied_dir(&self, dir: &Dir) -> io::Result<()> {
        dir.identity().map(|identity| self.note(dir, identity, Kind::Dir))
    }

    fn note(&self, node: impl AsFd, (mount, ino): (u64, u64), kind: Kind) {
        let Unsynced { nodes, many } = &mut *self.unsynced.lock();
        let covered = *many && nodes.iter().any(|(&(other, _), file)| other == mount && file.is_some());
        if !covered && !nodes.contains_key(&(mount, ino)) {
            // Reopen it read-only: an `O_PATH` descriptor cannot be synced, and a writable one must not stay open.
            let file = matches!(kind, Kind::File | Kind::Dir).then(|| File::open(path_of(&node)).ok()).flatten();
            *many |= file.is_none() || nodes.len() >= 2 * FEW_FILES;
            nodes.insert((mount, if file.is_some() { ino } else { 0 }), file);
        }
    }

    /// Includes the whole filesystem of `dir` in the next sync, for what a dead process may have left unsynced.
    pub fn dirtied_filesystem(&self, dir: &Dir) -> io::Result<()> {
        self.unsynced.lock().many = true;
        self.dirtied_dir(dir)
    }

    /// Syncs a filesystem that has been written to, which leaves the next [`Self::sync`] less to wait for. Other threads
    /// can go on writing. A failure must stop the commit, since the kernel reports a write error only once.
    pub fn sync_ahead(&self) -> io::Result<()> {
        let dirty = self.unsynced.lock().nodes.values().flatten().next().map(File::try_clone);
        dirty.transpose()?.map_or(Ok(()), |file| self.disk.perform(Call::Sync, &mut || Ok(rustix::fs::syncfs(&file)?)))
    }

    /// Makes every write so far durable.
    pub fn sync(&self) -> io::Result<()> {
        let Unsynced { nodes, many } = std::mem::take(&mut *self.unsynced.lock());
        if !many {
            return nodes.values().flatten().try_for_each(|file| {
                match self.disk.perform(Call::Sync, &mut || file.sync_all()) {
                    // Some filesystems have no way to sync a directory.
                    Err(error) if is_unsupported(&error) => Ok(()),
                    done => done,
                }
            });
        }
        let mut mounts: HashMap<u64, Option<File>> = HashMap::new();
        for ((mount, _), file) in nodes {
            let chosen = mounts.entry(mount).or_default();
            *chosen = chosen.take().or(file);
        }
        mounts.values().try_for_each(|file| {
            self.disk.perform(Call::Sync, &mut || match file {
                Some(file) => Ok(rustix::fs::syncfs(file)?),
                None => {
                    rustix::fs::sync();
                    Ok(())
                }
            })
        })
    }
}
