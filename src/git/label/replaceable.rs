//! Tells which of the files that a commit displaced git can do without, or can bring back. Any failure answers no.
//!
//! A file of the work tree counts if a recent commit on a branch has the same bytes. An object that merely exists does
//! not count: `git gc` removes a blob that was only staged.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use git2::{ObjectType, Oid};

use crate::change::{Body, Node, Opened, RelPath, RootChanges};
use crate::error::Result;
use crate::git::dirs::{GitDirs, is_git_dir};
use crate::git::layout::{Repository, find_layout};
use crate::git::program::{self, BUDGET};
use crate::sys::dir::{Dir, path_of};
use crate::sys::stat::Kind;

/// How many commits are searched.
const COMMITS: &str = "--max-count=500";
/// Git compares each entry with each path that it is given. With more paths than this, listing all is quicker.
const MOST_PATHSPECS: usize = 100;
/// A larger file is hashed only if git has a file of its name.
const SMALL: u64 = 1 << 20;
const SHA1_DIGITS: usize = 40;

/// The git directories that an undo record changes, and that its commit did not remove.
pub struct StandingGitDirs<'a> {
    undo: &'a RootChanges,
    root: &'a Dir,
    all: GitDirs,
    /// Whether each directory that was asked about is a git directory now.
    seen: HashMap<RelPath, bool>,
}

impl<'a> StandingGitDirs<'a> {
    pub fn find(undo: &'a RootChanges, root: &'a Dir) -> Self {
        Self { undo, root, all: GitDirs::find(undo, root), seen: HashMap::new() }
    }

    /// The one that has `path` among its own files.
    pub fn holding(&mut self, path: &RelPath) -> Option<RelPath> {
        let kind_at = |path: &RelPath| Some(self.root.stat(path).ok()??.kind());
        let is_remade = |dir: &RelPath| self.undo.after.get(dir).is_some_and(|node| node.existing() != Some(dir));
        let mut dirs = std::iter::once(path.clone()).chain(path.ancestors()).filter(|_| self.all.contains(path));
        dirs.find(|dir| *self.seen.entry(dir.clone()).or_insert_with(|| is_git_dir(dir, kind_at)))
            .filter(|dir| !is_remade(dir))
    }
}

/// A saved file, by its path within a repository's work tree or git directory, and the position of its answer.
type Question<'a> = (RelPath, &'a Node, usize);

/// Answers for each of `files`, which are nodes of `undo`. Their content directory is `contents`, at the path `folder`.
pub fn is_replaceable(undo: &RootChanges, files: &[(&RelPath, &Node)], (contents, folder): (&Dir, &Path)) -> Vec<bool> {
    let (top, mut answers) = (undo.root.path(), vec![false; files.len()]);
    let (Ok(root), Ok(layout)) = (Dir::open(top), find_layout(top, Some(top))) else { return answers };
    let mut git_dirs = StandingGitDirs::find(undo, &root);
    let (mut own, mut checked_out) = (BTreeMap::<_, Vec<Question>>::new(), BTreeMap::<_, Vec<Question>>::new());
    let mut has_dot_git = HashMap::new();
    for (number, &(path, node)) in files.iter().enumerate() {
        let mut is_work_tree = |dir: &RelPath| {
            *has_dot_git.entry(dir.clone()).or_insert_with(|| matches!(root.stat(&dir.join(b".git")), Ok(Some(_))))
        };
        let (group, dir) = match git_dirs.holding(path) {
            Some(dir) => (&mut own, Some(undo.root.join(&dir))),
            None => {
                let nested = path.ancestors().find(&mut is_work_tree).map(|dir| undo.root.join(&dir));
                (&mut checked_out, nested.or_else(|| Some(layout.repository.as_ref()?.work_tree.clone())))
            }
        };
        if let Some((within, dir)) = dir.and_then(|dir| Some((RelPath::within(&dir, &undo.root.join(path))?, dir))) {
            group.entry(dir).or_default().push((within, node, number));
        }
    }
    let own = own.iter().map(|(dir, questions)| bookkeeping(dir, questions, contents));
    let checked_out = checked_out.iter().map(|(dir, questions)| match Repository::at(dir) {
        Some(repository) => committed(&repository, questions, (contents, folder)),
        None => Ok(Vec::new()),
    });
    for found in own.chain(checked_out) {
        match found {
            Ok(numbers) => numbers.into_iter().for_each(|number| answers[number] = true),
            Err(error) => tracing::debug!("the files count as the only copies: {error}"),
        }
    }
    answers
}

/// The files that are earlier states of git's own bookkeeping in `git_dir`. If objects were saved that git no longer
/// has, there are none, because the old refs are the way to those.
fn bookkeeping(git_dir: &Path, questions: &[Question], contents: &Dir) -> Result<Vec<usize>> {
    let repository = Repository { work_tree: git_dir.into(), git_dir: git_dir.into(), common_dir: git_dir.into() };
    let ask = |args: &[&str], input: &[u8]| program::feed(&repository, args, input, BUDGET);
    let mut ids = Vec::new();
    for (path, node, _) in questions {
        match Vec::from_iter(path.names())[..] {
            [b"objects", fan @ [_, _], rest] if rest.iter().all(u8::is_ascii_hexdigit) => {
                ids.extend([fan, rest, b"\n"].concat())
            }
            [b"objects", b"pack", name] if name.ends_with(b".idx") => {
                let listing = ask(&["show-index"], &bytes(node, contents).unwrap_or_default())?;
                let listed = lines(&listing).filter_map(|line| line.split(|&byte| byte == b' ').nth(1));
                ids.extend(listed.flat_map(|id| id.iter().chain(b"\n")));
            }
            _ => {}
        }
    }
    if !ids.is_empty() && lines(&ask(&["cat-file", "--batch-check"], &ids)?).any(|line| line.ends_with(b" missing")) {
        return Ok(Vec::new());
    }
    Ok(questions.iter().filter(|(path, ..)| is_bookkeeping(path)).map(|&(.., number)| number).collect())
}

/// Whether git alone writes the file at `path` in its directory. Hooks, settings and unknown files may be the user's.
fn is_bookkeeping(path: &RelPath) -> bool {
    let first = path.names().next().unwrap_or_default();
    let endings = ["HEAD", "MSG", "AUTO_MERGE", "MERGE_MODE", "MERGE_RR"];
    let is_pseudoref = first.iter().all(|byte| byte.is_ascii_uppercase() || *byte == b'_')
        && (first.starts_with(b"BISECT_") || endings.iter().any(|ending| first.ends_with(ending.as_bytes())));
    let dirs = ["objects", "refs", "logs", "reftable", "worktrees", "rebase-merge", "rebase-apply", "sequencer"];
    let files = ["index", "packed-refs", "shallow", "gc.log", "gc.pid", "info/refs"];
    is_pseudoref
        || first.starts_with(b"sharedindex.")
        || dirs.iter().any(|dir| dir.as_bytes() == first)
        || files.iter().any(|file| file.as_bytes() == &path[..])
}

/// The files whose bytes are in a recent commit of `repository`.
fn committed(repository: &Repository, questions: &[Question], (contents, folder): (&Dir, &Path)) -> Result<Vec<usize>> {
    let mut input = b"HEAD\nHEAD^{tree}\n".to_vec();
    if questions.len() <= MOST_PATHSPECS && !questions.iter().any(|(path, ..)| path.iter().any(u8::is_ascii_control)) {
        input.extend(b"--\n");
        input.extend(questions.iter().flat_map(|(path, ..)| [b":(literal)", &path[..], b"\n"].concat()));
    }
    let args = ["rev-list", "--objects", "--ignore-missing", "--missing=allow-any", "--full-history", "--sparse"];
    let listing =
        program::feed(repository, &[&args[..], &[COMMITS, "--branches", "--stdin"]].concat(), &input, BUDGET)?;
    let objects = lines(&listing)
        .filter_map(|line| line.iter().position(|&byte| byte == b' ').map(|at| (&line[..at], &line[at + 1..])));
    let (ids, names): (HashSet<_>, HashSet<_>) = objects.unzip();
    let Some(digits) = ids.iter().next().map(|id| id.len()) else { return Ok(Vec::new()) };
    let is_worth_hashing = |(path, node, _): &&Question| match node.body {
        Body::File { size, .. } => size <= SMALL || names.contains(&path[..]),
        _ => true,
    };
    let questions = Vec::from_iter(questions.iter().filter(is_worth_hashing));
    let hashes = match digits {
        SHA1_DIGITS => questions.iter().map(|(_, node, _)| sha1(node, contents)).collect(),
        _ => hashed_by_git(repository, &questions, (contents, folder))?,
    };
    let found = questions.iter().zip(hashes).filter(|(_, id)| id.as_ref().is_some_and(|id| ids.contains(&id[..])));
    Ok(found.map(|(question, _)| question.2).collect())
}

fn sha1(node: &Node, contents: &Dir) -> Option<Vec<u8>> {
    let id = match &node.body {
        Body::File { content, .. } if let Opened::File(file) = content.open(contents).ok()? => {
            Oid::hash_file(ObjectType::Blob, path_of(&file))
        }
        _ => Oid::hash_object(ObjectType::Blob, &bytes(node, contents)?),
    };
    Some(id.ok()?.to_string().into_bytes())
}

/// For a repository whose hash libgit2 lacks.
fn hashed_by_git(
    repository: &Repository,
    questions: &[&Question],
    (contents, folder): (&Dir, &Path),
) -> Result<Vec<Option<Vec<u8>>>> {
    let hash = |how, input: &[u8]| program::feed(repository, &["hash-object", "--no-filters", how], input, BUDGET);
    let file = |node: &Node| match &node.body {
        Body::File { content, .. } => {
            content.files().first().filter(|file| contents.file(file).is_ok()).map(|file| folder.join(file.as_path()))
        }
        _ => None,
    };
    let mut input = Vec::new();
    for path in questions.iter().filter_map(|(_, node, _)| file(node)) {
        let octal = String::from_iter(path.as_os_str().as_encoded_bytes().iter().map(|byte| format!("\\{byte:03o}")));
        input.extend(format!("\"{octal}\"\n").into_bytes());
    }
    let listing = hash("--stdin-paths", &input)?;
    let mut listed = lines(&listing);
    let hashes = questions.iter().map(|(_, node, _)| match node.kind() {
        Kind::File => file(node).and_then(|_| listed.next()).map(Vec::from),
        _ => lines(&hash("--stdin", &bytes(node, contents)?).ok()?).next().map(Vec::from),
    });
    Ok(hashes.collect())
}

fn bytes(node: &Node, contents: &Dir) -> Option<Vec<u8>> {
    match &node.body {
        Body::File { content, .. } => content.open(contents).ok()?.read().ok(),
        Body::Symlink { target } => Some(target.clone()),
        _ => None,
    }
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty())
}
