//! Reads resource limits. Nothing here allocates, so a forked child may call it.

use nix::errno::Errno;
use rustix::process::Resource;

/// The soft and the hard limit on `resource`.
///
/// rustix's `getrlimit` assumes that the call cannot fail, but an outer seccomp filter can refuse it.
pub fn get(resource: Resource) -> nix::Result<(u64, u64)> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the kernel writes one `rlimit`, and `limit` is one.
    Errno::result(unsafe { libc::getrlimit(resource as _, &mut limit) })?;
    Ok((limit.rlim_cur as _, limit.rlim_max as _))
}
