//! Whether an object that the attempt relies on has been pruned outside.
//!
//! Where git would write an object that exists already, it only renews the file's times, to keep it from being pruned.
//! Inside an attempt, those times reach no other git. The index format is that of gitformat-pack(5), version 2.

use std::cmp::Ordering;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::change::RelPath;
use crate::sys::dir::Dir;

const HEADER: &[u8; 8] = b"\xfftOc\0\0\0\x02";
/// After the header come 256 running counts, and then the sorted ids.
const IDS: u64 = 8 + 256 * 4;

/// Whether the file `name` in `objects/pack` is a pack or describes one. Git goes by the ending alone: `git maintenance`
/// writes `loose-*.pack`, and `git pack-objects` takes any prefix.
pub fn is_part_of_a_pack(name: &[u8]) -> bool {
    [".pack", ".idx", ".rev", ".bitmap", ".promisor", ".mtimes"].iter().any(|ending| name.ends_with(ending.as_bytes()))
}

/// Whether `path` names a loose object that is gone, and that no pack beside it holds.
pub fn is_lost(tree: &Dir, path: &RelPath) -> bool {
    let Some((objects, id)) = loose_object(path).filter(|_| matches!(tree.stat(path), Ok(None))) else { return false };
    let packs = objects.join(b"pack");
    let names = tree.list(&packs).unwrap_or_default();
    let mut indexes = names.iter().filter(|name| name.ends_with(b".idx"));
    !indexes.any(|name| tree.file(&packs.join(name)).and_then(|index| holds(&index, &id)).unwrap_or(false))
}

/// The object directory and the id.
fn loose_object(path: &RelPath) -> Option<(RelPath, Vec<u8>)> {
    let (fan, rest) = path.split()?;
    let digits = [fan.name(), rest].concat();
    let id = digits.chunks(2).map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok());
    Some((fan.parent()?, id.collect::<Option<_>>()?))
}

fn holds(index: &File, id: &[u8]) -> io::Result<bool> {
    let (mut header, mut count, mut found) = ([0; 8], [0; 4], vec![0; id.len()]);
    index.read_exact_at(&mut header, 0)?;
    index.read_exact_at(&mut count, IDS - 4)?;
    let (mut start, mut end) = (0, if header == *HEADER { u64::from(u32::from_be_bytes(count)) } else { 0 });
    while start < end {
        let middle = u64::midpoint(start, end);
        index.read_exact_at(&mut found, IDS + middle * id.len() as u64)?;
        match found[..].cmp(id) {
            Ordering::Less => start = middle + 1,
            Ordering::Equal => return Ok(true),
            Ordering::Greater => end = middle,
        }
    }
    Ok(false)
}
