//! The result of one candidate in a race, as the report shows it.

use serde::{Deserialize, Serialize};

use super::step_record::StepRecord;
use super::verdict::Verdict;

/// How one candidate of a race did.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Candidate {
    /// Its builder.
    pub command: String,
    /// Whether it is the winner.
    pub won: bool,
    /// `None` if the race was over before it had one.
    pub verdict: Option<Verdict>,
    /// Its last score.
    pub score: Option<f64>,
    /// How long it ran.
    pub seconds: f64,
    /// Its steps, in order.
    pub steps: Vec<StepRecord>,
}
