//! Translates each of the kernel's requests into a call on the layer.
//!
//! A request that is not implemented here gets `ENOSYS`, and the kernel then handles it by itself. That covers open,
//! flush, release, fsync, locks, and `copy_file_range`, which goes through the page cache. Creating a file arrives as
//! `mknod`.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, Filesystem, FopenFlags, Forget, INodeNo, InitFlags, KernelConfig,
    LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectoryPlus, ReplyEmpty,
    ReplyEntry, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, TimeOrNow, WriteFlags,
};

use super::adapter::{Adapter, errno, generation};
use super::callers::process_name;
use super::counts::Op;
use crate::layer::{NewMeta, NewNode, RenameMode, XattrMode};
use crate::sys::stat::Kind;

fn new_node(mode: u32, owner: Owner) -> NewNode<'static> {
    NewNode { mode, uid: owner.uid, gid: owner.gid, ..NewNode::default() }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // `ATOMIC_O_TRUNC` must stay off. It sends the truncation with `open`, which we never receive, so `>` would
        // keep the end of the old contents.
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
        let _request = self.begin(request);
        let ttl = self.invalidator.watch_dir_for_ttl(dir.0);
        match self.serve(Op::Lookup, dir, || self.layer.lookup(dir.0, name.as_bytes())) {
            Ok(Some(attr)) if attr.stat.kind() != Kind::Dir => {
                let (kept, shown) = (self.attr_ttl(&attr), self.show(&attr.stat));
                self.prefetcher
                    .found_file(dir.0, move || reply.entry_with_ttls(&kept, &ttl, &shown, generation(&attr)));
            }
            found => self.answer(found, ttl, reply),
        }
    }

    fn forget(&self, request: &Request, id: INodeNo, count: u64) {
        let _request = self.begin(request);
        self.forget_node(id, count);
    }

    fn batch_forget(&self, request: &Request, nodes: &[Forget]) {
        let _request = self.begin(request);
        nodes.iter().for_each(|node| self.forget_node(node.ino(), node.nlookup()));
    }

    fn getattr(&self, request: &Request, id: INodeNo, file: Option<FileHandle>, reply: ReplyAttr) {
        let _request = self.begin(request);
        // A `write` call only fills the page cache, so it cannot see that the disk is full. It does ask for the
        // attributes first, so report the error here.
        if file.is_some() && self.out_of_space.contains(&id.0) {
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
        let _request = self.begin(request);
        let [atime, mtime] = [atime, mtime].map(|time| match time? {
            TimeOrNow::SpecificTime(time) => Some(time.into()),
            TimeOrNow::Now => Some(self.layer.now()),
        });
        let asked = NewMeta { mode, uid, gid, size, atime, mtime, ctime: ctime.map(Into::into), drop_privileges };
        self.attr(Op::Setattr, id, reply, |now| {
            let new = self.identity.translate(asked, &now.stat)?;
            self.layer.set_meta(now.id, new, &process_name(request.pid())).map(drop)
        });
    }

    fn readlink(&self, request: &Request, id: INodeNo, reply: ReplyData) {
        let _request = self.begin(request);
        self.data(Op::Readlink, id, reply, || self.layer.read_link(self.node(id)));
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
        let _request = self.begin(request);
        self.make(Op::Create, request, dir, name, NewNode { rdev: rdev.into(), ..new_node(mode, owner) }, reply);
    }

    fn mkdir(&self, request: &Request, dir: INodeNo, name: &OsStr, mode: u32, _: u32, owner: Owner, reply: ReplyEntry) {
        let _request = self.begin(request);
        self.make(Op::Mkdir, request, dir, name, new_node(libc::S_IFDIR | mode & 0o7777, owner), reply);
    }

    fn symlink(&self, request: &Request, dir: INodeNo, name: &OsStr, target: &Path, owner: Owner, reply: ReplyEntry) {
        let _request = self.begin(request);
        let new = NewNode { target: target.as_os_str().as_bytes(), ..new_node(libc::S_IFLNK | 0o777, owner) };
        self.make(Op::Symlink, request, dir, name, new, reply);
    }

    fn tmpfile(
        &self,
        request: &Request,
        dir: INodeNo,
        mode: u32,
        _: u32,
        _: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let _request = self.begin(request);
        let new = new_node(libc::S_IFREG | mode & 0o7777, owner);
        match self.serve(Op::Create, dir, || self.layer.create(dir.0, None, new, &None)) {
            Ok(attr) => {
                // The kernel decrements the link count when it marks the file as unnamed.
                let shown = FileAttr { nlink: 1, ..self.show(&attr.stat) };
                reply.created(&Duration::ZERO, &shown, generation(&attr), FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE);
            }
            Err(errno) => reply.error(errno),
        }
    }

    fn link(&self, request: &Request, id: INodeNo, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let _request = self.begin(request);
        let process = process_name(request.pid());
        self.entry(Op::Link, dir, reply, || self.layer.link(self.node(id), dir.0, name.as_bytes(), &process).map(Some));
    }

    fn unlink(&self, request: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _request = self.begin(request);
        self.done(Op::Unlink, dir, reply, || {
            self.layer.remove(dir.0, name.as_bytes(), false, &process_name(request.pid()))
        });
    }

    fn rmdir(&self, request: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _request = self.begin(request);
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
        let _request = self.begin(request);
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
        let _request = self.begin(request);
        self.data(Op::Read, id, reply, || self.layer.read(self.node(id), offset, size as usize));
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
        let _request = self.begin(request);
        let written = self.serve(Op::Write, id, || {
            let process = process_name(request.pid());
            self.layer.write(self.node(id), offset, data, &process)?;
            let privileged = self.layer.attr(self.node(id))?.stat.mode & (libc::S_ISUID | libc::S_ISGID) != 0;
            if privileged && flags.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID) {
                self.layer.set_meta(
                    self.node(id),
                    NewMeta { drop_privileges: true, ..NewMeta::default() },
                    &process,
                )?;
            }
            Ok(())
        });
        match written {
            Ok(()) => reply.written(data.len() as u32),
            Err(errno) => {
                if [Errno::ENOSPC, Errno::EDQUOT].contains(&errno) {
                    self.out_of_space.insert(id.0);
                    self.invalidator.expire_attr(self.node(id));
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
        let _request = self.begin(request);
        let process = process_name(request.pid());
        self.done(Op::Fallocate, id, reply, || {
            self.layer.allocate(self.node(id), offset, length, mode as u32, &process)
        });
    }

    fn lseek(&self, _: &Request, id: INodeNo, _: FileHandle, offset: i64, whence: i32, reply: ReplyLseek) {
        self.counts.add(Op::Lseek);
        let (layer, invalidator, gate) = (self.layer.clone(), self.invalidator.clone(), self.gate.clone());
        // The kernel does not flush its dirty pages before this request, so they would look like holes. Flushing them
        // takes further requests, so this one must not occupy a server thread. If no thread can start, the reply is
        // `EIO`.
        crate::sys::threads::detach("lseek", move || {
            invalidator.flush(gate.node(id.0));
            let _entered = gate.enter();
            match layer.seek(gate.node(id.0), offset as u64, whence == libc::SEEK_HOLE) {
                Ok(found) => reply.offset(found as i64),
                Err(error) => reply.error(errno(&error)),
            }
        });
    }

    fn readdirplus(&self, request: &Request, dir: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectoryPlus) {
        let _request = self.begin(request);
        let ttl = self.invalidator.watch_dir_for_ttl(dir.0);
        let listed = self.serve(Op::Readdir, dir, || {
            self.layer.list(dir.0, offset, |cookie, name, attr| {
                let attr = &self.watch_if_dense(attr);
                let (shown, name) = (self.show(&attr.stat), OsStr::from_bytes(name));
                !reply.add_with_ttls(shown.ino, cookie, name, &self.attr_ttl(attr), &ttl, &shown, generation(attr))
            })
        });
        match listed {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
        self.prefetcher.release(dir.0);
    }

    fn statfs(&self, _: &Request, id: INodeNo, reply: ReplyStatfs) {
        // It does not call `begin`, since a handover sends these to wake the threads, and none may park then.
        // Report the disk that stores the layer's contents, because writes go there.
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
        let _request = self.begin(request);
        self.xattr_data(id, room, reply, || {
            Ok(self.layer.xattrs(self.node(id))?.get(name.as_bytes()).ok_or(rustix::io::Errno::NODATA)?.clone())
        });
    }

    fn listxattr(&self, request: &Request, id: INodeNo, room: u32, reply: ReplyXattr) {
        let _request = self.begin(request);
        self.xattr_data(id, room, reply, || {
            Ok(self.layer.xattrs(self.node(id))?.keys().flat_map(|name| name.iter().copied().chain([0])).collect())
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
        let _request = self.begin(request);
        let mode = match flags {
            libc::XATTR_CREATE => XattrMode::Create,
            libc::XATTR_REPLACE => XattrMode::Replace,
            _ => XattrMode::Either,
        };
        self.done(Op::Setxattr, id, reply, || {
            let before = self.layer.attr(self.node(id))?.stat.mode;
            self.layer.set_xattr(self.node(id), name.as_bytes(), Some(value), mode, &process_name(request.pid()))?;
            if self.layer.attr(self.node(id))?.stat.mode != before {
                self.invalidator.expire_attr(self.node(id));
            }
            Ok(())
        });
    }

    fn removexattr(&self, request: &Request, id: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _request = self.begin(request);
        self.done(Op::Setxattr, id, reply, || {
            self.layer.set_xattr(self.node(id), name.as_bytes(), None, XattrMode::Replace, &process_name(request.pid()))
        });
    }
}
