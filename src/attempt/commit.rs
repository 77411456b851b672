//! Commits all or part of an attempt's changes.
//!
//! This selects the paths, merges, and prepares git's files. The crate's `commit` module then detects conflicts and
//! writes to the tree.

use std::fs::File;
use std::path::PathBuf;

use parking_lot::Mutex;

use super::damage::Skipped;
use super::history::record_files;
use super::retention::classifier::note_for_undo;
use super::work::Work;
use super::{Attempt, mtimes};
use crate::change::{Body, ChangeSet, Policy, RelPath, Root, RootChanges};
use crate::commit;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::git;
use crate::mount::Mounted;
use crate::report::{GitSummary, Report, Verdict};
use crate::sandbox::gitfile;
use crate::store::Manifest;
use crate::sys::dir::Dir;
use crate::sys::heap;
use crate::sys::threads::{beside, detach, is_many};

/// How many times to try a commit that conflicts with a git command running outside.
pub(super) const TRIES: usize = 3;

/// From this many files on, the layer's memory is worth giving back before the commit takes its own.
const TRIM_FROM: usize = 1000;

/// How to commit.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CommitOptions {
    /// Commit only the changes at or beneath these paths, and those that they depend on, such as a new parent
    /// directory. The rest stays kept. Each path is absolute, or relative to the directory from which the tree was
    /// found.
    pub paths: Vec<PathBuf>,
    /// Merge text files that also changed outside. One that does not merge cleanly is still a conflict.
    pub merge: bool,
    /// Take the attempt's side in a conflict, and land protected files and those that lack a write. Undoing the commit restores what this
    /// overwrites.
    pub force: bool,
    /// Leave out the [damaged](crate::Damaged) paths, and the changes that depend on them. They stay kept.
    pub skip_damaged: bool,
    /// Land git hooks and settings instead of holding them back.
    pub allow_git_config: bool,
    /// First record what lands as a git commit with this message, as [`Attempt::git_commit`] does.
    pub git_commit: Option<String>,
    /// Once it has landed, push the branch, if the attempt moved it.
    pub push: bool,
}

impl Attempt {
    /// Commits, and says in `report` what landed.
    ///
    /// Unmounting is mostly waiting, so it goes on during the commit: on another thread, if there are many files.
    pub(super) fn land(&mut self, options: &CommitOptions, report: &mut Report) -> Result<()> {
        if let Err(fault) = self.check() {
            return self.describe_and_save(report).and(Err(fault));
        }
        // Each descriptor reports a write error once. So this one, whose sync counts, is opened before the head start.
        let open = || self.attempt_lock.contents().file(b"").context(|| "cannot open the attempt's folder");
        let (contents, files) = (open()?, self.mounted.as_ref().map_or(0, Mounted::files_made));
        if is_many(files) {
            let early = open()?;
            detach("sync", move || _ = rustix::fs::syncfs(early));
        }
        self.collect_changes()?;
        self.verify_contents()?;
        if !is_many(files) {
            let unmounting = Mutex::new(self.mounted.take().and_then(Mounted::begin_to_unmount));
            let landed = self.land_while_unmounting(files, &contents, &|| *unmounting.lock() = None, options, report);
            // After a failure the attempt is kept, and its layers must not outlast its lock.
            self.unmounting = unmounting.into_inner().filter(|_| landed.is_ok());
            return landed;
        }
        let mounted = Mutex::new(self.mounted.take());
        // A second call waits for the first.
        let unmount = || {
            let mut mounted = mounted.lock();
            if mounted.take().map(drop).is_some() && files >= TRIM_FROM {
                heap::trim();
            }
        };
        beside(files, unmount, || self.land_while_unmounting(files, &contents, &unmount, options, report)).1
    }

    fn land_while_unmounting(
        &mut self,
        files: usize,
        contents: &File,
        unmount: &(dyn Fn() + Sync),
        options: &CommitOptions,
        report: &mut Report,
    ) -> Result<()> {
        if !self.prepare_commit(files, contents, options, report)? {
            return Ok(());
        }
        let rest = self.select(options)?.map(|(part, rest)| {
            self.work = part;
            rest.into_manifest()
        });
        let rest = rest.transpose()?;
        self.refuse_damage(options.force).map_err(|error| error.because("not committed"))?;
        if !options.force {
            let allowed = self.refuse_protected().and_then(|()| self.refuse_hidden_changes(unmount));
            allowed.map_err(|error| error.because("not committed"))?;
        }
        self.merge_outside_changes(options)?;
        if let Some(message) = &options.git_commit {
            unmount();
            // Our own git commit builds on the repository as it is now.
            self.baseline = git::Baseline::take(&self.tree.layout);
            // Do not check here for files that changed outside. The commit will refuse them, or force them.
            self.record_if(|_| Ok(()), message, options.allow_git_config)?;
            // If the commit fails, the attempt is still kept as it was before this.
            self.is_saved = true;
        }
        // A merge can copy a setuid bit from the tree to a file that a sandboxed step wrote. It must be stripped again.
        let may_be_rearmed = options.merge && self.work.history.sandbox.is_some();
        if rest.is_some() || options.git_commit.is_some() || may_be_rearmed {
            self.describe(report)?;
        }
        let push = options.push.then(|| self.plan_push(options.allow_git_config));
        if let Some(signal) = push.as_ref().and_then(|plan| plan.as_ref().err()?.signal()) {
            return Err(Error::interrupted(signal));
        }
        self.apply(options, rest.as_ref(), unmount, report)?;
        report.warnings.extend(rest.map(|_| format!("the rest of {} stays kept", self.name())));
        push.map_or(Ok(()), |push| self.push(push, report))
    }

    /// Describes the changes and saves them, so that neither a conflict nor a crash can lose them. Says whether there
    /// is anything to commit.
    fn prepare_commit(
        &mut self,
        files: usize,
        contents: &File,
        options: &CommitOptions,
        report: &mut Report,
    ) -> Result<bool> {
        let sync = || if is_many(files) { rustix::fs::syncfs(contents) } else { Ok(()) };
        let (synced, described) = beside(files, sync, || self.describe(report));
        synced.context(|| "cannot write the attempt's files to disk")?;
        report.verdict = Verdict::default();
        if self.work.changes.is_empty() && options.paths.is_empty() && !self.attempt_lock.is_kept()? {
            return described.map(|()| false);
        }
        // Save the changes even if they cannot be described.
        self.save().and(described).map(|()| true)
    }

    fn merge_outside_changes(&mut self, options: &CommitOptions) -> Result<()> {
        if options.merge || options.force {
            accept_replaced_roots(&mut self.work.changes);
        }
        for changes in self.work.changes.roots.iter_mut().filter(|_| options.merge) {
            let root = changes.root.path();
            let dir = Dir::open(root).context(|| format!("cannot open {}", root.display()))?;
            git::merge_with_tree(changes, &dir, self.attempt_lock.contents());
        }
        Ok(())
    }

    /// Lands `self.work`, leaving `rest` kept.
    fn apply(
        &mut self,
        options: &CommitOptions,
        rest: Option<&Manifest>,
        unmount: &(dyn Fn() + Sync),
        report: &mut Report,
    ) -> Result<()> {
        let roots: Vec<_> = self.work.changes.roots.iter().map(|changes| changes.root.clone()).collect();
        let (locked, recovery) = self.tree.lock(&roots)?;
        report.warnings.extend(recovery.map(|recovery| recovery.to_string()));
        mtimes::before_commit(
            &self.tree,
            &self.work.history.periods,
            &mut self.work.changes,
            self.attempt_lock.contents(),
        );
        let as_kept = report.git.clone();
        let mut landed = self.commit_with(&locked, options, rest, unmount, report);
        // The lock keeps other runs out, but git itself can move the branch again.
        for _ in 0..TRIES {
            if !landed.as_ref().is_err_and(|error| self.is_conflict_in_git(error)) {
                break;
            }
            unmount();
            if !self.replay_git_commits(options.allow_git_config)? {
                break;
            }
            self.describe(report)?;
            landed = self.commit_with(&locked, options, rest, unmount, report);
        }
        landed.inspect_err(|_| report.git = as_kept)
    }

    fn commit_with(
        &self,
        locked: &commit::Locked,
        options: &CommitOptions,
        rest: Option<&Manifest>,
        unmount: &(dyn Fn() + Sync),
        report: &mut Report,
    ) -> Result<()> {
        let changes = &self.work.changes;
        let git_files = git::GitFiles { layout: &self.tree.layout, contents: self.attempt_lock.contents() };
        if options.force {
            let summary = git_files.summary_if_forced(changes);
            report.git = GitSummary { head: summary.head, refs: summary.refs, index: summary.index };
        }
        let mut tries = 1;
        let receipt = loop {
            let (mut rewritten, held) = git_files.rewrite(changes, options.allow_git_config)?;
            if self.work.history.sandbox.is_some() && !options.allow_git_config {
                gitfile::check(&rewritten, self.attempt_lock.contents())?;
            }
            git_files.reconcile(&mut rewritten, &self.work.git, options.force)?;
            report.hold_back(held);
            let attach = || record_files::for_commit(report, &self.notes, &rewritten, git_files.contents);
            let (attachments, note) =
                beside(report.changes.len(), attach, || note_for_undo(git_files, &rewritten, report));
            let how = commit::Options {
                force: options.force,
                remainder: rest,
                part: None,
                note: note?,
                attachments,
                // Unmount first. Otherwise the FUSE server's threads could receive a signal, and its inotify watches
                // would report every step of the commit.
                before_swapping: Some(unmount),
                progress: self.options.progress.as_deref().map(|tell| tell as _),
            };
            match locked.commit(&self.attempt_lock, &rewritten, how) {
                Err(error) if tries < TRIES && is_retryable_conflict(&error, &rewritten) => tries += 1,
                result => break result.map_err(|error| self.add_merge_hint(error, options))?,
            }
        };
        report.changes.retain(|change| !report.held_back.iter().any(|held| change.path.starts_with(held)));
        report.commit = receipt.id;
        report.warnings.extend(receipt.unfinished.map(unfinished));
        Ok(())
    }

    /// Splits the work into the part that `options` asks for and the rest. Returns `None` if the part is all of it.
    fn select(&self, options: &CommitOptions) -> Result<Option<(Work, Work)>> {
        let mut wanted = options.paths.iter().map(|path| self.tree.locate(path)).collect::<Result<Vec<_>>>()?;
        if wanted.iter().any(|path| path.is_empty()) {
            wanted.clear();
        }
        let skipped = if options.skip_damaged { Skipped::of(&self.work.changes)? } else { Skipped::default() };
        if wanted.is_empty() && skipped.is_empty() {
            return Ok(None);
        }
        let whole = self.work.in_tree()?;
        let changed = || whole.before.keys().chain(whole.after.keys()).chain(whole.rules.damaged.keys());
        if let Some(idle) = wanted.iter().find(|&wanted| !changed().any(|path| path.is_within(wanted))) {
            return Err(Error::usage(format!("the attempt has no change at {idle}"))
                .with_hint(format!("`overlay-run status {}` lists its changes", self.name())));
        }
        // A ref or an index that landed without its objects would leave the repository corrupt.
        let gits = git::GitDirs::find(whole, &self.tree.dir()?);
        let is_inside = |path: &&RelPath| gits.contains(path) && path.parent().is_some_and(|dir| gits.contains(&dir));
        if let Some(inside) = wanted.iter().find(is_inside) {
            return Err(Error::usage(format!("{inside} is part of a git directory, whose changes land together"))
                .with_hint("name the git directory itself"));
        }
        let is_wanted = |path: &RelPath| wanted.is_empty() || wanted.iter().any(|wanted| path.is_within(wanted));
        let (mut part, mut rest) = whole.split_around(is_wanted, &skipped.paths);
        for side in [&mut part, &mut rest] {
            git::hook_index::carry_marks(whole, side);
        }
        let (mut part, mut rest) = (ChangeSet { roots: vec![part] }, ChangeSet { roots: vec![rest] });
        let (with_others, without) =
            if wanted.is_empty() && !skipped.git { (&mut part, &mut rest) } else { (&mut rest, &mut part) };
        for other in self.work.changes.roots.iter().skip(1) {
            with_others.roots.push(other.clone());
            without.roots.push(RootChanges { root: other.root.clone(), ..RootChanges::default() });
        }
        if rest.roots.iter().all(|changes| only_retimes(changes) && changes.rules.damaged.is_empty()) {
            return Ok(None);
        }
        Ok(Some((self.work.with_changes(part), self.work.with_changes(rest))))
    }

    fn add_merge_hint(&self, error: Error, options: &CommitOptions) -> Error {
        if error.kind() != ErrorKind::Conflict || !options.merge {
            return error;
        }
        let name = self.name();
        error.with_hint(format!(
            "the two sides do not merge: see `overlay-run diff {name}`, then edit the tree, commit other paths, or take \
             the attempt's side with `overlay-run commit --merge --force {name}`"
        ))
    }
}

/// Whether a commit that failed with `error` is worth retrying. It is if the only conflicts are at guarded git files or
/// in object directories. Git may only have refreshed the index or added an object since `changes` were prepared.
pub(super) fn is_retryable_conflict(error: &Error, changes: &ChangeSet) -> bool {
    let is_gits = |path: &PathBuf| {
        changes.roots.iter().any(|RootChanges { root, rules, .. }| {
            RelPath::within(root.path(), path).is_some_and(|path| {
                let mut within = rules.treatments.range(&path..).take_while(|(other, _)| other.is_within(&path));
                rules.guards.contains_key(&path) || within.any(|(_, treatment)| treatment.policy != Policy::Conflict)
            })
        })
    };
    error.kind() == ErrorKind::Conflict && error.conflicts().iter().all(is_gits)
}

/// Whether nothing changes but timestamps.
pub(super) fn only_retimes(changes: &RootChanges) -> bool {
    let retimed = |(path, node): (&RelPath, &crate::change::Node)| {
        matches!(node.body, Body::Existing { altered } if !altered.beyond_times()) && node.from.as_ref() == Some(path)
    };
    changes.before.len() == changes.after.len() && changes.after.iter().all(retimed)
}

/// Retargets the changes at the directories that are now at the roots' paths. Each changed path is still checked for a
/// conflict.
pub(super) fn accept_replaced_roots(changes: &mut ChangeSet) {
    for changes in &mut changes.roots {
        if let Ok(now) = Root::at(changes.root.path()) {
            changes.root = now;
        }
    }
}

pub(super) fn unfinished(cause: String) -> String {
    format!("the changes landed, but {cause}")
}
