//! Decides how changes to git's own files land: which are held back, in what order the rest land, and when a change
//! made outside is a conflict. `docs/git.md` has the table.
//!
//! There are three stages. After a run, [`GitFiles::observe`] records [`Preconditions`], which are stored with the
//! attempt. Before a commit, [`GitFiles::rewrite`] rewrites a copy of the change set. Under the commit's lock,
//! [`GitFiles::reconcile`] adapts that copy to the repository's current state.
//!
//! Only the last stage runs git, and only in a temporary repository. Its only write to a root is the mtime of an
//! object.

pub(super) mod baseline;
pub(super) mod config;
mod context;
mod discover;
mod edit;
mod objects;
mod portable_pointers;
mod preconditions;
mod reconcile;
pub(super) mod refs;
mod resolve;
mod reversal;
mod rewrite;
mod role;
mod summary;
pub(super) mod view;

pub use self::config::damage::{GitDamage, damage};
pub use self::context::GitFiles;
pub use self::portable_pointers::portable_pointers;
pub use self::preconditions::Preconditions;
pub use self::reversal::{ReversalCheck, check_reversal};
pub use self::rewrite::HeldBack;
pub use self::role::{is_index, is_named_after_contents};
