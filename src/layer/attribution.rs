//! Records which step and which process made each change.

use std::sync::Arc;

use crate::change::Authors;

/// The name of the process that made a change, if it is known.
pub type Process = Option<Arc<str>>;

/// The steps and the process that changed a node. The value is shared, because thousands of nodes have the same one.
#[derive(Clone, Default)]
pub struct SharedAuthors(pub Option<Arc<Authors>>);

impl SharedAuthors {
    pub fn one(step: Arc<str>, process: Process) -> Self {
        Self(Some(Arc::new(Authors { steps: vec![step], process })))
    }

    /// Returns these authors followed by those of `later`.
    pub fn then(&self, later: &Self) -> Self {
        let (Some(first), Some(second)) = (&self.0, &later.0) else {
            return Self(self.0.clone().or_else(|| later.0.clone()));
        };
        if first.steps == second.steps {
            return if second.process.is_some() { later.clone() } else { self.clone() };
        }
        let mut steps = first.steps.clone();
        steps.extend(second.steps.iter().filter(|step| !first.steps.contains(step)).cloned());
        Self(Some(Arc::new(Authors { steps, process: second.process.clone() })))
    }

    pub fn authors(&self) -> Authors {
        self.0.as_deref().cloned().unwrap_or_default()
    }
}

/// Tracks the running step, to which new changes are credited.
#[derive(Default)]
pub struct Attribution {
    step: Option<Arc<str>>,
    /// The latest result of [`Self::writer`], which is reused while the process stays the same.
    writer: SharedAuthors,
}

impl Attribution {
    pub fn begin_step(&mut self, step: &str) {
        (self.step, self.writer) = (Some(step.into()), SharedAuthors::default());
    }

    /// Returns the running step and `process` as the author of a change.
    pub fn writer(&mut self, process: &Process) -> SharedAuthors {
        let Some(step) = &self.step else { return SharedAuthors::default() };
        if self.writer.0.as_ref().is_none_or(|writer| writer.process != *process) {
            self.writer = SharedAuthors::one(step.clone(), process.clone());
        }
        self.writer.clone()
    }

    /// Whether `by` credits a step other than the running one.
    pub fn credits_another(&self, by: &SharedAuthors) -> bool {
        by.0.as_ref().is_some_and(|by| by.steps.iter().any(|step| Some(step) != self.step.as_ref()))
    }
}
