//! The host's handle on an attempt's namespaces and mounts. Dropping it leaves no process, thread or descriptor.

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{io, mem};

use parking_lot::Mutex;
use rustix::fs::StatVfsMountFlags;
use rustix::mount::MountFlags;
use rustix::process::{Pid, getegid, geteuid};

use super::child::channel::Channel;
use super::child::namespace_fds::NamespaceFds;
use super::mount_holder::{MountHolder, MountHolderHandle, MountPoint, out_of_descriptors};
use super::mount_plan::resolve;
use super::probe::maps_one_user;
use super::sandbox::{Confinement, PreparedSandbox};
use super::step::Step;
use super::{Control, Exit, Launch, MountPlan, helper_pool};
use crate::error::{Context, Result};
use crate::sys::{fork, mounts};

/// A private mount namespace with a FUSE mount over each root.
pub struct Namespace {
    // Fields drop in order. The descriptors close first, so that the mount holder's exit is what frees the mounts.
    sandbox: Option<PreparedSandbox>,
    namespaces: NamespaceFds,
    mounts: Vec<OwnedFd>,
    rootless: bool,
    _holder: MountHolderHandle,
    finished: FinishedLaunchers,
}

impl Namespace {
    /// Mounts over each point, and returns the mounts' devices in the same order. Sends them no request, so the caller
    /// may start serving afterwards.
    ///
    /// The mounts over the empty directories `views` follow those of the plan. They are for a sandbox to show parts of.
    pub fn create_with_views(plan: &MountPlan, views: &[PathBuf]) -> Result<(Self, Vec<OwnedFd>)> {
        // The views are mounted first, since a point may hold them.
        let points = [views, &resolve(&plan.points)?].concat();
        let (channel, holders_end) = Channel::pair().context(|| "cannot create a socket")?;
        let mut holder = MountHolder {
            channel: holders_end,
            source: CString::new(plan.source.as_str()).context(|| "cannot name the mount")?,
            points: points.iter().map(|path| mount_point(path, !views.contains(path))).collect::<Result<_>>()?,
            mounts: Vec::with_capacity(points.len()),
            uid: geteuid(),
            gid: getegid(),
        };
        let (holder, own_user_namespace) = MountHolderHandle::start(channel, move || holder.spawn())?;
        let rootless = own_user_namespace || maps_one_user();

        let (mounts, root, users) = holder.receive(Path::new("/"))?;
        if own_user_namespace && users.is_none() {
            return Err(out_of_descriptors());
        }
        let namespaces = NamespaceFds { users: users.filter(|_| own_user_namespace), mounts, root };
        let (mut devices, mut mounts): (Vec<_>, Vec<_>) = points
            .iter()
            .map(|path| holder.receive(path).map(|(device, root, _)| (device, root)))
            .collect::<Result<_>>()?;
        devices.rotate_left(views.len());
        mounts.rotate_left(views.len());
        tracing::debug!(?points, rootless, "mounted");
        let finished = FinishedLaunchers::default();
        Ok((Self { sandbox: None, namespaces, mounts, rootless, _holder: holder, finished }, devices))
    }

    #[cfg(test)]
    pub fn create(plan: &MountPlan) -> Result<(Self, Vec<OwnedFd>)> {
        Self::create_with_views(plan, &[])
    }

    /// Puts every later step in a sandbox. The mounts must be being served.
    pub fn build_sandbox(&mut self, confinement: &Confinement) -> Result<()> {
        self.sandbox = Some(PreparedSandbox::build(&self.namespaces, &self.mounts, confinement)?);
        Ok(())
    }

    /// Makes the host's file `path` readable to steps, and returns the path that they must use. A sandbox gets a copy.
    pub fn share_file(&self, path: &Path) -> Result<PathBuf> {
        let Some(sandbox) = &self.sandbox else { return Ok(path.into()) };
        sandbox.share_file(path).context(|| format!("cannot copy {} into the sandbox", path.display()))
    }

    /// Whether only the caller's own uid and gid are mapped.
    pub fn is_rootless(&self) -> bool {
        self.rootless
    }

    /// An `O_PATH` descriptor of a mount's root. A helper process can reach the mount by it while it is being served.
    pub fn open_mount(&self, index: usize) -> io::Result<OwnedFd> {
        self.mounts.get(index).ok_or(io::ErrorKind::NotFound)?.try_clone()
    }

    /// Sends a mount's dirty pages to its server.
    pub fn sync(&self, index: usize) -> io::Result<()> {
        helper_pool::sync(self.mounts.get(index).ok_or(io::ErrorKind::NotFound)?.as_fd())
    }

    /// Runs one step to its end. On return no process of the step exists.
    pub fn run(&self, step: Launch, control: &Control) -> Result<Exit> {
        self.finished.reap();
        let sandbox = self.sandbox.as_ref();
        let confiner = sandbox.map(|sandbox| sandbox.confiner(&step)).transpose()?;
        let namespaces = sandbox.map_or(&self.namespaces, |sandbox| &sandbox.namespaces);
        let step = Step::start(Some(namespaces), confiner.as_ref(), None, step, control)?;
        let launcher = step.launcher();
        let exit = step.finish();
        match exit {
            Ok(_) => self.finished.0.lock().push(launcher),
            Err(_) => fork::reap(launcher),
        }
        exit.and_then(|exit| sandbox.map_or(Ok(()), PreparedSandbox::check_roots_in_place).map(|()| exit))
    }
}

/// Launchers whose steps have ended. They are reaped later, because each may still be freeing its step's namespaces,
/// which waits on the kernel.
#[derive(Default)]
struct FinishedLaunchers(Mutex<Vec<Pid>>);

impl FinishedLaunchers {
    fn reap(&self) {
        let launchers = mem::take(&mut *self.0.lock());
        launchers.into_iter().for_each(fork::reap);
    }
}

impl Drop for FinishedLaunchers {
    fn drop(&mut self) {
        self.reap();
    }
}

fn mount_point(path: &Path, shares_flags: bool) -> Result<MountPoint> {
    let doing = || format!("cannot mount over {}", path.display());
    let beneath = if shares_flags { mounts::flags_at(path).context(doing)? } else { StatVfsMountFlags::empty() };
    let mut flags = MountFlags::empty();
    flags.set(MountFlags::NOSUID, beneath.contains(StatVfsMountFlags::NOSUID));
    flags.set(MountFlags::NODEV, beneath.contains(StatVfsMountFlags::NODEV));
    flags.set(MountFlags::NOEXEC, beneath.contains(StatVfsMountFlags::NOEXEC));
    Ok(MountPoint { path: CString::new(path.as_os_str().as_bytes()).context(doing)?, flags })
}
