//! The host's handle on an attempt's namespaces and mounts. Dropping it leaves no process, thread or descriptor.

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::{fs, io, mem};

use nix::errno::Errno;
use nix::mount::MsFlags;
use nix::sched::CloneFlags;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{Pid, getegid, geteuid};
use parking_lot::Mutex;
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, StatxFlags};

use super::child::channel::{Channel, Report};
use super::child::failure::{At, Failure, Stage};
use super::mount_holder::{Keeper, MountPoint};
use super::sandbox::Enclosure;
use super::step::Step;
use super::step::launcher::Entrance;
use super::{Control, Exit, Launch, MountPlan, Walls, helper_pool};
use crate::error::{Context, Error, Result};
use crate::sys::fork;

/// A private mount namespace with a FUSE mount over each root.
pub struct Namespace {
    // Fields drop in order. The descriptors go first, so that the keeper's exit is what frees the mounts.
    enclosure: Option<Enclosure>,
    entrance: Entrance,
    mounts: Vec<OwnedFd>,
    rootless: bool,
    _keeper: KeeperHandle,
    spent: SpentLaunchers,
}

impl Namespace {
    /// Mounts over each point, and returns the mounts' devices in the same order. Sends them no request, so the caller
    /// may start serving afterwards.
    ///
    /// The mounts over the empty directories `views` follow those of the plan. They are for a sandbox to show parts of.
    pub fn create_with_views(plan: &MountPlan, views: &[PathBuf]) -> Result<(Self, Vec<OwnedFd>)> {
        // The views are mounted first, since a point may hold them.
        let points = [views, &resolve(&plan.points)?].concat();
        let (channel, keepers_end) = Channel::pair().context(|| "cannot create a socket")?;
        let mut keeper = Keeper {
            channel: keepers_end,
            source: CString::new(plan.source.as_str()).context(|| "cannot name the mount")?,
            points: points.iter().map(|path| mount_point(path, !views.contains(path))).collect::<Result<_>>()?,
            mounts: Vec::with_capacity(points.len()),
            uid: geteuid(),
            gid: getegid(),
        };
        let (keeper, own_user_namespace) = KeeperHandle::start(channel, move || fork_keeper(&mut keeper))?;
        let rootless = own_user_namespace || maps_one_user();

        let (mounts, root, users) = keeper.receive(Path::new("/"))?;
        if own_user_namespace && users.is_none() {
            return Err(out_of_descriptors());
        }
        let entrance = Entrance { users: users.filter(|_| own_user_namespace), mounts, root };
        let (mut devices, mut mounts): (Vec<_>, Vec<_>) = points
            .iter()
            .map(|path| keeper.receive(path).map(|(device, root, _)| (device, root)))
            .collect::<Result<_>>()?;
        devices.rotate_left(views.len());
        mounts.rotate_left(views.len());
        tracing::debug!(?points, rootless, "mounted");
        let spent = SpentLaunchers::default();
        Ok((Self { enclosure: None, entrance, mounts, rootless, _keeper: keeper, spent }, devices))
    }

    #[cfg(test)]
    pub fn create(plan: &MountPlan) -> Result<(Self, Vec<OwnedFd>)> {
        Self::create_with_views(plan, &[])
    }

    /// Puts every later step in a sandbox. The mounts must be being served.
    pub fn enclose(&mut self, walls: &Walls) -> Result<()> {
        self.enclosure = Some(Enclosure::build(&self.entrance, &self.mounts, walls)?);
        Ok(())
    }

    /// The path by which steps can read the host's file `path`, as it is now.
    pub fn post(&self, path: &Path) -> Result<PathBuf> {
        let Some(enclosure) = &self.enclosure else { return Ok(path.into()) };
        enclosure.post(path).context(|| format!("cannot copy {} into the sandbox", path.display()))
    }

    /// Whether only the caller's own uid and gid are mapped.
    pub fn is_rootless(&self) -> bool {
        self.rootless
    }

    /// An `O_PATH` descriptor of a mount's root, by which a proxy can reach the mount while it is being served.
    pub fn open_mount(&self, index: usize) -> io::Result<OwnedFd> {
        self.mounts.get(index).ok_or(io::ErrorKind::NotFound)?.try_clone()
    }

    /// Sends a mount's dirty pages to its server.
    pub fn sync(&self, index: usize) -> io::Result<()> {
        helper_pool::sync(self.mounts.get(index).ok_or(io::ErrorKind::NotFound)?.as_fd())
    }

    /// Runs one step to its end. On return no process of the step exists.
    pub fn run(&self, step: Launch, control: &Control) -> Result<Exit> {
        self.spent.reap();
        let enclosure = self.enclosure.as_ref();
        let cell = enclosure.map(|enclosure| enclosure.cell(&step)).transpose()?;
        let entrance = enclosure.map_or(&self.entrance, |enclosure| &enclosure.entrance);
        let step = Step::start(Some(entrance), cell.as_ref(), None, step, control)?;
        let launcher = step.launcher();
        let exit = step.finish();
        match exit {
            Ok(_) => self.spent.0.lock().push(launcher),
            Err(_) => fork::reap(launcher),
        }
        exit.and_then(|exit| enclosure.map_or(Ok(()), Enclosure::check).map(|()| exit))
    }
}

/// Launchers whose steps have ended. They are reaped later, because each may still be freeing its step's namespaces,
/// which waits on the kernel.
#[derive(Default)]
struct SpentLaunchers(Mutex<Vec<Pid>>);

impl SpentLaunchers {
    fn reap(&self) {
        let launchers = mem::take(&mut *self.0.lock());
        launchers.into_iter().for_each(fork::reap);
    }
}

impl Drop for SpentLaunchers {
    fn drop(&mut self) {
        self.reap();
    }
}

/// The keeper, and the thread that is its parent. The kernel tells a child of its parent *thread's* death, so that
/// thread lives exactly as long as the keeper is wanted, whichever threads create and use the namespace.
pub struct KeeperHandle {
    channel: Channel,
    parent: Option<JoinHandle<()>>,
}

impl KeeperHandle {
    /// Calls `fork` on the new thread, and passes on what that returns beside the child's pid.
    pub fn start<T: Copy + Send + 'static>(
        channel: Channel,
        fork: impl FnOnce() -> Result<(Pid, T), Failure> + Send + 'static,
    ) -> Result<(Self, T)> {
        let (tell, told) = mpsc::channel();
        let parent = thread::Builder::new().name("keeper".into()).spawn(move || {
            let forked = fork();
            let _ = tell.send(forked);
            if let Ok((pid, _)) = forked {
                fork::reap(pid);
            }
        });
        let handle = Self { channel, parent: Some(parent.context(|| "cannot start a thread")?) };
        let forked = told.recv().context(|| "cannot start the process that mounts")?;
        let (_, told) = forked.map_err(|failure| failure.explain(Path::new("/")))?;
        Ok((handle, told))
    }

    /// The descriptors of the keeper's next report, which is about `subject`.
    pub fn receive(&self, subject: &Path) -> Result<(OwnedFd, OwnedFd, Option<OwnedFd>)> {
        match self.channel.receive_with() {
            Some((Report::Failed(failure), _)) => Err(failure.explain(subject)),
            Some((_, [Some(first), Some(second), third])) => Ok((first, second, third)),
            Some(_) => Err(out_of_descriptors()),
            None => Err(Error::failed("the process that mounts was killed")),
        }
    }
}

impl Drop for KeeperHandle {
    fn drop(&mut self) {
        self.channel.hang_up();
        if let Some(parent) = self.parent.take() {
            let _ = parent.join();
        }
    }
}

/// The kernel drops the descriptors of a message that the receiver has no room for.
fn out_of_descriptors() -> Error {
    Failure::new(Stage::Handover, Errno::EMFILE).explain(Path::new("/"))
}

/// Fails on a kernel before 5.8, the first whose `statx` tells mounts apart, and where `openat2` is filtered out.
pub fn check_kernel() -> Result<()> {
    let status = rustix::fs::statx(rustix::fs::CWD, c"/", AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID);
    let opened = rustix::fs::openat2(
        rustix::fs::CWD,
        c"/",
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    );
    let lacking = match opened {
        Err(rustix::io::Errno::NOSYS | rustix::io::Errno::PERM) => "openat2",
        _ if !status.is_ok_and(|status| status.stx_mask & StatxFlags::MNT_ID.bits() != 0) => "mount ids in statx",
        _ => return Ok(()),
    };
    Err(Error::failed(format!("the kernel lacks {lacking}"))
        .with_hint("overlay-run needs Linux 5.8 or later, and a container's seccomp profile that is no older"))
}

pub fn try_device() -> Result<()> {
    super::mount_holder::open_device().map(drop).map_err(|failure| failure.explain(Path::new("/")))
}

/// Fails unless a user namespace can be made, and gives the right to mount. AppArmor may allow the one alone.
pub fn try_user_namespace() -> Result<()> {
    let (channel, keepers_end) = Channel::pair().context(|| "cannot create a socket")?;
    let (source, points, mounts) = Default::default();
    let mut keeper = Keeper { channel: keepers_end, source, points, mounts, uid: geteuid(), gid: getegid() };
    let (keeper, _) = KeeperHandle::start(channel, move || fork_rootless_keeper(&mut keeper))?;
    keeper.receive(Path::new("/")).map(drop)
}

/// Also says whether the keeper needed a user namespace. Trying is the only sure test of privilege: uid 0 may lack the
/// capability, and another user may hold it.
fn fork_keeper(keeper: &mut Keeper) -> Result<(Pid, bool), Failure> {
    match fork::spawn(CloneFlags::CLONE_NEWNS, &mut || keeper.live(false)) {
        Err(Errno::EPERM) => fork_rootless_keeper(keeper),
        result => Ok((result.at(Stage::MountNamespace)?, false)),
    }
}

fn fork_rootless_keeper(keeper: &mut Keeper) -> Result<(Pid, bool), Failure> {
    let namespaces = CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS;
    Ok((fork::spawn(namespaces, &mut || keeper.live(true)).at(Stage::UserNamespace)?, true))
}

/// Whether the caller is already in a user namespace of one user, as under `unshare -r`.
pub fn maps_one_user() -> bool {
    fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.split_whitespace().skip(2).eq(["1"]))
}

pub fn resolve(points: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut resolved: Vec<PathBuf> = Vec::new();
    for point in points {
        let point = fs::canonicalize(point).context(|| format!("cannot mount over {}", point.display()))?;
        // Paths start beneath a mount over the root directory, so it would capture nothing.
        if point.parent().is_none() {
            return Err(Error::usage("the root directory cannot be the tree")
                .with_hint("run from the project's directory, or name it with `--tree`"));
        }
        if let Some(other) = resolved.iter().find(|other| other.starts_with(&point) || point.starts_with(other)) {
            let (one, other) = (point.display(), other.display());
            return Err(Error::failed(format!("cannot mount over both {other} and {one}: one holds the other")));
        }
        resolved.push(point);
    }
    Ok(resolved)
}

fn mount_point(path: &Path, shares_flags: bool) -> Result<MountPoint> {
    let doing = || format!("cannot mount over {}", path.display());
    let beneath = if shares_flags { statvfs(path).context(doing)?.flags() } else { FsFlags::empty() };
    let mut flags = MsFlags::empty();
    flags.set(MsFlags::MS_NOSUID, beneath.contains(FsFlags::ST_NOSUID));
    flags.set(MsFlags::MS_NODEV, beneath.contains(FsFlags::ST_NODEV));
    flags.set(MsFlags::MS_NOEXEC, beneath.contains(FsFlags::ST_NOEXEC));
    Ok(MountPoint { path: CString::new(path.as_os_str().as_bytes()).context(doing)?, flags })
}
