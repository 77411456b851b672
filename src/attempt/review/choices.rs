//! The changes of an attempt in the smallest parts that can land by themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::hunks::TextEdit;
use crate::change::{Base, Body, Content, Known, Node, RelPath, RootChanges, Version};
use crate::error::{Error, Result};
use crate::report::{Action, Change, FileType};
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Time};

/// A larger file can only be chosen whole.
const LARGEST: u64 = 16 << 20;

/// One hunk of a text file, one other change, or all the changes in an ignored or covered directory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Choice {
    /// Relative to the tree, or absolute for a covered directory.
    pub path: PathBuf,
    /// What happened there; `None` for a directory that is chosen with all that changed in it.
    pub action: Option<Action>,
    /// How many changes it stands for.
    pub changes: usize,
    /// If it is a hunk, that hunk as in a unified diff. The bytes are those of the file, before any filter of git.
    /// If the mode changes too, two lines about that come first.
    pub hunk: Option<Vec<u8>>,
    /// Whether it is to land. It starts as `false`.
    pub is_chosen: bool,
    pub(super) part: Part,
}

#[derive(Clone, Debug)]
pub(super) enum Part {
    /// The changes at these paths of the tree. The directories that come or go with them are apart.
    Paths {
        paths: Vec<RelPath>,
        emptied: Vec<RelPath>,
    },
    Hunk(Arc<EditedFile>, usize),
    /// All of the root with this number.
    Root(usize),
}

#[derive(Debug)]
pub(super) struct EditedFile {
    pub path: RelPath,
    /// As the attempt has it. `base` and `node` may have an outside edit merged in.
    original: Node,
    base: Base,
    node: Node,
    edit: TextEdit,
}

/// What a root's changes are read with.
pub(super) struct Source<'a> {
    pub original: &'a RootChanges,
    /// The same, with the outside edits that are to be merged.
    pub merged: &'a RootChanges,
    pub tree: &'a Dir,
    pub contents: &'a Dir,
}

impl Choice {
    pub(super) fn of_root(number: usize, path: &Path, changes: usize) -> Self {
        Self { path: path.into(), action: None, changes, hunk: None, is_chosen: false, part: Part::Root(number) }
    }

    /// The removal of a repository. No list of changes has that.
    pub(super) fn of_git_dir(dir: &RelPath) -> Self {
        let part = Part::Paths { paths: vec![dir.clone()], emptied: Vec::new() };
        Self {
            path: dir.as_path().into(),
            action: Some(Action::Deleted),
            changes: 1,
            hunk: None,
            is_chosen: false,
            part,
        }
    }
}

impl Source<'_> {
    /// The choices for `listed`, which are changes of the tree in path order.
    pub fn choices(&self, listed: &[&Change]) -> Vec<Choice> {
        let relative = |path: &PathBuf| match path.to_str() {
            Some(".") => Some(RelPath::root()),
            _ => RelPath::new(path.as_os_str().as_encoded_bytes()),
        };
        let moved = BTreeSet::from_iter(
            self.merged.after.iter().filter_map(|(to, it)| it.from.as_ref().filter(|from| *from != to)),
        );
        let (mut choices, mut emptied) = (Vec::<Choice>::new(), Vec::new());
        for (index, change) in listed.iter().enumerate() {
            let Some(path) = relative(&change.path) else { continue };
            let goes_with_entries = matches!(change.action, Action::Added | Action::Deleted)
                && change.file_type == FileType::Dir
                && listed.get(index + 1).is_some_and(|next| next.path.starts_with(&change.path));
            if goes_with_entries {
                emptied.extend((change.action == Action::Deleted).then_some(path));
                continue;
            }
            let is_edit = change.action == Action::Modified && change.ignored_dir.is_none() && !moved.contains(&path);
            let edited = is_edit.then(|| self.edited(&path)).flatten().map(Arc::new);
            let (shown, action) = (change.ignored_dir.as_ref().unwrap_or(&change.path), Some(change.action));
            let choice =
                |action, hunk, part| Choice { path: shown.clone(), action, changes: 1, hunk, is_chosen: false, part };
            match (edited, choices.last_mut()) {
                (Some(file), _) => {
                    let (old, new) = (file.base.version.mode, file.node.meta.mode);
                    let modes =
                        if old == new { String::new() } else { format!("old mode {old:o}\nnew mode {new:o}\n") };
                    let hunks = file.edit.patches().into_iter().map(|text| [modes.as_bytes(), &text].concat());
                    let hunks = hunks.enumerate();
                    choices.extend(
                        hunks.map(|(number, text)| choice(action, Some(text), Part::Hunk(file.clone(), number))),
                    );
                }
                (
                    None,
                    Some(Choice {
                        path: dir, action: None, changes, part: Part::Paths { paths, emptied: dirs }, ..
                    }),
                ) if dir == shown => {
                    *changes += 1;
                    paths.push(path);
                    dirs.append(&mut emptied);
                }
                (None, _) => {
                    let part = Part::Paths { paths: vec![path], emptied: std::mem::take(&mut emptied) };
                    choices.push(choice(action.filter(|_| change.ignored_dir.is_none()), None, part));
                }
            }
        }
        choices
    }

    /// `None` unless a text file was edited in its place, and its old bytes are known.
    fn edited(&self, path: &RelPath) -> Option<EditedFile> {
        let (base, node) = (self.merged.before.get(path)?, self.merged.after.get(path)?);
        let Body::File { content, size } = &node.body else { return None };
        let is_plain =
            node.link.is_none() && base.version.kind() == Kind::File && base.version.size.max(*size) <= LARGEST;
        let stays = self.merged.place_in_tree(path).as_ref() == Some(path) && node.from.iter().all(|from| from == path);
        (is_plain && stays && !self.merged.rules.damaged.contains_key(path)).then_some(())?;
        let old = match &base.known {
            Known::Bytes(saved) => saved.open(self.contents).ok()?.read().ok()?,
            _ => crate::git::read_if_unchanged(self.tree, path, &base.version).ok()??,
        };
        let edit = TextEdit::new(old, content.open(self.contents).ok()?.read().ok()?)?;
        let (original, base, node) = (self.original.after.get(path)?.clone(), base.clone(), node.clone());
        Some(EditedFile { path: path.clone(), original, base, node, edit })
    }
}

/// What a person chose of the tree's changes.
#[derive(Default)]
pub(super) struct Chosen<'a> {
    pub wanted: BTreeSet<RelPath>,
    pub declined: BTreeSet<RelPath>,
    /// The files with hunks, and the numbers of those that were chosen.
    files: BTreeMap<&'a RelPath, (&'a EditedFile, BTreeSet<usize>)>,
}

impl<'a> Chosen<'a> {
    pub fn of(choices: &'a [Choice]) -> Self {
        let mut chosen = Self::default();
        for Choice { is_chosen, part, .. } in choices {
            match part {
                Part::Paths { paths, emptied } => {
                    let side = if *is_chosen { &mut chosen.wanted } else { &mut chosen.declined };
                    side.extend(paths.iter().cloned());
                    // Such a directory goes only if none of its entries is declined.
                    chosen.wanted.extend(emptied.iter().cloned());
                }
                Part::Hunk(file, number) => {
                    let (_, numbers) = chosen.files.entry(&file.path).or_insert((file, BTreeSet::new()));
                    numbers.extend(is_chosen.then_some(number));
                }
                Part::Root(_) => {}
            }
        }
        for (&path, (_, numbers)) in &chosen.files {
            if numbers.is_empty() { &mut chosen.declined } else { &mut chosen.wanted }.insert(path.clone());
        }
        chosen
    }

    /// Takes the hunks that were not chosen out of `part`, and leaves them in `rest`, on top of what lands.
    pub fn divide_files(&self, part: &mut RootChanges, rest: &mut RootChanges) -> Result<()> {
        for (&path, (file, numbers)) in &self.files {
            let Some(landing) = part.after.get_mut(path) else { continue };
            if landing.body != file.original.body {
                return Err(Error::usage(format!("{path} has changed in the attempt since its hunks were listed"))
                    .with_hint("choose again"));
            }
            let (text, now) = (file.edit.with(|number| numbers.contains(&number)), Time::now());
            if text == file.edit.with(|_| true) {
                continue;
            }
            let (size, content) = (text.len() as u64, Content::inline(text));
            *landing = Node { body: Body::File { content: content.clone(), size }, ..file.node.clone() };
            // Nothing has been built from these bytes.
            landing.meta.mtime = now;
            part.before.insert(path.clone(), file.base.clone());
            // The file has no inode yet. A commit knows such a base by its mode and its bytes.
            let version = Version { size, mode: file.node.meta.mode, ..Version::default() };
            let base = Base { version, known: Known::Bytes(content), since: now, by: file.base.by.clone() };
            rest.before.insert(path.clone(), base);
            rest.after.insert(path.clone(), Node { from: Some(path.clone()), ..file.node.clone() });
        }
        Ok(())
    }
}
