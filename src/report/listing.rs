//! The changes to work-tree paths, as people think of them: what was added, modified, deleted or renamed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::ser::{Serialize, SerializeMap, Serializer};

use crate::change::{Authors, Base, Body, Known, Node, Opened, RelPath, RootChanges, above};
use crate::git::{Disposition, GitDirs, Label};
use crate::sys::dir::Dir;
use crate::sys::stat::Kind;

/// What happened at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Action {
    /// Nothing was there before.
    Added,
    /// Its contents, type, mode, owner or extended attributes changed.
    Modified,
    /// Nothing is there now.
    Deleted,
    /// It came from another path. What a renamed directory holds is listed only where that changed too.
    Renamed,
}

/// What is at a path, or was before it was deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FileType {
    /// A regular file.
    File,
    /// A directory.
    Dir,
    /// A symbolic link.
    Symlink,
    /// A FIFO, a socket or a device node.
    Other,
}

/// The net difference at one path between an attempt and the tree.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// Relative to the tree, or absolute in a covered directory.
    pub path: PathBuf,
    /// What happened there.
    pub action: Action,
    /// Where a renamed node was.
    pub from: Option<PathBuf>,
    /// What is there.
    pub file_type: FileType,
    /// What the path was before the attempt.
    pub disposition: Disposition,
    /// Whether git ignores the path.
    pub ignored: bool,
    /// The outermost ignored directory that is or holds the path.
    pub ignored_dir: Option<PathBuf>,
    /// The ids of the steps that wrote it, in order.
    pub by: Vec<String>,
    /// The last process known to have written it.
    pub process: Option<String>,
}

impl Serialize for Change {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        for (key, path) in [("path", Some(&self.path)), ("from", self.from.as_ref())] {
            let Some(path) = path else { continue };
            map.serialize_entry(key, &path.to_string_lossy())?;
            if path.to_str().is_none() {
                map.serialize_entry(&format!("{key}_hex"), &hex(path))?;
            }
        }
        map.serialize_entry("action", &self.action)?;
        map.serialize_entry("type", &self.file_type)?;
        map.serialize_entry("disposition", &self.disposition)?;
        map.serialize_entry("ignored", &self.ignored)?;
        map.serialize_entry("by", &self.by)?;
        map.serialize_entry("process", &self.process)?;
        map.end()
    }
}

fn hex(path: &Path) -> String {
    path.as_os_str().as_bytes().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A change that has no label yet.
pub struct Listed<'a> {
    pub path: RelPath,
    /// The path that it had in the tree, which differs beneath a renamed directory.
    pub was: RelPath,
    pub action: Action,
    pub from: Option<&'a RelPath>,
    pub kind: Kind,
    pub existed: bool,
    pub by: &'a Authors,
}

/// Lists the changes of the tree's root, in path order, leaving out git's own files.
pub fn list<'a>(changes: &'a RootChanges, tree: &Dir, contents: &Dir) -> Vec<Listed<'a>> {
    let git = GitDirs::find(changes, tree);
    let after: Vec<_> = changes.with_former_paths().filter(|(path, ..)| !git.contains(path)).collect();
    let refilled: BTreeSet<&RelPath> = after.iter().map(|(_, was, _)| was).collect();
    let mut moved = BTreeSet::new();
    let mut listed = Vec::new();
    for (path, was, node) in &after {
        let base = changes.before.get(was);
        let from = node.from.as_ref().filter(|from| *from != was && !git.contains(from));
        // A copy of a file that is still in its place was not renamed.
        let from = from.filter(|from| node.existing().is_some() || !refilled.contains(from));
        let action = match (from, base) {
            (Some(_), _) => Action::Renamed,
            (None, Some(base)) if is_unchanged(node, was, base, tree, contents).unwrap_or(false) => continue,
            (None, Some(_)) => Action::Modified,
            (None, None) => Action::Added,
        };
        moved.extend(from);
        let in_vacated_dir = || above(&changes.before, was).any(|(dir, _)| is_vacated(changes, dir));
        let existed = base.is_some() || (in_vacated_dir() && matches!(tree.stat(was), Ok(Some(_))));
        let (path, was) = (RelPath::clone(path), was.clone());
        listed.push(Listed { path, was, action, from, kind: node.kind(), existed, by: &node.by });
    }
    for (path, base) in &changes.before {
        if !refilled.contains(path) && !moved.contains(path) && !git.contains(path) {
            let (path, was, kind) = (path.clone(), path.clone(), base.version.kind());
            listed.push(Listed { path, was, action: Action::Deleted, from: None, kind, existed: true, by: &base.by });
        }
    }
    listed.sort_by(|one, other| one.path.cmp(&other.path));
    listed
}

fn is_vacated(changes: &RootChanges, dir: &RelPath) -> bool {
    changes.after.get(dir).is_none_or(|node| node.existing() != Some(dir))
}

/// Whether `node` is the same as `base` for the user. It can still be in the change set: for its times, as one of
/// several hard links, or because its directory was removed and made again.
pub(super) fn is_unchanged(node: &Node, was: &RelPath, base: &Base, tree: &Dir, contents: &Dir) -> io::Result<bool> {
    let still_there = || -> io::Result<bool> { Ok(tree.stat(was)?.is_some_and(|now| base.version.matches(&now))) };
    Ok(match &node.body {
        Body::Existing { altered } => node.from.as_ref() == Some(was) && !altered.beyond_times(),
        _ if node.meta.mode != base.version.mode => false,
        Body::Dir => true,
        Body::File { content, size } if *size == base.version.size && node.meta.xattrs.is_empty() => {
            match &base.known {
                Known::Bytes(old) => content.open(contents)?.same_as(&old.open(contents)?)?,
                _ => still_there()? && content.open(contents)?.same_as(&Opened::File(tree.file(was)?))?,
            }
        }
        Body::Symlink { target } => still_there()? && tree.read_link(was)? == *target,
        Body::File { .. } | Body::Special { .. } => false,
    })
}

/// Whether each path was tracked or ignored when it was first listed.
pub type Labels = BTreeMap<RelPath, Label>;

/// The paths that describing `listed` needs labels for, and that are not in `known`. Each comes with whether it existed
/// and whether it is a directory.
pub fn unlabelled(listed: &[Listed<'_>], known: &Labels) -> Vec<(RelPath, bool, bool)> {
    let mut wanted: BTreeMap<_, _> =
        listed.iter().map(|one| (one.was.clone(), (one.existed, one.kind == Kind::Dir))).collect();
    for one in listed {
        for dir in one.was.ancestors().take_while(|dir| !dir.is_empty()) {
            if wanted.contains_key(&dir) {
                break;
            }
            wanted.insert(dir, (true, true));
        }
    }
    let unknown = wanted.into_iter().filter(|(path, _)| !known.contains_key(path));
    unknown.map(|(path, (existed, is_dir))| (path, existed, is_dir)).collect()
}

impl Listed<'_> {
    pub fn labelled(&self, labels: &Labels) -> Change {
        let is_ignored = |path: &RelPath| labels.get(path).is_some_and(|label| label.ignored);
        let untracked = if self.existed { Disposition::UntrackedExisting } else { Disposition::New };
        let tracked = labels.get(&self.was).is_some_and(|label| label.disposition == Disposition::Tracked);
        let ignored = is_ignored(&self.was);
        let dirs = (self.kind == Kind::Dir).then(|| self.path.clone()).into_iter().chain(self.path.ancestors());
        let shown = |path: &RelPath| if path.is_empty() { ".".into() } else { path.as_path().to_owned() };
        Change {
            path: shown(&self.path),
            action: self.action,
            from: self.from.map(shown),
            file_type: match self.kind {
                Kind::File => FileType::File,
                Kind::Dir => FileType::Dir,
                Kind::Symlink => FileType::Symlink,
                Kind::Special => FileType::Other,
            },
            disposition: if tracked { Disposition::Tracked } else { untracked },
            ignored,
            ignored_dir: dirs.take_while(|dir| ignored && is_ignored(dir)).last().as_ref().map(shown),
            by: self.by.steps.iter().map(|step| step.to_string()).collect(),
            process: self.by.process.as_deref().map(str::to_owned),
        }
    }
}
