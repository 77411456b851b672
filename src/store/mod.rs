//! The state directory: its layout, formats, locks and clean-up. `docs/storage.md` draws the layout.
//!
//! Each tree has a folder, and each attempt has a folder within that. An attempt is kept if its log has a mark. It is in
//! use if someone holds the `flock` on its folder. So a log that goes on past its last mark, in a folder that nobody
//! holds, is that of a run that died.

mod attempt_lock;
pub mod format;
mod format_1;
mod home;
mod log;
mod manifest;
mod moves;
mod name;
mod orphans;
mod run_writer;
mod stored_runs;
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
pub use self::format_1::{GUARD, run_file, runs};
pub use self::home::HomeLog;
pub use self::log::{Delta, LOG, MarkKind, Notes, Numbered, Scope};
pub use self::manifest::{CONTENTS, FEW_FILES, Manifest, relocate, stored_contents};
pub use self::name::Name;
pub use self::orphans::{Orphan, stored_root};
pub use self::run_writer::{Appender, Marked, write_only_run};
use self::stored_runs::{Status, Which};
pub use self::trash::{Summary, Trashed};
pub use self::validate::validate;
use crate::error::{Context, Error, Result};
use crate::sys::dir::Dir;
use crate::sys::mounts::{self, Mount};
use crate::sys::stat::Time;

/// The folder, within [`Store::commits_dir`], of the commit that is under way or was interrupted.
pub const PENDING: &str = "pending";

/// The socket in an attempt's folder while it is live, and while it is running.
pub const LIVE_SOCKET: &str = "live.socket";
pub const RUN_SOCKET: &str = "run.socket";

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
            if let Err(error) = store.record_path() {
                tracing::debug!("`gc` may not find this folder once the tree is gone: {error}");
            }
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

    /// The kept attempts, oldest first. They include any run that died and could not be recovered.
    pub fn kept(&self) -> Result<Vec<KeptInfo>> {
        self.list(|status, in_use| status.is_kept() || (status.is_unfinished && !in_use))
    }

    /// The attempts that are running and have no kept run yet, oldest first.
    pub fn running(&self) -> Result<Vec<KeptInfo>> {
        self.list(|status, in_use| !status.is_kept() && status.is_unfinished && in_use)
    }

    /// The names of the attempts in any state but discarded.
    pub fn names(&self) -> Result<Vec<Name>> {
        Ok(self.entries()?.iter().filter_map(|entry| Name::new(entry).ok()).collect())
    }

    /// Whether a process has locked the attempt `name`.
    pub fn is_locked(&self, name: &Name) -> bool {
        let Ok(lock) = fs::File::open(self.attempts_dir().join(name.as_str())) else { return false };
        let is_locked = matches!(lock.try_lock_shared(), Err(fs::TryLockError::WouldBlock));
        let _ = lock.unlock();
        is_locked
    }

    fn list(&self, wanted: impl Fn(&Status, bool) -> bool) -> Result<Vec<KeptInfo>> {
        let mut listed = Vec::new();
        for name in self.names()? {
            match self.describe(name.clone(), &wanted) {
                Ok(info) => listed.extend(info),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error).context(|| format!("cannot read the attempt {name}")),
            }
        }
        listed.sort_by(|one, other| (one.kept_at, &one.name).cmp(&(other.kept_at, &other.name)));
        Ok(listed)
    }

    fn describe(&self, name: Name, wanted: impl Fn(&Status, bool) -> bool) -> io::Result<Option<KeptInfo>> {
        let path = self.attempts_dir().join(name.as_str());
        let folder = Dir::open(&path)?;
        if Status::of(&folder)?.is_empty() {
            return Ok(None);
        }
        // The status is read again under the lock, or a run that ends meanwhile would look like one that died.
        let lock = fs::File::open(&path)?;
        let in_use = matches!(lock.try_lock_shared(), Err(fs::TryLockError::WouldBlock));
        let status = Status::of(&folder);
        let _ = lock.unlock();
        let Some(status) = Some(status?).filter(|status| wanted(status, in_use)) else { return Ok(None) };
        let files = fs::read_dir(&path)?.chain(fs::read_dir(path.join(CONTENTS)).into_iter().flatten());
        let found = files.filter_map(|entry| entry.ok()?.metadata().ok());
        let bytes = found.filter(fs::Metadata::is_file).map(|file| file.blocks() * 512).sum();
        Ok(Some(KeptInfo { name, kept_at: status.kept_at, bytes, runs: status.numbers, in_use }))
    }

    /// The latest kept run of an attempt and its content directory, whether or not it is in use.
    pub fn peek(&self, name: &Name) -> Result<(Manifest, Dir)> {
        let path = self.attempts_dir().join(name.as_str());
        let is_free =
            || fs::File::open(&path).is_ok_and(|lock| lock.try_lock_shared().is_ok() && lock.unlock().is_ok());
        match self.read_folder(&path, Which::LastKept)? {
            // A run that died can be read even where it cannot be recovered, as on a full disk.
            None if is_free() => self.read_folder(&path, Which::Latest)?,
            found => found,
        }
        .ok_or_else(|| not_kept(name))
    }

    /// As [`Self::peek`], but gives the last state that was logged, even by a run that has not ended.
    pub fn peek_running(&self, name: &Name) -> Result<(Manifest, Dir)> {
        self.read_folder(&self.attempts_dir().join(name.as_str()), Which::Latest)?.ok_or_else(|| not_kept(name))
    }

    /// As [`Self::peek`], but gives the run or checkpoint `number`.
    pub fn peek_at(&self, name: &Name, number: usize) -> Result<(Manifest, Dir)> {
        match self.read_folder(&self.attempts_dir().join(name.as_str()), Which::Run(number))? {
            Some(found) => Ok(found),
            None => Err(no_such_number(name, number, self.peek_running(name)?.0.numbered.len())),
        }
    }

    /// As [`Self::peek`], for an attempt's folder anywhere in this tree's folder.
    pub fn peek_folder(&self, path: &Path) -> Result<(Manifest, Dir)> {
        self.read_folder(path, Which::LastKept)?.ok_or_else(|| format::damaged(&path.join(LOG), "it has no run"))
    }

    fn read_folder(&self, path: &Path, which: Which) -> Result<Option<(Manifest, Dir)>> {
        let reading = || format!("cannot read {}", path.display());
        let folder = match Dir::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            folder => folder.context(reading)?,
        };
        let Some(manifest) = stored_runs::read(&folder, path, which, &self.tree)? else { return Ok(None) };
        Ok(Some((manifest, folder.dir(CONTENTS.as_bytes()).context(reading)?)))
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

/// The error for a run or a checkpoint that the attempt `name` lacks. `last` is its highest number.
pub fn no_such_number(name: &Name, number: usize, last: usize) -> Error {
    let hint = match last {
        0 => format!("it has none; `overlay-run checkpoint {name}` takes one"),
        last => format!("its last is number {last}; `overlay-run show {name}` lists them"),
    };
    Error::usage(format!("the attempt {name} has no run {number}, and no checkpoint of that number")).with_hint(hint)
}

pub fn not_kept(name: &Name) -> Error {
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
