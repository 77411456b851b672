//! Asks a question on the terminal.

use std::io;

use overlay_run::Control;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::output::say;

/// The answer, trimmed and in lower case. `None` at the end of input, or after a signal.
pub fn ask(question: &str, control: &Control) -> Option<String> {
    say(question);
    let answer = read_line(control);
    if answer.is_none() {
        say("\n");
    }
    answer
}

fn read_line(control: &Control) -> Option<String> {
    let (stdin, glance) = (io::stdin(), Timespec { tv_sec: 0, tv_nsec: 100_000_000 });
    while control.received().is_none() {
        if rustix::event::poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&glance)) == Ok(1) {
            // A terminal gives one line to each read.
            let mut line = [0; 4096];
            let length = rustix::io::read(&stdin, &mut line).ok().filter(|&length| length > 0)?;
            return Some(String::from_utf8_lossy(&line[..length]).trim().to_lowercase());
        }
    }
    None
}
