//! The options that confine steps and limit what they write.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::ArgGroup;
use overlay_run::{AttemptOptions, Sandbox};

use super::values;

const HEADING: &str = "Sandbox and limits";
/// The options that turn the sandbox on.
const SANDBOXED: &str = "sandboxed";

#[derive(Debug, clap::Args)]
#[command(group = ArgGroup::new(SANDBOXED).args(["sandbox", "allow_host", "allow_port", "keep_home"]).multiple(true))]
pub struct SandboxOptions {
    /// Confine every step: no writes but to the attempt, no network, no credentials
    #[arg(long, help_heading = HEADING)]
    sandbox: bool,
    /// Let the sandbox reach this host through a proxy, on ports 80 and 443 by default; *.example.com is any name below it; repeatable; implies --sandbox
    #[arg(long, value_name = "HOST[:PORT]", help_heading = HEADING)]
    allow_host: Vec<String>,
    /// Let the sandbox reach this port of the host's loopback; repeatable; implies --sandbox
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..), help_heading = HEADING)]
    allow_port: Vec<u16>,
    /// Keep the sandbox's home with the attempt, so that an agent can resume; it never lands; implies --sandbox
    #[arg(long, help_heading = HEADING)]
    keep_home: bool,
    /// Let the sandbox use the host's whole network
    #[arg(long, requires = SANDBOXED, conflicts_with_all = ["allow_host", "allow_port"], help_heading = HEADING)]
    net: bool,
    /// Also show this path in the sandbox, read-only; repeatable
    #[arg(long, value_name = "PATH", requires = SANDBOXED, help_heading = HEADING)]
    read: Vec<PathBuf>,
    /// Let the sandbox write to this path, for real and at once; repeatable
    #[arg(long, value_name = "PATH", requires = SANDBOXED, help_heading = HEADING)]
    write: Vec<PathBuf>,
    /// Hide this path from the sandbox, in the tree or outside it; repeatable
    #[arg(long, value_name = "PATH", requires = SANDBOXED, help_heading = HEADING)]
    hide: Vec<PathBuf>,
    /// Pass this variable into the sandbox; repeatable
    #[arg(long, value_name = "NAME[=VALUE]", requires = SANDBOXED, help_heading = HEADING)]
    env: Vec<OsString>,
    /// Show the sandbox a file beneath /etc with this text, unless the host has one; repeatable
    #[arg(long, value_name = "PATH=TEXT", value_parser = file, requires = SANDBOXED, help_heading = HEADING)]
    add_file: Vec<(PathBuf, String)>,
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
        if self.sandbox || self.keep_home || !(self.allow_host.is_empty() && self.allow_port.is_empty()) {
            let mut sandbox = Sandbox::default();
            (sandbox.net, sandbox.env) = (self.net, self.env.iter().map(|text| variable(text)).collect());
            (sandbox.read, sandbox.write, sandbox.hide) = (self.read.clone(), self.write.clone(), self.hide.clone());
            (sandbox.allow_hosts, sandbox.allow_ports) = (self.allow_host.clone(), self.allow_port.clone());
            (sandbox.keep_home, sandbox.add_files) = (self.keep_home, self.add_file.clone());
            options.sandbox = Some(sandbox);
        }
    }
}

fn variable(text: &OsStr) -> (OsString, Option<OsString>) {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(|part| OsStr::from_bytes(part).to_owned());
    (parts.next().unwrap_or_default(), parts.next())
}

fn file(text: &str) -> Result<(PathBuf, String), &'static str> {
    text.split_once('=').map(|(path, text)| (path.into(), text.into())).ok_or("give a path, `=`, and the file's text")
}
