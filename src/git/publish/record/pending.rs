//! Protects the state that git keeps for the user's next commit, such as a merge in progress, from our own commit.

use crate::error::{Error, Result};
use crate::git::program::Git;

/// While one of these exists, `git commit` would conclude that operation with only our selection in it.
const UNFINISHED: [(&str, &str); 3] =
    [("MERGE_HEAD", "merge"), ("CHERRY_PICK_HEAD", "cherry-pick"), ("REVERT_HEAD", "revert")];

/// The files that `git commit` removes or overwrites. `merge --squash` and `cherry-pick -n` leave a message in one.
pub const FILES: [&str; 5] = ["SQUASH_MSG", "MERGE_MSG", "MERGE_MODE", "MERGE_RR", "COMMIT_EDITMSG"];

/// The refs that it removes. It also applies the stash in the first to the work tree.
pub const REFS: [&str; 2] = ["MERGE_AUTOSTASH", "AUTO_MERGE"];

/// Fails in the middle of an operation that the user has to conclude.
pub fn check_none_unfinished(git: &Git<'_>) -> Result<()> {
    for (head, operation) in UNFINISHED {
        if git.resolve(head)?.is_some() {
            return Err(Error::failed(format!("a {operation} is in progress"))
                .with_hint(format!("land the attempt without a git commit, then conclude the {operation}")));
        }
    }
    // Setting an entry would drop the sides of its conflict.
    if !git.run(&["ls-files", "--unmerged"])?.is_empty() {
        return Err(Error::failed("the index has unresolved conflicts")
            .with_hint("land the attempt without a git commit, then resolve them"));
    }
    Ok(())
}

/// Calls `commit` with the [`REFS`] out of the way. `git` runs in a mount, which is thrown away after a failure.
pub fn without_refs<T>(git: &Git<'_>, commit: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut set_aside = Vec::new();
    for name in REFS {
        if let Some(id) = git.resolve(name)? {
            git.run(&["update-ref", "--no-deref", "-d", name])?;
            set_aside.push((name, id));
        }
    }
    let result = commit()?;
    for (name, id) in set_aside {
        git.run(&["update-ref", "--no-deref", name, &id])?;
    }
    Ok(result)
}
