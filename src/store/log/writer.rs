//! Appends to a log, marks the end of a run, cuts an unfinished run off, and compacts it.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{AtFlags, FallocateFlags, OFlags};

use super::batch::{Batch, digest};
use super::disk::{Call, call};
use super::header::{Header, Position};
use super::marks::{MarkKind, Marks};
use super::replay::{Image, Replayed, Until};
use super::state::{State, Table};
use crate::change::{ChangeSet, RelPath};
use crate::store::manifest::stored_contents;
use crate::sys::dir::Dir;
use crate::sys::stat::Time;

/// The log's name in the attempt's folder.
pub const LOG: &str = "log";
/// A log that is being written to replace that one.
pub const NEW_LOG: &str = "log.new";

/// This much waste never causes a compaction while a run goes on, and this much none when it ends.
const WASTE_IN_A_RUN: u64 = 1 << 20;
const WASTE_AT_ITS_END: u64 = 16 << 10;
/// How much room [`Log::reserve`] keeps.
const RESERVE: u64 = 1 << 20;

/// A log that is open for writing. After any error it must be dropped, and opened again.
pub struct Log {
    file: File,
    state: State,
    /// The header in the file may lag behind these.
    marks: Marks,
    end: Position,
    /// The file may go on past `end`, with a torn batch.
    is_torn: bool,
    reserved_to: u64,
    /// Waste is next measured when the log reaches this length.
    measure_at: u64,
}

impl Log {
    /// Makes the log `name` in `folder`, with `image` up to the mark that ends at `offset`.
    pub fn create(folder: &Dir, name: &str, image: &Image, offset: u64) -> io::Result<Self> {
        let replayed = image.replay(Until::Mark(offset)).map_err(io::Error::other)?;
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC;
        let file = File::from(call(Call::Create, || folder.open_with(name.as_bytes(), flags))?);
        replayed.marks.kept.write(&file)?;
        let batches = &image.bytes[Header::LENGTH..replayed.end.offset as usize];
        call(Call::Write, || file.write_all_at(batches, Header::LENGTH as u64))?;
        Ok(Self { is_torn: false, ..Self::resume(file, image, replayed) })
    }

    /// Continues the log in `file`. `replayed` must be all of `image`, which has that file's bytes.
    pub fn resume(file: File, image: &Image, Replayed { mut state, marks, end }: Replayed) -> Self {
        state.values_mut().for_each(|value| value.digest = digest(value.read(&image.bytes)));
        let is_torn = image.bytes.len() as u64 > end.offset;
        // The writer of an unfinished run may have reserved room, which its mark must give back.
        let reserved_to = if end == marks.kept.end { 0 } else { end.offset };
        Self { file, state, marks, end, is_torn, reserved_to, measure_at: 0 }
    }

    /// Whether it is still the log of `folder`. A partial commit replaces that.
    pub fn is_in(&self, folder: &Dir) -> io::Result<bool> {
        Ok(folder.stat(LOG.as_bytes())?.map(|found| found.ino) == Some(self.file.metadata()?.ino()))
    }

    /// How many runs are kept.
    pub fn runs(&self) -> usize {
        self.marks.kept.runs
    }

    pub fn marks(&self) -> &Marks {
        &self.marks
    }

    pub fn has_unfinished_run(&self) -> bool {
        self.end != self.marks.kept.end
    }

    pub fn has_changes(&self) -> bool {
        let mut tables = self.state.tables.iter();
        tables.any(|(table, entries)| matches!(table, Table::Before(_) | Table::After(_)) && !entries.is_empty())
    }

    /// The content files that the marks need.
    pub fn held(&self) -> &HashSet<RelPath> {
        &self.state.held
    }

    /// The content files that `changes` need and that no kept run does.
    pub fn not_held(&self, changes: &ChangeSet) -> Vec<RelPath> {
        let files: BTreeSet<_> = stored_contents(changes).filter(|file| !self.state.held.contains(file)).collect();
        files.into_iter().cloned().collect()
    }

    /// Appends the batch that `build` makes. It does not sync.
    pub fn append(&mut self, build: impl FnOnce(&mut Batch) -> io::Result<()>) -> io::Result<()> {
        if self.is_torn {
            self.truncate()?;
        }
        let mut batch = Batch::new(&self.file, self.end, &mut self.state);
        self.end = build(&mut batch).and_then(|()| batch.finish())?;
        Ok(())
    }

    /// Tries to allocate room ahead, so that the run can be kept even if its steps fill the disk.
    pub fn reserve(&mut self) {
        if self.reserved_to < self.end.offset + RESERVE / 2 {
            self.reserved_to = self.end.offset + RESERVE;
            let _ = rustix::fs::fallocate(&self.file, FallocateFlags::KEEP_SIZE, self.end.offset, RESERVE);
        }
    }

    /// Marks the state, which needs `files` besides those already held. If `sync` is set, the mark is durable on return,
    /// so the files must be durable before the call.
    pub fn mark(&mut self, at: Time, kind: MarkKind, files: Vec<RelPath>, sync: bool) -> io::Result<()> {
        let (unmarked, is_kept) = (self.end, kind.is_kept());
        self.append(|batch| batch.mark(at, &kind, files))?;
        let trimmed = if is_kept && self.reserved_to > 0 { self.truncate() } else { Ok(()) };
        if let Err(error) = trimmed.and_then(|()| if sync { self.sync() } else { Ok(()) }) {
            self.end = unmarked;
            return self.truncate().and(Err(error));
        }
        self.marks.add(at, kind, self.end);
        if !is_kept {
            return Ok(());
        }
        self.state.values_mut().for_each(|value| value.cost = 0);
        self.measure_at = 0;
        // The header needs no sync. If it is lost, the next command finds the mark and writes it again.
        self.marks.kept.write(&self.file)
    }

    /// Makes the file end with its last kept run, durably, and has the header name that mark.
    pub fn cut_to_last_mark(mut self) -> io::Result<HashSet<RelPath>> {
        self.end = self.marks.kept.end;
        if self.marks.end != self.end {
            // Files that only the unfinished run's own marks list are no longer needed.
            self.state = self.image()?.replay(Until::Mark(self.end.offset)).map_err(io::Error::other)?.state;
        }
        self.truncate()?;
        self.name_last_mark().map(|()| self.state.held)
    }

    /// Makes the last mark durable, and has the header name it.
    pub fn name_last_mark(&self) -> io::Result<()> {
        self.sync().and_then(|()| self.marks.kept.write(&self.file))
    }

    /// Compacts what follows the last mark, if most of it has been superseded. The cost of that is spread over the bytes that
    /// were appended since the last time, so the kept runs count too.
    pub fn compact_if_wasteful(&mut self, folder: &Dir, is_ending: bool) -> io::Result<()> {
        let (kept, length) = (self.marks.end.offset, self.end.offset);
        let allowed = if is_ending { WASTE_AT_ITS_END + kept / 8 } else { WASTE_IN_A_RUN + kept };
        if length <= kept + allowed || (!is_ending && length < self.measure_at) {
            return Ok(());
        }
        let needed: u64 = self.state.values_mut().map(|value| value.cost).sum();
        if length > kept + needed + needed / 2 + allowed {
            let copy = self.copy_to(folder, NEW_LOG).and_then(|copy| copy.replace(folder).map(|()| copy));
            *self = copy.inspect_err(|_| _ = rustix::fs::unlinkat(folder, NEW_LOG, AtFlags::empty()))?;
        }
        self.measure_at = self.end.offset + needed / 4 + allowed / 4;
        Ok(())
    }

    /// Makes the log `name` in `folder`, with the same marks. What follows the last is a single batch in it.
    pub fn copy_to(&self, folder: &Dir, name: &str) -> io::Result<Self> {
        let image = self.image()?;
        let mut copy = Self::create(folder, name, &image, self.marks.end.offset)?;
        copy.append(|batch| batch.set_state(&self.state, &image.bytes)).map(|()| copy)
    }

    pub fn image(&self) -> io::Result<Image> {
        Image::read(&self.file, Path::new(LOG)).map_err(io::Error::other)
    }

    /// Renames this log, which is [`NEW_LOG`], over the log of `folder`. If it has kept runs, that is done durably.
    pub fn replace(&self, folder: &Dir) -> io::Result<()> {
        if self.marks.kept.runs > 0 {
            self.sync()?;
        }
        call(Call::Rename, || rustix::fs::renameat(folder, NEW_LOG, folder, LOG))?;
        if self.marks.kept.runs > 0 { call(Call::Sync, || folder.file(b"")?.sync_all()) } else { Ok(()) }
    }

    fn sync(&self) -> io::Result<()> {
        call(Call::Sync, || self.file.sync_all())
    }

    /// Drops whatever lies past `end`, reserved room included.
    fn truncate(&mut self) -> io::Result<()> {
        (self.is_torn, self.reserved_to) = (false, 0);
        call(Call::Truncate, || self.file.set_len(self.end.offset))
    }
}
