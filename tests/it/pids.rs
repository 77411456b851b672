//! The process ids and the lifetimes of a step's processes.

use crate::process::DAEMONS;
use crate::support::hosts::{can_confine, confined};
use crate::support::{Run, each_user};

/// Sets `$supervisor` and `$launcher` in a builder.
const ANCESTORS: &str = "supervisor=$PPID; launcher=$(cut -d' ' -f4 /proc/$PPID/stat);";

#[test]
fn a_step_and_the_host_see_each_other_under_the_same_pids() {
    each_user(|scratch| {
        let builder = "kill -0 $CALLER; test -d /proc/$CALLER; readlink /proc/self/ns/pid; echo $$ >$OUT/lock; pause";
        let script = format!(r#"readlink /proc/self/ns/pid; CALLER=$$ "$OVERLAY_RUN" -- sh -ec '{builder}'"#);
        let mut running = scratch.command("sh").args(["-ec", &script]).start();
        scratch.while_paused(&mut running, |_| scratch.sh("grep -q CALLER /proc/$(cat $OUT/lock)/cmdline"));
        let output = running.finish().succeeds().stdout;
        assert_eq!(output.lines().next(), output.lines().nth(1));
    });
}

#[test]
fn stopped_and_fast_forking_processes_end_with_their_step() {
    each_user(|scratch| {
        // Each process starts the next and exits, so no pid stays valid for long.
        let hop = "hop() { test -d $OUT && { hop & }; }; hop;";
        let stopped = "setsid sleep 600 & kill -STOP $!;";
        let spawner = "(while test -d $OUT; do sleep 600 & sleep 0.01; done) &";
        scratch.attempt(&[], &format!("{hop} {stopped} {spawner} sleep 0.1; echo kept >file")).succeeds();
        assert_eq!(scratch.read("file"), "kept\n");
    });
}

#[test]
fn nothing_outlives_a_killed_launcher_or_supervisor() {
    each_user(|scratch| {
        for victim in ["$launcher", "$supervisor", "0"] {
            let script = format!("{ANCESTORS} {DAEMONS} echo >file; kill -KILL {victim}; sleep 600");
            let outcome = scratch.attempt(&[], &script);
            assert!(!outcome.status.success(), "{outcome}");
            assert_eq!(scratch.sh("ls -A"), "");
        }
    });
}

#[test]
fn the_command_dies_even_if_the_launcher_and_the_supervisor_are_killed_together() {
    each_user(|scratch| {
        let script =
            format!("{ANCESTORS} kill -STOP $launcher $supervisor; kill -KILL $launcher $supervisor; exec sleep 600");
        assert!(!scratch.attempt(&[], &script).status.success());
    });
}

#[test]
fn killing_overlay_run_by_name_would_miss_the_launcher_and_the_supervisor() {
    each_user(|scratch| {
        let names = "for pid in $launcher $supervisor; do cat /proc/$pid/comm; tr -d '\\0' </proc/$pid/cmdline; done";
        let outcome = scratch.attempt(&[], &format!("{ANCESTORS} {names}")).succeeds();
        assert_eq!(outcome.stdout, "overlay-step\noverlay-step".repeat(2));
    });
}

#[test]
fn a_stopped_launcher_or_supervisor_does_not_hold_up_the_run() {
    each_user(|scratch| {
        scratch.attempt(&[], &format!("{ANCESTORS} kill -STOP $supervisor; echo 1 >file")).succeeds();
        scratch.attempt(&[], &format!("{ANCESTORS} kill -STOP $launcher; echo 2 >>file")).succeeds();
        assert_eq!(scratch.read("file"), "1\n2\n");
    });
}

#[test]
fn a_step_runs_and_is_ended_where_proc_belongs_to_another_pid_namespace() {
    each_user(|scratch| {
        if can_confine() {
            let mut command = confined(scratch, r#"unshare --pid --fork "$OVERLAY_RUN" -- sh -ec "$SCRIPT""#);
            command.env("SCRIPT", format!("{DAEMONS} echo kept >file")).run().succeeds();
            assert_eq!(scratch.read("file"), "kept\n");
        }
    });
}
