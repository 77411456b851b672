//! A scratch tree with a kept attempt, and a disk that fails on request.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount};
use tempfile::TempDir;

use super::script::{Seen, Snapshot, identity, looks, rel, run, snapshot};
use crate::change::{Altered, Base, Body, ChangeSet, Content, Known, Meta, Node, RelPath, Root, RootChanges};
use crate::commit::disk::{Call, Disk};
use crate::commit::lock::lock_on;
use crate::commit::transaction::Source;
use crate::commit::{Locked, Options, Receipt, Recovered, log, record};
use crate::error::Result;
use crate::store::{AttemptLock, Manifest, Name, Store};
use crate::sys::dir::{Dir, mount_of};
use crate::sys::remove::remove_all;
use crate::sys::stat::{Kind, Time};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    SameFilesystem,
    OtherFilesystem,
    /// The tree comes from the lower layer of an overlayfs that has the state too. Needs [`with_mounts`].
    Container,
}

pub const STATES: [State; 2] = [State::SameFilesystem, State::OtherFilesystem];

pub struct Fixture {
    temps: [TempDir; 2],
    pub tree: PathBuf,
    pub store: Store,
    pub name: Name,
    pub old: Snapshot,
    /// What the attempt's script made of a plain copy of the tree.
    pub new: Snapshot,
    pub changes: ChangeSet,
}

impl Fixture {
    pub fn new(tree: &str, attempt: &str) -> Self {
        Self::with(State::SameFilesystem, tree, |dir| run(dir, attempt))
    }

    /// Files whose bytes start with `!` stand for binary ones: they are stored, and their bases are not known.
    pub fn with(state: State, script: &str, attempt: impl FnOnce(&Path)) -> Self {
        // The tree is on a real disk where the state is elsewhere, since that reuses inode numbers as tmpfs does not.
        let first = if state == State::OtherFilesystem { std::env::temp_dir() } else { "/dev/shm".into() };
        let temps = [first, "/dev/shm".into()].map(|place| TempDir::new_in(place).unwrap());
        let [here, there] = temps.each_ref().map(|temp| mount_of(temp.path()).unwrap());
        assert_eq!(here != there, state == State::OtherFilesystem, "this test needs TMPDIR to be off /dev/shm");
        let [tree, plain] = ["tree", "plain"].map(|name| {
            let dir = temps[0].path().canonicalize().unwrap().join(name);
            std::fs::create_dir(&dir).unwrap();
            run(&dir, script);
            snapshot(&dir).keys().for_each(|path| run(&dir, &format!("touch {path} 1000")));
            dir
        });
        let plain_old = snapshot(&plain);
        // Held open, so that no inode number is used twice.
        let reuses = plain_old.keys().filter(|_| state == State::OtherFilesystem);
        let _held: Vec<_> = reuses.map(|path| Dir::open(&plain).unwrap().node(path).unwrap()).collect();
        attempt(&plain);
        if state == State::Container {
            mount_overlay(temps[0].path(), temps[1].path());
        }
        let (old, state_dir) = (snapshot(&tree), temps[usize::from(state != State::Container)].path().join("state"));
        let (store, name) = (Store::open(&state_dir, &tree).unwrap(), Name::new("try").unwrap());
        let mut fixture = Self { temps, tree, store, name, old, new: snapshot(&plain), changes: ChangeSet::default() };
        let attempt_lock = fixture.store.lock_attempt(Some(&fixture.name)).unwrap();
        fixture.changes.roots.push(fixture.difference(&plain_old, &attempt_lock));
        attempt_lock.save(&Manifest { changes: fixture.changes.clone(), ..Manifest::default() }).unwrap();
        fixture
    }

    fn difference(&self, plain_old: &Snapshot, attempt_lock: &AttemptLock) -> RootChanges {
        let mut changes = RootChanges { root: Root::at(&self.tree).unwrap(), ..RootChanges::default() };
        let origins: HashMap<_, _> = plain_old.iter().map(|(path, seen)| (seen.stat.ino, path)).collect();
        let mut gone = self.old.clone();
        for (path, seen @ Seen { stat, bytes, xattrs }) in &self.new {
            let place = changes.place_in_tree(path);
            let is_same = |from: &&RelPath| {
                gone.contains_key(from)
                    && plain_old.get(from).is_some_and(|was| was.stat.ino == stat.ino && was.bytes == *bytes)
            };
            let from = place.iter().chain(origins.get(&stat.ino).copied()).find(is_same).cloned();
            let body = match &from {
                Some(from) => {
                    let was = &plain_old[from];
                    let times = stat.kind() != Kind::Dir && was.stat.mtime != stat.mtime;
                    let altered = Altered {
                        mode: was.stat.mode != stat.mode,
                        xattrs: was.xattrs != *xattrs,
                        times,
                        owner: false,
                    };
                    let old = gone.remove(from).unwrap();
                    if place.as_ref() == Some(from) && altered == Altered::default() {
                        continue;
                    }
                    changes.before.insert(from.clone(), base(&old));
                    Body::Existing { altered }
                }
                None => body(seen, attempt_lock),
            };
            let link = (from.is_none() && stat.kind() == Kind::File && stat.nlink > 1).then_some(stat.ino);
            let meta = Meta::new(stat, xattrs.clone());
            changes.after.insert(path.clone(), Node { body, meta, from, link, by: Default::default() });
        }
        changes.before.extend(gone.iter().map(|(path, seen)| (path.clone(), base(seen))));
        changes
    }

    pub fn outside(&self, script: &str) {
        // Longer than a tick of the clock that stamps files.
        std::thread::sleep(std::time::Duration::from_millis(12));
        run(&self.tree, script);
    }

    /// Mounts a container's filesystem afresh, under another mount id and device number.
    pub fn reboot(&self) {
        let [top, layers] = self.temps.each_ref().map(TempDir::path);
        let device = || std::os::unix::fs::MetadataExt::dev(&top.metadata().unwrap());
        let (before, spare) = (device(), TempDir::new().unwrap());
        unmount(top, UnmountFlags::DETACH).unwrap();
        for mounted in 1.. {
            // Takes the lowest free device number, which may well be the one that was just given up.
            mount_tmpfs(spare.path(), "size=4k");
            mount_overlay(top, layers);
            if device() != before {
                return (0..mounted).for_each(|_| unmount(spare.path(), UnmountFlags::DETACH).unwrap());
            }
            unmount(top, UnmountFlags::DETACH).unwrap();
        }
    }

    pub fn read(&self, path: &str) -> String {
        std::fs::read_to_string(self.tree.join(path)).unwrap()
    }

    pub fn commit(&self) -> Result<Receipt> {
        self.commit_on(&FaultyDisk::default(), &Options::default())
    }

    pub fn commit_on(&self, disk: &FaultyDisk, options: &Options) -> Result<Receipt> {
        let attempt_lock = self.store.lock_kept_attempt(&self.name)?;
        lock_on(disk, &self.store, &self.roots(), &|_, _| Vec::new())?.land(
            disk,
            Source::Attempt(&attempt_lock),
            &self.changes,
            options,
        )
    }

    pub fn undo_on(&self, disk: &FaultyDisk, id: u64) -> Result<Receipt> {
        let record = record(&self.store, id)?;
        lock_on(disk, &self.store, &self.roots(), &|_, _| Vec::new())?.land(
            disk,
            Source::Record(&record),
            &record.changes,
            &Options::default(),
        )
    }

    pub fn undo_last(&self) -> Result<Receipt> {
        self.undo_on(&FaultyDisk::default(), log(&self.store)?[0].id)
    }

    pub fn recover_on(&self, disk: &FaultyDisk) -> Result<Option<Recovered>> {
        Ok(lock_on(disk, &self.store, &[], &|_, _| Vec::new())?.recovered().cloned())
    }

    pub fn recover(&self) -> Option<Recovered> {
        self.recover_on(&FaultyDisk::default()).unwrap()
    }

    fn roots(&self) -> Vec<Root> {
        self.changes.roots.iter().map(|root| root.root.clone()).collect()
    }

    pub fn is_kept(&self) -> bool {
        !self.store.kept().unwrap().is_empty()
    }

    #[track_caller]
    pub fn assert_looks(&self, expected: &Snapshot) {
        assert_eq!(looks(&snapshot(&self.tree)), looks(expected));
    }

    /// Asserts that the tree is wholly old with the attempt kept, or wholly new, and says whether it is new.
    #[track_caller]
    pub fn assert_whole(&self) -> bool {
        assert!(!self.store.commits_dir().join("pending").exists() && !self.store.folder().join("rescued").exists());
        if self.is_kept() {
            assert_eq!(identity(&snapshot(&self.tree)), identity(&self.old));
            self.assert_unaliased();
        } else {
            self.assert_looks(&self.new);
        }
        !self.is_kept()
    }

    #[track_caller]
    pub fn assert_unaliased(&self) {
        let (_, contents) = self.store.peek(&self.name).unwrap();
        assert!(contents.list(b"").unwrap().iter().all(|name| contents.stat(name).unwrap().unwrap().nlink == 1));
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        let is_mounted = |path: &Path| mount_of(path).unwrap() != mount_of(path.parent().unwrap()).unwrap();
        if is_mounted(self.temps[0].path()) {
            unmount(self.temps[0].path(), UnmountFlags::DETACH).unwrap();
        }
        // A temporary directory cannot empty read-only ones by itself.
        for temp in &self.temps {
            let dir = Dir::open(temp.path()).unwrap();
            dir.list(b"").unwrap().iter().for_each(|name| remove_all(&dir, name).unwrap());
        }
    }
}

fn base(seen: &Seen) -> Base {
    let known = seen.stat.kind() != Kind::Dir && !seen.bytes.starts_with(b"!");
    let known = if known { Known::Bytes(Content::inline(seen.bytes.clone())) } else { Known::Nothing };
    Base { version: (&seen.stat).into(), known, since: Time::now(), by: Default::default() }
}

fn body(Seen { stat, bytes, .. }: &Seen, attempt_lock: &AttemptLock) -> Body {
    match stat.kind() {
        Kind::File if bytes.starts_with(b"!") => {
            let name = rel(&attempt_lock.next_content_number().unwrap().to_string());
            let file = attempt_lock.contents().open_with(&name, OFlags::WRONLY | OFlags::CREATE).unwrap();
            std::fs::File::from(file).write_all(bytes).unwrap();
            Body::File { content: Content::Stored(name), size: stat.size }
        }
        Kind::File => Body::File { content: Content::inline(bytes.clone()), size: stat.size },
        Kind::Dir => Body::Dir,
        Kind::Symlink => Body::Symlink { target: bytes.clone() },
        Kind::Special => Body::Special { rdev: stat.rdev },
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub enum Fault {
    #[default]
    None,
    /// This call alone fails.
    Fail(usize),
    /// From this call on, the disk is full: names can be changed and removed, but nothing can be made.
    Full(usize),
    /// Neither this call nor any later one happens.
    Crash(usize),
}

/// Counts calls, fails them on request, and skips syncs, which no process can observe.
#[derive(Default)]
pub struct FaultyDisk<'a> {
    pub fault: Fault,
    /// Refuses `EXCHANGE` and `NOREPLACE`.
    pub plain_renames: bool,
    /// The number of a call that fails with `EXDEV`.
    pub crosses_at: Option<usize>,
    /// Runs before each call, given its number.
    pub before: Option<&'a (dyn Fn(usize) + Sync)>,
    pub calls: Mutex<Vec<Call>>,
    pub struck: AtomicBool,
}

impl FaultyDisk<'_> {
    pub fn with(fault: Fault) -> Self {
        Self { fault, ..Self::default() }
    }
}

impl Disk for FaultyDisk<'_> {
    fn perform(&self, call: Call, act: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> {
        if self.plain_renames && matches!(call, Call::Exchange | Call::RenameNoReplace) {
            return Err(Errno::INVAL.into());
        }
        let number = {
            let mut calls = self.calls.lock();
            calls.push(call);
            calls.len() - 1
        };
        if matches!(self.fault, Fault::Fail(at) if number == at)
            || matches!((self.fault, call), (Fault::Full(at), Call::Create | Call::Write | Call::Link) if number >= at)
            || matches!(self.fault, Fault::Crash(at) if number >= at)
        {
            self.struck.store(true, Relaxed);
            return Err(if let Fault::Full(_) = self.fault { Errno::NOSPC } else { Errno::IO }.into());
        }
        if self.crosses_at == Some(number) {
            return Err(Errno::XDEV.into());
        }
        self.before.inspect(|before| before(number));
        if call == Call::Sync { Ok(()) } else { act() }
    }
}

/// Runs `test` on a thread for which permissions count.
pub fn as_an_ordinary_user(test: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            if rustix::process::geteuid().is_root() {
                rustix::thread::set_thread_uid(rustix::fs::Uid::from_raw(65534)).unwrap();
            }
            test();
        });
    });
}

/// Runs `test` on a thread with a mount namespace of its own, if one can be had.
pub fn with_mounts(test: impl FnOnce() + Send) {
    let unshare = || nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS);
    let ran = std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            unshare().map(|()| {
                mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE).unwrap();
                test();
            })
        });
        thread.join().unwrap()
    });
    let _ = super::needs::that(ran.is_ok(), "the right to make a mount namespace");
}

pub fn mount_tmpfs(at: &Path, options: &str) {
    mount("tmpfs", at, "tmpfs", MountFlags::empty(), &*std::ffi::CString::new(options).unwrap()).unwrap();
}

/// Covers `top` with an overlayfs that has it as its lower layer.
fn mount_overlay(top: &Path, layers: &Path) {
    run(layers, "mkdir upper; mkdir work");
    let (lower, layers) = (top.display(), layers.display());
    let options = format!("lowerdir={lower},upperdir={layers}/upper,workdir={layers}/work,redirect_dir=off");
    mount("overlay", top, "overlay", MountFlags::empty(), &*std::ffi::CString::new(options).unwrap()).unwrap();
}

pub fn lock(store: &Store, roots: &[Root]) -> Result<Locked> {
    crate::commit::lock(store, roots, &|_, _| Vec::new())
}

pub fn recover(store: &Store) -> Result<Option<Recovered>> {
    Ok(lock(store, &[])?.recovered().cloned())
}
