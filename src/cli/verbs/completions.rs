//! `completions`: print a shell's completion script.

use std::io::Write;

use clap::Command;
use clap_complete::Shell;

use crate::cli::output::{self, Failure};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The shell to complete for
    shell: Shell,
}

pub fn run(mut command: Command, args: &Args) -> Result<i32, Failure> {
    // The generator panics if a write fails, so it writes to a buffer.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, env!("CARGO_BIN_NAME"), &mut script);
    // For bash it spells the hyphen in our name in two ways, so that no verb's options would be found.
    let script = String::from_utf8_lossy(&script).replace("overlay__subcmd__run", "overlay__run");
    output::printed(std::io::stdout().write_all(script.as_bytes()))
}
