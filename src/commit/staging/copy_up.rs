//! Makes overlayfs copy up the hard-linked files that a commit will rename, before the journal records their inodes.
//!
//! A file from a lower layer keeps its inode number when it is copied up, unless it has other names.

use std::io;

use crate::change::Version;
use crate::commit::conflicts::ctimes::Ctimes;
use crate::commit::disk::Writer;
use crate::commit::disk::errors::at;
use crate::commit::disk::metadata::{Attr, SET_ID};
use crate::commit::resolved::ResolvedRoot;
use crate::commit::resolved::directory_moves::is_on_overlayfs;
use crate::store::Store;
use crate::sys::stat::{Kind, Time};

/// Returns whether any file was copied up. If so, the roots must be resolved again. The new ctimes are recorded, so
/// they cause no conflict.
pub fn linked_files(
    writer: &Writer,
    store: &Store,
    resolved_roots: &[ResolvedRoot],
    ctimes: &Ctimes,
) -> io::Result<bool> {
    let (us, mut touched) = (rustix::process::geteuid(), Vec::new());
    let outcome = resolved_roots.iter().try_for_each(|resolved| {
        let linked = resolved.before.iter().filter(|(_, stat)| stat.kind() != Kind::Dir && stat.nlink > 1);
        let mut mounts = std::collections::HashMap::new();
        for (path, stat) in linked.filter(|(path, _)| !resolved.stays(path)) {
            let look = || resolved.dir.dir(&path.parent().unwrap_or_default()).is_ok_and(|dir| is_on_overlayfs(&dir));
            if !*mounts.entry(stat.mount).or_insert_with(look) {
                continue;
            }
            // Both calls change only the ctime. Only the second is allowed to every user, but it clears set-id bits.
            let no_change = match us.is_root() || us.as_raw() == stat.uid {
                true => Attr::Times { atime: stat.atime, mtime: Time { seconds: 0, nanos: libc::UTIME_OMIT as u32 } },
                false if stat.mode & SET_ID == 0 => Attr::Owner { uid: u32::MAX, gid: u32::MAX },
                false => continue,
            };
            writer.set(resolved.dir.node(path).map_err(at(path))?, &no_change).map_err(at(path))?;
            touched.push((resolved, path, stat));
        }
        io::Result::Ok(())
    });
    let moved = touched.iter().filter_map(|(resolved, path, was)| {
        let found = resolved.dir.stat(path).ok()??;
        let is_same = Version { ino: found.ino, ..Version::from(*was) }.matches_but_for_ctime(&found);
        is_same.then(|| (found, ctimes.original(was).ctime))
    });
    outcome.and(Ctimes::record(store, writer, &Vec::from_iter(moved))).map(|()| !touched.is_empty())
}
