//! Hosts without user namespaces. Each limit that is set here belongs to a user namespace of the test's own.

use std::fs;

use crate::support::hosts::{can_confine, can_run_elsewhere, confined, each_user_elsewhere, keep_mounts_private};
use crate::support::{Outcome, Run, Scratch, each_user, needs};

/// Tries a plain run, `doctor`, and then the main job with `--elsewhere`.
const SESSION: &str = r#"
    run() { "$OVERLAY_RUN" "$@" && echo 0 || echo $?; }
    git init -q; echo old >tracked; git add .; git commit -qm base; echo old >untracked
    run -- sh -c 'echo the command ran'
    "$OVERLAY_RUN" doctor >"$HOME/doctor" || echo "doctor $?"
    "$OVERLAY_RUN" doctor --elsewhere >/dev/null
    run --elsewhere -- sh -c 'echo new >tracked; rm untracked; exit 3'; cat tracked untracked
    run --elsewhere -- sh -c 'echo new >"$TREE/tracked" || exit 4'; cat tracked
    run --elsewhere --verify 'grep -q new tracked' --git-commit done -- sh -c 'echo new >tracked; rm untracked'
    ls; git show --format=%s --name-only; ls -A "$TMPDIR"; ! grep -F " $TMPDIR/" /proc/self/mounts
"#;

fn check_session(scratch: &Scratch, outcome: Outcome) -> Outcome {
    let outcome = outcome.succeeds().says("add `--elsewhere`");
    assert_eq!(outcome.stdout, "125\ndoctor 125\n3\nold\nold\n4\nold\n0\ntracked\ndone\n\ntracked\n", "{outcome}");
    let doctor = fs::read_to_string(scratch.home.join("doctor")).unwrap();
    for words in ["failed   user-namespaces", "failed   mount", "ok       elsewhere", "doctor --apparmor-profile"] {
        assert!(doctor.contains(words), "{doctor}");
    }
    outcome
}

/// Every id is mapped, so that `fusermount3` is setuid root there, as it is on a real host.
#[test]
fn an_ordinary_user_is_offered_both_remedies_and_elsewhere_does_the_main_job() {
    if !(needs::root() && can_confine() && can_run_elsewhere()) {
        return;
    }
    keep_mounts_private();
    let scratch = Scratch::new();
    scratch.sh(r#"
        mkdir "$OVERLAY_RUN_STATE_DIR" $OUT/stage; chown 65534:65534 . "$HOME" "$TMPDIR" "$OVERLAY_RUN_STATE_DIR"
        mount -t tmpfs -o mode=755 tmpfs $OUT/stage; mknod -m 666 $OUT/stage/fuse c 10 229
        mount --bind $OUT/stage/fuse /dev/fuse; umount $OUT/stage; : >$OUT/overlay-run"#);
    let host = r#"
        echo 0 >/proc/sys/user/max_user_namespaces; mount --bind "$OVERLAY_RUN" $OUT/overlay-run
        OVERLAY_RUN=$OUT/overlay-run exec setpriv --reuid 65534 --regid 65534 --clear-groups sh -ec "$SESSION""#;
    let mut command = scratch.command("unshare");
    command.args(["--user", "--mount", "sh", "-ec", r#"pause; exec sh -ec "$HOST""#]);
    let mut running = command.envs([("HOST", host), ("SESSION", SESSION)]).start();
    scratch.while_paused(&mut running, |running| {
        for map in ["uid_map", "gid_map"] {
            fs::write(format!("/proc/{}/{map}", running.child.id()), "0 0 65536").unwrap();
        }
    });
    check_session(&scratch, running.finish()).says("cannot create a user namespace").says("doctor --apparmor-profile");
}

/// Any user can set this up. Its root could do without a user namespace, so mount namespaces are switched off too.
#[test]
fn with_no_namespace_at_all_elsewhere_does_the_main_job() {
    each_user_elsewhere(|scratch| {
        if can_confine() {
            let host = "for kind in user mnt pid; do echo 0 >/proc/sys/user/max_${kind}_namespaces; done";
            check_session(scratch, confined(scratch, &format!("{host}; {SESSION}")).run())
                .says("cannot create a mount namespace");
        }
    });
}

#[test]
fn the_start_up_error_offers_both_remedies() {
    each_user(|scratch| {
        if can_confine() {
            let run = r#"echo 0 >/proc/sys/user/max_user_namespaces
                setpriv --bounding-set -sys_admin "$OVERLAY_RUN" -- touch "$OUT/ran""#;
            confined(scratch, run).run().exits(125).says("doctor --apparmor-profile").says("--elsewhere");
            assert!(!scratch.out.join("ran").exists());
        }
    });
}
