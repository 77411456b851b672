//! Sets metadata in steps of one system call each, so that a crash never leaves a step half done.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::{AtFlags, CWD, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::change::{Altered, Meta};
use crate::sys::dir::path_of;
use crate::sys::stat::{Kind, Stat, Time};
use crate::sys::xattr;

const PERMISSIONS: u32 = 0o7777;
pub const SET_ID: u32 = 0o6000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Attr {
    Owner { uid: u32, gid: u32 },
    Xattr { name: Vec<u8>, value: Option<Vec<u8>> },
    Mode(u32),
    Times { atime: Time, mtime: Time },
}

impl Attr {
    pub fn times(meta: &Meta) -> Self {
        Self::Times { atime: meta.atime, mtime: meta.mtime }
    }

    /// Whether `node`, whose status is `stat`, has this value. The atime is ignored, since reading changes it.
    pub fn holds(&self, node: BorrowedFd, stat: &Stat) -> io::Result<bool> {
        Ok(match self {
            Self::Owner { uid, gid } => (stat.uid, stat.gid) == (*uid, *gid),
            Self::Xattr { name, value } => xattr::read_all(node)?.get(name) == value.as_ref(),
            Self::Mode(mode) => (stat.mode ^ mode) & PERMISSIONS == 0,
            Self::Times { mtime, .. } => is_stored_as(*mtime, stat.mtime),
        })
    }

    /// Sets this on `node`, which may be an `O_PATH` descriptor. What only root or the owner may do is best effort.
    pub fn set(&self, node: BorrowedFd) -> Result<(), Errno> {
        match self {
            Self::Owner { uid, gid } => set_owner(node, *uid, *gid),
            Self::Xattr { name, value } => {
                let done = match value {
                    Some(value) => rustix::fs::setxattr(path_of(node), &name[..], value, XattrFlags::empty()),
                    None => rustix::fs::removexattr(path_of(node), &name[..]),
                };
                match done {
                    Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok(()),
                    Err(Errno::PERM | Errno::ACCESS) if !name.starts_with(b"user.") => Ok(()),
                    done => done,
                }
            }
            Self::Mode(mode) => {
                let mode = Mode::from_raw_mode(mode & PERMISSIONS);
                match rustix::fs::fchmod(node, mode) {
                    Err(Errno::BADF) => rustix::fs::chmod(path_of(node), mode),
                    done => done,
                }
            }
            Self::Times { atime, mtime } => {
                let spec = |time: &Time| Timespec { tv_sec: time.seconds, tv_nsec: time.nanos.into() };
                let times = Timestamps { last_access: spec(atime), last_modification: spec(mtime) };
                let done = match rustix::fs::futimens(node, &times) {
                    Err(Errno::BADF) => rustix::fs::utimensat(CWD, path_of(node), &times, AtFlags::empty()),
                    done => done,
                };
                if done == Err(Errno::PERM) { Ok(()) } else { done }
            }
        }
    }
}

/// Whether setting the time `given` can result in `found`. Some filesystems round down, FAT by up to two seconds.
pub fn is_stored_as(given: Time, found: Time) -> bool {
    let nanos = |time: Time| i128::from(time.seconds) * 1_000_000_000 + i128::from(time.nanos);
    let (given, found) = (nanos(given), nanos(found));
    [1, 100, 1000, 10_000_000, 1_000_000_000, 2_000_000_000].iter().any(|tick| given - given.rem_euclid(*tick) == found)
}

fn set_owner(node: BorrowedFd, uid: u32, gid: u32) -> Result<(), Errno> {
    // An id of `u32::MAX` asks chown to leave that id unchanged.
    let (uid, gid) = ((uid != u32::MAX).then(|| Uid::from_raw(uid)), (gid != u32::MAX).then(|| Gid::from_raw(gid)));
    let chown = |uid| rustix::fs::chownat(node, "", uid, gid, AtFlags::EMPTY_PATH);
    // EINVAL is the answer for an id that this user namespace does not map.
    let refused = |error| error == Errno::INVAL || (error == Errno::PERM && !rustix::process::geteuid().is_root());
    match chown(uid) {
        Err(error) if refused(error) => chown(None).or_else(|error| if refused(error) { Ok(()) } else { Err(error) }),
        done => done,
    }
}

/// `old`, with the `altered` parts of `new`.
pub fn merged(old: &Meta, new: &Meta, altered: Altered) -> Meta {
    let pick = |take_new| if take_new { new } else { old };
    Meta {
        mode: pick(altered.mode).mode,
        uid: pick(altered.owner).uid,
        gid: pick(altered.owner).gid,
        atime: pick(altered.times).atime,
        mtime: pick(altered.times).mtime,
        xattrs: pick(altered.xattrs).xattrs.clone(),
    }
}

/// The steps from `old` to `new`, as pairs of old and new value, without timestamps. Their order also works in reverse.
pub fn steps(old: &Meta, new: &Meta) -> Vec<(Attr, Attr)> {
    let owner = |meta: &Meta| Attr::Owner { uid: meta.uid, gid: meta.gid };
    let xattr = |meta: &Meta, name: &Vec<u8>| Attr::Xattr { name: name.clone(), value: meta.xattrs.get(name).cloned() };
    let names: BTreeSet<_> = old.xattrs.keys().chain(new.xattrs.keys()).collect();
    let xattrs: Vec<_> = names.into_iter().map(|name| (xattr(old, name), xattr(new, name))).collect();
    // chown clears the set-id bits, and setting an xattr needs write permission. Both get a step of their own.
    let mut passing = old.mode;
    if owner(old) != owner(new) {
        passing &= !SET_ID;
    }
    if old.xattrs != new.xattrs {
        passing |= 0o200;
    }
    let has_mode = Kind::of(old.mode) != Kind::Symlink;
    let mut steps = Vec::from_iter(has_mode.then_some((Attr::Mode(old.mode), Attr::Mode(passing))));
    steps.push((owner(old), owner(new)));
    steps.extend(xattrs);
    steps.extend(has_mode.then_some((Attr::Mode(passing), Attr::Mode(new.mode))));
    steps.retain(|(old, new)| old != new);
    steps
}

/// Whether `name` is a security label, which the kernel gives to every node by itself.
pub fn is_security_label(name: &[u8]) -> bool {
    matches!(name, b"security.selinux" | b"security.SMACK64" | b"security.ima" | b"security.evm")
}
