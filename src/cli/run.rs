//! The main job: run a command, then commit or roll back.

use std::ffi::OsString;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use overlay_run::{AttemptOptions, Ending, Job, Report};

use super::args::Global;
use super::output::Failure;
use super::{summary, values};

#[derive(Debug, clap::Args)]
pub struct RunArgs {
    /// List the changes, and roll back either way
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Write the JSON report there, whatever the outcome
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// The limit for each step: 90, 90s, 5m, 1h
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    timeout: Option<Duration>,
    /// The command to run, and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(global: &Global, args: RunArgs) -> Result<i32, Failure> {
    args.report.as_deref().map(check_writable).transpose()?;
    let report = attempt(global, &args).unwrap_or_else(|error| Report::not_begun(&global.intended_tree(), &error));
    summary::tell(&report, global);
    if let Some(path) = &args.report {
        write_report(path, &report).map_err(|cause| unwritable(path, &cause))?;
    }
    Ok(report.verdict.exit_code)
}

fn attempt(global: &Global, args: &RunArgs) -> overlay_run::Result<Report> {
    let options = AttemptOptions::default();
    let _signals = overlay_run::forward_signals(&options.control)?;
    let mut attempt = global.find_tree()?.begin(&options)?;
    let mut job = Job::default();
    (job.builder, job.timeout) = (args.command.clone(), args.timeout);
    let passed = job.run(&mut attempt).passed();
    Ok(attempt.end(if passed && !args.dry_run { Ending::Commit } else { Ending::RollBack }))
}

/// Finds out before the run, without creating a file that the run would see.
fn check_writable(path: &Path) -> Result<(), Failure> {
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    if path.is_dir() {
        return Err(unwritable(path, &std::io::ErrorKind::IsADirectory.into()));
    }
    let target = if path.exists() { path } else { folder };
    rustix::fs::access(target, rustix::fs::Access::WRITE_OK).map_err(|cause| unwritable(path, &cause.into()))
}

fn write_report(path: &Path, report: &Report) -> std::io::Result<()> {
    let mut file = BufWriter::new(std::fs::File::create(path)?);
    serde_json::to_writer_pretty(&mut file, report)?;
    file.write_all(b"\n")?;
    file.flush()
}

fn unwritable(path: &Path, cause: &std::io::Error) -> Failure {
    let message = format!("cannot write the report to {}: {cause}", path.display());
    Failure::new(message, "give --report a file in a directory that exists and that you can write")
}
