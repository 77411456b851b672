//! Makes the content files, decides which of their bytes may be written, and gives back the room that nobody holds.
//!
//! Three rules keep stored versions from changing:
//!
//! - A byte is written only by its sole holder.
//! - All the bytes that a file had before this run count as held, since any earlier run may name them.
//! - A file with a second hard link is never modified. It belongs to another attempt too, or to the tree.

use std::collections::{BTreeSet, HashSet};
use std::fs::{File, TryLockError};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rustix::fs::{AtFlags, FallocateFlags, OFlags};
use rustix::io::Errno;

use super::descriptors::{Descriptors, FileKey};
use super::holders::Holders;
use crate::change::content::ranges::{FileId, MAX_OFFSET, Piece, Place};
use crate::sys::copy::start_writeback;
use crate::sys::dir::Dir;

/// A gap is punched once it is this long. A shorter one is only reused.
const MIN_PUNCH: u64 = 256 * 1024;
/// Writeback of a pack is started each time that it has grown by this many bytes.
const WRITEBACK_EVERY: u64 = 4 << 20;
/// How many bytes a run may add to the files of earlier runs. If it is rolled back, they stay there unused. The rest
/// goes to files of its own, which are then removed.
const MAX_ADDED_TO_OLDER: u64 = 32 * 1024;
/// A range beyond any real byte. Holding it keeps a file from being removed.
const THE_FILE_ITSELF: Range<u64> = MAX_OFFSET + 1..MAX_OFFSET + 2;

/// An attempt's content files.
pub struct ContentFiles {
    pub dir: Dir,
    pub descriptors: Descriptors,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    holders: Holders,
    /// The numbers of the homes that this run made.
    own: Range<u64>,
    /// The older homes that this run may append to.
    claimed: HashSet<FileId>,
    /// How many bytes were added to the files of earlier runs.
    added_to_older: u64,
    is_frozen: bool,
    pack: Option<Pack>,
    next_pack: u64,
}

/// The pack that takes new ranges. It is locked, so that no other mount of the attempt appends to it.
struct Pack {
    id: FileId,
    file: Arc<File>,
    /// An earlier run made it.
    is_older: bool,
    /// The length and the start of each range that nobody holds.
    gaps: BTreeSet<(u64, u64)>,
}

impl Drop for Pack {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread forked still shares the descriptor.
        let _ = self.file.unlock();
    }
}

impl State {
    /// Changes the number of holders of `range`, and returns the parts that have none left.
    fn count(&mut self, file: FileId, range: Range<u64>, change: i32) -> Vec<Range<u64>> {
        let Some(pack) = self.pack.as_mut().filter(|pack| pack.id == file) else {
            return self.holders.add(file, range, change);
        };
        for gap in self.holders.gaps_around(file, &range) {
            pack.gaps.remove(&(gap.end - gap.start, gap.start));
        }
        let freed = self.holders.add(file, range.clone(), change);
        pack.gaps.extend(self.holders.gaps_around(file, &range).iter().map(|gap| (gap.end - gap.start, gap.start)));
        freed
    }

    fn is_own(&self, file: FileId) -> bool {
        matches!(file, FileId::Home(number) if self.own.contains(&number))
    }

    /// Whether `length` more bytes may go to a file of an earlier run. If so, they are counted.
    fn adds_to_older(&mut self, length: u64) -> bool {
        let fits = length <= MAX_ADDED_TO_OLDER - self.added_to_older;
        self.added_to_older += if fits { length } else { 0 };
        fits
    }

    fn may_modify(&self, file: FileId) -> bool {
        self.is_own(file) || self.claimed.contains(&file) || self.pack_file(file).is_some()
    }

    fn pack_file(&self, file: FileId) -> Option<Arc<File>> {
        self.pack.as_ref().filter(|pack| pack.id == file).map(|pack| pack.file.clone())
    }

    /// What to punch, now that nobody holds `freed`.
    fn worth_punching(&self, file: FileId, freed: &Range<u64>) -> Option<Range<u64>> {
        let gap = self.holders.gaps_around(file, freed).into_iter().find(|gap| gap.contains(&freed.start))?;
        // Beyond the last held byte, a later run may have appended.
        let end = if gap.end > MAX_OFFSET { freed.end } else { gap.end.min(freed.end.next_multiple_of(MIN_PUNCH)) };
        let start = gap.start.max(freed.start / MIN_PUNCH * MIN_PUNCH);
        (end - start >= MIN_PUNCH).then_some(start..end)
    }
}

impl ContentFiles {
    /// Homes are made in `dir`, numbered from `first_number`.
    pub fn new(dir: Dir, first_number: u64) -> Arc<Self> {
        let state = Mutex::new(State { own: first_number..first_number, ..State::default() });
        Arc::new(Self { dir, descriptors: Descriptors::default(), state })
    }

    /// From now on, no home that exists is modified or removed.
    pub fn freeze(&self) {
        let state = &mut *self.state.lock();
        (state.own.start, state.is_frozen) = (state.own.end, true);
        state.claimed.clear();
    }

    /// Makes an empty home. It is removed once nothing of it is held.
    pub fn new_home(self: &Arc<Self>) -> io::Result<(Hold, File)> {
        let id = {
            let own = &mut self.state.lock().own;
            own.end += 1;
            FileId::Home(own.end - 1)
        };
        let file = self.open(id, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)?;
        Ok((self.hold_file(id), file))
    }

    pub fn hold_file(self: &Arc<Self>, file: FileId) -> Hold {
        self.hold(file, THE_FILE_ITSELF)
    }

    pub fn hold(self: &Arc<Self>, file: FileId, range: Range<u64>) -> Hold {
        self.state.lock().count(file, range.clone(), 1);
        Hold { files: self.clone(), file, range }
    }

    /// Adds a holder to each of `pieces`, until [`Self::release`] is called for it.
    pub fn acquire(&self, pieces: impl IntoIterator<Item = Piece>) {
        let mut state = self.state.lock();
        for (file, range) in pieces.into_iter().filter_map(|piece| piece.stored()) {
            state.count(file, range, 1);
        }
    }

    pub fn release(&self, file: FileId, range: Range<u64>) {
        let mut state = self.state.lock();
        let freed = state.count(file, range, -1);
        if freed.is_empty() || !state.may_modify(file) {
            return;
        }
        let is_unused = |state: &State| state.is_own(file) && !state.holders.holds_any(file);
        let gaps = Vec::from_iter(freed.iter().filter_map(|freed| state.worth_punching(file, freed)));
        if !gaps.is_empty() && !is_unused(&state) {
            // Punching is slow, so it is done without the lock. Holding the gaps keeps them from being reused meanwhile.
            gaps.iter().for_each(|gap| drop(state.count(file, gap.clone(), 1)));
            let _ = MutexGuard::unlocked(&mut state, || {
                self.open_unshared(file).and_then(|opened| gaps.iter().try_for_each(|gap| punch(&opened, gap)))
            });
            gaps.into_iter().for_each(|gap| drop(state.count(file, gap, -1)));
        }
        if is_unused(&state) {
            drop(state);
            self.close(file);
            // If this fails, the file is removed later with the attempt's directory.
            let _ = rustix::fs::unlinkat(&self.dir, file.name().as_path(), AtFlags::empty());
        }
    }

    pub fn readable(&self, id: FileId) -> io::Result<Arc<File>> {
        match self.descriptors.get(FileKey::Writable(id)) {
            Some(file) => Ok(file),
            None => self.descriptors.get_or_open(FileKey::Readable(id), || self.dir.file(&id.name())),
        }
    }

    /// Closes the cached descriptors of `id`. A commit may link the file into the tree, and one of ours would then look
    /// like another program writing to it.
    pub fn close(&self, id: FileId) {
        self.descriptors.close(FileKey::Writable(id));
        self.descriptors.close(FileKey::Readable(id));
    }

    /// Opens `id` for writing, if it may be modified at all.
    pub fn writable(&self, id: FileId) -> Option<Arc<File>> {
        let mut state = self.state.lock();
        if let FileId::Pack(_) = id {
            return state.pack_file(id).filter(|file| has_one_link(file));
        }
        if !state.may_modify(id) {
            let length = (!state.is_frozen).then(|| self.open_unshared(id).ok()?.metadata().ok())??.len();
            state.count(id, 0..length, 1);
            state.claimed.insert(id);
        }
        drop(state);
        self.descriptors.get_or_open(FileKey::Writable(id), || self.open_unshared(id)).ok()
    }

    /// Opens `id` for writing to `range`, if that has a single holder.
    pub fn writable_in_place(&self, id: FileId, range: &Range<u64>) -> Option<Arc<File>> {
        let state = self.state.lock();
        let is_alone = state.may_modify(id) && state.holders.is_exactly(id, range, 1);
        drop(state);
        is_alone.then(|| self.writable(id))?
    }

    /// Holds `range` of `id` and opens the file for writing, if nobody holds any of that range.
    pub fn reserve(self: &Arc<Self>, id: FileId, range: Range<u64>) -> Option<(Hold, Arc<File>)> {
        let file = self.writable(id)?;
        let mut state = self.state.lock();
        let is_free = state.holders.is_exactly(id, &range, 0);
        let is_allowed = is_free && (state.is_own(id) || state.adds_to_older(range.end - range.start));
        is_allowed.then(|| state.count(id, range.clone(), 1))?;
        Some((Hold { files: self.clone(), file: id, range }, file))
    }

    /// Sets the length of `id`, unless that would cut off a byte that is held. Returns whether it did.
    pub fn set_length(&self, id: FileId, length: u64) -> io::Result<bool> {
        let Some(file) = self.writable(id) else { return Ok(false) };
        let (rest, mut state) = (length..MAX_OFFSET, self.state.lock());
        if !state.holders.is_exactly(id, &rest, 0) {
            return Ok(false);
        }
        state.count(id, rest.clone(), 1);
        drop(state);
        let done = file.set_len(length);
        self.state.lock().count(id, rest, -1);
        done.map(|()| true)
    }

    /// Writes `bytes`, which are not empty, to the shortest gap of the pack that they fit.
    pub fn pack(self: &Arc<Self>, bytes: &[u8]) -> io::Result<Hold> {
        let (mut state, length) = (self.state.lock(), bytes.len() as u64);
        if !state.pack.as_ref().is_some_and(|pack| has_one_link(&pack.file)) {
            self.choose_pack(&mut state, true)?;
        }
        if state.pack.as_ref().is_some_and(|pack| pack.is_older) && !state.adds_to_older(length) {
            self.choose_pack(&mut state, false)?;
        }
        let pack = state.pack.as_ref().ok_or(Errno::IO)?;
        let &(_, start) = pack.gaps.range((length, 0)..).next().ok_or(Errno::FBIG)?;
        let (id, file, range) = (pack.id, pack.file.clone(), start..start + length);
        state.count(id, range.clone(), 1);
        drop(state);
        let hold = Hold { files: self.clone(), file: id, range };
        file.write_all_at(bytes, start)?;
        Ok(hold)
    }

    /// Like [`Self::pack`], for bytes that are sure to be synced later.
    pub fn pack_for_good(self: &Arc<Self>, bytes: &[u8]) -> io::Result<Place> {
        let hold = self.pack(bytes)?;
        if hold.range.start / WRITEBACK_EVERY < hold.range.end / WRITEBACK_EVERY {
            self.writable(hold.file).inspect(|file| start_writeback(file));
        }
        Ok(hold.keep_for_good())
    }

    /// Takes the first pack that nobody else uses. Runs share one, since a new file takes at least a block.
    fn choose_pack(&self, state: &mut State, may_be_older: bool) -> io::Result<()> {
        state.pack = None;
        loop {
            let id = FileId::Pack(state.next_pack);
            let file = match self.open(id, OFlags::RDWR | OFlags::CREATE | OFlags::NONBLOCK) {
                Err(_) if self.dir.stat(&id.name())?.is_some() => None,
                file => Some(file?),
            };
            state.next_pack += 1;
            let is_free = |file: &File| has_one_link(file) && !matches!(file.try_lock(), Err(TryLockError::WouldBlock));
            let Some(file) = file.filter(is_free) else { continue };
            let length = file.metadata()?.len();
            if length > 0 && !may_be_older {
                continue;
            }
            state.holders.add(id, 0..length, 1);
            let gaps = state.holders.gaps_around(id, &(0..MAX_OFFSET));
            let gaps = gaps.iter().map(|gap| (gap.end - gap.start, gap.start)).collect();
            state.pack = Some(Pack { id, file: Arc::new(file), is_older: length > 0, gaps });
            return Ok(());
        }
    }

    fn open_unshared(&self, id: FileId) -> io::Result<File> {
        let file = self.open(id, OFlags::RDWR | OFlags::NONBLOCK)?;
        if has_one_link(&file) { Ok(file) } else { Err(Errno::MLINK.into()) }
    }

    fn open(&self, id: FileId, flags: OFlags) -> io::Result<File> {
        self.dir.open_with(&id.name(), flags).map(File::from)
    }
}

fn has_one_link(file: &File) -> bool {
    file.metadata().is_ok_and(|found| found.is_file() && found.nlink() == 1)
}

pub fn punch(file: &File, range: &Range<u64>) -> io::Result<()> {
    let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(rustix::fs::fallocate(file, mode, range.start, range.end - range.start)?)
}

/// Holds one range of a content file until it is dropped.
pub struct Hold {
    files: Arc<ContentFiles>,
    pub file: FileId,
    range: Range<u64>,
}

impl Hold {
    pub fn piece(&self) -> Piece {
        Piece::of(self.file, self.range.clone())
    }

    /// Leaves the range held, and returns where it starts.
    fn keep_for_good(mut self) -> Place {
        Place { file: self.file, offset: std::mem::take(&mut self.range).start }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if !self.range.is_empty() {
            self.files.release(self.file, self.range.clone());
        }
    }
}
