//! Reading the refs of one reftable file, versions 1 and 2. Logs and indexes are passed over.

use super::refs::Table;
use crate::git::index::{hex, varint};

/// Applies the table `bytes` to `refs`, which holds the older tables' refs. `None` if it is damaged.
pub fn apply(bytes: &[u8], refs: &mut Table) -> Option<()> {
    let (header, id_size) = match bytes.strip_prefix(b"REFT")?.first()? {
        1 => (24, 20),
        2 => (28, if bytes.get(24..28)? == b"s256" { 32 } else { 20 }),
        _ => return None,
    };
    // The first block's length counts the file's header.
    let (mut start, mut at) = (0, header);
    while let [b'r', high, middle, low] = *bytes.get(at..at + 4)? {
        let end = start + u32::from_be_bytes([0, high, middle, low]) as usize;
        let (records, restarts) = bytes.get(at + 4..end)?.split_last_chunk()?;
        let length = records.len().checked_sub(3 * usize::from(u16::from_be_bytes(*restarts)))?;
        block(&records[..length], id_size, refs)?;
        start = end + bytes[end..].iter().take_while(|&&byte| byte == 0).count();
        at = start;
    }
    Some(())
}

fn block(mut input: &[u8], id_size: usize, refs: &mut Table) -> Option<()> {
    let mut name = Vec::new();
    while !input.is_empty() {
        let (shared, length_and_type) = (varint(&mut input).ok()?, varint(&mut input).ok()?);
        name.truncate(shared);
        name.extend(input.split_off(..length_and_type >> 3)?);
        let _update = varint(&mut input).ok()?;
        match length_and_type & 7 {
            0 => refs.remove(&name),
            ids @ (1 | 2) => refs.insert(name.clone(), hex(&input.split_off(..ids * id_size)?[..id_size]).into()),
            3 => {
                let length = varint(&mut input).ok()?;
                refs.insert(name.clone(), [b"ref: ", input.split_off(..length)?].concat())
            }
            _ => return None,
        };
    }
    Some(())
}
