//! Asking an index which of some paths it tracks, and whether it has the same entries as another.
//!
//! This is the one cost that grows with the tree, so it is a single pass over the file in constant memory. libgit2
//! would hash the file and allocate each entry, and it refuses split, sparse and SHA-256 indexes; `git ls-files`
//! touches a split index's shared file. The format is that of gitformat-index(5), versions 2 to 4.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::layout::{self, Repository};
use super::program;
use crate::change::digest;
use crate::error::{Context, Result};

/// The sizes of SHA-1 and SHA-256 ids. An index does not say which it uses, but parses to its end with only one.
const ID_SIZES: [usize; 2] = [20, 32];
/// An entry begins with ten 32-bit fields of file status.
const STATUS_SIZE: usize = 40;
const MODE: Range<usize> = 24..28;
const EXTENDED_FLAG: u16 = 0x4000;
const LENGTH_MASK: u16 = 0x0fff;

/// For each of `paths`, whether `index` has it or anything beneath it.
pub fn tracked(repository: &Repository, index: &File, paths: &[&[u8]]) -> Result<Vec<bool>> {
    let mut keys = Vec::with_capacity(paths.len() * 2);
    for (number, path) in paths.iter().enumerate() {
        keys.extend([(path.to_vec(), number), ([path, &b"/"[..]].concat(), number)]);
    }
    keys.sort_unstable();
    let reading = || format!("cannot read the index in {}", repository.git_dir.display());

    let mut scans = vec![Scan::of(index, &keys, &[]).context(reading)?];
    if let Some(split) = scans.first_mut().and_then(|scan| scan.split.take()) {
        let shared = layout::open(&repository.git_dir.join(format!("sharedindex.{}", split.id))).context(reading)?;
        scans.push(Scan::of(&shared, &keys, &split.deleted).context(reading)?);
    }

    let mut found = Vec::new();
    for scan in scans {
        found.extend(scan.search.found);
        for (dir, tree) in scan.folded {
            let listing = program::run(repository, &["ls-tree", "-r", "-z", "--name-only", &tree], program::BUDGET)?;
            let mut search = Search::new(keys.split_at(keys.partition_point(|(key, _)| *key < dir)).1);
            listing.split(|&byte| byte == 0).for_each(|name| search.visit(&[&dir, name].concat()));
            found.extend(search.found);
        }
    }
    let mut tracked = vec![false; paths.len()];
    found.into_iter().for_each(|number| tracked[number] = true);
    Ok(tracked)
}

/// Tells indexes apart by their entries alone: not by file status, caches, format, or how they are split.
/// `read` gives the bytes of a file beside it.
pub fn entries_digest(index: &[u8], read: impl Fn(&str) -> Option<Vec<u8>>) -> io::Result<u128> {
    let sum_with = |id_size| {
        let mut sum = 0_u128;
        let mut add =
            |name: &[u8], meaning: u128| sum = sum.wrapping_add(digest(&[name, &meaning.to_be_bytes()].concat()));
        // An entry that replaces one of the shared file's has no name.
        let mut replacements = VecDeque::new();
        let split = parse(index, index.len() as u64, id_size, |_, entry| match entry.name.is_empty() {
            true => replacements.push_back(entry.meaning()),
            false => add(&entry.name, entry.meaning()),
        })?;
        if let Some(split) = split {
            let shared = read(&format!("sharedindex.{}", split.id)).ok_or_else(damaged)?;
            parse(&shared[..], shared.len() as u64, id_size, |position, entry| {
                let replacement = is_set(&split.replaced, position).then(|| replacements.pop_front()).flatten();
                if !is_set(&split.deleted, position) {
                    add(&entry.name, replacement.unwrap_or_else(|| entry.meaning()));
                }
            })?;
        }
        Ok(sum)
    };
    let [usual, other] = ID_SIZES;
    sum_with(usual).or_else(|_: io::Error| sum_with(other))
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

    fn wants_beneath(&self, dir: &[u8]) -> bool {
        self.pending.first().is_some_and(|(key, _)| key.starts_with(dir))
    }
}

/// What one pass over an index file found.
struct Scan<'a> {
    search: Search<'a>,
    /// Directories of interest that a sparse index holds as one entry, each with its tree's id.
    folded: Vec<(Vec<u8>, String)>,
    split: Option<Split>,
}

/// Where a split index keeps most of its entries, and the positions of those that it deletes or replaces.
struct Split {
    id: String,
    deleted: Vec<Range<u64>>,
    replaced: Vec<Range<u64>>,
}

impl<'a> Scan<'a> {
    fn of(file: &File, keys: &'a [Key], deleted: &[Range<u64>]) -> io::Result<Self> {
        let [usual, other] = ID_SIZES;
        Self::with_id_size(file, usual, keys, deleted)
            .or_else(|error| Self::with_id_size(file, other, keys, deleted).map_err(|_| error))
    }

    fn with_id_size(file: &File, id_size: usize, keys: &'a [Key], deleted: &[Range<u64>]) -> io::Result<Self> {
        let (mut search, mut folded) = (Search::new(keys), Vec::new());
        let input = BufReader::with_capacity(64 * 1024, Positioned { file, offset: 0 });
        let split = parse(input, file.metadata()?.len(), id_size, |position, entry| {
            if is_set(deleted, position) {
                return;
            }
            search.visit(&entry.name);
            if entry.name.ends_with(b"/") && search.wants_beneath(&entry.name) {
                folded.push((entry.name.clone(), hex(&entry.status_and_id[STATUS_SIZE..])));
            }
        })?;
        Ok(Self { search, folded, split })
    }
}

/// Shows `visit` each entry of an index of `size` bytes, with its position.
fn parse(
    input: impl BufRead,
    size: u64,
    id_size: usize,
    mut visit: impl FnMut(u64, &Entry),
) -> io::Result<Option<Split>> {
    let mut input = input.take(size.saturating_sub(id_size as u64));
    let (signature, version, count) = (array(&mut input)?, word(&mut input)?, word(&mut input)?);
    if &signature != b"DIRC" || !(2..=4).contains(&version) {
        return Err(io::Error::other("its format is unknown"));
    }
    let mut entry = Entry { status_and_id: vec![0; STATUS_SIZE + id_size], flags: [0; 2], name: Vec::new() };
    for position in 0..u64::from(count) {
        entry.advance(&mut input, version)?;
        visit(position, &entry);
    }

    let mut split = None;
    while !input.fill_buf()?.is_empty() {
        let (signature, size) = (array(&mut input)?, word(&mut input)?);
        let mut body = input.by_ref().take(size.into());
        match &signature {
            b"link" => split = Split::read(&mut body, id_size)?,
            b"sdir" | [b'A'..=b'Z', ..] => {}
            _ => return Err(io::Error::other("it needs an unknown extension")),
        }
        io::copy(&mut body, &mut io::sink())?;
        if body.limit() > 0 {
            return Err(damaged());
        }
    }
    Ok(split)
}

struct Entry {
    status_and_id: Vec<u8>,
    /// The stage and the marks that a user can set, then the extended flags.
    flags: [u16; 2],
    name: Vec<u8>,
}

impl Entry {
    /// A digest of its mode, id and flags.
    fn meaning(&self) -> u128 {
        let flags = self.flags.map(u16::to_be_bytes);
        digest(&[&self.status_and_id[MODE], &self.status_and_id[STATUS_SIZE..], flags.as_flattened()].concat())
    }

    /// Becomes the next entry. Version 4 gives each name as an edit to the one before.
    fn advance(&mut self, input: &mut impl BufRead, version: u32) -> io::Result<()> {
        input.read_exact(&mut self.status_and_id)?;
        let flags = u16::from_be_bytes(array(input)?);
        let mut size = self.status_and_id.len() + 2;
        self.flags = [flags & !(EXTENDED_FLAG | LENGTH_MASK), 0];
        if flags & EXTENDED_FLAG != 0 {
            self.flags[1] = u16::from_be_bytes(array(input)?);
            size += 2;
        }
        let dropped = if version == 4 { varint(input)? } else { self.name.len() };
        self.name.truncate(self.name.len().checked_sub(dropped).ok_or_else(damaged)?);
        input.read_until(0, &mut self.name)?;
        if self.name.pop() != Some(0) || self.name.len().min(LENGTH_MASK.into()) != usize::from(flags & LENGTH_MASK) {
            return Err(damaged());
        }
        let padding = if version == 4 { 0 } else { 7 - (size + self.name.len()) % 8 };
        input.read_exact(&mut [0; 7][..padding])
    }
}

impl Split {
    fn read(input: &mut impl BufRead, id_size: usize) -> io::Result<Option<Self>> {
        let mut id = vec![0; id_size];
        input.read_exact(&mut id)?;
        if id.iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        let mut next = || if input.fill_buf()?.is_empty() { Ok(Vec::new()) } else { bitmap(input) };
        Ok(Some(Self { id: hex(&id), deleted: next()?, replaced: next()? }))
    }
}

/// The set bits of an EWAH bitmap, in order. Each marker word gives a run of equal words and a count of literal ones.
fn bitmap(input: &mut impl Read) -> io::Result<Vec<Range<u64>>> {
    let (_bits, words) = (word(input)?, word(input)?);
    let (mut set, mut position, mut literals) = (Vec::new(), 0_u64, 0);
    for _ in 0..words {
        let word = u64::from_be_bytes(array(input)?);
        let length = if literals > 0 { 64 } else { (word >> 1 & 0xffff_ffff) * 64 };
        let end = position.checked_add(length).ok_or_else(damaged)?;
        if literals > 0 {
            set.extend((0..64).filter(|bit| word >> bit & 1 == 1).map(|bit| position + bit..position + bit + 1));
            literals -= 1;
        } else {
            set.extend((word & 1 == 1).then_some(position..end));
            literals = word >> 33;
        }
        position = end;
    }
    let _last_marker = word(input)?;
    Ok(set)
}

fn is_set(bitmap: &[Range<u64>], position: u64) -> bool {
    bitmap.get(bitmap.partition_point(|range| range.end <= position)).is_some_and(|range| range.contains(&position))
}

pub(super) fn varint(input: &mut impl Read) -> io::Result<usize> {
    let mut value = 0_usize;
    loop {
        let [byte] = array(input)?;
        value |= usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Ok(value);
        }
        value = value.checked_add(1).and_then(|value| value.checked_mul(128)).ok_or_else(damaged)?;
    }
}

fn word(input: &mut impl Read) -> io::Result<u32> {
    array(input).map(u32::from_be_bytes)
}

fn array<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn damaged() -> io::Error {
    io::Error::other("it is damaged")
}

/// Reads a file without moving the offset that its other readers share.
struct Positioned<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for Positioned<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read_at(buffer, self.offset)?;
        self.offset += length as u64;
        Ok(length)
    }
}
