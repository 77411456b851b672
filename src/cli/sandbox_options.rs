//! The options that confine steps and limit what they write.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use overlay_run::{AttemptOptions, Sandbox};

use super::values;

const HEADING: &str = "Sandbox and limits";

#[derive(Debug, clap::Args)]
pub struct SandboxOptions {
    /// Confine every step: no writes but to the attempt, no network, no credentials
    #[arg(long, help_heading = HEADING)]
    sandbox: bool,
    /// Let the sandbox use the host's network
    #[arg(long, requires = "sandbox", help_heading = HEADING)]
    net: bool,
    /// Also show this path in the sandbox, read-only; repeatable
    #[arg(long, value_name = "PATH", requires = "sandbox", help_heading = HEADING)]
    read: Vec<PathBuf>,
    /// Let the sandbox write to this path, for real and at once; repeatable
    #[arg(long, value_name = "PATH", requires = "sandbox", help_heading = HEADING)]
    write: Vec<PathBuf>,
    /// Hide this path from the sandbox, in the tree or outside it; repeatable
    #[arg(long, value_name = "PATH", requires = "sandbox", help_heading = HEADING)]
    hide: Vec<PathBuf>,
    /// Pass this variable into the sandbox; repeatable
    #[arg(long, value_name = "NAME[=VALUE]", requires = "sandbox", help_heading = HEADING)]
    env: Vec<OsString>,
    /// Reject an attempt that writes more than this: 500M, 2G [default: none; 32G in the sandbox]
    #[arg(long, value_name = "SIZE", value_parser = values::size, help_heading = HEADING)]
    max_size: Option<u64>,
    /// Reject an attempt that makes or writes more files than this [default: none; 1000000 in the sandbox]
    #[arg(long, value_name = "N", help_heading = HEADING)]
    max_files: Option<u64>,
}

impl SandboxOptions {
    pub fn apply(&self, options: &mut AttemptOptions) {
        (options.max_size, options.max_files) = (self.max_size, self.max_files);
        if self.sandbox {
            let mut sandbox = Sandbox::default();
            (sandbox.net, sandbox.env) = (self.net, self.env.iter().map(|text| variable(text)).collect());
            (sandbox.read, sandbox.write, sandbox.hide) = (self.read.clone(), self.write.clone(), self.hide.clone());
            options.sandbox = Some(sandbox);
        }
    }
}

fn variable(text: &OsStr) -> (OsString, Option<OsString>) {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(|part| OsStr::from_bytes(part).to_owned());
    (parts.next().unwrap_or_default(), parts.next())
}
