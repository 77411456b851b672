//! The mount holder: a forked process that makes the mounts, passes them to the host, and aborts them at the end.
//!
//! If the host is killed while one of its threads waits on its own mount, it never finishes exiting. Its FUSE devices
//! then stay open, and everything in the mount hangs. So the mount holder watches the one thread that forked it, which
//! waits on nothing else. When that thread dies, the mount holder aborts the FUSE connections.

mod handle;
mod reuse;

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::SIGUSR1;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags};
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind, mount_change, unmount};
use rustix::process::{Gid, Pid, Signal, Uid, set_parent_process_death_signal, setpgid};

pub use self::handle::{MountHolderHandle, out_of_descriptors};
pub use self::reuse::Reuse;
use crate::process::child::channel::{Channel, Report};
use crate::process::child::failure::{At, Failure, Stage};
use crate::process::child::stack_string::StackString;
use crate::sys::fork;

pub struct MountPoint {
    pub path: CString,
    /// The mount flags to copy from the filesystem underneath.
    pub flags: MountFlags,
}

pub struct MountHolder {
    pub channel: Channel,
    pub source: CString,
    pub points: Vec<MountPoint>,
    /// A mount that exists already, to bind over each point instead of making a new one.
    pub bound: Option<CString>,
    /// Set if mounts are to outlive the namespace.
    pub reuse: Option<Reuse>,
    /// Starts empty, with capacity for each point, so that the child does not allocate.
    pub mounts: Vec<OwnedFd>,
    pub uid: Uid,
    pub gid: Gid,
}

impl MountHolder {
    /// Forks the mount holder, and says whether it needed a user namespace.
    ///
    /// Trying is the only sure test of privilege: uid 0 may lack the capability, and another user may hold it.
    pub fn spawn(&mut self) -> Result<(Pid, bool), Failure> {
        if self.reuse.as_ref().is_some_and(Reuse::has_user_namespace) {
            return Ok((fork::spawn(CloneFlags::empty(), &mut || self.run_in_child(true)).at(Stage::Fork)?, true));
        }
        match fork::spawn(CloneFlags::CLONE_NEWNS, &mut || self.run_in_child(false)) {
            Err(Errno::EPERM) => self.spawn_rootless(),
            result => Ok((result.at(Stage::MountNamespace)?, false)),
        }
    }

    /// As [`Self::spawn`], but always in a new user namespace.
    pub fn spawn_rootless(&mut self) -> Result<(Pid, bool), Failure> {
        let namespaces = CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS;
        Ok((fork::spawn(namespaces, &mut || self.run_in_child(true)).at(Stage::UserNamespace)?, true))
    }

    /// The child's main function. It starts in its new namespaces with every signal blocked.
    fn run_in_child(&mut self, own_user_namespace: bool) {
        match &self.reuse {
            Some(reuse) => fork::close_all_but(&reuse.kept),
            None => fork::close_all_but(&[self.channel.as_fd().as_raw_fd()]),
        }
        // Joining a namespace may clear the parent-death signal, so it comes first.
        let joined = self.reuse.as_ref().map_or(Ok(()), Reuse::join_user_namespace).and_then(|()| detach_from_host());
        let set_up = joined.and_then(|host_died| self.set_up(own_user_namespace).map(|()| host_died));
        wait_for_host(&self.channel, set_up);
        let paths = self.points.iter().map(|point| &*point.path);
        let is_detached =
            self.reuse.as_ref().is_some_and(|reuse| reuse.detach_if_asked(&self.channel, paths, &mut self.mounts));
        self.mounts.iter().for_each(abort);
        if is_detached {
            self.channel.send(Report::Detached);
        }
    }

    fn set_up(&mut self, own_user_namespace: bool) -> Result<(), Failure> {
        if own_user_namespace && !self.reuse.as_ref().is_some_and(Reuse::has_user_namespace) {
            self.map_ids().at(Stage::MapIds)?;
        }
        mount_change(c"/", MountPropagationFlags::REC | MountPropagationFlags::DOWNSTREAM).at(Stage::Propagation)?;
        self.hand_over_namespaces().at(Stage::Handover)?;
        for (index, point) in self.points.iter().enumerate() {
            let root = match (&self.bound, self.reuse.as_ref().filter(|reuse| index >= reuse.first_point)) {
                (Some(source), _) => self.bind(source, point)?,
                (None, Some(reuse)) => {
                    reuse.mount(index, &point.path, &self.channel, || self.mount(point, own_user_namespace))?
                }
                (None, None) => {
                    let (device, root) = self.mount(point, own_user_namespace)?;
                    self.channel.send_with(Report::Mounted, &[device.as_fd(), root.as_fd()]).at(Stage::Handover)?;
                    root
                }
            };
            self.mounts.push(root);
        }
        Ok(())
    }

    fn map_ids(&self) -> rustix::io::Result<()> {
        write(c"/proc/self/setgroups", c"deny")?;
        write(c"/proc/self/uid_map", StackString::new(format_args!("{0} {0} 1", self.uid.as_raw())).as_c_str())?;
        write(c"/proc/self/gid_map", StackString::new(format_args!("{0} {0} 1", self.gid.as_raw())).as_c_str())
    }

    fn hand_over_namespaces(&self) -> rustix::io::Result<()> {
        rustix::process::chdir(c"/")?;
        let mounts = open(c"/proc/self/ns/mnt", OFlags::RDONLY)?;
        let root = open(c"/", OFlags::PATH)?;
        // Root can do without user namespaces, and the kernel may have been built without them.
        match open(c"/proc/self/ns/user", OFlags::RDONLY) {
            Ok(users) => self.channel.send_with(Report::Namespaces, &[mounts.as_fd(), root.as_fd(), users.as_fd()]),
            Err(_) => self.channel.send_with(Report::Namespaces, &[mounts.as_fd(), root.as_fd()]),
        }
    }

    /// Whoever made the mount has its device, so the root is sent in that place too.
    fn bind(&self, source: &CStr, point: &MountPoint) -> Result<OwnedFd, Failure> {
        mount_bind(source, &*point.path).at(Stage::Mount)?;
        let root = open(&point.path, OFlags::PATH).at(Stage::Handover)?;
        self.channel.send_with(Report::Mounted, &[root.as_fd(), root.as_fd()]).at(Stage::Handover).map(|()| root)
    }

    /// Nobody serves the mount yet, so nothing here may send it a request. An `O_PATH` open of its root does not.
    /// Returns the device and that root.
    fn mount(&self, point: &MountPoint, own_user_namespace: bool) -> Result<(OwnedFd, OwnedFd), Failure> {
        // The kernel insists that the device be opened in the user namespace that mounts it.
        let device = open_device()?;
        // `allow_other` admits the mounter's user namespace and those below it, which would shut out a rootless host.
        // Without it the test is on ids, and there is only one user to admit.
        let (others, flags) = if own_user_namespace {
            ("", MountFlags::NOSUID | MountFlags::NODEV)
        } else {
            (",allow_other", MountFlags::empty())
        };
        let options = StackString::new(format_args!(
            "fd={},rootmode=40000,user_id={},group_id={},default_permissions{others}",
            device.as_raw_fd(),
            self.uid.as_raw(),
            self.gid.as_raw()
        ));
        let flags = flags | point.flags | MountFlags::NOATIME;
        mount(&*self.source, &*point.path, c"fuse.overlay-run", flags, options.as_c_str()).at(Stage::Mount)?;
        Ok((device, open(&point.path, OFlags::PATH).at(Stage::Handover)?))
    }
}

/// Prepares this forked process to outlive the host. Returns a signalfd that becomes readable when the host dies.
pub fn detach_from_host() -> Result<SignalFd, Failure> {
    // A process group of its own gets no signal from the terminal, and survives a SIGKILL to the host's group.
    let _ = setpgid(None, None);
    let _ = rustix::thread::set_name(c"overlay-keeper");
    let host_died = SignalFd::with_flags(&SigSet::from(SIGUSR1), SfdFlags::SFD_CLOEXEC).at(Stage::Handover)?;
    set_parent_process_death_signal(Some(Signal::USR1)).at(Stage::Handover).map(|()| host_died)
}

/// Blocks until the host hangs up or dies. If setting up failed, reports that and returns at once.
pub fn wait_for_host(channel: &Channel, set_up: Result<SignalFd, Failure>) {
    match set_up {
        Ok(host_died) => {
            let mut events = [channel.as_fd(), host_died.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            while poll(&mut events, None).is_err() {}
        }
        Err(failure) => channel.send(Report::Failed(failure)),
    }
}

/// Fails every request to the mount, waiting or future, and wakes its server.
pub fn abort(root: &OwnedFd) {
    // The unmount itself fails as busy, after the abort; the mount goes with its namespace.
    let path = StackString::new(format_args!("/proc/self/fd/{}", root.as_raw_fd()));
    if unmount(path.as_c_str(), UnmountFlags::FORCE) != Err(rustix::io::Errno::PERM) {
        return;
    }
    // Older kernels allow MNT_FORCE only to the real root user, but give each connection's owner an `abort` file.
    let _ = abort_file(root).and_then(|file| write(file.as_c_str(), c"1"));
}

pub fn has_abort_file(root: &OwnedFd) -> bool {
    abort_file(root).and_then(|file| open(file.as_c_str(), OFlags::WRONLY)).is_ok()
}

fn abort_file(root: &OwnedFd) -> rustix::io::Result<StackString> {
    let stat = rustix::fs::statx(root, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
    Ok(StackString::new(format_args!("/sys/fs/fuse/connections/{}/abort", stat.stx_dev_minor)))
}

pub fn open_device() -> Result<OwnedFd, Failure> {
    open(c"/dev/fuse", OFlags::RDWR).at(Stage::Device)
}

fn open(path: &CStr, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty())
}

fn write(path: &CStr, text: &CStr) -> rustix::io::Result<()> {
    rustix::io::write(open(path, OFlags::WRONLY)?, text.to_bytes()).map(drop)
}
