//! A mount in the host's own namespace, at a directory that the user chose, where editors can open it.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use super::fusermount::Fusermount;
use super::mounter;
use crate::error::{Context, Error, Result};
use crate::process::mount_holder::{self, MountHolderHandle};
use crate::sys::mounts;

/// Dropping it unmounts it, and removes the directory if that was made for it.
pub struct VisibleMount {
    // Fields drop in order: the descriptor, then the mount.
    root: OwnedFd,
    _mounter: MountHolderHandle,
    path: PathBuf,
}

impl VisibleMount {
    /// Mounts a view of `root` at `dir`, and returns the mount's device. `dir` may not lie in a `protected` directory.
    pub fn create(root: &Path, dir: &Path, source: &str, protected: &[&Path]) -> Result<(Self, OwnedFd)> {
        let refuse = |why: String| {
            Error::usage(format!("cannot mount at {}: {why}", dir.display()))
                .with_hint("name an empty or new directory outside the tree")
        };
        let fusermount = Fusermount::find()?;
        unmount_if_dead(dir)?;
        let resolved = dir.canonicalize().or_else(|error| match (dir.parent(), dir.file_name()) {
            (Some(parent), Some(name)) if error.kind() == ErrorKind::NotFound => Ok(parent.canonicalize()?.join(name)),
            _ => Err(error),
        });
        let path = resolved.map_err(|error| refuse(error.to_string()).with_source(error))?;
        if let Some(outer) = protected.iter().find(|outer| path.starts_with(outer)) {
            return Err(refuse(format!("it is inside {}", outer.display())));
        }
        if is_our_mount(&path)? {
            return Err(refuse("another attempt is mounted there".into()));
        }
        let is_new = match fs::read_dir(&path).map(|mut entries| entries.next().is_none()) {
            Ok(true) => false,
            Ok(false) => return Err(refuse("it is not empty".into())),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                fs::create_dir(&path).map(|()| true).map_err(|error| refuse(error.to_string()).with_source(error))?
            }
            Err(error) => return Err(refuse(error.to_string()).with_source(error)),
        };
        let leftovers = mounter::Leftovers { points: is_new, ..Default::default() };
        let (mounter, devices, roots) = mounter::start(&fusermount, &[(root, &path)], source, leftovers)?;
        let (device, root) = devices.into_iter().zip(roots).next().ok_or_else(mount_holder::out_of_descriptors)?;
        Ok((Self { root, _mounter: mounter, path }, device))
    }

    /// The directory, with no symlink in its path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the mounter can fail the requests of processes that still hold the mount.
    pub fn can_abort(&self) -> bool {
        mount_holder::has_abort_file(&self.root)
    }
}

/// Unmounts `dir` if it is a mount of ours that nobody serves. That takes killing its server and its mounter together.
pub fn unmount_if_dead(dir: &Path) -> Result<()> {
    let point = dir.parent().zip(dir.file_name()).and_then(|(dir, name)| Some(dir.canonicalize().ok()?.join(name)));
    match point {
        Some(point)
            if is_our_mount(&point)? && rustix::fs::statfs(&point).err() == Some(rustix::io::Errno::NOTCONN) =>
        {
            Fusermount::find()?.unmount(&point)
        }
        _ => Ok(()),
    }
}

fn is_our_mount(point: &Path) -> Result<bool> {
    let mounts = mounts::list().context(|| "cannot list the mounts")?;
    Ok(mounts.iter().any(|mount| mount.point == point && mount.kind == b"fuse.overlay-run"))
}
