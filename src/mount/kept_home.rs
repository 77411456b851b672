//! Logs the layer over a sandbox's home, so that it lasts as long as the attempt.

use std::path::Path;
use std::sync::Arc;

use super::flusher::{FlushHandle, Flusher};
use crate::change::RootChanges;
use crate::error::Result;
use crate::fuse::Server;
use crate::layer::Layer;
use crate::store::{HomeLog, MarkKind, Notes};

/// Dropping it keeps the home. Its server must have ended by then.
pub struct KeptHome {
    log: HomeLog,
    layer: Arc<Layer>,
    flusher: Option<Flusher>,
}

/// Lets another thread share the home while it is mounted.
#[derive(Clone)]
pub struct HomeHandle(FlushHandle);

impl KeptHome {
    /// `layer` must have resumed what `log` had kept.
    pub fn start(mut log: HomeLog, layer: Arc<Layer>, server: &Server) -> Result<Self> {
        let kept = RootChanges { root: layer.root().clone(), ..std::mem::take(&mut log.kept) };
        let has_changes = !kept.is_empty();
        let (layers, gates) = (std::slice::from_ref(&layer), vec![server.gate().clone()]);
        let flusher = Flusher::new(layers, gates, log.begin(kept)?, has_changes, Notes::new(), None);
        Ok(Self { log, layer, flusher: Some(flusher) })
    }

    pub fn handle(&self) -> Option<HomeHandle> {
        self.flusher.as_ref().map(|flusher| HomeHandle(flusher.handle()))
    }
}

impl Drop for KeptHome {
    fn drop(&mut self) {
        self.flusher = None;
        if let Err(error) = self.layer.changes().and_then(|changes| self.log.keep(changes)) {
            tracing::warn!("the kept home is as it was last logged: {error}");
        }
    }
}

impl HomeHandle {
    /// Gives the attempt in the folder `to` the home as it is now.
    pub fn share(&self, to: &Path) -> Result<()> {
        let marked = self.0.mark(MarkKind::Snapshot, || {})?;
        self.0.log().share(marked, &HomeLog::make_folder(to)?)
    }
}
