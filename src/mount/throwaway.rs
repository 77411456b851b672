//! The throwaway layers through which a sandbox sees the host's home directory, caches and read-only paths.
//!
//! Each is a layer over the host's root directory. Only the parts that [`Visibility`] selects are mounted in the
//! sandbox. They have their own contents and limits, are not part of savepoints, and are never committed. With
//! `--keep-home`, the caller's view lasts as long as the attempt.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::TempDir;

use super::kept_home::{HomeHandle, KeptHome};
use super::options::MountOptions;
use crate::change::Root;
use crate::error::{Context, Result};
use crate::fuse::{Identity, Server};
use crate::layer::{self, Contents, Layer};
use crate::sandbox::{Sandbox, Visibility};
use crate::store::{AttemptLock, HomeLog};
use crate::sys::dir::Dir;

/// The user and group that own nothing.
const NOBODY: u32 = 65534;

/// Must be dropped after the namespace in which its points are mounted, and after its servers have been joined.
pub struct ThrowawayLayers {
    /// Empty directories to use as mount points: one for the caller's view, then one for that of `/etc` if there is one.
    pub points: Vec<PathBuf>,
    servers: Vec<Server>,
    contents: Arc<Contents>,
    /// Until it is served.
    home_log: Option<HomeLog>,
    home: Option<KeptHome>,
    _folder: TempDir,
}

impl ThrowawayLayers {
    pub fn new(attempt_lock: &AttemptLock, visibility: &Visibility, options: &MountOptions) -> Result<Self> {
        let making = || "cannot make the sandbox's throwaway space";
        let folder = TempDir::with_prefix_in("throwaway-", attempt_lock.scratch()?).context(making)?;
        let names = ["caller"].into_iter().chain(visibility.has_view_for_etc.then_some("etc"));
        let points: Vec<_> = names.map(|name| folder.path().join(name)).collect();
        points.iter().try_for_each(std::fs::create_dir).context(making)?;
        let keeps_home = options.has_kept_home && options.sandbox.is_some_and(|sandbox| sandbox.keep_home);
        let home_log = keeps_home.then(|| HomeLog::open(attempt_lock.folder())).transpose()?;
        let contents = match &home_log {
            Some(log) => Contents::new(log.contents().context(making)?, log.next_content_number, options.limits),
            None => Contents::new(Dir::open(folder.path()).context(making)?, 1, options.limits),
        };
        contents.count_stored(home_log.as_ref().map_or(0, |log| log.bytes));
        Ok(Self { points, servers: Vec::new(), contents, home_log, home: None, _folder: folder })
    }

    /// Serves the mounts over its points. `caller` is how the roots' owners are shown.
    pub fn serve(
        &mut self,
        devices: impl Iterator<Item = OwnedFd>,
        (sandbox, visibility): (&Sandbox, &Visibility),
        caller: Identity,
    ) -> Result<()> {
        let top = Root::at(Path::new("/")).context(|| "cannot open the root directory")?;
        let is_root = rustix::process::geteuid().is_root();
        let for_etc = if is_root { Identity::only(NOBODY, NOBODY, Vec::new()) } else { caller.clone() };
        for (device, (identity, added)) in devices.zip([(caller, None), (for_etc, Some(sandbox.added_files()))]) {
            let hidden = visibility.hidden_in(top.path()).collect();
            let options = layer::Options { hidden, can_shadow_hidden: true, ..Default::default() };
            let layer = Arc::new(Layer::new(top.clone(), self.contents.clone(), options)?);
            let home_log = self.home_log.take();
            let changes = home_log.as_ref().map(|log| &log.kept).or(added.as_ref());
            changes.map_or(Ok(()), |changes| layer.resume(changes))?;
            layer.begin_step("sandbox");
            self.servers.push(Server::start(layer.clone(), device, identity, Arc::default())?);
            if let Some((log, server)) = home_log.zip(self.servers.last()) {
                self.home = Some(KeptHome::start(log, layer, server)?);
            }
        }
        Ok(())
    }

    pub fn home(&self) -> Option<HomeHandle> {
        self.home.as_ref()?.handle()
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
