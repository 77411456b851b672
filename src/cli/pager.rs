//! Sends what a person reads through their git pager.

use std::io::{self, IsTerminal, Write};
use std::process::{Command, Stdio};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use overlay_run::Tree;

use super::output::Failure;

/// Calls `write` with the pager's input if stdout is a terminal, and otherwise with stdout.
pub fn page(tree: &Tree, write: impl FnOnce(&mut dyn Write) -> Result<i32, Failure>) -> Result<i32, Failure> {
    let Some(pager) = io::stdout().is_terminal().then(|| tree.git_pager()).flatten() else {
        return write(&mut io::stdout().lock());
    };
    let failed =
        |why: String| Failure::new(format!("the pager `{}` {why}", pager.display()), "GIT_PAGER=cat does without one");
    // As git sets them: leave at once if it all fits, show colours, and keep the screen.
    let defaults = [("LESS", "FRX"), ("LV", "-c")].into_iter().filter(|(name, _)| std::env::var_os(name).is_none());
    let spawned = Command::new("sh").arg("-c").arg(&pager).envs(defaults).stdin(Stdio::piped()).spawn();
    let mut child = spawned.map_err(|error| failed(format!("cannot start: {error}")))?;
    // Ctrl-C is for the pager. If this process ended first, the shell and the pager would both read the terminal.
    let mask = SigSet::from(Signal::SIGINT).thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let written = child.stdin.take().map_or(Ok(0), |mut input| write(&mut input));
    let status = child.wait().ok().and_then(|status| status.code());
    let _ = mask.and_then(|mask| mask.thread_set_mask());
    if matches!(status, Some(126 | 127)) { Err(failed("cannot be run".into())) } else { written }
}
