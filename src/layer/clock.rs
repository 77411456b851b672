//! The clock that gives the layer its timestamps.

use parking_lot::Mutex;

use crate::sys::stat::Time;

/// Gives the time for new timestamps.
///
/// The kernel stamps written files from its coarse clock, and build tools compare those stamps with the layer's. So
/// this clock reads the coarse clock too, and is never behind a stamp that the kernel has given.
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
