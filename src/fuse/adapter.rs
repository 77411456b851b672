//! Builds FUSE replies from the layer's results. A node becomes attributes with a cache timeout (TTL), and an error
//! becomes an errno.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dashmap::DashSet;
use fuser::{
    Errno, FileAttr, FileType, Generation, INodeNo, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyXattr, Request,
};

use super::busy_poll::BusyPoller;
use super::callers::{Identity, process_name};
use super::counts::{Counts, Op};
use super::gate::Gate;
use super::invalidate::Invalidator;
use super::prefetch::Prefetcher;
use crate::layer::{Attr, Id, Layer, NewNode};
use crate::sys::stat::{Kind, Stat};

pub struct Adapter {
    pub layer: Arc<Layer>,
    pub invalidator: Arc<Invalidator>,
    pub identity: Identity,
    pub counts: Arc<Counts>,
    pub prefetcher: Arc<Prefetcher>,
    pub poller: BusyPoller,
    pub gate: Arc<Gate>,
    /// The files to which a write has failed for lack of space.
    pub out_of_space: DashSet<u64>,
}

impl Adapter {
    /// Hold the result until the request is answered. A handler that can be slow must call this, or else the other
    /// threads take its thread for available, and park.
    pub fn begin(&self, request: &Request) -> impl Sized {
        // The gate is left first, since polling for the next request can take a while.
        let poll = self.poller.begin_request(request.pid());
        (self.gate.enter(), poll)
    }

    /// The node that the kernel knows as `number`.
    pub fn node(&self, number: INodeNo) -> Id {
        self.gate.node(number.0)
    }

    /// Runs `work` for one request on the node `id`. Counts the request, and turns an error or a panic into an errno.
    pub fn serve<T>(&self, op: Op, id: INodeNo, work: impl FnOnce() -> io::Result<T>) -> Result<T, Errno> {
        debug_assert!(matches!(op, Op::Statfs) || !self.poller.is_idle(), "{op:?} is served without `begin`");
        self.counts.add(op);
        if self.gate.is_shut() {
            return Err(Errno::ENOTCONN);
        }
        // A panic would kill this thread, and the calling process would wait for its reply forever.
        let result = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
            self.layer.contents().record_fault(format!("the FUSE server failed on a request ({op:?})"));
            Err(io::Error::other("panicked"))
        });
        tracing::trace!(?op, node = id.0, error = ?result.as_ref().err());
        result.map_err(|error| {
            if error.raw_os_error() == Some(libc::ESTALE) {
                self.invalidator.found_stale(self.node(id));
            }
            errno(&error)
        })
    }

    pub fn forget_node(&self, id: INodeNo, count: u64) {
        let _ = self.serve(Op::Forget, id, || {
            let node = self.gate.node_even_if_void(id.0);
            self.layer.forget(node, count);
            self.invalidator.forgotten(node);
            self.gate.forgotten(id.0, |node| !self.layer.knows(node));
            Ok(())
        });
    }

    pub fn show(&self, stat: &Stat) -> FileAttr {
        let stat = self.identity.show(stat);
        let kind = match stat.mode & libc::S_IFMT {
            libc::S_IFDIR => FileType::Directory,
            libc::S_IFLNK => FileType::Symlink,
            libc::S_IFIFO => FileType::NamedPipe,
            libc::S_IFSOCK => FileType::Socket,
            libc::S_IFCHR => FileType::CharDevice,
            libc::S_IFBLK => FileType::BlockDevice,
            _ => FileType::RegularFile,
        };
        FileAttr {
            ino: INodeNo(self.gate.number_of(stat.ino)),
            size: stat.size,
            blocks: stat.blocks,
            atime: stat.atime.into(),
            mtime: stat.mtime.into(),
            ctime: stat.ctime.into(),
            crtime: SystemTime::UNIX_EPOCH,
            kind,
            perm: (stat.mode & 0o7777) as u16,
            nlink: stat.nlink,
            uid: stat.uid,
            gid: stat.gid,
            rdev: stat.rdev as u32,
            blksize: 4096,
            flags: 0,
        }
    }

    pub fn attr_ttl(&self, attr: &Attr) -> Duration {
        self.invalidator.found_attr_ttl(attr.stat.kind() == Kind::Dir, attr.id)
    }

    /// Replies with the node that `find` returns in `dir`, or with a negative entry.
    pub fn entry(&self, op: Op, dir: INodeNo, reply: ReplyEntry, find: impl FnOnce() -> io::Result<Option<Attr>>) {
        let ttl = self.invalidator.watch_dir_for_ttl(dir.0);
        self.answer(self.serve(op, dir, find), ttl, reply);
    }

    /// During a burst of lookups, watches a directory as soon as it is found and returns its fresh attributes. That
    /// saves a later `getattr` request.
    pub fn watch_if_dense(&self, attr: &Attr) -> Attr {
        if attr.stat.kind() != Kind::Dir || !self.prefetcher.is_dense() {
            return *attr;
        }
        self.invalidator.watch_dir_for_ttl(attr.id);
        self.layer.attr(attr.id).unwrap_or(*attr)
    }

    pub fn answer(&self, found: Result<Option<Attr>, Errno>, ttl: Duration, reply: ReplyEntry) {
        match found {
            Ok(Some(attr)) => {
                let attr = self.watch_if_dense(&attr);
                reply.entry_with_ttls(&self.attr_ttl(&attr), &ttl, &self.show(&attr.stat), generation(&attr));
            }
            // Node id 0 is a negative entry: the kernel caches that the name does not exist.
            Ok(None) => reply.entry(&ttl, &self.show(&Stat::default()), Generation(0)),
            Err(errno) => reply.error(errno),
        }
    }

    pub fn make(&self, op: Op, request: &Request, dir: INodeNo, name: &OsStr, new: NewNode<'_>, reply: ReplyEntry) {
        let process = process_name(request.pid());
        self.entry(op, dir, reply, || match self.layer.create(dir.0, Some(name.as_bytes()), new, &process) {
            // The kernel sends this request only if it believes that the name is free. `ESTALE` makes it look the name
            // up again, so an `open` with `O_CREAT` gets the file that was created externally.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(rustix::io::Errno::STALE.into()),
            made => made.map(Some),
        });
    }

    pub fn done(&self, op: Op, id: INodeNo, reply: ReplyEmpty, work: impl FnOnce() -> io::Result<()>) {
        match self.serve(op, id, work) {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }

    pub fn data(&self, op: Op, id: INodeNo, reply: ReplyData, work: impl FnOnce() -> io::Result<Vec<u8>>) {
        match self.serve(op, id, work) {
            Ok(bytes) => reply.data(&bytes),
            Err(errno) => reply.error(errno),
        }
    }

    /// Replies with extended attribute data. If `room` is 0, the caller wants only its size.
    pub fn xattr_data(&self, id: INodeNo, room: u32, reply: ReplyXattr, work: impl FnOnce() -> io::Result<Vec<u8>>) {
        match self.serve(Op::Getxattr, id, work) {
            Ok(bytes) if room == 0 => reply.size(bytes.len() as u32),
            Ok(bytes) if bytes.len() > room as usize => reply.error(Errno::ERANGE),
            Ok(bytes) => reply.data(&bytes),
            Err(errno) => reply.error(errno),
        }
    }

    /// Answers with a node's attributes after `work`.
    pub fn attr(&self, op: Op, id: INodeNo, reply: ReplyAttr, work: impl FnOnce(&Attr) -> io::Result<()>) {
        let answer = self.serve(op, id, || {
            let before = self.layer.attr(self.node(id))?;
            let ttl = self.invalidator.refresh_attr_for_ttl(before.id, before.stat.kind() == Kind::Dir);
            work(&before)?;
            Ok((ttl, self.layer.attr(before.id)?))
        });
        match answer {
            Ok((ttl, attr)) => reply.attr(&ttl, &self.show(&attr.stat)),
            Err(errno) => reply.error(errno),
        }
    }
}

pub fn errno(error: &io::Error) -> Errno {
    match error.raw_os_error() {
        // The kernel would take `ENOSYS` to mean that the operation is not implemented, and never send it again.
        Some(libc::ENOSYS) => Errno::from_i32(libc::EOPNOTSUPP),
        code => Errno::from_i32(code.unwrap_or(libc::EIO)),
    }
}

pub fn generation(attr: &Attr) -> Generation {
    Generation(attr.generation.into())
}
