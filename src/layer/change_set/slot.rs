//! A *slot* is one name in one owned directory. It gives at most one entry to each map of a change set.
//!
//! A slot is copied out of the layer under its locks, and described afterwards with none.

use std::io;
use std::sync::Arc;

use crate::change::{self, Altered, Base, Known, MAX_DEPTH, Meta, Opened, RelPath};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::layer::attribution::SharedAuthors;
use crate::layer::change_tracker::ChangeTracker;
use crate::layer::node::{Body, Id, Name, Node, ROOT, Taken};
use crate::layer::storage::version::Sealed;
use crate::layer::{Layer, acl};
use crate::sys::stat::{Kind, Stat, Time};
use crate::sys::xattr::Xattrs;

/// Where a slot is.
pub struct SlotName {
    pub dir: Id,
    /// Empty for the root, which is its own directory.
    pub name: Name,
    /// Its path once the changes have landed. `None` if its directory was removed.
    pub path: Option<RelPath>,
    /// Its path in the tree. `None` in a directory that the attempt made.
    pub place: Option<RelPath>,
}

impl SlotName {
    pub fn root() -> Self {
        Self { dir: ROOT, name: Name::default(), path: Some(RelPath::root()), place: Some(RelPath::root()) }
    }
}

pub struct Slot {
    pub at: SlotName,
    /// The node that has the name now.
    pub occupant: Option<Occupant>,
    /// The tree's node that had it, if the layer has taken that over.
    original: Option<Original>,
}

/// It holds no [`Body::File`], because the next write to a shared one would copy it.
pub struct Occupant {
    pub id: Id,
    /// The node itself, if it came from the tree.
    from_tree: Option<Arc<Node>>,
    stat: Stat,
    source: Stat,
    holds: Holds,
    xattrs: Option<Arc<Xattrs>>,
    has_other_names: bool,
    retimed: bool,
    by: SharedAuthors,
}

enum Holds {
    Tree,
    File(Sealed),
    Dir,
    Symlink(Arc<[u8]>),
    Special,
}

struct Original {
    node: Arc<Node>,
    taken: Taken,
    by: SharedAuthors,
    /// It still has the tree's contents, and a name.
    survives: bool,
}

/// A slot's entries in a change set.
#[derive(Default)]
pub struct Described {
    pub before: Option<(RelPath, Base)>,
    pub after: Option<(RelPath, change::Node)>,
    /// The bytes that `after` names.
    pub sealed: Option<Sealed>,
    /// Set if the file's bytes could not be stored, so that `after` has older ones. The caller must mark its path.
    pub unstored: Option<Unstored>,
}

pub struct Unstored {
    pub id: Id,
    pub path: RelPath,
    pub cause: io::Error,
}

impl Slot {
    /// The size of the tree's file, if describing the slot would read it.
    pub fn read_from_tree(&self) -> Option<u64> {
        let (Occupant { holds: Holds::File(_), stat, .. }, old) = (self.occupant.as_ref()?, self.original.as_ref()?)
        else {
            return None;
        };
        (old.taken.saved.is_none() && stat.size == old.taken.base.size).then_some(stat.size)
    }
}

impl Layer {
    /// Copies the slot `at`. If it holds a directory, the slots in that are added to `beneath`.
    pub(super) fn slot(&self, tracker: &ChangeTracker, at: SlotName, beneath: Option<&mut Vec<SlotName>>) -> Slot {
        let original = tracker.taken.get(&(at.dir, at.name.clone())).and_then(|node| {
            let state = node.state.read();
            let own = state.own.as_ref()?;
            let survives = matches!(own.body, Body::Tree) && !own.links.is_empty();
            Some(Original {
                node: node.clone(),
                taken: Taken::clone(own.taken.as_ref()?),
                by: own.by.clone(),
                survives,
            })
        });
        let occupant = at.path.as_ref().and_then(|path| {
            let in_dir = || self.table.get(at.dir).ok()?.state.read().dir.as_ref()?.own.get(&at.name)?.node;
            let node = self.table.get(if at.name.is_empty() { ROOT } else { in_dir()? }).ok()?;
            let state = node.state.read();
            let own = state.own.as_ref()?;
            if let (Some(beneath), Some(entries)) = (beneath, &state.dir) {
                beneath.extend(entries.own.keys().map(|name| SlotName {
                    dir: node.id,
                    name: name.clone(),
                    path: Some(path.join(name)),
                    place: entries.source.as_ref().map(|source| source.join(name)),
                }));
            }
            Some(Occupant {
                id: node.id,
                from_tree: node.origin.is_some().then(|| node.clone()),
                stat: state.stat,
                source: *state.source(),
                holds: match &own.body {
                    Body::Tree => Holds::Tree,
                    Body::File(blob) => Holds::File(blob.seal()),
                    Body::Dir => Holds::Dir,
                    Body::Symlink(target) => Holds::Symlink(target.clone()),
                    Body::Special => Holds::Special,
                },
                xattrs: own.xattrs.clone(),
                has_other_names: own.links.len() > 1,
                retimed: own.retimed,
                by: own.by.clone(),
            })
        });
        Slot { at, occupant, original }
    }

    /// Unless `compares` is set, a file counts as changed even if it has the bytes of its base.
    pub(super) fn describe_slot(&self, Slot { at, occupant, original }: Slot, compares: bool) -> Result<Described> {
        let mut described = Described::default();
        if let (Some(path), Some(mut occupant)) = (at.path, occupant) {
            check_depth(&path)?;
            let replaced = original.as_ref().zip(at.place.as_ref());
            // A small file is in memory until now. If the disk has no room for it, the other files must not suffer.
            if let Holds::File(sealed) = &mut occupant.holds
                && let Err(cause) = sealed.content()
            {
                *sealed = sealed.fallback();
                occupant.stat.size = sealed.size();
                described.unstored = Some(Unstored { id: occupant.id, path: path.clone(), cause });
            }
            let node = self.describe(&occupant, replaced, compares);
            let node = node.context(|| format!("cannot read the changes to {path}"))?;
            match (&node.body, &at.place) {
                (change::Body::Existing { altered }, Some(_))
                    if *altered == Altered::default() && node.from == at.place =>
                {
                    return Ok(described);
                }
                // A step read a file at this path, and it was then deleted externally. The new file may be derived from
                // it, so the version that was read is the base.
                (_, Some(place)) if original.is_none() && node.kind() != Kind::Dir => {
                    let read = self.first_read(place).filter(|read| read.size > 0);
                    let base =
                        |version| Base { version, known: Known::Nothing, since: Time::now(), by: node.by.clone() };
                    described.before = read.map(|version| (place.clone(), base(version)));
                }
                _ => {}
            }
            if let (Holds::File(sealed), change::Body::File { .. }) = (occupant.holds, &node.body) {
                described.sealed = Some(sealed);
            }
            described.after = Some((path, node));
        }
        if let (Some(place), Some(Original { taken, by, .. })) = (at.place, original) {
            check_depth(&place)?;
            // A directory that has not moved follows external edits, so it is up to date until now.
            let since =
                taken.moved.unwrap_or_else(|| if taken.base.kind() == Kind::Dir { Time::now() } else { taken.at });
            let known = taken.saved.map_or(Known::Nothing, Known::Bytes);
            described.before = Some((place, Base { version: taken.base, known, since, by: by.authors() }));
        }
        Ok(described)
    }

    /// `replaced` is the tree's node at the place of `new`, and that place.
    fn describe(
        &self,
        new: &Occupant,
        replaced: Option<(&Original, &RelPath)>,
        compares: bool,
    ) -> io::Result<change::Node> {
        let Occupant { stat, source, from_tree, .. } = new;
        let mut described = change::Node {
            body: change::Body::Dir,
            meta: Meta::new(stat, new.xattrs.as_deref().cloned().unwrap_or_default()),
            from: from_tree.as_ref().and_then(|node| node.tree_path().ok()),
            link: new.has_other_names.then_some(new.id),
            by: new.by.authors(),
        };
        if let Some((old, place)) = replaced.filter(|_| !matches!(new.holds, Holds::Tree | Holds::Dir)) {
            if self.options.only_group == Some(stat.gid) {
                described.meta.gid = old.taken.source.gid;
                // Inherit the ACL too. Without it, the group would gain every permission in the ACL's mask.
                let list =
                    self.source_xattrs(&old.node, stat.mode).ok().and_then(|mut all| all.remove_entry(acl::ACCESS));
                if let Some((name, list)) = list.filter(|_| stat.kind() == Kind::File) {
                    described.meta.xattrs.entry(name).or_insert(list);
                }
            }
            if compares && described.link.is_none() && !old.survives && self.is_same(new, &described.meta, old) {
                let altered = Altered { times: stat.mtime != old.taken.source.mtime, ..Altered::default() };
                let (body, from) = (change::Body::Existing { altered }, Some(place.clone()));
                return Ok(change::Node { body, from, ..described });
            }
        }
        described.body = match &new.holds {
            Holds::Tree => {
                let xattrs_in_tree = from_tree.as_ref().filter(|_| new.xattrs.is_some());
                let xattrs_in_tree = xattrs_in_tree.map(|node| self.source_xattrs(node, stat.mode)).transpose()?;
                let altered = Altered {
                    mode: stat.mode != source.mode,
                    owner: (stat.uid, stat.gid) != (source.uid, source.gid),
                    xattrs: xattrs_in_tree.is_some_and(|in_tree| described.meta.xattrs != in_tree),
                    times: new.retimed,
                };
                change::Body::Existing { altered }
            }
            Holds::File(sealed) => change::Body::File { content: sealed.content()?, size: stat.size },
            Holds::Dir => change::Body::Dir,
            Holds::Symlink(target) => change::Body::Symlink { target: target.to_vec() },
            Holds::Special => change::Body::Special { rdev: stat.rdev },
        };
        Ok(described)
    }

    /// Whether `new` equals the base of the tree's node `old`, ignoring timestamps. Anything unreadable counts as
    /// different.
    fn is_same(&self, new: &Occupant, meta: &Meta, Original { node: old, taken: was, .. }: &Original) -> bool {
        let (base, source) = (&was.base, &was.source);
        if (new.stat.size, meta.mode, meta.uid, meta.gid) != (base.size, base.mode, source.uid, source.gid) {
            return false;
        }
        let open = |sealed: &Sealed| sealed.content()?.open(self.contents.dir());
        let same_file = |sealed: &Sealed| match &was.saved {
            Some(saved) => open(sealed)?.same_as(&saved.open(self.contents.dir())?),
            None if !base.matches(source) => Ok(false),
            None => self.with_source(old, source, |file| open(sealed)?.same_as(&Opened::File(file.try_clone()?))),
        };
        let same_bytes = match &new.holds {
            Holds::File(sealed) => same_file(sealed).unwrap_or(false),
            Holds::Symlink(target) => {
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
    if path.len() <= MAX_DEPTH || path.names().count() <= MAX_DEPTH {
        return Ok(());
    }
    let top = path.names().next().unwrap_or_default().escape_ascii();
    Err(Error::new(ErrorKind::Limit, format!("a change under {top}/ lies more than {MAX_DEPTH} directories deep"))
        .with_hint("have the command build a shallower tree, or remove it before it ends"))
}
