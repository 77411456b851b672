//! What the tool knows of git: where the roots are, what each changed path was, and which paths are git's own.
//!
//! Safety never depends on anything here, and nothing here writes to a repository.

mod dirs;
mod entries;
mod environment;
mod ignore;
mod index;
mod label;
mod layout;
mod merge;
mod own;
mod patch;
mod patterns;
mod program;
mod push;
mod record;
mod redact;
mod selection;

#[cfg(test)]
#[path = "../../tests/it/support/git.rs"]
mod hermetic;
#[cfg(test)]
mod tests;

pub use self::dirs::{GitDirs, lost_repositories};
pub use self::environment::{Conduct, Variables};
pub use self::label::{Baseline, Disposition, Label, label};
pub use self::layout::{Layout, find_layout};
pub use self::merge::merge_with_tree;
pub use self::own::{GitDamage, Held, Notes, Own, damage, is_index, is_named_after_contents, portable_pointers};
pub use self::patch::{Blob, Patch, git_mode};
pub use self::patterns::Patterns;
pub use self::program::{Git, Place};
pub use self::push::PushPlan;
pub use self::record::{check_hidden_files_stay, check_new_branch};
pub use self::selection::{Candidates, Selection};
