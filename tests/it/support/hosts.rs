//! Standing in for a host that lacks something, and keeping the mounts of `--elsewhere` from the machine.

use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountPropagationFlags, mount_change};

use super::{Scratch, each_user, is_root, needs};

/// `script` in user and mount namespaces of its own, where it can break things for itself alone.
pub fn confined(scratch: &Scratch, script: &str) -> Command {
    let mut command = scratch.command("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-ec", script]);
    command
}

#[must_use]
pub fn can_confine() -> bool {
    needs::tool("unshare") && needs::tool("setpriv")
}

/// As root, gives this thread and all that it starts a mount namespace of their own.
pub fn keep_mounts_private() {
    if is_root() {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE).unwrap();
    }
}

/// Whether `--elsewhere` has what it needs. The kernel is asked directly, so that no fault of ours can skip a test.
#[must_use]
pub fn can_run_elsewhere() -> bool {
    use landlock::{AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr};
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    needs::tool("fusermount3") && needs::that(strict.handle_access(AccessFs::Truncate).is_ok(), "Linux 6.2's Landlock")
}

/// As [`each_user`], for a test of `--elsewhere`. Afterwards no mount or private path may be left.
#[track_caller]
pub fn each_user_elsewhere(test: impl FnOnce(&Scratch)) {
    if can_run_elsewhere() {
        keep_mounts_private();
        each_user(|scratch| {
            test(scratch);
            assert_eq!(leftovers(scratch), "");
        });
    }
}

/// The mounts and private paths of `--elsewhere` that exist, and the records of them.
pub fn leftovers(scratch: &Scratch) -> String {
    scratch.sh(r#"grep -F " $TMPDIR/" /proc/self/mounts || :; ls -A "$TMPDIR" | grep ^overlay-run || :
        ls -d "$OVERLAY_RUN_STATE_DIR"/*/mounts/* 2>/dev/null || :"#)
}
