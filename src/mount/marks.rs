//! Names one state of all the layers of a mounted attempt.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::layer::{Layer, Mark};

/// The state of each layer at a savepoint.
#[derive(Clone, Debug)]
pub struct Marks {
    pub(super) serial: u64,
    pub(super) marks: Vec<Mark>,
}

impl Marks {
    pub(super) fn of(layers: &[Arc<Layer>]) -> Self {
        Self::new(layers.iter().map(|layer| layer.mark()).collect())
    }

    pub(super) fn new(marks: Vec<Mark>) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        Self { serial: SERIAL.fetch_add(1, Ordering::Relaxed), marks }
    }
}
