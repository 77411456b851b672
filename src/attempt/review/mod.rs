//! What a person does with an attempt before it lands: pick paths or hunks, drop changes, see and resolve conflicts,
//! and verify the part that is to land.

mod amend;
mod choices;
mod conflicting_path;
mod conflicts;
mod hunks;
pub(super) mod judgement;
pub(super) mod markers;
mod options;
pub(super) mod pathspec;
mod resolve;
mod selection;
mod verify;

pub use self::choices::Choice;
pub use self::options::CommitOptions;
pub use self::resolve::{Resolution, ResolveOptions, Side};
