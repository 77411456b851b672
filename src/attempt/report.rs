//! What became of an attempt. This is the JSON report, and the one place where a result becomes an exit status.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize, Serializer};

use super::{Candidate, Change, StepRecord};
use crate::error::{Error, ErrorKind};
use crate::git::Held;

pub(super) const REJECTED: i32 = 121;
pub(super) const TIMED_OUT: i32 = 124;

impl ErrorKind {
    /// The status with which the command line exits for such an error.
    pub fn exit_code(self) -> i32 {
        match self {
            Self::Usage => 2,
            Self::Limit | Self::GitCommit => REJECTED,
            Self::Conflict => 122,
            Self::Push => 123,
            Self::Failed => 125,
            Self::CommandNotRunnable => 126,
            Self::CommandNotFound => 127,
        }
    }
}

/// How an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// Its changes are in the tree.
    Committed,
    /// Its changes are gone, and the tree is untouched.
    RolledBack,
    /// Its changes are stored, and the tree is untouched.
    Kept,
    /// The tree changed outside it, so it was kept and the tree is untouched.
    Conflict,
}

/// Why an attempt passed or failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// Nothing was wrong.
    #[default]
    Passed,
    /// The builder did not exit with 0.
    BuilderFailed,
    /// A verifier did not exit with 0.
    VerifyFailed,
    /// The score is higher than it was.
    ScoreWorse,
    /// A protected path changed.
    ProtectedPath,
    /// The attempt went past a limit.
    Limit,
    /// Its changes could not be recorded as a git commit.
    GitCommitFailed,
    /// It was committed, but the branch could not be pushed.
    PushFailed,
    /// A step took too long.
    Timeout,
    /// A signal stopped the run.
    Interrupted,
    /// overlay-run itself failed.
    Error,
}

/// Whether an attempt passed, and why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The kind of result.
    pub reason: Reason,
    /// The status with which the command line exits.
    pub exit_code: i32,
    /// What went wrong, in words.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// What to do next.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
}

impl Verdict {
    pub(super) fn failed(reason: Reason, exit_code: i32, message: String) -> Self {
        Self { reason, exit_code, message: Some(message), hint: None }
    }

    pub(super) fn interrupted(signal: i32, exit_code: i32) -> Self {
        Self::failed(Reason::Interrupted, exit_code, format!("interrupted by {}", super::step::signal_name(signal)))
    }

    /// Whether the attempt passed.
    pub fn passed(&self) -> bool {
        self.reason == Reason::Passed
    }
}

impl From<&Error> for Verdict {
    fn from(error: &Error) -> Self {
        if let Some(signal) = error.signal() {
            let verdict = Self::failed(Reason::Interrupted, 128 + signal, error.to_string());
            return Self { hint: error.hint().map(str::to_owned), ..verdict };
        }
        let reason = match error.kind() {
            ErrorKind::CommandNotFound | ErrorKind::CommandNotRunnable => Reason::BuilderFailed,
            ErrorKind::Limit => Reason::Limit,
            ErrorKind::GitCommit => Reason::GitCommitFailed,
            ErrorKind::Push => Reason::PushFailed,
            // The steps passed; the outcome tells of the conflict.
            ErrorKind::Conflict => Reason::Passed,
            ErrorKind::Usage | ErrorKind::Failed => Reason::Error,
        };
        Self {
            hint: error.hint().map(str::to_owned),
            ..Self::failed(reason, error.kind().exit_code(), error.to_string())
        }
    }
}

/// What an attempt did to git's own files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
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
    /// Its steps, in order.
    pub steps: Vec<StepRecord>,
    /// Its changes to work-tree paths, in path order.
    pub changes: Vec<Change>,
    /// Its changes to git's own files.
    pub git: GitSummary,
    /// The paths whose changes do not land, or not in full.
    #[serde(serialize_with = "all_lossy")]
    pub held_back: Vec<PathBuf>,
    /// For each config file among those, the keys that do not land.
    #[serde(skip_serializing_if = "BTreeMap::is_empty", serialize_with = "by_lossy")]
    pub held_back_keys: BTreeMap<PathBuf, Vec<String>>,
    /// The paths that also changed outside.
    #[serde(serialize_with = "all_lossy")]
    pub conflicts: Vec<PathBuf>,
    /// The git directories that it removes. For a sandboxed attempt, also what was left out of it, and what in it will run later or leads out of the tree.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cautions: Vec<String>,
    /// The parts of repositories in the tree that lie outside what the attempt covers, and that changed while it ran.
    /// No rollback or undo takes those changes back.
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "all_lossy")]
    pub changed_outside: Vec<PathBuf>,
    /// What else the user should know.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// How each candidate did, if it ran in a race.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub candidates: Vec<Candidate>,
    /// How many requests of each kind the mount served.
    pub requests: BTreeMap<String, u64>,
}

impl Report {
    pub(super) fn new(attempt: &str, tree: &Path, outcome: Outcome, verdict: Verdict) -> Self {
        let (steps, changes, git, held_back, conflicts, warnings, candidates, requests) = Default::default();
        let (attempt, tree) = (attempt.into(), tree.into());
        Self {
            version: 1,
            attempt,
            tree,
            outcome,
            verdict,
            steps,
            changes,
            git,
            held_back,
            held_back_keys: BTreeMap::new(),
            conflicts,
            cautions: Vec::new(),
            changed_outside: Vec::new(),
            warnings,
            candidates,
            requests,
        }
    }

    /// The report of a run on `tree` that `error` stopped before it began.
    pub fn not_begun(tree: &Path, error: &Error) -> Self {
        Self::new("", tree, Outcome::RolledBack, error.into())
    }

    pub(super) fn hold_back(&mut self, held: Vec<Held>) {
        let shown = |held: &Held| held.path.strip_prefix(&self.tree).unwrap_or(&held.path).to_owned();
        self.held_back = held.iter().map(shown).collect();
        self.held_back_keys =
            held.into_iter().filter(|held| !held.keys.is_empty()).map(|held| (shown(&held), held.keys)).collect();
    }

    /// Records that `error` kept the attempt from ending as intended.
    pub(super) fn fail(&mut self, outcome: Outcome, error: &Error) {
        self.outcome = match error.kind() {
            ErrorKind::Conflict => Outcome::Conflict,
            ErrorKind::Push => Outcome::Committed,
            _ => outcome,
        };
        self.verdict = error.into();
        self.conflicts =
            error.conflicts().iter().map(|path| path.strip_prefix(&self.tree).unwrap_or(path).into()).collect();
    }
}

pub(super) fn lossy<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&path.to_string_lossy())
}

pub(super) fn all_lossy<S: Serializer>(paths: &[PathBuf], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(paths.iter().map(|path| path.to_string_lossy()))
}

fn by_lossy<S: Serializer>(map: &BTreeMap<PathBuf, Vec<String>>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(map.iter().map(|(path, keys)| (path.to_string_lossy(), keys)))
}
