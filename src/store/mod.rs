//! The state directory: its layout, formats, locks and clean-up. `docs/storage.md` draws the layout.
//!
//! Each tree has a folder, and each attempt has a folder within that. An attempt is kept if its folder holds a
//! manifest. It is in use if someone holds the `flock` on that folder. So a run that dies leaves no state to repair.

mod attempt_lock;
pub mod format;
mod manifest;
mod moves;
mod name;
#[cfg(test)]
mod tests;
mod trash;
mod validate;

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, StatxFlags};

pub use self::attempt_lock::{AttemptLock, DISCARDED};
pub use self::manifest::{CONTENTS, Manifest, relocate, run_file, runs, stored_contents};
pub use self::name::Name;
pub use self::trash::{Summary, Trashed};
pub use self::validate::validate;
use crate::error::{Context, Error, Result};
use crate::sys::dir::Dir;
use crate::sys::mounts::{self, Mount};
use crate::sys::stat::Time;

/// The folder, within [`Store::commits_dir`], of the commit that is under way or was interrupted.
pub const PENDING: &str = "pending";

/// Up to this many files are synced one by one. Beyond it, syncing their whole filesystem is quicker.
pub const FEW_FILES: usize = 8;

/// Where state lives unless the caller says otherwise.
pub fn default_state_dir() -> Result<PathBuf> {
    state_dir_from(|name| std::env::var_os(name))
}

fn state_dir_from(variable: impl Fn(&str) -> Option<OsString>) -> Result<PathBuf> {
    let path = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let absolute = |name| path(name).filter(|path| path.is_absolute());
    path("OVERLAY_RUN_STATE_DIR")
        .or_else(|| Some(absolute("XDG_STATE_HOME")?.join("overlay-run")))
        .or_else(|| Some(absolute("HOME")?.join(".local/state/overlay-run")))
        .ok_or_else(|| {
            Error::failed("there is no state directory, because HOME is not set to an absolute path")
                .with_hint("set OVERLAY_RUN_STATE_DIR to a directory that you can write")
        })
}

/// One tree's folder in the state directory.
#[derive(Clone, Debug)]
pub struct Store {
    state_dir: PathBuf,
    folder: PathBuf,
    tree: PathBuf,
}

/// A kept attempt, as listed.
#[derive(Clone, Debug)]
pub struct KeptInfo {
    pub name: Name,
    pub kept_at: Time,
    /// The space that it takes on disk.
    pub bytes: u64,
    pub runs: usize,
    pub in_use: bool,
}

impl Store {
    /// Opens the folder of `tree`, making whatever is missing.
    pub fn open(state_dir: &Path, tree: &Path) -> Result<Self> {
        let tree = tree.canonicalize().context(|| format!("cannot open the tree {}", tree.display()))?;
        let key = key(&tree).context(|| format!("cannot identify the tree {}", tree.display()))?;
        let open = || -> io::Result<Self> {
            let attempts = state_dir.join(&key).join("attempts");
            make_private(&attempts)?;
            rustix::fs::access(&attempts, Access::WRITE_OK)?;
            let state_dir = state_dir.canonicalize()?;
            let store = Self { folder: state_dir.join(&key), state_dir, tree };
            if let Err(error) = store.follow_move() {
                tracing::debug!("what was stored for the tree's earlier path stays there: {error}");
            }
            Ok(store)
        };
        open().context(|| format!("cannot write to the state directory {}", state_dir.display())).map_err(|error| {
            error.with_hint("make it writable, or set OVERLAY_RUN_STATE_DIR to a directory that you can write")
        })
    }

    /// The whole state directory, with no symlink in its path.
    pub fn state_dir(&self) -> &Path {
        &self.state_dir
    }

    pub fn tree(&self) -> &Path {
        &self.tree
    }

    /// This tree's folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn attempts_dir(&self) -> PathBuf {
        self.folder.join("attempts")
    }

    /// Where journals and undo records go. It does not exist before the first commit.
    pub fn commits_dir(&self) -> PathBuf {
        self.folder.join("commits")
    }

    /// Holds a symlink to each directory in which a run with `--elsewhere` has its mounts.
    pub fn mounts_dir(&self) -> PathBuf {
        self.folder.join("mounts")
    }

    /// The file whose `flock` gives the right to commit to `root`, which other trees may share.
    pub fn lock_file(&self, root: &Path) -> io::Result<PathBuf> {
        let locks = self.state_dir.join("locks");
        make_private(&locks)?;
        Ok(locks.join(key(root)?))
    }

    /// The kept attempts, oldest first.
    pub fn kept(&self) -> Result<Vec<KeptInfo>> {
        let mut kept = Vec::new();
        for name in self.entries()?.iter().filter_map(|entry| Name::new(entry).ok()) {
            match self.describe(name.clone()) {
                Ok(info) => kept.extend(info),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error).context(|| format!("cannot read the attempt {name}")),
            }
        }
        kept.sort_by(|one, other| (one.kept_at, &one.name).cmp(&(other.kept_at, &other.name)));
        Ok(kept)
    }

    fn describe(&self, name: Name) -> io::Result<Option<KeptInfo>> {
        let path = self.attempts_dir().join(name.as_str());
        let runs = runs(&Dir::open(&path)?)?;
        let Some(&last) = runs.last() else { return Ok(None) };
        let kept_at = fs::metadata(path.join(run_file(last)))?.modified()?.into();
        let files = fs::read_dir(&path)?.chain(fs::read_dir(path.join(CONTENTS))?);
        let found = files.filter_map(|entry| entry.ok()?.metadata().ok());
        let bytes = found.filter(fs::Metadata::is_file).map(|file| file.blocks() * 512).sum();
        let in_use = matches!(fs::File::open(&path)?.try_lock_shared(), Err(fs::TryLockError::WouldBlock));
        Ok(Some(KeptInfo { name, kept_at, bytes, runs: runs.len(), in_use }))
    }

    /// The latest run of a kept attempt and its content directory, whether or not it is in use.
    pub fn peek(&self, name: &Name) -> Result<(Manifest, Dir)> {
        let path = self.attempts_dir().join(name.as_str());
        let manifest = if path.exists() { manifest::latest(&path, &self.tree)? } else { None };
        let manifest = manifest.ok_or_else(|| not_kept(name))?;
        Ok((manifest, Dir::open(&path.join(CONTENTS)).context(|| format!("cannot read the attempt {name}"))?))
    }

    fn entries(&self) -> Result<Vec<String>> {
        let dir = self.attempts_dir();
        let names = Dir::open(&dir).and_then(|dir| dir.list(b""));
        let names = names.context(|| format!("cannot list {}", dir.display()))?;
        Ok(names.into_iter().filter_map(|name| String::from_utf8(name).ok()).collect())
    }
}

/// The name of a marker file in the pending folder. It exists while that commit may still alter the attempt `name`.
pub fn pending_marker(name: &Name) -> String {
    format!("attempt.{name}")
}

/// Makes a directory, and any that are missing above it, with mode 0700.
pub fn make_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn not_kept(name: &Name) -> Error {
    Error::failed(format!("this tree has no kept attempt named {name}"))
        .with_hint("`overlay-run list` shows the kept attempts")
}

/// The name under which a directory's state is stored. It hashes the path and, inside another attempt, that attempt's
/// mount.
fn key(path: &Path) -> io::Result<String> {
    let mut identity = path.as_os_str().as_bytes().to_vec();
    if rustix::fs::statfs(path).is_ok_and(|found| found.f_type == libc::FUSE_SUPER_MAGIC) {
        let mount = rustix::fs::statx(rustix::fs::CWD, path, AtFlags::empty(), StatxFlags::MNT_ID)?.stx_mnt_id;
        if let Some(source) = overlay_source(&mounts::list()?, mount) {
            identity.push(0);
            identity.extend(source);
        }
    }
    Ok(key_of(&identity))
}

fn key_of(identity: &[u8]) -> String {
    format!("{:032x}", xxhash_rust::xxh3::xxh3_128(identity))
}

fn overlay_source(mounts: &[Mount], id: u64) -> Option<&[u8]> {
    mounts.iter().find(|mount| mount.id == id && mount.kind == b"fuse.overlay-run").map(|mount| &mount.source[..])
}
