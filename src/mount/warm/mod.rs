//! Warm mounts: a FUSE connection that outlives its attempt, so that the next run finds the kernel's caches full.
//!
//! A run serves its own mount, warm or not, with a new layer in a new mount namespace. At its end it makes the kernel
//! forget whatever the attempt changed, and *parks* the rest with the tree's warm server. The next run takes that,
//! and reads the watches' events before its first step.
//!
//! Nothing here can fail a run. Whatever goes wrong, this run or the next one is cold.

mod client;
mod key;
mod message;
mod parked;
mod server;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::process::{Resource, getrlimit};

pub use self::client::{Lease, stop};
pub use self::parked::{Parked, ParkedRoot};
pub use self::server::serve_if_requested;
use super::options::MountOptions;
use crate::fuse::Server;
use crate::git::VisitedRepositories;
use crate::layer::Layer;
use crate::process::Namespace;
use crate::sandbox::Visibility;

/// The most watches that an idle mount holds, or half of the user's limit if that is less.
const MAX_WATCHES: usize = 100_000;

/// Returns a lease if the mounts over `roots` are to be parked afterwards, with the parked ones if they can serve.
pub fn take(
    roots: &[PathBuf],
    options: &MountOptions,
    visibility: Option<&Visibility>,
) -> (Option<Lease>, Option<Parked>) {
    let Some(idle_for) = options.warm else { return (None, None) };
    let take = || {
        if options.elsewhere || options.visible_at.is_some() {
            return Err(io::Error::other("it mounts through fusermount3"));
        }
        // The limit holds for files in memory too, and passing it is fatal.
        if getrlimit(Resource::Fsize).current.is_some() {
            return Err(io::Error::other("the size of files is limited"));
        }
        let (lease, descriptors) = Lease::take(options.store.folder(), key::of(roots, options, visibility)?, idle_for)?;
        Ok((Some(lease), descriptors.map(Parked::from_descriptors).transpose()?))
    };
    take().inspect_err(|error| tracing::debug!("this run is cold: {error}")).unwrap_or_default()
}

/// Ends the attempt's use of its mounts, and parks them. After a failure they are gone.
pub fn park(
    lease: Lease,
    namespace: Namespace,
    servers: Vec<Server>,
    layers: &[Arc<Layer>],
    visited: &VisitedRepositories,
) -> io::Result<()> {
    // From here on no process can use the mounts.
    let Some(mounts) = namespace.detach() else {
        servers.into_iter().for_each(Server::abandon);
        return Err(io::Error::other("it was moved or remounted, or a process outside the attempt is using it"));
    };
    let stopped = Vec::from_iter(servers.into_iter().zip(&mounts.mounts).map(|(server, root)| server.park(root)));
    let mut roots = Vec::new();
    for (stopped, layer) in stopped.into_iter().zip(layers) {
        let (device, server) = stopped?;
        let watched = server.saved.watched_dirs();
        let (layer, nodes) = layer.save_nodes(|dir| watched.contains(&dir))?;
        roots.push(ParkedRoot { device, server, layer, nodes });
    }
    if roots.iter().map(|root| root.server.saved.watch_count()).sum::<usize>() > max_watches() {
        return Err(io::Error::other("it has too many watches"));
    }
    let descriptors = Parked { mounts, roots, outside: visited.parts_outside() }.into_descriptors()?;
    let paths = Vec::from_iter(layers.iter().map(|layer| layer.root().path()));
    lease.park(&Vec::from_iter(descriptors.iter().map(std::os::fd::AsFd::as_fd)), &paths)
}

fn max_watches() -> usize {
    let limit = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches").ok();
    limit.and_then(|limit| limit.trim().parse().ok()).map_or(MAX_WATCHES, |limit: usize| MAX_WATCHES.min(limit / 2))
}
