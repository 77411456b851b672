//! Runs a builder in an attempt, verifies and fixes its work, retries it, and reaches a verdict.
//!
//! A [`Job`] does this for one builder, and a [`Race`] for several at once.

mod job;
mod race;
mod retry_loop;
mod score;

pub use self::job::Job;
pub use self::race::Race;
