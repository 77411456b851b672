//! Busy-polls `/dev/fuse` during a burst of requests, to save a wake-up on each.
//!
//! Most of a round trip is spent waking a sleeping core. So while a single client thread keeps the mount busy, one
//! server thread polls the device briefly after each request instead of sleeping. The other server threads park, because
//! each request would wake them if they were reading the device.
//!
//! A thread that is blocked in `read` cannot be told to park. So each thread parks after its next request, and the last
//! one that is left polls.
//!
//! With several busy clients no core is idle, and with none there is nothing to poll for. In both cases every thread
//! sleeps as usual.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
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
    threads: usize,
    client: AtomicU32,
    /// How many more requests must come from `client` before polling starts.
    wait_for: AtomicU32,
    credit: AtomicU32,
    /// How many threads are neither serving a request nor parked.
    available: AtomicUsize,
    parked: Mutex<()>,
    unpark: Condvar,
}

/// A guard for one request. It is dropped after the reply, and then polls for the next request if that is worthwhile.
pub struct PollOnDrop<'a> {
    poller: &'a BusyPoller,
    may_park: bool,
}

/// What a thread does between one request and reading the next.
#[derive(Debug, PartialEq, Eq)]
enum Interlude {
    None,
    Poll,
    Park,
}

impl BusyPoller {
    pub fn new(device: Option<OwnedFd>, threads: usize) -> Self {
        let (client, parked, unpark) = Default::default();
        let (wait_for, credit) = (STREAK.into(), (2 * MISS_COST).into());
        Self { device, threads, client, wait_for, credit, available: threads.into(), parked, unpark }
    }

    /// Records a request from `pid`, which is 0 for the kernel's own. It sends many writes at once, so a thread does not
    /// park after one of those.
    pub fn begin_request(&self, pid: u32) -> PollOnDrop<'_> {
        if pid != 0 && self.client.swap(pid, Relaxed) != pid {
            self.back_off(STREAK);
        }
        self.available.fetch_sub(1, Relaxed);
        PollOnDrop { poller: self, may_park: pid != 0 }
    }

    /// Whether every thread is available.
    pub fn is_idle(&self) -> bool {
        self.available.load(Relaxed) == self.threads
    }

    fn back_off(&self, requests: u32) {
        self.wait_for.fetch_max(requests, Relaxed);
        self.unpark.notify_all();
    }

    /// Counts the thread as available again, unless it is to park.
    fn end_request(&self, may_park: bool) -> Interlude {
        let is_due = self.wait_for.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err();
        if is_due && self.device.is_some() {
            if self.available.compare_exchange(0, 1, Relaxed, Relaxed).is_ok() {
                return Interlude::Poll;
            }
            if may_park {
                return Interlude::Park;
            }
        }
        self.available.fetch_add(1, Relaxed);
        Interlude::None
    }

    fn park(&self) {
        self.unpark.wait_for(&mut self.parked.lock(), MAX_PARK);
        self.available.fetch_add(1, Relaxed);
    }

    fn poll_device(&self) {
        let Some(device) = &self.device else { return };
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
        match self.poller.end_request(self.may_park) {
            Interlude::None => {}
            Interlude::Poll => self.poller.poll_device(),
            Interlude::Park => self.poller.park(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLIENT: u32 = 7;

    /// A poller for `threads` threads, whose client has sent enough requests for polling to start.
    fn in_a_burst(threads: usize, has_device: bool) -> BusyPoller {
        let device = has_device.then(|| std::fs::File::open("/dev/null").unwrap().into());
        let poller = BusyPoller::new(device, threads);
        for _ in 0..STREAK {
            assert_eq!(serve(&poller, CLIENT), Interlude::None);
        }
        poller
    }

    fn serve(poller: &BusyPoller, pid: u32) -> Interlude {
        let request = std::mem::ManuallyDrop::new(poller.begin_request(pid));
        poller.end_request(request.may_park)
    }

    #[test]
    fn threads_park_until_one_is_left_to_poll() {
        let poller = in_a_burst(3, true);
        let expected = [Interlude::Park, Interlude::Park, Interlude::Poll, Interlude::Poll];
        assert_eq!([CLIENT; 4].map(|pid| serve(&poller, pid)), expected);
        poller.park();
        assert_eq!([CLIENT; 2].map(|pid| serve(&poller, pid)), [Interlude::Park, Interlude::Poll]);
    }

    #[test]
    fn a_thread_does_not_park_while_the_other_is_busy() {
        let poller = in_a_burst(2, true);
        let _slow = poller.begin_request(0);
        assert_eq!(serve(&poller, CLIENT), Interlude::Poll);
    }

    #[test]
    fn a_request_from_the_kernel_parks_no_thread_and_does_not_end_the_burst() {
        let poller = in_a_burst(2, true);
        assert_eq!([0, CLIENT, 0].map(|pid| serve(&poller, pid)), [Interlude::None, Interlude::Park, Interlude::Poll]);
    }

    #[test]
    fn no_thread_parks_or_polls_for_a_second_client_or_on_one_core() {
        assert_eq!(serve(&in_a_burst(2, true), CLIENT + 1), Interlude::None);
        assert_eq!(serve(&in_a_burst(2, false), CLIENT), Interlude::None);
    }
}
