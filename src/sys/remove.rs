//! Removing a directory of our own, with everything in it.

use std::io;

use rustix::fs::{AtFlags, Mode};
use rustix::io::Errno;

use super::dir::{Dir, path_of};
use super::stat::{Kind, Stat};
use super::threads::spread;

/// Removes the entry `name` of `parent`, if there is one. Read-only directories are no obstacle. Follows no symlink,
/// enters no other mount, and holds a fixed number of descriptors however deep it goes.
pub fn remove_all(parent: &Dir, name: &[u8]) -> io::Result<()> {
    if unlink(parent, name)? {
        return Ok(());
    }
    let mount = Stat::of(parent)?.mount;
    let mut found = vec![name.to_vec()];
    let mut next = 0;
    while let Some(path) = found.get(next).cloned() {
        next += 1;
        let dir = parent.dir(&path)?;
        let stat = Stat::of(&dir)?;
        if stat.mount != mount {
            return Err(Errno::BUSY.into());
        }
        if stat.kind() == Kind::Dir && stat.mode & 0o700 != 0o700 {
            // If this is refused, so is the unlinking below, with the better message.
            let _ = rustix::fs::chmod(path_of(&dir), Mode::RWXU);
        }
        let mut entries = dir.list(b"")?;
        // This order removes numbered files in the order in which they were made, which is also inode order.
        entries.sort_unstable_by(|one, other| (one.len(), one).cmp(&(other.len(), other)));
        for (entry, unlinked) in entries.iter().zip(spread(&entries, |entry| unlink(&dir, entry))) {
            if !unlinked? {
                found.push([&path[..], b"/", entry].concat());
            }
        }
    }
    for path in found.iter().rev() {
        let cut = path.iter().rposition(|&byte| byte == b'/');
        let (above, last) = cut.map_or((&[][..], &path[..]), |cut| (&path[..cut], &path[cut + 1..]));
        rustix::fs::unlinkat(parent.dir(above)?, last, AtFlags::REMOVEDIR)?;
    }
    Ok(())
}

/// Returns false, having done nothing, for a directory.
fn unlink(dir: &Dir, name: &[u8]) -> io::Result<bool> {
    match rustix::fs::unlinkat(dir, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(true),
        Err(Errno::ISDIR) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
