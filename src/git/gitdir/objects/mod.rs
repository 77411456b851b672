//! Checks that no ref, stash or index that lands refers to a missing object.
//!
//! Git outside the attempt cannot see the refs in an attempt or an undo record, so it may prune objects that only they
//! reach. Before such refs land, every object that they newly refer to is looked up. A reflog entry whose objects are
//! gone is dropped, as `git gc` would drop it. Any other missing object stops the commit, even with `--force`.
//!
//! A concurrent `git gc` spares recent objects, so the needed ones get a new mtime, as git itself does. The commit also
//! checks that their files still exist once the refs are in place.

mod connectivity;
mod database;
pub(super) mod packs;
mod references;
pub(super) mod undo;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW};

use self::connectivity::{Connectivity, Walker};
use self::database::Database;
use self::references::{Id, Need, NewReferences, Reference};
use super::discover::GitDir;
use super::edit::{Edit, is_changed};
use super::refs::stack;
use super::role::Role;
use super::view::View;
use crate::change::{Body, ChangeSet, Phase, Policy, RelPath, RootChanges, Treatment};
use crate::error::{Error, Result};
use crate::git::index::hex;
use crate::sys::dir::Dir;
use crate::sys::stat::Time;

/// A file that is younger than this needs no new mtime: git's grace period is two weeks.
const RECENT: Duration = Duration::from_secs(10 * 60);

/// Checks the git directory `git_dir` in the root numbered `root`, which is open as `tree`.
pub fn check(changes: &mut ChangeSet, root: usize, tree: &Dir, contents: &Dir, git_dir: &GitDir) -> Result<()> {
    let given = &changes.roots[root];
    let after = View::after(tree, given, contents);
    let common = git_dir.checkout(given.root.path(), &after).common;
    let mut database = Database::open(changes, contents, given.root.join(&common.join(b"objects")));
    // A new repository lands with all its objects, so there is nothing to check.
    if database.dirs.is_empty() {
        return Ok(());
    }
    let named = NewReferences::read(given, tree, contents, git_dir);
    if let Some(shared) = named.shared_index.as_ref().filter(|shared| after.open(shared).is_none()) {
        let cause = format!("the index needs {shared}, which git has deleted since");
        return Err(refusal(&cause, given.root.join(shared)));
    }
    // If refs could not be compared by value, as in a record of version 0.1, `tables.list` lands as a plain file.
    let tables = stack::tables(&after, &git_dir.at).filter(|_| is_changed(given, &git_dir.at.join(stack::LIST)));
    if let Some(table) = tables.iter().flatten().find(|table| after.open(table).is_none()) {
        let cause = format!("the refs would need {table}, which git has merged into another table since");
        return Err(Error::conflict(format!("{cause}. The tree is untouched"), vec![given.root.join(table)])
            .with_hint("`--force` cannot bring that back; move the refs with git, as `git reflog` shows them"));
    }
    let history = ["shallow", "info/grafts"].map(|name| (name, after.read(&common.join(name.as_bytes()))));
    let mut walker = Walker::new(history, named.is_everything);
    let Findings { mut relied_on, expired } = examine(&named.names, &mut database, &mut walker, given)?;
    relied_on.extend(named.shared_index.iter().map(|shared| given.root.join(shared)).filter(|path| path.exists()));

    let mut edit = Edit { changes: &mut changes.roots[root], tree, contents };
    named.drop_log_entries(&mut edit, git_dir, &expired);
    relied_on.iter().for_each(|path| retain(changes, path));
    Ok(())
}

#[derive(Default)]
struct Findings {
    /// The existing files that hold objects which are needed.
    relied_on: BTreeSet<PathBuf>,
    /// The ids that only reflogs refer to, and that are missing or reach a missing object.
    expired: BTreeSet<Id>,
}

fn examine(names: &[Reference], database: &mut Database, walker: &mut Walker, given: &RootChanges) -> Result<Findings> {
    let refuse = |name: &Reference, what: &str| {
        let cause = format!("{} would name {}, {what}", name.by.to_string().escape_debug(), hex(&name.id));
        refusal(&cause, given.root.join(&name.by))
    };
    let (mut findings, mut tips, mut promised) = (Findings::default(), Vec::new(), Vec::new());
    for name in names {
        match (database.find(&name.id, &mut findings.relied_on), name.need) {
            (true, Need::Object) => {}
            (true, _) => tips.push(name),
            (false, Need::History) => drop(findings.expired.insert(name.id.clone())),
            (false, Need::Object) if database.is_partial() => promised.push(name),
            (false, _) => return Err(refuse(name, &format!("which is not in {}/", database.dirs[0].display()))),
        }
    }
    if let Some(name) = promised.first()
        && !walker.are_promised(database, promised.iter().map(|name| &name.id))?
    {
        return Err(refuse(name, "or another object that is missing and that no remote has promised"));
    }
    // One walk over all tips usually succeeds. If it fails, bisect to find the broken tips.
    let mut waiting = vec![&tips[..]];
    while let Some(tips) = waiting.pop() {
        match (walker.reach(database, tips.iter().map(|name| &name.id))?, tips) {
            (Connectivity::Complete(ids), _) => {
                ids.iter().for_each(|id| _ = database.find(id, &mut findings.relied_on))
            }
            (Connectivity::Broken(_), [name]) if name.need == Need::History => {
                findings.expired.insert(name.id.clone());
            }
            (Connectivity::Broken(said), [name]) => {
                return Err(refuse(name, &format!("part of which is missing ({said})")).with_source(said));
            }
            (Connectivity::Broken(_), _) => waiting.extend(<[_; 2]>::from(tips.split_at(tips.len() / 2))),
        }
    }
    Ok(findings)
}

fn refusal(cause: &str, path: PathBuf) -> Error {
    Error::conflict(format!("{cause}. The tree is untouched"), vec![path]).with_hint(
        "`git gc` and `git prune` delete what no ref leads to, and `--force` cannot bring that back; fetch it again \
         if another repository has it",
    )
}

/// Keeps git from pruning the existing file at `path`, and makes the commit conflict if it goes all the same.
fn retain(changes: &mut ChangeSet, path: &Path) {
    let age = path.metadata().and_then(|found| found.modified()).map(|at| SystemTime::now().duration_since(at));
    if age.is_ok_and(|age| age.is_ok_and(|age| age > RECENT)) {
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        // This fails if another user owns the file, as it does for git.
        let _ = rustix::fs::utimensat(
            CWD,
            path,
            &Timestamps { last_access: now, last_modification: now },
            AtFlags::empty(),
        );
    }
    for RootChanges { root, before, rules, .. } in &mut changes.roots {
        let Some(within) = RelPath::within(root.path(), path) else { continue };
        let stays = !before.contains_key(&within) && within.ancestors().all(|dir| !before.contains_key(&dir));
        if let Some(found) = Dir::open(root.path()).and_then(|tree| tree.stat(&within)).ok().filter(|_| stays) {
            // One that is reached through a symlink is not in the root.
            if found.is_some() || !path.exists() {
                rules.guards.entry(within.clone()).or_insert(Some(found.as_ref().map(Into::into).unwrap_or_default()));
                rules.treatments.insert(within, Treatment { phase: Phase::First, policy: Policy::AddPermanently });
            }
        }
    }
}

/// Sets the mtime of the landing objects to now. Otherwise `git gc` could at once prune those of an old attempt.
pub fn freshen_new(changes: &mut RootChanges, git_dir: &GitDir) {
    let (now, long_ago) = (Time::now(), Time::from(SystemTime::now() - RECENT));
    let nodes =
        changes.after.range_mut(git_dir.at.clone()..).map_while(|(path, node)| Some((path.strip(&git_dir.at)?, node)));
    for (within, node) in nodes {
        if matches!(node.body, Body::File { .. }) && node.meta.mtime < long_ago && Role::of(within) == Role::Object {
            node.meta.mtime = now;
        }
    }
}
