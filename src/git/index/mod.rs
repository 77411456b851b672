//! Reads git's index to tell which paths are tracked, and whether two indexes have the same entries.
//!
//! Only one pass over the file takes time in proportion to the tree, and it can run while a step does. libgit2 is not
//! used because it hashes the file, allocates each entry, and refuses split, sparse and SHA-256 indexes. `git ls-files`
//! is not used because it updates the mtime of a split index's shared file.

pub(super) mod format;
mod objects;
mod seek_table;

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use self::format::{damaged, is_set, parse, with_either_id_size};
pub(super) use self::format::{hex, unhex, varint};
pub(super) use self::objects::{objects, shared_file};
use self::seek_table::SeekTable;
use super::layout::{self, Repository};
use super::program;
use crate::change::digest;
use crate::error::{Context, Result};

/// An open index file. Git replaces the index by rename, so the descriptor keeps the old contents.
#[derive(Debug)]
pub struct Index {
    pub file: File,
    git_dir: PathBuf,
    /// The seek table of the index, then that of its shared file if it is split.
    seek_tables: Mutex<Option<Arc<[SeekTable]>>>,
}

impl Index {
    /// Opens the file without reading it.
    pub fn open(repository: &Repository) -> io::Result<Self> {
        Ok(Self::in_file(layout::open(&repository.git_dir.join("index"))?, repository))
    }

    /// `file` may be a copy of an index that the repository had.
    pub fn in_file(file: File, repository: &Repository) -> Self {
        Self { file, git_dir: repository.git_dir.clone(), seek_tables: Mutex::default() }
    }

    /// Builds the seek tables now, so that the first lookup need not.
    pub fn read_ahead(&self) {
        let _ = self.seek_tables();
    }

    /// Builds the seek tables once. A failure is not cached, because it may be temporary.
    fn seek_tables(&self) -> io::Result<Arc<[SeekTable]>> {
        let mut known = self.seek_tables.lock();
        if let Some(seek_tables) = &*known {
            return Ok(seek_tables.clone());
        }
        let own = SeekTable::of(self.file.try_clone()?)?;
        let shared = own.split.as_ref().map(|split| SeekTable::of(layout::open(&self.git_dir.join(&split.file))?));
        Ok(known.insert(std::iter::once(own).chain(shared.transpose()?).collect()).clone())
    }

    /// For each of `paths`, whether the index has that path or anything beneath it.
    pub fn tracks(&self, repository: &Repository, paths: &[&[u8]]) -> Result<Vec<bool>> {
        let mut keys = Vec::with_capacity(paths.len() * 2);
        for (number, path) in paths.iter().enumerate() {
            keys.extend([(path.to_vec(), number), ([path, &b"/"[..]].concat(), number)]);
        }
        keys.sort_unstable();
        let reading = || format!("cannot read the index in {}", self.git_dir.display());

        let seek_tables = self.seek_tables().context(reading)?;
        let (mut found, mut deleted) = (Vec::new(), &[][..]);
        // The sparse-directory entries that contain a wanted path, each with its tree id.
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

/// Hashes the entries of an index. File status, caches, format version and splitting do not affect the result. `read`
/// returns the contents of a file in the same directory.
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

/// A search key and the position of its path in the request. A key that ends in a slash matches all beneath it.
type Key = (Vec<u8>, usize);

/// A merge join of the sorted keys with the index's sorted names.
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

    /// Whether `name` is a sparse-directory entry with a key beneath it.
    fn wants_beneath(&self, name: &[u8]) -> bool {
        name.ends_with(b"/") && self.pending.first().is_some_and(|(key, _)| key.starts_with(name))
    }

    /// Whether all names up to `last` can be skipped.
    fn is_beyond(&self, last: &[u8]) -> bool {
        self.pending.first().is_none_or(|(key, _)| key.as_slice() > last) && !self.wants_beneath(last)
    }
}
