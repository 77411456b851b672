//! Reading beneath a directory descriptor. Paths are bytes, may be longer than `PATH_MAX`, and are resolved without
//! following any symlink or leaving the directory.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::fs::{Mode, OFlags, RawDir, ResolveFlags};

use super::stat::Stat;

/// The most bytes of a path that go to the kernel in one call.
const PATH_CHUNK: usize = 4000;

/// A handle on a directory.
#[derive(Debug)]
pub struct Dir {
    fd: OwnedFd,
    identity: OnceLock<(u64, u64)>,
}

impl Dir {
    /// Opens a trusted path, following symlinks.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    /// Its mount id and inode number, cached after the first call.
    pub fn identity(&self) -> io::Result<(u64, u64)> {
        match self.identity.get() {
            Some(&known) => Ok(known),
            None => Stat::of(self).map(|stat| *self.identity.get_or_init(|| (stat.mount, stat.ino))),
        }
    }

    /// Opens `path` with `flags`; the empty path is this directory. A file that is created gets mode 0600.
    pub fn open_with(&self, path: &[u8], flags: OFlags) -> io::Result<OwnedFd> {
        let mut parent: Option<OwnedFd> = None;
        let mut rest = if path.is_empty() { b"." } else { path };
        loop {
            let from = parent.as_ref().map_or(self.as_fd(), AsFd::as_fd);
            if rest.len() <= PATH_CHUNK {
                return open_beneath(from, rest, flags);
            }
            let cut =
                rest[..PATH_CHUNK].iter().rposition(|&byte| byte == b'/').ok_or(rustix::io::Errno::NAMETOOLONG)?;
            parent = Some(open_beneath(from, &rest[..cut], OFlags::PATH | OFlags::DIRECTORY)?);
            rest = &rest[cut + 1..];
        }
    }

    pub fn dir(&self, path: &[u8]) -> io::Result<Self> {
        self.open_with(path, OFlags::PATH | OFlags::DIRECTORY).map(Self::from)
    }

    /// Opens a file for reading. Never waits, even if it has become a FIFO.
    pub fn file(&self, path: &[u8]) -> io::Result<File> {
        self.open_to_read(path, OFlags::NONBLOCK | OFlags::NOCTTY).map(File::from)
    }

    /// Opens with `O_NOATIME` if possible. Only the file's owner may use that flag.
    fn open_to_read(&self, path: &[u8], flags: OFlags) -> io::Result<OwnedFd> {
        match self.open_with(path, flags | OFlags::RDONLY | OFlags::NOATIME) {
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => self.open_with(path, flags | OFlags::RDONLY),
            opened => opened,
        }
    }

    /// A handle on the node at `path` itself, of any kind, which needs no permission on it.
    pub fn node(&self, path: &[u8]) -> io::Result<OwnedFd> {
        self.open_with(path, OFlags::PATH)
    }

    pub fn read(&self, path: &[u8]) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.file(path)?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn read_link(&self, path: &[u8]) -> io::Result<Vec<u8>> {
        Ok(rustix::fs::readlinkat(self.node(path)?, "", Vec::new())?.into_bytes())
    }

    /// The status of `path`, or `None` if it is missing or one of its parents is not a directory.
    pub fn stat(&self, path: &[u8]) -> io::Result<Option<Stat>> {
        let one_name = !path.contains(&b'/') && path != b"..";
        match if one_name { Stat::at(self, path) } else { self.node(path).and_then(Stat::of) } {
            Ok(stat) => Ok(Some(stat)),
            Err(error) if is_absent(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The names in the directory at `path`, in the filesystem's order, without `.` and `..`.
    pub fn list(&self, path: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut names = Vec::new();
        self.each_name(path, |name| names.push(name.to_vec())).map(|()| names)
    }

    /// As [`Self::list`], giving each name to `visit`.
    pub fn each_name(&self, path: &[u8], mut visit: impl FnMut(&[u8])) -> io::Result<()> {
        let dir = self.open_to_read(path, OFlags::DIRECTORY)?;
        let mut buffer = Vec::with_capacity(32 * 1024);
        let mut entries = RawDir::new(dir, buffer.spare_capacity_mut());
        while let Some(entry) = entries.next() {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            if name != b"." && name != b".." {
                visit(name);
            }
        }
        Ok(())
    }
}

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl From<OwnedFd> for Dir {
    fn from(fd: OwnedFd) -> Self {
        Self { fd, identity: OnceLock::new() }
    }
}

/// An id for the mount that holds the directory `path`. It is unique for as long as that stays mounted.
pub fn mount_of(path: &Path) -> io::Result<u64> {
    Ok(Stat::of(Dir::open(path)?)?.mount)
}

/// Whether `error` means that nothing is at the path. A path through a symlink counts as absent.
pub fn is_absent(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP))
}

/// A path that names exactly what `fd` refers to, for calls that take no `O_PATH` descriptor.
pub fn path_of(fd: impl AsFd) -> PathBuf {
    PathBuf::from(format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()))
}

fn open_beneath(dir: BorrowedFd<'_>, path: &[u8], flags: OFlags) -> io::Result<OwnedFd> {
    let mode = if flags.contains(OFlags::CREATE) { Mode::RUSR | Mode::WUSR } else { Mode::empty() };
    let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    Ok(rustix::fs::openat2(dir, path, flags, mode, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)?)
}
