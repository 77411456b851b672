//! Detects a burst of lookups, which means that a program is asking for many files one by one. Lookups are called
//! *dense* during a burst.

use std::time::{Duration, Instant};

/// A burst starts with this many lookups within [`WINDOW`]. It ends when a whole window passes with none.
const DENSE: u32 = 100;
const WINDOW: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct LookupRate {
    window_start: Option<Instant>,
    in_window: u32,
    latest: Option<Instant>,
    is_dense: bool,
}

impl LookupRate {
    /// Counts a lookup, and says whether they are dense.
    pub fn count(&mut self, now: Instant) -> bool {
        if self.has_paused(now) {
            *self = Self::default();
        }
        if self.window_start.is_none_or(|start| now - start > WINDOW) {
            (self.window_start, self.in_window) = (Some(now), 0);
        }
        self.latest = Some(now);
        self.in_window += 1;
        self.is_dense |= self.in_window >= DENSE;
        self.is_dense
    }

    pub fn is_dense(&self, now: Instant) -> bool {
        self.is_dense && !self.has_paused(now)
    }

    fn has_paused(&self, now: Instant) -> bool {
        self.latest.is_none_or(|latest| now - latest >= WINDOW)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts `lookups` that are `gap` apart, and returns how many were found dense.
    fn count(rate: &mut LookupRate, clock: &mut Instant, lookups: u32, gap: Duration) -> u32 {
        let mut one = || {
            *clock += gap;
            u32::from(rate.count(*clock))
        };
        (0..lookups).map(|_| one()).sum()
    }

    #[test]
    fn lookups_are_dense_from_a_burst_until_a_pause() {
        let (mut rate, mut clock) = (LookupRate::default(), Instant::now());
        assert_eq!(count(&mut rate, &mut clock, DENSE, WINDOW / 1000), 1);
        assert_eq!(count(&mut rate, &mut clock, 20, WINDOW / 2), 20);
        assert!(rate.is_dense(clock + WINDOW / 2) && !rate.is_dense(clock + WINDOW));
        clock += WINDOW;
        assert_eq!(count(&mut rate, &mut clock, DENSE - 1, WINDOW / 1000), 0);
    }

    #[test]
    fn any_number_of_slow_lookups_is_sparse() {
        assert_eq!(count(&mut LookupRate::default(), &mut Instant::now(), 100 * DENSE, WINDOW / DENSE * 2), 0);
    }
}
