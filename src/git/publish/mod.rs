//! Turns an attempt's changes into git commits and pushes them: `--git-commit`, `--push` and `export`.

pub mod hidden;
pub mod new_commits;
pub mod push;
pub mod record;
pub mod selection;
