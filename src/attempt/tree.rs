//! A working tree, and its folder in the state directory.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use super::retention::limits::Retention;
use crate::change::{RelPath, Root};
use crate::error::{Context, Error, Result};
use crate::git::{self, Layout};
use crate::store::{self, Store};
use crate::sys::dir::Dir;

/// Where to find a tree and its state.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TreeOptions {
    /// The tree. By default it is the git work tree around the starting directory, else that directory.
    pub tree: Option<PathBuf>,
    /// The state directory. By default it is `$OVERLAY_RUN_STATE_DIR`, else `$XDG_STATE_HOME/overlay-run`.
    pub state_dir: Option<PathBuf>,
    /// The limits that are applied to the undo records and the trash whenever an attempt ends.
    pub retention: Retention,
}

/// A working tree on which attempts can be made.
#[derive(Clone, Debug)]
pub struct Tree {
    pub(crate) layout: Layout,
    pub(crate) store: Store,
    /// Where steps start.
    pub(crate) start: PathBuf,
    pub(crate) retention: Retention,
    pub(crate) found_at: SystemTime,
}

impl Tree {
    /// Finds the tree for steps that start in the directory `start`.
    pub fn find(start: impl AsRef<Path>, options: &TreeOptions) -> Result<Self> {
        crate::process::check_kernel()?;
        let start = start.as_ref();
        let start = start.canonicalize().context(|| format!("cannot open the directory {}", start.display()))?;
        let layout = git::find_layout(&start, options.tree.as_deref())?;
        let state_dir = options.state_dir.clone().map_or_else(store::default_state_dir, Ok)?;
        let store = Store::open(&state_dir, &layout.tree)?;
        Ok(Self { retention: options.retention, ..Self::new(layout, store, start) })
    }

    pub(crate) fn new(layout: Layout, store: Store, start: PathBuf) -> Self {
        Self { layout, store, start, retention: Retention::default(), found_at: SystemTime::now() }
    }

    /// The tree's absolute path.
    pub fn path(&self) -> &Path {
        &self.layout.tree
    }

    /// Settings in the tree's repository that look as if a command run with a leaked `GIT_DIR` wrote them.
    pub fn git_damage(&self) -> Vec<git::GitDamage> {
        git::damage(&self.layout)
    }

    /// The pager that `git diff` would use here, as a command for `sh -c`.
    pub fn git_pager(&self) -> Option<OsString> {
        self.layout.pager()
    }

    /// The roots as they are now.
    pub(super) fn roots(&self) -> Result<Vec<Root>> {
        self.layout
            .roots
            .iter()
            .map(|root| Root::at(root).context(|| format!("cannot open {}", root.display())))
            .collect()
    }

    pub(super) fn dir(&self) -> Result<Dir> {
        Dir::open(self.path()).context(|| format!("cannot open {}", self.path().display()))
    }

    /// Converts `path` to the number of one of `roots` and a path within that. It may be absolute or relative to the
    /// starting directory, and need not exist.
    pub(super) fn locate_in(&self, roots: &[&Path], path: &Path) -> Result<(usize, RelPath)> {
        let mut plain = PathBuf::new();
        for part in self.start.join(path).components() {
            match part {
                Component::ParentDir => drop(plain.pop()),
                part => plain.push(part),
            }
        }
        // Symlinks are followed up to the top of a root, but not inside it.
        let within = |root: &Path| {
            let mut ways_in = plain.ancestors().filter(|top| top.canonicalize().is_ok_and(|top| top == root));
            RelPath::within(root, &plain).or_else(|| RelPath::within(ways_in.next()?, &plain))
        };
        roots.iter().enumerate().find_map(|(number, root)| Some((number, within(root)?))).ok_or_else(|| {
            Error::usage(format!("{} is outside the tree {}", path.display(), self.path().display()))
                .with_hint("give paths as you would to git, from the current directory")
        })
    }
}
