//! Changes to a node's mode, owner, size, times and extended attributes. Only a change of size copies any bytes.

use std::io;
use std::sync::Arc;

use rustix::io::Errno;

use super::data::CAPABILITY;
use crate::layer::node::{Attr, Id, Node, OwnedState, share_xattrs};
use crate::layer::{Layer, Process, acl};
use crate::sys::stat::{Kind, Stat, Time};
use crate::sys::xattr::Xattrs;

/// The most that one node's attributes may take, names included.
const XATTR_SPACE: usize = 64 * 1024;
/// The attribute namespaces, besides ACLs, that the tree's filesystem can be expected to accept at commit.
const XATTR_PREFIXES: [&[u8]; 3] = [b"user.", b"trusted.", b"security."];

/// The metadata to set; `None` leaves a part alone.
#[derive(Clone, Copy, Debug, Default)]
pub struct NewMeta {
    /// The permission bits.
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub atime: Option<Time>,
    pub mtime: Option<Time>,
    pub ctime: Option<Time>,
    /// Clear the setuid and setgid bits, as a write by an unprivileged user does.
    pub drop_privileges: bool,
}

/// Whether an attribute that is set may, or must, exist already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XattrMode {
    Either,
    Create,
    Replace,
}

impl Layer {
    /// The current time, for a new timestamp.
    pub fn now(&self) -> Time {
        self.clock.now()
    }

    pub fn set_meta(&self, id: Id, new: NewMeta, process: &Process) -> io::Result<Attr> {
        let node = self.table.get(id)?;
        new.ctime.inspect(|&stamp| self.clock.observe(stamp));
        let chown = new.uid.is_some() || new.gid.is_some();
        let beyond_times = chown || new.mode.is_some() || new.size.is_some() || new.drop_privileges;
        let retimed = new.atime.is_some() || new.mtime.is_some_and(|mtime| mtime != node.attr().stat.mtime);
        if !beyond_times && !retimed {
            // The kernel is only writing back the timestamps that it has cached. That is not a change.
            let mut state = node.state.write();
            if let Some(ctime) = new.ctime.filter(|_| state.own.is_some()) {
                state.stat.ctime = ctime;
            }
            return Ok(state.attr(id));
        }
        if let Some(size) = new.size {
            self.resize(&node, size, process)?;
            if size == 0 {
                self.clear_damage(&node);
            }
        }
        let now = self.clock.now();
        self.alter(&node, beyond_times.then_some(process), |stat, own| {
            own.retimed |= retimed;
            stat.mode = new.mode.map_or(stat.mode, |mode| stat.mode & libc::S_IFMT | mode & 0o7777);
            if (new.drop_privileges || chown) && stat.kind() != Kind::Dir && new.mode.is_none() {
                // Without group execute, the setgid bit marks the file for mandatory locking and grants nothing.
                stat.mode &= !(libc::S_ISUID | if stat.mode & libc::S_IXGRP != 0 { libc::S_ISGID } else { 0 });
            }
            if let Some(xattrs) = own.xattrs.as_mut().filter(|xattrs| chown && xattrs.contains_key(CAPABILITY)) {
                Arc::make_mut(xattrs).remove(CAPABILITY);
            }
            if let Some(xattrs) = own.xattrs.as_mut().filter(|xattrs| xattrs.contains_key(acl::ACCESS)) {
                acl::follow_mode(Arc::make_mut(xattrs), stat.mode);
            }
            (stat.uid, stat.gid) = (new.uid.unwrap_or(stat.uid), new.gid.unwrap_or(stat.gid));
            stat.atime = new.atime.unwrap_or(stat.atime);
            stat.mtime = new.mtime.or(new.size.map(|_| now)).unwrap_or(stat.mtime);
            stat.ctime = new.ctime.unwrap_or(now);
        })?;
        Ok(node.attr())
    }

    pub fn xattrs(&self, id: Id) -> io::Result<Arc<Xattrs>> {
        let node = self.table.get(id)?;
        let (own, source, mode) = {
            let state = node.state.read();
            (state.own.as_ref().and_then(|own| own.xattrs.clone()), *state.source(), state.stat.mode)
        };
        own.map_or_else(|| self.xattrs_in_use(&node, &source, mode).map(share_xattrs), Ok)
    }

    /// Sets an extended attribute, or removes it if `value` is `None`. Setting an ACL also sets the mode.
    pub fn set_xattr(
        &self,
        id: Id,
        name: &[u8],
        value: Option<&[u8]>,
        mode: XattrMode,
        process: &Process,
    ) -> io::Result<()> {
        let is_acl = name == acl::ACCESS || name == crate::sys::xattr::DEFAULT_ACL;
        if !is_acl && !XATTR_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
            return Err(Errno::OPNOTSUPP.into());
        }
        let access = value.filter(|_| name == acl::ACCESS);
        let mut xattrs = Arc::unwrap_or_clone(self.xattrs(id)?);
        let was = match value.filter(|_| !access.is_some_and(acl::is_minimal)) {
            Some(value) => xattrs.insert(name.into(), value.into()),
            None => xattrs.remove(name),
        };
        match (was, mode) {
            _ if is_acl => {}
            (Some(_), XattrMode::Create) => return Err(Errno::EXIST.into()),
            (None, XattrMode::Replace) => return Err(Errno::NODATA.into()),
            _ => {}
        }
        if xattrs.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > XATTR_SPACE {
            return Err(Errno::NOSPC.into());
        }
        let (node, size) = (self.table.get(id)?, value.map_or(0, |value| (name.len() + value.len()) as u64));
        self.contents.quota.size.spend(size).inspect_err(|error| self.note_disk_fault(&node, error))?;
        let now = self.clock.now();
        self.alter(&node, Some(process), |stat, own| {
            (own.xattrs, stat.ctime) = (Some(Arc::new(xattrs)), now);
            stat.mode = access.map_or(stat.mode, |list| acl::mode_under(list, stat.mode));
        })
    }

    /// Applies `change` to a node's metadata. The running step is credited only if `author` is given.
    fn alter(
        &self,
        node: &Arc<Node>,
        author: Option<&Process>,
        change: impl FnOnce(&mut Stat, &mut OwnedState),
    ) -> io::Result<()> {
        let mut tracker = self.tracker.lock();
        self.prepare_change(&mut tracker, node)?;
        let state = &mut *node.state.write();
        let own = state.own.as_deref_mut().ok_or(Errno::STALE)?;
        if let Some(process) = author {
            own.by = own.by.then(&tracker.attribution.writer(process));
        }
        change(&mut state.stat, own);
        Ok(())
    }
}
