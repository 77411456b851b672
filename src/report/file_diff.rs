//! Turns a change set into one patch for each changed file.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;

use crate::change::{Base, Body, Damage, FileChange, Known, RelPath, RootChanges, Side, Source};
use crate::error::{Context, Result};
use crate::git::Format;
use crate::git::{Blob, GitDirs, Layout, Patch, git_mode};
use crate::sys::dir::Dir;
use crate::sys::stat::Kind;

/// For a file larger than this, the patch says only that it differs.
const LARGEST: u64 = 256 << 20;

/// One file's part of a patch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FileDiff {
    /// Relative to the tree, or absolute in a covered directory. The patch is then relative to that directory.
    pub path: PathBuf,
    /// Where a renamed file was.
    pub from: Option<PathBuf>,
    /// How many lines it gains.
    pub added: usize,
    /// How many lines it loses.
    pub removed: usize,
    /// Whether the patch is binary, rather than line by line.
    pub binary: bool,
    /// The text, as `git apply` takes it.
    pub patch: Vec<u8>,
    /// Why the file does not hold what the steps wrote, if it does not. A corrupt file's patch is empty.
    pub damage: Option<Damage>,
}

/// What a patch starts from, and what it leads to, given some changes.
#[derive(Clone, Copy)]
pub enum Sides<'a> {
    /// From the tree to the changes.
    Forward,
    /// From the changes to the tree.
    Reverse,
    /// From these other changes to the changes.
    Since(&'a RootChanges),
}

/// A path, and what it holds on one side of the patch.
type Placed<'a> = Option<(RelPath, Side<'a>)>;

/// The patches for the files that are `wanted`. `dir` is the tree.
///
/// `clean` converts a file's bytes to the form in which git stores them.
pub fn file_diffs<'a, W: Fn(&RelPath) -> bool, C: FnMut(&Format, &RelPath, Vec<u8>) -> Vec<u8>>(
    layout: &Layout,
    changes: &'a RootChanges,
    dir: Dir,
    contents: &'a Dir,
    wanted: W,
    sides: Sides<'a>,
    mut clean: C,
) -> Result<impl Iterator<Item = Result<FileDiff>> + use<'a, W, C>> {
    let git = GitDirs::find(changes, &dir);
    let mut files = changes.files(&dir).context(|| "cannot read a renamed directory")?;
    let mut earlier_git = GitDirs::default();
    if let Sides::Since(earlier) = sides {
        earlier_git = GitDirs::find(earlier, &dir);
        files = since(earlier.files(&dir).context(|| "cannot read a renamed directory")?, files);
    }
    files.retain(|path, _| {
        let is_gits = git.contains(path) || earlier_git.contains(path) || path.names().any(|name| name == b".git");
        !is_gits && wanted(path)
    });
    let format = Format::of(layout, files.keys());
    let mut diff = move |(mut old, mut new): (Placed<'a>, Placed<'a>)| {
        let damage = new.as_ref().map(|(path, _)| damage_at(path, changes, contents)).transpose()?.flatten();
        if let (Some((path, _)), Some(Damage::Corrupt)) = (&new, damage) {
            let (added, removed, binary, patch) = Default::default();
            return Ok(Some(FileDiff {
                path: path.as_path().into(),
                from: None,
                added,
                removed,
                binary,
                patch,
                damage,
            }));
        }
        if let Some((path, old)) = &mut old
            && let Some(Base { known: Known::Bytes(saved), version, .. }) = changes.before.get(path)
            && !saved.verify(contents, version.size).context(|| format!("cannot read {path}"))?
        {
            // The tree's own file stands in for a saved base that is not whole.
            let sides = std::iter::once(old).chain(new.as_mut().map(|(_, side)| side));
            sides
                .filter(|side| side.source == Source::Content(saved))
                .for_each(|side| side.source = Source::Tree(path.clone()));
        }
        Ok(compare(&old, &new, &dir, contents, &format, &mut clean)?.map(|diff| FileDiff { damage, ..diff }))
    };
    let turn = move |(old, new)| if matches!(sides, Sides::Reverse) { (new, old) } else { (old, new) };
    Ok(paired(files).into_iter().map(turn).filter_map(move |pair| diff(pair).transpose()))
}

/// The changes from one state to another, given the changes from the tree to each.
fn since<'a>(
    mut earlier: BTreeMap<RelPath, FileChange<'a>>,
    mut later: BTreeMap<RelPath, FileChange<'a>>,
) -> BTreeMap<RelPath, FileChange<'a>> {
    for (path, file) in &mut later {
        if let Some(then) = earlier.remove(path) {
            file.before = then.after;
        }
    }
    let undone = |then: FileChange<'a>| FileChange { before: then.after, after: then.before, from: None };
    later.extend(earlier.into_iter().map(|(path, then)| (path, undone(then))));
    later
}

fn damage_at(path: &RelPath, changes: &RootChanges, contents: &Dir) -> Result<Option<Damage>> {
    if let Some(Body::File { content, size }) = changes.after.get(path).map(|node| &node.body)
        && !content.verify(contents, *size).context(|| format!("cannot read {path}"))?
    {
        return Ok(Some(Damage::Corrupt));
    }
    Ok(changes.rules.damaged.get(path).copied())
}

/// Pairs each new file with its old version: the one at the same path or, for a rename, at the path that it left.
fn paired(files: BTreeMap<RelPath, FileChange<'_>>) -> Vec<(Placed<'_>, Placed<'_>)> {
    let (mut renames, mut vacated) = (BTreeMap::new(), BTreeSet::new());
    for (path, file) in files.iter().filter(|(_, file)| file.before.is_none()) {
        if let Some((from, FileChange { before: Some(old), after: None, .. })) =
            file.from.as_ref().and_then(|from| files.get_key_value(from))
            && vacated.insert(from.clone())
        {
            renames.insert(path.clone(), (from.clone(), old.clone()));
        }
    }
    let pairs = files.into_iter().filter(|(path, _)| !vacated.contains(path)).map(|(path, file)| {
        let old = renames.remove(&path).or(file.before.map(|side| (path.clone(), side)));
        (old, file.after.map(|side| (path, side)))
    });
    pairs.collect()
}

fn compare(
    old: &Placed<'_>,
    new: &Placed<'_>,
    tree: &Dir,
    contents: &Dir,
    format: &Format,
    clean: &mut impl FnMut(&Format, &RelPath, Vec<u8>) -> Vec<u8>,
) -> Result<Option<FileDiff>> {
    let Some((path, _)) = new.as_ref().or(old.as_ref()) else { return Ok(None) };
    let same_bytes = old
        .as_ref()
        .zip(new.as_ref())
        .is_some_and(|((from, old), (to, new))| old.source == new.source && format.converts_alike(from, to));
    let mut too_large = false;
    let mut read = |placed: &Placed<'_>| -> io::Result<Option<Vec<u8>>> {
        let Some((path, side)) = placed else { return Ok(None) };
        if same_bytes {
            return Ok(Some(Vec::new()));
        }
        let Some(opened) = side.open(tree, contents)? else { return Ok(None) };
        too_large |= opened.size()? > LARGEST;
        if too_large {
            return Ok(Some(Vec::new()));
        }
        let bytes = opened.read()?;
        Ok(Some(if Kind::of(side.mode) == Kind::File { clean(format, path, bytes) } else { bytes }))
    };
    let reading = || format!("cannot read {path}");
    let (old_bytes, new_bytes) = (read(old).context(reading)?, read(new).context(reading)?);
    let mut patch = Patch::default();
    match (blob(old, &old_bytes), blob(new, &new_bytes)) {
        (Some(old), Some(new)) if Kind::of(old.mode) != Kind::of(new.mode) => {
            patch.push(Some(old), None, too_large, format)?;
            patch.push(None, Some(new), too_large, format)?;
        }
        (old, new) => patch.push(old, new, too_large, format)?,
    }
    let from = old.as_ref().map(|(from, _)| from).filter(|from| *from != path).map(|from| from.as_path().into());
    let Patch { text, added, removed, binary } = patch;
    Ok((!text.is_empty()).then(|| FileDiff {
        path: path.as_path().into(),
        from,
        added,
        removed,
        binary,
        patch: text,
        damage: None,
    }))
}

fn blob<'a>(placed: &'a Placed<'_>, bytes: &'a Option<Vec<u8>>) -> Option<Blob<'a>> {
    let (path, side) = placed.as_ref()?;
    Some(Blob { path, mode: git_mode(side.mode), bytes: bytes.as_ref()? })
}
