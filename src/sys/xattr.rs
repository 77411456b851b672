//! Reading extended attributes, and the inode flags that `chattr` sets.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::fs::IFlags;
use rustix::io::Errno;

use super::dir::{Dir, path_of};

/// Extended attributes by name.
pub type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

/// The default ACL, which new entries of a directory inherit.
pub const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";

pub fn has_default_acl(dir: impl AsFd) -> bool {
    rustix::fs::getxattr(path_of(dir.as_fd()), DEFAULT_ACL, &mut [0u8; 0]).is_ok()
}

/// Whether `file` is known to have no attribute. This is several times quicker than [`read_all`].
pub fn has_none(file: &File) -> bool {
    matches!(rustix::fs::flistxattr(file, &mut [0u8; 1]), Ok(0) | Err(Errno::OPNOTSUPP))
}

/// Every attribute of `node` that we may read. `node` may be an `O_PATH` descriptor.
pub fn read_all(node: impl AsFd) -> io::Result<Xattrs> {
    let path = path_of(node.as_fd());
    let names = match fetch(|buffer| rustix::fs::listxattr(&path, buffer)) {
        Err(Errno::OPNOTSUPP) => Vec::new(),
        names => names?,
    };
    let mut all = Xattrs::new();
    for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        match fetch(|buffer| rustix::fs::getxattr(&path, name, buffer)) {
            Ok(value) => drop(all.insert(name.to_vec(), value)),
            Err(Errno::NODATA | Errno::ACCESS | Errno::PERM | Errno::OPNOTSUPP) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(all)
}

/// Reads a value with `call`: first into a small buffer, then if need be into one of the kernel's maximum size.
fn fetch(call: impl Fn(&mut [u8]) -> Result<usize, Errno>) -> Result<Vec<u8>, Errno> {
    let with_room = |room| {
        let mut buffer = vec![0; room];
        call(&mut buffer).map(|length| buffer[..length].to_vec())
    };
    match with_room(1024) {
        Err(Errno::RANGE) => with_room(64 * 1024),
        fetched => fetched,
    }
}

/// The flags that forbid renaming or replacing a node: `chattr +i` and `+a`.
pub const PROTECTING_FLAGS: u32 = IFlags::IMMUTABLE.bits() | IFlags::APPEND.bits();
/// The flags that are a user's choice, as opposed to a filesystem's own: `chattr +sucSdAmjtDTCxF`.
pub const CHOSEN_FLAGS: u32 = 0x0000_00cf | 0x0000_0400 | 0x0003_c000 | 0x0080_0000 | 0x0200_0000 | 0x4000_0000;
const ENCRYPTED: u32 = 0x800;

/// The inode flags of an open file or directory. A filesystem that has no such thing gives none.
pub fn flags(file: impl AsFd) -> u32 {
    rustix::fs::ioctl_getflags(file).map_or(0, |flags| flags.bits())
}

/// Gives `file` exactly these of the [`CHOSEN_FLAGS`].
pub fn set_flags(file: impl AsFd, chosen: u32) -> io::Result<()> {
    let all = flags(&file) & !CHOSEN_FLAGS | chosen & CHOSEN_FLAGS;
    Ok(rustix::fs::ioctl_setflags(file, IFlags::from_bits_retain(all))?)
}

/// A hash of the quota project and encryption policy that a directory imposes on its entries, or 0 for neither. A
/// rename between directories that differ in these fails with `EXDEV`, even within a mount.
pub fn policy_of(root: &Dir, path: &[u8]) -> u64 {
    const GET_FSXATTR: libc::Ioctl = libc::_IOR::<[u32; 7]>(b'X' as u32, 31);
    const GET_ENCRYPTION_POLICY: libc::Ioctl = libc::_IOWR::<[u8; 9]>(b'f' as u32, 22);
    let Ok(dir) = root.file(path) else { return 0 };
    let (flags, mut identity) = (flags(&dir), Vec::new());
    if flags & IFlags::PROJECT_INHERIT.bits() != 0 {
        let mut fsxattr = [0u32; 7];
        // SAFETY: the descriptor is open, and the kernel writes one `struct fsxattr`, which is these 28 bytes.
        unsafe { libc::ioctl(dir.as_raw_fd(), GET_FSXATTR, fsxattr.as_mut_ptr()) };
        let [_, _, _, project, ..] = fsxattr;
        identity.extend(project.to_le_bytes());
    }
    if flags & ENCRYPTED != 0 {
        let mut policy = [24u64, 0, 0, 0];
        // SAFETY: the descriptor is open. The first word says how many bytes follow it, and the kernel writes no more.
        unsafe { libc::ioctl(dir.as_raw_fd(), GET_ENCRYPTION_POLICY, policy.as_mut_ptr()) };
        identity.extend(policy.iter().flat_map(|word| word.to_le_bytes()));
    }
    if identity.is_empty() { 0 } else { xxhash_rust::xxh3::xxh3_64(&identity) }
}
