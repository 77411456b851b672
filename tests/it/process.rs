//! The command's process tree: what it inherits, how it is signalled, how it ends, and why it may not start.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process_group};

use crate::support::hosts::{can_confine, confined};
use crate::support::{Run, Scratch, each_user, needs};

/// Daemons that hold the test's pipes, so that `finish` fails if one survives.
pub const DAEMONS: &str = "setsid sh -c 'trap \"\" TERM HUP; sleep 600' & (sleep 600 &);";

/// An attempt where part of `/proc` is covered, as in a container, so that the kernel forbids a fresh one.
fn without_fresh_proc(scratch: &Scratch, options: &str, script: &str) -> Command {
    let run = format!("exec setpriv --bounding-set -sys_admin \"$OVERLAY_RUN\" {options} -- sh -ec \"$SCRIPT\"");
    let mut command = confined(scratch, &format!("mount --bind /dev/null /proc/uptime; {run}"));
    command.env("SCRIPT", script);
    command
}

#[test]
fn the_command_keeps_its_arguments_identity_limits_and_signal_state() {
    each_user(|scratch| {
        scratch.sh(r#"cat >"$OUT/show" <<'END'
            printf '[%s]' "$@"; id -u; id -g; umask; ulimit -Sn; pwd; ls /proc/self/fd
            # Signals 33 and up are left out, since the C library keeps that one for its threads.
            exec sed -nE 's/^SigIgn:.{9}/SigIgn:/p; /^(SigBlk|CapEff|CapPrm|CapAmb)/p' /proc/self/status
END"#);
        for set_up in ["umask 027; ulimit -Sn 300", "trap '' PIPE HUP INT; exec 7</dev/null"] {
            let show = |prefix| scratch.sh(&format!(r#"{set_up}; {prefix} sh "$OUT/show" '' 'a b' -- -q"#));
            assert_eq!(show(r#""$OVERLAY_RUN" --"#), show(""));
        }
    });
}

#[test]
fn the_status_survives_a_caller_that_ignores_its_children() {
    each_user(|scratch| {
        if needs::tool("bash") {
            scratch
                .command("bash")
                .args(["-c", r#"trap '' CHLD; exec "$OVERLAY_RUN" -- sh -c 'exit 3'"#])
                .run()
                .exits(3);
        }
    });
}

#[test]
fn an_inherited_directory_descriptor_leads_through_the_mount() {
    each_user(|scratch| {
        let script = "echo >/dev/fd/3/a && echo >/dev/fd/4/tree/b && ls && exit 1";
        assert_eq!(scratch.sh(&format!(r#""$OVERLAY_RUN" -- sh -c '{script}' 3<. 4<.. || test $? = 1"#)), "a\nb\n");
        assert_eq!(scratch.sh("ls -A"), "");
    });
}

#[test]
fn a_command_that_kills_itself_fails_by_that_signal() {
    each_user(|scratch| {
        scratch.attempt(&[], "echo >file; kill -KILL $$").exits(137);
        assert_eq!(scratch.sh("ls -A"), "");
    });
}

#[test]
fn signals_sent_to_overlay_run_reach_the_command() {
    each_user(|scratch| {
        for (name, signal) in
            [("TERM", Signal::TERM), ("HUP", Signal::HUP), ("INT", Signal::INT), ("QUIT", Signal::QUIT)]
        {
            let script = format!("trap 'echo got {name}; exit 9' {name}; echo >file; sleep 600 & pause; wait");
            let mut running = scratch.builder(&[], &script).start();
            scratch.while_paused(&mut running, |running| running.signal(signal));
            let outcome = running.finish();
            assert_eq!(outcome.stdout, format!("got {name}\n"));
            assert!(!outcome.status.success(), "{outcome}");
            assert_eq!(scratch.sh("ls -A"), "");
        }
    });
}

/// The command dies at once, its child tidies up, and the daemon that ignores `SIGTERM` needs `SIGKILL`.
fn outstays_its_time() -> String {
    format!("echo >file; {DAEMONS} sh -c 'trap \"sleep 0.1; echo tidied; exit\" TERM; sleep 600 & wait' & wait")
}

#[test]
fn a_timeout_asks_every_process_to_end_and_then_kills() {
    each_user(|scratch| {
        assert_eq!(scratch.attempt(&["--timeout", "2"], &outstays_its_time()).exits(124).stdout, "tidied\n");
        assert_eq!(scratch.sh("ls -A"), "");
    });
}

#[test]
fn daemons_end_with_their_step() {
    each_user(|scratch| {
        scratch.attempt(&[], &format!("{DAEMONS} echo kept >file")).succeeds();
        assert_eq!(scratch.read("file"), "kept\n");
    });
}

fn kill_while_paused(scratch: &Scratch, mut command: Command, whole_group: bool) {
    let mut running = command.start();
    scratch.while_paused(&mut running, |running| match whole_group {
        true => kill_process_group(Pid::from_child(&running.child), Signal::KILL).unwrap(),
        false => running.signal(Signal::KILL),
    });
    assert_eq!(running.finish().status.signal(), Some(9));
    assert_eq!(scratch.sh("ls -A"), "");
}

#[test]
fn nothing_outlives_a_killed_overlay_run() {
    each_user(|scratch| {
        let script = format!("{DAEMONS} (while :; do echo >>busy; done) & pause; wait");
        kill_while_paused(scratch, scratch.builder(&[], &script), false);
        let scratch = Scratch::new();
        kill_while_paused(&scratch, scratch.builder(&[], &script), true);
    });
}

#[test]
fn without_a_fresh_proc_daemons_still_end_with_their_step() {
    each_user(|scratch| {
        if can_confine() {
            without_fresh_proc(scratch, "", &format!("{DAEMONS} echo kept >file")).run().succeeds();
            assert_eq!(scratch.read("file"), "kept\n");
            let outcome = without_fresh_proc(scratch, "--timeout 2", &outstays_its_time()).run();
            assert_eq!(outcome.exits(124).stdout, "tidied\n");
        }
    });
}

#[test]
fn without_a_fresh_proc_nothing_outlives_a_killed_overlay_run() {
    each_user(|_| {
        for whole_group in [false, true].into_iter().filter(|_| can_confine()) {
            let scratch = Scratch::new();
            let command = without_fresh_proc(&scratch, "", &format!("{DAEMONS} echo >file; pause; wait"));
            kill_while_paused(&scratch, command, whole_group);
        }
    });
}

#[test]
fn the_mount_never_propagates_to_the_caller() {
    each_user(|scratch| {
        if can_confine() {
            let count = r#""$OVERLAY_RUN" -- sh -c 'grep -c fuse.overlay-run - || :' </proc/$$/mountinfo"#;
            let script = format!(
                r#"mount --make-rshared /; test "$({count})" = "$(grep -c fuse.overlay-run /proc/$$/mountinfo)""#
            );
            confined(scratch, &script).run().succeeds();
        }
    });
}

#[test]
fn an_attempt_runs_inside_another() {
    each_user(|scratch| {
        let outcome = scratch.attempt(&[], r#""$OVERLAY_RUN" -- sh -c 'echo inner >file'; cat file; exit 5"#);
        assert_eq!(outcome.exits(5).stdout, "inner\n");
        assert_eq!(scratch.sh("ls -A"), "");
    });
}

#[test]
fn a_host_that_lacks_something_is_explained_and_the_command_does_not_start() {
    let run = r#""$OVERLAY_RUN" -- touch "$OUT/ran""#;
    let unprivileged = format!("setpriv --bounding-set -sys_admin {run}");
    let bare_dev = "mount -t tmpfs tmpfs /dev";
    let cases = [
        (format!("{bare_dev}; {run}"), "cannot open /dev/fuse: No such file", "--device /dev/fuse"),
        (
            format!("{bare_dev}; install -m 0 /bin/sh /dev/fuse; setpriv --bounding-set -dac_override {run}"),
            "cannot open /dev/fuse: Permission denied",
            "chmod 666",
        ),
        (format!("mount --bind /dev/null /dev/fuse; {run}"), "cannot mount over", "the FUSE device"),
        // These limits belong to the test's own user namespace.
        (
            format!("echo 0 >/proc/sys/user/max_user_namespaces; {unprivileged}"),
            "cannot create a user namespace",
            "user.max_user_namespaces",
        ),
        (
            format!("echo 0 >/proc/sys/user/max_mnt_namespaces; {run}"),
            "cannot create a mount namespace",
            "user.max_mnt_namespaces",
        ),
    ];
    each_user(|scratch| {
        for (script, cause, remedy) in cases.iter().filter(|_| can_confine()) {
            confined(scratch, script).run().exits(125).says(cause).says(remedy);
            assert!(!scratch.out.join("ran").exists());
        }
    });
}

#[test]
fn a_command_that_cannot_run_is_explained() {
    each_user(|scratch| {
        scratch.sh(": >plain; printf '#!/bin/sh\\r\\n' >crlf; chmod +x crlf");
        scratch.overlay(&["--", "absent"]).run().exits(127).says("command not found: absent").says("PATH");
        scratch.overlay(&["--", "./plain"]).run().exits(126).says("chmod +x");
        scratch.overlay(&["--", "./crlf"]).run().exits(126).says("interpreter");
    });
}
