//! The envelope of every stored file: eight bytes of magic, the format version, a postcard body, and an XXH3 checksum
//! of all that. Numbers in the envelope are little-endian.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::error::{Context, Error, Result};

/// The version that is written. Bodies have only gained enum variants since version 1, so that is read in the same way.
pub const VERSION: u32 = 2;

/// Says what a file holds, so that one kind is never read as another.
pub type Magic = [u8; 8];

/// Writes `value` as it is encoded, never holding the whole in memory.
pub fn write(out: impl Write, magic: &Magic, value: &impl Serialize) -> io::Result<()> {
    let mut buffered = BufWriter::with_capacity(128 * 1024, ChecksumWriter { out, sum: Xxh3::new(), failure: None });
    buffered.write_all(magic)?;
    buffered.write_all(&VERSION.to_le_bytes())?;
    if let Err(error) = postcard::to_io(value, &mut buffered) {
        return Err(buffered.get_mut().failure.take().unwrap_or_else(|| io::Error::other(error)));
    }
    buffered.flush()?;
    let ChecksumWriter { out, sum, .. } = buffered.get_mut();
    out.write_all(&sum.digest().to_le_bytes())
}

/// Reads the file at `path`; `None` if there is none.
pub fn read<T: DeserializeOwned>(path: &Path, magic: &Magic) -> Result<Option<T>> {
    let bytes = match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => bytes.context(|| format!("cannot read {}", path.display()))?,
    };
    let parts = bytes.split_last_chunk().and_then(|(summed, sum)| {
        let (version, body) = summed.strip_prefix(magic)?.split_first_chunk()?;
        Some((u32::from_le_bytes(*version), body, xxh3_64(summed) == u64::from_le_bytes(*sum)))
    });
    let (version, body, is_whole) = parts.ok_or_else(|| damaged(path, "it does not begin as such a file does"))?;
    check_version(path, version)?;
    if !is_whole {
        return Err(damaged(path, "its checksum is wrong"));
    }
    match postcard::take_from_bytes(body) {
        Ok((value, [])) => Ok(Some(value)),
        Ok(_) => Err(damaged(path, "it goes on past its end")),
        Err(error) => Err(damaged(path, &error).with_source(error)),
    }
}

/// Fails unless the file at `path`, which has this `version`, can be read.
pub fn check_version(path: &Path, version: u32) -> Result<()> {
    match version {
        0 => Err(damaged(path, "its version is wrong")),
        1..=VERSION => Ok(()),
        _ => Err(Error::failed(format!(
            "{} has format {version}, and this overlay-run reads formats up to {VERSION}. It was left in place",
            path.display()
        ))
        .with_hint("use the newer overlay-run that wrote it")),
    }
}

/// The error for a stored file that is corrupt or invalid.
pub fn damaged(path: &Path, why: impl Display) -> Error {
    Error::failed(format!("{} is damaged: {why}. It was left in place", path.display())).with_hint(format!(
        "copy out what you need from {}, then move that folder away",
        path.parent().unwrap_or(path).display()
    ))
}

struct ChecksumWriter<W> {
    out: W,
    sum: Xxh3,
    /// postcard reports every failure to write as a full buffer, so the real one is kept here.
    failure: Option<io::Error>,
}

impl<W: Write> Write for ChecksumWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Err(error) = self.out.write_all(bytes) {
            self.failure = error.raw_os_error().map(io::Error::from_raw_os_error);
            return Err(error);
        }
        self.sum.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
