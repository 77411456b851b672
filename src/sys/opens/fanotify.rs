//! Reports the files that are opened in chosen directories, by their file handles. It needs no privileges.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::errno::Errno;

/// The size of `fanotify_event_metadata`, and the offset of the mask in it.
const METADATA: usize = 24;
const MASK: usize = 8;
/// In the record that follows the metadata, the handle's own bytes come after a header, the fsid, a length and a type.
const HANDLE: usize = METADATA + 4 + 8 + 4 + 4;

pub fn init() -> nix::Result<OwnedFd> {
    let flags = libc::FAN_CLASS_NOTIF | libc::FAN_CLOEXEC | libc::FAN_NONBLOCK | libc::FAN_REPORT_FID;
    // SAFETY: no memory is involved.
    let fd = Errno::result(unsafe { libc::fanotify_init(flags, 0) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Reports opens of the files in the directory at `path` beneath `top`, until the kernel evicts that directory's inode.
/// It does not allocate.
pub fn mark_dir(group: BorrowedFd<'_>, top: BorrowedFd<'_>, path: &CStr) -> nix::Result<()> {
    let flags = libc::FAN_MARK_ADD | libc::FAN_MARK_EVICTABLE | libc::FAN_MARK_ONLYDIR | libc::FAN_MARK_DONT_FOLLOW;
    let mask = libc::FAN_OPEN | libc::FAN_EVENT_ON_CHILD;
    // SAFETY: `path` is a valid string for the length of the call.
    Errno::result(unsafe { libc::fanotify_mark(group.as_raw_fd(), flags, mask, top.as_raw_fd(), path.as_ptr()) })
        .map(drop)
}

/// Empties the queue. Calls `visit` with the handle of each opened file, or with `None` where events were lost.
pub fn drain(group: BorrowedFd<'_>, mut visit: impl FnMut(Option<&[u8]>)) {
    let mut buffer = [0; 16 << 10];
    loop {
        let mut events = match rustix::io::retry_on_intr(|| rustix::io::read(group, &mut buffer)) {
            Ok(length @ 1..) => &buffer[..length],
            Err(rustix::io::Errno::AGAIN) => return,
            _ => return visit(None),
        };
        while let Some(length) = events.first_chunk().map(|length| u32::from_ne_bytes(*length) as usize) {
            let Some((event, later)) = events.split_at_checked(length.max(METADATA)) else { return visit(None) };
            let mask = event[MASK..].first_chunk().map_or(0, |mask| u64::from_ne_bytes(*mask));
            visit(event.get(HANDLE..).filter(|_| mask & libc::FAN_OPEN != 0));
            events = later;
        }
    }
}
