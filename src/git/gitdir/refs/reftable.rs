//! Reads and writes one reftable file, version 1 or 2, as git's Documentation/technical/reftable defines it. The
//! format's index blocks are optional, and are neither read nor written.

use std::collections::BTreeMap;
use std::io::{Read, Write};

use flate2::{Compression, Crc, bufread::ZlibDecoder, write::ZlibEncoder};

use crate::git::index::{hex, unhex, varint};

/// The footer repeats the header, and then has five positions and a checksum.
const FOOTER: usize = 5 * 8 + 4;
/// Which of those positions is that of the logs.
const LOG_POSITION: usize = 3;
const USUAL_BLOCK_SIZE: usize = 4096;

/// Each ref's value as a loose file has it. `None` deletes what an older table has.
pub type RefRecords = BTreeMap<Vec<u8>, Option<Vec<u8>>>;
/// Reflog entries, by ref and update index. Each begins with the old and the new id. `None` deletes.
pub type LogRecords = BTreeMap<(Vec<u8>, u64), Option<Vec<u8>>>;

#[derive(Clone, Copy)]
pub struct Header {
    pub id_size: usize,
    /// The highest update index in the table.
    pub last: u64,
    size: usize,
}

impl Header {
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let (size, id_size) = match bytes.strip_prefix(b"REFT")?.first()? {
            1 => (24, 20),
            2 => (28, if bytes.get(24..28)? == b"s256" { 32 } else { 20 }),
            _ => return None,
        };
        Some(Self { id_size, last: u64::from_be_bytes(*bytes.get(16..)?.first_chunk()?), size })
    }
}

/// Adds the refs of the table `bytes` to those of the older tables. `None` if it is damaged.
pub fn read_refs(bytes: &[u8], refs: &mut RefRecords) -> Option<()> {
    let Header { id_size, size, .. } = Header::read(bytes)?;
    // The first block's length counts the file's header.
    let (mut start, mut at) = (0, size);
    while let [b'r', high, middle, low] = *bytes.get(at..at + 4)? {
        let end = start + u32::from_be_bytes([0, high, middle, low]) as usize;
        each_record(bytes.get(at + 4..end)?, |name, kind, input| {
            let _update = varint(input).ok()?;
            let value = match kind {
                0 => None,
                ids @ (1 | 2) => Some(hex(&input.split_off(..ids * id_size)?[..id_size]).into()),
                3 => Some([b"ref: ", string(input)?].concat()),
                _ => return None,
            };
            refs.insert(name.to_vec(), value);
            Some(())
        })?;
        start = end + bytes[end..].iter().take_while(|&&byte| byte == 0).count();
        at = start;
    }
    Some(())
}

/// As [`read_refs`], for reflog entries.
pub fn read_logs(bytes: &[u8], logs: &mut LogRecords) -> Option<()> {
    let Header { id_size, size, .. } = Header::read(bytes)?;
    let position = bytes.get(bytes.len().checked_sub(FOOTER)? + 8 * LOG_POSITION..)?.first_chunk()?;
    let mut rest = bytes.get(usize::try_from(u64::from_be_bytes(*position)).ok()?.max(size)..)?;
    while let [b'g', _, _, _, compressed @ ..] = rest {
        let (mut decoder, mut block) = (ZlibDecoder::new(compressed), Vec::new());
        decoder.by_ref().take(1 << 24).read_to_end(&mut block).ok()?;
        rest = decoder.into_inner();
        each_record(&block, |key, kind, input| {
            let (name, reversed) = key.split_last_chunk()?;
            let entry = if kind == 0 { None } else { Some(log_entry(input, id_size)?.to_vec()) };
            logs.insert((name.strip_suffix(b"\0")?.to_vec(), !u64::from_be_bytes(*reversed)), entry);
            Some(())
        })?;
    }
    Some(())
}

/// Calls `visit` with each record's key and type. `visit` must consume the record's value from the input.
fn each_record(block: &[u8], mut visit: impl FnMut(&[u8], usize, &mut &[u8]) -> Option<()>) -> Option<()> {
    let (records, restarts) = block.split_last_chunk()?;
    let mut input = &records[..records.len().checked_sub(3 * usize::from(u16::from_be_bytes(*restarts)))?];
    let mut key = Vec::new();
    while !input.is_empty() {
        let (shared, length_and_type) = (varint(&mut input).ok()?, varint(&mut input).ok()?);
        key.truncate(shared);
        key.extend(input.split_off(..length_and_type >> 3)?);
        visit(&key, length_and_type & 7, &mut input)?;
    }
    Some(())
}

fn log_entry<'a>(input: &mut &'a [u8], id_size: usize) -> Option<&'a [u8]> {
    let whole = *input;
    let (_ids, _name, _email) = (input.split_off(..2 * id_size)?, string(input)?, string(input)?);
    let (_time, _zone, _message) = (varint(input).ok()?, input.split_off(..2)?, string(input)?);
    whole.get(..whole.len() - input.len())
}

fn string<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = varint(input).ok()?;
    input.split_off(..length)
}

/// A table for the update indexes from `first` to `last`, with one block of refs and one of logs. `None` if the records
/// do not fit in those.
pub fn write(id_size: usize, [first, last]: [u64; 2], refs: &RefRecords, logs: &LogRecords) -> Option<Vec<u8>> {
    let (version, hash): (u8, &[u8]) = if id_size == 32 { (2, b"s256") } else { (1, b"") };
    let header_size = 24 + hash.len();
    let ref_record = |(name, value): (&Vec<u8>, &Option<Vec<u8>>)| {
        let (kind, value) = match value.as_deref().map(|value| (value, value.strip_prefix(b"ref: "))) {
            None => (0, Vec::new()),
            Some((id, None)) => (1, unhex(id).filter(|id| id.len() == id_size)?),
            Some((_, Some(target))) => (3, [&to_varint(target.len() as u64), target].concat()),
        };
        Some((name.clone(), kind, [to_varint(last - first), value].concat()))
    };
    let log_record = |((name, index), entry): (&(Vec<u8>, u64), &Option<Vec<u8>>)| {
        let key = [&name[..], b"\0", &(!index).to_be_bytes()].concat();
        (key, u64::from(entry.is_some()), entry.clone().unwrap_or_default())
    };
    let ref_block = block(b'r', header_size, refs.iter().map(ref_record).collect::<Option<_>>()?)?;
    let log_block = block(b'g', if refs.is_empty() { header_size } else { 0 }, logs.iter().map(log_record).collect())?;

    // Git reads this much for a block, so it must also cover logs that grow when they are compressed.
    let block_size = uint24(ref_block.len().max(log_block.len()) + USUAL_BLOCK_SIZE)?;
    let header = [&b"REFT"[..], &[version], &block_size, &first.to_be_bytes(), &last.to_be_bytes(), hash].concat();
    let (mut table, mut positions) = ([&header[..], &ref_block].concat(), [0_u64; 5]);
    if let Some((start, records)) = log_block.split_at_checked(4) {
        positions[LOG_POSITION] = if refs.is_empty() { 0 } else { table.len() as u64 };
        table.extend(start);
        let mut encoder = ZlibEncoder::new(table, Compression::default());
        encoder.write_all(records).ok()?;
        table = encoder.finish().ok()?;
    }
    let (footer, mut checksum) = ([&header, positions.map(u64::to_be_bytes).as_flattened()].concat(), Crc::new());
    checksum.update(&footer);
    Some([&table[..], &footer, &checksum.sum().to_be_bytes()].concat())
}

/// Encodes records (key, type, value) as a block. Offsets count from `offset` bytes before it. No records give no
/// bytes.
fn block(kind: u8, offset: usize, mut records: Vec<(Vec<u8>, u64, Vec<u8>)>) -> Option<Vec<u8>> {
    if records.is_empty() {
        return Some(Vec::new());
    }
    records.sort();
    let (mut block, mut restarts) = (vec![kind, 0, 0, 0], Vec::new());
    for (number, (key, kind, value)) in records.iter().enumerate() {
        if number.is_multiple_of(16) {
            restarts.push(uint24(offset + block.len())?);
        }
        block.extend([&[0][..], &to_varint((key.len() as u64) << 3 | kind), key, value].concat());
    }
    block.extend(restarts.as_flattened());
    block.extend(u16::try_from(restarts.len()).ok()?.to_be_bytes());
    let length = uint24(offset + block.len())?;
    block[1..4].copy_from_slice(&length);
    Some(block)
}

fn uint24(value: usize) -> Option<[u8; 3]> {
    let [top, rest @ ..] = u32::try_from(value).ok()?.to_be_bytes();
    (top == 0).then_some(rest)
}

fn to_varint(mut value: u64) -> Vec<u8> {
    let mut bytes = vec![value as u8 & 0x7f];
    while value > 0x7f {
        value = (value >> 7) - 1;
        bytes.insert(0, value as u8 | 0x80);
    }
    bytes
}
