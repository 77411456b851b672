//! Asking an index which of some paths it tracks, and whether it has the same entries as another.
//!
//! One pass over the file is the only work that grows with the tree, so it can be done while a step runs. libgit2
//! would hash the file and allocate each entry, and it refuses split, sparse and SHA-256 indexes; `git ls-files`
//! touches a split index's shared file.

pub(super) mod format;
mod objects;
mod seek_table;

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use self::format::{damaged, is_set, parse, with_either_id_size};
pub(super) use self::format::{hex, unhex, varint};
pub(super) use self::objects::{objects, shared_file};
use self::seek_table::SeekTable;
use super::layout::{self, Repository};
use super::program;
use crate::change::digest;
use crate::error::{Context, Result};
use crate::sys::threads::detach;

/// Reading ahead waits this long, so that the briefest commands have the machine to themselves.
const READ_AHEAD_DELAY: Duration = Duration::from_millis(10);

/// An open index. Git replaces it by rename, so this keeps it as it was.
#[derive(Debug)]
pub struct Index {
    pub file: File,
    git_dir: PathBuf,
    /// Its own, then that of its shared file if it is split.
    seek_tables: Mutex<Option<Arc<[SeekTable]>>>,
}

impl Index {
    /// Reads nothing yet.
    pub fn open(repository: &Repository) -> io::Result<Self> {
        let git_dir = repository.git_dir.clone();
        Ok(Self { file: layout::open(&git_dir.join("index"))?, git_dir, seek_tables: Mutex::default() })
    }

    /// Makes the pass over it on another thread. Without one, the first question does.
    pub fn read_ahead(self: &Arc<Self>) {
        if self.seek_tables.try_lock().is_some_and(|seek_tables| seek_tables.is_none()) {
            let index = Arc::downgrade(self);
            detach("index", move || {
                std::thread::sleep(READ_AHEAD_DELAY);
                index.upgrade().inspect(|index| _ = index.seek_tables());
            });
        }
    }

    /// A failure is not remembered, since it may pass.
    fn seek_tables(&self) -> io::Result<Arc<[SeekTable]>> {
        let mut known = self.seek_tables.lock();
        if let Some(seek_tables) = &*known {
            return Ok(seek_tables.clone());
        }
        let own = SeekTable::of(self.file.try_clone()?)?;
        let shared = own.split.as_ref().map(|split| SeekTable::of(layout::open(&self.git_dir.join(&split.file))?));
        Ok(known.insert(std::iter::once(own).chain(shared.transpose()?).collect()).clone())
    }

    /// For each of `paths`, whether it has that or anything beneath it.
    pub fn tracks(&self, repository: &Repository, paths: &[&[u8]]) -> Result<Vec<bool>> {
        let mut keys = Vec::with_capacity(paths.len() * 2);
        for (number, path) in paths.iter().enumerate() {
            keys.extend([(path.to_vec(), number), ([path, &b"/"[..]].concat(), number)]);
        }
        keys.sort_unstable();
        let reading = || format!("cannot read the index in {}", self.git_dir.display());

        let seek_tables = self.seek_tables().context(reading)?;
        let (mut found, mut deleted) = (Vec::new(), &[][..]);
        // Directories of interest that a sparse index holds as one entry, each with its tree's id.
        let mut sparse_dirs = Vec::new();
        for seek_table in seek_tables.iter() {
            let mut search = Search::new(&keys);
            for block in seek_table.blocks() {
                if search.is_beyond(block.last_name()) {
                    continue;
                }
                let read = block.read(|entry, name| {
                    if !is_set(deleted, entry.position) {
                        search.visit(name);
                        sparse_dirs.extend(search.wants_beneath(name).then(|| (name.to_vec(), hex(entry.id()))));
                    }
                });
                read.context(reading)?;
            }
            found.extend(search.found);
            deleted = seek_table.split.as_ref().map_or(&[], |split| &split.deleted);
        }
        for (dir, tree) in sparse_dirs {
            let listing = program::run(repository, &["ls-tree", "-r", "-z", "--name-only", &tree], program::BUDGET)?;
            let mut search = Search::new(keys.split_at(keys.partition_point(|(key, _)| *key < dir)).1);
            listing.split(|&byte| byte == 0).for_each(|name| search.visit(&[&dir, name].concat()));
            found.extend(search.found);
        }
        let mut tracked = vec![false; paths.len()];
        found.into_iter().for_each(|number| tracked[number] = true);
        Ok(tracked)
    }
}

/// Tells indexes apart by their entries alone: not by file status, caches, format, or how they are split.
/// `read` gives the bytes of a file beside it.
pub fn entries_digest(index: &[u8], read: impl Fn(&str) -> Option<Vec<u8>>) -> io::Result<u128> {
    with_either_id_size(|id_size| {
        let mut sum = 0_u128;
        let mut add = |name: &[u8], digest_of_fields: u128| {
            sum = sum.wrapping_add(digest(&[name, &digest_of_fields.to_be_bytes()].concat()))
        };
        // An entry that replaces one of the shared file's has no name.
        let mut replacements = VecDeque::new();
        let parsed = parse(index, index.len() as u64, id_size, |entry, at| match at.name.is_empty() {
            true => replacements.push_back(entry.digest_of_fields()),
            false => add(&at.name, entry.digest_of_fields()),
        })?;
        if let Some(split) = parsed.split {
            let shared = read(&split.file).ok_or_else(damaged)?;
            parse(&shared[..], shared.len() as u64, id_size, |entry, at| {
                let replacement = is_set(&split.replaced, entry.position).then(|| replacements.pop_front()).flatten();
                if !is_set(&split.deleted, entry.position) {
                    add(&at.name, replacement.unwrap_or_else(|| entry.digest_of_fields()));
                }
            })?;
        }
        Ok(sum)
    })
}

/// A path, or with a final slash everything beneath one, and the number of the path that asked.
type Key = (Vec<u8>, usize);

/// Merges sorted keys with sorted names.
struct Search<'a> {
    pending: &'a [Key],
    found: Vec<usize>,
}

impl<'a> Search<'a> {
    fn new(pending: &'a [Key]) -> Self {
        Self { pending, found: Vec::new() }
    }

    fn visit(&mut self, name: &[u8]) {
        while let [(key, number), rest @ ..] = self.pending
            && key.as_slice() <= name
        {
            if key == name || (key.ends_with(b"/") && name.starts_with(key)) {
                self.found.push(*number);
            }
            self.pending = rest;
        }
    }

    /// Whether `name` is a folded directory with a key beneath it.
    fn wants_beneath(&self, name: &[u8]) -> bool {
        name.ends_with(b"/") && self.pending.first().is_some_and(|(key, _)| key.starts_with(name))
    }

    /// Whether no name up to `last` can matter any more.
    fn is_beyond(&self, last: &[u8]) -> bool {
        self.pending.first().is_none_or(|(key, _)| key.as_slice() > last) && !self.wants_beneath(last)
    }
}
