//! Looks for hidden files and conflict markers in what steps have committed or staged in git.

use std::path::PathBuf;

use super::edit_changes::{copy_changes_at, share_new_dirs};
use crate::attempt::Attempt;
use crate::change::{ChangeSet, RelPath};
use crate::error::{Error, Result};
use crate::git::{Git, HiddenFiles, KnownCommits};
use crate::report::sentence;

impl Attempt {
    /// Fails if a git commit that is about to land changes a hidden file or adds a marker.
    ///
    /// It calls `unmount` before it runs git.
    pub(in crate::attempt) fn refuse_git_commits(&self, unmount: &dyn Fn()) -> Result<()> {
        let moves_a_ref = || {
            let summary = self.git_files().summary(&self.work.changes);
            summary.head.is_some() || !summary.refs.is_empty()
        };
        let may_have = self.hidden_paths().is_some() || self.had_markers();
        if !may_have || self.tree.layout.check_repository().is_err() || !moves_a_ref() {
            return Ok(());
        }
        if !self.had_markers() && self.hidden_files()?.is_none() {
            return Ok(());
        }
        self.inspect(unmount, |git| self.check_new_commits(git, None)).map_err(|error| {
            let name = self.name();
            let remedy = format!("`overlay-run commit {name} -- PATH` lands files alone, and --force lands it all");
            let hint = error.hint().map_or(remedy.clone(), |hint| format!("{hint}\n{remedy}"));
            error.with_hint(hint)
        })
    }

    /// The same check, with `git` in the attempt. The commit `tip` counts too.
    pub(super) fn check_new_commits(&self, git: &Git<'_>, tip: Option<&str>) -> Result<()> {
        let hidden = self.hidden_files()?;
        if hidden.is_none() && !self.had_markers() {
            return Ok(());
        }
        let commits = KnownCommits::of(&self.git_outside()?)?.new_in(git, tip);
        hidden.map_or(Ok(()), |hidden| hidden.check(&commits))?;
        let marked = self.had_markers().then(|| commits.paths_with_markers()).transpose()?.unwrap_or_default();
        let names = marked.iter().map(|path| path.strip_prefix(self.tree.path()).unwrap_or(path).display().to_string());
        let Some(message) = sentence("a git commit in the attempt has conflict markers in", names) else {
            return Ok(());
        };
        let hint = format!("amend that commit, or drop it or its stash, in `overlay-run shell {}`", self.name());
        Err(Error::conflict(message, Vec::from_iter(marked)).with_hint(hint))
    }

    /// A warning, if its index has another entry for a hidden file than the real one. The user's next git commit would
    /// record that.
    pub(in crate::attempt) fn warn_of_staged_files(&self, unmount: &dyn Fn()) -> Result<Option<String>> {
        let may_have = self.hidden_paths().is_some() && self.tree.layout.check_repository().is_ok();
        if !may_have || !self.git_files().summary(&self.work.changes).index {
            return Ok(None);
        }
        let staged = |hidden: HiddenFiles| self.inspect(unmount, |git| hidden.staged(git, &self.git_outside()?));
        match self.hidden_files().and_then(|hidden| hidden.map(staged).transpose()) {
            Ok(staged) => {
                let what = "the index stages a change to what --hide hid, which `git restore --staged` takes back";
                Ok(sentence(what, staged.iter().flatten().map(RelPath::to_string)))
            }
            Err(error) if error.signal().is_some() => Err(error),
            Err(error) => Ok(Some(format!("the index may stage a change to what --hide hid: {error}"))),
        }
    }

    /// Calls `look` with git in the attempt, and drops what that writes.
    fn inspect<T>(&self, unmount: &dyn Fn(), look: impl FnOnce(&Git<'_>) -> Result<T>) -> Result<T> {
        unmount();
        let mut visible = self.work.changes.clone();
        copy_changes_at(&self.held_back(false)?, &ChangeSet::default(), &mut visible)?;
        share_new_dirs(&self.tree.layout.checked_out_dirs(), &mut visible);
        self.with_git_in(&visible, look).map(|(found, _)| found)
    }

    fn hidden_files(&self) -> Result<Option<HiddenFiles>> {
        self.hidden_paths().map_or(Ok(None), |paths| Ok(HiddenFiles::new(&self.git_outside()?, paths)))
    }

    fn hidden_paths(&self) -> Option<&[PathBuf]> {
        self.options.sandbox.as_ref().map(|sandbox| &sandbox.hide[..]).filter(|paths| !paths.is_empty())
    }

    fn had_markers(&self) -> bool {
        !self.work.history.marked.is_empty()
    }
}
