//! Declaring what a test needs beyond Rust and git: `if !needs::root() { return; }`.
//!
//! A test that cannot run says so on the real stderr, past the test runner's capture. With `OVERLAY_RUN_TEST_STRICT`
//! set, as it is in CI, it fails instead. Unit tests include this file by path.

use std::io::Write;

pub const SKIPPED: &str = "SKIPPED";

/// For a test that only root can run. Use it with `Scratch::new`, not within `each_user`.
#[must_use]
pub fn root() -> bool {
    that(rustix::process::geteuid().is_root(), "root")
}

#[must_use]
pub fn tool(name: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    that(std::env::split_paths(&path).any(|dir| dir.join(name).is_file()), &format!("`{name}` on PATH"))
}

/// Returns `met`, after announcing that the test needs `what` if it is false.
#[must_use]
pub fn that(met: bool, what: &str) -> bool {
    if !met {
        let message = format!("{}: needs {what}", std::thread::current().name().unwrap_or("a test"));
        assert!(std::env::var_os("OVERLAY_RUN_TEST_STRICT").is_none(), "{message}");
        announce(&format!("{SKIPPED} {message}"));
    }
    met
}

/// As [`that`], for a git feature that the host's git may be too old for. This never fails the test, since a
/// distribution's git cannot be had in another version.
#[must_use]
pub fn newer_git(met: bool, what: &str) -> bool {
    if !met {
        announce(&format!("{SKIPPED} {}: needs {what}", std::thread::current().name().unwrap_or("a test")));
    }
    met
}

pub fn announce(line: &str) {
    std::io::stderr().write_all(format!("\n{line}\n").as_bytes()).expect("stderr is writable");
}
