//! The description of a sandbox: what a step finds at each path, and its limits.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

/// Everything that a sandboxed step can see and use.
#[derive(Debug, Default)]
pub struct Confinement {
    /// What is at each path, none of which leads through a symlink. `/dev` and `/proc` are always there.
    pub places: BTreeMap<PathBuf, Place>,
    /// Symlinks outside the places, with their targets.
    pub links: BTreeMap<PathBuf, PathBuf>,
    /// Whether steps share the host's network.
    pub net: bool,
    /// The addresses of their own loopback at which the host is to listen.
    pub listen: Vec<SocketAddr>,
    /// How many bytes the private places hold together.
    pub max_size: u64,
    /// How many files they hold together.
    pub max_files: u64,
}

/// What a step finds at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The whole of the namespace's mount with this index.
    Mount(usize),
    /// The same path within the mount with this index, which shows the host's root directory.
    View { mount: usize, writable: bool },
    /// The host's own file or directory.
    Host { writable: bool },
    /// An empty directory in memory.
    Private,
    /// Hides a part of a [`Place::Host`], by covering it with something that cannot be opened.
    Mask,
}
