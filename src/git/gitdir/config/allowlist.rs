//! Decides which of an attempt's changes to a git config file land. A key lands only if it is on the allowlist and its
//! value cannot make git run a program.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::renames::Renames;
use super::{Config, Key};
use crate::change::{Known, RelPath};
use crate::git::gitdir::discover::GitDir;
use crate::git::gitdir::edit::{Edit, file, lock, rebase};
use crate::git::gitdir::resolve::resolve;
use crate::git::gitdir::view::View;

/// The URL schemes that are allowed. For any other, git runs a helper program named after it.
const SCHEMES: [&[u8]; 8] = [b"file", b"git", b"ssh", b"git+ssh", b"http", b"https", b"ftp", b"ftps"];

pub struct ConfigFilter<'a> {
    git_dir: &'a GitDir,
    root: PathBuf,
    roots: &'a [PathBuf],
    allow: bool,
    /// Keys that `git sparse-checkout` moved from `config` to `config.worktree`, to the same effect.
    moved: Vec<Key>,
}

impl<'a> ConfigFilter<'a> {
    pub fn new(edit: &Edit, git_dir: &'a GitDir, roots: &'a [PathBuf], allow: bool) -> Self {
        let mut moved = Vec::new();
        if edit.changes.after.contains_key(&git_dir.at.join(b"config.worktree"))
            && let Some(old) = read(edit.before(), &git_dir.was.join(b"config"))
            && let Some(new) = read(edit.after(), &git_dir.at.join(b"config"))
            && let Some(own) = read(edit.after(), &git_dir.at.join(b"config.worktree"))
            && new.is_true(&Key::new("extensions", "worktreeconfig"))
        {
            moved.extend(["bare", "worktree"].map(|name| Key::new("core", name)));
            moved.retain(|key| new.last(key).is_none() && old.last(key).is_some() && old.last(key) == own.last(key));
        }
        Self { git_dir, root: edit.changes.root.path().into(), roots, allow, moved }
    }

    /// Filters the change to the config file at `at`. Returns `None` if nothing is held back. Otherwise returns the
    /// held-back keys, or an empty list if the whole file is held back.
    pub fn apply(&self, edit: &mut Edit, was: &RelPath, at: &RelPath) -> Option<Vec<String>> {
        if self.git_dir.persists {
            lock(edit.changes, was);
        }
        if edit.changes.after.get(at)?.existing().is_some() {
            return None;
        }
        let held = self.rewrite(edit, was, at);
        if held.is_none() && !self.allow {
            edit.discard(at);
            return Some(Vec::new());
        }
        held.filter(|keys| !keys.is_empty())
    }

    /// Returns the held-back keys, or `None` if a version of the file cannot be parsed.
    fn rewrite(&self, edit: &mut Edit, was: &RelPath, at: &RelPath) -> Option<Vec<String>> {
        let found = edit.tree.stat(was).ok()?;
        let new = Config::parse(edit.after().read(at)?)?;
        let old = read(edit.before(), was).or_else(|| (!self.git_dir.persists).then(Config::default))?;
        let keys: BTreeSet<&Key> = old.values.keys().chain(new.values.keys()).collect();
        let changed = keys.into_iter().filter(|key| old.values.get(key) != new.values.get(key));
        let renames = Renames::between(&old, &new);
        let (landing, mut held): (Vec<_>, Vec<_>) =
            changed.partition(|key| self.allow || self.is_harmless(key, &renames, &old, &new));
        // A held-back key of a renamed section keeps the values that it had under the old name.
        let carried = held.iter().map(|&key| (key, renames.former(key)));
        let carried = carried.filter(|(key, values)| *values != old.values.get(key));
        let landing: Vec<_> = landing.into_iter().map(|key| (key, new.values.get(key))).chain(carried).collect();
        held.extend(moved_include(&old, &new).filter(|_| !self.allow && self.git_dir.persists));
        let shown = held.iter().map(|key| key.shown()).collect();

        let result = if self.git_dir.persists {
            let now = read(View::now(edit.tree), was)?;
            let base = edit.changes.before.get(was);
            let is_current = base.is_none() == found.is_none()
                && base.zip(found).is_none_or(|(base, found)| base.version.matches(&found));
            let is_known = base.is_none_or(|base| matches!(base.known, Known::Bytes(_)));
            if held.is_empty() && is_current {
                return Some(shown);
            }
            if landing.is_empty() && !held.is_empty() {
                edit.discard(at);
                return Some(shown);
            }
            // Merge with an outside edit if it changed other keys. If not, the old base stays and the commit conflicts.
            let merges = |(key, values): &(&Key, _)| [old.values.get(key), *values].contains(&now.values.get(key));
            if let Some(found) = found.filter(|_| is_known && landing.iter().all(merges)) {
                rebase(edit.changes, was, &found);
            }
            landing.iter().try_fold(now, |config, (key, values)| config.with(key, *values))?
        } else if held.is_empty() {
            return Some(shown);
        } else {
            held.iter().try_fold(new.clone(), |config, key| config.with(key, old.values.get(key)))?
        };
        let node = edit.changes.after.get_mut(at)?;
        (node.body, node.link) = (file(result.into_text()), None);
        Some(shown)
    }

    fn is_harmless(&self, key: &Key, renames: &Renames, old: &Config, new: &Config) -> bool {
        let is_new = !self.git_dir.persists;
        if self.moved.contains(key) || (is_new && !new.values.contains_key(key)) {
            return true;
        }
        if renames.explain(key, new.values.get(key)) {
            return true;
        }
        let all = |is_fine: &dyn Fn(&[u8]) -> bool| {
            new.values.get(key).into_iter().flatten().flatten().all(|value| is_fine(value))
        };
        match (key.section.as_str(), key.subsection.is_some(), key.name.as_str()) {
            (
                "core",
                false,
                "repositoryformatversion" | "filemode" | "logallrefupdates" | "symlinks" | "ignorecase",
            )
            | ("core", false, "precomposeunicode" | "sparsecheckout" | "sparsecheckoutcone")
            | ("extensions", false, "worktreeconfig" | "refstorage" | "relativeworktrees")
            | ("index", false, "sparse")
            | ("lfs", false, "repositoryformatversion")
            | ("remote", true, "tagopt" | "promisor" | "partialclonefilter")
            | ("branch", true, "merge" | "rebase" | "description")
            | ("submodule", _, "active") => true,
            ("remote" | "submodule", true, "url") | ("branch", true, "remote") => all(&runs_nothing),
            // With any other destination, the next fetch could overwrite the user's own branches and tags.
            ("remote", true, "fetch") => {
                let is_old = |value: &[u8]| renames.former(key).into_iter().flatten().flatten().any(|old| old == value);
                let is_tracking = |value: &[u8]| {
                    let destination = value.rsplitn(2, |&byte| byte == b':').next().filter(|_| value.contains(&b':'));
                    destination.is_none_or(|name| name.starts_with(b"refs/remotes/"))
                };
                is_new || all(&|value| is_old(value) || is_tracking(value))
            }
            ("submodule", true, "update") => all(&|value| !value.starts_with(b"!")),
            // On a remote that is in use, this would make the next push overwrite and delete its branches.
            ("remote", true, "mirror") => {
                !new.values.contains_key(key) || !old.values.contains_key(&Key { name: "url".into(), ..key.clone() })
            }
            ("core", false, "worktree") => {
                let is_submodule = self.git_dir.at.names().any(|name| name == b"modules");
                let is_near = |value: &[u8]| !value.starts_with(b"/") || is_new;
                (is_new || is_submodule) && all(&|value| is_near(value) && self.is_work_tree(value))
            }
            ("core", false, "bare" | "sharedrepository")
            | ("extensions", false, "objectformat")
            | ("receive", false, "denynonfastforwards")
            | ("user", false, _) => is_new,
            _ => false,
        }
    }

    /// Whether `path` leads into one of the roots.
    fn is_work_tree(&self, path: &[u8]) -> bool {
        let dir = RelPath::within("/".as_ref(), &self.root.join(self.git_dir.at.as_path()));
        let found = dir.and_then(|dir| resolve("/".as_ref(), &dir, path));
        found.is_some_and(|found| {
            self.roots.iter().any(|root| std::path::Path::new("/").join(found.as_path()).starts_with(root))
        })
    }
}

/// Finds an include whose position among the entries changed. The last value of a key wins, so reordering can change
/// the effective settings without changing any key.
fn moved_include<'a>(old: &'a Config, new: &'a Config) -> Option<&'a Key> {
    let earlier_entries = |config: &'a Config| {
        let (mut seen, mut includes) = (Vec::new(), Vec::new());
        for key in config.order().filter(|key| old.values.get(key) == new.values.get(key)) {
            if key.is_include() {
                seen.sort();
                includes.push((key, seen.clone()));
            }
            seen.push(key);
        }
        includes
    };
    earlier_entries(old).into_iter().zip(earlier_entries(new)).find(|(old, new)| old != new).map(|((key, _), _)| key)
}

/// Parses the config file at `path`. A missing file counts as empty.
fn read(view: View, path: &RelPath) -> Option<Config> {
    Config::parse(view.read(path).unwrap_or_default())
}

fn runs_nothing(url: &[u8]) -> bool {
    let length = url.iter().take_while(|&byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte)).count();
    let (scheme, rest) = url.split_at(length);
    !url.starts_with(b"-") && !rest.starts_with(b"::") && (!rest.starts_with(b"://") || SCHEMES.contains(&scheme))
}
