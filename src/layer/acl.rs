//! POSIX access control lists (ACLs), which are stored as extended attributes. The layer keeps and copies them. It does
//! not enforce them, and new files do not inherit them.
//!
//! Three entries of an ACL mirror the permission bits of the mode, so a change to one must update the other.

use crate::sys::xattr::Xattrs;

pub const ACCESS: &[u8] = b"system.posix_acl_access";

/// An ACL is a version number followed by entries. Each entry has a tag, permissions and an id, all little-endian.
const HEADER: usize = 4;
const ENTRY: usize = 8;
const PERMISSIONS: usize = 2;
const OWNER: u8 = 0x01;
const GROUP: u8 = 0x04;
const MASK: u8 = 0x10;
const OTHERS: u8 = 0x20;

/// Updates the ACL in `xattrs`, if there is one, to match `mode`.
pub fn follow_mode(xattrs: &mut Xattrs, mode: u32) {
    let Some(list) = xattrs.get_mut(ACCESS) else { return };
    for (at, shift) in mode_entries(list) {
        list[at] = (mode >> shift & 0o7) as u8;
    }
}

/// Returns `mode` with its permission bits taken from the ACL `list`.
pub fn mode_under(list: &[u8], mode: u32) -> u32 {
    mode_entries(list).fold(mode, |mode, (at, shift)| mode & !(0o7 << shift) | u32::from(list[at] & 0o7) << shift)
}

/// Whether the ACL `list` can be expressed by permission bits alone.
pub fn is_minimal(list: &[u8]) -> bool {
    find(list, MASK).is_none()
}

/// Returns, for owner, group and others, the offset of the permissions in `list` and their shift in a mode.
fn mode_entries(list: &[u8]) -> impl Iterator<Item = (usize, u32)> + use<> {
    let entries = [(find(list, OWNER), 6), (find(list, MASK).or(find(list, GROUP)), 3), (find(list, OTHERS), 0)];
    entries.into_iter().filter_map(|(at, shift)| Some((at?, shift)))
}

fn find(list: &[u8], tag: u8) -> Option<usize> {
    let index = list.get(HEADER..)?.chunks_exact(ENTRY).position(|entry| entry[0] == tag)?;
    Some(HEADER + index * ENTRY + PERMISSIONS)
}
