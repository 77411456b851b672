//! `man`: write the man pages.

use std::path::PathBuf;

use clap::Command;

use crate::cli::context::Global;
use crate::cli::output::{self, Failure};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Where to write them, such as ~/.local/share/man/man1
    dir: PathBuf,
}

pub fn run(command: Command, global: &Global, Args { dir }: &Args) -> Result<i32, Failure> {
    let written = std::fs::create_dir_all(dir).and_then(|()| clap_mangen::generate_to(command, dir));
    written.map_err(|cause| {
        let message = format!("cannot write the man pages to {}: {cause}", dir.display());
        Failure::new(message, "name a directory that you may write to")
    })?;
    global.tell(&format!("wrote the man pages to {}.", output::path(dir)));
    Ok(0)
}
