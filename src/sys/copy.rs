//! Copying and comparing file contents.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use rustix::fs::SeekFrom;
use rustix::io::Errno;

const CHUNK: u64 = 256 * 1024;

/// Fills the empty file `to` with the first `length` bytes of `from`: by reflink where possible, and keeping holes.
pub fn copy_contents(from: &File, to: &File, length: u64) -> io::Result<()> {
    if rustix::fs::ioctl_ficlone(to, from).is_err() {
        let mut offset = 0;
        while let Some((start, end)) = next_data(from, offset, length)? {
            copy_range(from, to, start, end)?;
            offset = end;
        }
    }
    to.set_len(length)
}

/// The next stretch of `file` between `offset` and `length` that is not a hole.
pub fn next_data(file: &File, offset: u64, length: u64) -> io::Result<Option<(u64, u64)>> {
    let (start, end) = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
        Ok(start) => (start, rustix::fs::seek(file, SeekFrom::Hole(start))?.min(length)),
        Err(Errno::NXIO) => return Ok(None),
        Err(Errno::INVAL | Errno::OPNOTSUPP) => (offset, length),
        Err(error) => return Err(error.into()),
    };
    Ok((start < end).then_some((start, end)))
}

fn copy_range(from: &File, to: &File, mut offset: u64, end: u64) -> io::Result<()> {
    while offset < end {
        let (mut source, mut target) = (offset, offset);
        let wanted = (end - offset).min(1 << 30) as usize;
        match rustix::fs::copy_file_range(from, Some(&mut source), to, Some(&mut target), wanted) {
            Ok(copied) if copied > 0 => offset += copied as u64,
            // Filesystems decline this call with many different errors. A real I/O error recurs in the plain copy
            // below.
            _ => break,
        }
    }
    while offset < end {
        let mut buffer = vec![0; (end - offset).min(CHUNK) as usize];
        from.read_exact_at(&mut buffer, offset)?;
        to.write_all_at(&buffer, offset)?;
        offset += buffer.len() as u64;
    }
    Ok(())
}

/// Up to `length` bytes at `offset`; fewer only at the end of the file.
pub fn read_range(file: &File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(length);
    while bytes.len() < length {
        let at = offset + bytes.len() as u64;
        match rustix::io::pread(file, rustix::buffer::spare_capacity(&mut bytes), at) {
            Ok(0) => break,
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    bytes.truncate(length);
    Ok(bytes)
}

/// Whether two files hold the same bytes. Stretches that are holes in both are not read.
pub fn same_contents(one: &File, other: &File) -> io::Result<bool> {
    let length = one.metadata()?.len();
    if other.metadata()?.len() != length {
        return Ok(false);
    }
    let mut offset = 0;
    loop {
        let data = [next_data(one, offset, length)?, next_data(other, offset, length)?];
        let Some((start, end)) = data.into_iter().flatten().min() else { return Ok(true) };
        for at in (start..end).step_by(CHUNK as usize) {
            let wanted = (end - at).min(CHUNK) as usize;
            if read_range(one, at, wanted)? != read_range(other, at, wanted)? {
                return Ok(false);
            }
        }
        offset = end;
    }
}

/// Starts writing `file` to disk without waiting, so that a later sync has less to wait for.
pub fn start_writeback(file: &File) {
    // SAFETY: the descriptor is open, and the call takes only integers.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}
