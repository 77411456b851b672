//! Resizing, stopping and continuing a step.
