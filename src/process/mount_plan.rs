//! The directories to mount over, and the check that they can be mounted over together.

use std::fs;
use std::path::PathBuf;

use crate::error::{Context, Error, Result};

/// Where to mount.
#[derive(Clone, Debug)]
pub struct MountPlan {
    /// Directories, none inside another.
    pub points: Vec<PathBuf>,
    /// Shown as the source in `mountinfo`, beside the type `fuse.overlay-run`.
    pub source: String,
}

/// Canonicalizes `points`. Fails if one is `/` or contains another.
pub fn resolve(points: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut resolved: Vec<PathBuf> = Vec::new();
    for point in points {
        let point = fs::canonicalize(point).context(|| format!("cannot mount over {}", point.display()))?;
        // Paths start beneath a mount over the root directory, so it would capture nothing.
        if point.parent().is_none() {
            return Err(Error::usage("the root directory cannot be the tree")
                .with_hint("run from the project's directory, or name it with `--tree`"));
        }
        if let Some(other) = resolved.iter().find(|other| other.starts_with(&point) || point.starts_with(other)) {
            let (one, other) = (point.display(), other.display());
            return Err(Error::failed(format!("cannot mount over both {other} and {one}: one holds the other")));
        }
        resolved.push(point);
    }
    Ok(resolved)
}
