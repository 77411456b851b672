//! Publishing an attempt through git.

use super::{Attempt, Report};
use crate::error::{Error, Result};

impl Attempt {
    pub(super) fn record(&mut self, _message: &str, _allow_git_config: bool) -> Result<()> {
        Err(Error::usage("git commits are not available"))
    }

    pub(super) fn plan_push(&self) {}

    pub(super) fn push(&self, (): (), _report: &mut Report) -> Result<()> {
        Err(Error::usage("pushing is not available"))
    }
}
