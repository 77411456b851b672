//! The mount holder's part in mounts that outlive their namespace. Nothing that runs in the holder allocates.
//!
//! A detached copy of a mount keeps its superblock, and so the kernel's caches. A later holder attaches that copy in a
//! namespace of its own. So no mount of one attempt's namespace is left in the next, and none pins a disk meanwhile.
//!
//! Each mount lies on an empty, read-only tmpfs. That gives it the attempt's [label](LABEL_PREFIX). It also keeps a
//! process that has joined the namespace from reaching the real tree, once the mount is gone.

use std::ffi::{CStr, CString, NulError};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use nix::sched::{CloneFlags, setns, unshare};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatVfsMountFlags, StatxFlags, fstatvfs};
use rustix::mount::{MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount, move_mount, open_tree, unmount};

use crate::process::child::channel::{Channel, Report};
use crate::process::child::failure::{At, Failure, Stage};
use crate::sys::mounts::LABEL_PREFIX;

pub struct Reuse {
    users: Option<OwnedFd>,
    /// Empty, or a detached mount for each point from `first_point` on.
    earlier: Vec<OwnedFd>,
    label: CString,
    /// The mounts over the points before this one end with the namespace.
    pub(super) first_point: usize,
    /// The descriptors that the holder keeps open, in ascending order.
    pub(super) kept: Vec<RawFd>,
}

impl Reuse {
    pub fn new(
        users: Option<OwnedFd>,
        earlier: Vec<OwnedFd>,
        source: &str,
        first_point: usize,
        channel: &Channel,
    ) -> Result<Self, NulError> {
        let needed = users.iter().chain(&earlier).map(AsFd::as_fd).chain([channel.as_fd()]);
        let mut kept = Vec::from_iter(needed.map(|fd| fd.as_raw_fd()));
        kept.sort_unstable();
        Ok(Self { users, earlier, label: CString::new([LABEL_PREFIX, source].concat())?, first_point, kept })
    }

    pub(super) fn has_user_namespace(&self) -> bool {
        self.users.is_some()
    }

    /// Only the user namespace that made a mount can abort it.
    pub(super) fn join_user_namespace(&self) -> Result<(), Failure> {
        let Some(users) = &self.users else { return Ok(()) };
        setns(users, CloneFlags::CLONE_NEWUSER).at(Stage::Join)?;
        unshare(CloneFlags::CLONE_NEWNS).at(Stage::MountNamespace)
    }

    /// Mounts over `path`, the point at `index`, and reports that. Returns the mount's root. If there is no earlier mount,
    /// `mount_new` makes one, and returns its device and its root.
    pub(super) fn mount(
        &self,
        index: usize,
        path: &CStr,
        channel: &Channel,
        mount_new: impl FnOnce() -> Result<(OwnedFd, OwnedFd), Failure>,
    ) -> Result<OwnedFd, Failure> {
        // Programs take the last line of `mountinfo` for the mount on top, and an older mount is listed earlier. So a new
        // copy goes on top, which can be made only of a mount that is attached.
        let earlier = self.earlier.get(index - self.first_point);
        earlier.map_or(Ok(()), |earlier| attach(earlier, path)).at(Stage::Mount)?;
        mount(&*self.label, path, c"tmpfs", MountFlags::RDONLY, c"mode=0").at(Stage::Mount)?;
        let (device, root) = match earlier {
            Some(earlier) => {
                (None, copy(earlier).and_then(|root| attach(&root, path).map(|()| root)).at(Stage::Mount)?)
            }
            None => mount_new().map(|(device, root)| (Some(device), root))?,
        };
        let detached = copy(&root).at(Stage::Mount)?;
        let descriptors = [device.as_ref().unwrap_or(&root), &root, &detached].map(AsFd::as_fd);
        channel.send_with(Report::Mounted, &descriptors).at(Stage::Handover).map(|()| root)
    }

    /// If the host has asked for it, unmounts the reusable mounts, and takes their `roots` out. Returns whether that
    /// worked for all. It fails for a mount in which any process has a file open, or its working directory.
    pub(super) fn detach_if_asked<'a>(
        &self,
        channel: &Channel,
        paths: impl Iterator<Item = &'a CStr> + Clone,
        roots: &mut Vec<OwnedFd>,
    ) -> bool {
        let has_message = poll(&mut [PollFd::new(channel, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        if !has_message || channel.receive() != Some(true) {
            return false;
        }
        let open = |path: &CStr| rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok();
        while let Some(index) = roots.len().checked_sub(1).filter(|&index| index >= self.first_point) {
            let Some(path) = paths.clone().nth(index) else { return false };
            // The tree may have moved, or a step may have mounted something over it.
            if open(path).and_then(|top| mount_id(&top)).is_none_or(|top| Some(top) != roots.last().and_then(mount_id))
            {
                return false;
            }
            // A step of root's can remount the superblock, and a later attempt would inherit that.
            let remounted = StatVfsMountFlags::RDONLY | StatVfsMountFlags::SYNCHRONOUS;
            if roots.last().is_none_or(|root| fstatvfs(root).is_ok_and(|found| found.f_flag.intersects(remounted))) {
                return false;
            }
            roots.pop();
            if unmount(path, UnmountFlags::NOFOLLOW).is_err() {
                roots.extend(open(path));
                return false;
            }
        }
        true
    }
}

fn copy(root: &OwnedFd) -> rustix::io::Result<OwnedFd> {
    open_tree(
        root,
        c"",
        OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
    )
}

fn attach(detached: &OwnedFd, path: &CStr) -> rustix::io::Result<()> {
    move_mount(detached, c"", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
}

fn mount_id(root: &OwnedFd) -> Option<u64> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    Some(rustix::fs::statx(root, c"", flags, StatxFlags::MNT_ID).ok()?.stx_mnt_id)
}
