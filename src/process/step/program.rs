//! The command of a step: prepared in the host, then found and executed inside the mounts, with the process state that
//! it would have had if the host had run it directly.

use std::convert::Infallible;
use std::ffi::{CStr, CString, OsStr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use nix::errno::Errno;
use nix::sys::signal::SigSet;
use rustix::fs::{Access, access};
use rustix::process::{chdir, setsid};
use rustix::thread::CapabilitySets;

use super::terminal;
use crate::error::{Context, Error, Result};
use crate::process::Launch;
use crate::process::child::descriptors::Descriptors;
use crate::process::child::failure::{At, Failure, Stage};
use crate::process::child::privileges::{enforce_landlock, limit_capabilities};
use crate::process::sandbox::Confiner;
use crate::sys::exec::ExecArgs;
use crate::sys::signal;

const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";

pub struct Program {
    exec_args: ExecArgs,
    /// Where to look for it, in order.
    candidates: Vec<CString>,
    cwd: CString,
    mask: SigSet,
    ignores_children: bool,
    /// The host's capabilities, to go back to. Set only if the step joins a user namespace, which grants all of them.
    capabilities: Option<CapabilitySets>,
    pub foreground: bool,
    /// Whether it starts in a process group of its own, which has the terminal.
    pub takes_terminal: bool,
    /// The Landlock ruleset that denies writes to the real roots, for when no mount covers them.
    pub landlock_ruleset: Option<OwnedFd>,
}

impl Program {
    pub fn prepare(launch: &Launch, joins_user_namespace: bool) -> Result<Self> {
        let name = launch.argv.first().ok_or_else(|| Error::usage("there is no command to run"))?;
        let args = launch.argv.iter().map(|arg| c_string(&[arg.as_bytes()])).collect::<Result<_>>()?;
        let env = launch.env.iter().map(|(key, value)| c_string(&[key.as_bytes(), b"=", value.as_bytes()]));
        let path = launch.env.iter().find(|(key, _)| key == "PATH").map_or(DEFAULT_PATH, |(_, path)| path.as_bytes());
        let capabilities = joins_user_namespace.then(|| rustix::thread::capabilities(None)).transpose();
        Ok(Self {
            exec_args: ExecArgs::new(args, env.collect::<Result<_>>()?),
            candidates: candidates(name.as_bytes(), path)?,
            cwd: c_string(&[launch.cwd.as_os_str().as_bytes()])?,
            mask: SigSet::thread_get_mask().context(|| "cannot read the signal mask")?,
            ignores_children: signal::is_ignored(libc::SIGCHLD),
            capabilities: capabilities.context(|| "cannot read this process's capabilities")?,
            foreground: launch.foreground,
            takes_terminal: false,
            landlock_ruleset: None,
        })
    }

    /// Turns this forked process into the command.
    pub fn exec(&self, descriptors: &Descriptors, confiner: Option<&Confiner<'_>>) -> Result<Infallible, Failure> {
        if !self.foreground {
            setsid().at(Stage::Supervise)?;
        } else if self.takes_terminal {
            terminal::take().at(Stage::Supervise)?;
        }
        chdir(&*self.cwd).at(Stage::WorkingDirectory)?;
        descriptors.reopen_directories();
        if let Some(confiner) = confiner {
            confiner.confine_command()?;
        } else if let Some(capabilities) = self.capabilities {
            limit_capabilities(capabilities).at(Stage::Privileges)?;
        }
        self.landlock_ruleset.as_ref().map_or(Ok(()), enforce_landlock)?;
        signal::reset_for_exec();
        signal::set_ignored(libc::SIGCHLD, self.ignores_children);
        self.mask.thread_set_mask().at(Stage::Supervise)?;
        Err(self.search())
    }

    fn search(&self) -> Failure {
        let exists = |path: &CStr| access(path, Access::EXISTS).is_ok();
        let mut failure = Failure::new(Stage::FindCommand, Errno::ENOENT);
        for path in &self.candidates {
            match self.exec_args.exec(path) {
                Errno::ENOEXEC => return Failure::new(Stage::Exec, self.exec_args.exec_script(path)),
                Errno::ENOENT if exists(path) => failure = Failure::new(Stage::FindInterpreter, Errno::ENOENT),
                // A directory on PATH that cannot be searched does not make a missing command exist.
                Errno::EACCES if self.candidates.len() == 1 || exists(path) => {
                    failure = Failure::new(Stage::Exec, Errno::EACCES);
                }
                Errno::ENOENT | Errno::EACCES | Errno::ENOTDIR | Errno::ENAMETOOLONG => {}
                Errno::ESTALE | Errno::ENODEV | Errno::ETIMEDOUT => {}
                errno => return Failure::new(Stage::Exec, errno),
            }
        }
        failure
    }
}

fn candidates(name: &[u8], path: &[u8]) -> Result<Vec<CString>> {
    if name.is_empty() || name.contains(&b'/') {
        return Ok(vec![c_string(&[name])?]);
    }
    path.split(|&byte| byte == b':')
        .map(|dir| c_string(&[if dir.is_empty() { b"." } else { dir }, b"/", name]))
        .collect()
}

fn c_string(parts: &[&[u8]]) -> Result<CString> {
    CString::new(parts.concat()).map_err(|cause| {
        let start = parts.first().copied().unwrap_or_default();
        Error::usage(format!("a command cannot be given a NUL byte, as in {:?}", OsStr::from_bytes(start)))
            .with_source(cause)
    })
}
