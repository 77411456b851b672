//! An attempt's results as people and JSON see them: its steps, verdict, changes and patches.

mod candidate;
mod checkpoint;
mod damaged;
mod file_diff;
mod json;
mod last_verdict;
pub mod listing;
mod sentence;
mod state;
mod step_record;
mod traffic;
mod untracked;
mod verdict;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

pub use self::candidate::Candidate;
pub use self::checkpoint::Checkpoint;
pub use self::damaged::Damaged;
pub use self::file_diff::{FileDiff, Sides, file_diffs};
pub use self::json::{all_lossy, lossy, timestamp};
use self::json::{by_lossy, some_timestamp};
pub use self::last_verdict::LastVerdict;
pub use self::listing::{Action, Change, FileType, Labels};
pub use self::sentence::sentence;
pub use self::state::AttemptState;
pub use self::step_record::StepRecord;
pub use self::traffic::Traffic;
pub use self::untracked::lost_untracked;
pub use self::verdict::{REJECTED, Reason, TIMED_OUT, Verdict};
use crate::change::ChangeSet;
use crate::error::{Error, ErrorKind};
use crate::git::HeldBack;

/// How an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// Its changes are in the tree.
    Committed,
    /// Its changes are discarded, and the tree is untouched.
    RolledBack,
    /// Its changes are stored, and the tree is untouched.
    Kept,
    /// The tree changed outside it, so it was kept and the tree is untouched.
    Conflict,
}

/// What an attempt did to git's own files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GitSummary {
    /// The commit that `HEAD` named before and after, if that changed. An unborn branch names none.
    pub head: Option<[Option<String>; 2]>,
    /// The refs that changed.
    pub refs: Vec<String>,
    /// Whether the index's entries changed.
    pub index: bool,
}

/// Everything about an attempt. It serialises as the JSON report.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The version of the JSON format.
    pub version: u32,
    /// The attempt's name; empty if it failed before it had one.
    pub attempt: String,
    /// The tree's absolute path.
    #[serde(serialize_with = "lossy")]
    pub tree: PathBuf,
    /// How it ended.
    pub outcome: Outcome,
    /// Why.
    #[serde(flatten)]
    pub verdict: Verdict,
    /// What its latest run said of the work, if any did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_verdict: Option<LastVerdict>,
    /// The number of its commit, if changes landed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<u64>,
    /// Whether what was rolled back is in the trash, from which it can be restored.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub in_trash: bool,
    /// Whether a kept attempt has its name, so that it can be restored only under another. Set only for the trash.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub still_kept: bool,
    /// Where it is now. Only [`crate::AttemptView::report`] gives this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<AttemptState>,
    /// When it ended. Only [`crate::AttemptView::report`] gives this.
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "some_timestamp")]
    pub at: Option<SystemTime>,
    /// Its steps, in order.
    pub steps: Vec<StepRecord>,
    /// Its runs and checkpoints, in order. Only a view of a stored attempt gives them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub checkpoints: Vec<Checkpoint>,
    /// Its changes to work-tree paths, in path order.
    pub changes: Vec<Change>,
    /// Whether it says nothing of its changes, because [`crate::Ending::Discard`] found too many.
    #[serde(skip)]
    pub omits_changes: bool,
    /// Its changes to git's own files.
    pub git: GitSummary,
    /// The paths whose changes do not land, or not in full.
    #[serde(serialize_with = "all_lossy")]
    pub held_back: Vec<PathBuf>,
    /// For each config file among those, the keys that do not land.
    #[serde(skip_serializing_if = "BTreeMap::is_empty", serialize_with = "by_lossy")]
    pub held_back_keys: BTreeMap<PathBuf, Vec<String>>,
    /// The paths that also changed outside, or that still have conflict markers.
    #[serde(serialize_with = "all_lossy")]
    pub conflicts: Vec<PathBuf>,
    /// Those of the conflicts that would merge. Only a view of a stored attempt, or a status, gives them.
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "all_lossy")]
    pub mergeable: Vec<PathBuf>,
    /// The paths that do not hold what the steps wrote. After a commit, they are those that it skipped or forced.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub damaged: Vec<Damaged>,
    /// The git directories that it removes. For a sandboxed attempt, also what was stripped from its changes, the files
    /// that tools will run later, and the symlinks that lead out of the tree.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cautions: Vec<String>,
    /// The parts of repositories in the tree that lie outside what the attempt covers, and that changed while it ran.
    /// No rollback or undo takes those changes back.
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "all_lossy")]
    pub changed_outside: Vec<PathBuf>,
    /// The connections that the steps of a sandbox asked its proxy for, in the order of the first of each.
    pub network: Vec<Traffic>,
    /// What else the user should know.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// Those of the warnings that come from retention or the trash. They can name the only copy of a file that is about to be
    /// removed, so show them even where the others are left out.
    #[serde(skip)]
    pub retention_warnings: Vec<String>,
    /// How each candidate did, if it ran in a race.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub candidates: Vec<Candidate>,
    /// How many requests of each kind the mount served.
    pub requests: BTreeMap<String, u64>,
}

impl Report {
    pub(crate) fn new(attempt: &str, tree: &Path, outcome: Outcome, verdict: Verdict) -> Self {
        let (steps, changes, git, held_back, conflicts, warnings, candidates, requests) = Default::default();
        let (attempt, tree) = (attempt.into(), tree.into());
        Self {
            version: 1,
            attempt,
            tree,
            outcome,
            verdict,
            last_verdict: None,
            commit: None,
            in_trash: false,
            still_kept: false,
            state: None,
            at: None,
            steps,
            checkpoints: Vec::new(),
            changes,
            omits_changes: false,
            git,
            held_back,
            held_back_keys: BTreeMap::new(),
            conflicts,
            mergeable: Vec::new(),
            damaged: Vec::new(),
            cautions: Vec::new(),
            changed_outside: Vec::new(),
            network: Vec::new(),
            warnings,
            retention_warnings: Vec::new(),
            candidates,
            requests,
        }
    }

    /// The report of a run on `tree` that failed with `error` before an attempt began.
    pub fn not_begun(tree: &Path, error: &Error) -> Self {
        Self::new("", tree, Outcome::RolledBack, error.into())
    }

    /// Names the damaged paths of `changes`, unless some are named already. A commit describes the whole attempt first,
    /// and then the part that lands.
    pub(crate) fn name_damage(&mut self, changes: &ChangeSet) {
        if self.damaged.is_empty() {
            self.damaged = Damaged::all(&self.tree, changes);
        }
    }

    pub(crate) fn hold_back(&mut self, held: Vec<HeldBack>) {
        let shown = |held: &HeldBack| held.path.strip_prefix(&self.tree).unwrap_or(&held.path).to_owned();
        self.held_back = held.iter().map(shown).collect();
        self.held_back_keys =
            held.into_iter().filter(|held| !held.keys.is_empty()).map(|held| (shown(&held), held.keys)).collect();
    }

    /// Records that `error` kept the attempt from ending as intended.
    pub(crate) fn fail(&mut self, outcome: Outcome, error: &Error) {
        self.outcome = match error.kind() {
            ErrorKind::Conflict => Outcome::Conflict,
            ErrorKind::Push => Outcome::Committed,
            _ => outcome,
        };
        let (reason, failure) = (self.verdict.reason, Verdict::from(error));
        // A conflict says nothing of the work.
        self.verdict = if failure.passed() { Verdict { reason, ..failure } } else { failure };
        self.conflicts =
            error.conflicts().iter().map(|path| path.strip_prefix(&self.tree).unwrap_or(path).into()).collect();
    }
}
