//! Describes the processes that use the mount: which file owners their namespace can map, and what they are called.

use std::cell::RefCell;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use rustix::io::Errno;

use crate::layer::{NewMeta, Process};
use crate::sys::stat::Stat;
use crate::sys::threads::sharded_map;

/// How long a process's name is cached. The name changes at `exec`.
const NAME_LIFETIME: Duration = Duration::from_millis(2);

/// Which user and group ids the mount's namespace maps.
#[derive(Clone, Debug)]
pub enum Identity {
    All,
    /// Only the caller's ids are mapped. The kernel refuses to write to a file with an unmapped id. So every file is
    /// reported as the caller's, with the permissions that the caller really has. The layer keeps the real ids.
    Only {
        uid: u32,
        gid: u32,
        groups: Vec<u32>,
        /// The files that are reported with another owner, by mount and inode. They cannot be written to.
        foreign: Arc<DashMap<(u64, u64), u32>>,
    },
}

impl Identity {
    pub fn of_this_process() -> Self {
        let groups = rustix::process::getgroups().unwrap_or_default().iter().map(|group| group.as_raw()).collect();
        Self::only(rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw(), groups)
    }

    pub fn only(uid: u32, gid: u32, groups: Vec<u32>) -> Self {
        Self::Only { uid, gid, groups, foreign: Arc::new(sharded_map()) }
    }

    /// Reports the node `real` as belonging to `owner`. This is for programs that trust only the caller's own files.
    pub fn show_as_foreign(&self, real: &Stat, owner: u32) {
        if let Self::Only { foreign, .. } = self {
            foreign.insert((real.mount, real.ino), owner);
        }
    }

    /// The mapped group, if only one is mapped.
    pub fn only_group(&self) -> Option<u32> {
        if let Self::Only { gid, .. } = self { Some(*gid) } else { None }
    }

    pub(super) fn show(&self, real: &Stat) -> Stat {
        let Self::Only { uid, gid, groups, foreign } = self else { return *real };
        let mut mode = real.mode;
        if real.uid != *uid {
            let in_group = real.gid == *gid || groups.contains(&real.gid);
            let access = if in_group { mode >> 3 } else { mode } & 0o7;
            mode = mode & !(0o700 | libc::S_ISUID) | access << 6;
        }
        match foreign.get(&(real.mount, real.ino)) {
            // The caller's access now comes from the group's bits.
            Some(owner) => Stat { uid: *owner, gid: *gid, mode: mode & !0o070 | (mode & 0o700) >> 3, ..*real },
            None => Stat { uid: *uid, gid: *gid, mode, ..*real },
        }
    }

    /// Translates a `setattr` request from the reported ids and mode to the real ones. `real` is the node's real
    /// status.
    pub(super) fn translate(&self, asked: NewMeta, real: &Stat) -> io::Result<NewMeta> {
        let Self::Only { uid, .. } = self else { return Ok(asked) };
        if real.uid != *uid && asked.mode.is_some_and(|mode| mode & 0o7777 != self.show(real).mode & 0o7777) {
            return Err(Errno::PERM.into());
        }
        let mode = asked.mode.filter(|_| real.uid == *uid);
        // The only ids that can be asked for are those already shown.
        Ok(NewMeta { mode, uid: asked.uid.map(|_| real.uid), gid: asked.gid.map(|_| real.gid), ..asked })
    }
}

/// The name of the process `pid`. The kernel gives 0 when it writes on a process's behalf.
pub fn process_name(pid: u32) -> Process {
    thread_local! {
        static LAST: RefCell<Option<(u32, Instant, Process)>> = const { RefCell::new(None) };
    }
    if pid == 0 {
        return None;
    }
    LAST.with_borrow_mut(|last| match last {
        Some((known, at, name)) if *known == pid && at.elapsed() < NAME_LIFETIME => name.clone(),
        _ => {
            let name: Process =
                std::fs::read_to_string(format!("/proc/{pid}/comm")).ok().map(|name| name.trim_end().into());
            *last = Some((pid, Instant::now(), name.clone()));
            name
        }
    })
}
