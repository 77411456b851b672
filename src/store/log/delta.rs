//! What a writer hands to the log: the entries of a change set that may differ from those already logged.

use std::collections::BTreeMap;

use serde_bytes::ByteBuf;

use crate::change::{RelPath, RootChanges};

/// Opaque data of higher modules, by name.
pub type Notes = BTreeMap<String, ByteBuf>;

/// An update to one root's changes.
#[derive(Debug, Default)]
pub struct Delta {
    /// The root, its rules, and the entries to set.
    pub set: RootChanges,
    /// An entry that is in one of these scopes is removed, unless `set` has it.
    pub before: Scope,
    pub after: Scope,
}

/// A set of paths.
#[derive(Debug, Default)]
pub struct Scope {
    pub paths: Vec<RelPath>,
    /// Each stands for itself and every path beneath it.
    pub subtrees: Vec<RelPath>,
}

impl Scope {
    pub fn all() -> Self {
        Self { paths: Vec::new(), subtrees: vec![RelPath::root()] }
    }

    /// The keys of `map` that are in the scope, some perhaps more than once.
    pub fn keys_in<'a, T>(&'a self, map: &'a BTreeMap<RelPath, T>) -> impl Iterator<Item = &'a RelPath> {
        let within = |top| map.range(top..).map(|(path, _)| path).take_while(move |path| path.is_within(top));
        self.paths.iter().filter(|path| map.contains_key(path)).chain(self.subtrees.iter().flat_map(within))
    }
}
