//! Mounts an attempt's layers, serves them from this process, and runs steps in them.
//!
//! The mounts are over the roots in a private namespace or, with `--elsewhere`, at a private path. With `--mount`, the
//! tree is also mounted where editors can open it.

mod checkpointer;
mod elsewhere;
mod flusher;
mod kept_home;
mod marks;
mod mounts;
mod options;
mod restatement;
mod safe_directory;
mod savepoints;
mod setup;
mod shared_use;
mod socket_handles;
mod sockets;
mod teardown;
mod throwaway;
mod visible;
pub mod warm;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub use self::checkpointer::Checkpointer;
pub use self::flusher::{Flusher, FollowUp, RunNotes};
pub use self::marks::Marks;
use self::mounts::Mounts;
pub use self::options::MountOptions;
pub use self::restatement::Restatement;
use self::socket_handles::{SocketThread, StepSocket};
pub use self::teardown::Unmounting;
use self::throwaway::ThrowawayLayers;
use self::warm::Lease;
use crate::change::ChangeSet;
use crate::error::{Error, ErrorKind, Result};
use crate::fuse::{PrefetchGuard, Server};
use crate::git::VisitedRepositories;
use crate::layer::{Contents, Layer, WriteBehindGuard};
use crate::process::{Control, Exit, Launch, Syncer, own_program};
use crate::sandbox::Proxy;
use crate::socket::SOCKET_VARIABLE;
use crate::store::{Appender, AttemptLock};
use crate::sys::threads::detach;

/// Gives a sandboxed step the path of overlay-run, which need not be on its `PATH`.
const PROGRAM_VARIABLE: &str = "OVERLAY_RUN_PROGRAM";

pub struct Mounted {
    /// `None` only while it is being dropped.
    mounts: Option<Mounts>,
    restatement: Restatement,
    flusher: Option<Flusher>,
    socket_thread: Option<SocketThread>,
    step_socket: Option<StepSocket>,
    visited: Arc<VisitedRepositories>,
    /// Git has to be told that the repository is another user's.
    overrides_owner: bool,
    /// The throwaway layers, in a sandbox.
    throwaway: Option<ThrowawayLayers>,
    /// The sandbox's proxy, and the variables that lead to it.
    proxy: Option<(Proxy, Vec<(OsString, OsString)>)>,
    servers: Vec<Server>,
    layers: Vec<Arc<Layer>>,
    contents: Arc<Contents>,
    /// The serial numbers of the savepoints that are still valid, in order.
    savepoints: Vec<u64>,
    start: Option<Marks>,
    /// Set if the mounts are to be parked instead of ended.
    lease: Option<Lease>,
    /// A step failed in a way that may have left its writes in the kernel's cache.
    is_unsynced: AtomicBool,
}

/// Keeps up the background work that makes steps faster, until it is dropped.
pub struct StepGuards {
    _listings: Vec<PrefetchGuard>,
    writers: Vec<WriteBehindGuard>,
}

impl Drop for StepGuards {
    fn drop(&mut self) {
        // The writers then end while we wait for the prefetchers.
        self.writers.iter().for_each(WriteBehindGuard::stop);
    }
}

impl Mounted {
    /// From now on, appends the layers' changes to `log`. `has_changes` says whether that has any already.
    pub fn start_flusher(&mut self, log: Appender, has_changes: bool, follow_up: Box<dyn FollowUp>) -> Result<()> {
        let gates = self.servers.iter().map(|server| server.gate().clone()).collect();
        self.flusher =
            Some(Flusher::new(&self.layers, gates, log, has_changes, self.restatement.to_notes()?, Some(follow_up)));
        Ok(())
    }

    pub fn flusher(&self) -> Option<&Flusher> {
        self.flusher.as_ref()
    }

    /// `None` unless the flusher has started.
    pub fn checkpointer(&self, attempt_lock: &AttemptLock) -> Option<Checkpointer> {
        let mounts = self.mounts.as_ref()?;
        let syncers = (0..self.layers.len()).map(|index| mounts.open_mount(index).ok().map(Syncer::new));
        Some(Checkpointer {
            flusher: self.flusher.as_ref()?.handle(),
            syncers: syncers.collect::<Option<_>>()?,
            name: attempt_lock.name().clone(),
            home: self.throwaway.as_ref().and_then(ThrowawayLayers::home),
            attempts: attempt_lock.store().attempts_dir(),
        })
    }

    /// The variables that every step gets from the mounts.
    pub fn variables(&self) -> Vec<(OsString, OsString)> {
        let owner = self.overrides_owner.then(|| ("GIT_TEST_ASSUME_DIFFERENT_OWNER".into(), "1".into()));
        let socket = self.step_socket.as_ref().map(|socket| (SOCKET_VARIABLE.into(), socket.path.clone().into()));
        let program =
            self.throwaway.as_ref().and_then(|_| own_program::path()).map(|it| (PROGRAM_VARIABLE.into(), it.into()));
        let proxy = self.proxy.iter().flat_map(|(_, variables)| variables.clone());
        owner.into_iter().chain(socket).chain(program).chain(proxy).collect()
    }

    /// Makes all edits made outside so far visible in the mounts.
    pub fn catch_up(&self) {
        self.throwaway.iter().for_each(ThrowawayLayers::catch_up);
        self.servers.iter().for_each(Server::catch_up);
    }

    /// Credits all later changes to the step `id`.
    pub fn begin_step(&self, id: &str) {
        self.layers.iter().for_each(|layer| layer.begin_step(id));
    }

    pub fn guard_step(&self) -> StepGuards {
        let prefetch =
            |(index, server): (_, &Server)| Some(server.prefetch(self.mounts.as_ref()?.open_mount(index).ok()?));
        StepGuards {
            _listings: self.servers.iter().enumerate().filter_map(prefetch).collect(),
            writers: self.layers.iter().map(Layer::write_behind).collect(),
        }
    }

    /// Runs a step to its end. On return, all that it wrote is in the layers.
    pub fn run(&self, id: &str, mut launch: Launch, control: &Control) -> Result<Exit> {
        launch.set_variables(self.variables());
        let mounts = self.mounts.as_ref().ok_or_else(|| Error::failed("the attempt is not mounted"))?;
        self.catch_up();
        self.begin_step(id);
        if self.lease.is_some() {
            // The layers have just forgotten that outdated versions were once read, so none may still be in the cache.
            self.catch_up();
        }
        let guards = self.guard_step();
        let exit = mounts.run(launch, control);
        self.is_unsynced
            .fetch_or(exit.as_ref().is_err_and(|error| error.kind() == ErrorKind::Failed), Ordering::Relaxed);
        drop(guards);
        self.check_served().and(exit)
    }

    /// Fails if a FUSE server has stopped. Any path may then lack a write.
    pub fn check_served(&self) -> Result<()> {
        self.servers
            .iter()
            .try_for_each(Server::check)
            .inspect_err(|error| self.contents.record_fault(error.to_string()))
    }

    /// Fails if the layers may lack something that a step wrote.
    pub fn check(&self) -> Result<()> {
        self.servers.iter().try_for_each(Server::check)?;
        self.throwaway.iter().try_for_each(ThrowawayLayers::check)?;
        self.contents.check()
    }

    /// The parts of repositories that lie outside the roots and have changed.
    pub fn changed_outside(&self) -> Vec<PathBuf> {
        self.visited.changed_outside()
    }

    /// How many files the steps have written or made.
    pub fn files_made(&self) -> usize {
        self.contents.files_made() as usize
    }

    /// About how much room the attempt's content files take.
    pub fn estimated_room(&self) -> u64 {
        self.contents.estimated_room()
    }

    /// About how many paths the steps have changed.
    pub fn paths_touched(&self) -> usize {
        self.files_made().max(self.layers.iter().map(|layer| layer.taken_count()).sum())
    }

    /// Logs every change so far, and says whether the log then has them all, whole.
    pub fn log_changes(&self) -> bool {
        self.flusher.as_ref().is_some_and(|flusher| flusher.handle().flush().is_ok() && flusher.is_up_to_date())
    }

    /// The layer over the tree itself, and its server.
    pub fn of_tree(&self) -> Option<(&Layer, &Server)> {
        Some((self.layers.first()?, self.servers.first()?))
    }

    pub fn changes(&self) -> Result<ChangeSet> {
        let _closed = Vec::from_iter(self.servers.iter().map(|server| server.gate().close()));
        let mut changes = ChangeSet { roots: self.layers.iter().map(|layer| layer.changes()).collect::<Result<_>>()? };
        self.restatement.apply(&mut changes, self.contents.dir());
        Ok(changes)
    }

    /// Leaves the mounts for the next run, if they are warm and the kernel's caches agree with the layers.
    fn park(&mut self) {
        let is_sound = || {
            self.check().is_ok()
                && self.damage_count() == 0
                && !self.is_unsynced.load(Ordering::Relaxed)
                && !self.visited.has_foreign()
        };
        if self.lease.is_some()
            && is_sound()
            && let (Some(lease), Some(Mounts::InPlace(namespace))) = (self.lease.take(), self.mounts.take())
            && let Err(error) =
                warm::park(lease, namespace, std::mem::take(&mut self.servers), &self.layers, &self.visited)
        {
            tracing::debug!("the mount does not stay warm: {error}");
        }
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        (self.socket_thread, self.proxy) = (None, None);
        self.flusher = None;
        self.layers.iter().for_each(|layer| layer.stop_watching());
        self.servers.iter().for_each(Server::wait_for_helpers);
        self.park();
        let can_abort = self.mounts.take().is_none_or(|mounts| mounts.can_abort());
        let mut ended = self.throwaway.as_mut().map(ThrowawayLayers::take_servers).unwrap_or_default();
        for server in self.servers.drain(..) {
            if can_abort || server.check().is_err() {
                ended.push(server);
            } else {
                // A process outside the attempt still holds the mount. Whatever it writes must go to new content files.
                self.contents.freeze();
                detach("fuse-end", || server.join());
            }
        }
        Server::join_all(ended);
    }
}
