//! The environment variables of a step.

use std::ffi::OsString;

use super::tree::Tree;
use crate::git::{EnvPolicy, Variables};
use crate::runner::{ATTEMPT_VARIABLE, FAILURE_LOG, pnpm};
use crate::sandbox::Sandbox;
use crate::socket::SOCKET_VARIABLE;

pub struct StepEnvironment<'a> {
    pub tree: &'a Tree,
    pub attempt: &'a str,
    pub try_number: u32,
    pub sandbox: Option<&'a Sandbox>,
    pub keep_git_env: bool,
    pub allow_prompts: bool,
}

impl StepEnvironment<'_> {
    /// This process's environment as the command `argv` gets it, with the variables in `extra`.
    pub fn of(&self, argv: &[OsString], extra: Vec<(OsString, OsString)>) -> Vec<(OsString, OsString)> {
        let Self { tree, attempt, try_number, sandbox, keep_git_env, allow_prompts } = *self;
        let ours = [(ATTEMPT_VARIABLE, attempt), ("OVERLAY_RUN_TRY", &try_number.to_string())];
        let inherited = sandbox.map_or_else(|| std::env::vars_os().collect(), Sandbox::variables);
        // Those of an enclosing attempt would be mistaken for this one's.
        let inherited = inherited.into_iter().filter(|(name, _)| name != FAILURE_LOG && name != SOCKET_VARIABLE);
        let all = inherited.chain(ours.map(|(name, value)| (name.into(), value.into()))).chain(extra);
        let mut variables = Variables::from_iter(all);
        pnpm::pin_store(tree.path(), &tree.start, argv, sandbox.is_some(), &mut variables);
        EnvPolicy { keep_git_env, allow_prompts, inside_attempt: true }.apply(&mut variables);
        variables.into_iter().collect()
    }
}
