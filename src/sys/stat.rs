//! A file's status, as plain data.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{AtFlags, StatxFlags, StatxTimestamp};
use serde::{Deserialize, Serialize};

/// A point in time, as the filesystem counts it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

impl Time {
    pub fn now() -> Self {
        SystemTime::now().into()
    }
}

impl From<StatxTimestamp> for Time {
    fn from(time: StatxTimestamp) -> Self {
        Self { seconds: time.tv_sec, nanos: time.tv_nsec }
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        let nanos = match time.duration_since(UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as i128,
            Err(before) => -(before.duration().as_nanos() as i128),
        };
        Self { seconds: nanos.div_euclid(1_000_000_000) as i64, nanos: nanos.rem_euclid(1_000_000_000) as u32 }
    }
}

impl From<Time> for SystemTime {
    fn from(time: Time) -> Self {
        let whole = Duration::from_secs(time.seconds.unsigned_abs());
        let second = if time.seconds < 0 { UNIX_EPOCH.checked_sub(whole) } else { UNIX_EPOCH.checked_add(whole) };
        second.and_then(|second| second.checked_add(Duration::from_nanos(time.nanos.into()))).unwrap_or(UNIX_EPOCH)
    }
}

/// What kind of thing a name refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Dir,
    Symlink,
    /// A FIFO, a socket or a device node.
    Special,
}

impl Kind {
    pub fn of(mode: u32) -> Self {
        match mode & libc::S_IFMT {
            libc::S_IFREG => Self::File,
            libc::S_IFDIR => Self::Dir,
            libc::S_IFLNK => Self::Symlink,
            _ => Self::Special,
        }
    }
}

/// The result of `statx`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stat {
    pub ino: u64,
    /// Identifies the mount, since a rename cannot cross one even within a filesystem. Not stable across boots.
    pub mount: u64,
    pub size: u64,
    pub blocks: u64,
    pub rdev: u64,
    /// The type and the permission bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub nlink: u32,
    pub atime: Time,
    pub mtime: Time,
    pub ctime: Time,
}

impl Stat {
    /// The status of an open file.
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        Self::at(file, b"")
    }

    /// The status of the entry `name` in `dir`, or of `dir` itself for an empty name. No symlink is followed.
    pub fn at(dir: impl AsFd, name: &[u8]) -> io::Result<Self> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH | AtFlags::NO_AUTOMOUNT;
        let found = rustix::fs::statx(dir, name, flags, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)?;
        Ok(Self {
            ino: found.stx_ino,
            // A btrfs subvolume has a device of its own within one mount.
            mount: found.stx_mnt_id ^ (u64::from(found.stx_dev_major) << 52 | u64::from(found.stx_dev_minor) << 32),
            size: found.stx_size,
            blocks: found.stx_blocks,
            rdev: rustix::fs::makedev(found.stx_rdev_major, found.stx_rdev_minor),
            mode: found.stx_mode.into(),
            uid: found.stx_uid,
            gid: found.stx_gid,
            nlink: found.stx_nlink,
            atime: found.stx_atime.into(),
            mtime: found.stx_mtime.into(),
            ctime: found.stx_ctime.into(),
        })
    }

    pub fn kind(&self) -> Kind {
        Kind::of(self.mode)
    }

    /// Whether this could be renamed into `dir`. Only directories are told apart by device, since overlayfs gives
    /// other nodes the device of the layer that holds them.
    pub fn shares_mount_with(&self, dir: &Self) -> bool {
        if self.kind() == Kind::Dir { self.mount == dir.mount } else { self.mount as u32 == dir.mount as u32 }
    }
}
