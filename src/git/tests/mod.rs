//! Tests against repositories that real git made.

mod config;
mod dirs;
mod index;
mod labels;
mod layouts;
#[expect(dead_code, reason = "shared with the integration tests, which use the rest")]
#[path = "../../../tests/it/support/needs.rs"]
mod needs;
mod program;
mod refs;

use std::ffi::OsStr;
use std::io::{Seek, Write};
use std::path::PathBuf;
use std::process::Command;

use proptest::sample::select;
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed};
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

    /// Runs git with no shell between, for arguments and output that are not text. `None` if git fails.
    fn git(&self, arguments: &[impl AsRef<OsStr>], input: &[u8]) -> Option<Vec<u8>> {
        let mut stdin = tempfile::tempfile().unwrap();
        stdin.write_all(input).and_then(|()| stdin.rewind()).unwrap();
        let output = hermetic::isolate(&mut Command::new("git"))
            .args(["-c", "core.fsync=none"])
            .args(arguments)
            .current_dir(&self.path)
            .stdin(stdin)
            .env("HOME", "/nonexistent")
            .env_remove("XDG_CONFIG_HOME")
            .output()
            .unwrap();
        output.status.success().then_some(output.stdout)
    }
}

fn rel(path: &str) -> RelPath {
    RelPath::new(path).unwrap()
}

/// The same cases on every run. Shrinking is cut short, since each try starts git.
fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 200, ..Config::default() }
}

/// The records that git prints with `-z`.
fn records(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split(|&byte| byte == 0).filter(|record| !record.is_empty())
}

fn object_format() -> impl Strategy<Value = &'static str> {
    select(&["sha1", "sha256"][..])
}
