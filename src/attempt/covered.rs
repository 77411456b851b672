//! The directories that an attempt covers besides the tree and its git directories.

use std::path::{Path, PathBuf};

use super::options::AttemptOptions;
use super::tree::Tree;
use crate::change::{ChangeSet, Root, RootChanges};
use crate::error::{Error, Result};
use crate::git::{self, Baseline, GitFiles, Layout};
use crate::report::{Change, Labels, listing, sentence};
use crate::sandbox::is_kernel_path;
use crate::sys::dir::Dir;

pub const LOST_REPOSITORIES: &str = "git directories that are removed, moved or replaced";

/// Adds a root to `changes` for each directory that `options` cover, unless it lies in one. Says whether any is new.
pub fn add_roots(changes: &mut ChangeSet, options: &AttemptOptions, tree: &Tree) -> Result<bool> {
    let (count, mut dirs) = (changes.roots.len(), Vec::new());
    for given in &options.cover {
        let refuse =
            |why: &str, hint: &str| Error::usage(format!("cannot cover {}: {why}", given.display())).with_hint(hint);
        let create = "name a directory that exists; `mkdir -p` makes one for a first build";
        let dir = tree.start.join(given).canonicalize().map_err(|error| refuse(&error.to_string(), create))?;
        let mut roots = changes.roots.iter().map(|changes| changes.root.path());
        if !dir.is_dir() {
            return Err(refuse("it is not a directory", create));
        } else if roots.clone().any(|root| dir.starts_with(root)) {
            continue;
        } else if let Some(root) = roots.find(|root| root.starts_with(&dir)) {
            return Err(refuse(&format!("it holds {}", root.display()), "name a directory beside that, or use --tree"));
        } else if dir.starts_with(tree.store.state_dir()) || is_kernel_path(&dir) {
            return Err(refuse("it is the system's, or overlay-run's own", "name a directory of your own files"));
        } else if options.elsewhere {
            return Err(refuse(
                "with --elsewhere, steps could not write to it by its path",
                "leave out one of the two",
            ));
        }
        dirs.push(dir);
    }
    dirs.sort();
    dirs.dedup_by(|later, earlier| later.starts_with(earlier));
    for dir in dirs {
        let root = Root::at(&dir).map_err(|error| Error::failed(format!("cannot open {}: {error}", dir.display())))?;
        changes.roots.push(RootChanges { root, ..RootChanges::default() });
    }
    Ok(changes.roots.len() > count)
}

/// A directory that has no changes may have been removed or made anew, as by `cargo clean`. This follows that, and says
/// whether it had to. Only the last roots can go, since others are known by their numbers.
pub fn follow_unchanged_roots(changes: &mut ChangeSet) -> bool {
    let mut has_followed = false;
    for number in (1..changes.roots.len()).rev() {
        let is_last = number + 1 == changes.roots.len();
        let RootChanges { root, before, after, rules } = &mut changes.roots[number];
        let is_unchanged = before.keys().chain(after.keys()).all(|path| path.is_empty()) && rules.damaged.is_empty();
        match Some(root.path()).filter(|_| is_unchanged).map(Root::at) {
            Some(Ok(now)) if now != *root => changes.roots[number] = RootChanges { root: now, ..Default::default() },
            Some(Err(error)) if is_last && error.kind() == std::io::ErrorKind::NotFound => drop(changes.roots.pop()),
            _ => continue,
        }
        has_followed = true;
    }
    has_followed
}

/// Says what `all` do to the repositories in the covered root `number`, since a list of changes leaves out git's files.
pub fn git_cautions(all: &ChangeSet, number: usize, tree: &Tree, contents: &Dir) -> Vec<String> {
    let Some(changes) = all.roots.get(number).filter(|it| !it.is_empty()) else {
        return Vec::new();
    };
    let root = changes.root.path();
    let is_covered = !tree.layout.checked_out_dirs().contains(&root);
    let Some(Ok(dir)) = is_covered.then(|| Dir::open(root)) else { return Vec::new() };
    let lost = git::lost_repositories(changes, &dir).into_iter().map(|it| changes.root.join(it).display().to_string());
    let layout = Some(layout_of(root)).filter(|layout| layout.check_repository().is_ok());
    let summary = layout.map(|layout| GitFiles { layout: &layout, contents }.summary(all)).unwrap_or_default();
    let moved = summary.head.map(|_| "HEAD".into()).into_iter().chain(summary.refs);
    let moved = moved.chain(summary.index.then(|| "the index".into()));
    let moved = sentence(&format!("what changes in the repository of {}", root.display()), moved);
    Vec::from_iter(sentence(LOST_REPOSITORIES, lost).or(moved))
}

/// The changes of a root other than the tree, by their absolute paths. A git directory has none.
pub fn list(changes: &RootChanges, contents: &Dir) -> Vec<Change> {
    let root = changes.root.path();
    let Some(Ok(dir)) = (!changes.is_empty()).then(|| Dir::open(root)) else { return Vec::new() };
    let listed = listing::list(changes, &dir, contents);
    if listed.is_empty() {
        return Vec::new();
    }
    let (layout, paths) = (layout_of(root), listing::unlabelled(&listed, &Labels::new()));
    let found = git::label(&layout, &Baseline::take(&layout), &paths);
    let labels = paths.into_iter().map(|(path, ..)| path).zip(found).collect();
    let absolute = |path: PathBuf| root.join(path).components().collect();
    let changes = listed.iter().map(|one| one.labelled(&labels));
    changes
        .map(|it| Change {
            path: absolute(it.path),
            from: it.from.map(absolute),
            ignored_dir: it.ignored_dir.map(absolute),
            ..it
        })
        .collect()
}

pub fn layout_of(root: &Path) -> Layout {
    git::find_layout(root, Some(root)).ok().filter(|it| it.tree == root).unwrap_or_else(|| Layout::plain(root))
}

/// For a rollback. Cargo would take what the discarded sources built for up to date, since it is the newer.
pub fn warn_of_outside_build(roots: &[PathBuf], start: &Path) -> Option<String> {
    let dir = start.join(std::env::var_os("CARGO_TARGET_DIR").filter(|dir| !dir.is_empty())?).canonicalize().ok()?;
    let dir = Some(dir.display()).filter(|_| !roots.iter().any(|root| dir.starts_with(root)))?;
    Some(format!(
        "CARGO_TARGET_DIR lies outside the attempt, so {dir} may now hold the discarded build; \
         run `cargo clean`, and add `--cover {dir}` next time"
    ))
}
