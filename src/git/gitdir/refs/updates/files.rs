//! Records and applies ref updates for git's `files` backend: loose refs, `packed-refs`, and a file for each reflog.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::changes::GitDirChanges;
use super::reflog::{Difference, first_old_id};
use super::values::{ByName, Plan, Text, Update};
use crate::change::{Phase, Policy, RelPath, RootChanges, beneath, digest};
use crate::git::gitdir::edit::{Edit, is_changed, lock, mark_conflict};
use crate::git::gitdir::refs::{Table, packed};
use crate::git::gitdir::view::{View, walk};
use crate::sys::stat::{Kind, Time};

const PACKED: &[u8] = b"packed-refs";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Updates {
    pub refs: ByName,
    /// The change to each reflog, keyed by path within the git directory.
    logs: BTreeMap<Text, Difference>,
    /// A digest of the `packed-refs` that the attempt's first update saw, if that is known.
    packed: Option<u64>,
}

impl Updates {
    pub fn observe(input: GitDirChanges, earlier: Option<&Self>, start: Time) -> Option<Self> {
        let (GitDirChanges { git_dir, changes, tree, .. }, [before, after]) = (input, input.views());
        let (names, logs) = (changed_files(changes, git_dir, b"refs")?, changed_files(changes, git_dir, b"logs")?);
        let path = git_dir.join(PACKED);
        let [old_text, new_text] = [before, after].map(|view| view.read(&path));
        let is_rewritten = is_changed(changes, &path);
        if is_rewritten && changes.before.contains_key(&path) && old_text.is_none() {
            return None;
        }
        let [old_text, new_text] = [old_text, new_text].map(Option::unwrap_or_default);
        let (fingerprint, is_older) =
            (digest(&old_text) as u64, tree.stat(&path).ok()?.is_none_or(|at| at.ctime <= start));
        let first_seen = earlier.map_or(is_older.then_some(fingerprint), |earlier| earlier.packed);
        let is_as_seen = is_rewritten || first_seen == Some(fingerprint);
        let (old_packed, new_packed) = (packed(&old_text), packed(&new_text));

        let mut refs = ByName::new();
        for name in &names {
            let (path, log) = (git_dir.join(name), git_dir.join(b"logs").join(name));
            let old = match earlier.and_then(|earlier| earlier.refs.get(&name[..])) {
                Some(noted) => noted.old.clone().map(|old| old.0),
                None if changes.before.get(&path).is_some_and(|base| base.version.kind() == Kind::File) => {
                    Some(loose(&before, &path)?)
                }
                None if is_as_seen || is_older => old_packed.get(&name[..]).cloned(),
                // Refs were packed outside during the run, so only the reflog still has this ref's old value.
                None => after.read(&log).and_then(|new| first_old_id(&before.read(&log).unwrap_or_default(), &new)),
            };
            let new = loose(&after, &path).or_else(|| new_packed.get(&name[..]).filter(|_| is_as_seen).cloned());
            refs.insert(Text(name.to_vec()), Update { old: old.map(Text), new: new.map(Text) });
        }
        for name in differing(&old_packed, &new_packed) {
            let [old, new] = [&old_packed, &new_packed].map(|packed| packed.get(name).cloned());
            // `git pack-refs` can leave the loose file in place.
            let is_only_packed = || new.is_some() && loose(&after, &git_dir.join(name)) == new;
            if !refs.contains_key(&name[..]) && !is_only_packed() {
                refs.insert(Text(name.clone()), Update { old: old.map(Text), new: new.map(Text) });
            }
        }
        let is_known = |log: &RelPath| {
            let path = git_dir.join(log);
            changes.before.get(&path).is_none_or(|base| base.version.kind() == Kind::Dir)
                || before.read(&path).is_some()
        };
        Some(Self {
            refs,
            logs: differences(logs.into_iter().filter(is_known), git_dir, [before, after]),
            packed: first_seen,
        })
    }

    /// The updates that lead from the first of `views` to the second, both of which show every ref.
    pub fn for_undo(GitDirChanges { git_dir, changes, .. }: GitDirChanges, views: [View; 2]) -> Option<Self> {
        let (mut names, logs) = (changed_files(changes, git_dir, b"refs")?, changed_files(changes, git_dir, b"logs")?);
        let [old, new] = views.map(|view| packed(&view.read(&git_dir.join(PACKED)).unwrap_or_default()));
        names.extend(differing(&old, &new).filter_map(|name| RelPath::new(&name[..])));
        let update = |name: &RelPath| {
            let value =
                |view, packed: &Table| loose(view, &git_dir.join(name)).or_else(|| packed.get(&name[..]).cloned());
            let (old, new) = (value(&views[0], &old).map(Text), value(&views[1], &new).map(Text));
            (old != new).then(|| (Text(name.to_vec()), Update { old, new }))
        };
        let refs = names.iter().filter_map(update).collect();
        Some(Self { refs, logs: differences(logs.into_iter(), git_dir, views), packed: None })
    }

    pub fn apply(&self, edit: &mut Edit, git_dir: &RelPath, force: bool) -> Option<()> {
        let (names, logs) =
            (changed_files(edit.changes, git_dir, b"refs")?, changed_files(edit.changes, git_dir, b"logs")?);
        let updated = self.refs.keys().filter_map(|name| RelPath::new(&name[..]));
        let (names, list): (BTreeSet<_>, _) = (names.into_iter().chain(updated).collect(), git_dir.join(PACKED));
        let paths: Vec<_> = names.iter().chain(&logs).map(|name| git_dir.join(name)).chain([list.clone()]).collect();
        // Add the guards before reading, so that a concurrent write causes a conflict.
        paths.iter().for_each(|path| edit.guard(path));

        // As in git, loose refs are read first: one that is being packed is then seen in one place or the other.
        let now = View::now(edit.tree);
        let near = names.iter().map(|name| git_dir.join(name)).flat_map(|path| {
            let beneath = walk(edit.tree, &path).into_iter().map(|(path, _)| path);
            beneath.chain(path.ancestors().take_while(|dir| dir != git_dir))
        });
        let near: BTreeSet<_> = near.filter(|path| !path.ends_with(b".lock")).collect();
        let loose_refs: Table =
            near.iter().filter_map(|path| Some((path.strip(git_dir)?.to_vec(), loose(&now, path)?))).collect();
        let text = now.read(&list).unwrap_or_default();
        let mut values = packed(&text);
        values.extend(loose_refs);
        let plan = Plan::new(&self.refs, &values, force);
        if !plan.conflicts.is_empty() {
            plan.conflicts.iter().for_each(|name| mark_conflict(edit.changes, &git_dir.join(name)));
            return Some(());
        }
        if self.refs.values().any(|update| update.old != update.new) {
            lock(edit.changes, &list);
        }
        if paths.iter().all(|path| edit.is_unchanged_outside(path)) && lands_as_planned(edit, git_dir, &values, &plan) {
            return Some(());
        }

        let logs = self.merge_logs(edit, git_dir, logs, &plan);
        drop_changes(edit, git_dir);
        let is_deleted = |name: &[u8]| plan.writes.get(name) == Some(&None);
        let list_without_them = Some(without(&text, is_deleted)).filter(|rest| *rest != text);
        let refs =
            plan.writes.iter().map(|(name, value)| (name, value.as_ref().map(|value| [value, &b"\n"[..]].concat())));
        let mut writes: Vec<_> = refs.map(|(name, text)| (git_dir.join(name), text)).chain(logs).collect();
        writes.extend(list_without_them.map(|text| (list, Some(text))));
        // Removals come first, because a directory may replace a file.
        writes.sort_by_key(|(_, text)| text.is_some());
        for (path, text) in writes {
            edit.guard(&path);
            match text {
                Some(text) => edit.write(&path, text)?,
                None => edit.remove_file(&path),
            }
            edit.set_treatment(&path, Phase::Last, Policy::Conflict);
            let within = path.strip(git_dir)?;
            lock(edit.changes, &git_dir.join(within.strip_prefix(b"logs/").unwrap_or(within)));
        }
        Some(())
    }

    /// What each of the changed `logs` is to hold, where that differs from what it holds now. `None` removes it.
    fn merge_logs(
        &self,
        edit: &mut Edit,
        git_dir: &RelPath,
        logs: BTreeSet<RelPath>,
        plan: &Plan,
    ) -> BTreeMap<RelPath, Option<Vec<u8>>> {
        let mut merged = BTreeMap::new();
        for log in logs {
            let path = git_dir.join(&log);
            let (new, now) = (edit.after().read(&path), View::now(edit.tree).read(&path));
            let text = match self.logs.get(&log[..]) {
                Some(difference) if !edit.is_unchanged_outside(&path) => {
                    let text = difference.apply(new.as_deref().unwrap_or_default(), now.as_deref().unwrap_or_default());
                    Some(text).filter(|text| !text.is_empty() || (new.is_some() && now.is_some()))
                }
                None if !edit.is_unchanged_outside(&path) => {
                    mark_conflict(edit.changes, &path);
                    new
                }
                _ => new,
            };
            merged.extend((text != now).then_some((path, text)));
        }
        let deleted = plan.writes.iter().filter(|(_, value)| value.is_none());
        merged.extend(deleted.map(|(name, _)| (git_dir.join(b"logs").join(name), None)));
        merged
    }
}

/// Whether the changes, as they are, give the refs the values of `plan` and leave all others at `values`.
fn lands_as_planned(edit: &Edit, git_dir: &RelPath, values: &Table, plan: &Plan) -> bool {
    let (after, list) = (edit.after(), git_dir.join(PACKED));
    let [old, new] = [View::now(edit.tree), after].map(|view| packed(&view.read(&list).unwrap_or_default()));
    let touched = changed_files(edit.changes, git_dir, b"refs").unwrap_or_default();
    let mut names =
        plan.writes.keys().chain(differing(&old, &new)).map(Vec::as_slice).chain(touched.iter().map(|name| &name[..]));
    names.all(|name| {
        let path = git_dir.join(name);
        let as_now = || loose(&View::now(edit.tree), &path).or_else(|| values.get(name).cloned());
        loose(&after, &path).or_else(|| new.get(name).cloned()) == plan.writes.get(name).cloned().unwrap_or_else(as_now)
    })
}

/// Discards every change to a ref or a reflog, except the removal of a stale lock file.
fn drop_changes(edit: &mut Edit, git_dir: &RelPath) {
    let tops = [&b"refs"[..], b"logs", PACKED].map(|name| git_dir.join(name));
    let is_dropped = |path: &RelPath| tops.iter().any(|top| path.is_within(top)) && !path.ends_with(b".lock");
    edit.changes.before.retain(|path, _| !is_dropped(path));
    edit.changes.after.retain(|path, _| !is_dropped(path));
}

/// The changed files beneath `top`, by path within the git directory. `None` if one is a symlink or the like.
fn changed_files(changes: &RootChanges, git_dir: &RelPath, top: &[u8]) -> Option<BTreeSet<RelPath>> {
    let top = git_dir.join(top);
    let before = beneath(&changes.before, &top).map(|(path, base)| (path, base.version.kind()));
    let nodes = before.chain(beneath(&changes.after, &top).map(|(path, node)| (path, node.kind())));
    let nodes =
        nodes.filter(|(path, kind)| *kind != Kind::Dir && !path.ends_with(b".lock") && is_changed(changes, path));
    nodes.map(|(path, kind)| RelPath::new(path.strip(git_dir)?).filter(|_| kind == Kind::File)).collect()
}

fn differences(logs: impl Iterator<Item = RelPath>, git_dir: &RelPath, views: [View; 2]) -> BTreeMap<Text, Difference> {
    let difference = |log: RelPath| {
        let [old, new] = views.map(|view| view.read(&git_dir.join(&log)).unwrap_or_default());
        (Text(log.to_vec()), Difference::between(&old, &new))
    };
    logs.map(difference).collect()
}

fn loose(view: &View, path: &RelPath) -> Option<Vec<u8>> {
    view.read(path).map(|text| text.trim_ascii().to_vec())
}

/// The names whose values differ. A name may appear twice.
fn differing<'a>(old: &'a Table, new: &'a Table) -> impl Iterator<Item = &'a Vec<u8>> {
    old.keys().chain(new.keys()).filter(|name| old.get(*name) != new.get(*name))
}

/// The text of a `packed-refs` without some refs. A line that starts with `^` belongs to the one before it.
fn without(text: &[u8], is_deleted: impl Fn(&[u8]) -> bool) -> Vec<u8> {
    let mut is_kept = true;
    let lines = text.split_inclusive(|&byte| byte == b'\n').filter(|line| {
        if !line.starts_with(b"^") {
            is_kept = !line.trim_ascii_end().splitn(2, |&byte| byte == b' ').nth(1).is_some_and(&is_deleted);
        }
        is_kept
    });
    lines.flatten().copied().collect()
}
