//! Detects settings that a leaked `GIT_DIR` left in a repository's config, such as a test's `user.email`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::{Key, read};
use crate::git::layout::Layout;

/// Domains that are reserved for tests and examples.
const RESERVED_DOMAINS: [&str; 6] = ["example", "example.com", "example.net", "example.org", "invalid", "test"];

/// A setting that a command meant for another repository seems to have left in the tree's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GitDamage {
    /// The config file.
    pub file: PathBuf,
    /// The setting, such as `core.bare`.
    pub key: String,
    /// What is wrong with it.
    pub message: String,
    /// How to repair it.
    pub hint: String,
}

pub fn damage(layout: &Layout) -> Vec<GitDamage> {
    let Some(repository) = &layout.started_in else { return Vec::new() };
    let (common, mut found) = (&repository.common_dir, Vec::new());
    let file = common.join("config");
    let Some(config) = read(&file) else { return found };
    let mut add = |key: &str, message: String, repair: String| {
        let quoted = file.display().to_string().replace('\'', r"'\''");
        let hint = format!("run `git config --file '{quoted}' {repair}`");
        found.push(GitDamage { file: file.clone(), key: key.into(), message, hint });
    };

    // A repository that was made bare has no index of its own, even if it has worktrees.
    if config.is_true(&Key::new("core", "bare")) && common.join("index").exists() {
        add("core.bare", "core.bare is true, but the repository has a work tree".into(), "core.bare false".into());
    }
    let work_tree = match repository.git_dir == *common {
        true => Some(repository.work_tree.as_path()),
        false => common.parent().filter(|_| common.ends_with(".git")),
    };
    if let Some((named, work_tree)) = config.last(&Key::new("core", "worktree")).map(OsStr::from_bytes).zip(work_tree)
        && common.join(named).canonicalize().ok().as_deref() != Some(work_tree)
    {
        let message = format!("core.worktree names {}, but the work tree is {}", named.display(), work_tree.display());
        add("core.worktree", message, "--unset core.worktree".into());
    }
    if let Some(email) = config.last(&Key::new("user", "email")).map(String::from_utf8_lossy)
        && RESERVED_DOMAINS
            .iter()
            .any(|domain| email.strip_suffix(domain).is_some_and(|rest| rest.ends_with(['@', '.'])))
    {
        add("user.email", format!("commits are made as {email}, a test's address"), "--remove-section user".into());
    }
    found
}
