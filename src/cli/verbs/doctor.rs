//! `doctor`: try each feature for real, and name what is missing and the remedy.

use std::fmt::Write;

use overlay_run::{Diagnosis, DoctorOptions, Health};

use crate::cli::context::Global;
use crate::cli::output::{self, Failure, GREEN, RED, YELLOW, escape};

const PROFILE: &str = include_str!("overlay-run.apparmor");
const PROFILED_PATH: &str = "/usr/local/bin/overlay-run";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Judge the host for runs with --elsewhere
    #[arg(long)]
    elsewhere: bool,
    /// Print the AppArmor profile that lets this program make user namespaces, and try nothing
    #[arg(long, conflicts_with = "json")]
    apparmor_profile: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    if args.apparmor_profile {
        return output::print(&profile()?);
    }
    let mut options = DoctorOptions::default();
    (options.tree.tree, options.elsewhere) = (global.tree.clone(), args.elsewhere);
    let diagnosis = Diagnosis::make(".", &options)?;
    if args.json {
        output::print_json(&diagnosis)?;
    } else {
        output::print(&text(&diagnosis, global.quiet))?;
    }
    Ok(if diagnosis.ready { 0 } else { 125 })
}

fn text(diagnosis: &Diagnosis, quiet: bool) -> String {
    let width = diagnosis.findings.iter().map(|finding| finding.check.len()).max().unwrap_or(0);
    let mut text = String::new();
    for finding in &diagnosis.findings {
        let (style, word) = match finding.status {
            Health::Ok if quiet => continue,
            Health::Ok => (GREEN, "ok"),
            Health::Warning => (YELLOW, "warning"),
            _ => (RED, "failed"),
        };
        let message = escape(finding.message.as_bytes());
        let _ = writeln!(text, "{style}{word:7}{style:#}  {:width$}  {message}", finding.check);
        let first = diagnosis.findings.iter().find(|other| other.hint == finding.hint).unwrap_or(finding);
        let is_repeat = finding.hint.is_some() && first.check != finding.check;
        let hint = if is_repeat { Some(format!("as for `{}`", first.check)) } else { finding.hint.clone() };
        for line in output::hint_line(hint.as_deref()).lines() {
            let _ = writeln!(text, "{:9}{line}", "");
        }
    }
    text
}

/// The profile, attached to the path of this very program.
fn profile() -> Result<String, Failure> {
    let hint = format!("copy it to {PROFILED_PATH}, and ask that copy for the profile");
    let program = std::env::current_exe()
        .map_err(|cause| Failure::new(format!("cannot find this program's path: {cause}"), &hint))?;
    // AppArmor reads many other characters as patterns or variables.
    let is_plain = |path: &&str| path.chars().all(|letter| letter.is_alphanumeric() || "/._-+~ ".contains(letter));
    let path = program.to_str().filter(is_plain).ok_or_else(|| {
        Failure::new(format!("a profile cannot name {}: it has special characters", program.display()), &hint)
    })?;
    Ok(PROFILE.replace(PROFILED_PATH, path))
}
