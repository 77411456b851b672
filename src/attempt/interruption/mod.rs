//! Makes a run outlive its process: it is logged as it goes, and the next command ends it if it died.

mod dead_runs;
mod logging;
mod unfinished;

pub use self::unfinished::{INDEX_COPY, LiveRun, RepositoryRecorder};
