//! Git's own files: what lands of them, when, and what an outside change to them means. `docs/git.md` has the table.
//!
//! [`Own::observe`] notes what an attempt's changes rest on, and those [`Notes`] are kept with it. Just before a commit,
//! [`Own::treat`] rewrites a copy of the change set and [`Own::reconcile`] fits it to the repository as it is then.
//! Only that last step runs git, on a scratch repository, and all that it writes to a root is the mtime of an object.

pub(super) mod config;
mod discover;
mod edit;
mod objects;
mod portable_pointers;
mod preconditions;
mod reconcile;
pub(super) mod refs;
mod rewrite;
mod role;
pub(super) mod view;

use std::borrow::Cow;
use std::path::{Path, PathBuf};

pub use self::config::damage::{GitDamage, damage};
use self::discover::{GitDir, survey};
use self::edit::{Edit, is_changed};
pub use self::portable_pointers::portable_pointers;
pub use self::preconditions::{Notes, Start};
use self::refs::Checkout;
use self::rewrite::{Treater, treat_work_tree};
pub use self::role::{is_index, is_named_after_contents};
use self::view::View;
use super::layout::{Layout, Repository};
use crate::change::{ChangeSet, RelPath, RootChanges};
use crate::error::{Context, Result};
use crate::sys::dir::Dir;

/// What is needed to read a change set.
#[derive(Clone, Copy)]
pub struct Own<'a> {
    pub layout: &'a Layout,
    pub contents: &'a Dir,
}

/// A path whose change does not land.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Held {
    /// Absolute.
    pub path: PathBuf,
    /// If it is a config file, the keys that are held back. The others land.
    pub keys: Vec<String>,
}

/// What changes do to the tree's own repository.
#[derive(Default)]
pub struct Summary {
    pub head: Option<[Option<String>; 2]>,
    pub refs: Vec<String>,
    pub index: bool,
}

impl Own<'_> {
    /// The changes as they are to land, and what is held back of them. With `allow`, nothing is.
    pub fn treat<'c>(&self, changes: &'c ChangeSet, allow: bool) -> Result<(Cow<'c, ChangeSet>, Vec<Held>)> {
        let (mut treated, mut held) = (Cow::Borrowed(changes), Vec::new());
        for (number, given) in changes.roots.iter().enumerate() {
            // A root that is gone is for the commit to report.
            let Ok(tree) = Dir::open(given.root.path()) else { continue };
            let git_dirs = survey(given, &tree, self.contents);
            let guarded = if allow { Vec::new() } else { rewrite::guarded_in_work_tree(given, number == 0) };
            if git_dirs.is_empty() && guarded.is_empty() {
                continue;
            }
            let mut edit = Edit { changes: &mut treated.to_mut().roots[number], tree: &tree, contents: self.contents };
            let reading = || format!("cannot sort out git's own files in {}", given.root.path().display());
            for git_dir in &git_dirs {
                Treater { edit: &mut edit, git_dir, roots: &self.layout.roots, allow, held: &mut held }
                    .run()
                    .context(reading)?;
            }
            treat_work_tree(&mut edit, &guarded, &mut held).context(reading)?;
        }
        held.sort();
        held.dedup();
        Ok((treated, held))
    }

    /// Sums up `changes`, which have been observed and have not landed.
    pub fn summary(&self, changes: &ChangeSet) -> Summary {
        self.sum_up(changes, false)
    }

    /// The same against the repository as it is now, so that it names the outside work that forcing them displaces.
    pub fn summary_if_forced(&self, changes: &ChangeSet) -> Summary {
        self.sum_up(changes, true)
    }

    fn sum_up(&self, changes: &ChangeSet, is_forced: bool) -> Summary {
        let (number, checkout) = self.checkout(changes).unwrap_or_else(|| (0, Checkout::at_the_top()));
        let Some(given) = changes.roots.get(number) else { return Summary::default() };
        let Ok(tree) = Dir::open(given.root.path()) else { return Summary::default() };
        let old = if is_forced { View::now(&tree) } else { View::before(&tree, given, self.contents) };
        let views = [old, View::after(&tree, given, self.contents)];
        let head = checkout.moves_head(given, &views).then(|| views.map(|view| checkout.head(&view).commit));
        Summary {
            head: head.filter(|[old, new]| old != new),
            refs: checkout.changed_refs(given, &views),
            index: is_changed(given, &checkout.index()),
        }
    }

    /// The tree's own repository, with the number of the root that holds it.
    fn checkout(&self, changes: &ChangeSet) -> Option<(usize, Checkout)> {
        self.layout.started_in.as_ref().and_then(|repository| locate(changes, repository))
    }
}

fn locate(changes: &ChangeSet, repository: &Repository) -> Option<(usize, Checkout)> {
    let within =
        |(number, root): (usize, &RootChanges)| Some((number, Checkout::within(root.root.path(), repository)?));
    changes.roots.iter().enumerate().find_map(within)
}

/// Where `text`, a path in one of git's files in the directory `dir`, leads, going by names alone.
fn resolve(root: &Path, dir: &RelPath, text: &[u8]) -> Option<RelPath> {
    let text = text.trim_ascii_end();
    let top = RelPath::within(Path::new("/"), root)?;
    let mut path = if text.starts_with(b"/") { RelPath::root() } else { top.join(dir) };
    for name in text.split(|&byte| byte == b'/') {
        path = match name {
            b"" | b"." => continue,
            b".." => path.parent()?,
            name => path.join(name),
        };
    }
    RelPath::new(path.strip(&top)?)
}

impl GitDir {
    /// Its refs and index, as `view` shows the way to them.
    fn checkout(&self, root: &Path, view: &View) -> Checkout {
        let common = view.read(&self.at.join(b"commondir")).and_then(|text| resolve(root, &self.at, &text));
        Checkout { common: common.unwrap_or_else(|| self.at.clone()), own: self.at.clone() }
    }
}
