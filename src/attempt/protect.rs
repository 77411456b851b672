//! Checks whether an attempt changed a protected path, or lost an untracked file.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::Attempt;
use crate::change::{FileChange, RelPath};
use crate::error::{Error, ErrorKind, Result};
use crate::git::Patterns;
use crate::report::{Action, FileType, REJECTED, Reason, Verdict};

/// How many paths the verdict names.
const NAMED: usize = 5;

impl Attempt {
    /// Fails if its changes break the protection that it was started with.
    pub(super) fn refuse_protected(&mut self) -> Result<()> {
        let protection = self.work.history.protection.clone();
        let mut verdict = violation(self, &Patterns::new(&protection.globs)?)?;
        if verdict.is_none() && protection.untracked {
            verdict = untracked_violation(self)?;
        }
        let Some(message) = verdict.and_then(|verdict| verdict.message) else { return Ok(()) };
        Err(Error::new(ErrorKind::Protected, message).with_hint(format!(
            "put that back in the attempt, commit other paths with `overlay-run commit {} -- PATH`, or add --force",
            self.name()
        )))
    }
}

/// The verdict on `attempt`, if it changed a path that `protected` matches.
pub fn violation(attempt: &mut Attempt, protected: &Patterns) -> Result<Option<Verdict>> {
    if protected.is_empty() {
        return Ok(None);
    }
    let relative = |path: &Path| RelPath::new(path.as_os_str().as_bytes());
    let (mut paths, mut renamed_dirs) = (BTreeSet::new(), Vec::new());
    for change in attempt.changes()? {
        let is_dir = change.file_type == FileType::Dir;
        let ends: Vec<_> = change.from.iter().chain([&change.path]).filter_map(|path| relative(path)).collect();
        paths.extend(ends.iter().filter(|path| protected.matches(path, is_dir)).cloned());
        renamed_dirs.extend(ends.into_iter().filter(|_| is_dir && change.action == Action::Renamed));
    }
    if !renamed_dirs.is_empty() {
        let files = attempt.changed_files()?;
        let is_hit = |(path, _): &(RelPath, FileChange)| {
            renamed_dirs.iter().any(|dir| path.is_within(dir)) && protected.matches(path, false)
        };
        paths.extend(files.into_iter().filter(is_hit).map(|(path, _)| path));
    }
    Ok(rejection(&paths, "the protected path", ["changed"; 2]))
}

/// The verdict on `attempt`, if it overwrote or deleted an untracked file that is not in an ignored directory.
pub fn untracked_violation(attempt: &mut Attempt) -> Result<Option<Verdict>> {
    let happened = ["was overwritten or deleted", "were overwritten or deleted"];
    Ok(rejection(&attempt.lost_untracked()?, "the untracked file", happened))
}

/// A verdict that names `paths`, if there are any. The last argument says what happened, in the singular and the plural.
fn rejection(paths: &BTreeSet<RelPath>, noun: &str, [one, many]: [&str; 2]) -> Option<Verdict> {
    let named = Vec::from_iter(paths.iter().take(NAMED).map(ToString::to_string)).join(", ");
    let message = match paths.len() {
        0 => return None,
        1 => format!("{noun} {named} {one}"),
        2..=NAMED => format!("{noun}s {named} {many}"),
        all => format!("{noun}s {named} and {} more {many}", all - NAMED),
    };
    Some(Verdict::failed(Reason::ProtectedPath, REJECTED, message))
}
