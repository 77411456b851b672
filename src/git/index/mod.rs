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
use self::seek_table::Outline;
use super::layout::{self, Repository};
use super::program;
use crate::change::digest;
use crate::error::{Context, Result};
use crate::sys::threads::detach;

/// Reading ahead waits this long, so that the briefest commands have the machine to themselves.
const HEAD_START: Duration = Duration::from_millis(10);

/// An open index. Git replaces it by rename, so this keeps it as it was.
#[derive(Debug)]
pub struct Index {
    pub file: File,
    git_dir: PathBuf,
    /// Its own, then that of its shared file if it is split.
    outlines: Mutex<Option<Arc<[Outline]>>>,
}

impl Index {
    /// Reads nothing yet.
    pub fn open(repository: &Repository) -> io::Result<Self> {
        let git_dir = repository.git_dir.clone();
        Ok(Self { file: layout::open(&git_dir.join("index"))?, git_dir, outlines: Mutex::default() })
    }

    /// Makes the pass over it on another thread. Without one, the first question does.
    pub fn read_ahead(self: &Arc<Self>) {
        if self.outlines.try_lock().is_some_and(|outlines| outlines.is_none()) {
            let index = Arc::downgrade(self);
            detach("index", move || {
                std::thread::sleep(HEAD_START);
                index.upgrade().inspect(|index| _ = index.outlines());
            });
        }
    }

    /// A failure is not remembered, since it may pass.
    fn outlines(&self) -> io::Result<Arc<[Outline]>> {
        let mut known = self.outlines.lock();
        if let Some(outlines) = &*known {
            return Ok(outlines.clone());
        }
        let own = Outline::of(self.file.try_clone()?)?;
        let shared = own.split.as_ref().map(|split| Outline::of(layout::open(&self.git_dir.join(&split.file))?));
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

        let outlines = self.outlines().context(reading)?;
        let (mut found, mut deleted) = (Vec::new(), &[][..]);
        // Directories of interest that a sparse index holds as one entry, each with its tree's id.
        let mut folded = Vec::new();
        for outline in outlines.iter() {
            let mut search = Search::new(&keys);
            for stretch in outline.stretches() {
                if search.is_beyond(stretch.last_name()) {
                    continue;
                }
                let read = stretch.read(|entry, name| {
                    if !is_set(deleted, entry.position) {
                        search.visit(name);
                        folded.extend(search.wants_beneath(name).then(|| (name.to_vec(), hex(entry.id()))));
                    }
                });
                read.context(reading)?;
            }
            found.extend(search.found);
            deleted = outline.split.as_ref().map_or(&[], |split| &split.deleted);
        }
        for (dir, tree) in folded {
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
        let mut add =
            |name: &[u8], meaning: u128| sum = sum.wrapping_add(digest(&[name, &meaning.to_be_bytes()].concat()));
        // An entry that replaces one of the shared file's has no name.
        let mut replacements = VecDeque::new();
        let parsed = parse(index, index.len() as u64, id_size, |entry, at| match at.name.is_empty() {
            true => replacements.push_back(entry.meaning()),
            false => add(&at.name, entry.meaning()),
        })?;
        if let Some(split) = parsed.split {
            let shared = read(&split.file).ok_or_else(damaged)?;
            parse(&shared[..], shared.len() as u64, id_size, |entry, at| {
                let replacement = is_set(&split.replaced, entry.position).then(|| replacements.pop_front()).flatten();
                if !is_set(&split.deleted, entry.position) {
                    add(&at.name, replacement.unwrap_or_else(|| entry.meaning()));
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
