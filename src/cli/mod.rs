//! Arguments in; text, JSON and an exit status out. Built on the library's public API alone.

mod args;
mod output;
mod run;
mod summary;
mod values;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use overlay_run::{Tree, TreeOptions};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use self::args::{Args, Global};
use self::output::Failure;

pub fn main() -> ExitCode {
    let args = Args::parse();
    let status = start_tracing().and_then(|()| run::run(&args.global, args.run)).unwrap_or_else(Failure::announce);
    ExitCode::from(status as u8)
}

fn start_tracing() -> Result<(), Failure> {
    let Some(filter) = std::env::var_os("OVERLAY_RUN_LOG").filter(|filter| !filter.is_empty()) else { return Ok(()) };
    let filter: Targets = filter.to_string_lossy().parse().map_err(|cause| {
        Failure::usage(format!("OVERLAY_RUN_LOG is not a filter: {cause}"), "try `debug` or `overlay_run::fuse=trace`")
    })?;
    tracing_subscriber::registry()
        .with(tracing_subscriber::fmt::layer().with_writer(std::io::stderr))
        .with(filter)
        .init();
    Ok(())
}

impl Global {
    fn find_tree(&self) -> overlay_run::Result<Tree> {
        let mut options = TreeOptions::default();
        options.tree.clone_from(&self.tree);
        Tree::find(".", &options)
    }

    /// The best name for the tree where it could not be found.
    fn intended_tree(&self) -> PathBuf {
        std::path::absolute(self.tree.clone().unwrap_or_else(|| ".".into())).unwrap_or_default()
    }
}
