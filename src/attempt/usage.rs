//! Measures what an attempt holds before it is mounted, which counts against its size limit.

use std::collections::HashSet;
use std::io;
use std::os::unix::fs::MetadataExt;

use crate::change::{Body, ChangeSet, Known};
use crate::store::AttemptLock;

/// The room that the attempt's runs take on disk: their records, and every version of every file. Holes and space
/// that is only reserved do not count.
pub fn on_disk(attempt_lock: &AttemptLock) -> io::Result<u64> {
    let mut total = 0;
    for entry in attempt_lock.folder().read_dir()? {
        let found = entry?.metadata()?;
        total += if found.is_file() { found.len().min(found.blocks() * 512) } else { 0 };
    }
    let contents = attempt_lock.contents();
    for name in contents.list(b"")? {
        total += contents.stat(&name)?.map_or(0, |found| found.size.min(found.blocks * 512));
    }
    Ok(total)
}

/// The lengths of the files and saved bases in `changes`. A file with several names counts once.
pub fn in_changes(changes: &ChangeSet) -> u64 {
    let mut total = 0u64;
    for changes in &changes.roots {
        let mut links = HashSet::new();
        let nodes = changes.after.values().filter(|node| node.link.is_none_or(|link| links.insert(link)));
        let files = nodes.map(|node| if let Body::File { size, .. } = node.body { size } else { 0 });
        let bases = changes.before.values().filter(|base| matches!(base.known, Known::Bytes(_)));
        total = files.chain(bases.map(|base| base.version.size)).fold(total, u64::saturating_add);
    }
    total
}
