//! `race`: several builders at once, and one winner.

use std::num::NonZeroUsize;

use anstyle::Style;
use overlay_run::{Candidate, Race};

use crate::cli::context::Global;
use crate::cli::daemons;
use crate::cli::output::{self, BOLD, DIM, Failure, GREEN, RED, escape, table};
use crate::cli::run_options::RunOptions;
use crate::cli::values;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A builder to try; repeatable
    #[arg(long = "try", value_name = "CMD", value_parser = values::command, required = true)]
    candidates: Vec<String>,
    /// How many to run at once [default: all]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    #[command(flatten)]
    options: RunOptions,
}

pub fn run(global: &Global, Args { candidates, jobs, options }: &Args) -> Result<i32, Failure> {
    options.report.around(global, || {
        let how = options.for_attempt(global);
        if how.sandbox.is_none() {
            daemons::warn(candidates);
        }
        let _signals = overlay_run::forward_signals(&how.control)?;
        let mut race = Race::default();
        (race.candidates, race.job, race.at_once) = (candidates.clone(), options.job(), *jobs);
        let (mut attempt, verdict) = race.run(&global.open_tree()?, &how)?;
        if !global.quiet
            && let Ok(status) = attempt.status()
        {
            output::say(&table("  ", &Vec::from_iter((1..).zip(&status.candidates).map(row))));
        }
        Ok(options.end(attempt, &verdict, &how, global))
    })
}

fn row((number, candidate): (usize, &Candidate)) -> Vec<(Style, String)> {
    let result = match &candidate.verdict {
        _ if candidate.won => (GREEN, "won".into()),
        Some(verdict) if verdict.passed() => (Style::new(), "passed".into()),
        Some(_) => (RED, "failed".into()),
        None => (DIM, if candidate.steps.is_empty() { "not run" } else { "ended" }.into()),
    };
    let first_line = candidate.command.trim_start().lines().next().unwrap_or_default();
    let why = candidate.verdict.as_ref().and_then(|verdict| verdict.message.as_deref());
    vec![
        (BOLD, format!("[{number}]")),
        result,
        (Style::new(), candidate.score.map(|score| format!("score {score}")).unwrap_or_default()),
        (DIM, if candidate.steps.is_empty() { String::new() } else { format!("{:.1} s", candidate.seconds) }),
        (Style::new(), escape(first_line.chars().take(40).collect::<String>().as_bytes())),
        (DIM, escape(why.unwrap_or_default().as_bytes())),
    ]
}
