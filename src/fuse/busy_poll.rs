//! Busy-polls `/dev/fuse` during a burst of requests, to save a wake-up on each.
//!
//! Most of a round trip is spent waking a sleeping core. So while a single client thread keeps the mount busy, the
//! server thread that answered it polls the device briefly instead of sleeping. The other server threads park, because
//! each request would wake them if they were reading the device.
//!
//! With several busy clients no core is idle, and with none there is nothing to poll for. In both cases every thread
//! sleeps as usual.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags, Timespec};

/// Polling starts after this many consecutive requests from one thread.
const STREAK: u32 = 32;
/// How long to poll for the next request.
const POLL_FOR: Duration = Duration::from_micros(150);
/// A poll that finds a request earns one credit, up to this many. A poll that times out costs [`MISS_COST`].
const MAX_CREDIT: u32 = 64;
const MISS_COST: u32 = 4;
/// When the credit runs out, polling stops for this many requests.
const BACKOFF: u32 = 512;
/// How long a thread stays parked. This bounds how long a second client waits behind a slow request.
const MAX_PARK: Duration = Duration::from_millis(4);

pub struct BusyPoller {
    /// `None` on a single core, where polling would only delay the client.
    device: Option<OwnedFd>,
    client: AtomicU32,
    /// How many more requests must come from `client` before polling starts.
    wait_for: AtomicU32,
    credit: AtomicU32,
    is_polling: AtomicBool,
    parked: Mutex<()>,
    unpark: Condvar,
}

/// A guard for one request. It is dropped after the reply, and then polls for the next request if that is worthwhile.
pub struct PollOnDrop<'a>(&'a BusyPoller);

impl BusyPoller {
    pub fn new(device: Option<OwnedFd>) -> Self {
        let (client, is_polling, parked, unpark) = Default::default();
        Self { device, client, wait_for: STREAK.into(), credit: (2 * MISS_COST).into(), is_polling, parked, unpark }
    }

    /// Records a request from `pid`, which is 0 when the kernel writes on a client's behalf.
    pub fn begin_request(&self, pid: u32) -> PollOnDrop<'_> {
        if pid != 0 && self.client.swap(pid, Relaxed) != pid {
            self.back_off(STREAK);
        }
        PollOnDrop(self)
    }

    fn back_off(&self, requests: u32) {
        self.wait_for.fetch_max(requests, Relaxed);
        self.unpark.notify_all();
    }

    fn poll_device(&self, device: &OwnedFd) {
        let started = Instant::now();
        let is_hit = loop {
            if rustix::event::poll(&mut [PollFd::new(device, PollFlags::IN)], Some(&Timespec::default())) != Ok(0) {
                break true;
            }
            if started.elapsed() > POLL_FOR {
                break false;
            }
        };
        let credit = self.credit.load(Relaxed);
        match if is_hit { Some(MAX_CREDIT.min(credit + 1)) } else { credit.checked_sub(MISS_COST) } {
            Some(credit) => self.credit.store(credit, Relaxed),
            None => {
                self.credit.store(MISS_COST, Relaxed);
                self.back_off(BACKOFF);
            }
        }
    }
}

impl Drop for PollOnDrop<'_> {
    fn drop(&mut self) {
        let poller = self.0;
        let is_due = poller.wait_for.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err();
        let Some(device) = poller.device.as_ref().filter(|_| is_due) else { return };
        if poller.is_polling.swap(true, Relaxed) {
            poller.unpark.wait_for(&mut poller.parked.lock(), MAX_PARK);
        } else {
            poller.poll_device(device);
            poller.is_polling.store(false, Relaxed);
        }
    }
}
