//! A mount between two runs, as a list of descriptors that can be sent over a socket.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::fs::MemfdFlags;
use serde::{Deserialize, Serialize};

use crate::fuse::{ParkedServer, SavedServer};
use crate::layer::SavedLayer;
use crate::process::DetachedMounts;

#[derive(Default)]
pub struct Parked {
    pub mounts: DetachedMounts,
    pub roots: Vec<ParkedRoot>,
    /// The parts of repositories outside the roots that the cached names lead to.
    pub outside: Vec<PathBuf>,
}

pub struct ParkedRoot {
    pub device: OwnedFd,
    pub server: ParkedServer,
    pub layer: SavedLayer,
    pub nodes: File,
}

/// All that is no descriptor. It is in a file in memory, which is the first descriptor of the list.
#[derive(Serialize, Deserialize)]
struct Saved {
    has_users: bool,
    /// Each says whether it has a fanotify group.
    roots: Vec<(SavedServer, SavedLayer, bool)>,
    outside: Vec<std::ffi::OsString>,
}

impl Parked {
    pub fn into_descriptors(self) -> io::Result<Vec<OwnedFd>> {
        let Self { mounts: DetachedMounts { users, mounts }, roots, outside } = self;
        let outside = outside.into_iter().map(Into::into).collect();
        let mut saved = Saved { has_users: users.is_some(), roots: Vec::new(), outside };
        let mut descriptors = Vec::from_iter(users);
        for (mount, ParkedRoot { device, server, layer, nodes }) in mounts.into_iter().zip(roots) {
            saved.roots.push((server.saved, layer, server.opens.is_some()));
            descriptors.extend([device, mount, server.inotify, nodes.into()].into_iter().chain(server.opens));
        }
        let file = File::from(rustix::fs::memfd_create("overlay-run-warm", MemfdFlags::CLOEXEC)?);
        file.write_all_at(&postcard::to_stdvec(&saved).map_err(io::Error::other)?, 0)?;
        descriptors.insert(0, file.into());
        Ok(descriptors)
    }

    pub fn from_descriptors(descriptors: Vec<OwnedFd>) -> io::Result<Self> {
        let mut descriptors = descriptors.into_iter();
        // The kernel drops those that this process has no room for.
        let mut next = || descriptors.next().ok_or(rustix::io::Errno::MFILE);
        let file = File::from(next()?);
        let mut bytes = vec![0; file.metadata()?.len() as usize];
        file.read_exact_at(&mut bytes, 0)?;
        let saved: Saved = postcard::from_bytes(&bytes).map_err(io::Error::other)?;
        let mut mounts = DetachedMounts { users: saved.has_users.then(&mut next).transpose()?, mounts: Vec::new() };
        let mut roots = Vec::new();
        for (saved, layer, has_opens) in saved.roots {
            let (device, mount, inotify, nodes) = (next()?, next()?, next()?, next()?.into());
            let opens = has_opens.then(&mut next).transpose()?;
            mounts.mounts.push(mount);
            roots.push(ParkedRoot { device, server: ParkedServer { saved, inotify, opens }, layer, nodes });
        }
        Ok(Self { mounts, roots, outside: saved.outside.into_iter().map(Into::into).collect() })
    }
}
