//! One file's bytes, as steps read and write them. A small file is edited in memory, and any other on disk.
//!
//! A [`Blob`] is modified only while it has a single owner. Otherwise a write goes to a copy, which shares its bytes.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustix::fs::FallocateFlags;

use super::contents::Contents;
use super::piece_map::PieceMap;
use super::usage::{Extent, Usage};
use super::version::{Draft, Sealed};
use crate::change::content::checksum::BLOCK;
use crate::change::content::ranges::{FileId, Piece, pieces_of_file};
use crate::change::content::reader::Reader;
use crate::change::{Bytes, Content, Opened};
use crate::sys::copy::{copy_contents, read_range};

#[derive(Clone)]
enum Body {
    Memory(Bytes),
    Disk(Box<PieceMap>),
    /// The same as this stored version.
    Stored(Sealed),
}

/// The versions that the next seal builds on.
#[derive(Clone, Default)]
struct History {
    latest: Option<Sealed>,
    /// Nothing was written since `latest` was sealed.
    is_current: bool,
    /// The last kept version before `latest`, of this file or of one that it replaced.
    kept: Option<Sealed>,
}

impl History {
    fn last_kept(&self) -> Option<Sealed> {
        self.latest.clone().filter(Sealed::is_kept).or_else(|| self.kept.clone())
    }
}

/// One file's bytes.
pub struct Blob {
    contents: Arc<Contents>,
    body: Body,
    history: Mutex<History>,
    /// The version of an earlier run that it shares bytes with. They may have been damaged since.
    adopted: Option<Sealed>,
    usage: Usage,
}

impl Contents {
    pub fn empty(self: &Arc<Self>) -> Blob {
        Blob::new(self, Body::Memory(Bytes::default()))
    }

    /// A copy of the first `length` bytes of `file`.
    pub fn copy_of(self: &Arc<Self>, file: &File, length: u64) -> io::Result<Blob> {
        // A sparse file is copied to disk, which preserves its holes.
        if self.has_room(length, length) && (length <= BLOCK || !has_holes(file, length)) {
            return Ok(Blob::new(self, Body::Memory(Bytes::from(read_range(file, 0, length as usize)?))));
        }
        let map = self.in_new_home(|copy, home| {
            copy_contents(file, copy, length)?;
            pieces_of_file(copy, home, length)
        })?;
        Ok(Blob::new(self, Body::Disk(map)))
    }

    /// Returns a blob for the `size` bytes of `content`, which comes from a kept change set. Nothing is read yet, and
    /// nothing is counted against the quota.
    pub fn adopt(self: &Arc<Self>, content: &Content, size: u64) -> Blob {
        let version = Sealed::adopted(&self.placement, content, size);
        let mut blob = match content {
            Content::Inline(bytes) => Blob::new(self, Body::Memory(bytes.clone())),
            _ => Blob::new(self, Body::Stored(version.clone())),
        };
        blob.adopted = matches!(blob.body, Body::Stored(_)).then(|| version.clone());
        blob.history = Mutex::new(History { latest: Some(version), is_current: true, kept: None });
        blob.usage = Usage::inherited(size);
        blob
    }

    /// Makes a home, which `fill` writes to and describes.
    fn in_new_home(&self, fill: impl FnOnce(&File, FileId) -> io::Result<Vec<Piece>>) -> io::Result<Box<PieceMap>> {
        let (home, file) = self.files().new_home()?;
        let pieces = fill(&file, home.file)?;
        Ok(Box::new(PieceMap::new(self.files(), Some(home), &pieces)))
    }
}

fn has_holes(file: &File, length: u64) -> bool {
    rustix::fs::seek(file, rustix::fs::SeekFrom::Hole(0)).is_ok_and(|hole| hole < length)
}

impl Blob {
    fn new(contents: &Arc<Contents>, body: Body) -> Self {
        contents.in_memory.fetch_add(body.in_memory(), Relaxed);
        Self { contents: contents.clone(), body, history: Mutex::default(), adopted: None, usage: Usage::default() }
    }

    fn set_body(&mut self, body: Body) {
        self.contents.in_memory.fetch_add(body.in_memory().wrapping_sub(self.body.in_memory()), Relaxed);
        self.body = body;
    }

    /// Makes `blob` safe to modify. If it is shared, it is replaced by a copy. No bytes are copied.
    pub fn make_writable(blob: &mut Arc<Self>) -> io::Result<&mut Self> {
        if Arc::get_mut(blob).is_none() {
            let mut copy = Self::new(&blob.contents, blob.body.clone());
            (copy.history, copy.adopted) = (Mutex::new(blob.history.lock().clone()), blob.adopted.clone());
            copy.usage = Usage::inherited(blob.size());
            *blob = Arc::new(copy);
        }
        Arc::get_mut(blob).ok_or_else(|| io::Error::other("contents are shared"))
    }

    fn size(&self) -> u64 {
        match &self.body {
            Body::Memory(bytes) => bytes.len() as u64,
            Body::Disk(map) => map.size(),
            Body::Stored(version) => version.size(),
        }
    }

    /// How much more of the quota it would take after `edit`.
    pub fn cost_of(&self, edit: &Extent) -> u64 {
        self.usage.bytes_after(edit).saturating_sub(self.usage.bytes())
    }

    /// Counts `edit` against the quota.
    pub fn charge(&mut self, edit: &Extent) {
        let before = self.usage.bytes();
        self.usage.apply(edit);
        self.contents.quota.size.replace(before, self.usage.bytes());
    }

    /// Returns this version of the bytes, which no later write alters. It does no I/O.
    pub fn seal(&self) -> Sealed {
        let history = &mut *self.history.lock();
        let draft = match (&self.body, &history.latest) {
            (_, Some(latest)) if history.is_current => return latest.clone(),
            (Body::Stored(version), _) => return version.clone(),
            (Body::Memory(bytes), _) => Draft::Memory(bytes.clone()),
            (Body::Disk(map), _) => Draft::Disk(PieceMap::clone(map)),
        };
        history.kept = history.last_kept();
        let sealed = Sealed::new(&self.contents.placement, draft, history.latest.take(), history.kept.clone());
        history.is_current = true;
        history.latest.insert(sealed).clone()
    }

    /// Notes that this file has taken the name of `old`, so that the two can share what they have in common.
    pub fn replaces(&mut self, old: &Self) {
        let Some(kept) = old.history.lock().last_kept() else { return };
        if self.history.get_mut().last_kept().is_none() && self.begin_edit().is_ok() {
            self.history.get_mut().kept = Some(kept);
        }
    }

    pub fn open(&self) -> io::Result<Opened> {
        let pieces = match &self.body {
            Body::Memory(bytes) => return Ok(Opened::Bytes(bytes.clone())),
            Body::Disk(map) => Vec::from_iter(map.all_pieces()),
            Body::Stored(version) => Vec::from_iter(version.map()?.all_pieces()),
        };
        Reader::new(self.contents.dir(), &pieces, None).map(Opened::Pieces)
    }

    pub fn is_in_memory(&self) -> bool {
        matches!(self.body, Body::Memory(_))
    }

    /// Frees the bytes in memory, if they are still those of `version` and that is stored in content files.
    pub fn leave_memory(&mut self, version: &Sealed) {
        let History { latest, is_current, .. } = self.history.get_mut();
        if *is_current && latest.as_ref().is_some_and(|latest| latest.is(version)) && version.has_pieces() {
            self.set_body(Body::Stored(version.clone()));
        }
    }

    /// Its pieces, unless it is in memory.
    fn map(&self) -> io::Result<Option<&PieceMap>> {
        match &self.body {
            Body::Memory(_) => Ok(None),
            Body::Disk(map) => Ok(Some(map)),
            Body::Stored(version) => version.map().map(Some),
        }
    }

    /// How many 512-byte blocks its data takes.
    pub fn blocks(&self) -> u64 {
        let is_dense = matches!(&self.body, Body::Stored(version) if version.is_one_range());
        let map = if is_dense { None } else { self.map().ok().flatten() };
        map.map_or(self.size().div_ceil(BLOCK) * (BLOCK / 512), PieceMap::blocks)
    }

    /// Returns the offset of the next hole from `offset` if `hole` is set, else of the next data.
    pub fn seek(&self, offset: u64, hole: bool) -> io::Result<u64> {
        self.map()?.map_or(Ok(if hole { self.size() } else { offset }), |map| map.seek(offset, hole))
    }

    pub fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        self.adopted.iter().try_for_each(|adopted| adopted.check_before_read(length as u64))?;
        match self.map()? {
            Some(map) => map.read(offset..offset.saturating_add(length as u64)),
            None => self.open()?.read_at(offset, length),
        }
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.begin_edit()?;
        let end = offset.saturating_add(data.len() as u64);
        match self.in_memory(offset, |size| size.max(end)) {
            Some(bytes) => bytes[offset as usize..end as usize].copy_from_slice(data),
            None => self.on_disk()?.write(offset, data)?,
        }
        Ok(())
    }

    pub fn resize(&mut self, size: u64) -> io::Result<()> {
        if size == 0 {
            // The file starts again, so that it gets a new home and needs nothing of a damaged version.
            let history = self.history.get_mut();
            (*history, self.adopted) = (History { kept: history.last_kept(), ..History::default() }, None);
            self.set_body(Body::Memory(Bytes::default()));
            return Ok(());
        }
        self.begin_edit()?;
        if self.in_memory(size, |_| size).is_some() { Ok(()) } else { self.on_disk()?.resize(size) }
    }

    /// As `fallocate(2)`. Returns its size afterwards, and how many 512-byte blocks it takes.
    pub fn allocate(&mut self, offset: u64, length: u64, mode: FallocateFlags) -> io::Result<(u64, u64)> {
        self.begin_edit()?;
        let map = self.on_disk()?;
        map.allocate(offset, length, mode).map(|blocks| (map.size(), blocks))
    }

    /// Makes the body one that can be edited.
    fn begin_edit(&mut self) -> io::Result<()> {
        if let Body::Stored(version) = &self.body {
            let (map, size) = (version.map()?, version.size());
            // A small file with no home goes back to memory. If it grows, it then gets one.
            if map.home.is_none() && self.contents.has_room(size, size) && !map.has_holes() {
                self.set_body(Body::Memory(Bytes::from(version.read()?)));
                self.adopted = None;
            } else {
                self.set_body(Body::Disk(Box::new(map.clone())));
            }
        }
        self.history.get_mut().is_current = false;
        Ok(())
    }

    /// Moves the bytes to a new home, if they are in memory.
    fn on_disk(&mut self) -> io::Result<&mut PieceMap> {
        if let Body::Memory(bytes) = &self.body {
            let map = self.contents.in_new_home(|file, home| {
                file.write_all_at(bytes, 0)?;
                Ok(Vec::from_iter((!bytes.is_empty()).then(|| Piece::of(home, 0..bytes.len() as u64))))
            })?;
            self.set_body(Body::Disk(map));
        }
        if let Body::Disk(map) = &mut self.body { Ok(map) } else { Err(io::Error::other("contents are not on disk")) }
    }

    /// Resizes the in-memory bytes and returns them. Returns `None` if they belong in a file: they are too large, or
    /// there would be a hole before `filled_from`.
    fn in_memory(&mut self, filled_from: u64, new_size: impl FnOnce(u64) -> u64) -> Option<&mut Vec<u8>> {
        let Body::Memory(bytes) = &mut self.body else { return None };
        let old = bytes.len() as u64;
        let new = new_size(old);
        if filled_from >= old + BLOCK || !self.contents.has_room(new, new.saturating_sub(old)) {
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
}

impl Body {
    fn in_memory(&self) -> u64 {
        if let Self::Memory(bytes) = self { bytes.len() as u64 } else { 0 }
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        self.contents.quota.size.replace(self.usage.bytes(), 0);
        self.contents.in_memory.fetch_sub(self.body.in_memory(), Relaxed);
    }
}
