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

use std::ffi::{CString, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use self::fusermount::Fusermount;
pub use self::landlock::try_landlock;
use self::mount_dir::MountDir;
pub use self::mount_dir::sweep_mount_dirs;
use super::mount_holder::MountHolderHandle;
use super::mount_plan::resolve;
use super::probe::maps_one_user;
use super::step::Step;
use super::{Control, Exit, Launch, MountPlan, helper_pool, mount_holder};
use crate::error::{Error, Result};
use crate::sys::fork;

/// A FUSE mount of each root, away from the root's own path. Dropping it leaves no mount, process or directory.
pub struct Elsewhere {
    // Fields drop in order: the descriptors, then the mounts, then their directories.
    mounts: Vec<OwnedFd>,
    _mounter: MountHolderHandle,
    mount_dir: MountDir,
    /// The directories that steps may not write to: the roots and the state directory.
    protected: Vec<PathBuf>,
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
        let (mounter, devices, mounts) = mounter::start(&fusermount, &mount_dir, &plan.source)?;
        tracing::debug!(points = ?mount_dir.points, "mounted");
        Ok((Self { mounts, _mounter: mounter, mount_dir, protected }, devices))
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

    /// Sends a mount's dirty pages to its server.
    pub fn sync(&self, index: usize) -> io::Result<()> {
        helper_pool::sync(self.root(index)?)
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

    /// Runs one step to its end, in the mounts. On return no process of the step exists.
    pub fn run(&self, mut launch: Launch, control: &Control) -> Result<Exit> {
        launch.cwd = self.mount_dir.mounted_path(&launch.cwd).ok_or_else(|| {
            Error::usage(format!("--elsewhere cannot start in {}, which is outside the tree", launch.cwd.display()))
                .with_hint("from there every path leads to the real tree; change into the tree first")
        })?;
        self.redirect(&mut launch);
        let landlock_ruleset = landlock::prepare(&self.protected, self.mount_dir.path(), &launch)?;
        let step = Step::start(None, None, Some(landlock_ruleset), launch, control)?;
        let launcher = step.launcher();
        let exit = step.finish();
        fork::reap(launcher);
        exit
    }

    /// Rewrites `PATH`, `GIT_*` and `PWD` so that they lead into the mounts. Replaces `TMPDIR` if it would be
    /// read-only.
    fn redirect(&self, launch: &mut Launch) {
        let moved = |path: PathBuf| self.mount_dir.mounted_path(&path).unwrap_or(path);
        for (name, value) in &mut launch.env {
            if name == "PATH" {
                *value = std::env::join_paths(std::env::split_paths(value).map(moved)).unwrap_or(value.clone());
            } else if name.as_encoded_bytes().starts_with(b"GIT_") {
                *value = moved(value.clone().into()).into();
            }
        }
        let temp = launch.env.iter().find(|(name, value)| name == "TMPDIR" && !value.is_empty());
        let temp = Path::new(temp.map_or("/tmp".as_ref(), |(_, value)| value.as_os_str())).canonicalize();
        // The Landlock rules forbid creating anything in a directory that holds a root.
        let is_read_only =
            temp.is_ok_and(|temp| self.protected.iter().any(|path| path.starts_with(&temp) || temp.starts_with(path)));
        let own =
            [("PWD", launch.cwd.clone())].into_iter().chain(is_read_only.then(|| ("TMPDIR", self.mount_dir.temp())));
        for (name, value) in own {
            launch.env.retain(|(other, _)| other != name);
            launch.env.push((name.into(), OsString::from(value)));
        }
    }
}
