//! Tells from a command line whether it starts a shell that reads its commands from stdin.
//!
//! This is a heuristic. A false positive means that the step's output is not captured. A false negative means that the
//! shell has no job control.

use std::ffi::{OsStr, OsString};

const SHELLS: [&str; 9] = ["sh", "ash", "bash", "dash", "fish", "ksh", "mksh", "tcsh", "zsh"];

/// True for `bash`, `env A=1 bash`, `timeout 60 bash -i` and `sh -c 'cd src && exec bash'`.
pub fn is_started_by(argv: &[OsString]) -> bool {
    let line = argv.join(OsStr::new(" "));
    line.to_string_lossy().split([';', '&', '\n']).any(|command| {
        let mut words = command.split_whitespace().rev().peekable();
        let options = Vec::from_iter(std::iter::from_fn(|| words.next_if(|word| is_option(word))));
        let is_shell = words.next().and_then(|word| word.rsplit('/').next()).is_some_and(|name| SHELLS.contains(&name));
        let is_program = words.next().is_none_or(|word| ["exec", "env", "-c"].contains(&word) || word.contains('='));
        is_shell && (is_program || options.contains(&"-i"))
    })
}

/// Any option but the one that gives the shell a command.
fn is_option(word: &str) -> bool {
    match word.strip_prefix("--") {
        Some(long) => !long.starts_with("command"),
        None => word.starts_with('-') && !word.contains('c'),
    }
}
