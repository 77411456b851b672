//! `show`: one attempt in any state, with its steps and its changes.

use std::time::SystemTime;

use anstyle::Style;
use overlay_run::{AttemptState, AttemptView, Checkpoint, Report, StepRecord, Tree};

use crate::cli::context::Global;
use crate::cli::output::{self, BOLD, DIM, Failure, GREEN, RED, count, escape, table};
use crate::cli::summary::{self, Detail};
use crate::cli::{patch, values};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The attempt's name, or `NAME~N` or `@N` as `log --all` shows it
    name: String,
    /// Print only the patch
    #[arg(long)]
    patch: bool,
    /// Print the JSON report
    #[arg(long, conflicts_with = "patch")]
    json: bool,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let mut view = global.open_tree()?.show(&args.name)?;
    if args.patch {
        return patch::show(view.diff(&[])?);
    }
    let mut report = view.report()?;
    if args.json {
        return output::print_json(&report);
    }
    let mut text = heading(&view, &report) + &steps(&std::mem::take(&mut report.steps));
    text += &checkpoints(&report.checkpoints);
    text += &format!("{BOLD}{}{BOLD:#}\n", count(report.changes.len(), "change"));
    text += &summary::body(&report, if global.verbose { Detail::Full } else { Detail::Folded });
    output::print(&text)?;
    if report.in_trash && !global.quiet {
        output::say(&output::hint_line(Some(&summary::restore_hint(view.reference(), report.still_kept))));
    }
    Ok(0)
}

/// For `status` and `diff`: the attempt that `name` refers to, unless a kept one has that name. It says so on stderr.
pub fn unless_kept(global: &Global, tree: &Tree, name: &str) -> Result<Option<AttemptView>, Failure> {
    if tree.kept()?.iter().any(|kept| kept.name == name && kept.state != AttemptState::Live) {
        return Ok(None);
    }
    let view = tree.show(name)?;
    if view.state() != AttemptState::Live {
        global.tell(&format!("{name} is {}, not kept.", view.state()));
    }
    Ok(Some(view))
}

fn heading(view: &AttemptView, report: &Report) -> String {
    let state = match (view.state(), view.commit()) {
        (AttemptState::Running, _) => "running, last written".into(),
        (AttemptState::Live, _) => return format!("{BOLD}{}{BOLD:#}: live\n", escape(report.attempt.as_bytes())),
        (state, Some(commit)) => {
            let undo = commit.undoes.map(|id| format!(", which undoes @{id},")).unwrap_or_default();
            format!("{state} as @{}{undo}", commit.id)
        }
        (state, None) => state.to_string(),
    };
    let at = view.at().clamp(SystemTime::UNIX_EPOCH, SystemTime::now());
    let (name, time) = (escape(report.attempt.as_bytes()), humantime::format_rfc3339_seconds(at));
    let mut text = format!("{BOLD}{name}{BOLD:#}: {state} {} {DIM}({time}){DIM:#}\n", values::age(at));
    if let Some(cause) = &report.verdict.message {
        text += &format!("  {RED}failed:{RED:#} {}\n", escape(cause.as_bytes()));
    }
    let undone = view.commit().filter(|commit| commit.undone).map(|_| "it has been undone".to_owned());
    text + &summary::note_lines(undone.as_slice())
}

fn steps(steps: &[StepRecord]) -> String {
    let has_retries = steps.iter().any(|step| step.try_number > 1);
    let rows = Vec::from_iter(steps.iter().map(|step| row(step, has_retries)));
    let mut text = format!("{BOLD}{}{BOLD:#}\n", count(steps.len(), "step"));
    for (line, step) in table("  ", &rows).lines().zip(steps) {
        text += &format!("{line}\n");
        for line in step.output.iter().flat_map(|output| output.lines()) {
            let cells = Vec::from_iter(line.split('\t').map(|cell| escape(cell.as_bytes())));
            text += &format!("    {DIM}|{DIM:#} {}\n", cells.join("\t"));
        }
    }
    text
}

/// A single run needs no list.
fn checkpoints(all: &[Checkpoint]) -> String {
    if matches!(all, [] | [Checkpoint { is_run: true, .. }]) {
        return String::new();
    }
    let rows = all.iter().map(|one| {
        vec![
            (BOLD, one.number.to_string()),
            (Style::new(), if one.is_run { "run" } else { "checkpoint" }.into()),
            (DIM, values::age(one.at)),
            (Style::new(), escape(one.label.as_deref().unwrap_or_default().as_bytes())),
        ]
    });
    format!("{BOLD}runs and checkpoints{BOLD:#}\n{}", table("  ", &Vec::from_iter(rows)))
}

fn row(step: &StepRecord, has_retries: bool) -> Vec<(Style, String)> {
    let status = match step.signal {
        _ if step.running => "running".into(),
        _ if step.timed_out => "timed out".into(),
        Some(signal) => format!("signal {signal}"),
        None => format!("exit {}", step.exit_code),
    };
    let mut row = Vec::from_iter(has_retries.then(|| (DIM, format!("try {}", step.try_number))));
    row.extend([
        (Style::new(), escape(step.id.as_bytes())),
        (if step.exit_code == 0 { GREEN } else { RED }, status),
        (DIM, format!("{:.2} s", step.seconds)),
        (Style::new(), values::command_line(&step.command)),
        (DIM, if step.rolled_back { "(rolled back)".into() } else { String::new() }),
    ]);
    row
}
