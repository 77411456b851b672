//! Controls for the test harness itself: each of its checks is shown to fire.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use rustix::fs::XattrFlags;
use rustix::process::Signal;

use crate::support::{Run, Scratch, each_user, git, is_root, needs};

#[test]
fn a_snapshot_notices_each_kind_of_difference() {
    each_user(|scratch| {
        scratch.sh("echo a >a; echo a >b; ln -s a link; mkdir dir");
        for (edit, expected) in [
            ("chmod 600 a b", r#""./a": mode is 0600, not 0644"#),
            ("ln -f a b", r#""./b": hard link to is "./a", not none"#),
            ("echo z >a", r#""./a": content is "z\n", not "a\n""#),
            ("ln -sf b link", r#""./link": content is "b", not "a""#),
            ("mkfifo dir/pipe", r#""./dir/pipe": unexpected FIFO"#),
            ("rm link", r#""./link": missing"#),
        ] {
            let before = scratch.snapshot();
            scratch.sh(edit);
            assert_eq!(scratch.snapshot().differences(&before)[0], expected);
        }

        let (before, exactly) = (scratch.snapshot(), scratch.exact_snapshot());
        scratch.sh("touch -d @5 dir");
        scratch.snapshot().assert_same(&before);
        assert!(scratch.exact_snapshot().differences(&exactly).iter().any(|line| line.contains("mtime is 5.0")));

        let set = rustix::fs::setxattr(scratch.tree.join("dir"), "user.k", b"v", XattrFlags::empty());
        if needs::that(set.is_ok(), "user xattrs in the temporary directory") {
            assert_eq!(scratch.snapshot().differences(&before), [r#""./dir": xattrs is user.k="v", not none"#]);
        }
    });
}

#[test]
fn an_ordinary_user_can_open_the_fuse_device_and_reach_the_binary() {
    each_user(|scratch| {
        scratch.sh(r#"test -w /dev/fuse; test -x "$OVERLAY_RUN""#);
        assert_eq!(scratch.sh("id -u") == "0\n", is_root());
    });
}

#[test]
fn a_failure_as_nobody_alone_fails_the_test() {
    if is_root() {
        let panic = std::panic::catch_unwind(|| each_user(|_| ())).unwrap_err();
        assert!(panic.downcast_ref::<String>().unwrap().contains("provoked"));
    } else if std::env::var_os("OVERLAY_RUN_TEST_BINARY").is_some() {
        panic!("provoked");
    } else {
        assert!(!needs::root());
    }
}

#[test]
fn a_paused_script_sees_what_was_done_meanwhile() {
    let scratch = Scratch::new();
    let mut running = scratch.command("sh").args(["-ec", "pause; cat note; pause"]).start();
    scratch.while_paused(&mut running, |_| scratch.sh("echo hello >note"));
    scratch.while_paused(&mut running, |running| running.signal(Signal::TERM));
    let outcome = running.finish();
    assert_eq!((outcome.stdout.as_str(), outcome.status.signal()), ("hello\n", Some(libc::SIGTERM)));
}

#[test]
#[should_panic(expected = "hung")]
fn the_watchdog_fails_a_hang() {
    Scratch::new().command("pause").start().patience(Duration::from_millis(50)).finish();
}

#[test]
fn git_reads_no_config_of_the_user() {
    let scratch = Scratch::new();
    std::fs::write(scratch.home.join(".gitconfig"), "[leak]\nkey = 1\n").unwrap();
    assert!(!scratch.sh("git config --list").contains("leak"));
    assert!(scratch.sh("unset GIT_CONFIG_GLOBAL; git config --list").contains("leak"));
    let author = git::script(&scratch.tree, "git init -q; git commit -q --allow-empty -m m; git log --format=%an");
    assert_eq!(author, "Test\n");
}
