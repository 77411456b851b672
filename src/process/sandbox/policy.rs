//! Prepares what confines each step of a sandbox: its seccomp filter and its Landlock ruleset.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use super::confine::Confiner;
use super::isolation::Isolation;
use super::landlock::{self, Grant};
use super::seccomp;
use crate::error::{Context, Error, Result};
use crate::process::Launch;

pub struct StepPolicy {
    filter: seccompiler::BpfProgram,
    pub isolation: Isolation,
}

impl StepPolicy {
    /// With `net`, steps use the host's network.
    pub fn new(net: bool) -> Result<Self> {
        landlock::check_not_forbidden()?;
        let filter = seccomp::compile(landlock::scopes_signals(), true)?;
        Ok(Self { filter, isolation: Isolation::new(net, false) })
    }

    /// For a command of a live attempt, which can signal and connect to the others. It is never in the host's group.
    pub fn shared(net: bool) -> Result<Self> {
        landlock::check_not_forbidden()?;
        Ok(Self { filter: seccomp::compile(false, false)?, isolation: Isolation::new(net, true) })
    }

    /// `root` is the sandbox's root directory.
    pub fn confiner<'a>(
        &'a self,
        root: BorrowedFd<'a>,
        grants: impl Iterator<Item = (BorrowedFd<'a>, Grant)>,
        launch: &Launch,
    ) -> Result<Confiner<'a>> {
        let inherited = (io::stdin(), io::stdout(), io::stderr());
        let mut stdio = [inherited.0.as_fd(), inherited.1.as_fd(), inherited.2.as_fd()];
        for (slot, given) in stdio.iter_mut().zip(&launch.stdio) {
            *slot = given.as_ref().map_or(*slot, AsFd::as_fd);
        }
        if stdio.iter().any(|&fd| landlock::is_directory(fd)) {
            return Err(Error::failed("a directory as stdin, stdout or stderr would lead out of the sandbox")
                .with_hint("redirect it to a file, or to /dev/null"));
        }
        let ruleset = landlock::prepare(root, grants, stdio, self.isolation);
        let ruleset = ruleset.context(|| "cannot prepare the sandbox's Landlock rules")?;
        Ok(Confiner::new(&self.filter, ruleset, self.isolation, stdio))
    }
}
