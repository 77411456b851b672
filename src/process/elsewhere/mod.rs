//! Mounts for a host that allows no namespaces: `fusermount3` makes them at a private path, and steps run there.
//!
//! ```text
//! the host               serves the mounts, which are outside every root
//! ├─ mounter             runs `fusermount3`; unmounts when the host is done, or dead
//! └─ launcher            one for each step, as a subreaper
//!    └─ supervisor
//!       └─ the command   Landlock refuses its writes to the real roots
//! ```

mod fusermount;
mod landlock;
mod mount_dir;
mod mounter;
mod redirection;
mod visible_mount;

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use self::fusermount::Fusermount;
pub use self::landlock::try_landlock;
use self::mount_dir::MountDir;
pub use self::mount_dir::sweep_mount_dirs;
pub use self::redirection::Redirection;
pub use self::visible_mount::{VisibleMount, unmount_if_dead};
use super::entrance::{EntrancePlan, Plan};
use super::mount_holder::MountHolderHandle;
use super::mount_plan::resolve;
use super::probe::maps_one_user;
use super::step::{Placement, Step};
use super::{Control, Exit, Launch, MountPlan, helper_pool, mount_holder};
use crate::error::Result;
use crate::sys::fork;

/// A FUSE mount of each root, away from the root's own path. Dropping it leaves no mount, process or directory.
pub struct Elsewhere {
    // Fields drop in order: the descriptors, then the mounts, then their directories.
    mounts: Vec<OwnedFd>,
    _mounter: MountHolderHandle,
    _mount_dir: MountDir,
    redirection: Redirection,
}

impl Elsewhere {
    /// Mounts each point of `plan` elsewhere, and returns the mounts' devices in the same order. `records` is the
    /// folder, within `state_dir`, from which [`sweep_mount_dirs`] learns of them.
    pub fn create(plan: &MountPlan, state_dir: &Path, records: &Path) -> Result<(Self, Vec<OwnedFd>)> {
        landlock::check_supported()?;
        let fusermount = Fusermount::find()?;
        let roots = resolve(&plan.points)?;
        let protected = [&roots[..], &[state_dir.into()]].concat();
        let mount_dir = MountDir::new(roots, &protected, records)?;
        let points = Vec::from_iter(mount_dir.roots.iter().zip(&mount_dir.points).map(|(root, at)| (&**root, &**at)));
        let leftovers = mounter::Leftovers { points: true, mount_dir: Some(&mount_dir) };
        let (mounter, devices, mounts) = mounter::start(&fusermount, &points, &plan.source, leftovers)?;
        tracing::debug!(points = ?mount_dir.points, "mounted");
        let redirection = Redirection::new(&mount_dir, protected);
        Ok((Self { mounts, _mounter: mounter, _mount_dir: mount_dir, redirection }, devices))
    }

    /// Whether only the caller's own uid and gid are mapped.
    pub fn is_rootless(&self) -> bool {
        maps_one_user()
    }

    /// Whether the mounter can fail the requests of processes that still hold a mount.
    pub fn can_abort(&self) -> bool {
        self.mounts.iter().all(mount_holder::has_abort_file)
    }

    /// An `O_PATH` descriptor of a mount's root.
    pub fn open_mount(&self, index: usize) -> io::Result<OwnedFd> {
        self.root(index)?.try_clone_to_owned()
    }

    /// Replaces the contents of the file at `path` in a mount.
    pub fn write(&self, index: usize, path: &[u8], contents: &[u8]) -> io::Result<()> {
        let path = CString::new(path)?;
        let root = self.root(index)?;
        helper_pool::once(Some(root), || {
            let (flags, resolve) = (OFlags::WRONLY | OFlags::TRUNC, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
            let file = rustix::fs::openat2(root, &*path, flags, Mode::empty(), resolve)?;
            if rustix::io::write(&file, contents)? == contents.len() { rustix::fs::fsync(file) } else { Err(Errno::IO) }
        })
    }

    fn root(&self, index: usize) -> io::Result<BorrowedFd<'_>> {
        Ok(self.mounts.get(index).ok_or(io::ErrorKind::NotFound)?.as_fd())
    }

    /// Runs one step to its end, in the mounts. On return no process of the step exists, and the mounts have been synced.
    pub fn run(&self, mut launch: Launch, control: &Control) -> Result<Exit> {
        let landlock_ruleset = Some(self.redirection.apply(&mut launch)?);
        let step = Step::start(Placement { landlock_ruleset, ..Placement::default() }, launch, control)?;
        let launcher = step.launcher();
        let exit = step.finish();
        fork::reap(launcher);
        for error in self.mounts.iter().filter_map(|root| helper_pool::sync(root.as_fd()).err()) {
            tracing::debug!("cannot sync the mount: {error}");
        }
        exit
    }

    /// What another process needs to run a command here.
    pub fn entrance(&self) -> EntrancePlan {
        EntrancePlan(Plan::Elsewhere(self.redirection.clone()))
    }
}
