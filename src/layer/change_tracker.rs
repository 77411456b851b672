//! The bookkeeping behind every change: taking nodes over from the tree, crediting steps, and the log by which the layer
//! returns to a savepoint at the cost of what changed since.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustix::io::Errno;

use super::node::{Body, By, Entry, Id, Name, Node, Own, ROOT, State, Taken};
use super::savepoint::reverted::{Discarded, Left, Reverted};
use super::{Layer, Process};
use crate::change::Version;
use crate::sys::stat::{Kind, Stat, Time};

#[derive(Default)]
pub struct Ledger {
    /// Every node taken over from the tree.
    pub taken: Vec<Arc<Node>>,
    /// `None` until the first savepoint.
    log: Option<Vec<Undo>>,
    step: Option<Arc<str>>,
    writer: By,
    /// What the latest return to a savepoint changed.
    pub reverted: Option<io::Result<Vec<Reverted>>>,
}

/// How to take back one change.
enum Undo {
    Made(Id),
    TookOver(Arc<Node>),
    Changed { node: Arc<Node>, stat: Stat, own: Box<Own> },
    Entry { dir: Arc<Node>, name: Name, was: Option<Entry> },
}

/// A layer's part of a savepoint. Returning to it voids every later one.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    log: usize,
    /// The last epoch before it.
    epoch: u32,
    /// Counted over all the layers that share the contents, which return to their marks together.
    files: u64,
}

/// Something that a cache above the layer must drop.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Stale {
    Entry(Id, Name),
    /// A directory's attributes and listing.
    Dir(Id),
    /// What was read of a file, which still has its version.
    Bytes(Id),
}

impl Ledger {
    fn log(&mut self, undo: impl FnOnce() -> Undo) {
        if let Some(log) = &mut self.log {
            log.push(undo());
        }
    }

    /// The running step and `process`, as an author.
    pub fn writer(&mut self, process: &Process) -> By {
        let Some(step) = &self.step else { return By::default() };
        if self.writer.0.as_ref().is_none_or(|writer| writer.process != *process) {
            self.writer = By::one(step.clone(), process.clone());
        }
        self.writer.clone()
    }

    /// Whether `by` credits a step other than the running one.
    pub fn credits_another(&self, by: &By) -> bool {
        by.0.as_ref().is_some_and(|by| by.steps.iter().any(|step| Some(step) != self.step.as_ref()))
    }

    /// Sets or clears what the layer knows of `name` in the owned directory `dir`.
    pub fn set_entry(&mut self, dir: &Arc<Node>, name: &Name, entry: Option<Entry>) -> io::Result<()> {
        let was = replace_entry(&mut dir.state.write(), name, entry)?;
        self.log(|| Undo::Entry { dir: dir.clone(), name: name.clone(), was });
        Ok(())
    }
}

fn replace_entry(dir: &mut State, name: &Name, entry: Option<Entry>) -> io::Result<Option<Entry>> {
    let own = &mut dir.entries_mut()?.own;
    Ok(match entry {
        Some(entry) => own.insert(name.clone(), entry),
        None => own.remove(name),
    })
}

/// The time for new timestamps. The kernel stamps written files from its coarse clock, and build tools compare those
/// stamps with ours, so this is never ahead of that clock nor behind a stamp that it gave.
#[derive(Default)]
pub struct Clock(Mutex<Time>);

impl Clock {
    pub fn now(&self) -> Time {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
        Time { seconds: now.tv_sec, nanos: now.tv_nsec as u32 }.max(*self.0.lock())
    }

    pub fn observe(&self, stamp: Time) {
        let mut floor = self.0.lock();
        *floor = stamp.max(*floor).min(Time::now());
    }
}

impl Layer {
    /// Credits what follows to `step`.
    pub fn begin_step(&self, step: &str) {
        let mut ledger = self.ledger.lock();
        (ledger.step, ledger.writer) = (Some(step.into()), By::default());
        self.epoch.fetch_add(1, Relaxed);
    }

    /// Nothing may be changing the layer.
    pub fn mark(&self) -> Mark {
        let mut ledger = self.ledger.lock();
        Mark {
            files: self.contents.quota.files.used(),
            epoch: self.epoch.fetch_add(1, Relaxed),
            log: ledger.log.get_or_insert_default().len(),
        }
    }

    /// Takes back every change since `mark`. Nothing may be using the layer.
    pub fn return_to(&self, mark: Mark) -> io::Result<Vec<Stale>> {
        let mut ledger = self.ledger.lock();
        let generation = self.epoch.fetch_add(1, Relaxed);
        let (mut stale, mut discarded) = (Vec::new(), Discarded::default());
        while let Some(undo) = ledger.log.as_mut().filter(|log| log.len() > mark.log).and_then(Vec::pop) {
            match undo {
                Undo::Made(id) => self.unmake(id),
                Undo::TookOver(node) => {
                    ledger.taken.pop();
                    self.give_back(&node, &mut stale)?;
                }
                Undo::Changed { node, stat, own } => {
                    let mut state = node.state.write();
                    if stat.kind() == Kind::Dir {
                        stale.push(Stale::Dir(node.id));
                    } else {
                        let now = state.own.as_ref().map(|now| (now.edited, now.refreshed));
                        for place in own.places.iter().filter(|_| now != Some((own.edited, own.refreshed))) {
                            discarded.entry(place.clone()).or_insert_with(|| Left::of(node.id, &state)).is_edited =
                                true;
                        }
                        state.generation = generation;
                        stale.extend(own.places.iter().map(|(dir, name)| Stale::Entry(*dir, name.clone())));
                    }
                    (state.stat, state.own) = (stat, Some(own));
                    self.table.put_back(&node);
                }
                Undo::Entry { dir, name, was } => {
                    let left = replace_entry(&mut dir.state.write(), &name, was)?.unwrap_or_default();
                    discarded.entry((dir.id, name.clone())).or_insert_with(|| {
                        match left.node.and_then(|id| self.table.get(id).ok()) {
                            Some(node) => Left::of(node.id, &node.state.read()),
                            None => Left { by: left.by, ..Left::default() },
                        }
                    });
                    stale.push(Stale::Entry(dir.id, name));
                }
            }
        }
        self.contents.quota.files.replace(self.contents.quota.files.used(), mark.files);
        ledger.reverted = Some(self.find_reverted(discarded));
        self.forget_reads_after(mark.epoch, &mut stale);
        self.readers.forget_after(mark.epoch);
        let mut unique = foldhash::HashSet::default();
        stale.retain(|stale| unique.insert(stale.clone()));
        Ok(stale)
    }

    fn unmake(&self, id: Id) {
        let Ok(node) = self.table.get(id) else { return };
        let mut state = node.state.write();
        if let Some(own) = &mut state.own {
            (own.places, own.body) = (Vec::new(), Body::Special);
        }
        if state.lookups == 0 {
            self.table.remove(&node);
        }
    }

    /// Makes a node that is as it was when it was taken over a seen one again.
    fn give_back(&self, node: &Arc<Node>, stale: &mut Vec<Stale>) -> io::Result<()> {
        node.state.write().own = None;
        let Some(origin) = node.origin.as_ref().filter(|_| node.id != ROOT) else { return Ok(()) };
        let parent = self.table.get(origin.parent)?;
        let mut parent = parent.state.write();
        let entries = parent.entries_mut()?;
        entries.own.remove(&origin.name);
        if let Some(newer) = entries.seen.insert(origin.name.clone(), node.id) {
            self.retire(newer);
        }
        // Outside edits went unheeded while the layer owned it.
        if node.kind() != Kind::Dir {
            stale.push(Stale::Entry(origin.parent, origin.name.clone()));
        }
        Ok(())
    }

    /// Adds a node that the attempt made, as yet without a name.
    pub(super) fn make(&self, ledger: &mut Ledger, stat: Stat, body: Body) -> Arc<Node> {
        let node = self.table.add_made(stat, Own::new(self.epoch.load(Relaxed), body));
        ledger.log(|| Undo::Made(node.id));
        node
    }

    /// Must come before any change to `node`. Fails with `ESTALE` if the tree has moved on from it.
    pub(super) fn prepare(&self, ledger: &mut Ledger, node: &Arc<Node>) -> io::Result<()> {
        self.take_over(ledger, node, false)?;
        let mut state = node.state.write();
        let stat = state.stat;
        let own = state.own_mut()?;
        let epoch = self.epoch.load(Relaxed);
        if own.epoch != epoch {
            ledger.log(|| Undo::Changed { node: node.clone(), stat, own: Box::new(own.clone()) });
            own.epoch = epoch;
        }
        Ok(())
    }

    /// Makes `node` and the directories above it owned. With `revive`, one that an outside edit has retired gets its
    /// name back, unless another node has that now.
    pub(super) fn take_over(&self, ledger: &mut Ledger, node: &Arc<Node>, revive: bool) -> io::Result<()> {
        let (mut chain, revived) = (Vec::new(), revive.then_some(node.id));
        let mut next = Some(node.clone());
        while let Some(node) = next.take().filter(|node| node.state.read().own.is_none()) {
            if let Some(origin) = node.origin.as_ref().filter(|_| node.id != ROOT) {
                next = Some(self.table.get(origin.parent)?);
            }
            chain.push((node, next.clone()));
        }
        for (node, parent) in chain.into_iter().rev() {
            let origin = node.origin.as_ref().ok_or(Errno::STALE)?;
            let mut parent = parent.as_ref().map(|parent| parent.state.write());
            if let Some(parent) = &mut parent {
                let entries = parent.entries_mut()?;
                let is_free = !entries.own.get(&origin.name).is_some_and(Entry::decides);
                if entries.seen.get(&origin.name).copied().or(revived.filter(|_| is_free)) != Some(node.id) {
                    return Err(Errno::STALE.into());
                }
                entries.seen.remove(&origin.name);
                entries.own.insert(origin.name.clone(), Entry { node: Some(node.id), covers: true, by: By::default() });
            }
            let mut state = node.state.write();
            let first_read = (state.dir.is_none()).then(|| self.served.get(&origin.path()).map(|read| read.version));
            // An empty version may only have been listed, so it counts while the bytes that followed it are unread.
            let counts = |read: &Version| read.size > 0 || (state.stat.size > 0 && state.served.is_none());
            let base = first_read.flatten().filter(|read| read.kind() == state.stat.kind() && counts(read));
            let base = base.unwrap_or_else(|| Version::from(&state.stat));
            state.own = Some(Box::new(Own {
                places: vec![(origin.parent, origin.name.clone())],
                taken: Some(Box::new(Taken { source: state.stat, base, saved: None, moved: None })),
                ..Own::new(0, Body::Tree)
            }));
            ledger.taken.push(node.clone());
            ledger.log(|| Undo::TookOver(node.clone()));
        }
        Ok(())
    }
}
