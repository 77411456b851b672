//! Looks up objects as a repository will have them after a commit: on disk, in its alternates, or added by the changes.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::packs;
use crate::change::{Body, ChangeSet, Content, Opened, RelPath};
use crate::git::gitdir::resolve::resolve;
use crate::git::gitdir::view::{View, origin};
use crate::git::index::hex;
use crate::git::layout;
use crate::sys::dir::Dir;
use crate::sys::stat::Kind;

/// Git knows the empty tree without a file. These are its SHA-1 and its SHA-256 id.
const EMPTY_TREES: [&str; 2] =
    ["4b825dc642cb6eb9a060e54bf8d69288fbee4904", "6ef19b41225c5369f1c104d45d8d85efa9b057b53b14b4b9b939dd74decc5321"];

pub struct Database<'a> {
    /// The object directories that exist already, the repository's own first.
    pub dirs: Vec<PathBuf>,
    /// The files that the changes add to any object directory, by their paths within it.
    pub added: BTreeMap<PathBuf, Source<'a>>,
    pub contents: &'a Dir,
    /// Each pack's index, with the pack's path unless it is new. Read when it is first needed.
    indexes: Vec<(Opened, Option<PathBuf>)>,
    /// The packs that `indexes` were read for.
    listed: Option<Vec<PathBuf>>,
}

pub enum Source<'a> {
    Content(&'a Content),
    /// A file that the changes move here.
    Moved(PathBuf),
}

impl<'a> Database<'a> {
    /// Opens the object directory that will be at `objects`, and its alternates.
    pub fn open(changes: &'a ChangeSet, contents: &'a Dir, objects: PathBuf) -> Self {
        let mut database =
            Self { dirs: Vec::new(), added: BTreeMap::new(), contents, indexes: Vec::new(), listed: None };
        let (mut waiting, mut seen) = (vec![objects], BTreeSet::new());
        while let Some(dir) = waiting.pop() {
            if !seen.insert(dir.clone()) {
                continue;
            }
            let alternates = database.add(changes, &dir).unwrap_or_default();
            let (top, lines) = (Path::new("/"), alternates.split(|&byte| byte == b'\n'));
            for line in lines.filter(|line| !line.is_empty() && !line.starts_with(b"#")) {
                let by_name = || Some(top.join(resolve(top, &RelPath::within(top, &dir)?, line)?.as_path()));
                waiting.extend(dir.join(OsStr::from_bytes(line)).canonicalize().ok().or_else(by_name));
            }
        }
        database
    }

    /// Adds one object directory, and returns the text of its list of alternates.
    fn add(&mut self, changes: &'a ChangeSet, dir: &Path) -> Option<Vec<u8>> {
        let within = changes.roots.iter().find_map(|root| Some((root, RelPath::within(root.root.path(), dir)?)));
        let on_disk = |dir: &Path| Opened::File(layout::open(&dir.join("info/alternates")).ok()?).read().ok();
        let Some((root, objects)) = within else {
            self.dirs.push(dir.into());
            return on_disk(dir);
        };
        let existing = origin(root, &objects).map(|path| root.root.join(&path)).filter(|path| path.is_dir());
        self.dirs.extend(existing.clone());
        let nodes = root.after.range(objects.clone()..).take_while(|(path, _)| path.is_within(&objects));
        for (path, node) in nodes.filter(|(_, node)| node.kind() == Kind::File) {
            let source = match &node.body {
                Body::File { content, .. } => Source::Content(content),
                _ => Source::Moved(root.root.join(node.existing()?)),
            };
            self.added.insert(OsStr::from_bytes(path.strip(&objects)?).into(), source);
        }
        match existing.filter(|dir| dir.is_symlink()) {
            Some(dir) => on_disk(&dir),
            None => View::after(&Dir::open(root.root.path()).ok()?, root, self.contents)
                .read(&objects.join(b"info/alternates")),
        }
    }

    /// Whether the object `id` will exist. If an existing file holds it, that file is added to `relied_on`.
    pub fn find(&mut self, id: &[u8], relied_on: &mut BTreeSet<PathBuf>) -> bool {
        let digits = hex(id);
        let Some((fan, rest)) = digits.split_at_checked(2) else { return false };
        let name = Path::new(fan).join(rest);
        // Retry while the set of packs changes: `git gc` may be moving the object between a loose file and packs.
        loop {
            if let Some(path) = self.dirs.iter().map(|dir| dir.join(&name)).find(|path| path.exists()) {
                relied_on.insert(path);
                return true;
            }
            if self.added.contains_key(&name) || EMPTY_TREES.contains(&&*digits) {
                return true;
            }
            if let Some((_, pack)) = self.indexes.iter().find(|(index, _)| packs::holds(index, id).unwrap_or(false)) {
                relied_on.extend(pack.clone());
                return true;
            }
            if !self.read_indexes() {
                return false;
            }
        }
    }

    /// Whether it is a partial clone, which may lack objects that a remote has promised.
    pub fn is_partial(&self) -> bool {
        self.added.keys().chain(&self.pack_files()).any(|path| path.extension() == Some("promisor".as_ref()))
    }

    /// The existing files in the directories of packs.
    fn pack_files(&self) -> Vec<PathBuf> {
        let entries = self.dirs.iter().filter_map(|dir| fs::read_dir(dir.join("pack")).ok()).flatten().flatten();
        let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
        paths.retain(|path| packs::is_part_of_a_pack(path.as_os_str().as_bytes()));
        paths.sort();
        paths
    }

    /// Reopens the pack indexes if the set of packs has changed. Returns whether it had.
    fn read_indexes(&mut self) -> bool {
        let files = self.pack_files();
        if self.listed.as_ref() == Some(&files) {
            return false;
        }
        let is_index = |path: &Path| path.extension() == Some("idx".as_ref());
        let open = |path: &Path| layout::open(path).ok().map(Opened::File);
        let existing = files.iter().filter(|path| is_index(path)).filter_map(|path| {
            let pack = Some(path.with_extension("pack")).filter(|pack| files.binary_search(pack).is_ok())?;
            Some((open(path)?, Some(pack)))
        });
        let added = self.added.iter().filter(|(path, _)| is_index(path)).filter_map(|(_, source)| match source {
            Source::Content(content) => content.open(self.contents).ok(),
            Source::Moved(path) => open(path),
        });
        self.indexes = existing.chain(added.map(|index| (index, None))).collect();
        self.listed = Some(files);
        true
    }
}
