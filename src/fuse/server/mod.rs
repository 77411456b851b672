//! Starts, checks and stops the threads that serve one mount.

mod warm;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Once};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use fuser::{Config, MountOption, Session, SessionACL};
use nix::sys::signal::{SigSet, Signal};
use rustix::event::{PollFd, PollFlags, Timespec};

pub use self::warm::{ParkedServer, SavedServer};
use super::adapter::Adapter;
use super::busy_poll::BusyPoller;
use super::callers::Identity;
use super::counts::Counts;
use super::gate::Gate;
use super::handover::{Handover, has_requests};
use super::invalidate::Invalidator;
use super::notify::Notifier;
use super::prefetch::PrefetchGuard;
use super::prefetch::Prefetcher;
use crate::error::{Context, Error, Result};
use crate::layer::{Layer, Stale};
use crate::sys::signal::DeferredSignals;
use crate::sys::{heap, threads};

/// At least two, so that one slow copy-up does not block every other request.
const MIN_THREADS: usize = 2;
const MAX_THREADS: usize = 8;
const MAX_WAIT_FOR_IDLE: Duration = Duration::from_millis(50);
/// fuser allocates a zeroed buffer just over this size for the handshake and for each thread, whatever `max_write` is.
/// Little of it is used. Unless it comes from `mmap`, zeroing it is most of the cost of every mount after the first in
/// a process.
const FUSER_BUFFER: i32 = 16 << 20;

/// The threads that serve one mount. They end when the mount does.
pub struct Server {
    session: JoinHandle<std::io::Result<()>>,
    /// Polled to find out whether the kernel is still connected.
    device: OwnedFd,
    invalidator: Arc<Invalidator>,
    prefetcher: Arc<Prefetcher>,
    layer: Arc<Layer>,
    gate: Arc<Gate>,
    /// Set if the mount can be parked.
    handover: Option<Handover>,
}

/// How a server comes by its connection.
enum Connection {
    Cold,
    /// One that can be parked. If it has been, this has its `INIT` request.
    Warm(Option<Vec<u8>>),
}

impl Server {
    /// Serves `layer` on `device`, which is mounted already.
    pub fn start(layer: Arc<Layer>, device: OwnedFd, identity: Identity, counts: Arc<Counts>) -> Result<Self> {
        Self::start_with_clock(layer, device, identity, counts, Instant::now)
    }

    /// Like [`Self::start`], with the clock that measures the lookup rate. Tests pass their own.
    pub(super) fn start_with_clock(
        layer: Arc<Layer>,
        device: OwnedFd,
        identity: Identity,
        counts: Arc<Counts>,
        clock: fn() -> Instant,
    ) -> Result<Self> {
        Self::start_on(Connection::Cold, Invalidator::new(layer.clone()), layer, device, identity, counts, clock)
    }

    fn start_on(
        connection: Connection,
        invalidator: Invalidator,
        layer: Arc<Layer>,
        device: OwnedFd,
        identity: Identity,
        counts: Arc<Counts>,
        clock: fn() -> Instant,
    ) -> Result<Self> {
        static MAP_BUFFERS: Once = Once::new();
        MAP_BUFFERS.call_once(|| heap::always_map(FUSER_BUFFER));
        let starting = || format!("cannot start the FUSE server for {}", layer.root().path().display());
        let invalidator = Arc::new(invalidator);
        let mut config = Config::default();
        config.mount_options = vec![MountOption::DefaultPermissions];
        let cores = threads::cores();
        let thread_count = cores.clamp(MIN_THREADS, MAX_THREADS);
        config.n_threads = Some(thread_count);
        let prefetcher = Arc::new(Prefetcher::new(layer.clone(), thread_count, clock));
        let poller = BusyPoller::new(device.try_clone().ok().filter(|_| cores > 1), thread_count);
        let gate = Arc::<Gate>::default();
        let adapter = Adapter {
            layer: layer.clone(),
            invalidator: invalidator.clone(),
            identity,
            counts,
            prefetcher: prefetcher.clone(),
            poller,
            gate: gate.clone(),
            out_of_space: Default::default(),
        };
        // The kernel decides who may use the mount, from the mount options and the modes that we report.
        let (session, handover) = match connection {
            Connection::Cold => device
                .try_clone()
                .and_then(|device| Session::from_fd(adapter, device, SessionACL::All, config))
                .map(|session| (session, None)),
            Connection::Warm(init) => {
                Handover::begin(adapter, &device, config, init).map(|(session, handover)| (session, Some(handover)))
            }
        }
        .context(starting)?;
        invalidator.connect(Notifier::new(&device, gate.clone()).context(starting)?);
        let serve = || {
            // Exceeding `ulimit -f` must fail that one write, not kill the process.
            SigSet::from(Signal::SIGXFSZ).thread_block()?;
            session.run()
        };
        let session = std::thread::Builder::new().name("fuse".into()).spawn(serve).context(starting)?;
        Ok(Self { session, device, invalidator, prefetcher, layer, gate, handover })
    }

    /// Fails if the server has stopped, since the layer may then lack what was written.
    pub fn check(&self) -> Result<()> {
        // An abort loses the kernel's dirty pages at once, but the threads take a while to exit. So check the device
        // too.
        let mut device = [PollFd::new(&self.device, PollFlags::empty())];
        let aborted = rustix::event::poll(&mut device, Some(&Timespec::default())) == Ok(1);
        if aborted || self.session.is_finished() {
            let root = self.layer.root().path().display();
            return Err(Error::failed(format!("the FUSE server for {root} stopped while the attempt was running"))
                .with_hint("run the command again; OVERLAY_RUN_LOG=debug shows more"));
        }
        Ok(())
    }

    /// Prefetches directories during bursts of lookups, until the result is dropped. `root` is the root of the mount.
    pub fn prefetch(&self, root: OwnedFd) -> PrefetchGuard {
        self.prefetcher.begin(root)
    }

    /// Call this before the mount is ended or parked, since the prefetcher's helpers hold it until they have exited.
    pub fn wait_for_helpers(&self) {
        self.prefetcher.wait_for_helpers();
    }

    /// Makes the kernel drop the cache entries that a return to a savepoint made stale.
    pub fn invalidate(&self, stale: &[Stale]) {
        self.invalidator.invalidate(stale);
    }

    pub fn gate(&self) -> &Arc<Gate> {
        &self.gate
    }

    /// Waits briefly for the kernel's queue of requests to empty. On some kernels `syncfs` only queues the writes.
    pub fn wait_until_idle(&self) {
        let started = Instant::now();
        while has_requests(&self.device) && started.elapsed() < MAX_WAIT_FOR_IDLE {
            std::thread::sleep(MAX_WAIT_FOR_IDLE / 100);
        }
    }

    /// Makes every external edit so far visible in the mount.
    pub fn catch_up(&self) {
        self.invalidator.catch_up();
    }

    /// Another descriptor of its inotify instance, if it has one.
    pub fn inotify(&self) -> Option<OwnedFd> {
        self.invalidator.watches()?.as_fd().try_clone_to_owned().ok()
    }

    /// Joins them all. Closing an inotify instance is a long wait, so those waits overlap.
    pub fn join_all(mut servers: Vec<Self>) {
        servers.sort_by_key(|server| server.invalidator.watches().is_some());
        let last = servers.pop();
        std::thread::scope(|scope| {
            for server in servers {
                if server.invalidator.watches().is_none() {
                    server.join();
                } else {
                    server.invalidator.stop();
                    let _deferred = DeferredSignals::new();
                    let _ = std::thread::Builder::new().name("fuse-end".into()).spawn_scoped(scope, || server.join());
                }
            }
            last.into_iter().for_each(Self::join);
        });
    }

    /// Waits for the threads, once the mount is gone.
    pub fn join(self) {
        self.invalidator.stop();
        if !matches!(self.session.join(), Ok(Ok(()))) {
            tracing::debug!("the FUSE session ended with an error");
        }
    }
}
