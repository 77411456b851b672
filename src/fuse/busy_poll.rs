//! Staying awake for a program that sends one request right after another.
//!
//! Most of a round trip is the waking of a sleeping core. So while one thread keeps the mount busy, the server thread
//! that answered it watches the device for a moment instead of sleeping, and the others stay out of the kernel's queue
//! of readers, where each request would wake them. With several busy clients no core is idle, and with none there is
//! nothing to watch for, so in both cases every thread sleeps as usual.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags, Timespec};

/// How many requests in a row must come from one thread.
const STREAK: u32 = 32;
/// How long to watch for the next.
const WATCH: Duration = Duration::from_micros(150);
/// A watch that pays earns one credit, up to this many. One that does not costs [`MISS`].
const MOST_CREDIT: u32 = 64;
const MISS: u32 = 4;
/// With no credit left, this many requests pass before the next try.
const REST: u32 = 512;
/// The longest that a second client can go unserved behind a slow request.
const ASIDE: Duration = Duration::from_millis(4);

pub struct Pace {
    /// `None` with a single core, on which watching would only hold the client up.
    device: Option<OwnedFd>,
    client: AtomicU32,
    /// How many more requests must come from `client` before a watch.
    wait_for: AtomicU32,
    credit: AtomicU32,
    is_watching: AtomicBool,
    aside: Mutex<()>,
    called_back: Condvar,
}

/// One request. Dropped after its reply, it waits for the next if that is worth while.
pub struct Turn<'a>(&'a Pace);

impl Pace {
    pub fn new(device: Option<OwnedFd>) -> Self {
        let (client, is_watching, aside, called_back) = Default::default();
        Self { device, client, wait_for: STREAK.into(), credit: (2 * MISS).into(), is_watching, aside, called_back }
    }

    /// `pid` is 0 where the kernel writes on a client's behalf.
    pub fn turn(&self, pid: u32) -> Turn<'_> {
        if pid != 0 && self.client.swap(pid, Relaxed) != pid {
            self.stand_down(STREAK);
        }
        Turn(self)
    }

    fn stand_down(&self, requests: u32) {
        self.wait_for.fetch_max(requests, Relaxed);
        self.called_back.notify_all();
    }

    fn watch(&self, device: &OwnedFd) {
        let started = Instant::now();
        let has_paid = loop {
            if rustix::event::poll(&mut [PollFd::new(device, PollFlags::IN)], Some(&Timespec::default())) != Ok(0) {
                break true;
            }
            if started.elapsed() > WATCH {
                break false;
            }
        };
        let credit = self.credit.load(Relaxed);
        match if has_paid { Some(MOST_CREDIT.min(credit + 1)) } else { credit.checked_sub(MISS) } {
            Some(credit) => self.credit.store(credit, Relaxed),
            None => {
                self.credit.store(MISS, Relaxed);
                self.stand_down(REST);
            }
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let pace = self.0;
        let is_due = pace.wait_for.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err();
        let Some(device) = pace.device.as_ref().filter(|_| is_due) else { return };
        if pace.is_watching.swap(true, Relaxed) {
            pace.called_back.wait_for(&mut pace.aside.lock(), ASIDE);
        } else {
            pace.watch(device);
            pace.is_watching.store(false, Relaxed);
        }
    }
}
