//! The sandbox's root directory: planned in the host, and built in a mount namespace of its own by a forked process.
//!
//! The root is a tmpfs that holds a mount point for every place, and the private places' contents. A host path that no
//! place covers is simply absent, and [`Place::Mask`] hides a path inside one that is shown.
//!
//! Each place is first cloned as a detached mount. It is attached only once the host's root is unmounted, so no path
//! can lead out while building.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::sched::{CloneFlags, unshare};
use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags as Attributes, MountFlags, MoveMountFlags, OpenTreeFlags,
    UnmountFlags,
};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::confinement::{Confinement, Place};
use crate::error::{Context, Error, Result};
use crate::process::child::channel::{Channel, Report};
use crate::process::child::failure::{At, Failure, Stage};
use crate::process::child::namespace_fds::NamespaceFds;
use crate::sys::fork;
use crate::sys::isolation::restrict_mounts;

/// The read-only directory in which steps find the files that the host shares with them.
pub const SHARED_FILES_DIR: &str = "/.overlay-run";

const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

const WRITABLE: Attributes = Attributes::MOUNT_ATTR_NOSUID.union(Attributes::MOUNT_ATTR_NODEV);
const READ_ONLY: Attributes = WRITABLE.union(Attributes::MOUNT_ATTR_RDONLY);
/// A device can still be written to, but its mode and times cannot be changed.
const DEVICE: Attributes = READ_ONLY.difference(Attributes::MOUNT_ATTR_NODEV);

/// Where a mount comes from.
enum Source<'a> {
    /// This path of the host, with all that is mounted beneath it.
    Host(CString),
    /// This path within a mount of ours.
    Within(BorrowedFd<'a>, CString),
    /// A new filesystem of this type, with these options.
    Fresh(&'static CStr, &'static [(&'static CStr, &'static CStr)]),
    /// The directory that the new root itself has at this place.
    Private,
}

struct PlannedMount<'a> {
    path: CString,
    source: Source<'a>,
    attributes: Attributes,
    is_dir: bool,
    detached: Option<OwnedFd>,
}

struct RootBuilder<'a> {
    outer: &'a NamespaceFds,
    channel: Channel,
    /// The descriptors to keep open, in ascending order.
    kept: Vec<RawFd>,
    size: CString,
    inodes: CString,
    /// Parents first, here and in `attachments`.
    dirs: Vec<CString>,
    links: Vec<(CString, CString)>,
    planned_mounts: Vec<PlannedMount<'a>>,
}

/// Builds the root. Returns its namespaces, and a writable descriptor of [`SHARED_FILES_DIR`].
pub fn build(outer: &NamespaceFds, mounts: &[OwnedFd], confinement: &Confinement) -> Result<(NamespaceFds, OwnedFd)> {
    let (channel, builders_end) = Channel::pair().context(|| "cannot create a socket")?;
    let mut builder = RootBuilder::plan(outer, mounts, confinement, builders_end)?;
    let paths: Vec<_> = builder.planned_mounts.iter().map(|it| PathBuf::from(&*it.path.to_string_lossy())).collect();
    let explain = |failure: Failure| {
        let path = if let Stage::SandboxMount(index) = failure.stage { paths.get(index) } else { None };
        failure.explain(path.map_or(Path::new("/"), |path| path))
    };
    let pid = fork::spawn(CloneFlags::empty(), &mut || builder.run_in_child()).at(Stage::Fork).map_err(explain)?;
    drop(builder);
    let report = channel.receive_with();
    fork::reap(pid);
    match report {
        Some((Report::Failed(failure), _)) => Err(explain(failure)),
        Some((_, [Some(mounts), Some(root), Some(shared_files)])) => {
            let users = outer.users.as_ref().map(OwnedFd::try_clone).transpose();
            Ok((
                NamespaceFds { users: users.context(|| "cannot open a descriptor")?, mounts, root, net: None },
                shared_files,
            ))
        }
        Some(_) => Err(explain(Failure::new(Stage::Handover, nix::Error::EMFILE))),
        None => Err(Error::failed("the process that builds the sandbox was killed")),
    }
}

impl<'a> PlannedMount<'a> {
    fn new(path: &Path, source: Source<'a>, attributes: Attributes, is_dir: bool) -> Result<Self> {
        Ok(Self { path: c_path(path)?, source, attributes, is_dir, detached: None })
    }

    fn of(path: &Path, place: Place, mounts: &'a [OwnedFd]) -> Result<Self> {
        let access = |writable| if writable { WRITABLE } else { READ_ONLY };
        let within = |index: usize, rest: &Path| -> Result<_> {
            let mount =
                mounts.get(index).ok_or_else(|| Error::failed("the sandbox names a mount that is not there"))?;
            Ok(Source::Within(mount.as_fd(), c_path(rest)?))
        };
        let is_dir = matches!(place, Place::Private | Place::Mount(_)) || path.is_dir();
        let (source, attributes) = match place {
            Place::Mount(index) => (within(index, Path::new(""))?, WRITABLE),
            Place::View { mount, writable } => {
                (within(mount, path.strip_prefix("/").unwrap_or(path))?, access(writable))
            }
            Place::Host { writable } => (Source::Host(c_path(path)?), access(writable)),
            Place::Private => (Source::Private, WRITABLE),
            Place::Mask if is_dir => (Source::Fresh(c"tmpfs", &[(c"mode", c"0")]), READ_ONLY),
            Place::Mask => (Source::Host(c"/dev/null".into()), READ_ONLY),
        };
        Self::new(path, source, attributes, is_dir)
    }

    /// Clones or creates its mount, while the host's mounts can still be reached.
    fn detach_source(&mut self) -> rustix::io::Result<()> {
        self.detached = match &self.source {
            Source::Host(path) => Some(detach(CWD, path, OpenTreeFlags::AT_RECURSIVE)?),
            Source::Within(mount, path) => Some(detach(*mount, path, OpenTreeFlags::AT_EMPTY_PATH)?),
            Source::Fresh(kind, options) => Some(new_filesystem(kind, options)?),
            Source::Private => None,
        };
        Ok(())
    }

    /// Creates its mount point in the new root's tmpfs. A place that is attached above it may later cover that.
    fn make_mount_point(&mut self) -> rustix::io::Result<()> {
        if !self.is_dir {
            rustix::fs::mknodat(CWD, &*self.path, FileType::RegularFile, Mode::empty(), 0)?;
        } else if matches!(self.source, Source::Private) {
            rustix::fs::chmod(&*self.path, Mode::from_raw_mode(0o1777))?;
            self.detached = Some(detach(CWD, &self.path, OpenTreeFlags::empty())?);
        }
        Ok(())
    }

    fn attach(&mut self, stage: Stage) -> Result<(), Failure> {
        let detached = self.detached.take().ok_or(Failure::new(stage, nix::Error::EBADF))?;
        restrict_mounts(detached.as_fd(), self.attributes).at(stage)?;
        attach(&detached, &self.path).at(stage)
    }
}

impl<'a> RootBuilder<'a> {
    fn plan(
        outer: &'a NamespaceFds,
        mounts: &'a [OwnedFd],
        confinement: &Confinement,
        channel: Channel,
    ) -> Result<Self> {
        let terminals = Source::Fresh(c"devpts", &[(c"ptmxmode", c"0666"), (c"mode", c"0620")]);
        let mut planned_mounts = vec![
            // The kernel lets an ordinary user mount a new /proc only where an old one is mounted. Each step mounts its
            // own over this.
            PlannedMount::new(Path::new("/proc"), Source::Host(c"/proc".into()), WRITABLE, true)?,
            PlannedMount::new(Path::new("/dev/pts"), terminals, DEVICE, true)?,
        ];
        for device in DEVICES.map(Path::new).into_iter().filter(|device| device.exists()) {
            planned_mounts.push(PlannedMount::new(device, Source::Host(c_path(device)?), DEVICE, false)?);
        }
        let mut dirs = BTreeSet::from([SHARED_FILES_DIR, "/proc", "/dev", "/dev/pts"].map(Path::new));
        for (path, &place) in &confinement.places {
            let planned = PlannedMount::of(path, place, mounts)?;
            dirs.extend(path.ancestors().skip(usize::from(!planned.is_dir)));
            planned_mounts.push(planned);
        }
        dirs.extend(confinement.links.keys().flat_map(|link| link.ancestors().skip(1)));
        dirs.remove(Path::new("/"));
        let links = confinement.links.iter().map(|(link, target)| (link.as_path(), target.as_path()));
        let links = links.chain(DEVICE_LINKS.map(|(link, target)| (Path::new(link), Path::new(target))));
        let links: Vec<_> = links.map(|(link, target)| Ok((c_path(link)?, c_path(target)?))).collect::<Result<_>>()?;

        let own = 1 + dirs.len() + links.len() + planned_mounts.iter().filter(|it| !it.is_dir).count();
        let number = |number: u64| CString::new(number.to_string()).unwrap_or_default();
        let needed = outer.descriptors().chain(mounts.iter().map(AsFd::as_fd)).chain([channel.as_fd()]);
        let kept = BTreeSet::from_iter(needed.map(|fd| fd.as_raw_fd())).into_iter().collect();
        Ok(Self {
            outer,
            channel,
            kept,
            // To tmpfs, zero means no limit.
            size: number(confinement.max_size.min(half_of_memory()).max(1)),
            inodes: number(confinement.max_files.min(i32::MAX as u64) + own as u64),
            dirs: dirs.into_iter().map(c_path).collect::<Result<_>>()?,
            links,
            planned_mounts,
        })
    }

    /// The child's main function.
    fn run_in_child(&mut self) {
        fork::close_all_but(&self.kept);
        if let Err(failure) = self.build() {
            self.channel.send(Report::Failed(failure));
        }
    }

    fn build(&mut self) -> Result<(), Failure> {
        self.outer.join()?;
        set_parent_process_death_signal(Some(Signal::KILL)).at(Stage::Supervise)?;
        let root = new_filesystem(c"tmpfs", &[(c"size", &self.size), (c"nr_inodes", &self.inodes), (c"mode", c"0755")]);
        let root = root.at(Stage::NewRoot)?;
        for (index, planned) in self.planned_mounts.iter_mut().enumerate() {
            planned.detach_source().at(Stage::SandboxMount(index))?;
        }
        unshare(CloneFlags::CLONE_NEWNS).at(Stage::MountNamespace)?;
        let namespace = rustix::fs::open(c"/proc/self/ns/mnt", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
        let namespace = namespace.at(Stage::Handover)?;
        pivot_into(&root).and_then(|()| self.make_skeleton()).at(Stage::NewRoot)?;
        for (index, planned) in self.planned_mounts.iter_mut().enumerate() {
            planned.make_mount_point().at(Stage::SandboxMount(index))?;
        }
        for (index, planned) in self.planned_mounts.iter_mut().enumerate() {
            planned.attach(Stage::SandboxMount(index))?;
        }
        let shared_files = make_shared_files_dir().at(Stage::NewRoot)?;
        make_read_only(c"/").at(Stage::NewRoot)?;
        let descriptors = [namespace.as_fd(), root.as_fd(), shared_files.as_fd()];
        self.channel.send_with(Report::SandboxBuilt, &descriptors).at(Stage::Handover)
    }

    fn make_skeleton(&self) -> rustix::io::Result<()> {
        rustix::process::umask(Mode::empty());
        self.dirs.iter().try_for_each(|dir| rustix::fs::mkdir(&**dir, Mode::from_raw_mode(0o755)))?;
        self.links.iter().try_for_each(|(link, target)| rustix::fs::symlink(&**target, &**link))
    }
}

/// Makes `root` the namespace's root, and unmounts everything else.
fn pivot_into(root: &OwnedFd) -> rustix::io::Result<()> {
    // `pivot_root` needs it attached somewhere. Any directory will do, and this one is known to exist.
    attach(root, c"/proc")?;
    rustix::process::fchdir(root)?;
    rustix::process::pivot_root(c".", c".")?;
    mount::unmount(c".", UnmountFlags::DETACH)?;
    rustix::process::chdir(c"/")
}

/// Mounts [`SHARED_FILES_DIR`] read-only. Returns a second mount of it, which stays writable and detached.
fn make_shared_files_dir() -> rustix::io::Result<OwnedFd> {
    let path = crate::process::child::stack_string::StackString::new(format_args!("{SHARED_FILES_DIR}"));
    attach(&new_filesystem(c"tmpfs", &[(c"mode", c"0755")])?, path.as_c_str())?;
    let writable = detach(CWD, path.as_c_str(), OpenTreeFlags::empty())?;
    make_read_only(path.as_c_str()).map(|()| writable)
}

/// Remounts `path` read-only, but not the mounts beneath it.
fn make_read_only(path: &CStr) -> rustix::io::Result<()> {
    mount::mount_remount(path, MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV, c"")
}

fn new_filesystem(kind: &CStr, options: &[(&CStr, &CStr)]) -> rustix::io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    options.iter().try_for_each(|&(key, value)| mount::fsconfig_set_string(&context, key, value))?;
    mount::fsconfig_create(&context)?;
    mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, Attributes::empty())
}

fn detach(dir: BorrowedFd<'_>, path: &CStr, flags: OpenTreeFlags) -> rustix::io::Result<OwnedFd> {
    mount::open_tree(dir, path, flags | OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)
}

fn attach(detached: &OwnedFd, path: &CStr) -> rustix::io::Result<()> {
    mount::move_mount(detached, c"", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
}

fn half_of_memory() -> u64 {
    let machine = rustix::system::sysinfo();
    (machine.totalram as u64).saturating_mul(machine.mem_unit.into()) / 2
}

fn c_path(path: &Path) -> Result<CString> {
    CString::new(path.as_os_str().as_bytes()).context(|| format!("cannot show {} in the sandbox", path.display()))
}
