//! `gc`: prune the undo records and the trash, and remove what dead runs and deleted trees left.

use std::time::Duration;

use overlay_run::{Collected, GcOptions, GcReport, Orphan, PastCommit, Retention};

use crate::cli::context::Global;
use crate::cli::output::{self, Failure, YELLOW, count};
use crate::cli::values;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Keep at most this many undo records; the newest stays, and so does one with the only copy of your file
    #[arg(long, value_name = "N", default_value_t = Retention::default().count)]
    count: usize,
    /// Keep none older than this
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    #[arg(default_value = humantime::format_duration(Retention::default().age).to_string())]
    age: Duration,
    /// Keep at most this much in all
    #[arg(long, value_parser = values::size, default_value = values::bytes(Retention::default().size))]
    size: u64,
    /// Keep no attempt in the trash for longer than this
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    #[arg(default_value = humantime::format_duration(Retention::default().trash_age).to_string())]
    trash_age: Duration,
    /// Keep at most this much in the trash, besides the newest attempt
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    #[arg(default_value = values::bytes(Retention::default().trash_size))]
    trash_size: u64,
    /// Empty this tree's trash, and return once its space is free
    #[arg(long)]
    trash: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let (mut options, mut retention) = (GcOptions::default(), Retention::default());
    (retention.count, retention.age, retention.size) = (args.count, args.age, args.size);
    (retention.trash_age, retention.trash_size) = (args.trash_age, args.trash_size);
    (options.retention, options.trash) = (Some(retention), args.trash);
    // Garbage goes first, because recovery may need the space.
    let report = global.find_tree()?.gc(&options)?;
    if !args.json {
        global.tell(&removed(&report.collected));
        let orphans = report.orphans.iter().filter(|_| !global.quiet);
        output::say(&String::from_iter(orphans.map(orphan_lines)));
    }
    // The loss of an only copy is news even to someone who asked for quiet, or for JSON.
    output::say(&only_copy_lines(&report));
    global.open_tree()?;
    if args.json { output::print_json(&report) } else { Ok(0) }
}

fn removed(collected: &Collected) -> String {
    let (records, layers) = (count(collected.records, "undo record"), count(collected.layers, "dead run"));
    let mut text = format!("removed {records} ({}) and what {layers} left.", values::bytes(collected.bytes));
    if collected.trimmed_bytes > 0 {
        let (records, bytes) = (count(collected.trimmed, "undo record"), values::bytes(collected.trimmed_bytes));
        text += &format!(" Took {bytes} out of {records}; `overlay-run log` shows what stays.");
    }
    if collected.trash > 0 || collected.trash_bytes > 0 {
        let (attempts, bytes) = (count(collected.trash, "attempt"), values::bytes(collected.trash_bytes));
        text += &format!(" Freed {bytes} in the trash, and removed {attempts} from it.");
    }
    text
}

fn note(text: &str) -> String {
    format!("  {YELLOW}note:{YELLOW:#} {}\n", output::escape(text.as_bytes()))
}

fn orphan_lines(orphan: &Orphan) -> String {
    let (tree, bytes, folder) = (orphan.tree.display(), values::bytes(orphan.bytes), orphan.folder.display());
    let kept = (!orphan.kept.is_empty())
        .then(|| format!("{} ({})", count(orphan.kept.len(), "kept attempt"), orphan.kept.join(", ")));
    let commits = (!orphan.commits.is_empty()).then(|| count(orphan.commits.len(), "undo record"));
    let holds = Vec::from_iter(kept.into_iter().chain(commits)).join(" and ");
    let holds = if holds.is_empty() { holds } else { format!(", with {holds}") };
    let text = match (orphan.removed, orphan.nested) {
        (true, true) => {
            format!("removed the state of a run nested in an attempt on {tree} that has ended ({bytes}){holds}")
        }
        (true, false) => format!("removed the empty state of {tree}, which is gone"),
        (false, _) => format!(
            "{tree} is gone, moved or not mounted. Its state stays ({bytes}){holds}. If it moved, run `overlay-run log` \
             there. If it is gone for good, remove {folder}"
        ),
    };
    let only_copies = orphan.commits.iter().filter(|past| !past.only_copies.is_empty());
    let only_copies =
        only_copies.filter_map(|past| Some(note(&format!("@{} there is {}", past.id, past.notes().first()?))));
    note(&text) + &String::from_iter(only_copies) + &orphan.error.as_deref().map(note).unwrap_or_default()
}

fn only_copy_lines(report: &GcReport) -> String {
    let mut lines = Vec::from_iter(report.expired.iter().map(PastCommit::removal_notice));
    lines.extend(report.expiring.iter().map(PastCommit::expiry_warning));
    let hint = (!report.expiring.is_empty()).then_some("the same `overlay-run gc` again removes those records");
    String::from_iter(lines.iter().map(|line| note(line))) + &output::hint_line(hint)
}
