//! Updates the attempt's folder during and after a commit. Each function may be interrupted and run again.
//!
//! After a crash nobody holds the attempt's lock, but the marker in the pending folder keeps others from taking it.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use crate::change::Opened;
use crate::change::content::ranges::FileId;
use crate::commit::disk::Writer;
use crate::commit::disk::errors::present;
use crate::store::{
    CONTENTS, DISCARDED, GUARD, LOG, Manifest, Name, Store, run_file, runs, stored_contents, write_only_run,
};
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Stat};

/// A log whose only run is what a partial commit leaves.
const REMAINDER: &[u8] = b"log.remainder";
/// The same as a manifest, from a commit that a program of format 1 began.
const FORMAT_1_REMAINDER: &[u8] = b"remainder";
const UNALIASED: &[u8] = b"content.new";
const LARGE_PACK: u64 = 8 << 20;

fn open(store: &Store, name: &Name) -> io::Result<Option<Dir>> {
    present(Dir::open(&store.attempts_dir().join(name.as_str())))
}

/// Writes the remainder where [`settle`] will find it. It is durable after the next sync.
pub fn write_remainder(writer: &Writer, store: &Store, name: &Name, remainder: &Manifest) -> io::Result<()> {
    let folder = open(store, name)?.ok_or(io::ErrorKind::NotFound)?;
    let contents = folder.dir(CONTENTS.as_bytes())?;
    for content in stored_contents(&remainder.changes) {
        // A missing file is damage, which may be the reason that its path stays behind.
        present(contents.node(content))?.map(|file| writer.dirtied(file)).transpose()?;
    }
    writer.dirtied(&contents)?;
    writer.remove((&folder, REMAINDER))?;
    writer.create((&folder, REMAINDER), |file| write_only_run(file, remainder)).map(drop)
}

/// For a commit that landed: removes the attempt, or if it `keeps` a remainder, makes that its only run.
pub fn settle(writer: &Writer, store: &Store, name: &Name, keeps: bool) -> io::Result<()> {
    if !keeps {
        return discard(writer, store, name);
    }
    let Some(folder) = open(store, name)? else { return Ok(()) };
    if folder.stat(REMAINDER)?.is_some() {
        writer.replace((&folder, REMAINDER), (&folder, LOG.as_bytes()))?;
    } else if folder.stat(FORMAT_1_REMAINDER)?.is_some() {
        let next = runs(&folder)?.last().map_or(1, |last| last.saturating_add(1));
        writer.replace((&folder, FORMAT_1_REMAINDER), (&folder, run_file(next).as_bytes()))?;
    }
    let mut replaced = runs(&folder)?;
    if folder.stat(LOG.as_bytes())?.is_none() {
        replaced.pop();
    } else if !replaced.is_empty() {
        writer.store((&folder, GUARD.as_bytes()), Manifest::MAGIC, &())?;
    }
    writer.sync()?;
    replaced.iter().try_for_each(|&run| writer.remove((&folder, run_file(run).as_bytes())))?;
    writer.sync()?;
    // The committed content files are now hard links to files of the tree, so remove them.
    let Ok((manifest, _)) = store.peek(name) else { return Ok(()) };
    let named: HashSet<&[u8]> = stored_contents(&manifest.changes).map(|path| &path[..]).collect();
    let contents = folder.dir(CONTENTS.as_bytes())?;
    let names = contents.list(b"")?;
    names.iter().filter(|name| !named.contains(&name[..])).try_for_each(|name| writer.remove((&contents, name)))
}

/// Removes the attempt at once, without waiting for a sweep: its content files are now hard links to files of the tree.
fn discard(writer: &Writer, store: &Store, name: &Name) -> io::Result<()> {
    let (attempts, discarded) = (Dir::open(&store.attempts_dir())?, format!("{DISCARDED}landed"));
    let (kept, discarded) = ((&attempts, name.as_str().as_bytes()), (&attempts, discarded.as_bytes()));
    // A sweep may be removing it too.
    let remove = || present(writer.remove(discarded)).map(drop);
    if attempts.stat(kept.1)?.is_some() {
        remove()?;
        writer.replace(kept, discarded)?;
    }
    writer.dirtied(&attempts)?;
    writer.sync()?;
    delete_pack_later(store, discarded.1);
    remove()
}

/// The first pack has the saved bases, so it can be slow to free. It is never linked into the tree.
fn delete_pack_later(store: &Store, folder: &[u8]) {
    let contents = store.attempts_dir().join(OsStr::from_bytes(folder)).join(CONTENTS);
    let pack = contents.join(FileId::Pack(0).name().as_path());
    if pack.symlink_metadata().is_ok_and(|found| found.len() >= LARGE_PACK) {
        let _ = store.delete_later(&pack);
    }
}

/// For an aborted commit, once its slots are gone: replaces by a copy each content file that is still hard-linked to a
/// file in the tree. One that is shared only with other attempts is left, since a full disk may be what aborted it.
pub fn restore(writer: &Writer, store: &Store, name: &Name) -> io::Result<()> {
    let Some(folder) = open(store, name)? else { return Ok(()) };
    [REMAINDER, FORMAT_1_REMAINDER, UNALIASED].into_iter().try_for_each(|name| writer.remove((&folder, name)))?;
    let Some(contents) = present(folder.dir(CONTENTS.as_bytes()))? else { return Ok(()) };
    let all = content_dirs(store);
    for name in contents.list(b"")? {
        let is_aliased = |stat: Stat| stat.kind() == Kind::File && stat.nlink > 1 && !is_only_in(&all, &name, &stat);
        if !contents.stat(&name)?.is_some_and(is_aliased) {
            continue;
        }
        let source = match contents.file(&name) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => continue,
            source => Opened::File(source?),
        };
        writer.create((&folder, UNALIASED), |file| source.copy_to(file))?;
        writer.sync()?;
        writer.replace((&folder, UNALIASED), (&contents, &name))?;
    }
    Ok(())
}

/// The content directories of the tree's attempts, and of those in its trash.
fn content_dirs(store: &Store) -> Vec<PathBuf> {
    let attempts = store.attempts_dir().read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let trashed = store.trash().unwrap_or_default().into_iter().map(|entry| entry.path);
    attempts.chain(trashed).map(|folder| folder.join(CONTENTS)).collect()
}

/// Whether every hard link to the content file `name` is in one of `dirs`. A shared file has the same name in each.
fn is_only_in(dirs: &[PathBuf], name: &[u8], stat: &Stat) -> bool {
    let found = dirs.iter().filter_map(|dir| Dir::open(dir).ok()?.stat(name).ok()?);
    found.filter(|found| (found.mount, found.ino) == (stat.mount, stat.ino)).nth(stat.nlink as usize - 1).is_some()
}
