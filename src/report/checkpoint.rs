//! A numbered state of an attempt.

use std::time::SystemTime;

use serde::Serialize;

use super::json::timestamp;
use crate::store::{MarkKind, Numbered};

/// A state to which an attempt can return: the end of a run, or a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Checkpoint {
    /// Its number, from 1.
    pub number: usize,
    /// Whether it is the end of a run.
    pub is_run: bool,
    /// The label that it was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// When it was recorded.
    #[serde(serialize_with = "timestamp")]
    pub at: SystemTime,
}

impl Checkpoint {
    pub(crate) fn all(numbered: &[Numbered]) -> Vec<Self> {
        let of = |(number, Numbered { at, kind, .. }): (usize, &Numbered)| {
            let label = if let MarkKind::Checkpoint(label) = kind { label.clone() } else { None };
            Self { number, is_run: *kind == MarkKind::Run, label, at: (*at).into() }
        };
        (1..).zip(numbered).map(of).collect()
    }
}
