//! Attempts in format 1, which have no log. Each run is a file `run.N` with a whole [`Manifest`].
//!
//! They are read as they are. The first write migrates them.

use std::io;
use std::path::Path;

use rustix::fs::OFlags;

use super::format;
use super::log::disk::{Call, call};
use super::log::{Header, Image, Log, MarkKind, NEW_LOG};
use super::manifest::Manifest;
use crate::error::{Context, Result};
use crate::sys::dir::Dir;
use crate::sys::remove::remove_all;

/// A file that makes a program of format 1 refuse an attempt with a log. That program takes it for the latest run, in a
/// newer format. Without it, the program would remove the folder as that of a run that kept nothing.
pub const GUARD: &str = "run.4294967295";

pub fn run_file(number: u64) -> String {
    format!("run.{number}")
}

/// The numbers of the manifests in an attempt's folder, in order. They need not start at 1.
pub fn runs(attempt: &Dir) -> io::Result<Vec<u64>> {
    let number =
        |name: &Vec<u8>| str::from_utf8(name).ok().filter(|name| *name != GUARD)?.strip_prefix("run.")?.parse().ok();
    let mut runs: Vec<u64> = attempt.list(b"")?.iter().filter_map(number).collect();
    runs.sort_unstable();
    Ok(runs)
}

/// The manifest numbered `run`, as it is stored; `None` if it is missing.
pub fn read(attempt: &Path, run: u64) -> Result<Option<Manifest>> {
    format::read(&attempt.join(run_file(run)), Manifest::MAGIC)
}

/// Writes a new log with these runs, under the name [`NEW_LOG`]. It adds the guard too: once the log is in place, a run
/// that a program of format 1 added would be lost.
pub fn to_log(attempt: &Dir, path: &Path, runs: &[u64]) -> Result<Log> {
    let migrating = || format!("cannot convert {} to the current format", path.display());
    let mut log = Log::create(attempt, NEW_LOG, &Image::empty(), Header::EMPTY.end.offset).context(migrating)?;
    for &run in runs {
        let file = path.join(run_file(run));
        let without = format!("to go on without that run, move {} away", file.display());
        let Some(manifest) = read(path, run).map_err(|error| error.with_hint(without))? else { continue };
        let kept_at = file.metadata().and_then(|found| found.modified()).context(migrating)?;
        log.append(|batch| batch.set_manifest(&manifest)).context(migrating)?;
        log.mark(kept_at.into(), MarkKind::Run, log.not_held(&manifest.changes), false).context(migrating)?;
    }
    write_guard(attempt).context(migrating)?;
    Ok(log)
}

pub fn write_guard(attempt: &Dir) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC;
    let file = std::fs::File::from(call(Call::Create, || attempt.open_with(GUARD.as_bytes(), flags))?);
    call(Call::Write, || format::write(&file, Manifest::MAGIC, &()))
}

/// Adds the guard to a folder whose log is in place, and removes the manifests that the log replaces.
pub fn retire(attempt: &Dir) -> io::Result<()> {
    let runs = runs(attempt)?;
    if attempt.stat(GUARD.as_bytes())?.is_none() {
        write_guard(attempt)?;
    }
    if !runs.is_empty() {
        call(Call::Sync, || attempt.file(b"")?.sync_all())?;
    }
    runs.iter().try_for_each(|&run| call(Call::Remove, || remove_all(attempt, run_file(run).as_bytes())))
}
