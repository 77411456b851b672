//! Git's own files: what lands of them, when, and what an outside change to them means. `docs/git.md` has the table.
//!
//! [`Own::observe`] notes what an attempt's changes rest on, and those [`Notes`] are kept with it. Just before a commit,
//! [`Own::treat`] rewrites a copy of the change set and [`Own::reconcile`] fits it to the repository as it is then.
//! Only that last step runs git, on a scratch repository, and all that it writes to a root is the mtime of an object.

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
mod rewrite;
mod role;
mod summary;
pub(super) mod view;

pub use self::config::damage::{GitDamage, damage};
pub use self::context::GitFiles;
pub use self::portable_pointers::portable_pointers;
pub use self::preconditions::Preconditions;
pub use self::rewrite::HeldBack;
pub use self::role::{is_index, is_named_after_contents};
