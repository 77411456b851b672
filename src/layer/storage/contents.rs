//! Stores the file contents of an attempt. Small files are kept in memory. The rest go in numbered files, which are
//! opened through a bounded cache of descriptors. All layers of an attempt share one store.
//!
//! A [`Blob`] is modified in place only while it has a single owner and no change set refers to it. Otherwise a write
//! copies it first. This rule alone keeps the contents of savepoints and manifests from changing.

use std::fs::File;
use std::hash::BuildHasher;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, OFlags};

use super::bases::Bases;
use super::faults::Faults;
use super::quota::{Limits, Quota};
use crate::change::{Bytes, Content, Opened, RelPath};
use crate::error::Result;
use crate::sys::copy::{copy_contents, read_range, start_writeback};
use crate::sys::dir::Dir;
use crate::sys::stat::Time;

/// The largest file that is held in memory.
const MAX_IN_MEMORY_FILE: u64 = 256 * 1024;
/// The most memory that small files take together.
const MEMORY_BUDGET: u64 = 64 * 1024 * 1024;
/// One urgent file in this many is synced, which flushes the disk's own cache. Otherwise the commit would have to wait
/// for all of them.
const FLUSH_EVERY: u64 = 128;
/// How many descriptors stay open.
const CACHED_DESCRIPTORS: usize = 24;

/// What a cached descriptor refers to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum FileKey {
    Blob(u64),
    Tree { mount: u64, ino: u64, ctime: Time },
}

type Slot = Mutex<Option<(FileKey, Arc<File>)>>;

/// The store for an attempt's file contents.
pub struct Contents {
    dir: Dir,
    next_number: AtomicU64,
    in_memory: AtomicU64,
    pub(in crate::layer) bases: Bases,
    descriptors: [Slot; CACHED_DESCRIPTORS],
    pub(in crate::layer) faults: Faults,
    pub(in crate::layer) quota: Quota,
}

impl Contents {
    /// Files go in `dir`, numbered from `first_number`.
    pub fn new(dir: Dir, first_number: u64, limits: Limits) -> Arc<Self> {
        let (in_memory, bases, descriptors, faults) = Default::default();
        Arc::new(Self {
            dir,
            next_number: first_number.into(),
            in_memory,
            bases,
            descriptors,
            faults,
            quota: Quota::new(limits),
        })
    }

    pub fn dir(&self) -> &Dir {
        &self.dir
    }

    /// Counts bytes that were stored before the layers were made against the size limit. They are never freed.
    pub fn count_stored(&self, bytes: u64) {
        self.quota.size.replace(0, bytes);
    }

    pub fn files_made(&self) -> u64 {
        self.quota.files.used()
    }

    /// Fails if a write was lost or a limit was exceeded. The layer then no longer holds what the steps wrote.
    pub fn check(&self) -> Result<()> {
        self.quota.check()?;
        self.faults.check()
    }

    /// Makes every later [`Self::check`] fail with `message`, and marks the whole attempt as damaged.
    pub fn record_fault(&self, message: String) {
        self.faults.record_anywhere(message, None);
    }

    /// Like [`Self::record_fault`], for a `message` that describes `cause`.
    pub fn record_io_fault(&self, message: String, cause: &io::Error) {
        self.faults.record_anywhere(message, Some(cause));
    }

    /// Returns the cached descriptor for `key`. On a miss it calls `open`, and the result evicts whatever was in its
    /// slot.
    pub fn descriptor(&self, key: FileKey, open: impl FnOnce() -> io::Result<File>) -> io::Result<Arc<File>> {
        let slot = self.slot(key);
        if let Some((_, file)) = slot.lock().as_ref().filter(|(cached, _)| *cached == key) {
            return Ok(file.clone());
        }
        let file = Arc::new(open()?);
        *slot.lock() = Some((key, file.clone()));
        Ok(file)
    }

    fn close(&self, key: FileKey) {
        self.slot(key).lock().take_if(|(cached, _)| *cached == key);
    }

    fn slot(&self, key: FileKey) -> &Slot {
        &self.descriptors[foldhash::fast::FixedState::default().hash_one(key) as usize % CACHED_DESCRIPTORS]
    }

    /// Saves the bytes of a base, for a later diff or merge.
    pub(in crate::layer) fn save_base(&self, bytes: Vec<u8>) -> io::Result<Content> {
        self.bases.save(bytes, || self.new_pack())
    }

    /// Creates a content file that no [`Blob`] owns, and returns it with its name.
    fn new_pack(&self) -> io::Result<(RelPath, File)> {
        let number = self.next_number.fetch_add(1, Relaxed);
        Ok((name_of(number), self.create(number)?))
    }

    /// Writes `bytes` to a new content file. If `urgent` is set, writeback starts at once.
    pub(in crate::layer) fn file_of(self: &Arc<Self>, bytes: &[u8], urgent: bool) -> io::Result<Blob> {
        let number = self.next_number.fetch_add(1, Relaxed);
        let (file, blob) = (self.create(number)?, self.new_blob(Location::File(number)));
        file.write_all_at(bytes, 0)?;
        if urgent && number.is_multiple_of(FLUSH_EVERY) {
            file.sync_data()?;
        } else if urgent {
            start_writeback(&file);
        }
        Ok(blob)
    }

    pub fn empty(self: &Arc<Self>) -> Blob {
        self.new_blob(Location::Memory(Bytes::default()))
    }

    /// A copy of the first `length` bytes of `file`.
    pub fn copy_of(self: &Arc<Self>, file: &File, length: u64) -> io::Result<Blob> {
        // A sparse file is copied to disk, which preserves its holes.
        if self.has_room(length, length) && (length <= 4096 || !has_holes(file, length)) {
            return Ok(self.new_blob(Location::Memory(Bytes(Arc::new(read_range(file, 0, length as usize)?.into())))));
        }
        let (blob, copy) = self.new_file()?;
        copy_contents(file, &copy, length)?;
        Ok(blob)
    }

    /// Returns a blob for `content`, which comes from a kept change set.
    pub fn adopt(self: &Arc<Self>, content: &Content) -> io::Result<Blob> {
        let blob = self.new_blob(match content {
            Content::Inline(bytes) => Location::Memory(bytes.clone()),
            Content::Stored(path) => Location::File(path.to_string().parse().map_err(io::Error::other)?),
            Content::Packed { .. } => Location::Memory(Bytes(Arc::new(content.open(&self.dir)?.read()?.into()))),
        });
        blob.is_frozen.store(true, Relaxed);
        Ok(blob)
    }

    fn has_room(&self, size: u64, growth: u64) -> bool {
        size <= MAX_IN_MEMORY_FILE && (growth == 0 || self.in_memory.load(Relaxed) + growth <= MEMORY_BUDGET)
    }

    fn new_blob(self: &Arc<Self>, location: Location) -> Blob {
        if let Location::Memory(bytes) = &location {
            self.in_memory.fetch_add(bytes.len() as u64, Relaxed);
        }
        Blob { contents: self.clone(), location, is_frozen: AtomicBool::new(false), charged: 0 }
    }

    fn new_file(self: &Arc<Self>) -> io::Result<(Blob, Arc<File>)> {
        let number = self.next_number.fetch_add(1, Relaxed);
        let file = self.descriptor(FileKey::Blob(number), || self.create(number))?;
        Ok((self.new_blob(Location::File(number)), file))
    }

    fn create(&self, number: u64) -> io::Result<File> {
        self.open(number, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)
    }

    fn open(&self, number: u64, flags: OFlags) -> io::Result<File> {
        self.dir.open_with(number.to_string().as_bytes(), flags).map(File::from)
    }
}

fn name_of(number: u64) -> RelPath {
    RelPath::root().join(number.to_string().as_bytes())
}

fn has_holes(file: &File, length: u64) -> bool {
    rustix::fs::seek(file, rustix::fs::SeekFrom::Hole(0)).is_ok_and(|hole| hole < length)
}

enum Location {
    Memory(Bytes),
    File(u64),
}

/// One version of a file's bytes. Dropping its last clone releases the room that only it held.
#[derive(Clone)]
pub struct Sealed(Content);

#[allow(dead_code)]
impl Sealed {
    /// Stores the version if need be, and names it. Only the first call that succeeds does any work.
    pub fn content(&self) -> io::Result<Content> {
        Ok(self.0.clone())
    }

    /// Makes the version permanent. Call it after [`Self::content`].
    pub fn keep(&self) {}
}

/// One file's bytes.
pub struct Blob {
    contents: Arc<Contents>,
    location: Location,
    /// A change set refers to this blob, so it must not be modified or deleted.
    is_frozen: AtomicBool,
    /// How many bytes it counts against the quota. A saved base counts none.
    charged: u64,
}

impl Blob {
    /// Makes `blob` safe to modify. If it is shared or frozen, it is replaced by a copy of its first `keep` bytes.
    pub fn make_writable(blob: &mut Arc<Self>, keep: u64) -> io::Result<&mut Self> {
        if Arc::strong_count(blob) > 1 || blob.is_frozen.load(Relaxed) {
            *blob = Arc::new(match &blob.location {
                Location::Memory(bytes) => blob.contents.new_blob(Location::Memory(bytes.clone())),
                Location::File(number) => blob.contents.copy_of(&*blob.file(*number)?, keep)?,
            });
        }
        Arc::get_mut(blob).ok_or_else(|| io::Error::other("contents are shared"))
    }

    /// How much of the quota a change to `blob` can reuse.
    pub fn reusable(blob: &Arc<Self>) -> u64 {
        if Arc::strong_count(blob) > 1 { 0 } else { blob.charged }
    }

    pub fn charge(&mut self, size: u64) {
        self.contents.quota.size.replace(std::mem::replace(&mut self.charged, size), size);
    }

    /// Returns a reference to these bytes for a change set, and freezes them permanently.
    pub fn content(&self) -> Content {
        self.is_frozen.store(true, Relaxed);
        match &self.location {
            Location::Memory(bytes) => Content::Inline(bytes.clone()),
            Location::File(number) => {
                // The commit may move this file into the tree. An open descriptor of ours would then look like another
                // program writing to it.
                self.contents.close(FileKey::Blob(*number));
                Content::Stored(name_of(*number))
            }
        }
    }

    /// Returns this version of the bytes, which no later write alters. It does no I/O.
    #[allow(dead_code)]
    pub fn seal(&self) -> Sealed {
        Sealed(self.content())
    }

    pub fn open(&self) -> io::Result<Opened> {
        match &self.location {
            Location::Memory(bytes) => Ok(Opened::Bytes(bytes.clone())),
            Location::File(number) => self.contents.open(*number, OFlags::RDONLY).map(Opened::File),
        }
    }

    /// Returns the bytes if they are in memory. While the caller holds them, a write goes to a copy.
    pub fn in_memory_now(&self) -> Option<Bytes> {
        if let Location::Memory(bytes) = &self.location { Some(bytes.clone()) } else { None }
    }

    /// Switches this blob's storage to `file`, which was written from `bytes`. Does nothing if the blob was modified
    /// since.
    pub fn switch_to_file(&mut self, bytes: &Bytes, mut file: Self) {
        if self.in_memory_now().is_some_and(|now| Arc::ptr_eq(&now.0, &bytes.0)) {
            std::mem::swap(&mut self.location, &mut file.location);
        }
    }

    /// The file that holds these bytes, unless they are in memory.
    pub fn on_disk(&self) -> io::Result<Option<Arc<File>>> {
        match self.location {
            Location::Memory(_) => Ok(None),
            Location::File(number) => self.file(number).map(Some),
        }
    }

    pub fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        match &self.location {
            Location::Memory(bytes) => {
                let rest = bytes.get(offset as usize..).unwrap_or_default();
                Ok(rest[..rest.len().min(length)].to_vec())
            }
            Location::File(number) => read_range(&*self.file(*number)?, offset, length),
        }
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        let end = offset.saturating_add(data.len() as u64);
        match self.in_memory(offset, |size| size.max(end)) {
            Some(bytes) => bytes[offset as usize..end as usize].copy_from_slice(data),
            None => self.spill()?.write_all_at(data, offset)?,
        }
        Ok(())
    }

    pub fn resize(&mut self, size: u64) -> io::Result<()> {
        if self.in_memory(size, |_| size).is_some() { Ok(()) } else { self.spill()?.set_len(size) }
    }

    /// Moves the bytes to a file, if they are not in one.
    pub fn spill(&mut self) -> io::Result<Arc<File>> {
        match &self.location {
            Location::File(number) => self.file(*number),
            Location::Memory(bytes) => {
                let (mut blob, file) = self.contents.new_file()?;
                file.write_all_at(bytes, 0)?;
                std::mem::swap(&mut self.location, &mut blob.location);
                Ok(file)
            }
        }
    }

    /// Resizes the in-memory bytes and returns them. Returns `None` if they belong in a file: they are too large, or
    /// there would be a hole before `filled_from`.
    fn in_memory(&mut self, filled_from: u64, new_size: impl FnOnce(u64) -> u64) -> Option<&mut Vec<u8>> {
        let Location::Memory(bytes) = &mut self.location else { return None };
        let old = bytes.len() as u64;
        let new = new_size(old);
        if filled_from >= old + 4096 || !self.contents.has_room(new, new.saturating_sub(old)) {
            return None;
        }
        self.contents.in_memory.fetch_add(new.wrapping_sub(old), Relaxed);
        let bytes: &mut Vec<u8> = Arc::<serde_bytes::ByteBuf>::make_mut(&mut bytes.0);
        bytes.reserve_exact(new.saturating_sub(old) as usize);
        bytes.resize(new as usize, 0);
        if new < old {
            bytes.shrink_to_fit();
        }
        Some(bytes)
    }

    fn file(&self, number: u64) -> io::Result<Arc<File>> {
        let access = if self.is_frozen.load(Relaxed) { OFlags::RDONLY } else { OFlags::RDWR };
        self.contents.descriptor(FileKey::Blob(number), || self.contents.open(number, access))
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        self.charge(0);
        match &self.location {
            Location::Memory(bytes) => drop(self.contents.in_memory.fetch_sub(bytes.len() as u64, Relaxed)),
            Location::File(number) => {
                self.contents.close(FileKey::Blob(*number));
                if !self.is_frozen.load(Relaxed) {
                    // If this fails, the file is removed later with the attempt's directory.
                    let _ = rustix::fs::unlinkat(&self.contents.dir, number.to_string(), AtFlags::empty());
                }
            }
        }
    }
}
