//! `log`: the past commits that can be undone, or every attempt that ended.

use std::time::{Duration, SystemTime};

use anstyle::Style;
use overlay_run::{PastAttempt, PastCommit, Reason};

use crate::cli::context::Global;
use crate::cli::output::{self, BOLD, DIM, Failure, RED, YELLOW, count, table};
use crate::cli::{summary, values};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// List every attempt that ended: also the kept and the discarded ones
    #[arg(long)]
    all: bool,
    /// List only what ended within this time: 90, 90s, 5m, 1h, 2d
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    since: Option<Duration>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

type Row = Vec<(Style, String)>;

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let (tree, since) = (global.open_tree()?, args.since.and_then(|since| SystemTime::now().checked_sub(since)));
    let within = if args.since.is_some() { " from that time" } else { "" };
    if args.all {
        let history = tree.history(since)?;
        if args.json {
            return output::print_json(&history);
        }
        if history.is_empty() {
            global.tell(&format!("this tree's history has no attempt{within}."));
        }
        return print(history.iter().map(|past| (attempt_row(past), past.commit.as_ref())));
    }
    let mut log = tree.log()?;
    log.retain(|past| since.is_none_or(|since| past.at >= since));
    if args.json {
        return output::print_json(&log);
    }
    if log.is_empty() {
        global.tell(&format!("this tree has no commit{within} to undo."));
    }
    print(log.iter().map(|past| (commit_row(past), Some(past))))
}

/// Prints each row, and under it what retention has to say of its commit.
fn print<'a>(entries: impl Iterator<Item = (Row, Option<&'a PastCommit>)>) -> Result<i32, Failure> {
    let (rows, commits): (Vec<_>, Vec<_>) = entries.unzip();
    let mut text = String::new();
    for (line, commit) in table("", &rows).lines().zip(commits) {
        text += &format!("{line}\n{}", summary::note_lines(&commit.map(PastCommit::notes).unwrap_or_default()));
    }
    output::print(&text)
}

fn commit_row(past: &PastCommit) -> Row {
    vec![
        (YELLOW, format!("@{}", past.id)),
        (BOLD, output::escape(past.attempt.as_bytes())),
        (Style::new(), values::age(past.at)),
        (Style::new(), count(past.changes as usize, "change")),
        (DIM, values::bytes(past.bytes)),
        (Style::new(), Vec::from_iter(undo_marks(past)).join(", ")),
    ]
}

fn undo_marks(past: &PastCommit) -> impl Iterator<Item = String> {
    let marks = [
        past.undoes.map(|id| format!("undoes {}@{id}", if past.undoes_part { "part of " } else { "" })),
        past.undone.then(|| "undone".into()),
        past.partly_undone.then(|| "partly undone".into()),
    ];
    marks.into_iter().flatten()
}

fn attempt_row(past: &PastAttempt) -> Row {
    let name = output::escape(past.attempt.as_bytes());
    let name = if past.commit.is_some() { format!("{} {name}", past.reference) } else { past.reference.clone() };
    let words =
        |value: serde_json::Result<serde_json::Value>| value.ok().and_then(|it| Some(it.as_str()?.replace('_', " ")));
    let reason = words(serde_json::to_value(past.reason)).filter(|_| past.reason != Reason::Passed);
    let marks = past.commit.iter().flat_map(undo_marks);
    vec![
        (BOLD, name),
        (Style::new(), values::age(past.at)),
        (Style::new(), words(serde_json::to_value(past.outcome)).unwrap_or_default()),
        (if reason.is_some() { RED } else { Style::new() }, Vec::from_iter(reason.into_iter().chain(marks)).join(", ")),
        (Style::new(), count(past.changes as usize, "change")),
        (DIM, values::command_line(&past.command)),
    ]
}
