//! Reads loose, packed and reftable refs from a [`View`] of a root.

pub(super) mod reftable;
pub(super) mod stack;
pub(super) mod updates;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};

use self::reftable::RefRecords;
use self::stack::LIST as TABLES;
use super::edit::{changed_beneath, is_changed};
use super::view::View;
use crate::change::{RelPath, RootChanges};
use crate::git::layout::Repository;

/// How many symbolic refs git follows, counting `HEAD`.
const MAX_HOPS: usize = 4;

/// Maps each ref to its value, in the form of a loose ref file: a hex id, or `ref: ` and a name.
pub type Table = BTreeMap<Vec<u8>, Vec<u8>>;

/// The git directories of one work tree, within a root.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Checkout {
    /// Holds `HEAD` and the index.
    pub own: RelPath,
    /// Holds the branches.
    pub common: RelPath,
}

/// The branch and the commit that `HEAD` resolves to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Head {
    /// `None` if it is detached.
    pub branch: Option<RelPath>,
    /// `None` if the branch is unborn.
    pub commit: Option<String>,
}

impl Checkout {
    pub fn within(root: &Path, repository: &Repository) -> Option<Self> {
        let own = RelPath::within(root, &repository.git_dir)?;
        Some(Self { common: RelPath::within(root, &repository.common_dir).unwrap_or_else(|| own.clone()), own })
    }

    /// The layout that `git init` makes: `.git` at the top of the root.
    pub fn at_the_top() -> Self {
        let own = RelPath::root().join(b".git");
        Self { common: own.clone(), own }
    }

    pub fn index(&self) -> RelPath {
        self.own.join(b"index")
    }

    pub fn packed_refs(&self) -> RelPath {
        self.common.join(b"packed-refs")
    }

    pub fn head(&self, view: &View) -> Head {
        let (refs, mut head) = (Refs::new(self, view), Head::default());
        for _ in 0..=MAX_HOPS {
            let Some(value) = refs.get(head.branch.as_deref().unwrap_or(b"HEAD")) else { break };
            let Some(name) = value.strip_prefix(b"ref:") else {
                head.commit =
                    String::from_utf8(value).ok().filter(|id| id.bytes().all(|byte| byte.is_ascii_hexdigit()));
                break;
            };
            head.branch = RelPath::new(name.trim_ascii());
        }
        head
    }

    /// The values of `HEAD` and of all that is beneath `refs/`.
    pub fn values(&self, view: &View) -> Vec<Vec<u8>> {
        let refs = Refs::new(self, view);
        let loose = view.paths_beneath(&self.common.join(b"refs")).into_iter().filter(|path| !path.ends_with(b".lock"));
        let loose: Table = loose
            .filter_map(|path| Some((path.strip(&self.common)?.to_vec(), view.read(&path)?.trim_ascii().to_vec())))
            .collect();
        let listed = refs.listed().iter().filter(|(name, _)| name.starts_with(b"refs/") && !loose.contains_key(*name));
        listed.chain(&loose).map(|(_, value)| value.clone()).chain(refs.get(b"HEAD")).collect()
    }

    /// The file that says which branch is checked out.
    pub fn head_file(&self, view: &View) -> RelPath {
        self.own.join(if self.has_tables(view) { TABLES } else { b"HEAD" })
    }

    /// The files that may say which commit is checked out; the first overrules the second.
    pub fn branch_files(&self, view: &View) -> Vec<RelPath> {
        match self.head(view).branch {
            None => vec![self.head_file(view)],
            Some(_) if self.has_tables(view) => vec![self.common.join(TABLES)],
            Some(branch) => vec![self.common.join(&branch), self.packed_refs()],
        }
    }

    fn has_tables(&self, view: &View) -> bool {
        view.read(&self.common.join(TABLES)).is_some()
    }

    /// Whether `changes`, seen before and after, change `HEAD` or its branch.
    pub fn moves_head(&self, changes: &RootChanges, [before, after]: &[View; 2]) -> bool {
        let touches = |dir| changed_beneath(changes, dir).next().is_some();
        if !touches(&self.own) && !touches(&self.common) {
            return false;
        }
        let mut files = self.branch_files(after).into_iter().chain([self.head_file(after), self.head_file(before)]);
        files.any(|file| is_changed(changes, &file)) && self.head(before) != self.head(after)
    }

    /// The names of the refs whose values `changes` alter. A ref that was only packed is not among them.
    pub fn changed_refs(&self, changes: &RootChanges, views: &[View; 2]) -> Vec<String> {
        let [before, after] = views.each_ref().map(|view| Refs::new(self, view));
        let mut names = BTreeSet::new();
        for dir in [&self.common, &self.own] {
            names.extend(
                changed_beneath(changes, &dir.join(b"refs")).filter_map(|path| Some(path.strip(dir)?.to_vec())),
            );
        }
        if [self.packed_refs(), self.common.join(TABLES), self.own.join(TABLES)]
            .iter()
            .any(|list| is_changed(changes, list))
        {
            let (old, new) = (before.listed(), after.listed());
            names.extend(old.keys().chain(new.keys()).filter(|name| old.get(*name) != new.get(*name)).cloned());
        }
        names.retain(|name| {
            name.starts_with(b"refs/") && !name.ends_with(b".lock") && before.get(name) != after.get(name)
        });
        names.iter().map(|name| String::from_utf8_lossy(name).into_owned()).collect()
    }
}

struct Refs<'a> {
    checkout: &'a Checkout,
    view: &'a View<'a>,
    has_tables: bool,
    listed: OnceCell<Table>,
}

impl<'a> Refs<'a> {
    fn new(checkout: &'a Checkout, view: &'a View<'a>) -> Self {
        Self { checkout, view, has_tables: checkout.has_tables(view), listed: OnceCell::new() }
    }

    fn get(&self, name: &[u8]) -> Option<Vec<u8>> {
        let dir = if is_per_worktree(name) { &self.checkout.own } else { &self.checkout.common };
        let loose = RelPath::new(name).filter(|_| !self.has_tables).and_then(|name| self.view.read(&dir.join(&name)));
        loose.map(|text| text.trim_ascii().to_vec()).or_else(|| self.listed().get(name).cloned())
    }

    /// The refs in `packed-refs` or in reftables.
    fn listed(&self) -> &Table {
        self.listed.get_or_init(|| {
            let Checkout { own, common } = self.checkout;
            if !self.has_tables {
                return packed(&self.view.read(&self.checkout.packed_refs()).unwrap_or_default());
            }
            let mut refs = self.stack(common);
            if own != common {
                refs.retain(|name, _| !is_per_worktree(name));
                refs.extend(self.stack(own));
            }
            refs
        })
    }

    fn stack(&self, dir: &RelPath) -> Table {
        let mut records = RefRecords::new();
        for path in stack::tables(self.view, dir).unwrap_or_default() {
            if self.view.read(&path).and_then(|table| reftable::read_refs(&table, &mut records)).is_none() {
                tracing::debug!("cannot read the reftable {path}");
            }
        }
        records.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

/// Whether `path` may be `packed-refs`, a reftable or the reflog of `HEAD`. The old contents of these are saved
/// whatever their size, to tell which refs an attempt changed.
pub fn may_hold_refs(path: &RelPath) -> bool {
    let is_table = path.ends_with(b".ref") && path.parent().is_some_and(|dir| dir.name() == b"reftable");
    is_table || path.name() == b"packed-refs" || path.ends_with(b"logs/HEAD")
}

fn is_per_worktree(name: &[u8]) -> bool {
    let within = |dir: &str| name.starts_with(dir.as_bytes());
    !within("refs/") || ["refs/bisect/", "refs/worktree/", "refs/rewritten/"].into_iter().any(within)
}

/// The refs in the text of a `packed-refs`.
pub fn packed(text: &[u8]) -> Table {
    let entry = |line: &[u8]| {
        let cut = line.iter().position(|&byte| byte == b' ').filter(|_| !line.starts_with(b"#"))?;
        Some((line[cut + 1..].to_vec(), line[..cut].to_vec()))
    };
    text.split(|&byte| byte == b'\n').filter_map(entry).collect()
}
