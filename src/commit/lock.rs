//! The commit lock. It allows one commit at a time for each root, and taking it first recovers an interrupted commit.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::PathBuf;

use super::disk::{Disk, RealDisk};
use super::journal::Journal;
use super::recovery::{Exempt, Pending, Recovered, pending_path};
use crate::change::{ChangeSet, Root};
use crate::error::{Context, Error, Result};
use crate::store::{Store, validate};
use crate::sys::signal::DeferredSignals;

/// The right to commit to some roots, until this is dropped.
#[derive(Debug)]
pub struct Locked {
    store: Store,
    roots: BTreeSet<PathBuf>,
    files: Vec<File>,
    recovered: Option<Recovered>,
}

/// Waits for the locks of the tree and of `roots`, then recovers any interrupted commit.
pub fn lock(store: &Store, roots: &[Root], exempt: Exempt) -> Result<Locked> {
    lock_on(&RealDisk, store, roots, exempt)
}

/// Whether a commit is under way or was interrupted.
pub fn is_pending(store: &Store) -> bool {
    pending_path(store).exists()
}

pub(super) fn lock_on(disk: &dyn Disk, store: &Store, roots: &[Root], exempt: Exempt) -> Result<Locked> {
    let mut wanted: BTreeSet<PathBuf> = roots.iter().map(Root::path).chain([store.tree()]).map(Into::into).collect();
    loop {
        // Every process locks in path order, which prevents deadlock.
        let files = wanted.iter().map(|root| {
            wait_for(store.lock_file(root)).context(|| format!("cannot lock {} for a commit", root.display()))
        });
        let files = files.collect::<Result<_>>()?;
        let mut locked = Locked { store: store.clone(), roots: wanted.clone(), files, recovered: None };
        let Some(mut pending) = Pending::read(store)? else { return Ok(locked) };
        wanted.extend(pending.roots().iter().map(|root| root.path().into()));
        if wanted == locked.roots {
            pending.journal.iter_mut().for_each(Journal::keep_additions);
            pending.exempt = pending.ask(store, exempt);
            let _deferred = DeferredSignals::new();
            locked.recovered = Some(pending.finish(store, disk)?);
            return Ok(locked);
        }
    }
}

fn wait_for(path: io::Result<PathBuf>) -> io::Result<File> {
    let file = File::options().append(true).create(true).open(path?)?;
    loop {
        match file.lock() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            locked => return locked.map(|()| file),
        }
    }
}

impl Locked {
    /// The interrupted commit that taking the lock finished.
    pub fn recovered(&self) -> Option<&Recovered> {
        self.recovered.as_ref()
    }

    pub(super) fn store(&self) -> &Store {
        &self.store
    }

    pub(super) fn require_covers(&self, changes: &ChangeSet) -> Result<()> {
        let refuse = |why| Error::failed(format!("the changes cannot be committed: {why}. The tree is untouched"));
        validate(changes, self.store.tree()).map_err(refuse)?;
        if let Some(root) = changes.roots.iter().find(|root| !self.roots.contains(root.root.path())) {
            return Err(refuse(format!("{:?} is not locked", root.root.path)));
        }
        if is_pending(&self.store) {
            return Err(refuse("an earlier commit has not finished".into()).with_hint("run `overlay-run recover`"));
        }
        Ok(())
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        for file in &self.files {
            // Closing is not enough while a child that another thread forked still shares the descriptor.
            let _ = file.unlock();
        }
    }
}
