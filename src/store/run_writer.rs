//! Writes the runs of a locked attempt: it appends to the unfinished run, keeps it, drops it, or returns to an earlier
//! one.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{AtFlags, Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::format_1::{self, runs};
use super::log::disk::{Call, call};
use super::log::{Batch, Header, Image, LOG, Log, MarkKind, NEW_LOG, Numbered, Until};
use super::manifest::{CONTENTS, FEW_FILES, Manifest, stored_contents};
use super::stored_runs::{self, Status, Which, checked, open_log};
use crate::change::RelPath;
use crate::error::{Context, Error, Result};
use crate::sys::dir::Dir;
use crate::sys::stat::Time;

/// The writer of one folder's runs.
pub struct RunWriter {
    folder: Dir,
    path: PathBuf,
    /// `None` until it is needed, and after any failure.
    log: Option<Log>,
    /// The unfinished run, if there is one, is this process's to keep or to drop.
    pub owns_run: bool,
    /// Whether to keep room in reserve.
    pub reserves: bool,
    /// How the unfinished run is to be marked when it is kept.
    pub ends_as: MarkKind,
    /// Counts the times that a whole manifest was written. Each voids the [`Appender`]s made before.
    generation: u64,
    /// If the unfinished run has ended without being kept, the content files that only it needs.
    ended: Option<Vec<RelPath>>,
    /// The content files that the next mark must list, since a whole manifest brought them into the unfinished run.
    unmarked: Vec<RelPath>,
    /// If the unfinished run is that of a process that died, when that last wrote to the log.
    pub died_at: Option<Time>,
}

impl std::fmt::Debug for RunWriter {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_tuple("RunWriter").field(&self.path).finish()
    }
}

/// Appends to the unfinished run, from any thread.
#[derive(Clone)]
pub struct Appender {
    writer: Arc<Mutex<RunWriter>>,
    generation: u64,
}

/// A mark in a log.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Marked {
    /// The highest number of a run or a checkpoint at that point.
    pub number: usize,
    offset: u64,
}

impl Appender {
    pub(super) fn new(writer: &Arc<Mutex<RunWriter>>) -> Self {
        Self { writer: writer.clone(), generation: writer.lock().generation }
    }

    /// Whether a whole manifest has been written since this was made. What it would append is then out of date.
    pub fn is_void(&self) -> bool {
        self.writer.lock().generation != self.generation
    }

    /// Appends the batch that `build` makes, with no sync. Returns `false`, and does nothing, if this is void.
    pub fn append(&self, build: impl FnOnce(&mut Batch) -> io::Result<()>) -> Result<bool> {
        let mut writer = self.writer.lock();
        if writer.generation != self.generation {
            return Ok(false);
        }
        writer.append(build, false).map(|()| true)
    }

    /// Marks the last state that was logged, within the unfinished run. It needs no content files but `files` and those
    /// of earlier marks. It does not sync.
    pub fn mark(&self, kind: MarkKind, mut files: Vec<RelPath>) -> Result<Marked> {
        let mut writer = self.writer.lock();
        if writer.generation != self.generation {
            return Err(Error::failed("the run is ending"));
        }
        writer.owns_run = true;
        files.extend_from_slice(&writer.unmarked);
        let marked = writer.with_log(|log, _| {
            files.retain(|file| !log.held().contains(file));
            log.mark(Time::now(), kind, files, false)?;
            Ok(Marked { number: log.marks().numbered.len(), offset: log.marks().end.offset })
        })?;
        writer.unmarked.clear();
        Ok(marked)
    }

    /// The run or checkpoint `number`, or else the last mark. `Err` has the highest number, if `number` is beyond it.
    pub fn find(&self, number: Option<usize>) -> Result<Result<Marked, usize>> {
        self.writer.lock().with_log(|log, _| {
            let (marks, last) = (log.marks(), log.marks().numbered.len());
            let Some(number) = number else { return Ok(Ok(Marked { number: last, offset: marks.end.offset })) };
            Ok(marks.get(number).map(|numbered| Marked { number, offset: numbered.span.1 }).ok_or(last))
        })
    }

    /// Fills the folder `to`, which has no log, with the attempt as it was at `marked`. Content files are hard-linked.
    /// Unless that is the end of a kept run, the copy has an unfinished run for its owner to end.
    pub fn share(&self, marked: Marked, to: &Path) -> Result<()> {
        self.writer.lock().share_until(marked.offset, to)
    }

    /// Whether the last state that this process logged has any change.
    pub fn has_changes(&self) -> bool {
        self.writer.lock().log.as_ref().is_some_and(Log::has_changes)
    }

    /// The last state that was logged.
    pub fn read(&self, tree: &Path) -> Result<Option<Manifest>> {
        let writer = self.writer.lock();
        let (folder, path) = (writer.folder.dir(b"").context(|| writer.reading())?, writer.path.clone());
        drop(writer);
        stored_runs::read(&folder, &path, Which::Latest, tree)
    }
}

impl RunWriter {
    pub fn new(folder: Dir, path: PathBuf) -> Self {
        Self {
            folder,
            path,
            log: None,
            owns_run: false,
            reserves: false,
            ends_as: MarkKind::Run,
            generation: 0,
            ended: None,
            unmarked: Vec::new(),
            died_at: None,
        }
    }

    pub fn status(&self) -> Result<Status> {
        Status::of(&self.folder).context(|| self.reading())
    }

    pub fn read(&self, which: Which, tree: &Path) -> Result<Option<Manifest>> {
        stored_runs::read(&self.folder, &self.path, which, tree)
    }

    /// Reads the last kept run. The same replay prepares the log for writing.
    pub fn load(&mut self, tree: &Path) -> Result<Option<Manifest>> {
        let status = self.status()?;
        let Some((file, image)) =
            (status.runs > 0 && !status.is_unfinished).then(|| self.image()).transpose()?.flatten()
        else {
            return self.read(Which::LastKept, tree);
        };
        let replayed = image.replay(Until::End)?;
        let manifest = checked(image.decode(&replayed)?, &self.path.join(LOG), tree)?;
        self.log = Some(Log::resume(file, &image, replayed));
        Ok(Some(manifest))
    }

    /// Makes `manifest` the state of the unfinished run. If it `is_ending`, the run is compacted more readily.
    pub fn write(&mut self, manifest: &Manifest, is_ending: bool) -> Result<()> {
        (self.owns_run, self.generation) = (true, self.generation + 1);
        let build = |batch: &mut Batch| {
            manifest.unfinished.iter().try_for_each(|note| batch.set_unfinished(note))?;
            batch.set_manifest(manifest)
        };
        self.append(build, is_ending)?;
        let goes_on = manifest.unfinished.is_some();
        self.unmarked =
            self.with_log(|log, _| Ok(if goes_on { log.not_held(&manifest.changes) } else { Vec::new() }))?;
        Ok(())
    }

    /// Keeps the unfinished run, with `manifest` as its end. On return it survives a power cut.
    pub fn keep(&mut self, manifest: &Manifest) -> Result<()> {
        self.write(manifest, true)?;
        let (path, at) = (self.path.clone(), self.died_at.take().unwrap_or_else(Time::now));
        let kind = self.ends_as.clone();
        self.with_log(|log, folder| {
            let (files, contents) = (few_files(manifest), folder.dir(CONTENTS.as_bytes())?);
            let sync = |file: io::Result<File>| call(Call::Sync, || file?.sync_all());
            // The files of this run's checkpoints must be durable too.
            if files.len() > FEW_FILES || log.marks().end != log.marks().kept.end {
                call(Call::Sync, || Ok::<_, io::Error>(rustix::fs::syncfs(contents.file(b"")?)?))?;
            } else if !files.is_empty() {
                // A missing file is damage, which must not stop the other files from being kept.
                let found = files.iter().map(|file| contents.file(file));
                let is_missing = |file: &io::Result<File>| file.as_ref().is_err_and(crate::sys::dir::is_absent);
                found.filter(|file| !is_missing(file)).chain([contents.file(b"")]).try_for_each(sync)?;
            }
            log.mark(at, kind, log.not_held(&manifest.changes), true)?;
            // Taking the lock synced nothing, and the parent folders may be new as well.
            path.ancestors().take(if log.runs() == 1 { 4 } else { 0 }).try_for_each(|dir| sync(File::open(dir)))
        })
    }

    /// Ends the unfinished run with `manifest`, and syncs nothing. It is marked only if no earlier run is kept. Those
    /// must not depend on a mark that a power cut could tear.
    pub fn end(&mut self, manifest: &Manifest) -> Result<()> {
        self.write(manifest, false)?;
        let kind = self.ends_as.clone();
        self.ended = self.with_log(|log, _| match (log.not_held(&manifest.changes), log.runs()) {
            (files, 0) => log.mark(Time::now(), kind, files, false).map(|()| None),
            (files, _) => Ok(Some(files)),
        })?;
        Ok(())
    }

    /// Fills the empty folder `to` with the kept runs, and with a run that [`Self::end`] has ended. Content files are
    /// hard-linked, or copied where the filesystem has no hard links.
    pub fn share_into(&mut self, to: &Path) -> Result<()> {
        let (ended, kind) = (self.ended.clone(), self.ends_as.clone());
        self.with_log(|log, folder| {
            let to = Dir::open(to)?;
            let mut copy = log.copy_to(&to, LOG)?;
            format_1::write_guard(&to)?;
            let held = match ended {
                Some(files) => copy.mark(Time::now(), kind, files, false).map(|()| copy.held().clone())?,
                None => copy.cut_to_last_mark()?,
            };
            share_contents(folder, &to, &held)
        })
    }

    /// Fills the folder `to`, which has no log, with the attempt as it was at the mark that ends at `offset`.
    fn share_until(&mut self, offset: u64, to: &Path) -> Result<()> {
        self.with_log(|log, folder| {
            let to = Dir::open(to)?;
            let copy = Log::create(&to, NEW_LOG, &log.image()?, offset)?;
            share_contents(folder, &to, copy.held())?;
            copy.replace(&to).and_then(|()| format_1::write_guard(&to))
        })
    }

    /// Drops all that follows the run or checkpoint `number`, in one step. If `replacement` is given, it takes that
    /// run's place, or follows that checkpoint.
    pub fn rewind(&mut self, number: usize, replacement: Option<&Manifest>) -> Result<()> {
        (self.log, self.generation) = (None, self.generation + 1);
        let replaced = usize::from(replacement.is_some());
        let (mut log, kind) = match self.image()? {
            Some((_, image)) => {
                let Some(Numbered { kind, span: (start, end), .. }) = image.marks().get(number).cloned() else {
                    return image.replay(Until::End).and(Err(Error::failed(format!("there is no run {number}"))));
                };
                let (offset, kind) = match (kind, replacement) {
                    (MarkKind::Run, None) => (end, None),
                    (MarkKind::Run, Some(_)) => (start, Some(MarkKind::Run)),
                    _ => (end, Some(MarkKind::Stop)),
                };
                image.replay(Until::Mark(offset))?;
                (Log::create(&self.folder, NEW_LOG, &image, offset).map_err(unwritable(&self.path))?, kind)
            }
            None => {
                let runs = runs(&self.folder).context(|| self.reading())?;
                let unchanged = runs.get(..number.saturating_sub(replaced)).unwrap_or(&runs);
                (format_1::to_log(&self.folder, &self.path, unchanged)?, replacement.map(|_| MarkKind::Run))
            }
        };
        let finish = || {
            if let Some(kind) = kind {
                replacement.map_or(Ok(()), |manifest| log.append(|batch| batch.set_manifest(manifest)))?;
                let files = replacement.map(|manifest| log.not_held(&manifest.changes));
                log.mark(Time::now(), kind, files.unwrap_or_default(), false)?;
            }
            log.replace(&self.folder).and_then(|()| format_1::retire(&self.folder))
        };
        finish().map_err(unwritable(&self.path))?;
        self.log = Some(log);
        Ok(())
    }

    /// Takes over the unfinished run of a process that died, and returns its last whole state and the time of
    /// that. Returns `None` if nothing follows the last mark but a torn batch.
    pub fn read_dead_run(&mut self, tree: &Path) -> Result<Option<(Manifest, Time)>> {
        let Some((file, image)) = self.image()? else { return Ok(None) };
        let replayed = image.replay(Until::End)?;
        let manifest = image.decode(&replayed)?;
        let died_at = file.metadata().and_then(|found| found.modified()).context(|| self.reading())?.into();
        let log = self.log.insert(Log::resume(file, &image, replayed));
        if log.has_unfinished_run() {
            // A power cut can lose the header of a kept run and spare the next run's batches.
            if log.runs() > image.header.runs {
                log.name_last_mark().map_err(unwritable(&self.path))?;
            }
            // With no note of a run, it was only taking a checkpoint of a kept attempt.
            if manifest.unfinished.is_none() && log.marks().end != log.marks().kept.end {
                self.ends_as = MarkKind::Stop;
            }
            self.died_at = Some(died_at);
            return Ok(Some((checked(manifest, &self.path.join(LOG), tree)?, died_at)));
        }
        // The process may have died before it synced its last mark, or the folders above.
        let contents = self.folder.file(b"").context(|| self.reading())?;
        call(Call::Sync, || rustix::fs::syncfs(contents)).map_err(unwritable(&self.path))?;
        self.drop_unfinished_run().map(|_| None)
    }

    /// Cuts off the unfinished run, if there is one, and returns the content files that the kept runs need.
    pub fn drop_unfinished_run(&mut self) -> Result<HashSet<RelPath>> {
        (self.ended, self.generation) = (None, self.generation + 1);
        if open_log(&self.folder).context(|| self.reading())?.is_none() {
            let mut held = HashSet::new();
            for run in runs(&self.folder).context(|| self.reading())? {
                let manifest = format_1::read(&self.path, run)?.unwrap_or_default();
                held.extend(stored_contents(&manifest.changes).cloned());
            }
            return Ok(held);
        }
        let log = self.open()?;
        format_1::retire(&self.folder).map_err(unwritable(&self.path))?;
        if self.status()?.is_unfinished {
            return log.cut_to_last_mark().map_err(unwritable(&self.path));
        }
        Ok(self.log.insert(log).held().clone())
    }

    fn append(&mut self, build: impl FnOnce(&mut Batch) -> io::Result<()>, is_ending: bool) -> Result<()> {
        self.ended = None;
        let reserves = self.reserves && !is_ending;
        self.with_log(|log, _| log.append(build))?;
        let tidied = self.with_log(|log, folder| {
            log.compact_if_wasteful(folder, is_ending).map(|()| reserves.then(|| log.reserve()))
        });
        if let Err(error) = tidied {
            tracing::debug!("the log stays as long as it is: {error}");
        }
        Ok(())
    }

    fn with_log<T>(&mut self, act: impl FnOnce(&mut Log, &Dir) -> io::Result<T>) -> Result<T> {
        let mut log = self.open()?;
        let done = act(&mut log, &self.folder).map_err(unwritable(&self.path))?;
        self.log = Some(log);
        Ok(done)
    }

    /// Takes the log out of the cache, opens it, migrates the folder to one, or makes one.
    fn open(&mut self) -> Result<Log> {
        if let Some(log) = self.log.take().filter(|log| log.is_in(&self.folder).unwrap_or(false)) {
            return Ok(log);
        }
        if let Some((file, image)) = self.image()? {
            return Ok(Log::resume(file, &image, image.replay(Until::End)?));
        }
        let (folder, runs) = (&self.folder, runs(&self.folder).context(|| self.reading())?);
        let made = if runs.is_empty() {
            let log = Log::create(folder, LOG, &Image::empty(), Header::EMPTY.end.offset);
            log.and_then(|log| format_1::write_guard(folder).map(|()| log))
        } else {
            let log = format_1::to_log(folder, &self.path, &runs)?;
            log.replace(folder).and_then(|()| format_1::retire(folder)).map(|()| log)
        };
        made.map_err(unwritable(&self.path))
    }

    /// The log, open for writing, and its bytes.
    fn image(&self) -> Result<Option<(File, Image)>> {
        let Some(_) = open_log(&self.folder).context(|| self.reading())? else { return Ok(None) };
        let file = File::from(self.folder.open_with(LOG.as_bytes(), OFlags::RDWR).context(|| self.reading())?);
        Image::read(&file, &self.path.join(LOG)).map(|image| Some((file, image)))
    }

    fn reading(&self) -> String {
        format!("cannot read {}", self.path.display())
    }
}

/// Writes a log whose only run is `manifest` to `file`, which is empty. It does not sync.
pub fn write_only_run(file: &File, manifest: &Manifest) -> io::Result<()> {
    let image = Image::empty();
    let mut log = Log::resume(file.try_clone()?, &image, image.replay(Until::End).map_err(io::Error::other)?);
    log.append(|batch| batch.set_manifest(manifest))?;
    log.mark(Time::now(), MarkKind::Run, log.not_held(&manifest.changes), false)
}

/// The content files that `manifest` needs, or more than [`FEW_FILES`] of them. This run may have added to any.
fn few_files(manifest: &Manifest) -> HashSet<&RelPath> {
    let mut files = HashSet::new();
    stored_contents(&manifest.changes).any(|file| files.insert(file) && files.len() > FEW_FILES);
    files
}

fn share_contents(from: &Dir, to: &Dir, files: &HashSet<RelPath>) -> io::Result<()> {
    if to.stat(CONTENTS.as_bytes())?.is_none() {
        call(Call::Create, || rustix::fs::mkdirat(to, CONTENTS, Mode::RWXU))?;
    }
    let (from, to) = (from.dir(CONTENTS.as_bytes())?, to.dir(CONTENTS.as_bytes())?);
    files.iter().try_for_each(|file| share_file(&from, &to, file))
}

fn share_file(from: &Dir, to: &Dir, file: &RelPath) -> io::Result<()> {
    let name = RelPath::root().join(file.name());
    match call(Call::Link, || rustix::fs::linkat(from, &name[..], to, &name[..], AtFlags::empty())) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::EOPNOTSUPP | libc::EMLINK)) => {
            let copy = to.open_with(&name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
            let source = from.file(&name)?;
            crate::sys::copy::copy_contents(&source, &copy.into(), source.metadata()?.len())
        }
        linked => linked,
    }
}

/// The error for a failed write beneath the state directory.
pub fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        Error::failed(format!("cannot write to the state directory {}: {cause}", path.display()))
            .with_hint("free some space with `overlay-run gc`, or set OVERLAY_RUN_STATE_DIR to another directory")
            .with_source(cause)
    }
}
