//! Finds what git has recorded of a sandboxed attempt's hidden files. To `git add -A` such a file looks deleted, and a
//! step can also write any bytes for it straight into a commit or the index.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::new_commits::NewCommits;
use crate::change::RelPath;
use crate::error::{Error, ErrorKind, Result};
use crate::git::program::Git;

/// The hidden paths of a work tree.
pub struct HiddenFiles(Vec<RelPath>);

impl HiddenFiles {
    /// Returns `None` if nothing in the work tree of `git` is `hidden`.
    pub fn new(git: &Git<'_>, hidden: &[PathBuf]) -> Option<Self> {
        let paths = Vec::from_iter(hidden.iter().filter_map(|path| RelPath::within(&git.repository.work_tree, path)));
        (!paths.is_empty()).then_some(Self(paths))
    }

    /// Fails if one of `commits` changes a hidden file.
    pub fn check(&self, commits: &NewCommits<'_>) -> Result<()> {
        let changed = commits.changed_paths()?;
        let names = Vec::from_iter(changed.iter().filter(|path| self.has(path)).map(RelPath::to_string)).join(", ");
        if names.is_empty() {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Protected, format!("a git commit in the attempt changes {names}, which --hide hid"))
            .with_hint(
                "a hidden file looks deleted, so run it again with nothing like `git add -A` or `git commit -a`",
            ))
    }

    /// The hidden files whose entries differ between the indexes of the two.
    pub fn staged(&self, inside: &Git<'_>, outside: &Git<'_>) -> Result<BTreeSet<RelPath>> {
        let entries = |git: &Git<'_>| git.entries_and_flags(|path| self.has(path)).map(|(entries, _)| entries);
        let (ours, theirs) = (entries(inside)?, entries(outside)?);
        let differs = |path: &&RelPath| self.has(path) && ours.get(path) != theirs.get(path);
        Ok(ours.keys().chain(theirs.keys()).filter(differs).cloned().collect())
    }

    fn has(&self, path: &RelPath) -> bool {
        self.0.iter().any(|hidden| path.is_within(hidden))
    }
}
