//! Publishing an attempt through git: as a commit on the current branch, on a new branch, and by a push.
//!
//! Git runs in mounts of its own, in which the repository's hooks and settings are the user's and not the attempt's.

use std::path::PathBuf;

use super::mount::Mounted;
use super::work::Work;
use super::{Attempt, Report};
use crate::change::{Authors, ChangeSet, Node, RelPath};
use crate::error::{Error, ErrorKind, Result};
use crate::git::{self, Candidates, Git, Place, PushPlan, Selection};

/// The id to which the writes of git and its hooks are credited.
const STEP: &str = "git-commit";

impl Attempt {
    /// Records, inside the attempt, what its builders and fixers changed as a git commit on the current branch. That
    /// commit lands with the attempt, or goes with it.
    ///
    /// It leaves out ignored files, files that existed untracked, and the user's own staged and unstaged changes. It
    /// also leaves out what only steps named `score` or `verify:…` wrote. Returns whether there was anything to record.
    pub fn git_commit(&mut self, message: &str) -> Result<bool> {
        self.record(message, false)
    }

    pub(super) fn record(&mut self, message: &str, allow_git_config: bool) -> Result<bool> {
        self.record_if(Selection::check_is_current, message, allow_git_config)
    }

    /// Records the selection if it passes `check`.
    pub(super) fn record_if(
        &mut self,
        check: fn(&Selection) -> Result<()>,
        message: &str,
        allow_git_config: bool,
    ) -> Result<bool> {
        self.unmount()?;
        let held_back = self.held_back(allow_git_config)?;
        let recorded = self.with_selection(self.work.changes.clone(), &held_back, |git, selection, known| {
            check(selection)?;
            let made = selection.commit(git, message)?;
            git.head()?.map_or(Ok(()), |head| git::check_hidden_files_stay(git, known, &head, self.hidden()))?;
            Ok(made)
        });
        let (made, mut changes, notes) = recorded.map_err(|error| match error.kind() {
            ErrorKind::Limit => error,
            _ => error.because("no git commit was made").with_kind(ErrorKind::GitCommit),
        })?;
        self.notes.extend(notes);
        if made {
            copy_changes_at(&held_back, &self.work.changes, &mut changes)?;
            (self.work.changes, self.is_saved) = (changes, false);
        }
        Ok(made)
    }

    /// Writes what [`Self::git_commit`] would record as a commit on a new branch of the real repository, and returns
    /// its id. The attempt, the tree and the index stay as they are, and no commit hook runs.
    pub fn export(&mut self, branch: &str, message: &str) -> Result<String> {
        git::check_new_branch(&self.git_outside()?, branch)?;
        self.unmount()?;
        // Unless the attempt has commits of its own, this one goes on top of whatever was committed outside meanwhile.
        let (mut changes, is_on_top) =
            (self.work.changes.clone(), self.own().summary(&self.work.changes).head.is_none());
        if let Some(in_tree) = changes.roots.first_mut().filter(|_| is_on_top) {
            git::merge_with_tree(in_tree, &self.tree.dir()?, self.claim.contents());
        }
        let (packed, changes, notes) =
            self.with_selection(changes, &self.held_back(false)?, |git, selection, known| {
                if is_on_top {
                    selection.check_is_current()?;
                }
                let Some(packed) = selection.pack(git, message, known)? else { return Ok(None) };
                git::check_hidden_files_stay(git, known, &packed.commit, self.hidden()).map(|()| Some(packed))
            })?;
        self.notes.extend(notes);
        let packed = packed.ok_or_else(|| {
            Error::failed(format!("{} has no change that git would record", self.name()))
                .with_hint("ignored files, and files that existed untracked, are never exported")
        })?;
        packed.unpack(&self.git_outside()?, branch, &changes, self.claim.contents())?;
        Ok(packed.commit)
    }

    fn own(&self) -> git::Own<'_> {
        git::Own { layout: &self.tree.layout, contents: self.claim.contents() }
    }

    /// The places at which our git is not to see the attempt's changes.
    fn held_back(&self, allow_git_config: bool) -> Result<Vec<PathBuf>> {
        if allow_git_config {
            return Ok(Vec::new());
        }
        let (_, held) = self.own().treat(&self.work.changes, false)?;
        Ok(held.into_iter().map(|held| held.path).chain(self.tree.layout.settings()).collect())
    }

    fn hidden(&self) -> &[PathBuf] {
        self.options.sandbox.as_ref().map_or(&[], |sandbox| &sandbox.hide)
    }

    /// Calls `act` with git in a mount of `visible`, less what is `held_back`, and with the commit that the real `HEAD`
    /// names. Also returns the changes of that mount, and notes on what was left out.
    fn with_selection<T>(
        &self,
        mut visible: ChangeSet,
        held_back: &[PathBuf],
        act: impl FnOnce(&Git<'_>, &Selection, Option<&str>) -> Result<T>,
    ) -> Result<(T, ChangeSet, Vec<String>)> {
        copy_changes_at(held_back, &ChangeSet::default(), &mut visible)?;
        let in_tree = visible.roots.first().ok_or_else(|| Error::failed("the attempt covers no tree"))?;
        let candidates =
            Candidates::of(&self.tree.layout, in_tree, &self.tree.dir()?, self.claim.contents(), is_author)?;
        let elsewhere =
            |top| format!("changes in {top} are not in the git commit, since that is a repository of its own");
        let untouched = Work::new(&self.tree)?.changes;
        let (standing, _) = self.with_git_in(&untouched, |git| candidates.standing(git))?;
        let (result, changes) =
            self.with_git_in(&visible, |git| act(git, &candidates.select(git, &standing)?, standing.head.as_deref()))?;
        Ok((result, changes, candidates.nested.iter().map(elsewhere).collect()))
    }

    fn with_git_in<T>(&self, changes: &ChangeSet, act: impl FnOnce(&Git<'_>) -> Result<T>) -> Result<(T, ChangeSet)> {
        let mounted = Mounted::new(&self.tree, &self.claim, changes, &self.options, &self.counts)?;
        let run = |launch| mounted.run(STEP, launch, &self.options.control);
        let git = self.git(Place::Inside(&run), self.environment(&[], Vec::new()).into_iter().collect())?;
        let result = act(&git);
        mounted.check()?;
        let mut changes = mounted.changes()?;
        copy_changes_at(&[git.scratch_index_path()], &ChangeSet::default(), &mut changes)?;
        Ok((result?, changes))
    }

    fn git_outside(&self) -> Result<Git<'_>> {
        self.git(Place::Outside(&self.options.control), std::env::vars_os().collect())
    }

    fn git<'a>(&'a self, place: Place<'a>, variables: git::Variables) -> Result<Git<'a>> {
        Git::new(&self.tree.layout, place, variables, self.options.allow_prompts, self.options.git_timeout)
    }

    /// Must come before the commit.
    pub(super) fn plan_push(&self, allow_git_config: bool) -> Result<PushPlan> {
        let held_back = if allow_git_config { Vec::new() } else { self.tree.layout.settings() };
        PushPlan::new(&self.git_outside()?, &self.work.changes, &held_back)
    }

    pub(super) fn push(&self, plan: Result<PushPlan>, report: &mut Report) -> Result<()> {
        let pushed = plan.and_then(|plan| plan.push(&self.git_outside()?)).map_err(|error| {
            let error = error.because("the branch was not pushed").with_kind(ErrorKind::Push);
            let hint = error.hint().map(|hint| format!("{hint}\n")).unwrap_or_default();
            error.with_hint(hint + "the git commit is intact, on the local branch")
        })?;
        report
            .warnings
            .push(pushed.map_or("there was no new git commit to push".into(), |to| format!("pushed to {to}")));
        Ok(())
    }
}

/// Whether a step that builds or fixes, rather than judges, had a hand in a change.
fn is_author(by: &Authors) -> bool {
    by.steps.iter().any(|step| !step.starts_with("verify:") && !matches!(&**step, "score" | STEP))
}

/// Makes the changes of `to` at and beneath `places` those of `from`.
fn copy_changes_at(places: &[PathBuf], from: &ChangeSet, to: &mut ChangeSet) -> Result<()> {
    for (index, to) in to.roots.iter_mut().enumerate() {
        let places: Vec<_> = places.iter().filter_map(|place| RelPath::within(to.root.path(), place)).collect();
        let is_there = |path: &RelPath| places.iter().any(|place| path.is_within(place));
        let crosses =
            |(path, node): (&RelPath, &Node)| node.existing().is_some_and(|was| is_there(was) != is_there(path));
        let has_left =
            |dir: RelPath| to.before.contains_key(&dir) && to.after.get(&dir).and_then(Node::existing) != Some(&dir);
        if to.after.iter().any(crosses) || places.iter().flat_map(RelPath::ancestors).any(has_left) {
            return Err(Error::failed(
                "the attempt moved or replaced the git directory, or something that is held back",
            )
            .with_hint("land the attempt without a git commit, and make that yourself"));
        }
        to.before.retain(|path, _| !is_there(path));
        to.after.retain(|path, _| !is_there(path));
        if let Some(from) = from.roots.get(index) {
            to.before.extend(
                from.before.iter().filter(|(path, _)| is_there(path)).map(|(path, base)| (path.clone(), base.clone())),
            );
            // Link numbers mean nothing in another change set.
            let there = from.after.iter().filter(|(path, _)| is_there(path));
            to.after.extend(there.map(|(path, node)| (path.clone(), Node { link: None, ..node.clone() })));
        }
    }
    Ok(())
}
