//! One commit, from its check to its end.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::ops::Range;

use super::conflicts::attributes::Attributes;
use super::conflicts::compare::{Writers, unexpected};
use super::conflicts::ctimes::Ctimes;
use super::conflicts::detect::Checker;
use super::disk::errors::at;
use super::disk::{Disk, Writer};
use super::explain::explain;
use super::journal::{Intent, JOURNAL, Journal, LANDED, Site, Slot};
use super::options::{Options, Receipt};
use super::records::{self, Record, RecordInfo};
use super::recovery::attempt_folder;
use super::recovery::{Pending, Recovered};
use super::resolved::Landing;
use super::resolved::path_map::PathMap;
use super::staging::copy_up;
use super::staging::stage::{Stager, stripped};
use super::staging::staging_area::{Areas, Ground, open_root};
use super::steps::apply::{self};
use super::steps::batches::{sequence, waves};
use super::steps::plan;
use super::steps::stop::Stop;
use super::steps::undo_plan::{Reverser, Sides};
use crate::change::{Body, ChangeSet, Policy, RelPath, Version};
use crate::error::{Error, Result};
use crate::store::{Claim, Name, PENDING, Store, pending_marker, stored_contents};
use crate::sys::dir::Dir;
use crate::sys::signal::DeferredSignals;
use crate::sys::stat::Time;
use crate::sys::threads::{beside, try_spread};

/// Where the changes, and their content files, come from.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Attempt(&'a Claim),
    Record(&'a Record),
}

pub struct Transaction<'a> {
    pub store: &'a Store,
    pub disk: &'a dyn Disk,
    pub source: Source<'a>,
    pub options: &'a Options<'a>,
}

/// What an earlier pass of the same commit did or learned.
#[derive(Clone, Copy, Default)]
struct Fallbacks {
    /// See [`copy_up`].
    copied_up: bool,
    /// A rename between the state directory and a root failed with `EXDEV`, so the staging areas go inside the roots.
    in_roots: bool,
}

/// A commit whose journal is durable.
struct Prepared {
    journal: Journal,
    /// Where the main phase lies among its steps.
    main: Range<usize>,
    ground: Ground,
    pending: Dir,
    /// For each root, [`plan::Plan::displaced`].
    displaced: Vec<PathMap<Slot>>,
}

impl Transaction<'_> {
    pub fn run(&self, changes: &ChangeSet) -> Result<Receipt> {
        self.run_on(changes, Fallbacks::default())
    }

    fn run_on(&self, changes: &ChangeSet, fallbacks: Fallbacks) -> Result<Receipt> {
        let dirs = changes.roots.iter().map(|root| open_root(&root.root)).collect::<Result<Vec<_>>>()?;
        let (ctimes, none) = (Ctimes::load(self.store), Attributes::default());
        let attributes = if let Source::Record(record) = self.source { &record.attributes } else { &none };
        let (contents, force) = (self.contents(), self.options.force);
        let checker = Checker { contents, ctimes: &ctimes, attributes, force, writers: Writers::new() };
        let untouched = |stop| self.explain(changes, stop, Ok(Recovered::default()));
        let landings = self.check(&checker, changes, dirs).map_err(untouched)?;
        let writer = Writer::new(self.disk);
        let copy_up = || copy_up::linked_files(&writer, self.store, &landings, &ctimes);
        if !fallbacks.copied_up && copy_up().map_err(|error| untouched(error.into()))? {
            return self.run_on(changes, Fallbacks { copied_up: true, ..fallbacks });
        }
        let wait = || self.options.before_swapping.inspect(|call| call());
        if landings.iter().all(Landing::is_empty) {
            wait();
            self.settle_without_landing(&writer).map_err(|error| untouched(error.into()))?;
            return Ok(Receipt { unfinished: None });
        }
        let prepared = self.prepare(&writer, &landings, &checker, fallbacks.in_roots);
        wait();
        let _deferred = DeferredSignals::new();
        let landed = prepared.and_then(|prepared| {
            self.swap(&writer, &checker, &landings, &prepared)?;
            Ok(prepared.journal)
        });
        match landed {
            Ok(journal) => {
                let finished =
                    Pending { landed: true, journal: Some(journal), intent: None }.finish(self.store, self.disk);
                let unfinished = match finished {
                    Ok(Recovered { rescued: Some(folder), .. }) => {
                        Some(format!("another program wrote into a removed directory: see {}", folder.display()))
                    }
                    Ok(Recovered { left, .. }) => {
                        left.first().map(|path| format!("overlay-run cannot remove {}", path.display()))
                    }
                    Err(error) => Some(format!("clearing up failed, and the next command will try again: {error}")),
                };
                Ok(Receipt { unfinished })
            }
            Err(stop) => {
                let finish = |mut pending: Pending| {
                    // The new ctime of a file that conflicts is the user's doing, and must not be put down to us.
                    if let (Some(journal), Stop::Changed(changed)) = (&mut pending.journal, &stop) {
                        journal.touched.retain(|(site, _)| site != changed);
                    }
                    pending.finish(self.store, self.disk)
                };
                match Pending::read(self.store).and_then(|pending| pending.map_or(Ok(Recovered::default()), finish)) {
                    // Over a network, a rename can take effect and still report a failure.
                    Ok(Recovered { landed: true, .. }) => Ok(Receipt { unfinished: None }),
                    Ok(Recovered { left, missing, rescued: None, .. })
                        if left.is_empty()
                            && missing.is_empty()
                            && !fallbacks.in_roots
                            && matches!(&stop, Stop::Failed(error) if error.kind() == io::ErrorKind::CrossesDevices) =>
                    {
                        self.run_on(changes, Fallbacks { in_roots: true, ..fallbacks })
                    }
                    reversed => Err(self.explain(changes, stop, reversed)),
                }
            }
        }
    }

    fn contents(&self) -> &Dir {
        match self.source {
            Source::Attempt(claim) => claim.contents(),
            Source::Record(record) => &record.contents,
        }
    }

    fn attempt(&self) -> Option<&Name> {
        if let Source::Attempt(claim) = self.source { Some(claim.name()) } else { None }
    }

    fn check<'a>(&self, checker: &Checker, changes: &'a ChangeSet, dirs: Vec<Dir>) -> Result<Vec<Landing<'a>>, Stop> {
        let (mut landings, mut changed, mut open) = (Vec::new(), Vec::new(), Vec::new());
        for (root, (given, dir)) in changes.roots.iter().zip(dirs).enumerate() {
            let (landing, conflicts) = checker.check(root, given, dir)?;
            if let Some(state) = RelPath::within(given.root.path(), self.store.folder())
                && let Some(dir) =
                    state.ancestors().find(|dir| !landing.stays(dir) || landing.emptied.contains_key(dir))
            {
                return Err(at(&dir)(io::Error::other("it holds the state directory, so it cannot move")).into());
            }
            changed.extend(conflicts.changed.into_iter().map(|path| Site { root, path }));
            open.extend(conflicts.open.into_iter().map(|path| Site { root, path }));
            landings.push(landing);
        }
        Stop::unless_clear(changed, open).map(|()| landings)
    }

    fn write_remainder(&self, writer: &Writer) -> io::Result<()> {
        let Some((name, remainder)) = self.attempt().zip(self.options.remainder) else { return Ok(()) };
        attempt_folder::write_remainder(writer, self.store, name, remainder)
    }

    fn settle_without_landing(&self, writer: &Writer) -> io::Result<()> {
        let Some(name) = self.attempt() else { return Ok(()) };
        self.write_remainder(writer)?;
        writer.sync()?;
        attempt_folder::settle(writer, self.store, name, self.options.remainder.is_some())
    }

    /// Stages, plans and writes the journal. Of the roots it touches only the staging folders.
    fn prepare(
        &self,
        writer: &Writer,
        landings: &[Landing],
        checker: &Checker,
        in_roots: bool,
    ) -> Result<Prepared, Stop> {
        let id = records::next_id(self.store)?;
        let folder = Dir::open(self.store.folder())?;
        let commits = self.store.commits_dir();
        let commits = writer.ensure_dir((&folder, commits.file_name().unwrap_or_default().as_encoded_bytes()))?;
        let pending = writer.make_dir((&commits, PENDING.as_bytes()))?;
        if let Some(name) = self.attempt() {
            writer.create((&pending, pending_marker(name).as_bytes()), |_| Ok(()))?;
        }
        let roots = landings.iter().map(|landing| landing.given.root.clone()).collect();
        let mut intent = Intent { token: RandomState::new().hash_one(id), roots, hosts: Vec::new() };
        let mut areas = Areas::make(writer, &pending, &mut intent, landings, in_roots)?;

        let (built, new_nodes) = (Cell::new(0), new_nodes(landings));
        let advance = || self.report(built.replace(built.get() + 1) + 1, 2 * new_nodes);
        let kept = self
            .attempt()
            .map(|_| self.options.remainder.iter().flat_map(|rest| stored_contents(&rest.changes)).collect());
        let stager = Stager { writer, contents: self.contents(), kept, taken: Default::default() };
        let mut reverser = Reverser::new(writer, &pending);
        let (mut plans, mut undo, mut locks) = (Vec::new(), ChangeSet::default(), Vec::new());
        let mut staged: BTreeMap<Slot, BTreeMap<RelPath, Version>> = BTreeMap::new();
        let mut attributes = Attributes::default();
        for (root, landing) in landings.iter().enumerate() {
            let former_flags =
                |path: &RelPath| checker.attributes.flags.get(&Site { root, path: path.clone() }).copied();
            let nodes = stager.stage(landing, &mut areas, former_flags, advance)?;
            let stripped = Vec::from_iter(stripped(landing, &nodes).map(|path| Site { root, path: path.clone() }));
            if !stripped.is_empty() && !self.options.force {
                return Err(Stop::Attributes(stripped));
            }
            let plan = || plan::plan(root, landing, &nodes, &mut areas, writer);
            let (sides, plan) = beside(landing.before.len(), || Sides::of(landing, &nodes), plan);
            let (sides, plan) = (sides?, plan?);
            sides.note(&mut attributes, root, landing, &nodes);
            undo.roots.push(reverser.reverse(landing, sides, &plan.displaced)?);
            plans.push(plan);
            for node in nodes.into_values() {
                staged.entry(node.slot).or_default().insert(node.within, node.version);
            }
            for (path, dir) in landing.locks() {
                let slot = areas.slot_for(landing, &dir)?;
                writer.create(areas.spot(slot)?.entry(), |mut file| file.write_all(intent.lock_text().as_bytes()))?;
                locks.push((slot, Site { root, path: path.clone() }));
            }
        }
        // A journal that recovery would refuse must never be acted on.
        crate::store::validate(&undo, self.store.tree()).map_err(io::Error::other)?;

        let Reverser { aliases, bytes, .. } = reverser;
        writer.store((&pending, RecordInfo::FILE.as_bytes()), RecordInfo::MAGIC, &self.info(id, landings, bytes))?;
        if !attributes.is_empty() {
            writer.store((&pending, Attributes::FILE.as_bytes()), Attributes::MAGIC, &attributes)?;
        }
        self.write_remainder(writer)?;
        let ((ops, main), touched) = (sequence(&mut plans), touched(landings, checker.ctimes));
        let (keeps, note) = (self.options.remainder.is_some(), self.options.note.clone().into());
        let emptied = landings.iter().enumerate().flat_map(|(root, landing)| {
            landing.emptied.iter().map(move |(path, stat)| (Site { root, path: path.clone() }, stat.ino))
        });
        let emptied = emptied.collect();
        let journal = Journal { intent, id, keeps, locks, ops, staged, touched, aliases, emptied, undo, note };
        writer.publish((&pending, JOURNAL.as_bytes()), Journal::MAGIC, &journal)?;
        let displaced = plans.into_iter().map(|plan| plan.displaced).collect();
        Ok(Prepared { journal, main, ground: areas.ground, pending, displaced })
    }

    fn info(&self, id: u64, landings: &[Landing], bytes: u64) -> RecordInfo {
        let (name, undoes) = match self.source {
            Source::Attempt(claim) => (claim.name().to_string(), None),
            Source::Record(record) => (record.info.name.clone(), Some(record.info.id)),
        };
        RecordInfo {
            id,
            name,
            at: Time::now(),
            changes: landings.iter().map(count).sum(),
            bytes,
            undoes,
            undone: false,
        }
    }

    /// Takes the steps, up to and including the commit point.
    fn swap(&self, writer: &Writer, checker: &Checker, landings: &[Landing], prepared: &Prepared) -> Result<(), Stop> {
        let Prepared { journal, main, ground, pending, .. } = prepared;
        apply::take_locks(writer, ground, journal)?;
        let mut broken = Vec::new();
        for (root, landing) in landings.iter().enumerate() {
            broken.extend(checker.broken_guards(landing)?.into_iter().map(|path| Site { root, path }));
        }
        Stop::unless_clear(broken, Vec::new())?;
        let (new_nodes, steps) = (new_nodes(landings), journal.ops.len() as u64);
        let mut done = 0;
        for wave in waves(&journal.ops, main.clone()) {
            try_spread(wave, |op| apply::apply(writer, ground, op))?;
            done += wave.len() as u64;
            self.report(new_nodes + new_nodes * done / steps, 2 * new_nodes);
        }
        // A sync can be long, so the last look comes after it.
        writer.sync()?;
        self.confirm(landings, prepared)?;
        let mut missing = Vec::new();
        for (root, landing) in landings.iter().enumerate() {
            missing.extend(checker.missing(landing)?.into_iter().map(|path| Site { root, path }));
        }
        Stop::unless_clear(missing, Vec::new())?;
        Ok(writer.replace((pending, JOURNAL.as_bytes()), (pending, LANDED.as_bytes()))?)
    }

    /// Looks once more at all that was displaced, now that no path leads to it.
    fn confirm(&self, landings: &[Landing], prepared: &Prepared) -> Result<(), Stop> {
        let (writers, mut changed) = (Writers::new(), Vec::new());
        for (root, (landing, displaced)) in landings.iter().zip(&prepared.displaced).enumerate() {
            let force = self.options.force;
            let found = try_spread(&Vec::from_iter(displaced.iter()), |&(top, &slot)| {
                let spot = prepared.ground.slot(slot).ok_or(io::ErrorKind::NotFound)?;
                let writers = Some(&writers).filter(|_| !force && landing.policy(top) != Policy::Overwrite);
                let expected = |within: &RelPath| landing.before.get(&top.join(within)).map(Version::from);
                let found = unexpected(spot.entry(), expected, writers).map_err(at(top))?;
                io::Result::Ok(found.iter().map(|within| Site { root, path: top.join(within) }).collect::<Vec<_>>())
            });
            changed.extend(found?.into_iter().flatten());
        }
        Stop::unless_clear(changed, Vec::new())
    }

    fn report(&self, done: u64, total: u64) {
        self.options.progress.inspect(|progress| progress(done, total));
    }

    fn explain(&self, changes: &ChangeSet, stop: Stop, reversed: Result<Recovered>) -> Error {
        explain(self.store, self.attempt(), changes, stop, reversed)
    }
}

/// The measure of progress: half of it is staging these, and half is the steps.
fn new_nodes(landings: &[Landing]) -> u64 {
    landings.iter().flat_map(|landing| landing.after.values()).filter(|node| node.existing().is_none()).count().max(1)
        as u64
}

/// How many paths change. New times alone are no change.
fn count(landing: &Landing) -> u64 {
    let made = landing.after.values().filter(|node| match (&node.body, &node.from) {
        (Body::Existing { altered }, Some(from)) => altered.beyond_times() || !landing.stays(from),
        _ => true,
    });
    let gone = |path: &&RelPath| {
        !landing.survivors.contains_key(path)
            && !landing.after.contains_key(&landing.place_after(path).unwrap_or((*path).clone()))
    };
    (made.count() + landing.before.keys().filter(gone).count() + landing.emptied.len()) as u64
}

/// See [`Journal::touched`].
fn touched(landings: &[Landing], ctimes: &Ctimes) -> Vec<(Site, Version)> {
    let mut touched = Vec::new();
    for (root, landing) in landings.iter().enumerate() {
        let named = landing
            .before
            .iter()
            .filter(|(path, _)| landing.survivors.contains_key(path) || landing.place_after(path).is_some());
        let version = |stat| Version::from(&ctimes.original(stat));
        touched.extend(
            named.chain(&landing.parents).map(|(path, stat)| (Site { root, path: path.clone() }, version(stat))),
        );
    }
    touched
}
