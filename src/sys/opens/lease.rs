//! Finding out whether any process has a file open for writing.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

const F_SETSIG: libc::c_int = 10;

/// NFS, CIFS, SMB2, 9p and Ceph, which refuse a lease for reasons of their own.
const REMOTE: [u32; 5] = [0x6969, 0xff53_4d42, 0xfe53_4d42, 0x0102_1997, 0x00c3_6400];

/// Whether the kernel refuses a read lease on `file`, as it does while there is a writer or a writable mapping.
/// False wherever it cannot tell. `file` must be open for reading only.
pub fn has_writer(file: &File) -> bool {
    let control = |command, argument: libc::c_int| {
        // SAFETY: the descriptor is open, and both commands used here take an integer and touch no memory.
        match unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    };
    // Breaking a lease signals its holder. The default, SIGIO, would end the process; SIGURG is ignored.
    match control(F_SETSIG, libc::SIGURG).and_then(|()| control(libc::F_SETLEASE, libc::F_RDLCK)) {
        Ok(()) => {
            // Closing the file would release the lease too, but not while a forked child shares the descriptor.
            let _ = control(libc::F_SETLEASE, libc::F_UNLCK);
            false
        }
        Err(error) => {
            error.kind() == io::ErrorKind::WouldBlock
                && rustix::fs::fstatfs(file).is_ok_and(|found| !REMOTE.contains(&(found.f_type as u32)))
        }
    }
}
