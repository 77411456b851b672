//! `--on-success ask`: show the changes, and let a person choose. Whenever there is no answer, the attempt is kept.

use std::io;

use overlay_run::{Attempt, CommitOptions, Control, Ending};

use super::output::{BOLD, Failure, count, headline, say};
use super::summary::{self, Detail};
use super::{patch, pick, prompt};

pub fn choose(attempt: &mut Attempt, control: &Control, commit: CommitOptions) -> Ending {
    if pick::check_has_terminal().is_err() {
        return Ending::Keep;
    }
    let Ok(report) = attempt.status() else { return Ending::Keep };
    say(&headline(&format!("passed, with {}.", count(report.changes.len(), "change"))));
    say(&summary::body(&report, Detail::Folded));
    // What was typed while the steps ran is no answer to this.
    let _ = rustix::termios::tcflush(io::stdin(), rustix::termios::QueueSelector::IFlush);
    loop {
        let question = format!("{BOLD}[c]ommit, [p]ick hunks, [d]iff, [k]eep or [r]oll back?{BOLD:#} ");
        match prompt::ask(&question, control).as_deref() {
            Some("c" | "commit") => return Ending::Commit(commit),
            Some("p" | "pick" | "patch") => {
                if let Ok(Some(part)) =
                    pick::choose(attempt, control, commit.clone()).map_err(|error| Failure::from(error).announce())
                {
                    return Ending::Commit(part);
                }
            }
            Some("d" | "diff") => {
                _ = attempt.diff(&[]).map_err(Failure::from).and_then(patch::show).map_err(Failure::announce)
            }
            Some("k" | "keep") | None => return Ending::Keep,
            Some("r" | "roll back" | "rollback") => return Ending::RollBack,
            Some(_) => {}
        }
    }
}
