//! The sandbox's system calls that rustix lacks. None allocates, so a forked child may call them.

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use rustix::mount::MountAttrFlags;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

/// Sets `attributes` on a mount and on all that is mounted beneath it, and stops mounts from propagating to them.
pub fn restrict_mounts(mount: BorrowedFd<'_>, attributes: MountAttrFlags) -> nix::Result<()> {
    // The kernel's `struct mount_attr`: what to set, what to clear, the propagation, and a user namespace.
    let request: [u64; 4] = [attributes.bits().into(), 0, libc::MS_PRIVATE as _, 0];
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    // SAFETY: the kernel only reads the path and the request, whose size it is told.
    let result = unsafe {
        let size = size_of_val(&request);
        libc::syscall(libc::SYS_mount_setattr, mount.as_raw_fd(), c"".as_ptr(), flags, request.as_ptr(), size)
    };
    Errno::result(result).map(drop)
}

/// Checks that Landlock is available, by asking the kernel for its version.
pub fn probe_landlock() -> nix::Result<()> {
    const VERSION: u32 = 1;
    let nothing = std::ptr::null::<u8>();
    // SAFETY: with this flag the call reads no ruleset, and makes no descriptor.
    Errno::result(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, nothing, 0usize, VERSION) }).map(drop)
}

/// Subjects this thread, and all that it starts, to a Landlock ruleset.
pub fn enforce_ruleset(ruleset: BorrowedFd<'_>) -> nix::Result<()> {
    // SAFETY: the call takes no pointer.
    Errno::result(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0u32) }).map(drop)
}

/// Brings up the loopback interface of this network namespace.
pub fn bring_up_loopback() -> nix::Result<()> {
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
        .map_err(|errno| Errno::from_raw(errno.raw_os_error()))?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name.iter_mut().zip(b"lo").for_each(|(slot, &letter)| *slot = letter as libc::c_char);
    let request = libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ } };
    // SAFETY: this request reads one `ifreq`, of which it uses the name and the flags.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) }).map(drop)
}
