//! The verbs for live attempts and their checkpoints.

pub mod checkpoint;
pub mod exec;
pub mod fork;
pub mod start;
pub mod stop;
