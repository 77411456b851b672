//! Takes the cheaper files out of an undo record. The losses are stored first, so a crash leaves no record that
//! promises a file which it lacks.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;

use super::tiers::{Saved, Tier, top_of};
use crate::change::RelPath;
use crate::commit::disk::Writer;
use crate::commit::disk::errors::present;
use crate::commit::disk::read_only::{even_if_read_only, remove_from_root};
use crate::commit::journal::TreePath;
use crate::commit::records::Record;
use crate::commit::records::losses::Losses;
use crate::store::Store;
use crate::sys::dir::path_of;
use crate::sys::stat::Kind;

/// Deletes the files of `saved` whose tier is below `keep`. Returns the record's losses as they are then.
pub fn trim(
    (writer, store): (&Writer, &Store),
    record: &Record,
    saved: &[Saved],
    ignored: &BTreeSet<RelPath>,
    keep: Tier,
) -> io::Result<Losses> {
    let (kept, dropped): (Vec<_>, Vec<_>) = saved.iter().partition(|file| file.tier >= keep);
    let kept_files: HashSet<&RelPath> = kept.iter().filter_map(|file| file.file()).collect();
    let mut losses = record.info.losses.clone();
    let named = dropped.iter().map(|file| match top_of(ignored, file.path).filter(|_| file.root == 0) {
        Some(dir) => TreePath { root: 0, path: dir.clone() },
        None => file.tree_path(),
    });
    losses.lost = Vec::from_iter(BTreeSet::from_iter(losses.lost.into_iter().chain(named)));
    losses.lost.dedup_by(|later, earlier| later.root == earlier.root && later.path.is_within(&earlier.path));
    if keep == Tier::OnlyCopy {
        losses.only_copies = kept.iter().map(|file| file.tree_path()).collect();
    } else if dropped.is_empty() {
        return Ok(losses);
    }
    losses.roots = record.changes.roots.iter().map(|changes| changes.root.path.clone()).collect();
    losses.bytes = (!losses.lost.is_empty()).then(|| size(record, &kept_files)).transpose()?;
    if losses != record.info.losses {
        losses.write(writer, store, record.info.id)?;
    }
    // A directory that holds no file to keep goes whole. Names in the record's own folder stay, and so does its ctime.
    let needed: HashSet<RelPath> = kept_files.iter().flat_map(|&file| file.ancestors().chain([file.clone()])).collect();
    let doomed = dropped.iter().filter_map(|file| file.file()).filter_map(|file| {
        let unneeded = std::iter::once(file.clone()).chain(file.ancestors()).take_while(|path| !needed.contains(path));
        unneeded.filter(|path| path.names().count() > 1).last()
    });
    for (parent, name) in BTreeSet::from_iter(doomed).iter().filter_map(RelPath::split) {
        if let Some(dir) = present(record.contents.dir(&parent))? {
            let path = path_of(&dir).join(OsStr::from_bytes(name));
            match dir.stat(name)?.is_some_and(|found| found.kind() == Kind::Dir) {
                true => even_if_read_only(writer, &dir, || store.delete_later(&path).map(drop))?,
                false => remove_from_root(writer, (&dir, name))?,
            }
        }
    }
    Ok(losses)
}

/// The space that `record` takes with only these content files.
fn size(record: &Record, files: &HashSet<&RelPath>) -> io::Result<u64> {
    let own = record.contents.list(b"")?;
    let paths = own.iter().map(|name| &name[..]).chain(files.iter().map(|file| &file[..]));
    let found = paths.filter_map(|path| record.contents.stat(path).ok()?).filter(|stat| stat.kind() == Kind::File);
    Ok(found.fold(0, |sum: u64, stat| sum.saturating_add(stat.blocks.saturating_mul(512))))
}
