//! Translates fuser's calls into the layer's, and the layer's errors into an errno.
//!
//! Whatever is not implemented here is answered `ENOSYS`, after which the kernel does it alone: open, flush, release,
//! fsync, locks, and `copy_file_range` through its page cache. Creating a file arrives as `mknod`.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dashmap::DashSet;
use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectoryPlus,
    ReplyEmpty, ReplyEntry, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, TimeOrNow, WriteFlags,
};

use super::ahead::Ahead;
use super::callers::{Identity, process_name};
use super::counts::{Counts, Op};
use super::pace::Pace;
use super::upkeep::Upkeep;
use crate::layer::{Attr, Layer, NewMeta, NewNode, RenameMode, XattrMode};
use crate::sys::stat::{Kind, Stat};

pub struct Adapter {
    pub layer: Arc<Layer>,
    pub upkeep: Arc<Upkeep>,
    pub identity: Identity,
    pub counts: Arc<Counts>,
    pub ahead: Arc<Ahead>,
    pub pace: Pace,
    /// The files to which a write has failed for lack of space.
    pub full: DashSet<u64>,
}

impl Adapter {
    /// Does the work of one request on the node `id`.
    fn serve<T>(&self, op: Op, id: INodeNo, work: impl FnOnce() -> io::Result<T>) -> Result<T, Errno> {
        self.counts.add(op);
        // A thread that died here would leave its caller waiting for ever.
        let result = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
            self.layer.contents().record_fault(format!("the FUSE server failed on a request ({op:?})"));
            Err(io::Error::other("panicked"))
        });
        tracing::trace!(?op, node = id.0, error = ?result.as_ref().err());
        result.map_err(|error| {
            if error.raw_os_error() == Some(libc::ESTALE) {
                self.upkeep.found_stale(id.0);
            }
            errno(&error)
        })
    }

    fn show(&self, stat: &Stat) -> FileAttr {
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
            ino: INodeNo(stat.ino),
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

    fn attr_lifetime(&self, attr: &Attr) -> Duration {
        self.upkeep.lifetime_found(attr.stat.kind() == Kind::Dir, attr.id)
    }

    /// Answers with the node that `find` gives in `dir`, or that there is none.
    fn entry(&self, op: Op, dir: INodeNo, reply: ReplyEntry, find: impl FnOnce() -> io::Result<Option<Attr>>) {
        let lifetime = self.upkeep.lifetime_in(dir.0);
        self.answer(self.serve(op, dir, find), lifetime, reply);
    }

    /// While lookups are dense a directory is watched as soon as it is found, which saves asking again for its status.
    fn settled(&self, attr: &Attr) -> Attr {
        if attr.stat.kind() != Kind::Dir || !self.ahead.is_dense() {
            return *attr;
        }
        self.upkeep.lifetime_in(attr.id);
        self.layer.attr(attr.id).unwrap_or(*attr)
    }

    fn answer(&self, found: Result<Option<Attr>, Errno>, lifetime: Duration, reply: ReplyEntry) {
        match found {
            Ok(Some(attr)) => {
                let attr = self.settled(&attr);
                reply.entry_with_ttls(&self.attr_lifetime(&attr), &lifetime, &self.show(&attr.stat), generation(&attr));
            }
            // Node 0 lets the kernel cache the absence.
            Ok(None) => reply.entry(&lifetime, &self.show(&Stat::default()), Generation(0)),
            Err(errno) => reply.error(errno),
        }
    }

    fn make(&self, op: Op, request: &Request, dir: INodeNo, name: &OsStr, new: NewNode<'_>, reply: ReplyEntry) {
        let process = process_name(request.pid());
        self.entry(op, dir, reply, || match self.layer.create(dir.0, Some(name.as_bytes()), new, &process) {
            // The kernel asks only when it takes the name to be free. Told that it is out of date, it looks again, and
            // an `open` with `O_CREAT` gets the file that was made outside.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(rustix::io::Errno::STALE.into()),
            made => made.map(Some),
        });
    }

    fn done(&self, op: Op, id: INodeNo, reply: ReplyEmpty, work: impl FnOnce() -> io::Result<()>) {
        match self.serve(op, id, work) {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }

    fn data(&self, op: Op, id: INodeNo, reply: ReplyData, work: impl FnOnce() -> io::Result<Vec<u8>>) {
        match self.serve(op, id, work) {
            Ok(bytes) => reply.data(&bytes),
            Err(errno) => reply.error(errno),
        }
    }

    /// Answers with bytes about attributes, or with their size where there is no `room`.
    fn xattr_data(&self, id: INodeNo, room: u32, reply: ReplyXattr, work: impl FnOnce() -> io::Result<Vec<u8>>) {
        match self.serve(Op::Getxattr, id, work) {
            Ok(bytes) if room == 0 => reply.size(bytes.len() as u32),
            Ok(bytes) if bytes.len() > room as usize => reply.error(Errno::ERANGE),
            Ok(bytes) => reply.data(&bytes),
            Err(errno) => reply.error(errno),
        }
    }

    /// Answers with a node's attributes after `work`.
    fn attr(&self, op: Op, id: INodeNo, reply: ReplyAttr, work: impl FnOnce(&Attr) -> io::Result<()>) {
        let answer = self.serve(op, id, || {
            let before = self.layer.attr(id.0)?;
            let lifetime = self.upkeep.lifetime_of(id.0, before.stat.kind() == Kind::Dir);
            work(&before)?;
            Ok((lifetime, self.layer.attr(id.0)?))
        });
        match answer {
            Ok((lifetime, attr)) => reply.attr(&lifetime, &self.show(&attr.stat)),
            Err(errno) => reply.error(errno),
        }
    }
}

fn errno(error: &io::Error) -> Errno {
    match error.raw_os_error() {
        // The kernel would take this to mean that it need never ask again.
        Some(libc::ENOSYS) => Errno::from_i32(libc::EOPNOTSUPP),
        code => Errno::from_i32(code.unwrap_or(libc::EIO)),
    }
}

fn generation(attr: &Attr) -> Generation {
    Generation(attr.generation.into())
}

fn new_node(mode: u32, owner: Owner) -> NewNode<'static> {
    NewNode { mode, uid: owner.uid, gid: owner.gid, ..NewNode::default() }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // `ATOMIC_O_TRUNC` must stay off: it travels with `open`, which we never get, so `>` would keep the old tail.
        let needed = InitFlags::FUSE_WRITEBACK_CACHE
            | InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_AUTO_INVAL_DATA
            | InitFlags::FUSE_NO_OPEN_SUPPORT
            | InitFlags::FUSE_NO_OPENDIR_SUPPORT;
        config.add_capabilities(needed).map_err(|lacking| io::Error::other(format!("the kernel lacks {lacking:?}")))?;
        let quicker =
            InitFlags::FUSE_PARALLEL_DIROPS | InitFlags::FUSE_CACHE_SYMLINKS | InitFlags::FUSE_HANDLE_KILLPRIV_V2;
        let _ = config.add_capabilities(quicker & config.capabilities());
        let _ = config.set_max_write(1024 * 1024);
        let _ = config.set_max_background(64);
        Ok(())
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.error(Errno::ENOSYS);
    }

    fn lookup(&self, request: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let _turn = self.pace.turn(request.pid());
        let lifetime = self.upkeep.lifetime_in(dir.0);
        match self.serve(Op::Lookup, dir, || self.layer.lookup(dir.0, name.as_bytes())) {
            Ok(Some(attr)) if attr.stat.kind() != Kind::Dir => {
                let (kept, shown) = (self.attr_lifetime(&attr), self.show(&attr.stat));
                self.ahead
                    .found_file(dir.0, move || reply.entry_with_ttls(&kept, &lifetime, &shown, generation(&attr)));
            }
            found => self.answer(found, lifetime, reply),
        }
    }

    fn forget(&self, _: &Request, id: INodeNo, count: u64) {
        let _ = self.serve(Op::Forget, id, || {
            self.layer.forget(id.0, count);
            self.upkeep.forgotten(id.0);
            Ok(())
        });
    }

    fn getattr(&self, request: &Request, id: INodeNo, file: Option<FileHandle>, reply: ReplyAttr) {
        let _turn = self.pace.turn(request.pid());
        // A write goes to the kernel's cache, and hears of no failure but that of the attributes it asks for first.
        if file.is_some() && self.full.contains(&id.0) {
            return reply.error(Errno::ENOSPC);
        }
        self.attr(Op::Getattr, id, reply, |_| Ok(()));
    }

    fn setattr(
        &self,
        request: &Request,
        id: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        ctime: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        drop_privileges: bool,
        reply: ReplyAttr,
    ) {
        let _turn = self.pace.turn(request.pid());
        let [atime, mtime] = [atime, mtime].map(|time| match time? {
            TimeOrNow::SpecificTime(time) => Some(time.into()),
            TimeOrNow::Now => Some(self.layer.now()),
        });
        let asked = NewMeta { mode, uid, gid, size, atime, mtime, ctime: ctime.map(Into::into), drop_privileges };
        self.attr(Op::Setattr, id, reply, |now| {
            let new = self.identity.translate(asked, &now.stat)?;
            self.layer.set_meta(id.0, new, &process_name(request.pid())).map(drop)
        });
    }

    fn readlink(&self, request: &Request, id: INodeNo, reply: ReplyData) {
        let _turn = self.pace.turn(request.pid());
        self.data(Op::Readlink, id, reply, || self.layer.read_link(id.0));
    }

    fn mknod(
        &self,
        request: &Request,
        dir: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        rdev: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let _turn = self.pace.turn(request.pid());
        self.make(Op::Create, request, dir, name, NewNode { rdev: rdev.into(), ..new_node(mode, owner) }, reply);
    }

    fn mkdir(&self, request: &Request, dir: INodeNo, name: &OsStr, mode: u32, _: u32, owner: Owner, reply: ReplyEntry) {
        let _turn = self.pace.turn(request.pid());
        self.make(Op::Mkdir, request, dir, name, new_node(libc::S_IFDIR | mode & 0o7777, owner), reply);
    }

    fn symlink(&self, request: &Request, dir: INodeNo, name: &OsStr, target: &Path, owner: Owner, reply: ReplyEntry) {
        let _turn = self.pace.turn(request.pid());
        let new = NewNode { target: target.as_os_str().as_bytes(), ..new_node(libc::S_IFLNK | 0o777, owner) };
        self.make(Op::Symlink, request, dir, name, new, reply);
    }

    fn tmpfile(&self, _: &Request, dir: INodeNo, mode: u32, _: u32, _: i32, _: bool, owner: Owner, reply: ReplyCreate) {
        let new = new_node(libc::S_IFREG | mode & 0o7777, owner);
        match self.serve(Op::Create, dir, || self.layer.create(dir.0, None, new, &None)) {
            Ok(attr) => {
                // The kernel takes one link off as it marks the file unnamed.
                let shown = FileAttr { nlink: 1, ..self.show(&attr.stat) };
                reply.created(&Duration::ZERO, &shown, generation(&attr), FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE);
            }
            Err(errno) => reply.error(errno),
        }
    }

    fn link(&self, request: &Request, id: INodeNo, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let _turn = self.pace.turn(request.pid());
        let process = process_name(request.pid());
        self.entry(Op::Link, dir, reply, || self.layer.link(id.0, dir.0, name.as_bytes(), &process).map(Some));
    }

    fn unlink(&self, request: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _turn = self.pace.turn(request.pid());
        self.done(Op::Unlink, dir, reply, || {
            self.layer.remove(dir.0, name.as_bytes(), false, &process_name(request.pid()))
        });
    }

    fn rmdir(&self, request: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _turn = self.pace.turn(request.pid());
        self.done(Op::Rmdir, dir, reply, || {
            self.layer.remove(dir.0, name.as_bytes(), true, &process_name(request.pid()))
        });
    }

    fn rename(
        &self,
        request: &Request,
        dir: INodeNo,
        name: &OsStr,
        to_dir: INodeNo,
        to_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let _turn = self.pace.turn(request.pid());
        let mode = match flags.bits() {
            0 => RenameMode::Replace,
            libc::RENAME_NOREPLACE => RenameMode::NoReplace,
            libc::RENAME_EXCHANGE => RenameMode::Exchange,
            _ => return reply.error(Errno::EINVAL),
        };
        let (from, to) = ((dir.0, name.as_bytes()), (to_dir.0, to_name.as_bytes()));
        self.done(Op::Rename, dir, reply, || self.layer.rename(from, to, mode, &process_name(request.pid())));
    }

    fn read(
        &self,
        request: &Request,
        id: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let _turn = self.pace.turn(request.pid());
        self.data(Op::Read, id, reply, || self.layer.read(id.0, offset, size as usize));
    }

    fn write(
        &self,
        request: &Request,
        id: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        flags: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let _turn = self.pace.turn(request.pid());
        let written = self.serve(Op::Write, id, || {
            let process = process_name(request.pid());
            self.layer.write(id.0, offset, data, &process)?;
            let privileged = self.layer.attr(id.0)?.stat.mode & (libc::S_ISUID | libc::S_ISGID) != 0;
            if privileged && flags.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID) {
                self.layer.set_meta(id.0, NewMeta { drop_privileges: true, ..NewMeta::default() }, &process)?;
            }
            Ok(())
        });
        match written {
            Ok(()) => reply.written(data.len() as u32),
            Err(errno) => {
                if [Errno::ENOSPC, Errno::EDQUOT].contains(&errno) {
                    self.full.insert(id.0);
                    self.upkeep.expire_attr(id.0);
                }
                reply.error(errno);
            }
        }
    }

    fn fallocate(
        &self,
        request: &Request,
        id: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let process = process_name(request.pid());
        self.done(Op::Fallocate, id, reply, || self.layer.allocate(id.0, offset, length, mode as u32, &process));
    }

    fn lseek(&self, _: &Request, id: INodeNo, _: FileHandle, offset: i64, whence: i32, reply: ReplyLseek) {
        self.counts.add(Op::Lseek);
        let (layer, upkeep) = (self.layer.clone(), self.upkeep.clone());
        // The kernel asks without first sending its dirty pages, which would look like holes. Fetching them takes
        // further requests, so this one must not hold a server thread. If no thread can start, the reply is `EIO`.
        let _ = std::thread::Builder::new().name("lseek".into()).spawn(move || {
            upkeep.flush(id.0);
            match layer.seek(id.0, offset as u64, whence == libc::SEEK_HOLE) {
                Ok(found) => reply.offset(found as i64),
                Err(error) => reply.error(errno(&error)),
            }
        });
    }

    fn readdirplus(&self, request: &Request, dir: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectoryPlus) {
        let _turn = self.pace.turn(request.pid());
        let lifetime = self.upkeep.lifetime_in(dir.0);
        let listed = self.serve(Op::Readdir, dir, || {
            self.layer.list(dir.0, offset, |cookie, name, attr| {
                let attr = &self.settled(attr);
                let (shown, name) = (self.show(&attr.stat), OsStr::from_bytes(name));
                !reply.add_with_ttls(
                    shown.ino,
                    cookie,
                    name,
                    &self.attr_lifetime(attr),
                    &lifetime,
                    &shown,
                    generation(attr),
                )
            })
        });
        match listed {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
        self.ahead.release(dir.0);
    }

    fn statfs(&self, _: &Request, id: INodeNo, reply: ReplyStatfs) {
        // What can be written is what the layer's disk has room for.
        match self.serve(Op::Statfs, id, || Ok(rustix::fs::fstatvfs(self.layer.contents().dir())?)) {
            Ok(disk) => {
                let (block, fragment) = (disk.f_bsize as u32, disk.f_frsize as u32);
                reply.statfs(
                    disk.f_blocks,
                    disk.f_bfree,
                    disk.f_bavail,
                    disk.f_files,
                    disk.f_ffree,
                    block,
                    255,
                    fragment,
                );
            }
            Err(errno) => reply.error(errno),
        }
    }

    fn getxattr(&self, request: &Request, id: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        let _turn = self.pace.turn(request.pid());
        self.xattr_data(id, room, reply, || {
            Ok(self.layer.xattrs(id.0)?.get(name.as_bytes()).ok_or(rustix::io::Errno::NODATA)?.clone())
        });
    }

    fn listxattr(&self, request: &Request, id: INodeNo, room: u32, reply: ReplyXattr) {
        let _turn = self.pace.turn(request.pid());
        self.xattr_data(id, room, reply, || {
            Ok(self.layer.xattrs(id.0)?.keys().flat_map(|name| name.iter().copied().chain([0])).collect())
        });
    }

    fn setxattr(
        &self,
        request: &Request,
        id: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let mode = match flags {
            libc::XATTR_CREATE => XattrMode::Create,
            libc::XATTR_REPLACE => XattrMode::Replace,
            _ => XattrMode::Either,
        };
        self.done(Op::Setxattr, id, reply, || {
            let before = self.layer.attr(id.0)?.stat.mode;
            self.layer.set_xattr(id.0, name.as_bytes(), Some(value), mode, &process_name(request.pid()))?;
            if self.layer.attr(id.0)?.stat.mode != before {
                self.upkeep.expire_attr(id.0);
            }
            Ok(())
        });
    }

    fn removexattr(&self, request: &Request, id: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.done(Op::Setxattr, id, reply, || {
            self.layer.set_xattr(id.0, name.as_bytes(), None, XattrMode::Replace, &process_name(request.pid()))
        });
    }
}
