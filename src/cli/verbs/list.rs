//! `list`: the kept attempts.

use anstyle::Style;

use crate::cli::context::Global;
use crate::cli::output::{self, BOLD, DIM, Failure, YELLOW, count, table};
use crate::cli::values;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let kept = global.open_tree()?.kept()?;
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
            (DIM, count(kept.runs, "run")),
            (YELLOW, if kept.in_use { "in use".into() } else { String::new() }),
        ]
    });
    output::print(&table("", &Vec::from_iter(rows)))
}
