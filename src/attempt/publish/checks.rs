//! Checks what steps have committed or staged in git: that it has no hidden file, and no conflict marker.

use super::edit_changes::{copy_changes_at, share_new_dirs};
use crate::attempt::Attempt;
use crate::change::{ChangeSet, RelPath};
use crate::error::{Error, Result};
use crate::git::{Git, HiddenFiles, KnownCommits};
use crate::report::sentence;

impl Attempt {
    /// Checks the git commits and the index that are about to land. It calls `unmount` before it runs git.
    pub(in crate::attempt) fn check_git_changes(&mut self, unmount: &dyn Fn()) -> Result<()> {
        let hides = self.options.sandbox.as_ref().is_some_and(|sandbox| !sandbox.hide.is_empty());
        if !(hides || self.had_markers()) || self.tree.layout.check_repository().is_err() {
            return Ok(());
        }
        let summary = self.git_files().summary(&self.work.changes);
        if (summary.head.is_some() || !summary.refs.is_empty())
            && (self.had_markers() || self.hidden_files()?.is_some())
        {
            self.inspect(unmount, |git| self.check_new_commits(git, None)).map_err(|error| {
                let name = self.name();
                let remedy = format!("`overlay-run commit {name} -- PATH` lands files alone, and --force lands it all");
                let hint = error.hint().map_or(remedy.clone(), |hint| format!("{hint}\n{remedy}"));
                error.with_hint(hint)
            })?;
        }
        if summary.index {
            match self.staged_hidden_files(unmount) {
                Ok(warning) => self.notes.extend(warning),
                Err(error) if error.signal().is_some() => return Err(error),
                Err(error) => self.notes.push(format!("its index may stage a change to a hidden file: {error}")),
            }
        }
        Ok(())
    }

    /// Fails if a new commit in the attempt, where `git` is, changes a hidden file or adds a marker. `tip` counts too.
    pub(super) fn check_new_commits(&self, git: &Git<'_>, tip: Option<&str>) -> Result<()> {
        let hidden = self.hidden_files()?;
        if hidden.is_none() && !self.had_markers() {
            return Ok(());
        }
        let commits = KnownCommits::of(&self.git_outside()?)?.new_in(git, tip)?;
        hidden.map_or(Ok(()), |hidden| hidden.check(&commits))?;
        let marked = self.had_markers().then(|| commits.paths_with_markers()).transpose()?.unwrap_or_default();
        let names = marked.iter().map(|path| path.strip_prefix(self.tree.path()).unwrap_or(path).display().to_string());
        let Some(message) = sentence("a git commit in the attempt has conflict markers in", names) else {
            return Ok(());
        };
        let hint = format!("amend or reset that commit in `overlay-run shell {}`", self.name());
        Err(Error::conflict(message, Vec::from_iter(marked)).with_hint(hint))
    }

    /// A warning, if its index has another entry for a hidden file than the real one. The user's next git commit would
    /// record that.
    fn staged_hidden_files(&self, unmount: &dyn Fn()) -> Result<Option<String>> {
        let Some(hidden) = self.hidden_files()? else { return Ok(None) };
        let staged = self.inspect(unmount, |git| hidden.staged(git, &self.git_outside()?))?;
        let what = "its index stages a change to what --hide hid, which `git restore --staged` takes back";
        Ok(sentence(what, staged.iter().map(RelPath::to_string)))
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
        let hidden = self.options.sandbox.iter().find(|sandbox| !sandbox.hide.is_empty());
        hidden.map_or(Ok(None), |sandbox| Ok(HiddenFiles::new(&self.git_outside()?, &sandbox.hide)))
    }

    fn had_markers(&self) -> bool {
        !self.work.history.marked.is_empty()
    }
}
