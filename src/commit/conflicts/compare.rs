//! Compares nodes on disk with their expected versions and contents, and finds files that are open for writing.

use std::fs::File;
use std::io;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use crate::change::{Base, Body, Content, Known, Node, Opened, RelPath, Version, absent_is_damage, digest};
use crate::commit::disk::Entry;
use crate::commit::disk::metadata::is_stored_as;
use crate::sys::dir::{Dir, is_absent};
use crate::sys::opens::lease;
use crate::sys::stat::{Kind, Stat};

/// The largest file that an undo record recognises by its bytes.
pub const DIGEST_LIMIT: u64 = 1 << 20;
const WRITER_TIMEOUT: Duration = Duration::from_millis(50);

/// Whether the node at `at`, whose status is `found`, is `base` or is known to have the same contents.
pub fn is_base(at: Entry, found: &Stat, base: &Base, contents: &Dir) -> io::Result<bool> {
    let version = &base.version;
    // With coarse timestamps, two writes within one tick give the same version. So compare the bytes if they are known.
    let by_bytes = is_coarse(found) && matches!(base.known, Known::Bytes(_) | Known::Digest(_));
    if version.matches(found) && !by_bytes {
        return Ok(true);
    }
    if version.kind() == Kind::Dir {
        return Ok(found.kind() == Kind::Dir && base.known == Known::Stamp);
    }
    if (found.mode, found.size) != (version.mode, version.size) {
        return Ok(false);
    }
    Ok(match (&base.known, bytes_of(at, found)?) {
        (Known::Stamp, _) | (Known::Digest(_), None) => is_stored_as(version.mtime, found.mtime),
        (Known::Bytes(content), Some(bytes)) => content.open(contents).map_err(absent_is_damage)?.same_as(&bytes)?,
        (Known::Digest(sum), Some(bytes)) => digest(&bytes.read()?) == *sum,
        _ => version.matches(found),
    })
}

/// Whether the node's filesystem seems to have timestamps with a resolution of 10 ms or worse.
pub fn is_coarse(stat: &Stat) -> bool {
    stat.ctime.nanos.is_multiple_of(10_000_000)
}

/// Whether the node at `at` already has the bytes and the mode of the new node `node`.
pub fn is_equal(at: Entry, found: &Stat, node: &Node, contents: &Dir) -> io::Result<bool> {
    let same_mode = found.mode == node.meta.mode;
    Ok(match &node.body {
        Body::File { content, .. } if same_mode => match bytes_of(at, found)? {
            Some(bytes) => content.open(contents).map_err(absent_is_damage)?.same_as(&bytes)?,
            None => false,
        },
        Body::Symlink { target } if found.kind() == Kind::Symlink => at.0.read_link(at.1)? == *target,
        Body::Special { rdev } => same_mode && found.rdev == *rdev,
        _ => false,
    })
}

/// A file's bytes or a symlink's target, if it has any that we may read.
fn bytes_of((dir, path): Entry, found: &Stat) -> io::Result<Option<Opened>> {
    let opened = match found.kind() {
        Kind::File => dir.file(path).map(Opened::File),
        Kind::Symlink => dir.read_link(path).and_then(|target| Content::inline(target).open(dir)),
        _ => return Ok(None),
    };
    match opened {
        Err(error) if is_absent(&error) || error.kind() == io::ErrorKind::PermissionDenied => Ok(None),
        opened => opened.map(Some),
    }
}

/// Finds files that are open for writing. It waits briefly for a save to end, with one deadline for all files.
pub struct WriterProbe {
    deadline: OnceLock<Instant>,
}

impl WriterProbe {
    pub fn new() -> Self {
        Self { deadline: OnceLock::new() }
    }

    pub fn has_writer_at(&self, (dir, path): Entry) -> bool {
        dir.file(path).is_ok_and(|file| self.has_writer(&file))
    }

    pub fn has_writer(&self, file: &File) -> bool {
        while lease::has_writer(file) {
            if Instant::now() > *self.deadline.get_or_init(|| Instant::now() + WRITER_TIMEOUT) {
                return true;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        false
    }
}

/// Lists the nodes at and beneath an entry that differ from the `expected` version or are open for writing. Paths are
/// relative to the entry. A missing node is not listed, since it holds no data to lose.
pub fn changed_nodes(
    (dir, name): Entry,
    expected: impl Fn(&RelPath) -> Option<Version>,
    writers: Option<&WriterProbe>,
) -> io::Result<Vec<RelPath>> {
    let (mut waiting, mut changed_nodes) = (vec![RelPath::root()], Vec::new());
    while let Some(within) = waiting.pop() {
        let path = RelPath::root().join(name).join(&within);
        let version = expected(&within);
        let held = || writers.is_some_and(|writers| writers.has_writer_at((dir, &path)));
        // Check for writers before the stat. A writer that closes in between is then caught by one of the two checks.
        if version.is_some_and(|version| version.kind() == Kind::File) && held() {
            changed_nodes.push(within);
            continue;
        }
        let Some(found) = dir.stat(&path)? else { continue };
        if !version.is_some_and(|version| version.matches_but_for_ctime(&found)) {
            changed_nodes.push(within);
        } else if found.kind() == Kind::Dir {
            waiting.extend(dir.list(&path)?.iter().map(|entry| within.join(entry)));
        }
    }
    Ok(changed_nodes)
}
