//! Plans the steps that apply one root's resolved changes, in this order:
//!
//! 1. Read-only directories are opened up.
//! 2. Nodes whose place is left empty are taken out, deepest first, by their paths in the tree.
//! 3. Places that are full before and after, with nothing moving above them, are exchanged. What one exchange brings
//!    out may be what the next puts in, so these run in chains, and what remains of them are cycles.
//! 4. The rest is put in, shallowest first, by its final paths.
//! 5. Metadata is set, deepest first.
//!
//! A step that is unrelated to any move depends on no other step, so its phase may put it before 2 or after 4.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use foldhash::{HashMap, HashSet};
use rustix::io::Errno;

use crate::change::{Body, Meta, Phase, RelPath, Version, beneath};
use crate::commit::disk::Writer;
use crate::commit::disk::errors::at;
use crate::commit::disk::metadata::{self, Attr};
use crate::commit::journal::{Op, Place, Rename, Slot, TreePath};
use crate::commit::resolved::ResolvedRoot;
use crate::commit::resolved::path_map::PathMap;
use crate::commit::staging::stage::Staged;
use crate::commit::staging::staging_area::StagingAreas;
use crate::sys::stat::{Kind, Stat};

/// The steps for one root.
#[derive(Default)]
pub struct Plan {
    pub opening: Vec<Op>,
    pub renames: BTreeMap<Phase, Vec<Op>>,
    pub closing: Vec<Op>,
    /// The slot in which each removed node ends up, with all that is beneath it, by its path in the tree.
    pub displaced: PathMap<Slot>,
}

pub fn plan(
    root: usize,
    resolved: &ResolvedRoot,
    staged: &BTreeMap<RelPath, Staged>,
    areas: &mut StagingAreas,
    writer: &Writer,
) -> io::Result<Plan> {
    let moves = resolved.survivors.iter().filter(|(from, _)| !resolved.stays(from));
    let moves = moves.flat_map(|(from, to)| [(from.clone(), ()), (to.clone(), ())]).collect();
    let tops = staged.iter().filter(|(_, node)| node.within.is_empty());
    let ready = tops.map(|(path, node)| (path.clone(), (node.slot, node.version))).collect();
    let mut planner = Planner { root, resolved, staged, areas, writer, moves, ready, plan: Plan::default() };
    let opened = planner.open_directories()?;
    let (settled, carried) = planner.take_out()?;
    planner.exchange_in_place(settled)?;
    planner.put_in(&carried)?;
    planner.set_metadata(&opened)?;
    Ok(planner.plan)
}

struct Planner<'a> {
    root: usize,
    resolved: &'a ResolvedRoot<'a>,
    staged: &'a BTreeMap<RelPath, Staged>,
    areas: &'a mut StagingAreas,
    writer: &'a Writer<'a>,
    /// Both ends of every move.
    moves: PathMap<()>,
    /// The nodes that wait in slots, by their final paths.
    ready: HashMap<RelPath, (Slot, Version)>,
    plan: Plan,
}

impl Planner<'_> {
    /// Makes read-only directories writable for the duration of the commit, and returns them.
    fn open_directories(&mut self) -> io::Result<BTreeMap<RelPath, Stat>> {
        let resolved = self.resolved;
        let (mut needed, us) = (BTreeMap::new(), rustix::process::geteuid().as_raw());
        let mut need = |dir: &RelPath, stat: &Stat| {
            needed.extend((stat.mode & 0o200 == 0 && stat.uid == us).then(|| (dir.clone(), *stat)));
        };
        for (path, stat) in resolved.departures() {
            let parent = path.parent().unwrap_or_default();
            need(&parent, resolved.parent(&parent)?);
            // Moving a directory rewrites its `..`.
            if stat.kind() == Kind::Dir {
                need(path, stat);
            }
        }
        for parent in resolved.arrivals().filter_map(|(path, _)| resolved.origin(&path.parent()?)) {
            need(&parent, resolved.parent(&parent)?);
        }
        for (path, stat) in &needed {
            self.plan.opening.push(self.set(path, stat.ino, (Attr::Mode(stat.mode), Attr::Mode(stat.mode | 0o200))));
        }
        Ok(needed)
    }

    /// Plans the renames out of the tree. Returns the places that must be exchanged instead: first those with no moving
    /// directory above them, then, by final path, those inside a moving directory.
    fn take_out(&mut self) -> io::Result<(BTreeSet<RelPath>, HashMap<RelPath, RelPath>)> {
        let resolved = self.resolved;
        let (mut settled, mut carried) = (BTreeSet::new(), HashMap::default());
        let leaving: PathMap<()> = resolved.departures().map(|(path, _)| (path.clone(), ())).collect();
        for (path, stat) in resolved.departures().rev() {
            match resolved.place_after(path).filter(|place| resolved.after.contains_key(place)) {
                Some(_) if leaving.above(path).is_none() => drop(settled.insert(path.clone())),
                Some(place) if !resolved.survivors.contains_key(path) => drop(carried.insert(place, path.clone())),
                _ => {
                    let slot = self.areas.slot_for(resolved, &path.parent().unwrap_or_default())?;
                    self.push(self.phase(path), self.old_place(path)?, Place::Slot(slot), stat.into(), None);
                    self.came_out(path, slot)?;
                }
            }
        }
        Ok((settled, carried))
    }

    fn exchange_in_place(&mut self, mut places: BTreeSet<RelPath>) -> io::Result<()> {
        let resolved = self.resolved;
        let starts: Vec<_> = places.iter().filter(|path| self.ready.contains_key(path)).cloned().collect();
        for start in &starts {
            let mut next = Some(start);
            while let Some(path) = next.filter(|&path| places.remove(path)) {
                self.replace(path, path)?;
                next = resolved.survivors.get(path);
            }
        }
        // The first place of a cycle serves as its slot: each exchange sends the node that is there to its own place.
        while let Some(first) = places.pop_first() {
            let mut held = &first;
            while let Some(to) = resolved.survivors.get(held).filter(|&to| places.remove(to)) {
                let (from, onto) = (self.old_place(&first)?, self.old_place(to)?);
                let (node, displaced) = (self.version(held)?, self.version(to)?);
                let spare = self.areas.slot_for(resolved, &to.parent().unwrap_or_default())?;
                if self.areas.can_exchange(self.writer, spare)? {
                    self.push(Phase::Main, from, onto, node, Some(displaced));
                } else {
                    self.push(Phase::Main, onto.clone(), Place::Slot(spare), displaced, None);
                    self.push(Phase::Main, from.clone(), onto, node, None);
                    self.push(Phase::Main, Place::Slot(spare), from, displaced, None);
                }
                held = to;
            }
        }
        Ok(())
    }

    fn put_in(&mut self, carried: &HashMap<RelPath, RelPath>) -> io::Result<()> {
        for path in self.resolved.after.keys() {
            if let Some(old) = carried.get(path) {
                self.replace(path, old)?;
            } else if let Some((slot, node)) = self.ready.remove(path) {
                self.push(self.phase(path), Place::Slot(slot), self.new_place(path)?, node, None);
            }
        }
        Ok(())
    }

    /// Replaces the node that the tree had at `old` by the one that waits in a slot for the final `path`.
    fn replace(&mut self, path: &RelPath, old: &RelPath) -> io::Result<()> {
        let (slot, node) = self.ready.remove(path).ok_or(Errno::INVAL)?;
        let (phase, place, displaced) = (self.phase(path), self.new_place(path)?, self.version(old)?);
        if self.areas.can_exchange(self.writer, slot)? {
            self.push(phase, Place::Slot(slot), place, node, Some(displaced));
            return self.came_out(old, slot);
        }
        let spare = self.areas.slot_for(self.resolved, &old.parent().unwrap_or_default())?;
        self.push(phase, place.clone(), Place::Slot(spare), displaced, None);
        self.push(phase, Place::Slot(slot), place, node, None);
        self.came_out(old, spare)
    }

    fn came_out(&mut self, path: &RelPath, slot: Slot) -> io::Result<()> {
        match self.resolved.survivors.get(path) {
            Some(to) => drop(self.ready.insert(to.clone(), (slot, self.version(path)?))),
            None => self.plan.displaced.insert(path.clone(), slot),
        }
        Ok(())
    }

    fn set_metadata(&mut self, opened: &BTreeMap<RelPath, Stat>) -> io::Result<()> {
        let resolved = self.resolved;
        let mut steps: BTreeMap<RelPath, (u64, Vec<(Attr, Attr)>)> = BTreeMap::new();
        for (path, stat) in opened.iter().filter(|(path, _)| !resolved.before.contains_key(path)) {
            let close = vec![(Attr::Mode(stat.mode | 0o200), Attr::Mode(stat.mode))];
            steps.extend(resolved.destination(path).map(|to| (to, (stat.ino, close))));
        }
        let filled: HashSet<_> = resolved.arrivals().filter_map(|(path, _)| path.parent()).collect();
        for (path, node) in resolved.after.iter() {
            if let (Body::Existing { altered }, Some(from)) = (&node.body, &node.from) {
                let stat = resolved.before.get(from).ok_or(Errno::INVAL)?;
                let mut old = if altered.xattrs {
                    resolved.meta(from, stat).map_err(at(from))?
                } else {
                    Meta::new(stat, BTreeMap::new())
                };
                let new = metadata::merged(&old, &node.meta, *altered);
                old.mode |= if opened.contains_key(from) { 0o200 } else { 0 };
                let mut own = metadata::steps(&old, &new);
                own.extend(altered.times.then(|| (Attr::times(&old), Attr::times(&new))));
                steps.insert(path.clone(), (stat.ino, own));
            } else if let (Body::Dir, Some(staged)) = (&node.body, self.staged.get(path)) {
                let mode = node.meta.mode;
                let mut own =
                    Vec::from_iter((mode & 0o700 != 0o700).then_some((Attr::Mode(mode | 0o700), Attr::Mode(mode))));
                own.extend(filled.contains(path).then(|| (Attr::times(&node.meta), Attr::times(&node.meta))));
                steps.insert(path.clone(), (staged.version.ino, own));
            }
        }
        for (path, (ino, own)) in steps.into_iter().rev() {
            for step in own {
                self.plan.closing.push(self.set(&path, ino, step));
            }
        }
        Ok(())
    }

    fn phase(&self, path: &RelPath) -> Phase {
        let by_the_rules = self.resolved.phase(path);
        let near_a_move = || {
            beneath(&self.moves, path).next().is_some()
                || self.moves.contains_key(path)
                || self.moves.above(path).is_some()
        };
        if by_the_rules == Phase::Main || near_a_move() { Phase::Main } else { by_the_rules }
    }

    fn push(&mut self, phase: Phase, from: Place, to: Place, node: Version, displaced: Option<Version>) {
        self.plan.renames.entry(phase).or_default().push(Op::Rename(Rename { from, to, node, displaced }));
    }

    fn set(&self, path: &RelPath, ino: u64, (old, new): (Attr, Attr)) -> Op {
        Op::Set { tree_path: self.tree_path(path), ino, old, new }
    }

    fn tree_path(&self, path: &RelPath) -> TreePath {
        TreePath { root: self.root, path: path.clone() }
    }

    fn version(&self, path: &RelPath) -> io::Result<Version> {
        Ok(self.resolved.before.get(path).ok_or(Errno::INVAL)?.into())
    }

    fn old_place(&self, path: &RelPath) -> io::Result<Place> {
        Ok(Place::Tree {
            tree_path: self.tree_path(path),
            parent: self.resolved.parent(&path.parent().unwrap_or_default())?.ino,
        })
    }

    fn new_place(&self, path: &RelPath) -> io::Result<Place> {
        let dir = path.parent().unwrap_or_default();
        let parent = match self.resolved.origin(&dir) {
            Some(origin) => self.resolved.parent(&origin)?.ino,
            None => self.staged.get(&dir).ok_or(Errno::INVAL)?.version.ino,
        };
        Ok(Place::Tree { tree_path: self.tree_path(path), parent })
    }
}
