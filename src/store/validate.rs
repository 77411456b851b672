//! Checks that a change set keeps its invariants, before anything relies on them.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use crate::change::{Body, ChangeSet, MAX_DEPTH, Node, RelPath, RootChanges};
use crate::sys::stat::Kind;

/// Says what is wrong with `changes` as a change set of `tree`, if anything is.
pub fn validate(changes: &ChangeSet, tree: &Path) -> Result<(), String> {
    if let Some(first) = changes.roots.first().filter(|first| first.root.path() != tree) {
        return Err(format!("it belongs to another tree, {:?}", first.root.path));
    }
    let mut seen = HashSet::new();
    for root in &changes.roots {
        let path = root.root.path();
        if RelPath::within(Path::new("/"), path).is_none() || !seen.insert(path) {
            return Err(format!("{path:?} cannot be one of its roots"));
        }
        validate_root(root).map_err(|(path, why)| format!("{path:?} {why}"))?;
    }
    Ok(())
}

fn validate_root(changes: &RootChanges) -> Result<(), (&RelPath, &'static str)> {
    let RootChanges { before, after, rules, .. } = changes;
    let mut paths = before.keys().chain(after.keys()).chain(&rules.locks).chain(rules.guards.keys());
    if let Some(path) = paths.find(|path| path.len() > MAX_DEPTH && path.names().count() > MAX_DEPTH + 1) {
        return Err((path, "lies too deep"));
    }
    if let Some(path) = rules.locks.iter().find(|path| path.is_empty()) {
        return Err((path, "cannot be a lock file"));
    }
    if let Some((path, _)) = before.get_key_value(&RelPath::root()).filter(|(path, _)| !after.contains_key(path)) {
        return Err((path, "is the root, and cannot be removed"));
    }
    let (mut sources, mut links) = (HashSet::new(), HashMap::new());
    let mut last_parent = None;
    for (path, node) in after {
        let require = |holds: bool, why| if holds { Ok(()) } else { Err((path, why)) };
        require(body_fits(node), "is not of the type that its mode says")?;
        if matches!(node.body, Body::Existing { .. }) {
            let base = node.from.as_ref().and_then(|from| before.get(from));
            require(base.is_some_and(|base| base.version.kind() == node.kind()), "comes from nothing of its type")?;
            require(sources.insert(&node.from), "comes from the same node as another path")?;
        }
        require(path.is_empty() == node.existing().is_some_and(|from| from.is_empty()), "would move the root")?;
        if let Some(link) = node.link {
            let linkable = node.existing().is_none() && node.kind() != Kind::Dir;
            require(linkable && *links.entry(link).or_insert(node.kind()) == node.kind(), "cannot be a hard link")?;
        }
        // Paths come in order, so most have the parent of the one before.
        if let Some(parent) = path.parent().filter(|parent| last_parent.as_ref() != Some(parent)) {
            require(is_directory(changes, last_parent.insert(parent)), "is not in a directory")?;
        }
    }
    Ok(())
}

fn body_fits(node: &Node) -> bool {
    match node.body {
        Body::Existing { .. } => true,
        Body::File { .. } => node.kind() == Kind::File,
        Body::Dir => node.kind() == Kind::Dir,
        Body::Symlink { .. } => node.kind() == Kind::Symlink,
        Body::Special { .. } => node.kind() == Kind::Special,
    }
}

fn is_directory(changes: &RootChanges, path: &RelPath) -> bool {
    match changes.after.get(path) {
        Some(node) => node.kind() == Kind::Dir,
        None => changes.place_in_tree(path).is_some_and(|place| !changes.before.contains_key(&place)),
    }
}
