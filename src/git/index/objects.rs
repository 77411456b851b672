//! Lists the object ids in an index: in its entries, its cache tree and its resolve-undo extension.

use std::collections::HashMap;
use std::io;

use super::format::{Entry, damaged, is_set, parse, with_either_id_size};

const SUBMODULE: u32 = 0o160_000;
const DIRECTORY: u32 = 0o040_000;

/// Maps each id to whether it is a sparse-directory entry. A submodule's commit is in another repository, so it is left
/// out. `read` returns the contents of a file beside the index.
pub fn objects(index: &[u8], read: impl Fn(&str) -> Option<Vec<u8>>) -> io::Result<HashMap<Vec<u8>, bool>> {
    with_either_id_size(|id_size| {
        let mut ids = HashMap::new();
        let mut add = |entry: &Entry| {
            if entry.mode() != SUBMODULE && !entry.is_intent_to_add() {
                *ids.entry(entry.id().to_vec()).or_default() |= entry.mode() == DIRECTORY;
            }
        };
        let parsed = parse(index, index.len() as u64, id_size, |entry, _| add(entry))?;
        if let Some(split) = &parsed.split {
            let shared = read(&split.file).ok_or_else(damaged)?;
            parse(&shared[..], shared.len() as u64, id_size, |entry, _| {
                if !is_set(&split.deleted, entry.position) && !is_set(&split.replaced, entry.position) {
                    add(entry);
                }
            })?;
        }
        let extensions = index.get(parsed.end.offset as usize..index.len().saturating_sub(id_size));
        for id in extensions.and_then(|bytes| in_extensions(bytes, id_size)).unwrap_or_default() {
            ids.entry(id.to_vec()).or_default();
        }
        Ok(ids)
    })
}

/// The name of the file that holds most entries of `index`, if it is split.
pub fn shared_file(index: &[u8]) -> Option<String> {
    let parsed = with_either_id_size(|id_size| parse(index, index.len() as u64, id_size, |_, _| {}));
    parsed.ok()?.split.map(|split| split.file)
}

fn in_extensions(mut input: &[u8], id_size: usize) -> Option<Vec<&[u8]>> {
    let mut ids = Vec::new();
    while let Some(header) = input.split_off(..8) {
        let (signature, size) = header.split_last_chunk()?;
        let mut body = input.split_off(..u32::from_be_bytes(*size) as usize)?;
        while matches!(signature, b"TREE" | b"REUC") && !body.is_empty() {
            let _path = until(&mut body, 0)?;
            if signature == b"TREE" {
                // A negative count of entries marks a tree that is out of date, and has no id.
                if !until(&mut body, b'\n')?.starts_with(b"-") {
                    ids.push(body.split_off(..id_size)?);
                }
                continue;
            }
            let modes = [until(&mut body, 0)?, until(&mut body, 0)?, until(&mut body, 0)?];
            for mode in modes.into_iter().filter(|mode| *mode != b"0") {
                ids.extend(Some(body.split_off(..id_size)?).filter(|_| mode != b"160000"));
            }
        }
    }
    Some(ids)
}

fn until<'a>(input: &mut &'a [u8], end: u8) -> Option<&'a [u8]> {
    let length = input.iter().position(|&byte| byte == end)?;
    input.split_off(..=length)?.get(..length)
}
