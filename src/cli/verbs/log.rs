//! `log`: the past commits that can be undone.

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
    let log = global.open_tree()?.log()?;
    if args.json {
        return output::print_json(&log);
    }
    if log.is_empty() {
        global.tell("this tree has no commit to undo.");
    }
    let rows = log.into_iter().map(|past| {
        let marks = [past.undoes.map(|id| format!("undoes @{id}")), past.undone.then(|| "undone".into())];
        vec![
            (YELLOW, format!("@{}", past.id)),
            (BOLD, output::escape(past.attempt.as_bytes())),
            (Style::new(), values::age(past.at)),
            (Style::new(), count(past.changes as usize, "change")),
            (DIM, values::bytes(past.bytes)),
            (Style::new(), Vec::from_iter(marks.into_iter().flatten()).join(", ")),
        ]
    });
    output::print(&table("", &Vec::from_iter(rows)))
}
