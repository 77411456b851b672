//! Mounts an attempt's layers, serves them from this process, and runs steps in them.
//!
//! The mounts are over the roots in a private namespace or, with `--elsewhere`, at a private path. With `--mount`, the
//! tree is also mounted where editors can open it.

mod checkpointer;
mod elsewhere;
mod flusher;
mod kept_home;
mod options;
mod restatement;
mod safe_directory;
mod shared_use;
mod socket_handles;
mod sockets;
mod teardown;
mod throwaway;
mod visible;
pub mod warm;

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

pub use self::checkpointer::Checkpointer;
use self::elsewhere::GitPointers;
pub use self::flusher::{Flusher, FollowUp, RunNotes};
pub use self::options::MountOptions;
pub use self::restatement::Restatement;
use self::socket_handles::{SocketThread, StepSocket};
pub use self::teardown::Unmounting;
use self::throwaway::ThrowawayLayers;
use self::warm::{Lease, Parked, ParkedRoot};
use crate::change::{ChangeSet, RelPath};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::fuse::{Counts, Identity, PrefetchGuard, Server};
use crate::git;
use crate::git::VisitedRepositories;
use crate::git::hook_index::HookIndex;
use crate::layer::{self, Contents, Layer, Mark, WriteBehindGuard};
use crate::process::{Control, Elsewhere, Exit, Launch, MountPlan, Namespace, Syncer, own_program};
use crate::runner::FAILURE_LOG;
use crate::sandbox::{Proxy, Visibility};
use crate::socket::SOCKET_VARIABLE;
use crate::store::{Appender, AttemptLock};
use crate::sys::stat::Time;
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
    _writers: Vec<WriteBehindGuard>,
}

enum Mounts {
    InPlace(Namespace),
    Elsewhere(Elsewhere),
}

impl Mounts {
    fn is_rootless(&self) -> bool {
        match self {
            Self::InPlace(namespace) => namespace.is_rootless(),
            Self::Elsewhere(mounts) => mounts.is_rootless(),
        }
    }

    /// Whether dropping the mounts ends them, even while a process outside the attempt holds one.
    fn can_abort(&self) -> bool {
        match self {
            Self::InPlace(namespace) => namespace.can_abort(),
            Self::Elsewhere(mounts) => mounts.can_abort(),
        }
    }

    fn open_mount(&self, index: usize) -> std::io::Result<OwnedFd> {
        match self {
            Self::InPlace(namespace) => namespace.open_mount(index),
            Self::Elsewhere(mounts) => mounts.open_mount(index),
        }
    }

    fn run(&self, mut launch: Launch, control: &Control) -> Result<Exit> {
        match self {
            Self::InPlace(namespace) => {
                for (_, log) in launch.env.iter_mut().filter(|(name, _)| name == FAILURE_LOG) {
                    *log = namespace.share_file(log.as_ref())?.into();
                }
                namespace.run(launch, control)
            }
            Self::Elsewhere(mounts) => mounts.run(launch, control),
        }
    }
}

/// The state of each layer at a savepoint.
#[derive(Clone, Debug)]
pub struct Marks {
    serial: u64,
    marks: Vec<Mark>,
}

impl Marks {
    fn of(layers: &[Arc<Layer>]) -> Self {
        Self::new(layers.iter().map(|layer| layer.mark()).collect())
    }

    fn new(marks: Vec<Mark>) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        Self { serial: SERIAL.fetch_add(1, Ordering::Relaxed), marks }
    }
}

impl Mounted {
    /// Mounts each root of `kept` with those changes on top. The layout must have the same roots.
    pub fn new(
        attempt_lock: &AttemptLock,
        kept: &ChangeSet,
        options: &MountOptions,
        counts: &Arc<Counts>,
    ) -> Result<Self> {
        let MountOptions { layout, store, start, .. } = *options;
        let visibility =
            options.sandbox.map(|sandbox| Visibility::new(sandbox, start, store.state_dir(), layout, options.limits));
        let visibility = visibility.transpose()?;
        let (lease, parked) = warm::take(&layout.roots, options, visibility.as_ref());
        let mount = |warm| Self::mount(attempt_lock, kept, options, counts, visibility.as_ref(), warm);
        // From the warmest to the coldest: the parked mounts, and new ones that can be parked.
        for warm in parked.map(Some).into_iter().chain(lease.is_some().then_some(None)) {
            match mount(Some(warm.unwrap_or_default())) {
                Ok(mut mounted) => {
                    mounted.lease = lease;
                    return Ok(mounted);
                }
                Err(error) => tracing::debug!("this run is cold: {error}"),
            }
        }
        mount(None)
    }

    /// With `warm` the mounts can be parked. They are the ones that it has, if any.
    fn mount(
        attempt_lock: &AttemptLock,
        kept: &ChangeSet,
        options: &MountOptions,
        counts: &Arc<Counts>,
        visibility: Option<&Visibility>,
        warm: Option<Parked>,
    ) -> Result<Self> {
        let MountOptions { layout, store, .. } = *options;
        let dir = attempt_lock.contents().dir(b"").context(|| "cannot open the attempt's folder")?;
        let contents = Contents::new(dir, attempt_lock.next_content_number()?, options.limits);
        contents.count_stored(options.stored_bytes);
        let (is_warm, Parked { mounts: detached, roots: parked, outside }) = (warm.is_some(), warm.unwrap_or_default());
        let throwaway = visibility.map(|it| ThrowawayLayers::new(attempt_lock, it, options)).transpose()?;
        // The mount's source name is unique. A nested attempt uses it to keep its state apart from that of any other.
        let Time { seconds, nanos } = Time::now();
        let source = format!("{}-{seconds:x}{nanos:08x}", attempt_lock.name());
        let view_points = throwaway.as_ref().map_or(&[][..], |throwaway| &throwaway.points);
        let plan = MountPlan { points: layout.roots.clone(), source };
        let (mounts, devices, pointers) = if let Some(dir) = options.visible_at {
            let (namespace, device) = visible::mount(&plan, dir, options)?;
            (Mounts::InPlace(namespace), vec![device], GitPointers::default())
        } else if options.elsewhere {
            let (mounts, devices, pointers) = elsewhere::mount(&plan, kept, options)?;
            (Mounts::Elsewhere(mounts), devices, pointers)
        } else {
            let (namespace, devices) = match is_warm {
                true => Namespace::create_reusable(&plan, view_points, detached)?,
                false => Namespace::create_with_views(&plan, view_points)?,
            };
            (Mounts::InPlace(namespace), devices, GitPointers::default())
        };
        let (mut devices, mut parked) = (devices.into_iter(), parked.into_iter());
        let (shows_hook_index, mut first_marks) = (!options.keep_git_env, options.marks_start.then(Vec::new));
        let identity = if mounts.is_rootless() { Identity::of_this_process() } else { Identity::All };
        let visited = Arc::new(VisitedRepositories::new(layout));
        outside.into_iter().for_each(|part| visited.track_if_outside(part));
        let mut mounted = Self {
            mounts: Some(mounts),
            restatement: Restatement { pointers, hook_index: HookIndex::find(layout, kept), shows_hook_index },
            flusher: None,
            socket_thread: None,
            step_socket: None,
            overrides_owner: !options.elsewhere && safe_directory::needs_owner_override(layout, &visited),
            visited,
            throwaway,
            proxy: None,
            servers: Vec::new(),
            layers: Vec::new(),
            contents,
            savepoints: Vec::new(),
            start: None,
            lease: None,
            is_unsynced: AtomicBool::new(false),
        };
        for ((number, changes), device) in kept.roots.iter().enumerate().zip(&mut devices) {
            let state = RelPath::within(changes.root.path(), store.state_dir());
            if state.as_ref().is_some_and(|state| state.is_empty()) {
                return Err(Error::failed("the state directory is the tree itself")
                    .with_hint("set OVERLAY_RUN_STATE_DIR to another directory"));
            }
            let hide = options.sandbox.iter().flat_map(|sandbox| &sandbox.hide);
            if let Some(root) = hide.clone().find(|path| changes.root.path() == *path) {
                return Err(Error::usage(format!("{} cannot be hidden, since the attempt covers it", root.display()))
                    .with_hint("hide the paths within it instead"));
            }
            let secret = hide.filter_map(|path| RelPath::within(changes.root.path(), path)).collect();
            let options = layer::Options {
                hidden: visibility
                    .iter()
                    .flat_map(|visibility| visibility.hidden_in(changes.root.path()))
                    .chain(state)
                    .collect(),
                can_shadow_hidden: false,
                secret,
                only_group: identity.only_group(),
                keeps_base: Some(git::is_index),
                is_immutable: Some(git::is_named_after_contents),
                is_carried_over: is_warm,
            };
            let layer = Layer::new(changes.root.clone(), mounted.contents.clone(), options)?;
            let layer = Arc::new(safe_directory::observe(layer, &mounted.visited, &identity));
            let (device, parked) = match parked.next() {
                Some(ParkedRoot { device, mut server, layer: saved, nodes }) => {
                    layer.inherit(saved, nodes, server.opens.take()).context(|| "cannot take over the warm mount")?;
                    (device, Some(server))
                }
                None => (device, None),
            };
            first_marks.iter_mut().for_each(|marks| marks.push(layer.mark()));
            mounted.restatement.resume(number, changes, &layer)?;
            mounted.servers.push(match is_warm {
                true => Server::start_warm(layer.clone(), device, identity.clone(), counts.clone(), parked)?,
                false => Server::start(layer.clone(), device, identity.clone(), counts.clone())?,
            });
            mounted.layers.push(layer);
        }
        mounted.start = first_marks.map(Marks::new);
        match (&mut mounted.mounts, options.sandbox.zip(visibility), &mut mounted.throwaway) {
            (Some(Mounts::InPlace(namespace)), Some((sandbox, visibility)), Some(throwaway)) => {
                throwaway.serve(devices, (sandbox, visibility), identity)?;
                let listeners = namespace.build_sandbox(&visibility.confinement)?;
                if let Some(rules) = sandbox.proxy_rules()? {
                    let proxy = Proxy::start(listeners, rules, options.traffic.clone())?;
                    let variables = proxy.variables(&sandbox.variables());
                    mounted.proxy = Some((proxy, variables));
                }
            }
            (Some(Mounts::Elsewhere(mounts)), ..) => mounted.restatement.pointers.show(mounts, &mounted.layers)?,
            _ => {}
        }
        Ok(mounted)
    }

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
            _writers: self.layers.iter().map(Layer::write_behind).collect(),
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

    pub fn mark(&mut self) -> Marks {
        let marks = Marks::of(&self.layers);
        self.savepoints.push(marks.serial);
        marks
    }

    pub fn has(&self, marks: &Marks) -> bool {
        self.savepoints.contains(&marks.serial)
    }

    /// Discards every change made since `marks`, which must still be valid.
    pub fn return_to(&mut self, marks: &Marks) -> Result<()> {
        self.savepoints.retain(|&serial| serial <= marks.serial);
        let _held = self.flusher.as_ref().map(Flusher::hold);
        for ((layer, server), &mark) in self.layers.iter().zip(&self.servers).zip(&marks.marks) {
            let stale = layer.return_to(mark).inspect_err(|error| {
                self.contents.record_io_fault(format!("a return to a savepoint failed: {error}"), error)
            });
            server.invalidate(&stale.context(|| "cannot return to the savepoint")?);
        }
        Ok(())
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
