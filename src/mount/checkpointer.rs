//! Records the state of mounts that are in use, and answers the requests that need no more than that.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::flusher::FlushHandle;
use super::kept_home::HomeHandle;
use crate::error::{Error, Result};
use crate::process::Syncer;
use crate::socket::{Reply, Request, check_label};
use crate::store::{HomeLog, MarkKind, Marked, Name, no_such_number};

/// Clones share their state. All must be dropped before the mounts.
#[derive(Clone)]
pub struct Checkpointer {
    pub(super) flusher: FlushHandle,
    pub(super) syncers: Arc<[Syncer]>,
    pub(super) home: Option<HomeHandle>,
    pub(super) name: Name,
    /// The folder of the tree's attempts.
    pub(super) attempts: PathBuf,
}

impl Checkpointer {
    /// Has the kernel pass on what was written to files that are still open.
    ///
    /// `syncfs` reports any write that failed earlier. The layer has marked that file as damaged, or else a return had
    /// discarded it, so that is no reason to fail here. What was closed or synced is in the layer anyway.
    pub fn sync(&self) {
        for error in self.syncers.iter().filter_map(|syncer| syncer.sync().err()) {
            tracing::debug!("cannot sync the mount: {error}");
        }
    }

    /// Logs every change so far.
    pub fn flush(&self) -> Result<()> {
        self.sync();
        self.flusher.flush()
    }

    /// Whether the log has gone on since the run or checkpoint `number`, or may have.
    pub fn has_gone_on_since(&self, number: usize) -> bool {
        self.flusher.number() != Some(number)
    }

    /// Logs every change so far, and marks that state. It calls `meanwhile` at the moment of that state.
    pub fn mark(&self, kind: MarkKind, meanwhile: impl FnOnce()) -> Result<Marked> {
        if let MarkKind::Checkpoint(label) = &kind {
            check_label(label.as_deref())?;
        }
        self.sync();
        self.flusher.mark(kind, meanwhile)
    }

    /// The run or checkpoint `number`.
    pub fn find(&self, number: usize) -> Result<Marked> {
        self.flusher.log().find(Some(number))?.map_err(|last| no_such_number(&self.name, number, last))
    }

    /// Gives the attempt in the folder `to` the kept home, if there is one.
    pub fn share_home(&self, to: &Path) -> Result<()> {
        let unmounted = || HomeLog::share(&self.attempts.join(self.name.as_str()), to);
        self.home.as_ref().map_or_else(unmounted, |home| home.share(to))
    }

    pub fn answer(&self, request: Request) -> Result<Reply> {
        match request {
            Request::Flush => self.flush().map(|()| Reply::done()),
            Request::Snapshot => self.mark(MarkKind::Snapshot, || {}).map(|_| Reply::done()),
            Request::Checkpoint { label } => Ok(Reply::Number(self.mark(MarkKind::Checkpoint(label), || {})?.number)),
            Request::Fork { new, at } => {
                let folder = self.attempts.join(Name::new(&new)?.as_str());
                let marked = at.map_or_else(|| self.mark(MarkKind::Snapshot, || {}), |number| self.find(number))?;
                self.flusher
                    .log()
                    .share(marked, &folder)
                    .and_then(|()| self.share_home(&folder))
                    .map(|()| Reply::done())
            }
            _ => Err(Error::failed(format!("the attempt {} is running, and not live", self.name))
                .with_hint("wait for its run to end")),
        }
    }
}
