//! The top of the command line.

use std::path::PathBuf;

use super::run::RunArgs;

/// Run a command in a copy-on-write overlay of the working tree.
///
/// If the command exits 0, all its changes land in the tree. Otherwise the tree stays exactly as it was, untracked and
/// ignored files included.
#[derive(Debug, clap::Parser)]
#[command(name = "overlay-run", version, arg_required_else_help = true)]
pub struct Args {
    #[command(flatten)]
    pub run: RunArgs,
    #[command(flatten)]
    pub global: Global,
}

/// Options that every verb takes.
#[derive(Debug, clap::Args)]
pub struct Global {
    /// The tree [default: the git work tree around the current directory, else that directory]
    #[arg(long, value_name = "DIR", global = true)]
    pub tree: Option<PathBuf>,
    /// Say nothing unless something goes wrong
    #[arg(short, long, global = true, overrides_with = "verbose")]
    pub quiet: bool,
    /// List every change, the steps and the mount's request counts
    #[arg(short, long, global = true)]
    pub verbose: bool,
}
