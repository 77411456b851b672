//! The life of a warm mount: when it is replaced, when it ends, and what its server holds.

use rustix::process::Signal;

use crate::live_exec::eventually;
use crate::support::hosts::{can_confine, confined, each_user_elsewhere};
use crate::support::{Run, each_user};
use crate::warm_helpers::{
    OVERFLOW, WHICH, builder, mount_of, mounts_of, read_all, server, servers, stop, wait_for_no_server, warm,
};

#[test]
fn after_an_overflow_the_run_starts_cold_and_the_next_is_warm() {
    each_user(|scratch| {
        scratch.sh("mkdir noise; echo old >f");
        let first = read_all(scratch, &[]);
        scratch.sh(&format!("{OVERFLOW}; echo new >f"));
        let outcome = warm(scratch, &[], "cat f").succeeds();
        assert_ne!(mount_of(&outcome), first);
        assert_eq!((read_all(scratch, &[]), &*outcome.stdout), (mount_of(&outcome), "new\n"));
    });
}

#[test]
fn the_server_ends_when_the_tree_or_the_state_directory_goes() {
    each_user(|scratch| {
        let replace = "mkdir tree; echo new >tree/f";
        for change in [format!("mv tree moved; {replace}"), format!("rm -r tree; {replace}"), "rm -r state".into()] {
            scratch.sh("echo old >f");
            read_all(scratch, &[]);
            server(scratch);
            scratch.sh(&format!("cd ..; {change}"));
            wait_for_no_server(scratch);
            assert_eq!(warm(scratch, &[], "cat f").succeeds().stdout, scratch.read("f"));
        }
    });
}

#[test]
fn a_tree_whose_parent_was_replaced_or_that_has_a_new_mount_starts_cold() {
    if !can_confine() {
        return;
    }
    each_user(|scratch| {
        let script = r#"look() { (cd "$OUT/top/tree"; "$OVERLAY_RUN" --warm -- cat d/f); }
            make() { mkdir -p "$1"; echo "$2" >"$1/f"; }
            cd "$OUT"; make top/tree/d first; look
            mv top old; make top/tree/d second; look
            make other third; mount --bind other top/tree/d; look
            umount top/tree/d; look"#;
        assert_eq!(confined(scratch, script).run().succeeds().stdout, "first\nsecond\nthird\nsecond\n");
    });
}

#[test]
fn the_trees_disk_can_be_unmounted_at_once() {
    if !can_confine() {
        return;
    }
    each_user(|scratch| {
        let script = format!(
            r#"look() {{ (cd "$TREE"; "$OVERLAY_RUN" --warm -- sh -c 'cat f; {}'); }}
            for text in first second; do
                cd /; mount -t tmpfs tmpfs "$TREE"; echo $text >"$TREE/f"; look; look; umount "$TREE"
            done"#,
            WHICH.replace('\'', r"'\''")
        );
        let outcome = confined(scratch, &script).run().succeeds();
        let mounts = mounts_of(&outcome);
        assert_eq!(outcome.stdout, "first\nfirst\nsecond\nsecond\n");
        assert!(mounts[0] == mounts[1] && mounts[1] != mounts[2] && mounts[2] == mounts[3], "{outcome}");
        wait_for_no_server(scratch);
    });
}

#[test]
fn another_binary_starts_cold_and_replaces_the_server() {
    each_user(|scratch| {
        let first = read_all(scratch, &[]);
        let old = server(scratch);
        scratch.sh(r#"cp "$OVERLAY_RUN" $OUT/upgraded"#);
        let run = || scratch.command(scratch.out.join("upgraded")).args(["--warm", "--", "sh", "-c", WHICH]).run();
        let second = mount_of(&run().succeeds());
        assert_ne!(second, first);
        assert_eq!(mount_of(&run().succeeds()), second);
        eventually("the old server has ended", || !servers(scratch).contains(&old));
    });
}

#[test]
fn the_server_ends_after_its_time() {
    each_user(|scratch| {
        let first = read_all(scratch, &[]);
        assert_eq!(read_all(scratch, &["--warm-for=10ms"]), first);
        wait_for_no_server(scratch);
        assert_eq!(scratch.sh("find $OVERLAY_RUN_STATE_DIR -name warm.socket"), "");
        read_all(scratch, &["--warm-for=500000000000y"]);
        server(scratch);
        scratch.attempt(&["--warm-for=1m"], "").exits(2).says("--warm");
    });
}

#[test]
fn the_server_holds_nothing_of_its_caller_or_the_tree_and_sleeps() {
    each_user(|scratch| {
        scratch.sh(r#"echo old >f; "$OVERLAY_RUN" --warm -- cat f 7>&1 8>$OUT/held | cat"#);
        let proc = format!("/proc/{}", server(scratch).as_raw_nonzero());
        let switches = format!("grep ctxt_switches {proc}/status");
        let edit = format!("{switches}; echo new >f; sleep 0.3");
        eventually("it does not wake", || scratch.sh(&edit) == scratch.sh(&switches));
        assert_eq!(scratch.sh(&format!("ls -l {proc}/fd | grep -e pipe: -e held -e $TREE || :")), "");
        assert_eq!(scratch.sh(&format!("cut -d' ' -f7 {proc}/stat; readlink {proc}/cwd")), "0\n/\n");
        assert_eq!(scratch.sh(&format!("grep $TREE {proc}/mountinfo || :")), "");
    });
}

#[test]
fn a_run_outlives_the_server_and_leaves_no_other() {
    each_user(|scratch| {
        for is_killed in [true, false] {
            let first = read_all(scratch, &[]);
            let mut running = builder(scratch, &[], "echo before >>f; pause; echo after >>f").start();
            scratch.while_paused(&mut running, |_| {
                match is_killed {
                    true => rustix::process::kill_process(server(scratch), Signal::KILL).unwrap(),
                    false => drop(stop(scratch)),
                }
                wait_for_no_server(scratch);
            });
            assert_eq!(mount_of(&running.finish().succeeds()), first);
            assert_eq!(servers(scratch), []);
        }
        assert_eq!(scratch.read("f"), "before\nafter\n".repeat(2));
    });
}

#[test]
fn a_run_starts_cold_if_the_server_does_not_answer() {
    each_user(|scratch| {
        let first = read_all(scratch, &[]);
        let server = server(scratch);
        rustix::process::kill_process(server, Signal::STOP).unwrap();
        let outcome = warm(scratch, &[], "echo new >f");
        rustix::process::kill_process(server, Signal::CONT).unwrap();
        assert_ne!(mount_of(&outcome.succeeds()), first);
        assert_eq!(warm(scratch, &[], "cat f").succeeds().stdout, "new\n");
    });
}

#[test]
fn a_killed_run_is_kept_and_takes_the_mount_with_it() {
    each_user(|scratch| {
        scratch.sh("echo old >f");
        let first = read_all(scratch, &[]);
        let mut running = builder(scratch, &["-k", "--name=a"], "echo new >f; pause").start();
        scratch.while_paused(&mut running, |running| {
            scratch.sh(r#""$OVERLAY_RUN" status a"#);
            running.signal(Signal::KILL);
        });
        assert_eq!(mount_of(&running.finish()), first);
        wait_for_no_server(scratch);
        assert_eq!(warm(scratch, &[], "cat f").succeeds().stdout, "old\n");
        scratch.overlay(&["commit", "a"]).run().succeeds();
        assert_eq!(warm(scratch, &[], "cat f").succeeds().stdout, "new\n");
    });
}

#[test]
fn a_signal_a_timeout_or_a_missing_command_leaves_the_mount_warm() {
    each_user(|scratch| {
        let first = read_all(scratch, &[]);
        let mut running = builder(scratch, &[], "touch f; pause; sleep 600").start();
        scratch.while_paused(&mut running, |running| running.signal(Signal::TERM));
        running.finish().exits(143);
        warm(scratch, &["--timeout=0.2"], "touch f; sleep 600").exits(124);
        scratch.overlay(&["--warm", "--", "no-such-command"]).run().exits(127);
        let outcome = warm(scratch, &[], "ls").succeeds();
        assert_eq!((mount_of(&outcome), &*outcome.stdout), (first, ""));
    });
}

#[test]
fn a_run_elsewhere_is_cold() {
    each_user_elsewhere(|scratch| {
        scratch.attempt(&["--warm", "--elsewhere"], "echo new >f").succeeds();
        assert_eq!((scratch.read("f"), servers(scratch)), ("new\n".into(), vec![]));
    });
}

#[test]
fn the_users_config_can_set_it_but_the_trees_cannot() {
    each_user(|scratch| {
        scratch.sh(r#"mkdir -p ~/.config/overlay-run; echo 'warm-for = "1h"' >~/.config/overlay-run/config.toml
            printf '[profile.p]\nwarm = true\n' >.overlay-run.toml"#);
        scratch.attempt(&["-p", "p"], "").exits(2).says("cannot set `warm`");
        scratch.attempt(&[], "").succeeds();
        assert_eq!(servers(scratch), []);
        scratch.sh("echo 'warm = true' >>~/.config/overlay-run/config.toml");
        let first = mount_of(&scratch.attempt(&[], WHICH).succeeds());
        scratch.overlay(&["start", "a"]).run().succeeds();
        scratch.overlay(&["stop"]).run().succeeds().says("stopped a");
        assert_eq!(mount_of(&scratch.attempt(&[], WHICH).succeeds()), first);
    });
}
