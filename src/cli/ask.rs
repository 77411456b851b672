//! `--on-success ask`: show the changes, and let a person choose. Whenever there is no answer, the attempt is kept.

use std::io::{self, IsTerminal};

use overlay_run::{Attempt, CommitOptions, Control, Ending};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::output::{BOLD, Failure, count, headline, say};
use super::patch;
use super::summary::{self, Detail};

pub fn choose(attempt: &mut Attempt, control: &Control, commit: CommitOptions) -> Ending {
    if !io::stdin().is_terminal() || !io::stderr().is_terminal() {
        return Ending::Keep;
    }
    let Ok(report) = attempt.status() else { return Ending::Keep };
    say(&headline(&format!("passed, with {}.", count(report.changes.len(), "change"))));
    say(&summary::body(&report, Detail::Folded));
    // What was typed while the steps ran is no answer to this.
    let _ = rustix::termios::tcflush(io::stdin(), rustix::termios::QueueSelector::IFlush);
    loop {
        say(&format!("{BOLD}[c]ommit, [d]iff, [k]eep or [r]oll back?{BOLD:#} "));
        match answer(control).as_deref().map(str::trim) {
            Some("c" | "commit") => return Ending::Commit(commit),
            Some("d" | "diff") => {
                _ = attempt.diff(&[]).map_err(Failure::from).and_then(patch::show).map_err(Failure::announce)
            }
            Some("k" | "keep") => return Ending::Keep,
            Some("r" | "roll back" | "rollback") => return Ending::RollBack,
            Some(_) => {}
            None => {
                say("\n");
                return Ending::Keep;
            }
        }
    }
}

/// A line in lower case; `None` at the end of input, or after a signal.
fn answer(control: &Control) -> Option<String> {
    let (stdin, glance) = (io::stdin(), Timespec { tv_sec: 0, tv_nsec: 100_000_000 });
    while control.received().is_none() {
        if rustix::event::poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&glance)) == Ok(1) {
            // A terminal gives one line to each read.
            let mut line = [0; 4096];
            let length = rustix::io::read(&stdin, &mut line).ok().filter(|&length| length > 0)?;
            return Some(String::from_utf8_lossy(&line[..length]).to_lowercase());
        }
    }
    None
}
