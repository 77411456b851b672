//! Points between steps to which an attempt can return.

use super::work::RunHistory;
use super::{Attempt, mtimes};
use crate::error::{Error, Result};
use crate::mount::Marks;

/// An attempt's state between two steps.
///
/// An attempt can return to it any number of times. It becomes invalid when the attempt returns to an earlier
/// savepoint, or makes a git commit.
#[derive(Clone, Debug)]
pub struct Savepoint {
    marks: Marks,
    steps: usize,
}

impl Attempt {
    /// Records the state after the steps so far. This costs nothing until a later step changes something.
    pub fn savepoint(&mut self) -> Result<Savepoint> {
        Ok(Savepoint { marks: self.mount()?.mark(), steps: self.work.history.steps.len() })
    }

    /// Discards what the steps since `savepoint` wrote, and forgets what they read. A file whose bytes this changes
    /// gets a new mtime, so that build tools notice.
    pub fn return_to(&mut self, savepoint: &Savepoint) -> Result<()> {
        let Some(mounted) = self.mounted.as_mut().filter(|mounted| mounted.has(&savepoint.marks)) else {
            return Err(Error::usage("the savepoint is void, or belongs to another attempt")
                .with_hint("a return to an earlier savepoint, or a git commit, voids it"));
        };
        (self.work_is_stale, self.is_saved) = (true, false);
        mounted.return_to(&savepoint.marks)?;
        if let Some(mount) = mounted.of_tree() {
            let RunHistory { periods, steps, .. } = &self.work.history;
            let has_steps = steps.iter().take(savepoint.steps).any(|step| !step.rolled_back);
            mtimes::after_return(&self.tree, periods, mount, has_steps);
        }
        self.work.history.steps.iter_mut().skip(savepoint.steps).for_each(|step| step.rolled_back = true);
        self.log_steps()
    }
}
