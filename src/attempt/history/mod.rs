//! What became of a tree's attempts: listing and reading them in every state, and moving them into and out of the trash.

mod committed;
mod past;
pub(super) mod record_files;
mod reference;
pub(super) mod run_ending;
pub(super) mod stored_report;
mod trash;
mod trim;
mod unfinished_entry;
mod view;

pub use self::past::PastAttempt;
pub use self::trash::{RestoreOptions, RollbackOptions, RolledBack};
pub use self::view::AttemptView;
