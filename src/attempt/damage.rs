//! Keeps damaged paths from landing, and finds those whose stored bytes are no longer whole.

use std::collections::BTreeSet;

use super::Attempt;
use crate::change::{Body, ChangeSet, Content, Damage, Known, RelPath, RootChanges};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::git::GitDirs;
use crate::report::{Damaged, sentence};
use crate::sys::dir::Dir;
use crate::sys::threads::try_spread;

impl Attempt {
    /// Checks the stored bytes, if an earlier run wrote any. Staging checks those of a first run as it reads them.
    pub(super) fn verify_contents(&mut self) -> Result<()> {
        if self.is_continued { verify(&mut self.work.changes, self.attempt_lock.contents()) } else { Ok(()) }
    }

    /// Unmounts, and fails unless everything is as the steps wrote it.
    pub(super) fn unmount_undamaged(&mut self) -> Result<()> {
        self.check()?;
        self.unmount()?;
        self.verify_contents()?;
        self.refuse_damage(false)
    }

    /// Returns the refusal of a damaged path if there is one, and otherwise `error`. Git dies of a read that fails, and
    /// does not say which.
    pub(super) fn blame_damage(&mut self, error: Error) -> Error {
        let may_be_damage = !self.is_continued && error.signal().is_none() && error.kind() != ErrorKind::Limit;
        if may_be_damage && verify(&mut self.work.changes, self.attempt_lock.contents()).is_ok() {
            return self.refuse_damage(false).err().unwrap_or(error);
        }
        error
    }

    /// Fails if a path is damaged. With `force`, it drops the marks instead, if all those paths may land by force.
    pub(super) fn refuse_damage(&mut self, force: bool) -> Result<()> {
        let (mut forcible, mut unforcible) = (Vec::new(), Vec::new());
        for changes in self.work.changes.roots.iter().filter(|changes| !changes.rules.damaged.is_empty()) {
            let gits = git_dirs(changes)?;
            for (path, &damage) in &changes.rules.damaged {
                let is_changed = changes.after.contains_key(path) || changes.before.contains_key(path);
                let breaks_git =
                    damage != Damage::Unknown && is_changed && gits.contains(path) && !is_temporary_object(path);
                let list = if damage == Damage::Corrupt || breaks_git { &mut unforcible } else { &mut forcible };
                list.push(Damaged::new(self.tree.path(), &changes.root, path, damage));
            }
        }
        let can_force = unforcible.is_empty();
        let mut refused = unforcible;
        refused.extend(forcible.into_iter().filter(|_| !force));
        if !refused.is_empty() {
            return Err(refusal(self.name(), &refused, can_force));
        }
        self.work.changes.roots.iter_mut().for_each(|changes| changes.rules.damaged.clear());
        Ok(())
    }
}

fn refusal(name: &str, refused: &[Damaged], can_force: bool) -> Error {
    let skip = format!("`overlay-run commit --skip-damaged {name}` lands the rest");
    let (message, hint) = if refused.iter().any(|one| one.cause == Damage::Unknown) {
        let hint = format!("see `overlay-run diff {name}`; `overlay-run commit --force {name}` lands it as it is");
        (Damage::Unknown.to_string(), hint)
    } else {
        let message = match refused {
            [only] => format!("{} is damaged, since {}", only.path.display(), only.cause),
            _ => sentence("these paths are damaged", refused.iter().map(|one| one.path.display().to_string()))
                .unwrap_or_default(),
        };
        (message, if can_force { skip + "; --force lands everything as it is" } else { skip })
    };
    let is_limit = refused.iter().all(|one| one.cause == Damage::Limit);
    Error::new(if is_limit { ErrorKind::Limit } else { ErrorKind::Failed }, message).with_hint(hint)
}

/// Marks each file whose stored bytes are not whole. A saved base that is not whole is forgotten: it only served to
/// compare and merge.
pub(super) fn verify(changes: &mut ChangeSet, contents: &Dir) -> Result<()> {
    for RootChanges { before, after, rules, .. } in &mut changes.roots {
        let not_whole = |stored: Vec<(&RelPath, &Content, u64)>| -> Result<Vec<RelPath>> {
            let found = try_spread(&stored, |(path, content, size)| {
                let is_whole = content.verify(contents, *size).context(|| format!("cannot read the stored {path}"))?;
                Ok((!is_whole).then(|| RelPath::clone(path)))
            });
            Ok(found?.into_iter().flatten().collect())
        };
        let files = after.iter().filter_map(|(path, node)| match &node.body {
            Body::File { content, size } => Some((path, content, *size)),
            _ => None,
        });
        rules.damaged.extend(not_whole(files.collect())?.into_iter().map(|path| (path, Damage::Corrupt)));
        let bases = before.iter().filter_map(|(path, base)| match &base.known {
            Known::Bytes(content) => Some((path, content, base.version.size)),
            _ => None,
        });
        for path in not_whole(bases.collect())? {
            before.entry(path).and_modify(|base| base.known = Known::Nothing);
        }
    }
    Ok(())
}

/// What `--skip-damaged` leaves in the attempt.
#[derive(Default)]
pub(super) struct Skipped {
    /// Paths of the tree.
    pub paths: BTreeSet<RelPath>,
    /// Whether the changes to git's files stay, those in the other roots included. They cannot land in part, since a
    /// ref or an index without its objects would corrupt the repository.
    pub git: bool,
}

impl Skipped {
    pub fn of(changes: &ChangeSet) -> Result<Self> {
        let named = |changes: &RootChanges| -> BTreeSet<RelPath> {
            let marks = changes.rules.damaged.iter();
            marks.filter(|(_, damage)| **damage != Damage::Unknown).map(|(path, _)| path.clone()).collect()
        };
        let Some((tree, others)) = changes.roots.split_first() else { return Ok(Self::default()) };
        let (mut paths, gits) = (named(tree), git_dirs(tree)?);
        let git = paths.iter().any(|path| gits.contains(path)) || others.iter().any(|other| !named(other).is_empty());
        paths.extend(tree.before.keys().chain(tree.after.keys()).filter(|path| git && gits.contains(path)).cloned());
        Ok(Self { paths, git })
    }

    pub fn is_empty(&self) -> bool {
        self.paths.is_empty() && !self.git
    }
}

/// Whether `path` is a file that git was writing an object or a pack to. Git leaves it behind if a write fails, and
/// never reads it again.
fn is_temporary_object(path: &RelPath) -> bool {
    path.name().starts_with(b"tmp_") && path.names().rev().nth(2) == Some(b"objects")
}

fn git_dirs(changes: &RootChanges) -> Result<GitDirs> {
    let root = changes.root.path();
    Ok(GitDirs::find(changes, &Dir::open(root).context(|| format!("cannot open {}", root.display()))?))
}
