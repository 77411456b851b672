//! The clock that gives the layer its timestamps.

use parking_lot::Mutex;

use crate::sys::stat::Time;

/// The time for new timestamps. The kernel stamps written files from its coarse clock, and build tools compare those
/// stamps with ours, so this is never ahead of that clock nor behind a stamp that it gave.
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
