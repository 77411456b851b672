//! Prepares one step to run: its command, its environment, and the capture of its output.

mod capture;
pub mod pnpm;
mod step;

pub use self::capture::{Capture, Output, OutputMode};
pub use self::step::{ATTEMPT_VARIABLE, FAILURE_LOG, Step};
