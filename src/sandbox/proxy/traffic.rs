//! Counts the connections that steps asked for.

use parking_lot::Mutex;

use crate::report::Traffic;

#[derive(Default)]
pub struct TrafficLog(Mutex<Vec<Traffic>>);

impl TrafficLog {
    pub(super) fn count(&self, traffic: Traffic) {
        traffic.add_to(&mut self.0.lock());
    }

    /// Moves the counts since the last call to `totals`, and returns them.
    pub fn drain_into(&self, totals: &mut Vec<Traffic>) -> Vec<Traffic> {
        let new = std::mem::take(&mut *self.0.lock());
        new.iter().for_each(|traffic| traffic.clone().add_to(totals));
        new
    }
}
