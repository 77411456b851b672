//! Finds the new commits of a sandboxed attempt that change a hidden file. To `git add -A` such a file looks deleted,
//! and a step can also write any bytes for it straight into a commit.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::change::RelPath;
use crate::error::{Error, ErrorKind, Result};
use crate::git::program::{Git, line};

/// The hidden paths of a work tree, and the commits that the real repository has.
pub struct HiddenFiles {
    paths: Vec<RelPath>,
    /// A line for `git rev-list` that excludes each.
    known: String,
}

impl HiddenFiles {
    /// `outside` is git on the real repository. Returns `None` if nothing in its work tree is `hidden`.
    pub fn new(outside: &Git<'_>, hidden: &[PathBuf]) -> Result<Option<Self>> {
        let within = |path: &PathBuf| RelPath::within(&outside.repository.work_tree, path);
        let paths = Vec::from_iter(hidden.iter().filter_map(within));
        if paths.is_empty() {
            return Ok(None);
        }
        // An earlier attempt's remote-tracking refs landed unchecked.
        let refs = line(&outside.run(&["rev-parse", "--exclude=refs/remotes/*", "--glob=refs/*"])?);
        let known = refs.lines().chain(outside.head()?.as_deref()).map(|id| format!("^{id}\n")).collect();
        Ok(Some(Self { paths, known }))
    }

    /// Fails if a new commit that `tip`, `HEAD` or a ref leads to changes a hidden file. What was fetched from a remote
    /// does not count, until something else leads to it. Nor does a merge that has the file as one of its parents does.
    pub fn check(&self, git: &Git<'_>, tip: Option<&str>) -> Result<()> {
        // A step can write each of these, and so have git see another history.
        let git =
            git.with("GIT_NO_REPLACE_OBJECTS", "1").with("GIT_GRAFT_FILE", "/dev/null").with("GIT_SHALLOW_FILE", "");
        let list = ["-c", "core.commitGraph=false", "rev-list", "--ignore-missing", "--stdin"];
        let list = [&list[..], &["--exclude=refs/remotes/*", "--glob=refs/*", "HEAD"], tip.as_slice()].concat();
        let commits = git.feed(&list, self.known.as_bytes())?;
        let compare = ["-c", "core.commitGraph=false", "diff-tree", "--stdin", "-r", "-c", "--root", "-z"];
        let changed =
            git.feed(&[&compare[..], &["--no-commit-id", "--name-only", "--no-renames"]].concat(), &commits)?;
        let changed = changed.split(|&byte| byte == 0).filter_map(RelPath::new);
        let is_hidden = |path: &RelPath| self.paths.iter().any(|hidden| path.is_within(hidden));
        let names = BTreeSet::from_iter(changed.filter(is_hidden).map(|path| path.to_string()));
        if names.is_empty() {
            return Ok(());
        }
        let names = Vec::from_iter(names).join(", ");
        Err(Error::new(ErrorKind::Protected, format!("a git commit in the attempt changes {names}, which --hide hid"))
            .with_hint(
                "a hidden file looks deleted, so run it again with nothing like `git add -A` or `git commit -a`",
            ))
    }
}
