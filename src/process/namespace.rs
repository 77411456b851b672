//! The host's handle on an attempt's namespaces and mounts. Dropping it leaves no process, thread or descriptor.

use std::ffi::CString;
use std::net::TcpListener;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{io, mem};

use parking_lot::Mutex;
use rustix::fs::StatVfsMountFlags;
use rustix::mount::MountFlags;
use rustix::process::{Pid, getegid, geteuid};

use super::child::channel::Channel;
use super::child::namespace_fds::NamespaceFds;
use super::elsewhere::VisibleMount;
use super::entrance::{EntrancePlan, Plan, SandboxPlan};
use super::mount_holder::{MountHolder, MountHolderHandle, MountPoint, Reuse, out_of_descriptors};
use super::mount_plan::resolve;
use super::probe::maps_one_user;
use super::sandbox::{Confinement, PreparedSandbox, SharedInit};
use super::step::{Placement, Step};
use super::{Control, Exit, Launch, MountPlan};
use crate::error::{Context, Result};
use crate::sys::{fork, mounts};

/// A private mount namespace with a FUSE mount over each root.
pub struct Namespace {
    // Fields drop in order. The descriptors close first, so that the mount holder's exit is what frees the mounts.
    init: Option<SharedInit>,
    sandbox: Option<PreparedSandbox>,
    namespaces: NamespaceFds,
    mounts: Vec<OwnedFd>,
    /// The paths of the mounts over the plan's points.
    roots: Vec<CString>,
    rootless: bool,
    holder: MountHolderHandle,
    /// Detached copies of the mounts over the plan's points, if those are to be used again.
    copies: Vec<OwnedFd>,
    visible: Option<VisibleMount>,
    finished: FinishedLaunchers,
}

/// A namespace whose mounts are being ended.
pub struct EndingNamespace {
    _rest: (MountHolderHandle, Option<VisibleMount>, FinishedLaunchers),
}

/// Mounts that are in no namespace. They last as long as these descriptors.
#[derive(Default)]
pub struct DetachedMounts {
    /// The user namespace that owns them, unless that is the host's.
    pub users: Option<OwnedFd>,
    pub mounts: Vec<OwnedFd>,
}

impl Namespace {
    /// Mounts over each point, and returns the mounts' devices in the same order. Sends them no request, so the caller
    /// may start serving afterwards.
    ///
    /// The mounts over the empty directories `views` follow those of the plan. They are for a sandbox to show parts of.
    pub fn create_with_views(plan: &MountPlan, views: &[PathBuf]) -> Result<(Self, Vec<OwnedFd>)> {
        Self::create_from(plan, views, None, None)
    }

    /// As [`Self::create_with_views`], but [`Self::detach`] can then save the mounts over the points. If `earlier` has
    /// any mounts, it uses those. The caller has their devices, and must ignore what is returned in their place.
    pub fn create_reusable(
        plan: &MountPlan,
        views: &[PathBuf],
        earlier: DetachedMounts,
    ) -> Result<(Self, Vec<OwnedFd>)> {
        Self::create_from(plan, views, None, Some(earlier))
    }

    /// As [`Self::create_with_views`], for a plan with one point, over which it binds `visible`. Two mounts of one
    /// layer would have two caches that disagree.
    pub fn create_with_bind(plan: &MountPlan, visible: VisibleMount) -> Result<Self> {
        Ok(Self::create_from(plan, &[], Some(visible), None)?.0)
    }

    fn create_from(
        plan: &MountPlan,
        views: &[PathBuf],
        visible: Option<VisibleMount>,
        earlier: Option<DetachedMounts>,
    ) -> Result<(Self, Vec<OwnedFd>)> {
        let bound = visible.as_ref().map(|visible| CString::new(visible.path().as_os_str().as_bytes()));
        // The views are mounted first, since a point may hold them.
        let points = [views, &resolve(&plan.points)?].concat();
        let (channel, holders_end) = Channel::pair().context(|| "cannot create a socket")?;
        let reuse = earlier
            .map(|DetachedMounts { users, mounts }| Reuse::new(users, mounts, &plan.source, views.len(), &holders_end));
        let mut holder = MountHolder {
            reuse: reuse.transpose().context(|| "cannot name the mount")?,
            channel: holders_end,
            source: CString::new(plan.source.as_str()).context(|| "cannot name the mount")?,
            points: points.iter().map(|path| mount_point(path, !views.contains(path))).collect::<Result<_>>()?,
            bound: bound.transpose().context(|| "cannot name the mount")?,
            mounts: Vec::with_capacity(points.len()),
            uid: geteuid(),
            gid: getegid(),
        };
        let roots = holder.points.iter().skip(views.len()).map(|point| point.path.clone()).collect();
        let (holder, own_user_namespace) = MountHolderHandle::start(channel, move || holder.spawn())?;
        let rootless = own_user_namespace || maps_one_user();

        let (mounts, root, users) = holder.receive(Path::new("/"))?;
        if own_user_namespace && users.is_none() {
            return Err(out_of_descriptors());
        }
        let namespaces = NamespaceFds { users: users.filter(|_| own_user_namespace), mounts, root, net: None };
        let (mut devices, mut mounts, mut copies) = (Vec::new(), Vec::new(), Vec::new());
        for path in &points {
            let (device, root, copy) = holder.receive(path)?;
            devices.push(device);
            mounts.push(root);
            copies.extend(copy);
        }
        devices.rotate_left(views.len());
        mounts.rotate_left(views.len());
        tracing::debug!(?points, rootless, "mounted");
        let finished = FinishedLaunchers::default();
        Ok((
            Self { init: None, sandbox: None, namespaces, mounts, roots, rootless, holder, copies, visible, finished },
            devices,
        ))
    }

    #[cfg(test)]
    pub fn create(plan: &MountPlan) -> Result<(Self, Vec<OwnedFd>)> {
        Self::create_with_views(plan, &[])
    }

    /// Ends the namespace, but not the mounts over the plan's points. Returns those, unless a process is still using one.
    /// The caller must have closed what it got from [`Self::open_mount`].
    pub fn detach(self) -> Option<DetachedMounts> {
        let Self { init, sandbox, namespaces, mounts, roots, holder, copies, finished, .. } = self;
        let NamespaceFds { users, mounts: namespace, root, .. } = namespaces;
        drop((init, sandbox, namespace, root, mounts, finished));
        (copies.len() == roots.len() && holder.detach()).then_some(DetachedMounts { users, mounts: copies })
    }

    /// Has the mount holder begin to end the mounts. Dropping the result waits for it.
    pub fn begin_to_end(self) -> EndingNamespace {
        let Self { init, sandbox, namespaces, mounts, holder, copies, visible, finished, .. } = self;
        drop((init, sandbox, namespaces, mounts, copies));
        holder.hang_up();
        EndingNamespace { _rest: (holder, visible, finished) }
    }

    /// Puts every later step in a sandbox, and returns its listeners. The mounts must be being served.
    pub fn build_sandbox(&mut self, confinement: &Confinement) -> Result<Vec<TcpListener>> {
        let (sandbox, listeners) = PreparedSandbox::build(&self.namespaces, &self.mounts, confinement)?;
        self.sandbox = Some(sandbox);
        Ok(listeners)
    }

    /// Makes the host's file `path` readable to steps, and returns the path that they must use. A sandbox gets a copy.
    pub fn share_file(&self, path: &Path) -> Result<PathBuf> {
        let Some(sandbox) = &self.sandbox else { return Ok(path.into()) };
        sandbox.share_file(path).context(|| format!("cannot copy {} into the sandbox", path.display()))
    }

    /// See [`PreparedSandbox::shared_dir`]. `None` without a sandbox.
    pub fn shared_dir(&self) -> Option<(BorrowedFd<'_>, &Path)> {
        self.sandbox.as_ref().map(PreparedSandbox::shared_dir)
    }

    /// What another process needs to run a command here. All that come this way share one sandbox.
    pub fn entrance(&mut self) -> Result<(EntrancePlan, Vec<BorrowedFd<'_>>)> {
        let has_users = self.namespaces.users.is_some();
        let Some(sandbox) = &self.sandbox else {
            let plan = Plan::Namespaces { has_users, sandbox: None };
            return Ok((EntrancePlan(plan), self.namespaces.descriptors().collect()));
        };
        sandbox.check_roots_in_place()?;
        let init = self.init.take().map_or_else(|| sandbox.start_shared_init(), Ok)?;
        let SharedInit { namespaces, shared, .. } = &*self.init.insert(init);
        let (places, grants): (Vec<_>, Vec<_>) = sandbox.grants().unzip();
        let plan = Plan::Namespaces { has_users, sandbox: Some(SandboxPlan { net: shared.net.is_none(), grants }) };
        Ok((EntrancePlan(plan), namespaces.descriptors().chain(shared.descriptors()).chain(places).collect()))
    }

    /// Ends every process in the shared sandbox, if there is one.
    pub fn end_shared_sandbox(&mut self) {
        self.init = None;
    }

    /// Whether dropping this ends the mounts, even while a process outside the attempt holds one.
    pub fn can_abort(&self) -> bool {
        self.visible.as_ref().is_none_or(VisibleMount::can_abort)
    }

    /// Whether only the caller's own uid and gid are mapped.
    pub fn is_rootless(&self) -> bool {
        self.rootless
    }

    /// An `O_PATH` descriptor of a mount's root. A helper process can reach the mount by it while it is being served.
    pub fn open_mount(&self, index: usize) -> io::Result<OwnedFd> {
        self.mounts.get(index).ok_or(io::ErrorKind::NotFound)?.try_clone()
    }

    /// Runs one step to its end. On return no process of the step exists, and the mounts have been synced.
    pub fn run(&self, step: Launch, control: &Control) -> Result<Exit> {
        self.finished.reap();
        let sandbox = self.sandbox.as_ref();
        let confiner = sandbox.map(|sandbox| sandbox.confiner(&step)).transpose()?;
        let namespaces = sandbox.map_or(&self.namespaces, |sandbox| &sandbox.namespaces);
        let placement = Placement {
            namespaces: Some(namespaces),
            roots: &self.roots,
            confiner: confiner.as_ref(),
            ..Placement::default()
        };
        let step = Step::start(placement, step, control)?;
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
