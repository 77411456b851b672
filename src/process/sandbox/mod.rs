//! Enforces a sandbox. The caller says what steps may see, in a [`Confinement`].
//!
//! `root` builds the root directory once for the attempt; it is where paths are shown or hidden. `confine` sets up the
//! rest for each step, with a `seccomp` filter and a `landlock` ruleset that the host prepares. If any part cannot be
//! enforced, that is an error and the command does not start. The commands of a live attempt share one `init`.

mod confine;
mod confinement;
mod init;
mod isolation;
mod landlock;
mod network;
mod policy;
mod root;
mod seccomp;

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, StatxFlags};

pub use self::confine::Confiner;
pub use self::confinement::{Confinement, Place};
pub use self::init::{SharedInit, SharedNamespaces};
pub use self::landlock::Grant;
pub use self::policy::StepPolicy;
use self::root::SHARED_FILES_DIR;
use super::Launch;
use super::helper_pool::{HelperPool, HelperResult};
use crate::error::{Context, Error, Result};
use crate::process::child::namespace_fds::NamespaceFds;

/// An attempt's sandbox, ready for steps.
pub struct PreparedSandbox {
    pub(super) namespaces: NamespaceFds,
    /// Opens paths in the sandbox, which may lead through our own mounts.
    opener: HelperPool,
    shared_files: OwnedFd,
    /// The places that steps may write to. They are held open so that no step can swap one for another.
    grants: Vec<(PathBuf, OwnedFd, Grant)>,
    policy: StepPolicy,
}

impl PreparedSandbox {
    /// Builds the root directory from the mounts of the namespace `outer`. `mounts` must be being served. Also returns
    /// the listeners that `confinement` asks for.
    pub fn build(
        outer: &NamespaceFds,
        mounts: &[OwnedFd],
        confinement: &Confinement,
    ) -> Result<(Self, Vec<TcpListener>)> {
        let mut policy = StepPolicy::new(confinement.net)?;
        let (mut namespaces, shared_files) = root::build(outer, mounts, confinement)?;
        let mut listeners = Vec::new();
        if !confinement.listen.is_empty() {
            let (namespace, bound) = network::build(outer.users.as_ref(), &confinement.listen)?;
            (namespaces.net, listeners, policy.isolation.has_proxy) = (Some(namespace), bound, true);
        }
        let opener = HelperPool::new(namespaces.root.try_clone().context(|| "cannot open a descriptor")?, open_in_root);
        let granted = confinement.places.iter().filter_map(|(path, place)| match place {
            Place::Mount(_) => Some((path.as_path(), Grant::Layer)),
            Place::View { writable: true, .. } | Place::Private => Some((path, Grant::Throwaway)),
            Place::Host { writable: true } => Some((path, Grant::Host)),
            _ => None,
        });
        let grants = granted
            .chain([(Path::new("/dev"), Grant::Devices), (Path::new(SHARED_FILES_DIR), Grant::Channel)])
            .map(|(path, grant)| {
                let place =
                    open_within(&opener, path).context(|| format!("cannot open {} in the sandbox", path.display()));
                Ok((path.to_owned(), place?, grant))
            });
        Ok((Self { grants: grants.collect::<Result<_>>()?, namespaces, opener, shared_files, policy }, listeners))
    }

    /// Prepares what confines one step.
    pub fn confiner(&self, launch: &Launch) -> Result<Confiner<'_>> {
        self.policy.confiner(self.namespaces.root.as_fd(), self.grants(), launch)
    }

    pub(super) fn grants(&self) -> impl Iterator<Item = (BorrowedFd<'_>, Grant)> {
        self.grants.iter().map(|(_, place, grant)| (place.as_fd(), *grant))
    }

    pub(super) fn start_shared_init(&self) -> Result<SharedInit> {
        SharedInit::start(&self.namespaces, self.policy.isolation.shared())
    }

    /// The directory that steps can read but not write: a descriptor through which we can, and its path for them.
    pub fn shared_dir(&self) -> (BorrowedFd<'_>, &Path) {
        (self.shared_files.as_fd(), Path::new(SHARED_FILES_DIR))
    }

    /// Copies the file at `path` into the sandbox, and returns its path there.
    pub fn share_file(&self, path: &Path) -> io::Result<PathBuf> {
        let name = path.file_name().ok_or(io::ErrorKind::InvalidInput)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
        let mut copy = File::from(rustix::fs::openat(&self.shared_files, name, flags, Mode::RUSR | Mode::WUSR)?);
        io::copy(&mut File::open(path)?, &mut copy)?;
        Ok(Path::new(SHARED_FILES_DIR).join(name))
    }

    /// Fails if a root's path no longer leads to its mount. A step could otherwise rename a directory above the tree,
    /// and leave a look-alike for the verifier to pass.
    pub fn check_roots_in_place(&self) -> Result<()> {
        let mount_of = |place: &OwnedFd| {
            let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
            rustix::fs::statx(place, c"", flags, StatxFlags::MNT_ID).ok().map(|found| found.stx_mnt_id)
        };
        for (path, place, _) in self.grants.iter().filter(|(_, _, grant)| *grant == Grant::Layer) {
            let found = open_within(&self.opener, path).ok().as_ref().and_then(mount_of);
            if found.is_none() || found != mount_of(place) {
                return Err(Error::failed(format!("{} is no longer at its place in the sandbox", path.display()))
                    .with_hint("no step may move or close a directory above it"));
            }
        }
        Ok(())
    }
}

fn open_within(opener: &HelperPool, path: &Path) -> io::Result<OwnedFd> {
    Ok(opener.call(&[path.as_os_str().as_bytes(), b"\0"].concat())?.ok_or(io::ErrorKind::NotFound)?)
}

/// `path` ends in a NUL.
fn open_in_root(root: BorrowedFd<'_>, path: &[u8]) -> HelperResult {
    let path = CStr::from_bytes_with_nul(path).or(Err(rustix::io::Errno::INVAL))?;
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
    rustix::fs::openat2(root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve).map(Some)
}
