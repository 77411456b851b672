//! The throwaway layers through which a sandbox sees the host's home directory, caches and read-only paths.
//!
//! Each is a layer over the host's root directory. Only the parts that [`Visibility`] selects are mounted in the
//! sandbox. They have their own contents and limits, are not part of savepoints, and are never committed.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::TempDir;

use crate::change::Root;
use crate::error::{Context, Result};
use crate::fuse::{Identity, Server};
use crate::layer::{self, Contents, Layer, Limits};
use crate::sandbox::Visibility;
use crate::store::AttemptLock;
use crate::sys::dir::Dir;

/// The user and group that own nothing.
const NOBODY: u32 = 65534;

/// Must be dropped after the namespace in which its points are mounted, and after its servers have been joined.
pub struct ThrowawayLayers {
    /// Empty directories to use as mount points: one for the caller's view, then one for the unprivileged view if there
    /// is one.
    pub points: Vec<PathBuf>,
    servers: Vec<Server>,
    contents: Arc<Contents>,
    _folder: TempDir,
}

impl ThrowawayLayers {
    pub fn new(attempt_lock: &AttemptLock, limits: Limits) -> Result<Self> {
        let making = || "cannot make the sandbox's throwaway space";
        let folder = TempDir::with_prefix_in("throwaway-", attempt_lock.scratch()?).context(making)?;
        let names = ["caller"].into_iter().chain(Visibility::has_unprivileged_view().then_some("stranger"));
        let points: Vec<_> = names.map(|name| folder.path().join(name)).collect();
        points.iter().try_for_each(std::fs::create_dir).context(making)?;
        let contents = Contents::new(Dir::open(folder.path()).context(making)?, 1, limits);
        Ok(Self { points, servers: Vec::new(), contents, _folder: folder })
    }

    /// Serves the mounts over its points. `caller` is how the roots' owners are shown.
    pub fn serve(
        &mut self,
        devices: impl Iterator<Item = OwnedFd>,
        visibility: &Visibility,
        caller: Identity,
    ) -> Result<()> {
        let top = Root::at(Path::new("/")).context(|| "cannot open the root directory")?;
        let stranger = Identity::only(NOBODY, NOBODY, Vec::new());
        for (device, identity) in devices.zip([caller, stranger]) {
            let options = layer::Options { hidden: visibility.hidden_in(top.path()).collect(), ..Default::default() };
            let layer = Arc::new(Layer::new(top.clone(), self.contents.clone(), options)?);
            layer.begin_step("sandbox");
            self.servers.push(Server::start(layer, device, identity, Arc::default())?);
        }
        Ok(())
    }

    pub fn servers(&self) -> &[Server] {
        &self.servers
    }

    pub fn take_servers(&mut self) -> Vec<Server> {
        std::mem::take(&mut self.servers)
    }

    /// Makes all edits made outside so far visible in the mounts.
    pub fn catch_up(&self) {
        self.servers.iter().for_each(Server::catch_up);
    }

    /// Fails if steps exceeded a limit in these layers, or if a write failed through no fault of the step.
    pub fn check(&self) -> Result<()> {
        self.servers.iter().try_for_each(Server::check)?;
        self.contents.check()
    }
}
