//! Replays an attempt's git commits on the new `HEAD`, when the branch or the index has changed outside. It can
//! also withdraw them.

use std::path::{Path, PathBuf};

use super::STEP;
use super::edit_changes::{copy_changes_at, is_changed, share_new_dirs};
use crate::attempt::Attempt;
use crate::change::{Body, ChangeSet, Known, Node, RelPath};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::git::Baseline;
use crate::git::{Recorded, Replay, Staged};

impl Attempt {
    /// Whether `error` is a conflict that involves the files of the tree's own repository.
    pub(in crate::attempt) fn is_conflict_in_git(&self, error: &Error) -> bool {
        let dirs = self.tree.layout.checked_out_dirs();
        error.kind() == ErrorKind::Conflict
            && error.conflicts().iter().any(|path| dirs.iter().any(|dir| path.starts_with(dir)))
    }

    /// Puts the attempt's git commits on top of today's `HEAD`, if `--git-commit` made them all and nothing overlaps.
    /// Says whether it did. The caller holds the commit lock. The attempt stays kept as it was.
    pub(in crate::attempt) fn replay_git_commits(&mut self, allow_git_config: bool) -> Result<bool> {
        let summary = self.git_files().summary(&self.work.changes);
        let tip = self.work.history.recorded.commits.last();
        if tip.is_none() || summary.head.and_then(|[_, new]| new).as_ref() != tip {
            return Ok(false);
        }
        let baseline = Baseline::take(&self.tree.layout);
        let (recorded, changes) = match self.replay(&summary.refs, allow_git_config) {
            Ok(replayed) => replayed,
            Err(error) if error.signal().is_some() => return Err(error),
            Err(error) => {
                self.notes.push(format!("the git commit cannot be made again on the new HEAD: {error}"));
                return Ok(false);
            }
        };
        let git_files = crate::git::GitFiles { layout: &self.tree.layout, contents: self.attempt_lock.contents() };
        git_files.forget_head(&self.work.changes, &mut self.work.git);
        (self.work.changes, self.work.history.recorded, self.baseline) = (changes, recorded, baseline);
        Ok(true)
    }

    /// For `changes` out of which some were taken. Takes out the commits of `--git-commit` too, since those have them.
    /// Of other commits it only warns.
    pub(in crate::attempt) fn withdraw_git_commits(&mut self, changes: &mut ChangeSet) -> Result<()> {
        let summary = self.git_files().summary(changes);
        let Some([_, tip]) = summary.head else { return Ok(()) };
        let are_ours = tip.is_some() && tip.as_ref() == self.work.history.recorded.commits.last();
        let Some(files) = self.files_of_git_commits(changes, &summary.refs).ok().filter(|_| are_ours) else {
            self.notes.push("its git commits may still have that; `rollback -- .git` takes those out too".into());
            return Ok(());
        };
        let git_files = crate::git::GitFiles { layout: &self.tree.layout, contents: self.attempt_lock.contents() };
        git_files.forget_head(changes, &mut self.work.git);
        self.work.history.recorded = Recorded::default();
        self.notes.push("its git commit is taken out too; `commit --git-commit MESSAGE` makes a new one".into());
        copy_changes_at(&files, &ChangeSet::default(), changes)
    }

    /// The files that our own git commits changed, besides objects. `refs` are all that `changes` touch.
    fn files_of_git_commits(&self, changes: &ChangeSet, refs: &[String]) -> Result<Vec<PathBuf>> {
        let [own, common] = self.tree.layout.checked_out_dirs()[..] else {
            return Err(Error::failed("the repository is gone"));
        };
        let branch = self.work.history.recorded.branch.as_deref();
        // Each of these files holds many refs, so our change to the branch cannot be dropped without dropping the
        // others.
        let shares_a_file = is_changed(changes, &common.join("packed-refs"))
            || (is_changed(changes, &common.join("reftable/tables.list"))
                && refs.iter().any(|name| Some(name.as_str()) != branch));
        if shares_a_file {
            return Err(Error::failed("the attempt changed other refs too"));
        }
        let mut stale = Vec::from(["HEAD", "logs/HEAD", "index", "reftable"].map(|name| own.join(name)));
        stale.push(common.join("reftable"));
        stale.extend(branch.iter().flat_map(|branch| [common.join(branch), common.join("logs").join(branch)]));
        Ok(stale)
    }

    /// `refs` are those that the attempt changed.
    fn replay(&self, refs: &[String], allow_git_config: bool) -> Result<(Recorded, ChangeSet)> {
        let (changes, recorded) = (&self.work.changes, &self.work.history.recorded);
        let (dirs, stale) = (self.tree.layout.checked_out_dirs(), self.files_of_git_commits(changes, refs)?);
        let [own, _] = dirs[..] else { return Err(Error::failed("the repository is gone")) };
        let copies = ["found", "left"].map(|when| own.join(format!("overlay-run-index-{when}")));
        let (held_back, mut visible) = (self.held_back(allow_git_config)?, changes.clone());
        let staged = self.staged(&own.join("index"), &copies, &mut visible)?;
        copy_changes_at(&[&stale[..], &held_back].concat(), &ChangeSet::default(), &mut visible)?;
        share_new_dirs(&dirs, &mut visible);
        let replay = Replay { recorded, staged };
        let (recorded, mut replayed) = self.with_git_in(&visible, |git| replay.run(git))?;
        copy_changes_at(&[&copies[..], &held_back].concat(), changes, &mut replayed)?;
        Ok((recorded, replayed))
    }

    /// If a step wrote `index`, adds files at `copies` that hold it as the attempt found it and as it left it.
    fn staged<'a>(&self, index: &Path, copies: &'a [PathBuf; 2], changes: &mut ChangeSet) -> Result<Staged<'a>> {
        let unknown = || Error::failed("the attempt's changes to the index are not known");
        let mut roots = changes.roots.iter_mut();
        let (path, changes) =
            roots.find_map(|it| Some((RelPath::within(it.root.path(), index)?, it))).ok_or_else(unknown)?;
        let Some(node) = changes.after.get(&path).cloned() else { return Ok(Staged::Commits) };
        let base = changes.before.get(&path);
        let mut authors = base.into_iter().map(|base| &base.by).chain([&node.by]);
        if !authors.any(|by| by.steps.iter().any(|step| &**step != STEP)) {
            return Ok(Staged::Commits);
        }
        let found = match base.map(|base| &base.known) {
            Some(Known::Bytes(content)) => {
                let size = content.open(self.attempt_lock.contents()).and_then(|opened| opened.size());
                Some(Body::File { content: content.clone(), size: size.context(|| "cannot read the old index")? })
            }
            Some(_) => return Err(unknown()),
            None => None,
        };
        if !matches!(node.body, Body::File { .. }) {
            return Err(unknown());
        }
        for (copy, body) in copies.iter().zip([found, Some(node.body.clone())]) {
            if let Some((copy, body)) = RelPath::within(changes.root.path(), copy).zip(body) {
                changes.after.insert(copy, Node { body, from: None, link: None, ..node.clone() });
            }
        }
        Ok(Staged::BySteps(copies.each_ref().map(PathBuf::as_path)))
    }
}
