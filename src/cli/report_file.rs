//! Finishes a verb that has a report: prints the summary, writes `--report` and gives the exit status.

use std::fs::File;
use std::path::{Path, PathBuf};

use overlay_run::Report;

use super::context::Global;
use super::output::{Failure, write_json};
use super::summary;

#[derive(Debug, clap::Args)]
pub struct ReportFile {
    /// Write the JSON report there, whatever the outcome
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

impl ReportFile {
    pub fn is_wanted(&self) -> bool {
        self.report.is_some()
    }

    /// Does `work`, tells how it went, and returns the exit status.
    pub fn around(&self, global: &Global, work: impl FnOnce() -> overlay_run::Result<Report>) -> Result<i32, Failure> {
        self.report.as_deref().map(check_writable).transpose()?;
        let report = work().unwrap_or_else(|error| Report::not_begun(&global.intended_tree(), &error));
        summary::tell(&report, global);
        if let Some(path) = &self.report {
            File::create(path).and_then(|file| write_json(file, &report)).map_err(|cause| unwritable(path, &cause))?;
        }
        Ok(report.verdict.exit_code)
    }
}

/// Checks before the run that the report can be written. It creates no file, since the run would see that.
fn check_writable(path: &Path) -> Result<(), Failure> {
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    if path.is_dir() {
        return Err(unwritable(path, &std::io::ErrorKind::IsADirectory.into()));
    }
    let target = if path.exists() { path } else { folder };
    rustix::fs::access(target, rustix::fs::Access::WRITE_OK).map_err(|cause| unwritable(path, &cause.into()))
}

fn unwritable(path: &Path, cause: &std::io::Error) -> Failure {
    let message = format!("cannot write the report to {}: {cause}", path.display());
    Failure::new(message, "give --report a file in a directory that exists and that you can write")
}
