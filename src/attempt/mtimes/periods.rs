//! The periods during which an attempt was running.
//!
//! An mtime within them came from the clock. Any other was set explicitly, as by `touch -d`, `cp -p` or `tar`.

use std::collections::BTreeSet;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::change::{ChangeSet, RelPath};
use crate::report::StepRecord;
use crate::sys::stat::Time;

/// Beyond this many, the two earliest periods count as one.
const MAX_PERIODS: usize = 32;

/// Stored as a list of starts and ends. The period of this process begins when it is made or loaded.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "Vec<(Time, Time)>", into = "Vec<(Time, Time)>")]
pub struct Periods {
    earlier: Vec<(Time, Time)>,
    began: Time,
    /// The tree's files that were opened outside after this process's steps had replaced them.
    pub read_outside: BTreeSet<RelPath>,
}

impl Periods {
    /// Estimates the period of an attempt that an earlier release kept without one. Its earliest possible start is
    /// the time of its first change, less the time that all its steps took.
    pub fn estimate_if_missing(&mut self, changes: &ChangeSet, steps: &[StepRecord]) {
        if self.earlier.is_empty() {
            let first = changes.roots.iter().flat_map(|root| root.before.values()).map(|base| base.since).min();
            let took = steps.iter().fold(1, |sum: i64, step| sum.saturating_add(step.seconds.ceil() as i64));
            let seconds = first.unwrap_or(self.began).seconds.saturating_sub(took);
            self.earlier.push((Time { seconds, nanos: 0 }, self.began));
        }
    }

    /// Has the last of the stored periods end no earlier than `time`.
    pub fn extend_last(&mut self, time: Time) {
        self.earlier.last_mut().into_iter().for_each(|(_, end)| *end = time.max(*end));
    }

    pub fn was_kept(&self) -> bool {
        !self.earlier.is_empty()
    }

    pub fn contain(&self, time: Time) -> bool {
        (self.began <= time && time <= Time::now())
            || self.earlier.iter().any(|(start, end)| (start..=end).contains(&&time))
    }
}

impl Default for Periods {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl From<Vec<(Time, Time)>> for Periods {
    fn from(earlier: Vec<(Time, Time)>) -> Self {
        Self { earlier, began: coarse_now(), read_outside: BTreeSet::new() }
    }
}

impl From<Periods> for Vec<(Time, Time)> {
    fn from(Periods { mut earlier, began, .. }: Periods) -> Self {
        earlier.push((began, Time::now()));
        if earlier.len() > MAX_PERIODS {
            earlier[0].1 = earlier.remove(1).1;
        }
        earlier
    }
}

/// The clock by which the kernel stamps files. It is up to a few milliseconds behind.
pub fn coarse_now() -> Time {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    Time { seconds: now.tv_sec, nanos: now.tv_nsec as u32 }
}
