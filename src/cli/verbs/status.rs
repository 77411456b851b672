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
    let failure =
        report.verdict.message.as_ref().map(|cause| format!(" Its last run failed: {}.", escape(cause.as_bytes())));
    let changes = count(report.changes.len(), "change");
    let title = format!("{BOLD}{}{BOLD:#}: {changes}.{}\n", report.attempt, failure.unwrap_or_default());
    output::print(&(title + &summary::body(&report, if global.verbose { Detail::Full } else { Detail::Folded })))
}
