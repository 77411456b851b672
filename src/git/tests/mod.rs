//! Tests against repositories that real git made.

mod dirs;
mod labels;
mod layouts;
mod program;

use std::path::PathBuf;

use tempfile::TempDir;

use super::hermetic;
use crate::change::RelPath;

/// `repo DIR [OPTION...]` makes a repository with one committed file, `f`.
const PRELUDE: &str = r#"repo() { git init -q "$@"; echo 1 >"$1/f"; git -C "$1" add -f f; git -C "$1" commit -qm f; }"#;

struct Folder {
    path: PathBuf,
    _guard: TempDir,
}

impl Folder {
    #[track_caller]
    fn with(script: &str) -> Self {
        let guard = TempDir::new().unwrap();
        let folder = Self { path: guard.path().canonicalize().unwrap(), _guard: guard };
        folder.sh(script);
        folder
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        hermetic::script(&self.path, &format!("{PRELUDE}\n{script}"))
    }
}

fn rel(path: &str) -> RelPath {
    RelPath::new(path).unwrap()
}
