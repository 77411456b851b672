//! Commits all or part of an attempt's changes.
//!
//! This selects the paths, merges, and prepares git's files. The crate's `commit` module then detects conflicts and
//! writes to the tree.

use std::fs::File;
use std::path::PathBuf;

use parking_lot::Mutex;

use super::history::record_files;
use super::retention::classifier::note_for_undo;
use super::review::CommitOptions;
use super::{Attempt, covered, mtimes};
use crate::change::{ChangeSet, Policy, RelPath, RootChanges};
use crate::commit;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::git;
use crate::mount::Mounted;
use crate::report::{GitSummary, LastVerdict, Reason, Report, Verdict};
use crate::sandbox::gitfile;
use crate::store::Manifest;
use crate::sys::heap;
use crate::sys::threads::{beside, detach, is_many};

/// How many times to try a commit that conflicts with a git command running outside.
pub(super) const TRIES: usize = 3;

/// From this many files on, the layer's memory is worth giving back before the commit takes its own.
const TRIM_FROM: usize = 1000;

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
            (self.work, self.is_part) = (part, true);
            covered::follow_unchanged_roots(&mut self.work.changes);
            self.tree.layout.roots.truncate(self.work.changes.roots.len());
            rest.into_manifest()
        });
        let rest = rest.transpose()?;
        self.refuse_damage(options.force).map_err(untouched)?;
        if !options.force {
            let allowed = self.work.refuse_markers(self.name(), self.attempt_lock.contents());
            let allowed =
                allowed.and_then(|()| self.refuse_protected()).and_then(|()| self.refuse_git_commits(unmount));
            allowed.map_err(untouched)?;
        } else {
            // They are to land, in a git commit too. The attempt as it is stored still knows of them.
            self.work.history.marked.clear();
        }
        let staged = self.warn_of_staged_files(unmount).map_err(untouched)?;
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
        let as_kept = (report.verdict.reason, report.last_verdict.clone());
        if !options.verify.is_empty() {
            unmount();
            self.verify_landing(options, report).map_err(untouched)?;
        }
        let push = options.push.then(|| self.plan_push(options.allow_git_config));
        let landed = match push.as_ref().and_then(|plan| plan.as_ref().err()?.signal()) {
            Some(signal) => Err(Error::interrupted(signal)),
            None => self.apply(options, rest.as_ref(), unmount, report),
        };
        // The verifiers passed only what was to land.
        landed.inspect_err(|_| (report.verdict.reason, report.last_verdict) = as_kept)?;
        report.warnings.extend(staged);
        report.warnings.extend(report.last_verdict.as_ref().and_then(caution));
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
        // A person may commit what was rejected. That succeeds, but does not make it pass.
        report.verdict = Verdict { reason: self.work.history.rejection().unwrap_or_default(), ..Verdict::default() };
        if self.work.changes.is_empty()
            && options.paths.is_empty()
            && options.verify.is_empty()
            && !self.attempt_lock.is_kept()?
        {
            return described.map(|()| false);
        }
        // Save the changes even if they cannot be described.
        self.save().and(described).map(|()| true)
    }

    fn merge_outside_changes(&mut self, options: &CommitOptions) -> Result<()> {
        if options.merge || options.force {
            self.work.changes.accept_replaced_roots();
        }
        if options.merge { git::merge_with_roots(&mut self.work.changes, self.attempt_lock.contents()) } else { Ok(()) }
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
        let (changes, notes) = (&self.work.changes, &self.notes);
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
            let annotate = || {
                let attachments = record_files::for_commit(report, notes, &rewritten, git_files.contents);
                Ok(commit::Annotations { note: note_for_undo(git_files, &rewritten, report)?, attachments })
            };
            let how = commit::Options {
                force: options.force,
                remainder: rest,
                part: None,
                annotate: Some(&annotate),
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

    fn add_merge_hint(&self, error: Error, options: &CommitOptions) -> Error {
        if error.kind() != ErrorKind::Conflict || !options.merge {
            return error;
        }
        let name = self.name();
        error.with_hint(format!(
            "the two sides do not merge: `overlay-run resolve {name}` lets you mend that in the attempt, and \
             `overlay-run commit --merge --force {name}` takes the attempt's side"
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

/// Says that what landed had not passed.
fn caution(last: &LastVerdict) -> Option<String> {
    let why = last.message.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
    (last.reason != Reason::Passed || last.changed_since).then(|| format!("its last verdict: {last}{why}"))
}

fn untouched(error: Error) -> Error {
    error.because("not committed")
}

pub(super) fn unfinished(cause: String) -> String {
    format!("the changes landed, but {cause}")
}
