//! Collects the object ids that changed refs, reflogs and indexes newly refer to.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use crate::change::{RelPath, RootChanges, beneath};
use crate::git::gitdir::discover::GitDir;
use crate::git::gitdir::edit::{Edit, file, is_changed};
use crate::git::gitdir::refs::reftable::{LogRecords, RefRecords};
use crate::git::gitdir::refs::{packed, stack};
use crate::git::gitdir::view::View;
use crate::git::index::{self, unhex};
use crate::sys::dir::Dir;

/// The files whose objects an operation in progress needs. Git can do without `ORIG_HEAD`, `FETCH_HEAD` and the like.
const IN_PROGRESS: [&str; 13] = [
    "MERGE_HEAD",
    "MERGE_AUTOSTASH",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "BISECT_HEAD",
    "NOTES_MERGE_PARTIAL",
    "rebase-merge/onto",
    "rebase-merge/orig-head",
    "rebase-merge/autostash",
    "rebase-apply/onto",
    "rebase-apply/orig-head",
    "rebase-apply/autostash",
    "sequencer/head",
];
/// Each entry of its log is a stash.
const STASH: &[u8] = b"refs/stash";

pub type Id = Vec<u8>;

/// How much of an object must exist, from the weakest requirement to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// Only a reflog names it.
    History,
    /// The object itself: a blob, or a tree all of whose parts are named too.
    Object,
    /// The object and all that it leads to.
    Reachable,
}

pub struct Reference {
    pub id: Id,
    pub need: Need,
    /// The file that refers to it. For a packed or reftable ref, this is the path that its loose file would have.
    pub by: RelPath,
}

#[derive(Default)]
pub struct NewReferences {
    pub names: Vec<Reference>,
    /// The shared file that a new split index needs.
    pub shared_index: Option<RelPath>,
    /// Whether unchanged refs are included too, because the changes remove an alternate or a `shallow` entry.
    pub is_everything: bool,
    /// The changed reflog files.
    logs: Vec<RelPath>,
    /// The entries of the new reftables.
    entries: LogRecords,
}

impl NewReferences {
    pub fn read(changes: &RootChanges, tree: &Dir, contents: &Dir, git_dir: &GitDir) -> Self {
        let (GitDir { at, was, persists }, after) = (git_dir, View::after(tree, changes, contents));
        let takes_away = |name: &str| {
            let lines = |text: Option<Vec<u8>>| {
                BTreeSet::from_iter(text.unwrap_or_default().split(|&byte| byte == b'\n').map(<[u8]>::to_vec))
            };
            let [old, new] = [was, at].map(|dir| dir.join(name.as_bytes()));
            is_changed(changes, &old)
                && lines(View::now(tree).read(&old)).difference(&lines(after.read(&new))).any(|line| !line.is_empty())
        };
        let is_everything = *persists && ["objects/info/alternates", "shallow"].into_iter().any(takes_away);
        let mut paths: BTreeSet<_> = beneath(&changes.after, at).map(|(path, _)| path.clone()).collect();
        paths.retain(|path| is_changed(changes, path));
        if is_everything {
            paths.extend(all_that_names(&after, at));
        }
        let now = Some(View::now(tree)).filter(|_| *persists && !is_everything);
        let mut reader =
            Reader { git_dir, now, after, named: Self { is_everything, ..Self::default() }, ids: BTreeMap::new() };
        paths.iter().for_each(|path| _ = reader.file(path));
        // Linked worktrees have a `HEAD`, an index and refs of their own, and the same objects.
        let worktrees = at.join(b"worktrees");
        for name in if is_everything { tree.list(&worktrees).unwrap_or_default() } else { Vec::new() } {
            let git_dir = &GitDir { at: worktrees.join(&name), was: worktrees.join(&name), persists: true };
            let mut linked = Reader { git_dir, now, after, named: Self::default(), ids: reader.ids };
            all_that_names(&after, &git_dir.at).iter().for_each(|path| _ = linked.file(path));
            reader.ids = linked.ids;
        }
        let names = reader.ids.into_iter().map(|(id, (need, by))| Reference { id, need, by }).collect();
        Self { names, ..reader.named }
    }

    /// Removes the entries that refer to one of `ids` from the reflogs that land.
    pub fn drop_log_entries(&self, edit: &mut Edit, git_dir: &GitDir, ids: &BTreeSet<Id>) {
        let Some(id_size) = ids.first().map(Vec::len) else { return };
        for path in &self.logs {
            let Some(log) = edit.after().read(path) else { continue };
            let mut kept = Vec::new();
            for line in log.split_inclusive(|&byte| byte == b'\n') {
                let is_gone = |field: usize| {
                    line.split(|&byte| byte == b' ').nth(field).and_then(unhex).is_some_and(|id| ids.contains(&id))
                };
                match (is_gone(0), is_gone(1)) {
                    (_, true) => {}
                    // Only the old id is gone. Zero it, and keep the entry for its new id.
                    (true, _) => {
                        kept.extend(std::iter::repeat_n(&b'0', 2 * id_size).chain(line.iter().skip(2 * id_size)))
                    }
                    _ => kept.extend(line),
                }
            }
            if let Some(node) = edit.changes.after.get_mut(path).filter(|_| kept != log) {
                (node.body, node.link) = (file(kept), None);
            }
        }
        let rewrite = |(key, entry): (&(Vec<u8>, u64), &Option<Vec<u8>>)| {
            let (old, rest) = entry.as_ref()?.split_at_checked(id_size)?;
            let entry = (!ids.contains(rest.get(..id_size)?)).then(|| [&vec![0; id_size], rest].concat());
            (entry.is_none() || ids.contains(old)).then(|| (key.clone(), entry))
        };
        let rewritten: LogRecords = self.entries.iter().filter_map(rewrite).collect();
        if !rewritten.is_empty() {
            stack::push(edit, &git_dir.at, &RefRecords::new(), &rewritten);
        }
    }
}

struct Reader<'a> {
    git_dir: &'a GitDir,
    /// The current files, whose ids need no check. `None` if every id must be checked.
    now: Option<View<'a>>,
    after: View<'a>,
    named: NewReferences,
    ids: BTreeMap<Id, (Need, RelPath)>,
}

impl Reader<'_> {
    fn file(&mut self, path: &RelPath) -> Option<()> {
        let within = path.strip(&self.git_dir.at).filter(|within| !within.ends_with(b".lock"))?;
        let (after, now, was) = (self.after, self.now, self.git_dir.was.join(within));
        let old = || now.and_then(|now| now.read(&was)).unwrap_or_default();
        match within {
            b"index" => self.index(path, &was)?,
            stack::LIST => self.tables()?,
            b"packed-refs" => {
                let (old, new) = (packed(&old()), packed(&after.read(path)?));
                for (name, value) in new.iter().filter(|(name, value)| old.get(*name) != Some(value)) {
                    // A loose ref overrules a packed one, whose object may be long gone.
                    let path = self.git_dir.at.join(name);
                    if after.open(&path).is_none() {
                        self.add(unhex(value), Need::Reachable, &path);
                    }
                }
            }
            _ if within.starts_with(b"logs/") => {
                let need = if within.strip_prefix(b"logs/") == Some(STASH) { Need::Reachable } else { Need::History };
                let (old, new) = (old(), after.read(path)?);
                for line in new_lines(&old, &new) {
                    for (id, need) in line.split(|&byte| byte == b' ').zip([Need::History, need]) {
                        self.add(unhex(id), need, path);
                    }
                }
                self.named.logs.push(path.clone());
            }
            _ if is_needed(within) => {
                let (old, new) = (old(), after.read(path)?);
                new_lines(&old, &new).for_each(|line| self.add(unhex(line.trim_ascii()), Need::Reachable, path));
            }
            _ => {}
        }
        Some(())
    }

    fn index(&mut self, path: &RelPath, was: &RelPath) -> Option<()> {
        let objects = |view: View, path: &RelPath| {
            index::objects(&view.read(path)?, |name| view.read(&path.parent()?.join(name.as_bytes()))).ok()
        };
        let shared = index::shared_file(&self.after.read(path)?);
        self.named.shared_index = shared.map(|name| self.git_dir.at.join(name.as_bytes()));
        let old = self.now.and_then(|now| objects(now, was)).unwrap_or_default();
        for (id, is_folded) in objects(self.after, path)?.into_iter().filter(|(id, _)| !old.contains_key(id)) {
            self.add(Some(id), if is_folded { Need::Reachable } else { Need::Object }, path);
        }
        Some(())
    }

    fn tables(&mut self) -> Option<()> {
        let GitDir { at, was, .. } = self.git_dir;
        let old_tables = self.now.and_then(|now| stack::tables(&now, was)).unwrap_or_default();
        let new_tables = stack::tables(&self.after, at)?;
        let shared = old_tables.iter().zip(&new_tables).take_while(|(old, new)| old.name() == new.name()).count();
        let (removed, added) = (&old_tables[shared..], &new_tables[shared..]);

        // Removing a table can uncover a record of an older one, so whole stacks are compared.
        let old = self.now.and_then(|now| stack::refs(&now, &old_tables)).unwrap_or_default();
        for (name, value) in stack::refs(&self.after, &new_tables)? {
            if is_needed(&name) && old.get(&name) != Some(&value) {
                self.add(value.as_deref().and_then(unhex), Need::Reachable, &at.join(&name));
            }
        }
        let old = self.now.and_then(|now| stack::logs(&now, removed)).unwrap_or_default();
        let mut entries = stack::logs(&self.after, added)?;
        if old.iter().any(|(key, entry)| entry.is_none() && !entries.contains_key(key)) {
            let beneath = stack::logs(&self.after, &new_tables[..shared])?;
            entries = beneath.into_iter().filter(|(key, _)| old.contains_key(key)).chain(entries).collect();
        }
        entries.retain(|key, entry| old.get(key) != Some(entry));
        let id_size = stack::header(&self.after, &new_tables)?.id_size;
        for ((name, _), entry) in &entries {
            let need = if name == STASH { Need::Reachable } else { Need::History };
            for (id, need) in entry.iter().flat_map(|entry| entry.chunks(id_size)).zip([Need::History, need]) {
                self.add(Some(id.to_vec()), need, &at.join(name));
            }
        }
        self.named.entries = entries;
        Some(())
    }

    fn add(&mut self, id: Option<Id>, need: Need, by: &RelPath) {
        let Some(id) = id.filter(|id| [20, 32].contains(&id.len()) && id.iter().any(|&byte| byte != 0)) else { return };
        if self.ids.get(&id).is_none_or(|(known, _)| *known < need) {
            self.ids.insert(id, (need, by.clone()));
        }
    }
}

/// The files in the git directory `at` that may name an object which git needs.
fn all_that_names(view: &View, at: &RelPath) -> Vec<RelPath> {
    let names = ["HEAD", "index", "packed-refs", "logs/refs/stash"].into_iter().chain(IN_PROGRESS).map(str::as_bytes);
    names.chain([stack::LIST]).map(|name| at.join(name)).chain(view.paths_beneath(&at.join(b"refs"))).collect()
}

/// Whether git needs the object that the ref or file `name` refers to.
fn is_needed(name: &[u8]) -> bool {
    name == b"HEAD" || name.starts_with(b"refs/") || IN_PROGRESS.iter().any(|file| file.as_bytes() == name)
}

fn new_lines<'a>(old: &'a [u8], new: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    let lines = |text: &'a [u8]| text.split(|&byte| byte == b'\n');
    let (old, new) = new.strip_prefix(old).map_or((old, new), |appended| (&[][..], appended));
    let old: HashSet<_> = lines(old).collect();
    lines(new).filter(move |line| !old.contains(line))
}
