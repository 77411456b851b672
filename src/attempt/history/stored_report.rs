//! A report without its list of changes, as the history stores it. It is JSON, so that fields can be added.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::report::{Candidate, GitSummary, LastVerdict, Outcome, Report, StepRecord, Traffic, Verdict};
use crate::store::Summary;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredReport {
    pub outcome: Option<Outcome>,
    pub verdict: Verdict,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_verdict: Option<LastVerdict>,
    /// The command of the last builder.
    pub command: Vec<String>,
    /// How many changes the report listed.
    pub changes: u64,
    /// See [`Report::omits_changes`].
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub omits_changes: bool,
    steps: Vec<StepRecord>,
    git: GitSummary,
    held_back: Vec<String>,
    held_back_keys: BTreeMap<String, Vec<String>>,
    cautions: Vec<String>,
    changed_outside: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    network: Vec<Traffic>,
    pub warnings: Vec<String>,
    candidates: Vec<Candidate>,
    requests: BTreeMap<String, u64>,
}

impl StoredReport {
    /// For an attempt whose folder is stored too. It leaves out what can be read from there.
    pub fn brief(report: &Report) -> Self {
        let builder = report.steps.iter().rfind(|step| step.id == "builder").or(report.steps.first());
        Self {
            outcome: Some(report.outcome),
            verdict: report.verdict.clone(),
            last_verdict: report.last_verdict.clone(),
            command: builder.map(|step| step.command.clone()).unwrap_or_default(),
            changes: report.changes.len() as u64,
            omits_changes: report.omits_changes,
            changed_outside: report.changed_outside.iter().map(|path| text(path)).collect(),
            warnings: report.warnings.clone(),
            candidates: report.candidates.clone(),
            requests: report.requests.clone(),
            ..Self::default()
        }
    }

    pub fn full(report: &Report) -> Self {
        Self {
            steps: report.steps.clone(),
            git: report.git.clone(),
            held_back: report.held_back.iter().map(|path| text(path)).collect(),
            held_back_keys: report.held_back_keys.iter().map(|(path, keys)| (text(path), keys.clone())).collect(),
            cautions: report.cautions.clone(),
            network: report.network.clone(),
            ..Self::brief(report)
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        // It has no map whose keys are not strings, so this cannot fail.
        serde_json::to_vec(self).unwrap_or_default()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok()
    }

    /// What is stored in an attempt's folder, unless the attempt has changed since.
    pub fn in_folder(folder: &Path) -> Option<Self> {
        Self::decode(&Summary::read(folder)?.note)
    }

    /// What was stored of a run that went to the trash unfinished, until it has been ended there.
    pub fn of_unfinished(folder: &Path) -> Option<Self> {
        Self::decode(&Summary::read_even_if_outdated(folder)?.note).filter(|stored| stored.omits_changes)
    }

    /// Puts in `report` what [`Self::brief`] stored, but for the outcome.
    pub fn add_to(self, report: &mut Report) {
        (report.verdict, report.candidates, report.requests) = (self.verdict, self.candidates, self.requests);
        report.changed_outside = self.changed_outside.into_iter().map(PathBuf::from).collect();
        let new = Vec::from_iter(self.warnings.into_iter().filter(|warning| !report.warnings.contains(warning)));
        report.warnings.extend(new);
    }

    /// The report that [`Self::full`] was given, with no changes.
    pub fn into_report(mut self, attempt: &str, tree: &Path, outcome: Outcome) -> Report {
        use std::mem::take;
        let mut report = Report::new(attempt, tree, outcome, Verdict::default());
        (report.steps, report.git, report.cautions) =
            (take(&mut self.steps), take(&mut self.git), take(&mut self.cautions));
        report.last_verdict = self.last_verdict.take();
        report.network = take(&mut self.network);
        report.held_back = self.held_back.iter().map(PathBuf::from).collect();
        report.held_back_keys =
            take(&mut self.held_back_keys).into_iter().map(|(path, keys)| (path.into(), keys)).collect();
        self.add_to(&mut report);
        report
    }
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}
