//! Runs one commit: detects conflicts, stages, writes the journal, carries out the steps, and cleans up.

use std::cell::Cell;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::ops::Range;

use rustix::fs::OFlags;

use super::conflicts::attributes::Attributes;
use super::conflicts::compare::{WriterProbe, changed_nodes};
use super::conflicts::ctimes::Ctimes;
use super::conflicts::detect::ConflictDetector;
use super::disk::errors::at;
use super::disk::{Disk, Writer};
use super::explain::explain;
use super::journal::{Intent, JOURNAL, Journal, LANDED, Slot, Staged, TreePath};
use super::options::{Annotations, Options, Receipt};
use super::records::part::Part;
use super::records::{self, Record, RecordInfo};
use super::recovery::attempt_folder;
use super::recovery::{Pending, Recovered};
use super::resolved::ResolvedRoot;
use super::resolved::path_map::PathMap;
use super::staging::copy_up;
use super::staging::stage::{Stager, lost_attributes};
use super::staging::staging_area::{OpenDirs, StagingAreas, open_root};
use super::steps::apply::{self};
use super::steps::batches::{batches, sequence};
use super::steps::plan;
use super::steps::stop::Stop;
use super::steps::undo_plan::{UndoInputs, UndoPlanner};
use crate::change::{Body, ChangeSet, Policy, RelPath, RootChanges, Version};
use crate::error::{Error, Result};
use crate::store::{AttemptLock, Name, PENDING, Store, pending_marker, stored_contents};
use crate::sys::dir::Dir;
use crate::sys::signal::DeferredSignals;
use crate::sys::stat::Time;
use crate::sys::threads::{beside, is_many, try_spread};

/// Where the changes, and their content files, come from.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Attempt(&'a AttemptLock),
    Record(&'a Record),
}

pub struct Transaction<'a> {
    pub store: &'a Store,
    pub disk: &'a dyn Disk,
    pub source: Source<'a>,
    pub options: &'a Options<'a>,
}

/// Why a commit was started again. Each fallback is tried once.
#[derive(Clone, Copy, Default)]
struct Fallbacks {
    /// Hard-linked files on overlayfs have been copied up. See [`copy_up`].
    copied_up: bool,
    /// A rename between the state directory and a root failed with `EXDEV`, so the staging areas go inside the roots.
    in_roots: bool,
}

/// A commit whose journal is durable.
struct Prepared {
    journal: Journal,
    /// The indices in the journal of the steps of the main phase.
    main: Range<usize>,
    open_dirs: OpenDirs,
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
        let detector = ConflictDetector { contents, ctimes: &ctimes, attributes, force, writers: WriterProbe::new() };
        let untouched = |stop| self.explain(changes, stop, Ok(Recovered::default()));
        let paths = changes.roots.iter().map(|root| root.before.len().max(root.after.len())).sum();
        let annotate = self.options.annotate;
        let annotate = || annotate.map_or_else(|| Ok(Annotations::default()), |annotate| annotate());
        let (annotations, checked) = beside(paths, annotate, || self.check(&detector, changes, dirs));
        let (annotations, resolved_roots) = (annotations?, checked.map_err(untouched)?);
        let writer = Writer::new(self.disk);
        let removed_from = |path: &RelPath| {
            let had =
                |resolved: &ResolvedRoot| resolved.before.contains_key(path) || resolved.emptied.contains_key(path);
            resolved_roots.iter().position(|resolved| had(resolved) && lacks(resolved.given, path))
        };
        let copy_up = || copy_up::linked_files(&writer, self.store, &resolved_roots, &ctimes);
        if !fallbacks.copied_up && copy_up().map_err(|error| untouched(Stop::from(error).or_removed(removed_from)))? {
            return self.run_on(changes, Fallbacks { copied_up: true, ..fallbacks });
        }
        let wait = || self.options.before_swapping.inspect(|call| call());
        if resolved_roots.iter().all(ResolvedRoot::is_empty) {
            wait();
            self.settle_without_landing(&writer).map_err(|error| untouched(error.into()))?;
            return Ok(Receipt { id: None, unfinished: None });
        }
        let prepared = self.prepare(&writer, &resolved_roots, &detector, annotations, fallbacks.in_roots);
        let prepared = prepared.map_err(|stop| stop.or_removed(removed_from));
        let id = prepared.as_ref().ok().map(|prepared| prepared.journal.id);
        wait();
        let _deferred = DeferredSignals::new();
        let landed = prepared.and_then(|prepared| {
            self.swap(&writer, &detector, &resolved_roots, &prepared)?;
            Ok(prepared.journal)
        });
        match landed {
            Ok(journal) => {
                let finished = Pending { landed: true, journal: Some(journal), intent: None, exempt: Vec::new() }
                    .finish(self.store, self.disk);
                let unfinished = match finished {
                    Ok(Recovered { rescued: Some(folder), .. }) => {
                        Some(format!("another program wrote into a removed directory: see {}", folder.display()))
                    }
                    Ok(Recovered { left, .. }) => {
                        left.first().map(|path| format!("overlay-run cannot remove {}", path.display()))
                    }
                    Err(error) => Some(format!("clearing up failed, and the next command will try again: {error}")),
                };
                Ok(Receipt { id, unfinished })
            }
            Err(stop) => {
                let finish = |mut pending: Pending| {
                    // The user changed the ctime of a file that conflicts, so it must not be recorded as our change.
                    if let (Some(journal), Stop::Changed(changed)) = (&mut pending.journal, &stop) {
                        journal.touched.retain(|(tree_path, _)| tree_path != changed);
                    }
                    pending.finish(self.store, self.disk)
                };
                match Pending::read(self.store).and_then(|pending| pending.map_or(Ok(Recovered::default()), finish)) {
                    // Over a network, a rename can take effect and still report a failure.
                    Ok(Recovered { landed: true, .. }) => Ok(Receipt { id, unfinished: None }),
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
            Source::Attempt(attempt_lock) => attempt_lock.contents(),
            Source::Record(record) => &record.contents,
        }
    }

    fn attempt(&self) -> Option<&Name> {
        if let Source::Attempt(attempt_lock) = self.source { Some(attempt_lock.name()) } else { None }
    }

    fn check<'a>(
        &self,
        detector: &ConflictDetector,
        changes: &'a ChangeSet,
        dirs: Vec<Dir>,
    ) -> Result<Vec<ResolvedRoot<'a>>, Stop> {
        let (mut resolved_roots, mut changed, mut open) = (Vec::new(), Vec::new(), Vec::new());
        for (root, (given, dir)) in changes.roots.iter().zip(dirs).enumerate() {
            let removed_from = |path: &RelPath| {
                let is_base =
                    given.before.contains_key(path) || path.ancestors().any(|dir| given.before.contains_key(&dir));
                (is_base && lacks(given, path)).then_some(root)
            };
            let checked = detector.check(root, given, dir);
            let (resolved, conflicts) = checked.map_err(|error| Stop::from(error).or_removed(removed_from))?;
            if let Some(state) = RelPath::within(given.root.path(), self.store.folder())
                && let Some(dir) =
                    state.ancestors().find(|dir| !resolved.stays(dir) || resolved.emptied.contains_key(dir))
            {
                return Err(at(&dir)(io::Error::other("it holds the state directory, so it cannot move")).into());
            }
            changed.extend(conflicts.changed.into_iter().map(|path| TreePath { root, path }));
            open.extend(conflicts.open.into_iter().map(|path| TreePath { root, path }));
            resolved_roots.push(resolved);
        }
        Stop::if_conflicts(changed, open).map(|()| resolved_roots)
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

    /// Stages, plans and writes the journal. Within the roots, it writes only to the staging folders.
    fn prepare(
        &self,
        writer: &Writer,
        resolved_roots: &[ResolvedRoot],
        detector: &ConflictDetector,
        Annotations { note, attachments }: Annotations,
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
        let roots = resolved_roots.iter().map(|resolved| resolved.given.root.clone()).collect();
        let mut intent = Intent { token: RandomState::new().hash_one(id), roots, hosts: Vec::new() };
        let mut areas = StagingAreas::make(writer, &pending, &mut intent, resolved_roots, in_roots)?;

        let (built, new_nodes) = (Cell::new(0), new_nodes(resolved_roots));
        let advance = || self.report(built.replace(built.get() + 1) + 1, 2 * new_nodes);
        let kept = self
            .attempt()
            .map(|_| self.options.remainder.iter().flat_map(|rest| stored_contents(&rest.changes)).collect());
        let stager = Stager { writer, contents: self.contents(), kept, taken: Default::default() };
        let mut undo_planner = UndoPlanner::new(writer, &pending);
        let (mut plans, mut undo, mut locks) = (Vec::new(), ChangeSet::default(), Vec::new());
        let mut staged = Staged::new();
        let (mut attributes, mut changes) = (Attributes::default(), 0);
        for (root, resolved) in resolved_roots.iter().enumerate() {
            let former_flags =
                |path: &RelPath| detector.attributes.flags.get(&TreePath { root, path: path.clone() }).copied();
            let nodes = stager.stage(resolved, &mut areas, former_flags, advance)?;
            let plan = || plan::plan(root, resolved, &nodes, &mut areas, writer);
            // The disk would be idle during the planning, and the journal has to wait for it.
            let head_start = || if is_many(nodes.len()) { writer.sync_ahead() } else { Ok(()) };
            let aside = || {
                let lost = lost_attributes(resolved, &nodes).map(|path| TreePath { root, path: path.clone() });
                let lost = Vec::from_iter(lost);
                if !lost.is_empty() && !self.options.force {
                    return Err(Stop::Attributes(lost));
                }
                let undo_inputs = head_start().and_then(|()| UndoInputs::of(resolved, &nodes))?;
                Ok((undo_inputs.attributes(root, resolved, &nodes), undo_inputs, count(resolved)))
            };
            let (aside, plan) = beside(resolved.before.len().max(nodes.len()), aside, plan);
            let ((noted, undo_inputs, counted), plan) = (aside?, plan?);
            attributes.extend(noted);
            changes += counted;
            undo.roots.push(undo_planner.plan(resolved, undo_inputs, &plan.displaced)?);
            plans.push(plan);
            for node in nodes.into_values() {
                staged.entry(node.slot).or_insert_with(|| Vec::with_capacity(1)).push((node.within, node.version));
            }
            locks.extend(stage_locks(writer, root, resolved, &mut areas, &intent)?);
        }
        // A journal that recovery would refuse must never be acted on.
        crate::store::validate(&undo, self.store.tree()).map_err(io::Error::other)?;

        let UndoPlanner { aliases, bytes, .. } = undo_planner;
        self.describe_record(writer, &pending, &self.info(id, changes, bytes), &attributes)?;
        attachments.iter().try_for_each(|(name, bytes)| attach(writer, &pending, name, bytes))?;
        self.write_remainder(writer)?;
        let ((ops, main), touched) = (sequence(&mut plans), touched(resolved_roots, detector.ctimes));
        let (keeps, note) = (self.options.remainder.is_some(), note.into());
        let emptied = resolved_roots.iter().enumerate().flat_map(|(root, resolved)| {
            resolved.emptied.iter().map(move |(path, stat)| (TreePath { root, path: path.clone() }, stat.ino))
        });
        let emptied = emptied.collect();
        let journal = Journal { intent, id, keeps, locks, ops, staged, touched, aliases, emptied, undo, note };
        writer.publish((&pending, JOURNAL.as_bytes()), Journal::MAGIC, &journal)?;
        let displaced = plans.into_iter().map(|plan| plan.displaced).collect();
        Ok(Prepared { journal, main, open_dirs: areas.open_dirs, pending, displaced })
    }

    /// Writes the files that describe the undo record in `pending`.
    fn describe_record(
        &self,
        writer: &Writer,
        pending: &Dir,
        info: &RecordInfo,
        attributes: &Attributes,
    ) -> io::Result<()> {
        writer.store((pending, RecordInfo::FILE.as_bytes()), RecordInfo::MAGIC, info)?;
        if let Some(part) = self.options.part {
            writer.store((pending, Part::FILE.as_bytes()), Part::MAGIC, part)?;
        }
        if !attributes.is_empty() {
            writer.store((pending, Attributes::FILE.as_bytes()), Attributes::MAGIC, attributes)?;
        }
        Ok(())
    }

    fn info(&self, id: u64, changes: u64, bytes: u64) -> RecordInfo {
        let (name, undoes) = match self.source {
            Source::Attempt(attempt_lock) => (attempt_lock.name().to_string(), None),
            Source::Record(record) => (record.info.name.clone(), Some(record.info.id)),
        };
        RecordInfo { id, name, at: Time::now(), changes, bytes, undoes, ..RecordInfo::default() }
    }

    /// Carries out the steps, up to and including the commit point.
    fn swap(
        &self,
        writer: &Writer,
        detector: &ConflictDetector,
        resolved_roots: &[ResolvedRoot],
        prepared: &Prepared,
    ) -> Result<(), Stop> {
        let Prepared { journal, main, open_dirs, pending, .. } = prepared;
        apply::take_locks(writer, open_dirs, journal)?;
        let mut broken = Vec::new();
        for (root, resolved) in resolved_roots.iter().enumerate() {
            broken.extend(detector.broken_guards(resolved)?.into_iter().map(|path| TreePath { root, path }));
        }
        Stop::if_conflicts(broken, Vec::new())?;
        let (new_nodes, steps) = (new_nodes(resolved_roots), journal.ops.len() as u64);
        let mut done = 0;
        for batch in batches(&journal.ops, main.clone()) {
            try_spread(batch, |op| apply::apply(writer, open_dirs, op))?;
            done += batch.len() as u64;
            self.report(new_nodes + new_nodes * done / steps, 2 * new_nodes);
        }
        // A sync can take long, so the last check for conflicts comes after it.
        writer.sync()?;
        self.confirm(resolved_roots, prepared)?;
        let mut missing = Vec::new();
        for (root, resolved) in resolved_roots.iter().enumerate() {
            missing.extend(detector.missing(resolved)?.into_iter().map(|path| TreePath { root, path }));
        }
        Stop::if_conflicts(missing, Vec::new())?;
        Ok(writer.replace((pending, JOURNAL.as_bytes()), (pending, LANDED.as_bytes()))?)
    }

    /// Checks the displaced nodes for late edits. They are out of the tree by now, so nobody can open them by path.
    fn confirm(&self, resolved_roots: &[ResolvedRoot], prepared: &Prepared) -> Result<(), Stop> {
        let (writers, mut changed) = (WriterProbe::new(), Vec::new());
        for (root, (resolved, displaced)) in resolved_roots.iter().zip(&prepared.displaced).enumerate() {
            let force = self.options.force;
            let found = try_spread(&Vec::from_iter(displaced.iter()), |&(top, &slot)| {
                let open_entry = prepared.open_dirs.slot(slot).ok_or(io::ErrorKind::NotFound)?;
                let writers = Some(&writers).filter(|_| !force && resolved.policy(top) != Policy::Overwrite);
                let expected = |within: &RelPath| resolved.before.get(&top.join(within)).map(Version::from);
                let found = changed_nodes(open_entry.entry(), expected, writers).map_err(at(top))?;
                io::Result::Ok(found.iter().map(|within| TreePath { root, path: top.join(within) }).collect::<Vec<_>>())
            });
            changed.extend(found?.into_iter().flatten());
        }
        Stop::if_conflicts(changed, Vec::new())
    }

    fn report(&self, done: u64, total: u64) {
        self.options.progress.inspect(|progress| progress(done, total));
    }

    fn explain(&self, changes: &ChangeSet, stop: Stop, reversed: Result<Recovered>) -> Error {
        explain(self.store, self.attempt(), changes, stop, reversed)
    }
}

/// Makes the lock files that the commit takes in the root numbered `root`. See [`Journal::locks`].
fn stage_locks(
    writer: &Writer,
    root: usize,
    resolved: &ResolvedRoot,
    areas: &mut StagingAreas,
    intent: &Intent,
) -> io::Result<Vec<(Slot, TreePath)>> {
    let mut locks = Vec::new();
    for (path, dir) in resolved.locks() {
        let slot = areas.slot_for(resolved, &dir)?;
        writer.create(areas.open_entry(slot)?.entry(), |mut file| file.write_all(intent.lock_text().as_bytes()))?;
        locks.push((slot, TreePath { root, path: path.clone() }));
    }
    Ok(locks)
}

/// Adds a file to the undo record, if it can be written whole.
fn attach(writer: &Writer, pending: &Dir, name: &str, bytes: &[u8]) -> io::Result<()> {
    let file = pending.open_with(name.as_bytes(), OFlags::WRONLY | OFlags::CREATE);
    if file.and_then(|file| File::from(file).write_all(bytes)).is_err() {
        // The commit may need the space.
        writer.remove((pending, name.as_bytes()))?;
    }
    Ok(())
}

/// Whether the root has nothing at `path` now.
fn lacks(changes: &RootChanges, path: &RelPath) -> bool {
    matches!(Dir::open(changes.root.path()).and_then(|dir| dir.stat(path)), Ok(None))
}

/// Counts the new nodes, which are the unit of progress. Staging is the first half, and the steps are the second.
fn new_nodes(resolved_roots: &[ResolvedRoot]) -> u64 {
    resolved_roots
        .iter()
        .flat_map(|resolved| resolved.after.values())
        .filter(|node| node.existing().is_none())
        .count()
        .max(1) as u64
}

/// How many paths change. A change of timestamps alone does not count.
fn count(resolved: &ResolvedRoot) -> u64 {
    let made = resolved.after.values().filter(|node| match (&node.body, &node.from) {
        (Body::Existing { altered }, Some(from)) => altered.beyond_times() || !resolved.stays(from),
        _ => true,
    });
    let gone = |path: &&RelPath| {
        !resolved.survivors.contains_key(path)
            && !resolved.after.contains_key(&resolved.place_after(path).unwrap_or((*path).clone()))
    };
    (made.count() + resolved.before.keys().filter(gone).count() + resolved.emptied.len()) as u64
}

/// See [`Journal::touched`].
fn touched(resolved_roots: &[ResolvedRoot], ctimes: &Ctimes) -> Vec<(TreePath, Version)> {
    let mut touched = Vec::new();
    for (root, resolved) in resolved_roots.iter().enumerate() {
        let named = resolved
            .before
            .iter()
            .filter(|(path, _)| resolved.survivors.contains_key(path) || resolved.place_after(path).is_some());
        let version = |stat| Version::from(&ctimes.original(stat));
        touched.extend(
            named.chain(&resolved.parents).map(|(path, stat)| (TreePath { root, path: path.clone() }, version(stat))),
        );
    }
    touched
}
