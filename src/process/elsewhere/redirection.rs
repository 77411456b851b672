//! Turns a step that would start in the real roots into one that starts in their mounts at a private path.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::landlock;
use super::mount_dir::MountDir;
use crate::error::{Error, Result};
use crate::process::Launch;

/// Its paths are strings, so that any of them can be serialised.
#[derive(Clone, Serialize, Deserialize)]
pub struct Redirection {
    mount_dir: OsString,
    temp: OsString,
    /// Each root, and where it is mounted.
    points: Vec<(OsString, OsString)>,
    /// The directories that steps may not write to: the roots and the state directory.
    protected: Vec<OsString>,
}

impl Redirection {
    pub fn new(mount_dir: &MountDir, protected: Vec<PathBuf>) -> Self {
        let points = mount_dir.roots.iter().zip(&mount_dir.points).map(|(root, point)| (root.into(), point.into()));
        let protected = protected.into_iter().map(Into::into).collect();
        Self { mount_dir: mount_dir.path().into(), temp: mount_dir.temp().into(), points: points.collect(), protected }
    }

    /// Redirects `launch`, and returns the Landlock ruleset that keeps it from writing to the real roots.
    pub fn apply(&self, launch: &mut Launch) -> Result<OwnedFd> {
        launch.cwd = self.mounted_path(&launch.cwd).ok_or_else(|| {
            Error::usage(format!("--elsewhere cannot start in {}, which is outside the tree", launch.cwd.display()))
                .with_hint("from there every path leads to the real tree; change into the tree first")
        })?;
        self.redirect_variables(launch);
        landlock::prepare(&Vec::from_iter(self.protected.iter().map(PathBuf::from)), self.mount_dir.as_ref(), launch)
    }

    /// Where the mounts show `path`, if it is in a root.
    fn mounted_path(&self, path: &Path) -> Option<PathBuf> {
        let (point, rest) =
            self.points.iter().find_map(|(root, point)| Some((point, path.strip_prefix(root).ok()?)))?;
        Some(Path::new(point).components().chain(rest.components()).collect())
    }

    /// Rewrites `PATH`, `GIT_*` and `PWD` so that they lead into the mounts. Replaces `TMPDIR` if it would be
    /// read-only.
    fn redirect_variables(&self, launch: &mut Launch) {
        let moved = |path: PathBuf| self.mounted_path(&path).unwrap_or(path);
        for (name, value) in &mut launch.env {
            if name == "PATH" {
                *value = std::env::join_paths(std::env::split_paths(value).map(moved)).unwrap_or(value.clone());
            } else if name.as_encoded_bytes().starts_with(b"GIT_") {
                *value = moved(value.clone().into()).into();
            }
        }
        let temp = launch.env.iter().find(|(name, value)| name == "TMPDIR" && !value.is_empty());
        let temp = Path::new(temp.map_or("/tmp".as_ref(), |(_, value)| value.as_os_str())).canonicalize();
        // The Landlock rules forbid creating anything in a directory that holds a root.
        let is_read_only = temp.is_ok_and(|temp| {
            self.protected.iter().map(Path::new).any(|path| path.starts_with(&temp) || temp.starts_with(path))
        });
        let own = [("PWD", launch.cwd.clone().into())].into_iter();
        for (name, value) in own.chain(is_read_only.then(|| ("TMPDIR", self.temp.clone()))) {
            launch.env.retain(|(other, _)| other != name);
            launch.env.push((name.into(), value));
        }
    }
}
