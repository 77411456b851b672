//! Running a test both with and without privileges.
//!
//! Root runs the test a second time by starting this test binary again as `nobody`, so the test's own file operations
//! are unprivileged too. The machine's `/dev/fuse` and mounts are left alone.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::{Run, Scratch, needs};

const BINARY: &str = "OVERLAY_RUN_TEST_BINARY";

/// Runs in a private mount namespace. Gives `/dev/fuse` the mode it has on desktops, and binds both binaries where
/// `nobody` can reach them, which it may not in root's checkout.
const AS_NOBODY: &str = r#"
    stage=$1 tests=$2 binary=$3 && shift 3
    mount -t tmpfs -o mode=755 tmpfs "$stage" && cd "$stage"
    mknod -m 666 fuse c 10 229 && mount --bind fuse /dev/fuse
    : >it && mount --bind "$tests" it
    : >overlay-run && mount --bind "$binary" overlay-run
    exec setpriv --reuid 65534 --regid 65534 --clear-groups --pdeathsig KILL "$stage/it" "$@"
"#;

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// The `overlay-run` under test.
pub fn binary() -> PathBuf {
    std::env::var_os(BINARY).map_or_else(|| env!("CARGO_BIN_EXE_overlay-run").into(), PathBuf::from)
}

/// Runs `test` as the current user and, if that is root, again as `nobody`. The second run repeats the whole test
/// function, so call this once in it, around everything.
#[track_caller]
pub fn each_user(test: impl FnOnce(&Scratch)) {
    test(&Scratch::new());
    if is_root() && needs::tool("unshare") && needs::tool("setpriv") {
        repeat_as_nobody();
    }
}

#[track_caller]
fn repeat_as_nobody() {
    let thread = std::thread::current();
    let name = thread.name().expect("the test runner names each thread after its test");
    let stage = tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().unwrap();
    let path = std::env::var_os("PATH").unwrap_or_default();
    // A closed directory on PATH would turn "not found" into "permission denied".
    let is_open = |dir: &std::path::Path| dir.metadata().is_ok_and(|status| status.permissions().mode() & 1 != 0);
    let path = std::env::split_paths(&path).filter(|dir| dir.ancestors().all(is_open));
    let outcome = Command::new("unshare")
        .args(["--mount", "sh", "-ec", AS_NOBODY, "sh"])
        .args([stage.path(), &std::env::current_exe().unwrap(), &binary()])
        .args(["--exact", name, "--include-ignored", "--color=never"])
        .env("PATH", std::env::join_paths(path).unwrap())
        .env(BINARY, stage.path().join("overlay-run"))
        .envs([("INSTA_WORKSPACE_ROOT", env!("CARGO_MANIFEST_DIR")), ("INSTA_UPDATE", "no")])
        .stdin(Stdio::null())
        .start()
        .patience(Duration::from_secs(600))
        .finish();
    assert!(outcome.status.success() && outcome.stdout.contains(" 1 passed;"), "as nobody: {outcome}");
    for line in outcome.stderr.lines().filter(|line| line.starts_with(needs::SKIPPED)) {
        needs::announce(&format!("{line} (as nobody)"));
    }
}
