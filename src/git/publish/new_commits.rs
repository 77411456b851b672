//! Looks into the git commits that an attempt has and the real repository lacks.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::change::RelPath;
use crate::error::Result;
use crate::git::MARKERS;
use crate::git::program::{Git, line};

/// The commits that the real repository has.
pub struct KnownCommits {
    /// A line for `git rev-list` that excludes each.
    exclusions: String,
}

/// The commits that a tip, `HEAD` or a ref leads to, and that are not known. What was fetched from a remote does not
/// count, until something else leads to it.
pub struct NewCommits<'a> {
    git: Git<'a>,
    /// What `git rev-list` is to read, to walk them.
    range: String,
}

impl KnownCommits {
    /// `outside` is git on the real repository.
    pub fn of(outside: &Git<'_>) -> Result<Self> {
        // An earlier attempt's remote-tracking refs landed unchecked.
        let refs = line(&outside.run(&["rev-parse", "--exclude=refs/remotes/*", "--glob=refs/*"])?);
        Ok(Self { exclusions: refs.lines().chain(outside.head()?.as_deref()).map(|id| format!("^{id}\n")).collect() })
    }

    /// `git` is in the attempt.
    pub fn new_in<'a>(self, git: &Git<'a>, tip: Option<&str>) -> NewCommits<'a> {
        // A step can write each of these, and so have git see another history.
        let git =
            git.with("GIT_NO_REPLACE_OBJECTS", "1").with("GIT_GRAFT_FILE", "/dev/null").with("GIT_SHALLOW_FILE", "");
        NewCommits { git, range: self.exclusions + &tip.map(|tip| format!("{tip}\n")).unwrap_or_default() }
    }
}

impl NewCommits<'_> {
    /// The paths that they change. A merge does not change a file that it has as one of its parents does.
    pub fn changed_paths(&self) -> Result<BTreeSet<RelPath>> {
        Ok(self.changes(&[])?.into_iter().map(|(path, _)| path).collect())
    }

    /// The absolute paths at which one of them adds a conflict marker that `resolve` would write.
    pub fn paths_with_markers(&self) -> Result<BTreeSet<PathBuf>> {
        let named = [MARKERS[0], MARKERS[2]];
        let mut touched = self.changes(&["--text", &format!("-G^[[:space:]]*({})[[:space:]]*$", named.join("|"))])?;
        // That also finds a file that is only moved or deleted, and one from which a marker is taken out.
        let objects = line(&self.walk(&["--objects", "--no-object-names"])?);
        let new = BTreeSet::from_iter(objects.lines());
        touched.retain(|(_, id)| new.contains(id.as_str()));
        let blobs = self.git.blobs(touched.iter().map(|(_, id)| id.as_str()).collect())?;
        let is_marker = |line: &[u8]| named.iter().any(|marker| line.trim_ascii() == marker.as_bytes());
        touched.retain(|(_, id)| blobs.get(id).is_some_and(|text| text.split(|&byte| byte == b'\n').any(is_marker)));
        Ok(touched.iter().map(|(path, _)| self.git.repository.work_tree.join(path.as_path())).collect())
    }

    /// Their ids, one on each line.
    fn walk(&self, options: &[&str]) -> Result<Vec<u8>> {
        let list = ["-c", "core.commitGraph=false", "rev-list", "--ignore-missing", "--stdin"];
        let tips = ["--exclude=refs/remotes/*", "--glob=refs/*", "HEAD"];
        self.git.feed(&[&list[..], options, &tips].concat(), self.range.as_bytes())
    }

    /// Each change that passes `filters`, with the id of the new object.
    fn changes(&self, filters: &[&str]) -> Result<Vec<(RelPath, String)>> {
        let compare = ["-c", "core.commitGraph=false", "diff-tree", "--stdin", "-r", "-c", "--root", "-z"];
        let form = ["--no-commit-id", "--raw", "--no-abbrev", "--no-renames", "--ignore-submodules=none"];
        let listing = self.git.feed(&[&compare[..], &form, filters].concat(), &self.walk(&[])?)?;
        // A merge with nothing to show still ends with a separator.
        let fields = Vec::from_iter(listing.split(|&byte| byte == 0).filter(|field| !field.is_empty()));
        let change = |[facts, path]: &[&[u8]; 2]| Some((RelPath::new(*path)?, line(facts).rsplit(' ').nth(1)?.into()));
        Ok(fields.as_chunks().0.iter().filter_map(change).collect())
    }
}
