//! `list`: the kept, live and running attempts.

use anstyle::Style;

use crate::cli::context::Global;
use crate::cli::output::{self, BOLD, DIM, Failure, YELLOW, count, table};
use crate::cli::values;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// With --json, also list the running attempts that have not been kept yet
    #[arg(long)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let tree = global.open_tree()?;
    let kept = if args.all || !args.json { tree.attempts()? } else { tree.kept()? };
    if args.json {
        return output::print_json(&kept);
    }
    if kept.is_empty() {
        global.tell("this tree has no kept attempt.");
    }
    let rows = kept.into_iter().map(|kept| {
        vec![
            (BOLD, kept.name),
            (Style::new(), values::age(kept.kept_at)),
            (Style::new(), values::bytes(kept.bytes)),
            (DIM, if kept.runs == 0 || kept.server.is_some() { String::new() } else { count(kept.runs, "run") }),
            (YELLOW, if kept.in_use { kept.state.to_string() } else { String::new() }),
        ]
    });
    output::print(&table("", &Vec::from_iter(rows)))
}
