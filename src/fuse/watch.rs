//! The inotify watches on the directories of the tree that are in use.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use dashmap::DashMap;
use foldhash::HashMap;
use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::layer::Id;
use crate::sys::dir::{Dir, path_of};
use crate::sys::threads::sharded_map;

/// Filesystems that can change without this kernel knowing: NFS, SMB, CIFS, SMB2, 9p, Ceph and FUSE.
const REMOTE: [u32; 7] = [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x0102_1997, 0x00c3_6400, 0x6573_5546];

/// What a watch reported.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    /// Events were dropped, so anything may have changed.
    Overflow,
    /// The directory was moved or removed, so whatever is now at its path is not watched.
    Lost(Id),
    /// The directory's own attributes changed.
    Dir(Id),
    Entry(Id, Vec<u8>),
}

pub struct Watches {
    inotify: OwnedFd,
    /// `None` for a directory that cannot be watched.
    by_dir: DashMap<Id, Option<i32>, foldhash::fast::RandomState>,
    /// A directory that is mounted twice in the tree has one watch.
    by_watch: Mutex<HashMap<i32, Vec<Id>>>,
}

impl Watches {
    pub fn new() -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        Ok(Self { inotify, by_dir: sharded_map(), by_watch: Mutex::default() })
    }

    /// Takes over an instance that has these watches.
    pub fn inherit(inotify: OwnedFd, watches: &[(Id, i32)]) -> Self {
        let by_dir = DashMap::with_capacity_and_hasher(watches.len(), Default::default());
        let mut by_watch = HashMap::<_, Vec<_>>::with_capacity_and_hasher(watches.len(), Default::default());
        for &(dir, watch) in watches {
            by_dir.insert(dir, Some(watch));
            by_watch.entry(watch).or_default().push(dir);
        }
        Self { inotify, by_dir, by_watch: by_watch.into() }
    }

    /// The watched directories, each with its watch.
    pub fn all(&self) -> Vec<(Id, i32)> {
        self.by_dir.iter().filter_map(|entry| Some((*entry.key(), (*entry.value())?))).collect()
    }

    /// Whether `dir` is watched; `None` if that was never tried.
    pub fn is_watched(&self, dir: Id) -> Option<bool> {
        self.by_dir.get(&dir).map(|watch| watch.is_some())
    }

    pub fn add(&self, dir: Id, source: &Dir) -> bool {
        let flags = WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::CLOSE_WRITE
            | WatchFlags::MOVE_SELF
            | WatchFlags::DELETE_SELF
            | WatchFlags::EXCL_UNLINK;
        let is_local = rustix::fs::fstatfs(source).is_ok_and(|found| !REMOTE.contains(&(found.f_type as u32)));
        // Held across the call, so that no event is read before its directory is known.
        let mut by_watch = self.by_watch.lock();
        let watch = is_local.then(|| inotify::add_watch(&self.inotify, path_of(source), flags).ok()).flatten();
        if let Some(watch) = watch {
            by_watch.entry(watch).or_default().push(dir);
        }
        self.by_dir.insert(dir, watch);
        watch.is_some()
    }

    pub fn remove(&self, dir: Id) {
        let Some((_, Some(watch))) = self.by_dir.remove(&dir) else { return };
        let mut by_watch = self.by_watch.lock();
        let dirs = by_watch.entry(watch).or_default();
        dirs.retain(|other| *other != dir);
        if dirs.is_empty() {
            by_watch.remove(&watch);
            // The kernel has dropped it already if the directory is gone.
            let _ = inotify::remove_watch(&self.inotify, watch);
        }
    }

    pub fn dirs(&self) -> Vec<Id> {
        self.by_dir.iter().map(|entry| *entry.key()).collect()
    }

    /// Returns the pending events, without duplicates.
    pub fn drain(&self) -> Vec<Event> {
        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        let mut events = Vec::new();
        while let Ok(event) = reader.next() {
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                events.push(Event::Overflow);
            }
            let lost = event.events().intersects(ReadFlags::MOVE_SELF | ReadFlags::DELETE_SELF | ReadFlags::IGNORED);
            for &dir in self.by_watch.lock().get(&event.wd()).into_iter().flatten() {
                events.push(if lost { Event::Lost(dir) } else { Event::Dir(dir) });
                events.extend(event.file_name().map(|name| Event::Entry(dir, name.to_bytes().to_vec())));
            }
            // Stop eventually, even if a program writes without pause.
            if events.len() > 100_000 && reader.is_buffer_empty() {
                break;
            }
        }
        events.sort_unstable();
        events.dedup();
        events
    }
}

impl AsFd for Watches {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}
