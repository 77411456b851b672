//! Points between steps to which an attempt can return.

use super::Attempt;
use super::mount::Marks;
use crate::error::{Error, Result};

/// An attempt's state between two steps.
///
/// It is good for any number of returns, until the attempt returns to an earlier one or makes a git commit.
#[derive(Clone, Debug)]
pub struct Savepoint {
    marks: Marks,
    steps: usize,
}

impl Attempt {
    /// Notes the state that the steps so far have left. It costs nothing until a later step changes something.
    pub fn savepoint(&mut self) -> Result<Savepoint> {
        Ok(Savepoint { marks: self.mount()?.mark(), steps: self.work.history.steps.len() })
    }

    /// Discards what the steps since `savepoint` wrote. The mount stays, and so does what the kernel has cached of
    /// everything else.
    pub fn return_to(&mut self, savepoint: &Savepoint) -> Result<()> {
        let Some(mounted) = self.mounted.as_mut().filter(|mounted| mounted.has(&savepoint.marks)) else {
            return Err(Error::usage("the savepoint is void, or belongs to another attempt")
                .with_hint("a return to an earlier savepoint, or a git commit, voids it"));
        };
        (self.work_is_behind, self.is_saved) = (true, false);
        mounted.return_to(&savepoint.marks)?;
        self.work.history.steps.iter_mut().skip(savepoint.steps).for_each(|step| step.rolled_back = true);
        Ok(())
    }
}
