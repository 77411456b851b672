//! The forked process that mounts through `fusermount3`, passes the mounts to the host, and unmounts them at the end.
//!
//! It is the mount holder of `--elsewhere` and `--mount`. The option `auto_unmount` cannot replace it: that waits for the host's
//! descriptors to close, and they never do while one of the host's own threads waits on the mount.

use std::ffi::CString;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sched::CloneFlags;
use rustix::fs::{MemfdFlags, Mode, OFlags};

use super::fusermount::{Call, Fusermount, PROGRAM, c_string};
use super::mount_dir::MountDir;
use crate::error::{Context, Error, Result};
use crate::process::child::channel::{Channel, Report};
use crate::process::child::descriptors::above_stdio;
use crate::process::child::failure::{At, Failure, Stage};
use crate::process::mount_holder::{self, MountHolderHandle};
use crate::sys::{fork, title};

struct Point {
    path: CString,
    mount: Call,
    unmount: Call,
}

struct Mounter {
    channel: Channel,
    /// Collects the output of `fusermount3`.
    output: OwnedFd,
    /// The mount directory's lock. Holding it keeps a sweep from starting while this process can still clean up.
    lock: Option<OwnedFd>,
    points: Vec<Point>,
    /// Starts empty, with capacity for each point, so that the child does not allocate.
    mounts: Vec<OwnedFd>,
    /// The directories to make writable at the end, and those to remove then, children first.
    parent_dirs: Vec<CString>,
    made_dirs: Vec<CString>,
    record: Option<CString>,
}

/// What the mounter removes once it has unmounted.
#[derive(Default)]
pub struct Leftovers<'a> {
    pub points: bool,
    pub mount_dir: Option<&'a MountDir>,
}

/// Mounts a view of each root at the point that is paired with it, and returns the mounts' devices and roots.
pub fn start(
    program: &Fusermount,
    points: &[(&Path, &Path)],
    source: &str,
    Leftovers { points: removes_points, mount_dir }: Leftovers,
) -> Result<(MountHolderHandle, Vec<OwnedFd>, Vec<OwnedFd>)> {
    let preparing = || format!("cannot prepare to run {PROGRAM}");
    // `fusermount3` opens the device as the user too, but its error would explain less.
    mount_holder::open_device().map_err(|failure| failure.explain(Path::new("/")))?;
    let (channel, mounters_end) = Channel::pair().context(preparing)?;
    let mut output = File::from(rustix::fs::memfd_create(PROGRAM, MemfdFlags::CLOEXEC).context(preparing)?);
    let point = |&(root, point): &(&Path, &Path)| {
        let (mount, unmount) = (program.mounting(root, point, source)?, program.unmounting(point)?);
        Ok(Point { path: c_string(point)?, mount, unmount })
    };
    let parent_dirs = mount_dir.map(MountDir::parent_dirs).unwrap_or_default();
    let made_dirs = points.iter().filter(|_| removes_points).map(|&(_, point)| PathBuf::from(point));
    let made_dirs = made_dirs.chain(mount_dir.map(MountDir::temp)).chain(parent_dirs.clone());
    let mut mounter = Mounter {
        channel: mounters_end,
        output: above_stdio(output.try_clone().context(preparing)?.into()).context(preparing)?,
        lock: mount_dir.map(|dir| dir.lock.try_clone()).transpose().context(preparing)?.map(Into::into),
        points: points.iter().map(point).collect::<Result<_>>()?,
        mounts: Vec::with_capacity(points.len()),
        parent_dirs: parent_dirs.iter().map(c_string).collect::<Result<_>>()?,
        made_dirs: made_dirs.map(c_string).collect::<Result<_>>()?,
        record: mount_dir.map(|dir| c_string(&dir.record)).transpose()?,
    };
    let fork = move || Ok((fork::spawn(CloneFlags::empty(), &mut || mounter.run_in_child()).at(Stage::Fork)?, ()));
    let (handle, ()) = MountHolderHandle::start(channel, fork)?;
    let received = points.iter().map(|(_, point)| handle.receive(point).map(|(device, root, _)| (device, root)));
    let (devices, roots) = received.collect::<Result<_>>().map_err(|error: Error| {
        let mut said = String::new();
        let _ = output.rewind().and_then(|()| output.read_to_string(&mut said));
        let Some(why) = said.lines().next_back() else { return error };
        Error::failed(format!("{error}: {why}")).with_hint(error.hint().unwrap_or_default()).with_source(error)
    })?;
    Ok((handle, devices, roots))
}

impl Mounter {
    /// The child's main function. It starts with every signal blocked.
    fn run_in_child(&mut self) {
        // `pkill -f overlay-run` must not match this process, or nothing would be left to unmount.
        title::set(c"overlay-keeper");
        let lock = self.lock.as_ref().unwrap_or(&self.output);
        let mut own = [self.channel.as_fd().as_raw_fd(), self.output.as_raw_fd(), lock.as_raw_fd()];
        own.sort_unstable();
        fork::close_all_but(&own);
        let set_up = mount_holder::detach_from_host().and_then(|host_died| self.mount_all().map(|()| host_died));
        mount_holder::wait_for_host(&self.channel, set_up);
        self.mounts.drain(..).for_each(|root| mount_holder::abort(&root));
        for point in &self.points {
            let _ = point.unmount.run(&[]);
        }
        self.remove_mount_dir();
    }

    fn mount_all(&mut self) -> Result<(), Failure> {
        for point in &self.points {
            let (socket, programs_end) = Channel::stream_pair().at(Stage::Handover)?;
            point.mount.run(&[programs_end.as_fd(), self.output.as_fd(), self.output.as_fd()]).at(Stage::Fork)?;
            socket.hang_up();
            let Some((_, [Some(device), ..])) = socket.receive_with::<u8>() else {
                return Err(Failure::new(Stage::Fusermount, Errno::EPERM));
            };
            // Nobody serves the mount yet, and an `O_PATH` open of its root sends it no request.
            let root = rustix::fs::open(&*point.path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
            let root = root.at(Stage::Handover)?;
            self.channel.send_with(Report::Mounted, &[device.as_fd(), root.as_fd()]).at(Stage::Handover)?;
            self.mounts.push(root);
        }
        Ok(())
    }

    /// If steps left files behind, the directory and its record stay, for the host or a later sweep to remove.
    fn remove_mount_dir(&self) {
        for dir in &self.parent_dirs {
            let _ = rustix::fs::chmod(&**dir, Mode::RWXU);
        }
        let left = self.made_dirs.iter().filter(|dir| rustix::fs::rmdir(&***dir).is_err()).count();
        if let (0, Some(record)) = (left, &self.record) {
            let _ = rustix::fs::unlink(&**record);
        }
    }
}
