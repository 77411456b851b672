//! Finds the folders of the state directory that no command can open any more.
//!
//! A folder's name is a hash of its tree's path, and inside another attempt also of that attempt's mount. So a symlink
//! `paths/KEY` records the path, and a key that is not the hash of that path alone belongs to a nested run. Format 1 has
//! no such symlink. There the path comes from a stored root.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use super::{Manifest, Store, format, key_of, make_private};
use crate::change::Root;
use crate::sys::mounts;

const PATHS: &str = "paths";

/// A folder whose tree is not there.
pub struct Orphan {
    pub store: Store,
    /// Whether its tree was the mount of an attempt that has ended. Such a tree never comes back. Any other may have
    /// been moved, or be on a disk that is not mounted.
    pub was_nested: bool,
}

impl Store {
    /// Records which path this folder is for.
    pub(super) fn record_path(&self) -> io::Result<()> {
        match symlink(&self.tree, self.link()) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                make_private(&self.state_dir.join(PATHS)).and_then(|()| symlink(&self.tree, self.link()))
            }
            made => made,
        }
    }

    fn link(&self) -> PathBuf {
        self.state_dir.join(PATHS).join(self.folder.file_name().unwrap_or_default())
    }

    fn has_key(&self, identity: &[u8]) -> bool {
        self.folder.ends_with(key_of(identity))
    }

    /// The orphans of the whole state directory. `stored_root` finds the tree's root in a folder's stored changes.
    pub fn orphans(&self, stored_root: impl Fn(&Path) -> Option<Root>) -> io::Result<Vec<Orphan>> {
        let targets = entries(&self.state_dir.join("trees")).into_iter().filter_map(|link| fs::read_link(link).ok());
        let last_paths: HashMap<_, _> =
            targets.map(|path| (key_of(path.as_os_str().as_encoded_bytes()), path)).collect();
        let mut stores = Vec::new();
        for entry in fs::read_dir(&self.state_dir)? {
            let (key, folder) = entry.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))?;
            if key.len() != key_of(b"").len() || !key.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                continue;
            }
            let recorded = fs::read_link(self.state_dir.join(PATHS).join(&key)).ok().or(last_paths.get(&key).cloned());
            // A tree that has moved still has its old path in its roots. It has a birth time, which our mounts lack.
            let fits = |root: &Root| root.born.is_none() || key_of(root.path.as_encoded_bytes()) == key;
            let tree = recorded.or_else(|| Some(stored_root(&folder).filter(fits)?.path.into()));
            stores.extend(tree.map(|tree| Self { state_dir: self.state_dir.clone(), folder, tree }));
        }
        let mut sources = None;
        let mut is_orphan = |store: &Self| {
            let path = store.tree.as_os_str().as_encoded_bytes();
            if store.has_key(path) {
                return store.tree_is_missing().then_some(false);
            }
            let sources = sources.get_or_insert_with(mount_sources).as_ref()?;
            let is_mounted = sources.iter().any(|source| store.has_key(&[path, b"\0", source].concat()));
            // The outer attempt may run in a PID namespace that we cannot see into.
            let may_be_in_use = || stores.iter().any(|outer| store.tree.starts_with(&outer.tree) && outer.is_in_use());
            (!is_mounted && !may_be_in_use()).then_some(true)
        };
        let others = stores.iter().filter(|store| store.folder != self.folder);
        let orphans = others.filter_map(|store| Some(Orphan { was_nested: is_orphan(store)?, store: store.clone() }));
        let mut orphans = Vec::from_iter(orphans);
        orphans.sort_by(|one, other| one.store.tree.cmp(&other.store.tree));
        Ok(orphans)
    }

    fn tree_is_missing(&self) -> bool {
        let is_absent = |kind| matches!(kind, io::ErrorKind::NotFound | io::ErrorKind::NotADirectory);
        fs::symlink_metadata(&self.tree).is_err_and(|error| is_absent(error.kind()))
    }

    fn is_in_use(&self) -> bool {
        let is_locked = |file: File| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        entries(&self.attempts_dir()).iter().any(|attempt| File::open(attempt).is_ok_and(is_locked))
    }

    /// Removes the symlinks that lead to no folder's tree. Those of folders that exist stay.
    pub fn remove_stale_links(&self) {
        let is_stale = |key: &std::ffi::OsStr| matches!(self.state_dir.join(key).try_exists(), Ok(false));
        for link in entries(&self.state_dir.join(PATHS)) {
            if link.file_name().is_some_and(is_stale) {
                let _ = fs::remove_file(link);
            }
        }
        for link in entries(&self.state_dir.join("trees")) {
            if fs::read_link(&link).is_ok_and(|path| is_stale(key_of(path.as_os_str().as_encoded_bytes()).as_ref())) {
                let _ = fs::remove_file(link);
            }
        }
    }
}

impl Orphan {
    /// Removes the folder of a nested run, with all that it holds.
    pub fn remove(&self) -> io::Result<()> {
        let Store { state_dir, folder, .. } = &self.store;
        let _ = fs::remove_file(state_dir.join("locks").join(folder.file_name().unwrap_or_default()));
        self.store.delete_later(folder).map(drop)
    }

    /// Removes the folder if it holds only empty folders and the `caches`. Returns whether it did.
    pub fn remove_if_empty(&self, caches: &[&str]) -> io::Result<bool> {
        let is_cache = |path: &&PathBuf| caches.iter().any(|cache| path.ends_with(cache));
        let is_empty = |path: &PathBuf| fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none());
        let all = entries(&self.store.folder);
        let (caches, others): (Vec<_>, Vec<_>) = all.iter().partition(is_cache);
        if !others.iter().copied().all(is_empty) || !self.store.tree_is_missing() {
            return Ok(false);
        }
        caches.into_iter().try_for_each(|cache| self.store.delete_later(cache).map(drop))?;
        others.into_iter().chain([&self.store.folder]).try_for_each(fs::remove_dir).map(|()| true)
    }

    /// The space that the folder takes.
    pub fn bytes(&self) -> u64 {
        let (mut waiting, mut bytes) = (vec![self.store.folder.clone()], 0u64);
        while let Some(path) = waiting.pop() {
            let Ok(found) = fs::symlink_metadata(&path) else { continue };
            bytes = bytes.saturating_add(found.blocks() * 512);
            waiting.extend(if found.is_dir() { entries(&path) } else { Vec::new() });
        }
        bytes
    }
}

/// The tree's root as it is stored in the first readable attempt of format 1 in `folder`, a tree's folder.
pub fn stored_root(folder: &Path) -> Option<Root> {
    let mut files = entries(&folder.join("attempts")).into_iter().flat_map(|attempt| entries(&attempt));
    files.find_map(|file| {
        file.file_name().filter(|name| name.as_encoded_bytes().starts_with(b"run."))?;
        Some(format::read::<Manifest>(&file, Manifest::MAGIC).ok()??.changes.roots.into_iter().next()?.root)
    })
}

fn entries(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().filter_map(|entry| Some(entry.ok()?.path())).collect()
}

/// The source of each attempt's mount, in the mount namespace of any process. `None` if `/proc` cannot tell.
fn mount_sources() -> Option<BTreeSet<Vec<u8>>> {
    let mut all = mounts::list().ok()?;
    let is_process =
        |path: &&PathBuf| path.file_name().is_some_and(|name| name.as_encoded_bytes().iter().all(u8::is_ascii_digit));
    let mut seen = BTreeSet::new();
    for process in entries(Path::new("/proc")).iter().filter(is_process) {
        if !fs::read_link(process.join("ns/mnt")).is_ok_and(|namespace| !seen.insert(namespace)) {
            all.extend(mounts::parse(&fs::read(process.join("mountinfo")).unwrap_or_default()));
        }
    }
    Some(all.into_iter().filter(|mount| mount.kind == b"fuse.overlay-run").map(|mount| mount.source).collect())
}
