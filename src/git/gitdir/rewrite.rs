//! Rewrites a change set so that git's files land safely. Hooks and other files that can run code are held back,
//! objects land first, and refs and the index land last under git's locks.
//!
//! A few work-tree files are held back too: `.git` files and `.overlay-run.toml`.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;

use super::config::allowlist;
use super::context::GitFiles;
use super::discover::{GitDir, discover};
use super::edit::{Edit, file, is_changed, lock, mark_conflict, only_times_changed};
use super::objects::packs;
use super::resolve::resolve;
use super::role::configured_paths::ConfiguredPaths;
use super::role::sequencer::{Screened, screen};
use super::role::{Role, fold_case};
use super::view::View;
use crate::change::{Body, ChangeSet, Phase, Policy, RelPath, RootChanges, beneath};
use crate::error::{Context, Result};
use crate::git::environment::hook_index::is_staged_for_hook;
use crate::sys::dir::Dir;
use crate::sys::stat::Kind;

/// The tree's profiles, which name commands to run.
const PROFILES: &[u8] = b".overlay-run.toml";

/// A path whose change does not land.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HeldBack {
    /// The absolute path.
    pub path: PathBuf,
    /// If it is a config file, the keys that are held back. The others land.
    pub keys: Vec<String>,
}

impl GitFiles<'_> {
    /// Returns the changes to land, and the paths that are held back. With `allow`, nothing is held back.
    pub fn rewrite<'c>(&self, changes: &'c ChangeSet, allow: bool) -> Result<(Cow<'c, ChangeSet>, Vec<HeldBack>)> {
        let (mut treated, mut held) = (Cow::Borrowed(changes), Vec::new());
        for (number, given) in changes.roots.iter().enumerate() {
            // The commit reports a missing root.
            let Ok(tree) = Dir::open(given.root.path()) else { continue };
            let git_dirs = discover(given, &tree, self.contents);
            let guarded = if allow { Vec::new() } else { guarded_in_work_tree(given, number == 0) };
            if git_dirs.is_empty() && guarded.is_empty() {
                continue;
            }
            let mut edit = Edit { changes: &mut treated.to_mut().roots[number], tree: &tree, contents: self.contents };
            let reading = || format!("cannot sort out git's own files in {}", given.root.path().display());
            for git_dir in &git_dirs {
                Rewriter { edit: &mut edit, git_dir, roots: &self.layout.roots, allow, held: &mut held }
                    .run()
                    .context(reading)?;
            }
            rewrite_work_tree(&mut edit, &guarded, &mut held).context(reading)?;
        }
        held.sort();
        held.dedup();
        Ok((treated, held))
    }
}

struct Rewriter<'a, 'b> {
    edit: &'a mut Edit<'b>,
    git_dir: &'a GitDir,
    roots: &'a [PathBuf],
    allow: bool,
    held: &'a mut Vec<HeldBack>,
}

/// One changed path in the git directory: its path and its file type, before and after the attempt.
struct Place {
    was: RelPath,
    at: RelPath,
    old: Option<Kind>,
    new: Option<Kind>,
}

impl Rewriter<'_, '_> {
    fn run(mut self) -> io::Result<()> {
        let GitDir { at, was, persists } = self.git_dir;
        let root = &self.edit.changes.root;
        let roles = ConfiguredPaths::read(&root.join(was), self.roots.first().map_or(root.path(), |tree| tree));
        let needs_rewrite = |within: &[u8]| match roles.of(within) {
            Role::Plain => within.starts_with(b"hooks/"),
            role => *persists || role.can_run_code(),
        };
        self.edit.split_moves(|from, to| {
            from.strip(was).is_some_and(|from| *persists && needs_rewrite(from))
                || to.strip(at).is_some_and(needs_rewrite)
        })?;
        let old = beneath(&self.edit.changes.before, was).filter_map(|(path, _)| path.strip(was));
        let new = beneath(&self.edit.changes.after, at).filter_map(|(path, _)| path.strip(at));
        let paths: BTreeSet<_> =
            old.chain(new).filter(|within| needs_rewrite(within)).filter_map(RelPath::new).collect();
        let settings = allowlist::ConfigFilter::new(self.edit, self.git_dir, self.roots, self.allow);
        for within in &paths {
            match (self.place(within), roles.of(within)) {
                (Place { old: None, new: None, .. }, _) => {}
                (place, Role::Config) if place.new == Some(Kind::File) && self.is_file_or_nothing(&place) => {
                    if let Some(keys) = settings.apply(self.edit, &place.was, &place.at) {
                        self.report(&place, keys);
                    }
                }
                (place, Role::Todo) if place.new.is_none_or(|kind| kind == Kind::File) => self.todo(&place),
                (place, role) if *persists => self.in_existing(&place, role),
                (place, role) => self.in_new(&place, role),
            }
        }
        for within in paths.iter().rev().filter(|_| *persists) {
            self.keep_if_not_emptied(&self.place(within));
        }
        Ok(())
    }

    fn place(&self, within: &RelPath) -> Place {
        let (was, at) = (self.git_dir.was.join(within), self.git_dir.at.join(within));
        let old = self.edit.changes.before.get(&was).map(|base| base.version.kind());
        Place { old, new: self.edit.changes.after.get(&at).map(|node| node.kind()), was, at }
    }

    fn is_file_or_nothing(&self, place: &Place) -> bool {
        !self.git_dir.persists || place.old.is_none_or(|kind| kind == Kind::File)
    }

    fn in_existing(&mut self, place: &Place, role: Role) {
        let Place { was, at, old, new } = place;
        let is_dir_or_nothing = |kind: &Option<Kind>| kind.is_none_or(|kind| kind == Kind::Dir);
        let only_dirs = is_dir_or_nothing(old) && is_dir_or_nothing(new);
        let is_remade = old.is_some() && self.edit.changes.after.get(at).is_some_and(|node| node.body == Body::Dir);
        if only_times_changed(self.edit.changes, at) || (only_dirs && is_remade) {
            if role == Role::Object && packs::is_lost(self.edit.tree, was) {
                mark_conflict(self.edit.changes, was);
            }
            self.edit.changes.before.remove(was);
            self.edit.changes.after.remove(at);
            return;
        }
        match role {
            Role::Object
                if self.edit.changes.after.get(at).is_some_and(|node| matches!(node.body, Body::File { .. })) =>
            {
                if old.is_some_and(|kind| kind != Kind::Dir) {
                    self.edit.changes.before.remove(was);
                }
                self.edit.set_treatment(at, Phase::First, Policy::AddPermanently);
            }
            Role::Object | Role::Derived => self.edit.discard(at),
            Role::ObjectDir if only_dirs && new.is_none() => drop(self.edit.changes.before.remove(was)),
            Role::ObjectDir | Role::HookDir if only_dirs => {}
            Role::Lock if is_staged_for_hook(self.edit.changes, at) => {
                self.edit.set_treatment(at, Phase::Last, Policy::Conflict)
            }
            // A lock file that a step left behind does not land. The removal of a stale one does.
            Role::Lock if *new == Some(Kind::File) => self.edit.discard(at),
            Role::Scratch => {
                [was, at].into_iter().for_each(|path| self.edit.set_treatment(path, Phase::Main, Policy::Overwrite))
            }
            Role::Index => {
                self.edit.set_treatment(at, Phase::Last, Policy::Conflict);
                lock(self.edit.changes, was);
            }
            Role::Ref if !only_dirs => self.reference(place),
            Role::ObjectDir | Role::Pointer | Role::HookDir | Role::Hook | Role::Config | Role::Todo => {
                self.hold(place)
            }
            Role::Lock | Role::Ref | Role::Plain => {}
        }
    }

    /// Removes the programs that the attempt added to the state of a rebase or a similar operation.
    fn todo(&mut self, place: &Place) {
        if self.allow || place.new.is_none() {
            return;
        }
        let Some(new) = self.edit.after().read(&place.at) else { return self.hold(place) };
        let old = self.edit.before().read(&place.was).unwrap_or_default();
        match screen(&fold_case(place.at.name()), &old, &new) {
            Screened::All => {}
            Screened::Part(kept, held) => {
                if let Some(node) = self.edit.changes.after.get_mut(&place.at) {
                    (node.body, node.link) = (file(kept), None);
                }
                self.report(place, held);
            }
            Screened::Nothing => self.hold(place),
        }
    }

    fn reference(&mut self, place: &Place) {
        let within = place.was.strip(&self.git_dir.was).unwrap_or_default();
        let is_table = within.starts_with(b"reftable/") && within != b"reftable/tables.list";
        // A table must be there before the list that names it.
        if !is_table || place.new.is_none() {
            self.edit.set_treatment(&place.at, Phase::Last, Policy::Conflict);
        }
        if !is_table {
            lock(self.edit.changes, &self.git_dir.was.join(within.strip_prefix(b"logs/").unwrap_or(within)));
        }
    }

    fn in_new(&mut self, place: &Place, role: Role) {
        let is_as_before = || {
            let base = self.edit.changes.before.get(&place.was).map(|base| base.version.mode);
            let bytes = self.edit.after().read(&place.at);
            base == self.edit.changes.after.get(&place.at).map(|node| node.meta.mode)
                && (place.new == Some(Kind::Dir) || (bytes.is_some() && bytes == self.edit.before().read(&place.was)))
        };
        match (role, place.new) {
            (_, None) | (Role::Plain, _) | (Role::HookDir, Some(Kind::Dir)) => {}
            _ if is_as_before() => {}
            _ => self.hold(place),
        }
    }

    /// Keeps a removed directory if it will not be empty, because of a held-back path or a ref made outside.
    fn keep_if_not_emptied(&mut self, place: &Place) {
        if (place.old, place.new) == (Some(Kind::Dir), None) {
            let names = self.edit.tree.list(&place.was).unwrap_or_default();
            if names.iter().any(|name| !self.edit.changes.before.contains_key(&place.was.join(name))) {
                self.edit.changes.before.remove(&place.was);
            }
        }
    }

    fn hold(&mut self, place: &Place) {
        if self.allow {
            return;
        }
        self.edit.discard(&place.at);
        if self.git_dir.persists {
            self.edit.discard_removal(&place.was);
        }
        self.report(place, Vec::new());
    }

    fn report(&mut self, place: &Place, keys: Vec<String>) {
        self.held.push(HeldBack { path: self.edit.changes.root.join(&place.at), keys });
    }
}

/// The final paths of the changed work-tree files that may have to be held back.
fn guarded_in_work_tree(changes: &RootChanges, is_tree: bool) -> Vec<RelPath> {
    let is_dot_git = |path: &RelPath| *fold_case(path.name()) == *b".git";
    let is_pointer = |path: &RelPath| {
        is_dot_git(path) && changes.before.get(path).is_some_and(|base| base.version.kind() != Kind::Dir)
    };
    // Below the top, only a rewritten `.git` file is held back. One may be added or removed with its worktree or
    // submodule.
    let rewritten = changes.after.iter().filter(|(path, node)| {
        is_dot_git(path) && node.kind() != Kind::Dir && changes.place_in_tree(path).is_some_and(|was| is_pointer(&was))
    });
    let at_the_top = changes.before.keys().chain(changes.after.keys()).filter(|path| is_tree && !path.contains(&b'/'));
    let at_the_top = at_the_top.filter(|path| is_pointer(path) || *fold_case(path) == *PROFILES).cloned();
    let paths: BTreeSet<_> = rewritten.map(|(path, _)| path.clone()).chain(at_the_top).collect();
    paths.into_iter().filter(|path| is_changed(changes, path)).collect()
}

fn rewrite_work_tree(edit: &mut Edit, guarded: &[RelPath], held: &mut Vec<HeldBack>) -> io::Result<()> {
    for at in guarded {
        let Some(was) = edit.changes.place_in_tree(at) else { continue };
        let target = |view: View, path: &RelPath| {
            let top = edit.changes.root.join(&path.parent()?);
            let dir = RelPath::within("/".as_ref(), &top)?;
            resolve("/".as_ref(), &dir, view.read(path)?.strip_prefix(b"gitdir: ")?)
        };
        // `git mv` of a submodule rewrites the relative path, which still leads to the same git directory.
        let old = target(edit.before(), &was);
        if at.name() == b".git" && old.is_some() && old == target(edit.after(), at) {
            continue;
        }
        edit.split_moves(|from, to| from.is_within(&was) || to.is_within(at))?;
        edit.discard(at);
        held.push(HeldBack { path: edit.changes.root.join(at), keys: Vec::new() });
    }
    Ok(())
}
