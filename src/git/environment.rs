//! The environment in which git runs, in a step or for us.

use std::collections::BTreeMap;
use std::ffi::OsString;

use super::Layout;

/// A whole environment.
pub type Variables = BTreeMap<OsString, OsString>;

/// How git is to behave.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conduct {
    /// Leave the variables that say which repository to act on.
    pub keep_git_env: bool,
    pub allow_prompts: bool,
    /// Whether it runs in an attempt's mount.
    pub inside_attempt: bool,
}

impl Conduct {
    /// Must come after every other source of environment.
    pub fn apply(self, variables: &mut Variables, _layout: &Layout) {
        if !self.allow_prompts {
            variables.insert("GIT_TERMINAL_PROMPT".into(), "0".into());
        }
    }
}
