//! The directories that a sandbox makes for itself and never takes from the host.

use std::path::Path;

/// Each of these is empty at first, and private to the sandbox.
pub const PRIVATE: [&str; 4] = ["/tmp", "/var/tmp", "/run", "/dev/shm"];

/// Whether `path` can be the steps' home directory. It cannot if showing it would expose the whole host, or a directory
/// that must be private.
pub fn can_be_home(path: &Path) -> bool {
    path.is_absolute() && path.canonicalize().is_ok_and(|it| it.is_dir() && !holds_private(&it) && !is_kernel_path(&it))
}

pub fn holds_private(path: &Path) -> bool {
    PRIVATE.iter().any(|private| Path::new(private).starts_with(path))
}

pub fn is_kernel_path(path: &Path) -> bool {
    ["/dev", "/proc", "/sys"].iter().any(|dir| path.starts_with(dir)) && !path.starts_with("/dev/shm")
}
