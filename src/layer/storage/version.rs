//! Stores the sealed versions of files, and makes their checksums.
//!
//! Sealing only takes a reference. The work is done when the version is first asked for its [`Content`], and it is in
//! proportion to what changed since the version before.
//!
//! A checksum is updated from the earlier one, and never made anew over bytes that the two versions share. So damage
//! to those bytes shows in every version that is built on them.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use rustix::io::Errno;

use super::delta::{self, Part};
use super::files::{ContentFiles, Hold};
use super::piece_map::PieceMap;
use crate::change::content::checksum::{self, damage, is_damage};
use crate::change::content::ranges::Piece;
use crate::change::{Bytes, Content};
use crate::sys::copy::start_writeback;

/// Up to this many bytes are always stored inline, since a reference to them would hardly be shorter.
const TINY: u64 = 128;
/// How many more bytes an attempt's first run stores inline, so that a small attempt needs no content file.
const INLINE_BUDGET: u64 = 32 * 1024;
/// The largest file that is compared with the version that it replaces.
const MAX_COMPARED: u64 = 16 << 20;
/// A kept version is verified once the bytes that were read of it are this fraction of its size...
const VERIFY_AT_FRACTION: u64 = 16;
/// ...or at the first read, if it is no larger than this.
const VERIFY_AT_ONCE: u64 = 16 << 20;
/// One urgent file in this many is synced, which flushes the disk's own cache. Otherwise the commit would have to wait
/// for all of them.
const FLUSH_EVERY: u64 = 128;

/// Decides where bytes from memory are stored.
pub struct Placement {
    pub files: Arc<ContentFiles>,
    inline_budget: AtomicU64,
    urgent_files: AtomicU64,
    /// Until then, write-behind is keeping up. It would give each small file a home, so a flush does the same.
    pub homes_until: Mutex<Option<Instant>>,
}

impl Placement {
    pub fn new(files: Arc<ContentFiles>) -> Arc<Self> {
        Arc::new(Self { files, inline_budget: INLINE_BUDGET.into(), urgent_files: 0.into(), homes_until: None.into() })
    }

    /// Whether `length` bytes are to be stored inline. If so, they are counted.
    pub fn takes_inline(&self, length: u64) -> bool {
        length <= TINY || self.inline_budget.try_update(Relaxed, Relaxed, |left| left.checked_sub(length)).is_ok()
    }

    pub fn end_inline_budget(&self) {
        self.inline_budget.store(0, Relaxed);
    }

    fn in_new_home(&self, bytes: &[u8], urgent: bool) -> io::Result<PieceMap> {
        let (home, file) = self.files.new_home()?;
        file.write_all_at(bytes, 0)?;
        if urgent && self.urgent_files.fetch_add(1, Relaxed) % FLUSH_EVERY == FLUSH_EVERY - 1 {
            file.sync_data()?;
        } else if urgent {
            start_writeback(&file);
        }
        let whole = Piece::of(home.file, 0..bytes.len() as u64);
        Ok(PieceMap::new(&self.files, Some(home), &[whole]))
    }
}

/// The bytes of a version that is not stored yet.
#[derive(Clone)]
pub enum Draft {
    Memory(Bytes),
    Disk(PieceMap),
}

#[derive(Clone)]
struct Pending {
    draft: Draft,
    /// The latest stored version that this one was edited from.
    previous: Option<Sealed>,
    /// The latest kept version at this file's name.
    kept: Option<Sealed>,
}

/// One version of a file's bytes. Dropping its last clone releases the room that only it held.
#[derive(Clone)]
pub struct Sealed(Arc<Version>);

struct Version {
    placement: Arc<Placement>,
    size: u64,
    pending: Mutex<Option<Box<Pending>>>,
    /// Held while the version is being stored.
    storing: Mutex<()>,
    content: OnceLock<Content>,
    /// For a version of an earlier run, it is read when it is first needed.
    map: OnceLock<PieceMap>,
    index: OnceLock<Box<Hold>>,
    is_kept: AtomicBool,
    bytes_read: AtomicU64,
    is_whole: OnceLock<bool>,
}

impl Sealed {
    pub(super) fn new(placement: &Arc<Placement>, draft: Draft, previous: Option<Self>, kept: Option<Self>) -> Self {
        let size = match &draft {
            Draft::Memory(bytes) => bytes.len() as u64,
            Draft::Disk(map) => map.size(),
        };
        let pending = Pending { draft, previous: previous.and_then(Self::latest_stored), kept };
        Self(Arc::new(Version { pending: Mutex::new(Some(Box::new(pending))), ..Version::empty(placement, size) }))
    }

    /// A version that an earlier run stored.
    pub(super) fn adopted(placement: &Arc<Placement>, content: &Content, size: u64) -> Self {
        Self(Arc::new(Version {
            content: content.clone().into(),
            is_kept: true.into(),
            ..Version::empty(placement, size)
        }))
    }

    /// This version if it is stored, and otherwise the stored one that it was edited from.
    fn latest_stored(self) -> Option<Self> {
        let previous = self.0.pending.lock().as_ref().map(|pending| pending.previous.clone());
        previous.unwrap_or(Some(self))
    }

    /// What stands in for a version that cannot be stored: the stored one that it was edited from, or an empty one.
    pub fn fallback(&self) -> Self {
        let empty = || Self::adopted(&self.0.placement, &Content::inline(Vec::new()), 0);
        self.clone().latest_stored().unwrap_or_else(empty)
    }

    /// Stores the version if need be, and names it. Only the first call that succeeds does any work.
    pub fn content(&self) -> io::Result<Content> {
        self.store(None).cloned()
    }

    /// Makes the version permanent. Call it after [`Self::content`].
    pub fn keep(&self) {
        let Version { placement, map, index, is_kept, content, .. } = &*self.0;
        if content.get().is_none() || is_kept.swap(true, Relaxed) {
            return;
        }
        placement.files.acquire(index.get().map(|index| index.piece()));
        if let Some(map) = map.get() {
            map.keep();
            map.home_id().inspect(|home| placement.files.close(*home));
        }
    }

    pub(super) fn is_kept(&self) -> bool {
        self.0.is_kept.load(Relaxed)
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn size(&self) -> u64 {
        self.0.size
    }

    /// Like [`Self::content`]. If `in_home` is given, bytes from memory get a home of their own. Its value says whether
    /// writeback starts at once.
    pub(super) fn store(&self, in_home: Option<bool>) -> io::Result<&Content> {
        let version = &*self.0;
        let _storing = version.storing.lock();
        let pending = version.pending.lock().clone();
        if let Some(pending) = pending {
            let content = match &pending.draft {
                Draft::Memory(bytes) => version.store_bytes(bytes, &pending, in_home)?,
                Draft::Disk(map) => version.store_map(map, &pending)?,
            };
            version.content.get_or_init(|| content);
            *version.pending.lock() = None;
        }
        Ok(version.content.get().ok_or(Errno::IO)?)
    }

    /// Its pieces. Fails unless it is stored, and not inline.
    pub(super) fn map(&self) -> io::Result<&PieceMap> {
        let Version { placement, size, content, map, .. } = &*self.0;
        if let Some(map) = map.get() {
            return Ok(map);
        }
        let loaded = PieceMap::load(&placement.files, content.get().ok_or(Errno::IO)?, *size)?;
        Ok(map.get_or_init(|| loaded))
    }

    /// All its bytes, checked against their checksum.
    pub(super) fn read(&self) -> io::Result<Vec<u8>> {
        let bytes = self.map()?.read(0..self.size())?;
        let expected = self.0.content.get().and_then(Content::checksum);
        if expected.is_none_or(|sum| sum == checksum::of_blocks(0, &bytes)) { Ok(bytes) } else { Err(damage()) }
    }

    /// Call this before `length` of its bytes are read. It fails if the version is damaged. A small read of a large
    /// file does not pay for the check.
    pub(super) fn check_before_read(&self, length: u64) -> io::Result<()> {
        let Version { placement, size, content, bytes_read, is_whole, storing, .. } = &*self.0;
        let is_due =
            || *size <= VERIFY_AT_ONCE || bytes_read.fetch_add(length, Relaxed) + length >= size / VERIFY_AT_FRACTION;
        if let Some(content) = content.get().filter(|_| is_whole.get().is_none() && is_due()) {
            let _one_at_a_time = storing.lock();
            if is_whole.get().is_none() {
                let _ = is_whole.set(content.verify(&placement.files.dir, *size)?);
            }
        }
        if is_whole.get() == Some(&false) { Err(damage()) } else { Ok(()) }
    }

    pub(super) fn is_one_range(&self) -> bool {
        matches!(self.0.content.get(), Some(Content::Range { .. }))
    }

    /// Whether it is stored in content files.
    pub(super) fn has_pieces(&self) -> bool {
        self.0.content.get().is_some_and(|content| !matches!(content, Content::Inline(_)))
    }
}

impl Version {
    fn empty(placement: &Arc<Placement>, size: u64) -> Self {
        let (pending, storing, content, map, index, is_kept, bytes_read, is_whole) = Default::default();
        Self {
            placement: placement.clone(),
            size,
            pending,
            storing,
            content,
            map,
            index,
            is_kept,
            bytes_read,
            is_whole,
        }
    }

    fn store_bytes(&self, bytes: &Bytes, pending: &Pending, in_home: Option<bool>) -> io::Result<Content> {
        let placement = &*self.placement;
        let keeps_up = || placement.homes_until.lock().is_some_and(|until| Instant::now() < until);
        let in_home = in_home.or_else(|| keeps_up().then_some(false)).filter(|_| !bytes.is_empty());
        // Sharing with a kept version comes first. What is shared with any other may have no other use for long.
        let earlier = [&pending.kept, &pending.previous].into_iter().flatten().filter(|_| self.size > TINY);
        let shared = earlier.map(|old| share(old, bytes)).find_map(Result::transpose).transpose()?;
        let map = match (shared, in_home) {
            (Some(map), _) => map,
            (None, Some(urgent)) => placement.in_new_home(bytes, urgent)?,
            (None, None) if placement.takes_inline(self.size) => return Ok(Content::Inline(bytes.clone())),
            (None, None) => PieceMap::new(&placement.files, None, &[placement.files.pack(bytes)?.piece()]),
        };
        self.describe(map, checksum::of_blocks(0, bytes))
    }

    fn store_map(&self, map: &PieceMap, pending: &Pending) -> io::Result<Content> {
        let shares_with =
            |old: &Sealed| old.has_pieces() && old.map().is_ok_and(|old| map.changes_since(old).is_some());
        let checksum = match checksum_after(map, pending.previous.as_ref()) {
            // Damage must not fail the flush of other files. The version gets a checksum that its bytes do not have.
            Err(error) if is_damage(&error) => return self.describe(map.clone(), checksum::OF_DAMAGE),
            checksum => checksum?,
        };
        if let Some(kept) = pending.kept.as_ref().filter(|kept| self.size <= MAX_COMPARED && !shares_with(kept))
            && !map.has_holes()
            && let Ok(bytes) = map.read(0..self.size)
            && let Some(shared) = share(kept, &bytes)?
        {
            return self.describe(shared, checksum);
        }
        self.describe(map.clone(), checksum)
    }

    fn describe(&self, map: PieceMap, checksum: u64) -> io::Result<Content> {
        let (content, index) = map.describe(checksum)?;
        index.map(|index| self.index.get_or_init(|| Box::new(index)));
        self.map.get_or_init(|| map);
        Ok(content)
    }
}

/// The checksum of `map`, which was edited from `previous`.
fn checksum_after(map: &PieceMap, previous: Option<&Sealed>) -> io::Result<u64> {
    if let Some(previous) = previous
        && let Some(sum) = previous.0.content.get().and_then(Content::checksum)
        && let Ok(old) = previous.map()
        && let Some(changed) = map.changes_since(old)
    {
        return changed.into_iter().try_fold(sum, |sum, blocks| {
            Ok(sum.wrapping_sub(old.checksum(blocks.clone())?).wrapping_add(map.checksum(blocks)?))
        });
    }
    map.checksum(0..map.size())
}

/// Stores `bytes` as ranges of `old` and of the pack, if they have enough in common with `old`.
fn share(old: &Sealed, bytes: &[u8]) -> io::Result<Option<PieceMap>> {
    let is_comparable = old.has_pieces() && old.size() <= MAX_COMPARED && 2 * old.size() >= bytes.len() as u64;
    // Zeros that were written must not become a hole.
    let Some(map) = is_comparable.then(|| old.map().ok()).flatten().filter(|map| !map.has_holes()) else {
        return Ok(None);
    };
    let Some(parts) = old.read().ok().and_then(|old| delta::parts(&old, bytes)) else { return Ok(None) };
    let (mut pieces, mut held) = (Vec::new(), Vec::new());
    for part in parts {
        match part {
            Part::Old(range) => {
                map.pieces(range.start as u64..range.end as u64).for_each(|(_, piece)| piece.append_to(&mut pieces));
            }
            Part::New(range) => {
                let hold = map.files.pack(&bytes[range])?;
                hold.piece().append_to(&mut pieces);
                held.push(hold);
            }
        }
    }
    Ok(Some(map.rearranged(&pieces)))
}
