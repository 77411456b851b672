//! `restore`: bring a discarded attempt back from the trash.

use overlay_run::RestoreOptions;

use crate::cli::context::Global;
use crate::cli::output::{self, Failure, hint_line};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The latest discarded attempt of this name, or `NAME~N` as `log --all` shows it
    name: String,
    /// Keep it under this name instead
    #[arg(long = "as", value_name = "NEW")]
    new_name: Option<String>,
}

pub fn run(global: &Global, args: Args) -> Result<i32, Failure> {
    let mut options = RestoreOptions::default();
    options.new_name = args.new_name;
    let name = global.open_tree()?.restore(&args.name, &options)?;
    global.tell(&format!("restored {}, which is kept as {name}. The tree is untouched.", args.name));
    if !global.quiet {
        output::say(&hint_line(Some(&format!("see `overlay-run diff {name}`, then `commit {name}`"))));
    }
    Ok(0)
}
