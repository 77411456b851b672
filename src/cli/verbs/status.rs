//! `status`: the changes of an attempt.

use super::show;
use crate::cli::context::{Global, Which};
use crate::cli::output::{self, BOLD, Failure, count, escape};
use crate::cli::summary::{self, Detail};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Print the JSON report
    #[arg(long)]
    json: bool,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let tree = global.open_tree()?;
    let name = args.which.resolve(&tree)?;
    let report = match show::unless_kept(global, &tree, &name)? {
        Some(mut view) => view.report()?,
        None => tree.view(&name)?.report()?,
    };
    if args.json {
        return output::print_json(&report);
    }
    let last = report.last_verdict.as_ref().map(|last| {
        let since = if last.changed_since { " It has changed since." } else { "" };
        match &last.message {
            Some(cause) => format!(" Its last run failed: {}.{since}", escape(cause.as_bytes())),
            None => format!(" Its last run passed.{since}"),
        }
    });
    let changes = count(report.changes.len(), "change");
    let title = format!("{BOLD}{}{BOLD:#}: {changes}.{}\n", report.attempt, last.unwrap_or_default());
    let name = &report.attempt;
    let hint = match report.conflicts.len() {
        0 => None,
        all if all == report.mergeable.len() => Some(format!("`overlay-run commit --merge {name}` lands both sides")),
        _ => Some(format!("`overlay-run resolve {name}` brings the outside edits into the attempt")),
    };
    let body = summary::body(&report, if global.verbose { Detail::Full } else { Detail::Folded });
    output::print(&(title + &body + &output::hint_line(hint.as_deref())))
}
