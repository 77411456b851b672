//! Recognises pack files by name, and looks up objects in pack indexes. The format is in gitformat-pack(5).

use std::cmp::Ordering;
use std::io;

use crate::change::{Opened, RelPath};
use crate::git::index::unhex;
use crate::sys::dir::Dir;

/// The header of a version 2 index. Version 1 has none.
const HEADER: &[u8; 8] = b"\xfftOc\0\0\0\x02";
/// The size of the fan-out table: 256 running counts, one for each first byte. The sorted ids follow it.
const COUNTS: u64 = 256 * 4;

/// Whether the file `name` in `objects/pack` is a pack or describes one. Git goes by the ending alone: `git maintenance`
/// writes `loose-*.pack`, and `git pack-objects` takes any prefix.
pub fn is_part_of_a_pack(name: &[u8]) -> bool {
    [".pack", ".idx", ".rev", ".bitmap", ".promisor", ".mtimes"].iter().any(|ending| name.ends_with(ending.as_bytes()))
}

/// Whether `path` names a loose object that is gone, and that no pack beside it holds.
///
/// When git would write an object that exists already, it only updates the file's mtime, to keep it from being pruned.
/// Git outside the attempt does not see that mtime, and may prune the object.
pub fn is_lost(tree: &Dir, path: &RelPath) -> bool {
    let Some((objects, id)) = loose_object(path).filter(|_| matches!(tree.stat(path), Ok(None))) else { return false };
    let packs = objects.join(b"pack");
    let names = tree.list(&packs).unwrap_or_default();
    let mut indexes = names.iter().filter(|name| name.ends_with(b".idx"));
    !indexes
        .any(|name| tree.file(&packs.join(name)).and_then(|index| holds(&Opened::File(index), &id)).unwrap_or(false))
}

/// Splits the path of a loose object into its object directory and its id.
fn loose_object(path: &RelPath) -> Option<(RelPath, Vec<u8>)> {
    let (fan, rest) = path.split()?;
    Some((fan.parent()?, unhex(&[fan.name(), rest].concat())?))
}

/// Whether the pack that `index` describes has the object `id`.
pub fn holds(index: &Opened, id: &[u8]) -> io::Result<bool> {
    let (mut header, mut found, size) = ([0; 8], vec![0; id.len()], id.len() as u64);
    read_at(index, &mut header, 0)?;
    // Version 1 has an offset before each id.
    let (counts, ids, stride) = if header == *HEADER { (8, 8 + COUNTS, size) } else { (0, COUNTS + 4, size + 4) };
    let count_up_to = |byte: u8| {
        let mut count = [0; 4];
        read_at(index, &mut count, counts + 4 * u64::from(byte)).map(|()| u64::from(u32::from_be_bytes(count)))
    };
    let Some(&first) = id.first() else { return Ok(false) };
    let (mut start, mut end) = (first.checked_sub(1).map_or(Ok(0), count_up_to)?, count_up_to(first)?);
    while start < end {
        let middle = u64::midpoint(start, end);
        read_at(index, &mut found, ids + middle * stride)?;
        match found[..].cmp(id) {
            Ordering::Less => start = middle + 1,
            Ordering::Equal => return Ok(true),
            Ordering::Greater => end = middle,
        }
    }
    Ok(false)
}

fn read_at(source: &Opened, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    io::Read::read_exact(&mut &source.read_at(offset, buffer.len())?[..], buffer)
}
