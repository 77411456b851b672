//! Everything that knows about git: finding repositories, labelling changed paths, landing changes to git's own files,
//! and making git commits.
//!
//! Rolling back never depends on this module. Only `publish` makes commits and moves refs by running git.

mod dirs;
mod environment;
mod gitdir;
mod index;
mod label;
mod layout;
mod merge;
mod pager;
mod patch;
mod patterns;
mod program;
mod publish;

#[cfg(test)]
#[path = "../../tests/it/support/git.rs"]
mod hermetic;
#[cfg(test)]
mod tests;

pub use self::dirs::{GitDirs, lost_repositories};
pub use self::environment::hook_index;
pub use self::environment::{EnvPolicy, Variables};
pub use self::gitdir::baseline::{Baseline, SavedBaseline};
pub use self::gitdir::{
    GitDamage, GitFiles, HeldBack, Preconditions, ReversalCheck, check_reversal, damage, is_index,
    is_named_after_contents, portable_pointers,
};
pub use self::label::replaceable::{StandingGitDirs, is_replaceable};
pub use self::label::{Disposition, Label, label};
pub use self::layout::VisitedRepositories;
pub use self::layout::{Layout, find_layout};
pub use self::merge::{
    LARGEST as LARGEST_MERGED, MARKERS, merge_metadata, merge_with_markers, merge_with_roots, merge_with_tree,
    read_if_unchanged,
};
pub use self::patch::Format;
pub use self::patch::{Blob, Patch, git_mode};
pub use self::patterns::Patterns;
pub use self::program::interruptible;
pub use self::program::{Git, Place};
pub use self::publish::hidden::HiddenFiles;
pub use self::publish::new_commits::KnownCommits;
pub use self::publish::push::PushPlan;
pub use self::publish::record::check_new_branch;
pub use self::publish::record::{Recorded, Replay, Staged};
pub use self::publish::selection::{Candidates, Selection};
