//! An attempt's changes and step history, and their conversion to and from the stored manifest.

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::covered;
use super::mtimes::Periods;
use super::review::judgement::Judgement;
use super::review::markers::MarkedFile;
use super::tree::Tree;
use crate::change::{ChangeSet, RelPath, RootChanges};
use crate::error::{Context, Error, Result};
use crate::git::{self, Baseline};
use crate::report::{
    GitSummary, Labels, LastVerdict, Outcome, Reason, Report, StepRecord, Traffic, Verdict, listing, sentence,
};
use crate::sandbox::SandboxHistory;
use crate::store::{AttemptLock, Manifest, Notes};
use crate::sys::dir::Dir;

/// The keys of the manifest's notes. The history and git notes are JSON, so that fields can be added. The labels are
/// postcard, because there is one for each path.
const HISTORY: &str = "history";
const GIT: &str = "git";
const LABELS: &str = "labels";
/// The history note has only the latest steps. Each earlier group of this many is the note `steps.N`, so that logging a
/// step takes the same time however many came before.
const STEPS_PER_NOTE: usize = 32;

#[derive(Clone, Default)]
pub struct Work {
    pub changes: ChangeSet,
    pub history: RunHistory,
    /// The state of the repository that its changes to git's own files depend on.
    pub git: git::Preconditions,
    labels: Labels,
}

/// What happened in the runs so far.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunHistory {
    pub steps: Vec<StepRecord>,
    /// The verdict of the latest run.
    pub verdict: Verdict,
    pub judgement: Judgement,
    /// The files into which `resolve` wrote conflict markers.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub marked: Vec<MarkedFile>,
    /// Set once any run was sandboxed.
    #[serde(rename = "confinement")]
    pub sandbox: Option<SandboxHistory>,
    /// The commits that `--git-commit` made. They can be replayed if the branch moves.
    pub recorded: git::Recorded,
    pub periods: Periods,
    /// The ignored directories whose changes retention removed while the attempt was in the trash.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub lost: BTreeSet<String>,
    #[serde(skip_serializing_if = "Protection::is_empty")]
    pub protection: Protection,
    pub live: LiveSettings,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub network: Vec<Traffic>,
    /// As stored, how many notes have the steps that come before `steps`.
    notes_of_steps: usize,
}

/// The paths that an attempt was started to protect. Every commit of it checks them.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Protection {
    pub globs: Vec<String>,
    pub untracked: bool,
}

impl Protection {
    pub fn is_empty(&self) -> bool {
        self.globs.is_empty() && !self.untracked
    }

    /// The later globs come last, so one that starts with `!` can lift an earlier one.
    pub fn add(&mut self, later: Self) {
        self.globs.retain(|glob| !later.globs.contains(glob));
        self.globs.extend(later.globs);
        self.untracked |= later.untracked;
    }
}

/// The options with which an attempt was last live. They hold when it is made live again.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LiveSettings {
    pub max_size: Option<u64>,
    pub max_files: Option<u64>,
    pub elsewhere: bool,
    pub is_sandboxed: bool,
}

impl RunHistory {
    /// Why the attempt was last rejected, unless it has passed since.
    pub fn rejection(&self) -> Option<Reason> {
        self.judgement.rejection(&self.verdict)
    }

    /// Takes over the options with which the attempt was started `later`. Says whether any is new.
    pub fn keep_options_of(&mut self, later: Self) -> bool {
        let is_new = (&self.protection, self.live) != (&later.protection, later.live);
        if is_new && later.live.is_sandboxed {
            self.sandbox = later.sandbox;
        }
        (self.protection, self.live) = (later.protection, later.live);
        is_new
    }
}

impl Work {
    /// An empty change set over the roots as they are now.
    pub fn new(tree: &Tree) -> Result<Self> {
        let roots = tree.roots()?.into_iter().map(|root| RootChanges { root, ..RootChanges::default() }).collect();
        Ok(Self { changes: ChangeSet { roots }, ..Self::default() })
    }

    pub fn from_manifest(manifest: Manifest) -> Result<Self> {
        fn note<T: DeserializeOwned + Default, E: std::error::Error + Send + Sync + 'static>(
            manifest: &Manifest,
            key: &str,
            parse: impl FnOnce(&[u8]) -> Result<T, E>,
        ) -> Result<T> {
            let parsed = manifest.notes.get(key).map(|bytes| parse(bytes)).transpose();
            parsed.map(Option::unwrap_or_default).context(|| format!("the kept attempt's {key} cannot be read"))
        }
        let mut history: RunHistory = note(&manifest, HISTORY, |bytes| serde_json::from_slice(bytes))?;
        let mut steps = Vec::new();
        for key in (0..history.notes_of_steps).map(steps_key).take_while(|key| manifest.notes.contains_key(key)) {
            steps.append(&mut note(&manifest, &key, |bytes| serde_json::from_slice(bytes))?);
        }
        history.steps.splice(..0, steps);
        history.periods.estimate_if_missing(&manifest.changes, &history.steps);
        if let (Some(sandbox), Some(from), Some(tree)) =
            (&mut history.sandbox, &manifest.moved_from, manifest.changes.roots.first())
        {
            sandbox.follow_move(from, tree.root.path());
        }
        let labels = note(&manifest, LABELS, |bytes| postcard::from_bytes(bytes))?;
        let git = note(&manifest, GIT, |bytes| serde_json::from_slice(bytes))?;
        Ok(Self { changes: manifest.changes, history, git, labels })
    }

    pub fn into_manifest(self) -> Result<Manifest> {
        Ok(Manifest { notes: self.notes()?, changes: self.changes, ..Manifest::default() })
    }

    /// Stores it as the next run of the attempt that `attempt_lock` locks.
    pub fn save(&mut self, attempt_lock: &AttemptLock) -> Result<()> {
        self.as_manifest(|manifest| attempt_lock.save(manifest))
    }

    /// Calls `store` with it as a manifest.
    pub fn as_manifest(&mut self, store: impl FnOnce(&mut Manifest) -> Result<()>) -> Result<()> {
        // Move the changes out and back, because cloning a large change set is slow.
        let mut manifest =
            Manifest { notes: self.notes()?, changes: std::mem::take(&mut self.changes), ..Manifest::default() };
        let saved = store(&mut manifest);
        self.changes = manifest.changes;
        saved
    }

    /// Whether it was stored with its steps grouped as [`Self::history_notes`] groups them. Format 1 has no groups.
    pub fn has_steps_in_groups(&self) -> bool {
        self.history.notes_of_steps == self.history.steps.len() / STEPS_PER_NOTE
    }

    pub fn notes(&self) -> Result<Notes> {
        let mut notes = self.history_notes(0)?;
        notes.extend([Self::git_note(&self.git)?, self.labels_note()?]);
        Ok(notes)
    }

    /// The history, without the notes that have only steps before the one at `index`.
    pub fn history_notes(&self, index: usize) -> Result<Notes> {
        let RunHistory { steps, verdict, sandbox, recorded, periods, lost, protection, live, network, .. } =
            &self.history;
        let (groups, latest) = steps.as_chunks::<STEPS_PER_NOTE>();
        let history = RunHistory {
            steps: latest.into(),
            verdict: verdict.clone(),
            judgement: self.history.judgement.clone(),
            marked: self.history.marked.clone(),
            sandbox: sandbox.clone(),
            recorded: recorded.clone(),
            periods: periods.clone(),
            lost: lost.clone(),
            protection: protection.clone(),
            live: *live,
            network: network.clone(),
            notes_of_steps: groups.len(),
        };
        let groups = groups.iter().enumerate().skip(index / STEPS_PER_NOTE);
        let groups = groups.map(|(number, steps)| (steps_key(number), serde_json::to_vec(&steps[..])));
        let notes = groups.chain([(HISTORY.into(), serde_json::to_vec(&history))]);
        notes.map(|(key, note)| Ok((key, note.context(|| "cannot record the attempt's steps")?.into()))).collect()
    }

    pub fn labels_note(&self) -> Result<(String, ByteBuf)> {
        Ok((LABELS.into(), postcard::to_stdvec(&self.labels).context(|| "cannot record the attempt's labels")?.into()))
    }

    pub fn git_note(git: &git::Preconditions) -> Result<(String, ByteBuf)> {
        Ok((GIT.into(), serde_json::to_vec(git).context(|| "cannot record the state of the repository")?.into()))
    }

    /// The changes within the tree itself.
    pub fn in_tree(&self) -> Result<&RootChanges> {
        self.changes.roots.first().ok_or_else(|| Error::failed("the attempt covers no tree"))
    }

    /// A report of the steps. It lists no changes yet.
    pub fn report(&self, name: &str, tree: &Tree, outcome: Outcome) -> Report {
        let RunHistory { steps, mut verdict, lost, network, .. } = self.history.clone();
        verdict.reason = self.history.rejection().filter(|_| verdict.passed()).unwrap_or(verdict.reason);
        let lost = sentence("to save room, the trash dropped its earlier runs and its changes in", lost.into_iter());
        Report { steps, network, warnings: Vec::from_iter(lost), ..Report::new(name, tree.path(), outcome, verdict) }
    }

    /// Fills `report` with the changes, and with the paths that a commit would hold back. Also records the state of the
    /// repository that the changes depend on.
    pub fn describe(&mut self, tree: &Tree, baseline: &Baseline, contents: &Dir, report: &mut Report) -> Result<()> {
        if let Some(sandbox) = &mut self.history.sandbox {
            sandbox.strip_privileges(&mut self.changes);
            sandbox.keep_other_worktrees(&mut self.changes, &tree.layout);
        }
        let git_files = git::GitFiles { layout: &tree.layout, contents };
        git_files.observe(&mut self.changes, &mut self.git, baseline);
        match git_files.rewrite(&self.changes, false) {
            Ok((_, held)) => report.hold_back(held),
            // This error will stop a commit, but it must not prevent saving the attempt.
            Err(error) => tracing::warn!("{error}"),
        }
        self.list(tree, baseline, contents, report)?;
        if let Some(sandbox) = &self.history.sandbox {
            let changes = self.in_tree()?;
            report.cautions.extend(sandbox.warnings(&tree.layout, &tree.dir()?, changes, &report.changes, contents)?);
        }
        Ok(())
    }

    /// Puts the changes in `report`. A path keeps the label that it first got.
    pub fn list(&mut self, tree: &Tree, baseline: &Baseline, contents: &Dir, report: &mut Report) -> Result<()> {
        let summary = git::GitFiles { layout: &tree.layout, contents }.summary(&self.changes);
        report.git = GitSummary { head: summary.head, refs: summary.refs, index: summary.index };
        report.name_damage(&self.changes);
        // As with the damage, a commit's second call sees only the part that lands.
        report.last_verdict = report.last_verdict.take().or_else(|| self.last_verdict());
        let (dir, mut labels) = (tree.dir()?, std::mem::take(&mut self.labels));
        let changes = self.in_tree()?;
        // The list omits git's own files, so warn separately when a whole repository would be lost.
        let lost = git::lost_repositories(changes, &dir).into_iter().map(ToString::to_string);
        report.cautions = Vec::from_iter(sentence(covered::LOST_REPOSITORIES, lost));
        let others = 1..self.changes.roots.len();
        report.cautions.extend(others.flat_map(|number| covered::git_cautions(&self.changes, number, tree, contents)));
        let listed = listing::list(changes, &dir, contents);
        let paths = listing::unlabelled(&listed, &labels);
        let found = git::label(&tree.layout, baseline, &paths);
        labels.extend(paths.into_iter().map(|(path, ..)| path).zip(found));
        report.changes = listed.iter().map(|one| one.labelled(&labels)).collect();
        report.changes.extend(self.changes.roots.iter().skip(1).flat_map(|other| covered::list(other, contents)));
        self.labels = labels;
        Ok(())
    }

    pub fn last_verdict(&self) -> Option<LastVerdict> {
        self.history.judgement.last(&self.history.verdict, &self.changes)
    }

    /// Labels these directories now, ahead of [`Self::describe_late`].
    pub fn label_dirs(&mut self, tree: &Tree, baseline: &Baseline, dirs: Vec<RelPath>) {
        let paths = Vec::from_iter(dirs.into_iter().map(|dir| (dir, true, true)));
        for (label, (dir, ..)) in git::label(&tree.layout, baseline, &paths).into_iter().zip(paths) {
            self.labels.entry(dir).or_insert(label);
        }
    }

    /// As [`Self::describe`], for a run that ended a while ago. The ignore rules may have changed since, and retention
    /// drops ignored directories first. So a directory counts as ignored only if it is in one that was labelled so then.
    pub fn describe_late(
        &mut self,
        tree: &Tree,
        baseline: &Baseline,
        contents: &Dir,
        report: &mut Report,
    ) -> Result<()> {
        let ignored_then = self.labels.iter().filter(|(_, label)| label.ignored).map(|(path, _)| path.clone());
        let ignored_then = BTreeSet::from_iter(ignored_then);
        self.describe(tree, baseline, contents, report)?;
        let now = report.changes.iter().filter_map(|change| change.ignored_dir.as_ref());
        let mut doubtful = BTreeSet::from_iter(now.filter_map(|dir| RelPath::new(dir.as_os_str().as_encoded_bytes())));
        doubtful.retain(|dir| !ignored_then.contains(dir));
        for dir in &doubtful {
            let within = self.labels.range_mut(dir..).take_while(|(path, _)| path.is_within(dir));
            within.for_each(|(_, label)| label.ignored = false);
        }
        Ok(())
    }

    /// The same history, notes and labels, over other changes.
    pub fn with_changes(&self, changes: ChangeSet) -> Self {
        Self { changes, history: self.history.clone(), git: self.git.clone(), labels: self.labels.clone() }
    }
}

fn steps_key(number: usize) -> String {
    format!("steps.{number}")
}
