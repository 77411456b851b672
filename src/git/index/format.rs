//! Parses git's index file, as gitformat-index(5) defines it: versions 2 to 4, split or sparse, SHA-1 or SHA-256.

use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;

use crate::change::digest;

/// The sizes of SHA-1 and SHA-256 ids. An index does not record which it uses, but only the right one parses.
const ID_SIZES: [usize; 2] = [20, 32];
const HEADER_SIZE: u64 = 12;
/// An entry begins with ten 32-bit fields of file status.
const STATUS_SIZE: usize = 40;
const MODE: Range<usize> = 24..28;
const EXTENDED_FLAG: u16 = 0x4000;
const INTENT_TO_ADD: u16 = 0x2000;
const LENGTH_MASK: u16 = 0x0fff;
/// How much is read at a time.
const CHUNK: usize = 64 * 1024;

/// Calls `read` with each id size in turn, and returns the first success.
pub fn with_either_id_size<T>(read: impl Fn(usize) -> io::Result<T>) -> io::Result<T> {
    let [usual, other] = ID_SIZES;
    read(usual).or_else(|error| read(other).map_err(|_| error))
}

/// A position between two entries, with the state needed to resume parsing there.
#[derive(Clone, Debug)]
pub struct Cursor {
    version: u32,
    id_size: usize,
    /// How many entries lie before it.
    pub passed: u64,
    pub offset: u64,
    /// The previous entry's name. Version 4 stores each name as an edit to the previous one.
    pub name: Vec<u8>,
}

/// An index entry without its name, which the [`Cursor`] holds.
pub struct Entry<'a> {
    pub position: u64,
    status_and_id: &'a [u8],
    /// The stage and the user-settable flags, then the extended flags.
    flags: [u16; 2],
}

impl Entry<'_> {
    pub fn id(&self) -> &[u8] {
        &self.status_and_id[STATUS_SIZE..]
    }

    pub fn mode(&self) -> u32 {
        self.status_and_id[MODE].iter().fold(0, |mode, &byte| mode << 8 | u32::from(byte))
    }

    /// Whether `git add -N` made it. Its id is then only a placeholder.
    pub fn is_intent_to_add(&self) -> bool {
        self.flags[1] & INTENT_TO_ADD != 0
    }

    /// A digest of its mode, id and flags.
    pub fn digest_of_fields(&self) -> u128 {
        let flags = self.flags.map(u16::to_be_bytes);
        digest(&[&self.status_and_id[MODE], self.id(), flags.as_flattened()].concat())
    }
}

impl Cursor {
    /// Parses the entry at the start of `bytes`, and advances. If the entry is truncated, nothing advances.
    #[inline(always)]
    pub fn advance<'a>(&mut self, bytes: &mut &'a [u8]) -> io::Result<Entry<'a>> {
        let cut_short = || io::Error::from(io::ErrorKind::UnexpectedEof);
        let (status_and_id, mut rest) = bytes.split_at_checked(STATUS_SIZE + self.id_size).ok_or_else(cut_short)?;
        let flags = u16::from_be_bytes(array(&mut rest)?);
        let extended = if flags & EXTENDED_FLAG == 0 { 0 } else { u16::from_be_bytes(array(&mut rest)?) };
        let dropped = if self.version == 4 { varint(&mut rest)? } else { self.name.len() };
        let kept = self.name.len().checked_sub(dropped).ok_or_else(damaged)?;
        let added = &rest[..memchr::memchr(0, rest).ok_or_else(cut_short)?];
        let size = bytes.len() - rest.len() + added.len() + 1;
        let size = if self.version == 4 { size } else { size.next_multiple_of(8) };
        if (kept + added.len()).min(LENGTH_MASK.into()) != usize::from(flags & LENGTH_MASK) {
            return Err(damaged());
        }
        *bytes = bytes.get(size..).ok_or_else(cut_short)?;
        self.name.truncate(kept);
        self.name.extend_from_slice(added);
        let position = self.passed;
        (self.passed, self.offset) = (position + 1, self.offset + size as u64);
        Ok(Entry { position, status_and_id, flags: [flags & !(EXTENDED_FLAG | LENGTH_MASK), extended] })
    }
}

/// The result of parsing an index, apart from its entries.
pub struct Parsed {
    pub start: Cursor,
    pub end: Cursor,
    pub split: Option<Split>,
}

/// Parses an index of `size` bytes. Calls `visit` with each entry and the cursor after it.
pub fn parse(
    input: impl Read,
    size: u64,
    id_size: usize,
    mut visit: impl FnMut(&Entry, &Cursor),
) -> io::Result<Parsed> {
    let mut input = input.take(size.saturating_sub(id_size as u64));
    let (signature, version, count) = (array(&mut input)?, word(&mut input)?, word(&mut input)?);
    if &signature != b"DIRC" || !(2..=4).contains(&version) {
        return Err(io::Error::other("its format is unknown"));
    }
    let start = Cursor { version, id_size, passed: 0, offset: HEADER_SIZE, name: Vec::new() };
    let (mut cursor, mut window) = (start.clone(), Vec::new());
    let mut unread = &window[..];
    while cursor.passed < count.into() {
        match cursor.advance(&mut unread) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                window.drain(..window.len() - unread.len());
                // The buffer doubles, so that a very long name is not rescanned for every chunk.
                let start = window.len();
                window.resize(start + CHUNK.max(start), 0);
                match input.read(&mut window[start..])? {
                    0 => return Err(damaged()),
                    length => window.truncate(start + length),
                }
                unread = &window;
            }
            entry => visit(&entry?, &cursor),
        }
    }
    Ok(Parsed { start, end: cursor, split: extensions(BufReader::new(unread.chain(input)), id_size)? })
}

fn extensions(mut input: impl BufRead, id_size: usize) -> io::Result<Option<Split>> {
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

/// The `link` extension of a split index: its shared file, and which entries of that file it deletes or replaces.
#[derive(Debug)]
pub struct Split {
    /// The name of the shared file, which lies beside the index.
    pub file: String,
    pub deleted: Vec<Range<u64>>,
    pub replaced: Vec<Range<u64>>,
}

impl Split {
    fn read(input: &mut impl BufRead, id_size: usize) -> io::Result<Option<Self>> {
        let mut id = vec![0; id_size];
        input.read_exact(&mut id)?;
        if id.iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        let mut next = || if input.fill_buf()?.is_empty() { Ok(Vec::new()) } else { bitmap(input) };
        Ok(Some(Self { file: format!("sharedindex.{}", hex(&id)), deleted: next()?, replaced: next()? }))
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

pub fn is_set(bitmap: &[Range<u64>], position: u64) -> bool {
    bitmap.get(bitmap.partition_point(|range| range.end <= position)).is_some_and(|range| range.contains(&position))
}

pub fn varint(input: &mut impl Read) -> io::Result<usize> {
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

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Decodes hex. Returns `None` unless `digits` are pairs of hex digits.
pub fn unhex(digits: &[u8]) -> Option<Vec<u8>> {
    let value = |digit: &u8| char::from(*digit).to_digit(16);
    let byte = |pair: &[u8]| Some((value(pair.first()?)? << 4 | value(pair.get(1)?)?) as u8);
    digits.chunks(2).map(byte).collect::<Option<_>>().filter(|_| !digits.is_empty())
}

pub fn damaged() -> io::Error {
    io::Error::other("it is damaged")
}
