//! Builds a change set from the layer's net changes. It visits only the owned nodes.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use crate::change::{self, Altered, Base, Known, MAX_DEPTH, Meta, Opened, RelPath, RootChanges};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::layer::node::{Body, Node, OwnedState, ROOT, Taken};
use crate::layer::storage::blob::Blob;
use crate::layer::{Layer, acl};
use crate::sys::stat::{Kind, Stat, Time};
use crate::sys::xattr::Xattrs;

/// A copy of an owned node's state, which can be read without holding its lock.
struct NodeSnapshot {
    node: Arc<Node>,
    stat: Stat,
    own: OwnedState,
}

impl NodeSnapshot {
    fn of(node: &Arc<Node>) -> Option<Self> {
        let state = node.state.read();
        Some(Self { node: node.clone(), stat: state.stat, own: OwnedState::clone(state.own.as_ref()?) })
    }
}

/// The nodes taken over from the tree, by their path in it.
type TakenNodes = BTreeMap<RelPath, Arc<Node>>;

impl Layer {
    /// What the attempt has changed so far. Nothing may be changing the layer.
    pub fn changes(&self) -> Result<RootChanges> {
        let tracker = self.tracker.lock();
        let owned = tracker.taken.iter().filter(|node| node.state.read().own.is_some());
        let mut taken: TakenNodes = owned.filter_map(|node| Some((node.tree_path().ok()?, node.clone()))).collect();
        let mut changes = RootChanges { root: self.root.clone(), ..RootChanges::default() };
        let mut pending = vec![(ROOT, RelPath::root(), Some(RelPath::root()))];
        while let Some((id, path, place)) = pending.pop() {
            let describing = || format!("cannot read the changes to {path}");
            let Some(snapshot) = NodeSnapshot::of(&self.table.get(id).context(describing)?) else { continue };
            check_depth(&path)?;
            if let Some(entries) = &snapshot.node.state.read().dir {
                pending.extend(entries.own.iter().filter_map(|(name, entry)| {
                    Some((entry.node?, path.join(name), entries.source.as_ref().map(|source| source.join(name))))
                }));
            }
            let node = self.describe(&snapshot, place.as_ref(), &taken).context(describing)?;
            match (&node.body, place) {
                (change::Body::Existing { altered }, Some(place))
                    if *altered == Altered::default() && node.from.as_ref() == Some(&place) =>
                {
                    taken.remove(&place);
                    continue;
                }
                // A step read a file at this path, and it was then deleted externally. The new file may be derived from
                // it, so the version that was read is the base.
                (_, Some(place)) if !taken.contains_key(&place) && node.kind() != Kind::Dir => {
                    if let Some(version) =
                        self.first_reads.get(&place).map(|read| read.version).filter(|read| read.size > 0)
                    {
                        let base = Base { version, known: Known::Nothing, since: Time::now(), by: node.by.clone() };
                        changes.before.insert(place, base);
                    }
                }
                _ => {}
            }
            changes.after.insert(path, node);
        }
        for (path, node) in taken {
            check_depth(&path)?;
            let Some(NodeSnapshot { own: OwnedState { taken: Some(taken), by, .. }, .. }) = NodeSnapshot::of(&node)
            else {
                continue;
            };
            let known = taken.saved.map_or(Known::Nothing, Known::Bytes);
            let since = taken.moved.unwrap_or_else(Time::now);
            changes.before.insert(path, Base { version: taken.base, known, since, by: by.authors() });
        }
        changes.rules.damaged = self.damaged();
        Ok(changes)
    }

    /// Describes one owned node for the change set. `place` is the path in the tree that corresponds to its current
    /// name.
    fn describe(
        &self,
        snapshot: &NodeSnapshot,
        place: Option<&RelPath>,
        taken: &TakenNodes,
    ) -> io::Result<change::Node> {
        let NodeSnapshot { node, stat, own } = snapshot;
        let mut described = change::Node {
            body: change::Body::Dir,
            meta: Meta::new(stat, own.xattrs.as_deref().cloned().unwrap_or_default()),
            from: node.tree_path().ok(),
            link: (own.links.len() > 1).then_some(node.id),
            by: own.by.authors(),
        };
        let replaced = place.and_then(|place| NodeSnapshot::of(taken.get(place)?));
        if let Some(old) = replaced.filter(|_| !matches!(own.body, Body::Tree | Body::Dir))
            && let Some(was) = &old.own.taken
        {
            if self.options.only_group == Some(stat.gid) {
                described.meta.gid = was.source.gid;
                // Inherit the ACL too. Without it, the group would gain every permission in the ACL's mask.
                let list =
                    self.source_xattrs(&old.node, stat.mode).ok().and_then(|mut all| all.remove_entry(acl::ACCESS));
                if let Some((name, list)) = list.filter(|_| stat.kind() == Kind::File) {
                    described.meta.xattrs.entry(name).or_insert(list);
                }
            }
            let moved_away = matches!(old.own.body, Body::Tree) && !old.own.links.is_empty();
            if described.link.is_none() && !moved_away && self.is_same(snapshot, &described.meta, &old.node, was) {
                let altered = Altered { times: stat.mtime != was.source.mtime, ..Altered::default() };
                return Ok(change::Node {
                    body: change::Body::Existing { altered },
                    from: place.cloned(),
                    ..described
                });
            }
        }
        described.body = match &own.body {
            Body::Tree => {
                let was = own.taken.as_ref().map_or(stat, |taken| &taken.source);
                let altered = Altered {
                    mode: stat.mode != was.mode,
                    owner: (stat.uid, stat.gid) != (was.uid, was.gid),
                    xattrs: own.xattrs.is_some() && described.meta.xattrs != self.source_xattrs(node, stat.mode)?,
                    times: own.retimed,
                };
                change::Body::Existing { altered }
            }
            Body::File(blob) => change::Body::File { content: blob.content()?, size: stat.size },
            Body::Dir => change::Body::Dir,
            Body::Symlink(target) => change::Body::Symlink { target: target.to_vec() },
            Body::Special => change::Body::Special { rdev: stat.rdev },
        };
        Ok(described)
    }

    /// Whether `new` equals the base of the tree's node `old`, ignoring timestamps. Anything unreadable counts as
    /// different.
    fn is_same(&self, new: &NodeSnapshot, meta: &Meta, old: &Node, was: &Taken) -> bool {
        let (base, source) = (&was.base, &was.source);
        if (new.stat.size, meta.mode, meta.uid, meta.gid) != (base.size, base.mode, source.uid, source.gid) {
            return false;
        }
        let same_file = |blob: &Blob| match &was.saved {
            Some(saved) => blob.open()?.same_as(&saved.open(self.contents.dir())?),
            None if !base.matches(source) => Ok(false),
            None => self.with_source(old, source, |file| blob.open()?.same_as(&Opened::File(file.try_clone()?))),
        };
        let same_bytes = match &new.own.body {
            Body::File(blob) => same_file(blob).unwrap_or(false),
            Body::Symlink(target) => {
                base.matches(source) && self.source_link(old, source).is_ok_and(|old| old == **target)
            }
            _ => false,
        };
        // The system assigns SELinux labels. A newly created file has none in the layer, and that is not a change.
        let chosen = |all: &Xattrs| -> Xattrs {
            all.clone().into_iter().filter(|(name, _)| name != b"security.selinux").collect()
        };
        same_bytes && self.source_xattrs(old, base.mode).is_ok_and(|old| chosen(&old) == chosen(&meta.xattrs))
    }
}

fn check_depth(path: &RelPath) -> Result<()> {
    if path.names().count() <= MAX_DEPTH {
        return Ok(());
    }
    let top = path.names().next().unwrap_or_default().escape_ascii();
    Err(Error::new(ErrorKind::Limit, format!("a change under {top}/ lies more than {MAX_DEPTH} directories deep"))
        .with_hint("have the command build a shallower tree, or remove it before it ends"))
}
