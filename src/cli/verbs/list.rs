//! `list`: the kept, live and running attempts.

use anstyle::Style;
use overlay_run::{KeptAttempt, LastVerdict};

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

#[derive(serde::Serialize)]
struct Entry {
    #[serde(flatten)]
    kept: KeptAttempt,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_verdict: Option<LastVerdict>,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let tree = global.open_tree()?;
    let kept = if args.all || !args.json { tree.attempts()? } else { tree.kept()? };
    // One that cannot be read is still listed, and opening it gives the error.
    let with_verdict = |kept: KeptAttempt| Entry { last_verdict: tree.last_verdict(&kept.name).ok().flatten(), kept };
    let kept = Vec::from_iter(kept.into_iter().map(with_verdict));
    if args.json {
        return output::print_json(&kept);
    }
    if kept.is_empty() {
        global.tell("this tree has no kept attempt.");
    }
    let rows = kept.into_iter().map(|Entry { kept, last_verdict }| {
        vec![
            (BOLD, kept.name),
            (Style::new(), values::age(kept.kept_at)),
            (Style::new(), values::bytes(kept.bytes)),
            (DIM, if kept.runs == 0 || kept.server.is_some() { String::new() } else { count(kept.runs, "run") }),
            (Style::new(), last_verdict.map(|last| last.to_string()).unwrap_or_default()),
            (YELLOW, if kept.in_use { kept.state.to_string() } else { String::new() }),
        ]
    });
    output::print(&table("", &Vec::from_iter(rows)))
}
