//! POSIX access lists, which are held as extended attributes. They are kept and copied, but not enforced or inherited.
//!
//! Three entries of a node's list are its permission bits by another name, so a change to either moves the other.

use crate::sys::xattr::Xattrs;

pub const ACCESS: &[u8] = b"system.posix_acl_access";

/// A list is a version, then entries of a tag, permissions and an id, all little-endian.
const HEADER: usize = 4;
const ENTRY: usize = 8;
const PERMISSIONS: usize = 2;
const OWNER: u8 = 0x01;
const GROUP: u8 = 0x04;
const MASK: u8 = 0x10;
const OTHERS: u8 = 0x20;

/// Brings the list among `xattrs`, if there is one, into line with `mode`.
pub fn follow_mode(xattrs: &mut Xattrs, mode: u32) {
    let Some(list) = xattrs.get_mut(ACCESS) else { return };
    for (at, shift) in mode_entries(list) {
        list[at] = (mode >> shift & 0o7) as u8;
    }
}

/// `mode`, with the permission bits that `list` stands for.
pub fn mode_under(list: &[u8], mode: u32) -> u32 {
    mode_entries(list).fold(mode, |mode, (at, shift)| mode & !(0o7 << shift) | u32::from(list[at] & 0o7) << shift)
}

/// Whether `list` says no more than a mode can.
pub fn is_minimal(list: &[u8]) -> bool {
    find(list, MASK).is_none()
}

/// Where `list` has the permissions of owner, group and others, and how far up each lies in a mode.
fn mode_entries(list: &[u8]) -> impl Iterator<Item = (usize, u32)> + use<> {
    let entries = [(find(list, OWNER), 6), (find(list, MASK).or(find(list, GROUP)), 3), (find(list, OTHERS), 0)];
    entries.into_iter().filter_map(|(at, shift)| Some((at?, shift)))
}

fn find(list: &[u8], tag: u8) -> Option<usize> {
    let index = list.get(HEADER..)?.chunks_exact(ENTRY).position(|entry| entry[0] == tag)?;
    Some(HEADER + index * ENTRY + PERMISSIONS)
}
