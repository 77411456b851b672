//! Finds `fusermount3`, and prepares its command lines so that a forked child can run them without allocating.

use std::ffi::{CString, OsStr};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::sched::CloneFlags;
use rustix::fs::{Access, StatVfsMountFlags, access};

use crate::error::{Context, Error, Result};
use crate::sys::exec::ExecArgs;
use crate::sys::{fork, mounts};

pub const PROGRAM: &str = "fusermount3";

/// The installed program.
pub struct Fusermount(PathBuf);

impl Fusermount {
    pub fn find() -> Result<Self> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let dirs = std::env::split_paths(&path).filter(|dir| dir.is_absolute()).chain(["/usr/bin".into()]);
        let mut found = dirs.map(|dir| dir.join(PROGRAM));
        found.find(|file| file.is_file() && access(file, Access::EXEC_OK).is_ok()).map(Self).ok_or_else(|| {
            Error::failed(format!("--elsewhere and --mount need {PROGRAM}, which is not installed"))
                .with_hint("install the package `fuse3`")
        })
    }

    pub fn unmount(&self, point: &Path) -> Result<()> {
        self.unmounting(point)?.run(&[]).context(|| format!("cannot unmount {}", point.display()))
    }

    pub fn unmounting(&self, point: &Path) -> Result<Call> {
        self.call(&["-u", "-z", "-q"], point)
    }

    /// The command line that mounts. It asks for no needless flag, because an AppArmor profile for the program lists
    /// those that it may use.
    pub fn mounting(&self, root: &Path, point: &Path, source: &str) -> Result<Call> {
        let beneath = mounts::flags_at(root).context(|| format!("cannot mount {}", root.display()))?;
        let exec = if beneath.contains(StatVfsMountFlags::NOEXEC) { ",noexec" } else { "" };
        self.call(&["-o", &format!("fsname={source},subtype=overlay-run,default_permissions{exec}")], point)
    }

    fn call(&self, options: &[&str], point: &Path) -> Result<Call> {
        let args = [PROGRAM].iter().chain(options).chain(&["--"]).map(OsStr::new).chain([point.as_os_str()]);
        let exec_args = ExecArgs::new(args.map(c_string).collect::<Result<_>>()?, vec![c"_FUSE_COMMFD=0".into()]);
        Ok(Call { path: c_string(&self.0)?, exec_args })
    }
}

/// One run of the program, ready for a forked process.
pub struct Call {
    path: CString,
    exec_args: ExecArgs,
}

impl Call {
    /// Runs it and waits for it. It gets `stdio` as descriptors 0, 1 and 2, and no others.
    pub fn run(&self, stdio: &[BorrowedFd<'_>]) -> nix::Result<()> {
        let mut exec = || {
            if (0..).zip(stdio).all(|(number, fd)| fork::install(*fd, number).is_ok()) {
                fork::close_all_but([0, 1, 2].get(..stdio.len()).unwrap_or_default());
                self.exec_args.exec(&self.path);
            }
        };
        fork::spawn(CloneFlags::empty(), &mut exec).map(fork::reap)
    }
}

pub fn c_string(text: impl AsRef<OsStr>) -> Result<CString> {
    CString::new(text.as_ref().as_bytes()).context(|| format!("cannot prepare to run {PROGRAM}"))
}
