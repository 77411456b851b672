//! Computes the change set that undoes a commit, before the commit changes the tree.
//!
//! Its content files are the displaced files, in the slots where the plan leaves them. A file is copied into the undo
//! record instead if its slot is on another mount, or if it could still be changed through another hard link.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;

use rustix::io::Errno;

use crate::change::{
    Base, Body, Content, Known, Meta, Node, Opened, Phase, Policy, RelPath, RootChanges, Rules, Treatment, Version,
};
use crate::commit::conflicts::attributes::{Attributes, fingerprint};
use crate::commit::disk::Writer;
use crate::commit::disk::errors::at;
use crate::commit::disk::metadata::merged;
use crate::commit::journal::{COPIES, SLOTS, Slot, TreePath};
use crate::commit::resolved::ResolvedRoot;
use crate::commit::resolved::path_map::PathMap;
use crate::commit::staging::stage::Staged;
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Stat, Time};

/// The inputs of the undo plan that do not depend on the order of the steps.
pub struct UndoInputs {
    /// The old metadata of each node of `before`, followed by that of each emptied directory.
    old: Vec<Meta>,
    new: BTreeMap<RelPath, Base>,
}

impl UndoInputs {
    pub fn of(resolved: &ResolvedRoot, staged: &BTreeMap<RelPath, Staged>) -> io::Result<Self> {
        let old = resolved.before.iter().chain(&resolved.emptied);
        let old = old.map(|(path, stat)| resolved.meta(path, stat).map_err(at(path))).collect::<io::Result<_>>()?;
        Ok(Self { old, new: bases(resolved, staged)? })
    }

    /// What an undo must know of the attributes in the root numbered `root`.
    pub fn attributes(&self, root: usize, resolved: &ResolvedRoot, staged: &BTreeMap<RelPath, Staged>) -> Attributes {
        let mut attributes = Attributes::default();
        let tree_path = |path: &RelPath| TreePath { root, path: path.clone() };
        attributes.flags.extend(resolved.flags.iter().map(|(path, flags)| (tree_path(path), *flags)));
        for ((path, _), old) in resolved.before.iter().zip(&self.old) {
            let survivor = resolved.survivors.get(path).cloned();
            let to = survivor.or_else(|| resolved.place_after(path)).unwrap_or_else(|| path.clone());
            let Some(node) = resolved.after.get(&to) else { continue };
            let new = match (&node.body, staged.get(&to)) {
                (Body::Existing { altered }, _) if node.from.as_ref() == Some(path) => {
                    merged(old, &node.meta, *altered)
                }
                (_, Some(Staged { owner: (uid, gid), .. })) => Meta { uid: *uid, gid: *gid, ..node.meta.clone() },
                _ => continue,
            };
            if (new.uid, new.gid, &new.xattrs) != (old.uid, old.gid, &old.xattrs) {
                attributes.left.insert(tree_path(&to), fingerprint(&new));
            }
        }
        attributes
    }
}

pub struct UndoPlanner<'a> {
    writer: &'a Writer<'a>,
    pending: &'a Dir,
    /// By mount and inode.
    copied: HashMap<(u64, u64), RelPath>,
    /// See [`crate::commit::journal::Journal::aliases`].
    pub aliases: Vec<RelPath>,
    /// The space that the displaced files take.
    pub bytes: u64,
}

impl<'a> UndoPlanner<'a> {
    pub fn new(writer: &'a Writer<'a>, pending: &'a Dir) -> Self {
        Self { writer, pending, copied: HashMap::new(), aliases: Vec::new(), bytes: 0 }
    }

    pub fn plan(
        &mut self,
        resolved: &ResolvedRoot,
        undo_inputs: UndoInputs,
        displaced: &PathMap<Slot>,
    ) -> io::Result<RootChanges> {
        let mut after = Vec::new();
        let mut links = HashMap::new();
        for ((path, stat), meta) in resolved.before.iter().chain(&resolved.emptied).zip(undo_inputs.old) {
            let from = resolved.survivors.get(path).cloned();
            let body = match (from.as_ref().and_then(|to| resolved.after.get(to)), stat.kind()) {
                (Some(node), _) => node.body.clone(),
                (None, Kind::Dir) => Body::Dir,
                (None, Kind::Symlink) => Body::Symlink { target: resolved.dir.read_link(path).map_err(at(path))? },
                (None, Kind::Special) => Body::Special { rdev: stat.rdev },
                (None, Kind::File) => {
                    let content = self.keep(resolved, path, stat, displaced).map_err(at(path))?;
                    Body::File { content: Content::Stored(content), size: stat.size }
                }
            };
            let next = links.len() as u64;
            let linked = from.is_none() && stat.kind() != Kind::Dir && stat.nlink > 1;
            let link = linked.then(|| *links.entry((stat.mount, stat.ino)).or_insert(next));
            after.push((path.clone(), Node { body, meta, from, link, by: Default::default() }));
        }
        let (root, after) = (resolved.given.root.clone(), after.into_iter().collect());
        Ok(RootChanges { root, before: undo_inputs.new, after, rules: rules(&resolved.given.rules) })
    }

    /// The path in the record of the bytes of the displaced file `path`.
    fn keep(
        &mut self,
        resolved: &ResolvedRoot,
        path: &RelPath,
        stat: &Stat,
        displaced: &PathMap<Slot>,
    ) -> io::Result<RelPath> {
        let (top, slot) = displaced.get_key_value(path).or_else(|| displaced.above(path)).ok_or(Errno::INVAL)?;
        let in_slot = RelPath::root().join(format!("{SLOTS}/{}", slot.name()).as_bytes());
        let in_slot = in_slot.join(path.strip(top).unwrap_or_default());
        self.bytes = self.bytes.saturating_add(stat.blocks.saturating_mul(512));
        let at_home = slot.area == 0;
        if at_home && stat.nlink == 1 {
            return Ok(in_slot);
        }
        let source = match resolved.dir.file(path) {
            Err(error) if at_home && error.kind() == io::ErrorKind::PermissionDenied => return Ok(in_slot),
            source => Opened::File(source?),
        };
        self.aliases.extend(at_home.then_some(in_slot));
        if let Some(copy) = self.copied.get(&(stat.mount, stat.ino)) {
            return Ok(copy.clone());
        }
        let name = numbered_name(self.copied.len() as u64, path);
        let copies = self.writer.ensure_dir((self.pending, COPIES.as_bytes()))?;
        self.writer.create((&copies, &name), |file| source.copy_to(file))?;
        let copy = RelPath::root().join(COPIES.as_bytes()).join(&name);
        self.copied.insert((stat.mount, stat.ino), copy.clone());
        Ok(copy)
    }
}

/// The file name of `path`, prefixed by `number` to make it unique.
pub fn numbered_name(number: u64, path: &RelPath) -> Vec<u8> {
    format!("{number}-").bytes().chain(path.name().iter().copied().take(200)).collect()
}

/// The bases of the undo: what the commit leaves in the tree. They are matched by contents and not by inode, because
/// undoing a later commit restores bytes and not inodes.
fn bases(resolved: &ResolvedRoot, staged: &BTreeMap<RelPath, Staged>) -> io::Result<BTreeMap<RelPath, Base>> {
    let mut permanent = HashSet::new();
    for path in staged.keys().filter(|path| resolved.policy(path) == Policy::AddPermanently) {
        for path in std::iter::once(path.clone()).chain(path.ancestors()) {
            if !staged.contains_key(&path) || !permanent.insert(path) {
                break;
            }
        }
    }
    let (mut bases, since) = (Vec::new(), Time::now());
    for (path, node) in resolved.after.iter() {
        let replaces = || resolved.place_in_tree(path).is_some_and(|place| resolved.before.contains_key(&place));
        if permanent.contains(path) && !replaces() {
            continue;
        }
        let (version, known) = match (&node.body, staged.get(path)) {
            (Body::Existing { altered }, _) => {
                let stat = node.existing().and_then(|from| resolved.before.get(from)).ok_or(Errno::INVAL)?;
                let Meta { mode, mtime, .. } = merged(&Meta::new(stat, BTreeMap::new()), &node.meta, *altered);
                (Version { mode, mtime, ..stat.into() }, Known::Stamp)
            }
            (Body::Dir, Some(staged)) => (Version { mode: node.meta.mode, ..staged.version }, Known::Stamp),
            (_, staged) => staged.map(|staged| (staged.version, staged.known.clone())).ok_or(Errno::INVAL)?,
        };
        bases.push((path.clone(), Base { version, known, since, by: Default::default() }));
    }
    Ok(bases.into_iter().collect())
}

fn rules(forward: &Rules) -> Rules {
    let undone = forward.treatments.iter().filter(|(_, treatment)| treatment.policy != Policy::AddPermanently);
    let treatments = undone.map(|(path, treatment)| {
        let phase = match treatment.phase {
            Phase::First => Phase::Last,
            Phase::Main => Phase::Main,
            Phase::Last => Phase::First,
        };
        (path.clone(), Treatment { phase, ..*treatment })
    });
    Rules { treatments: treatments.collect(), locks: forward.locks.clone(), ..Rules::default() }
}
