//! The checksum of a file's bytes: the wrapping sum of a hash of each block and its position.
//!
//! Because it is a sum, an edit updates it by reading only the blocks that changed. A block of zeros adds nothing, so
//! holes are never read. It detects damage, and is not cryptographic.

use std::{fmt, io};

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// The size of a block. Only a file's last block is shorter.
pub const BLOCK: u64 = 4096;
/// The checksum of a version that is known to be damaged. In practice no bytes have it.
pub const OF_DAMAGE: u64 = u64::MAX;

/// What `bytes` add to a checksum. They are whole blocks, and start at `offset` in their file.
pub fn of_blocks(offset: u64, bytes: &[u8]) -> u64 {
    static ZEROS: [u8; BLOCK as usize] = [0; BLOCK as usize];
    let blocks = bytes.chunks(BLOCK as usize).zip(offset / BLOCK..);
    blocks
        .filter(|(block, _)| **block != ZEROS[..block.len()])
        .fold(0, |sum, (block, index)| sum.wrapping_add(xxh3_64_with_seed(&xxh3_64(block).to_le_bytes(), index)))
}

#[derive(Debug)]
struct Damage;

impl fmt::Display for Damage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("its stored bytes are missing, truncated or altered")
    }
}

impl std::error::Error for Damage {}

/// The error for stored bytes that are not the ones that were stored.
pub fn damage() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, Damage)
}

/// Whether `error` is [`damage`], with or without a path added to it.
pub fn is_damage(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::InvalidData && error.raw_os_error().is_none()
}
