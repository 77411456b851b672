//! Remembers which files attempts wrote, after the records of their commits are gone.
//!
//! The file is a sequence of fixed-size entries, newest last. It is never synced: a file whose entry is lost or
//! garbled counts as the user's.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::change::{Body, Known, Node, RelPath, digest};
use crate::commit::records::Record;
use crate::commit::records::losses::RETENTION;
use crate::store::{Store, make_private};
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Time};

/// Three little-endian words: the [`key`], the low half of the contents' digest or [`NO_DIGEST`], and the commit.
type Entry = [[u8; 8]; 3];
const ENTRY: u64 = size_of::<Entry>() as u64;
/// A large file is known by its size and mtime alone.
const NO_DIGEST: u64 = 0;
/// When the file would pass this many entries, all but the newest half are dropped.
const MOST: u64 = 1 << 18;
/// How many entries are read at once.
const BATCH: u64 = 2048;

fn path(store: &Store) -> PathBuf {
    store.folder().join(RETENTION).join("written")
}

fn key(path: &RelPath, size: u64, mtime: Time) -> u64 {
    [size, mtime.seconds as u64, mtime.nanos.into()]
        .iter()
        .fold(xxh3_64_with_seed(path, 0), |sum, word| xxh3_64_with_seed(&word.to_le_bytes(), sum))
}

/// The key of the file that `node`, of an undo record, brings back.
fn key_of_saved(path: &RelPath, node: &Node) -> Option<u64> {
    match &node.body {
        Body::File { size, .. } => Some(key(path, *size, node.meta.mtime)),
        Body::Symlink { target } => Some(key(path, target.len() as u64, node.meta.mtime)),
        _ => None,
    }
}

/// Adds the files that the commit of `record` wrote in the tree, except those for which `skip` holds.
pub fn note(store: &Store, record: &Record, skip: impl Fn(&RelPath) -> bool) -> io::Result<()> {
    // What an undo writes may be the user's.
    let Some(undo) = record.changes.roots.first().filter(|_| record.info.undoes.is_none()) else { return Ok(()) };
    // So is a file that was only moved, or whose metadata alone changed.
    let moved: std::collections::HashSet<_> = undo.after.values().filter_map(Node::existing).collect();
    let mut entries: Vec<Entry> = Vec::new();
    for (path, base) in undo.before.iter().filter(|(path, _)| !moved.contains(path) && !skip(path)) {
        let key = key(path, base.version.size, base.version.mtime);
        let is_same_again = undo.after.get(path).and_then(|old| key_of_saved(path, old)) == Some(key);
        if matches!(base.version.kind(), Kind::File | Kind::Symlink) && !is_same_again {
            let sum = if let Known::Digest(sum) = base.known { sum as u64 } else { NO_DIGEST };
            entries.push([key, sum, record.info.id].map(u64::to_le_bytes));
        }
    }
    if entries.is_empty() { Ok(()) } else { append(store, entries.as_flattened().as_flattened()) }
}

fn append(store: &Store, bytes: &[u8]) -> io::Result<()> {
    let path = path(store);
    path.parent().map(make_private).transpose()?;
    let file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
    let count = file.metadata()?.len() / ENTRY;
    if count + bytes.len() as u64 / ENTRY <= MOST || count <= MOST / 2 {
        return file.write_all_at(bytes, count * ENTRY);
    }
    let mut newest = vec![0; (MOST / 2 * ENTRY) as usize];
    file.read_exact_at(&mut newest, (count - MOST / 2) * ENTRY)?;
    newest.extend(bytes);
    fs::write(path, newest)
}

/// For each of `files`, which `record` saved from the tree, whether an earlier commit wrote it just so.
pub fn find(store: &Store, record: &Record, files: &[(&RelPath, &Node)]) -> io::Result<Vec<bool>> {
    let keyed = files.iter().enumerate().filter_map(|(index, (path, node))| Some((key_of_saved(path, node)?, index)));
    let (mut wanted, mut found) =
        (HashMap::<_, _, foldhash::fast::RandomState>::from_iter(keyed), vec![false; files.len()]);
    let file = File::open(path(store))?;
    let mut end = file.metadata()?.len() / ENTRY;
    // Newest first, since most files were written a few commits ago.
    while end > 0 && !wanted.is_empty() {
        let start = end.saturating_sub(BATCH);
        let mut batch = vec![Entry::default(); (end - start) as usize];
        file.read_exact_at(batch.as_flattened_mut().as_flattened_mut(), start * ENTRY)?;
        for [key, sum, id] in batch.iter().rev().map(|entry| entry.map(u64::from_le_bytes)) {
            if id < record.info.id
                && let Some(index) = wanted.remove(&key)
            {
                found[index] = sum == NO_DIGEST || digest_of(files[index].1, &record.contents) == Some(sum);
            }
        }
        end = start;
    }
    Ok(found)
}

fn digest_of(node: &Node, contents: &Dir) -> Option<u64> {
    match &node.body {
        Body::File { content, .. } => Some(digest(&content.open(contents).ok()?.read().ok()?) as u64),
        Body::Symlink { target } => Some(digest(target) as u64),
        _ => None,
    }
}
