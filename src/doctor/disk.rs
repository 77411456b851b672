//! The checks of the filesystem that holds the tree.
//!
//! Test files are made in the tree only if no other writable place is on that filesystem. They are removed at once.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::fs::{CWD, RenameFlags};
use tempfile::TempDir;

use super::finding::{Finding, Health};
use crate::attempt::Tree;
use crate::error::{Context, Error, Result};
use crate::sys::dir::mount_of;

/// With fewer inotify watches than this, there are not enough for both an editor and a project with its dependencies.
const FEW_WATCHES: u64 = 16_384;

/// `opened` is the tree with its state directory, if that could be made.
pub fn findings(tree: &Path, opened: Result<Tree>) -> [Finding; 4] {
    let state = opened.map(|tree| tree.store.folder().to_owned());
    let scratch = scratch_beside(tree, state.as_deref().ok());
    let within = |check: fn(&Path) -> Result<&'static str>| match &scratch {
        Ok(scratch) => check(scratch.path()),
        Err(cause) => Err(Error::failed(format!("not tried, since no file can be made on this filesystem: {cause}"))
            .with_hint("a commit needs to write to the tree")),
    };
    let lack = if state.is_ok() { Health::Warning } else { Health::Failed };
    [
        Finding::of("exchange", Health::Warning, within(exchange)),
        Finding::of("reflink", Health::Warning, within(reflink)),
        Finding::of("state-directory", lack, state.and_then(|state| shares_mount(tree, &state))),
        Finding::of("inotify", Health::Warning, watches(tree)),
    ]
}

/// A directory on the tree's filesystem, with the files `a` and `b`.
fn scratch_beside(tree: &Path, state: Option<&Path>) -> std::io::Result<TempDir> {
    let (device, temp) = (tree.metadata()?.dev(), std::env::temp_dir());
    let make = |place| TempDir::with_prefix_in(".overlay-run-doctor-", place);
    let others = state.into_iter().chain([temp.as_path()]);
    let mut others = others.filter(|place| place.metadata().is_ok_and(|found| found.dev() == device));
    let scratch = others.find_map(|place| make(place).ok()).map_or_else(|| make(tree), Ok)?;
    for name in ["a", "b"] {
        fs::write(scratch.path().join(name), name.repeat(4096))?;
    }
    Ok(scratch)
}

fn exchange(scratch: &Path) -> Result<&'static str> {
    rustix::fs::renameat_with(CWD, scratch.join("a"), CWD, scratch.join("b"), RenameFlags::EXCHANGE)
        .map(|()| "a commit swaps each file in one step")
        .context(|| "this filesystem cannot exchange two names, so a file is missing for a moment as it is committed")
        .map_err(|error| error.with_hint("nothing can be lost; ext4, XFS, Btrfs and tmpfs can exchange"))
}

fn reflink(scratch: &Path) -> Result<&'static str> {
    let clone = || -> std::io::Result<()> {
        Ok(rustix::fs::ioctl_ficlone(File::create_new(scratch.join("clone"))?, File::open(scratch.join("a"))?)?)
    };
    clone().map(|()| "this filesystem copies a file without copying its blocks").map_err(|_| {
        Error::failed("this filesystem has none, so the first write to an existing file copies all of it")
            .with_hint("that slows only edits of very large files; Btrfs and XFS have reflinks")
    })
}

fn shares_mount(tree: &Path, folder: &Path) -> Result<String> {
    let mount = |path: &Path| mount_of(path).context(|| format!("cannot open {}", path.display()));
    let state = folder.parent().unwrap_or(folder).display();
    if mount(tree)? == mount(folder)? {
        return Ok(format!("{state} is on the tree's mount"));
    }
    Err(Error::failed(format!("{state} is not on the tree's mount, so a commit copies files instead of moving them"))
        .with_hint("set OVERLAY_RUN_STATE_DIR to a directory on that mount; one that git ignores in the tree will do"))
}

fn watches(tree: &Path) -> Result<String> {
    let raise = |limit: &'static str, to: u32| {
        move |error: Error| {
            error.with_hint(format!("run `sudo sysctl fs.inotify.{limit}={to}`; for a container, on its host"))
        }
    };
    let (more_watches, slow) = (raise("max_user_watches", 524_288), "so the mount caches less and is slower");
    let instance = inotify::init(CreateFlags::CLOEXEC).context(|| format!("no inotify instance is left, {slow}"));
    let instance = instance.map_err(raise("max_user_instances", 1024))?;
    let watch = inotify::add_watch(&instance, tree, WatchFlags::CREATE);
    watch.context(|| format!("the tree cannot be watched, {slow}")).map_err(more_watches)?;
    let limits = ["/proc/sys/fs/inotify/max_user_watches", "/proc/sys/user/max_inotify_watches"];
    match limits.iter().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse::<u64>().ok()).min() {
        Some(limit) if limit < FEW_WATCHES => Err(more_watches(Error::failed(format!(
            "only {limit} directories can be watched; beyond that the mount is slower"
        )))),
        Some(limit) => Ok(format!("up to {limit} directories can be watched")),
        None => Ok("the tree can be watched".into()),
    }
}
