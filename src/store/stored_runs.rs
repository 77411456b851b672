//! Reads the runs in an attempt's folder, in either format, with no lock.

use std::fs::File;
use std::io;
use std::path::Path;

use super::format::damaged;
use super::format_1::{self, GUARD, run_file, runs};
use super::log::{Header, Image, LOG, MarkKind, Numbered, Until};
use super::manifest::{Manifest, relocate};
use super::validate::validate;
use crate::error::{Context, Result};
use crate::sys::dir::Dir;
use crate::sys::stat::Time;

/// What a folder holds. Finding it out takes the same time for any attempt.
#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    /// How many runs are kept.
    pub runs: usize,
    /// How many runs and checkpoints had a number when the last run was kept.
    pub numbers: usize,
    /// When the latest was kept or, if none was, when the log was last written.
    pub kept_at: Time,
    /// The log goes on past its last mark.
    pub is_unfinished: bool,
    /// The log's header is damaged or has a newer format, so the other fields say nothing.
    pub is_unreadable: bool,
}

impl Status {
    pub fn of(folder: &Dir) -> io::Result<Self> {
        let Some(log) = open_log(folder)? else {
            let runs = runs(folder)?;
            let Some(&last) = runs.last() else { return Ok(Self::default()) };
            return match folder.stat(run_file(last).as_bytes())? {
                Some(found) => {
                    Ok(Self { runs: runs.len(), numbers: runs.len(), kept_at: found.mtime, ..Self::default() })
                }
                // It was migrated or rewound meanwhile.
                None => Self::of(folder),
            };
        };
        let (header, found) = (Header::read(&log, Path::new(LOG))?, log.metadata()?);
        let written = Self { kept_at: found.modified()?.into(), ..Self::default() };
        let Ok(Header { end, runs, numbers, kept_at }) = header else {
            return Ok(Self { is_unreadable: true, ..written });
        };
        let kept_at = if runs > 0 { kept_at } else { written.kept_at };
        Ok(Self { runs, numbers, kept_at, is_unfinished: found.len() > end.offset, is_unreadable: false })
    }

    pub fn is_kept(&self) -> bool {
        self.runs > 0 || self.is_unreadable
    }

    pub fn has_only_unfinished_run(&self) -> bool {
        self.is_unfinished && !self.is_kept()
    }

    /// Whether there is nothing in the folder that anyone could want.
    pub fn is_empty(&self) -> bool {
        !self.is_kept() && !self.is_unfinished
    }
}

/// The folder's log; `None` if it has none. A log gets its header before the guard is made, so one that has neither
/// was never begun.
pub fn open_log(folder: &Dir) -> io::Result<Option<File>> {
    let log = match folder.file(LOG.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        log => log?,
    };
    let is_begun = folder.stat(GUARD.as_bytes())?.is_some() || log.metadata()?.len() >= Header::LENGTH as u64;
    Ok(is_begun.then_some(log))
}

/// Which state of an attempt to read.
#[derive(Clone, Copy)]
pub enum Which {
    /// The run or checkpoint with this number, counting from 1.
    Run(usize),
    LastKept,
    /// The last that was logged, even if its run is unfinished.
    Latest,
}

/// Reads the attempt in `folder`, which is at `path`. Returns `None` if it has no such state.
pub fn read(folder: &Dir, path: &Path, which: Which, tree: &Path) -> Result<Option<Manifest>> {
    let reading = || format!("cannot read {}", path.display());
    let Some(log) = open_log(folder).context(reading)? else {
        let runs = runs(folder).context(reading)?;
        let count = if let Which::Run(count) = which { count } else { runs.len() };
        let Some(&run) = count.checked_sub(1).and_then(|index| runs.get(index)) else { return Ok(None) };
        return match format_1::read(path, run)? {
            Some(manifest) => {
                let kept_at =
                    |run: &u64| folder.stat(run_file(*run).as_bytes()).ok().flatten().unwrap_or_default().mtime;
                let numbered = |run| Numbered { at: kept_at(run), kind: MarkKind::Run, span: (0, 0) };
                let manifest = Manifest { numbered: runs[..count].iter().map(numbered).collect(), ..manifest };
                checked(manifest, &path.join(run_file(run)), tree).map(Some)
            }
            None if open_log(folder).context(reading)?.is_some() => read(folder, path, which, tree),
            None => Ok(None),
        };
    };
    let image = Image::read(&log, &path.join(LOG))?;
    let until = match which {
        Which::Run(number) => match image.marks().get(number) {
            Some(numbered) => Until::Mark(numbered.span.1),
            // It may lie beyond damage, which this reports.
            None => return image.replay(Until::End).map(|_| None),
        },
        Which::LastKept if image.header.runs == 0 => return Ok(None),
        Which::LastKept => Until::Mark(image.header.end.offset),
        Which::Latest => Until::End,
    };
    let manifest = image.decode(&image.replay(until)?)?;
    if until == Until::End && manifest.changes.roots.is_empty() {
        return Ok(None);
    }
    checked(manifest, &path.join(LOG), tree).map(Some)
}

/// Has `manifest`, which was read from `file`, follow a move of the tree, and validates it.
pub fn checked(mut manifest: Manifest, file: &Path, tree: &Path) -> Result<Manifest> {
    manifest.moved_from = relocate(manifest.changes.roots.first_mut().map(|changes| &mut changes.root), tree);
    validate(&manifest.changes, tree).map_err(|why| damaged(file, why))?;
    Ok(manifest)
}
