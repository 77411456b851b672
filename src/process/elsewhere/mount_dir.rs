//! The private directory that holds an attempt's mount points, and its removal after a run that died.
//!
//! The mount points have the same relative layout as the roots, so git's relative paths between them still work. The
//! directory is in use exactly while someone holds the `flock` on it. A symlink in the state directory records where it
//! is.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::fusermount::Fusermount;
use crate::error::{Context, Error, Result};
use crate::sys::dir::Dir;
use crate::sys::mounts;
use crate::sys::remove::remove_all;

const PREFIX: &str = "overlay-run-at-";
const POINTS: &str = "in";
const TEMP: &str = "tmp";

pub struct MountDir {
    path: PathBuf,
    pub lock: File,
    pub record: PathBuf,
    pub roots: Vec<PathBuf>,
    /// Where each root is mounted.
    pub points: Vec<PathBuf>,
}

impl MountDir {
    /// Creates a mount directory outside every `protected` directory.
    pub fn new(roots: Vec<PathBuf>, protected: &[PathBuf], records: &Path) -> Result<Self> {
        // Ubuntu's AppArmor profile for fusermount3 allows mounts in only a few places, these among them.
        let bases = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).into_iter();
        let bases = bases.chain([std::env::temp_dir(), "/tmp".into()]).filter_map(|base| base.canonicalize().ok());
        let mut builder = tempfile::Builder::new();
        builder.prefix(PREFIX).permissions(Permissions::from_mode(0o700));
        let made = bases
            .filter(|base| !protected.iter().any(|dir| base.starts_with(dir)))
            .find_map(|base| builder.tempdir_in(base).ok())
            .ok_or_else(|| {
                Error::failed("there is no directory outside the tree in which to mount it")
                    .with_hint("set TMPDIR to one that you can write")
            })?;
        let lock = File::open(&made).and_then(|lock| lock.lock().map(|()| lock));
        let (lock, path) = (lock.context(|| format!("cannot lock {}", made.path().display()))?, made.keep());

        let mut above = roots.iter().take(1).flat_map(|tree| tree.ancestors().skip(1));
        let top = above.find(|dir| roots.iter().all(|root| root.starts_with(dir))).unwrap_or(Path::new("/"));
        let points = roots.iter().filter_map(|root| root.strip_prefix(top).ok());
        let points = points.map(|rest| path.join(POINTS).join(rest)).collect();
        let mount_dir = Self { record: records.join(path.file_name().unwrap_or_default()), path, lock, roots, points };
        mount_dir
            .populate(records)
            .context(|| format!("cannot prepare {}", mount_dir.path.display()))
            .map(|()| mount_dir)
    }

    fn populate(&self, records: &Path) -> io::Result<()> {
        let make = |dir: &Path| fs::DirBuilder::new().recursive(true).mode(0o700).create(dir);
        make(records)?;
        std::os::unix::fs::symlink(&self.path, &self.record)?;
        self.points.iter().chain([&self.temp()]).try_for_each(|dir| make(dir))?;
        // Read-only, so that a write to `../file` fails. Otherwise it would succeed and never reach the tree.
        self.parent_dirs().iter().try_for_each(|dir| fs::set_permissions(dir, Permissions::from_mode(0o500)))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// For steps that cannot use the usual temporary directory.
    pub fn temp(&self) -> PathBuf {
        self.path.join(TEMP)
    }

    /// This directory and those between it and the mount points, children first.
    pub fn parent_dirs(&self) -> Vec<PathBuf> {
        let above = self.points.iter().flat_map(|point| point.ancestors().skip(1));
        BTreeSet::from_iter(above.filter(|dir| dir.starts_with(&self.path))).into_iter().rev().map(Into::into).collect()
    }
}

impl Drop for MountDir {
    fn drop(&mut self) {
        if let Err(error) = unmount_and_remove(&self.path, &self.record) {
            tracing::debug!(%error, "left for a later sweep");
        }
        // Closing is not enough while a child that another thread forked still shares the descriptor.
        let _ = self.lock.unlock();
    }
}

/// Unmounts and removes each mount directory in `records` whose run is dead.
pub fn sweep_mount_dirs(records: &Path) -> Result<()> {
    for record in fs::read_dir(records).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let Ok(path) = fs::read_link(&record) else { continue };
        let is_ours = |mount_dir: &File| {
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(PREFIX.as_bytes()))
                && mount_dir.metadata().is_ok_and(|found| found.uid() == rustix::process::geteuid().as_raw())
        };
        match File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_DIRECTORY).open(&path) {
            Ok(mount_dir) if is_ours(&mount_dir) && mount_dir.try_lock().is_ok() => unmount_and_remove(&path, &record)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => drop(fs::remove_file(&record)),
            _ => {}
        }
    }
    Ok(())
}

fn unmount_and_remove(mount_dir: &Path, record: &Path) -> Result<()> {
    if mount_dir.exists() {
        let mounts = mounts::list().context(|| "cannot list the mounts")?;
        for mount in mounts.iter().filter(|mount| mount.point.starts_with(mount_dir)) {
            Fusermount::find()?.unmount(&mount.point)?;
        }
        let remove = || {
            fs::set_permissions(mount_dir, Permissions::from_mode(0o700))?;
            remove_all(&Dir::open(mount_dir)?, TEMP.as_bytes())?;
            remove_empty(mount_dir)
        };
        remove().context(|| format!("cannot remove {}", mount_dir.display()))?;
    }
    let _ = fs::remove_file(record);
    Ok(())
}

/// Removes only directories, so that a file which root wrote beside the mounts stays. Enters no mount.
fn remove_empty(dir: &Path) -> io::Result<()> {
    match fs::remove_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
        done => return done,
    }
    fs::set_permissions(dir, Permissions::from_mode(0o700))?;
    for entry in fs::read_dir(dir)?.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
        remove_empty(&entry.path())?;
    }
    match fs::remove_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
        done => done,
    }
}
