//! Publishing an attempt through git: as a commit on the current branch, on a new branch, and by a push.
//!
//! Git runs in separate mounts. They show the user's hooks and settings, not those that the attempt wrote.

mod checks;
mod edit_changes;
mod replay;

use std::path::PathBuf;
use std::time::SystemTime;

use self::edit_changes::{copy_changes_at, is_changed, share_new_dirs};
use super::Attempt;
use super::work::Work;
use crate::change::{Authors, ChangeSet};
use crate::error::{Error, ErrorKind, Result};
use crate::git::Recorded;
use crate::git::interruptible;
use crate::git::{self, Candidates, Git, Place, PushPlan, Selection};
use crate::report::Report;

/// The id to which the writes of git and its hooks are credited.
const STEP: &str = "git-commit";

/// How many times to try a git commit while git commands running outside interfere with it.
const TRIES: usize = 4;

/// The result of one try at a git commit.
struct TryOutcome {
    commit: Option<Commit>,
    changes: ChangeSet,
    notes: Vec<String>,
}

struct Commit {
    id: String,
    branch: Option<String>,
    /// The commit against which its changes were selected.
    base: Option<String>,
    /// Whether `base` is its parent. If not, the branch moved meanwhile, or a hook made a commit too.
    is_on_its_base: bool,
}

impl Attempt {
    /// Records, inside the attempt, what its builders and fixers changed as a git commit on the current branch. That
    /// commit lands with the attempt, or goes with it.
    ///
    /// It leaves out ignored files, files that existed untracked, and the user's own staged and unstaged changes. It
    /// also leaves out what only steps named `score` or `verify:…` wrote. Returns whether there was anything to record.
    pub fn git_commit(&mut self, message: &str) -> Result<bool> {
        self.record(message, false)
    }

    pub(crate) fn record(&mut self, message: &str, allow_git_config: bool) -> Result<bool> {
        if !self.work.history.marked.is_empty() {
            self.collect_changes()?;
            let allowed = self.work.refuse_markers(self.name(), self.attempt_lock.contents());
            allowed.map_err(|error| error.because("no git commit was made").with_kind(ErrorKind::GitCommit))?;
        }
        self.record_if(Selection::check_is_current, message, allow_git_config).inspect(|_| self.log_work())
    }

    /// Records the selection if it passes `check`.
    pub(super) fn record_if(
        &mut self,
        check: fn(&Selection) -> Result<()>,
        message: &str,
        allow_git_config: bool,
    ) -> Result<bool> {
        self.check()?;
        self.unmount_undamaged()
            .map_err(|error| error.because("no git commit was made").with_kind(ErrorKind::GitCommit))?;
        let (mut locked, mut tries) = (None, 1);
        let result = loop {
            let activity = self.git_activity();
            let result = self.try_to_record(check, message, allow_git_config);
            let may_be_disturbed = match &result {
                Ok(made) => made.commit.as_ref().is_some_and(|commit| !commit.is_on_its_base),
                Err(error) => error.signal().is_none() && error.kind() != ErrorKind::Limit,
            };
            if !may_be_disturbed {
                break result;
            }
            // Take the commit lock, so that no parallel run can commit during the next try.
            if locked.is_none() {
                let (taken, recovery) = self.tree.lock(&self.tree.roots()?)?;
                self.notes.extend(recovery.map(|recovery| recovery.to_string()));
                locked = Some(taken);
            }
            if self.git_activity() == activity {
                break result;
            }
            if tries == TRIES {
                break result.and(Err(Error::failed("the branch kept moving").with_hint("try again once git is idle")));
            }
            tries += 1;
        };
        drop(locked);
        let result = result.map_err(|error| self.blame_damage(error));
        let TryOutcome { commit, changes, notes } = result.map_err(|error| match error.kind() {
            ErrorKind::Limit => error,
            _ => error.because("no git commit was made").with_kind(ErrorKind::GitCommit),
        })?;
        self.notes.extend(notes);
        let Some(commit) = commit else { return Ok(false) };
        self.work.history.recorded = self.recorded_with(commit);
        (self.work.changes, self.is_saved) = (changes, false);
        Ok(true)
    }

    fn try_to_record(&self, check: fn(&Selection) -> Result<()>, message: &str, allow: bool) -> Result<TryOutcome> {
        let held_back = self.held_back(allow)?;
        let (commit, mut changes, notes) =
            self.with_selection(self.work.changes.clone(), &held_back, |git, selection, _| {
                check(selection)?;
                let made = selection.commit(git, message)?;
                let Some(id) = git.head()? else { return Ok(None) };
                self.check_new_commits(git, None)?;
                if !made {
                    return Ok(None);
                }
                let (branch, base) = (git.branch()?, selection.head.clone());
                Ok(Some(Commit { is_on_its_base: git.resolve("HEAD^")? == base, id, branch, base }))
            })?;
        if commit.is_some() {
            // Pending files that a step left were meant for this commit. Those that the user left must stay for the
            // user's next commit.
            let mut pending = self.tree.layout.pending_files();
            pending.retain(|file| !is_changed(&self.work.changes, file));
            copy_changes_at(&[held_back, pending].concat(), &self.work.changes, &mut changes)?;
        }
        Ok(TryOutcome { commit, changes, notes })
    }

    /// The list of our own commits, with `commit` added. It is empty if a step or a hook made a commit too.
    fn recorded_with(&self, commit: Commit) -> Recorded {
        let Commit { id, branch, base, is_on_its_base } = commit;
        let mut recorded = self.work.history.recorded.clone();
        if self.git_files().summary(&self.work.changes).head.is_none() {
            recorded = Recorded { branch: branch.clone(), base: base.clone(), commits: Vec::new() };
        } else if recorded.commits.is_empty() || recorded.commits.last() != base.as_ref() {
            return Recorded::default();
        }
        recorded.commits.push(id);
        if is_on_its_base && recorded.branch == branch { recorded } else { Recorded::default() }
    }

    /// The mtimes of the real git directories. They change whenever git, or a commit of ours, locks `HEAD` or the
    /// index.
    fn git_activity(&self) -> Vec<Option<SystemTime>> {
        let dirs = self.tree.layout.checked_out_dirs().into_iter().flat_map(|dir| [dir.into(), dir.join("reftable")]);
        dirs.map(|dir: PathBuf| dir.metadata().and_then(|found| found.modified()).ok()).collect()
    }

    /// Fails if a signal was received. A signal that already ended a step does not count, because the caller chose to
    /// continue.
    fn check_not_interrupted(&self) -> Result<()> {
        let is_new = |signal: &i32| !self.work.history.steps.iter().any(|step| step.exit_code == 128 + signal);
        self.options.control.received().filter(is_new).map_or(Ok(()), |signal| Err(Error::interrupted(signal)))
    }

    /// Writes what [`Self::git_commit`] would record as a commit on a new branch of the real repository, and returns
    /// its id. The attempt, the tree and the index stay as they are, and no commit hook runs.
    pub fn export(&mut self, branch: &str, message: &str) -> Result<String> {
        git::check_new_branch(&self.git_outside()?, branch)?;
        self.unmount_undamaged().map_err(|error| error.because("not exported"))?;
        self.work.refuse_markers(self.name(), self.attempt_lock.contents()).map_err(|it| it.because("not exported"))?;
        // Unless the attempt has commits of its own, this one goes on top of whatever was committed outside meanwhile.
        let (mut changes, is_on_top) =
            (self.work.changes.clone(), self.git_files().summary(&self.work.changes).head.is_none());
        if let Some(in_tree) = changes.roots.first_mut().filter(|_| is_on_top) {
            git::merge_with_tree(in_tree, &self.tree.dir()?, self.attempt_lock.contents());
        }
        let (packed, changes, notes) =
            self.with_selection(changes, &self.held_back(false)?, |git, selection, known| {
                if is_on_top {
                    selection.check_is_current()?;
                }
                let Some(packed) = selection.pack(git, message, known)? else { return Ok(None) };
                self.check_new_commits(git, Some(&packed.commit)).map_err(|it| {
                    if it.kind() == ErrorKind::Protected { it.with_kind(ErrorKind::Failed) } else { it }
                })?;
                Ok(Some(packed))
            })?;
        self.notes.extend(notes);
        let packed = packed.ok_or_else(|| {
            Error::failed(format!("{} has no change that git would record", self.name()))
                .with_hint("ignored files, and files that existed untracked, are never exported")
        })?;
        self.check_not_interrupted()?;
        packed.unpack(&self.git_outside()?, branch, &changes, self.attempt_lock.contents())?;
        Ok(packed.commit)
    }

    fn git_files(&self) -> git::GitFiles<'_> {
        git::GitFiles { layout: &self.tree.layout, contents: self.attempt_lock.contents() }
    }

    /// The paths at which the attempt's changes must be hidden from our git commands.
    fn held_back(&self, allow_git_config: bool) -> Result<Vec<PathBuf>> {
        if allow_git_config {
            return Ok(Vec::new());
        }
        let (_, held) = self.git_files().rewrite(&self.work.changes, false)?;
        Ok(held.into_iter().map(|held| held.path).chain(self.tree.layout.settings()).collect())
    }

    /// Mounts `visible` without the changes at `held_back`, and calls `act`. It gets git in that mount, the selected
    /// changes, and the commit that the real `HEAD` names.
    ///
    /// Returns its result, the changes in that mount, and warnings about what was left out.
    fn with_selection<T>(
        &self,
        mut visible: ChangeSet,
        held_back: &[PathBuf],
        act: impl FnOnce(&Git<'_>, &Selection, Option<&str>) -> Result<T>,
    ) -> Result<(T, ChangeSet, Vec<String>)> {
        copy_changes_at(held_back, &ChangeSet::default(), &mut visible)?;
        let in_tree = visible.roots.first().ok_or_else(|| Error::failed("the attempt covers no tree"))?;
        let candidates =
            Candidates::of(&self.tree.layout, in_tree, &self.tree.dir()?, self.attempt_lock.contents(), is_author)?;
        let elsewhere =
            |top| format!("changes in {top} are not in the git commit, since that is a repository of its own");
        let untouched = Work::new(&self.tree)?.changes;
        let (standing, _) = self.with_git_in(&untouched, |git| candidates.user_state(git))?;
        let mut notes: Vec<_> = candidates.nested.iter().map(elsewhere).collect();
        share_new_dirs(&self.tree.layout.checked_out_dirs(), &mut visible);
        let (result, changes) = self.with_git_in(&visible, |git| {
            let selection = candidates.select(git, &standing)?;
            notes.extend(selection.overlooked.iter().map(|path| {
                format!("{path} is not in the git commit, since it is marked assume-unchanged or skip-worktree")
            }));
            act(git, &selection, standing.head.as_deref())
        })?;
        Ok((result, changes, notes))
    }

    fn with_git_in<T>(&self, changes: &ChangeSet, act: impl FnOnce(&Git<'_>) -> Result<T>) -> Result<(T, ChangeSet)> {
        let mounted = self.mount_with(changes, false)?;
        let control = &self.options.control;
        let run = |launch| {
            self.check_not_interrupted()?;
            interruptible(control, || mounted.run(STEP, launch, control))
        };
        let git = self.git(Place::Inside(&run), self.environment(&[], Vec::new()).into_iter().collect())?;
        let git = if self.options.sandbox.is_some() { git.signed_by(self.git_outside()?) } else { git };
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

    /// Decides what to push. It must be called before the changes land.
    pub(super) fn plan_push(&self, allow_git_config: bool) -> Result<PushPlan> {
        let held_back = if allow_git_config { Vec::new() } else { self.tree.layout.settings() };
        PushPlan::new(&self.git_outside()?, &self.work.changes, &held_back)
    }

    pub(super) fn push(&self, plan: Result<PushPlan>, report: &mut Report) -> Result<()> {
        let pushed = self.check_not_interrupted().and(plan).and_then(|plan| plan.push(&self.git_outside()?)).map_err(
            |error| {
                let error = error.because("the branch was not pushed").with_kind(ErrorKind::Push);
                let hint = error.hint().map(|hint| format!("{hint}\n")).unwrap_or_default();
                error.with_hint(hint + "the git commit is intact, on the local branch")
            },
        )?;
        report
            .warnings
            .push(pushed.map_or("there was no new git commit to push".into(), |to| format!("pushed to {to}")));
        Ok(())
    }
}

/// Whether a builder or a fixer wrote a change, and not only a verifier, the scorer or our own git commit.
fn is_author(by: &Authors) -> bool {
    by.steps.iter().any(|step| !step.starts_with("verify:") && !matches!(&**step, "score" | STEP))
}
