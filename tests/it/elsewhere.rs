//! `--elsewhere`: the mount at a private path, the fence around the real roots, and what is left afterwards.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open, pidfd_send_signal};

use crate::git_layouts::REPO;
use crate::process::DAEMONS;
use crate::support::hosts::{can_confine, confined, each_user_elsewhere, leftovers};
use crate::support::{Run, Running, Scratch, Snapshot};

const ELSEWHERE: &[&str] = &["--elsewhere"];

#[test]
fn an_attempt_lands_as_a_plain_run_would_or_leaves_no_trace() {
    let set_up = "mkdir -p d/e; echo 1 >f; echo 2 >d/g; echo 3 >gone";
    let work = "echo 4 >>f; rm gone; mv d moved; ln -s f link; ln moved/g hard; echo 'exit 0' >x; chmod +x x; ./x";
    each_user_elsewhere(|scratch| {
        let plain = Scratch::new();
        plain.sh(&format!("{set_up}; {work}"));
        scratch.sh(set_up);
        let before = scratch.exact_snapshot();
        scratch.attempt(ELSEWHERE, &format!("{work}; exit 3")).exits(3);
        scratch.exact_snapshot().assert_same(&before);
        scratch.attempt(ELSEWHERE, work).succeeds();
        scratch.snapshot().assert_same(&plain.snapshot());
    });
}

#[test]
fn a_step_starts_at_the_same_place_in_the_mount_and_finds_its_programs_there() {
    each_user_elsewhere(|scratch| {
        scratch.sh("mkdir bin sub; echo 'echo old' >bin/tool; chmod +x bin/tool");
        let step = r#"echo "echo new" >../bin/tool; tool; test "$PWD" != "$TREE/sub"; echo "${PWD##*/tree/}""#;
        let said = scratch
            .sh(&format!(r#"cd sub; PATH=$TREE/bin:$PATH "$OVERLAY_RUN" --tree .. --elsewhere -- sh -ec '{step}'"#));
        assert_eq!(said, "new\nsub\n");
    });
}

#[test]
fn every_kind_of_write_to_a_real_root_is_refused() {
    let writes = [
        "echo x >$TREE/f",
        "echo x >>$TREE/f",
        "truncate -s 0 $TREE/f",
        "echo x >$TREE/new",
        "mkdir $TREE/new",
        "mkfifo $TREE/new",
        "ln -s f $TREE/new",
        "rm $TREE/f",
        "rmdir $TREE/empty",
        "mv $TREE/f $TREE/new",
        "mv $TREE $OUT/new",
        "ln $TREE/f $OUT/new",
        "echo x >absolute",
        "echo x >/dev/fd/3/f",
        "echo x >$TREE/../linked",
        "echo x >$OUT/r/m/.git/HEAD",
        "git -C $TREE branch new",
        "echo x >$OVERLAY_RUN_STATE_DIR/new",
    ];
    each_user_elsewhere(|scratch| {
        scratch.sh(&format!("{REPO}; repo $OUT/r/m; git -C $OUT/r/m worktree add -q $TREE -b w"));
        scratch.sh("mkdir empty; ln -s $TREE/f absolute; ln f ../linked");
        let everything = || [scratch.exact_snapshot(), Snapshot::exact(&scratch.out.join("r"))];
        let before = everything();
        for write in writes {
            let run = format!(r#"exec "$OVERLAY_RUN" --elsewhere -- sh -ec '! ({write})' 3<."#);
            let outcome = scratch.command("sh").args(["-c", &run]).run().succeeds();
            assert!(["Permission denied", "cross-device"].iter().any(|why| outcome.stderr.contains(why)), "{outcome}");
        }
        everything().iter().zip(&before).for_each(|(now, before)| now.assert_same(before));
    });
}

#[test]
fn a_bind_mount_of_the_tree_is_fenced_too() {
    each_user_elsewhere(|scratch| {
        if can_confine() {
            let run = r#"mkdir $OUT/b; mount --bind . $OUT/b; "$OVERLAY_RUN" --elsewhere -- sh -c 'echo >$OUT/b/f'"#;
            confined(scratch, run).run().exits(2).says("Permission denied");
            assert_eq!(scratch.sh("ls -A"), "");
        }
    });
}

#[test]
fn the_rest_of_the_machine_is_writable_but_for_new_names_above_a_root() {
    each_user_elsewhere(|scratch| {
        let script = "echo >$HOME/a; mv $HOME/a $OUT/a; echo >/dev/null; echo out >/dev/stdout; ! mkdir $TREE/../new";
        assert_eq!(scratch.attempt(ELSEWHERE, script).succeeds().says("Permission denied").stdout, "out\n");
        assert!(scratch.out.join("a").exists());

        // A temporary directory that holds the tree is such a place, so the step gets another.
        let above = scratch.tree.parent().unwrap();
        let made = scratch.builder(ELSEWHERE, "mktemp").env("TMPDIR", above).run().succeeds().stdout;
        assert!(made.starts_with(above.to_str().unwrap()), "{made}");
        assert_eq!(scratch.sh("ls -A .. | grep ^overlay-run || :"), "");
    });
}

/// The limits that the manual gives.
#[test]
fn the_real_path_reads_the_old_tree_and_its_metadata_is_not_fenced() {
    each_user_elsewhere(|scratch| {
        scratch.sh("echo old >f");
        let outcome = scratch.attempt(ELSEWHERE, "echo new >f; cat $TREE/f; chmod 600 $TREE/f; exit 1");
        assert_eq!(outcome.exits(1).stdout, "old\n");
        assert_eq!(scratch.sh("stat -c %a f; cat f"), "600\nold\n");
    });
}

#[test]
fn judging_limits_and_timeouts_work() {
    each_user_elsewhere(|scratch| {
        let attempt = |options: &[&str], script| scratch.attempt(&[ELSEWHERE, options].concat(), script);
        scratch.sh("echo 5 >score");
        let fix = r#"cp "$OVERLAY_RUN_FAILURE_LOG" fixed"#;
        let judged = ["--verify", "echo why; test -e fixed", "--fix", fix, "--score", "cat score", "--retries", "1"];
        attempt(&judged, "echo 4 >score; echo >try$OVERLAY_RUN_TRY; test $OVERLAY_RUN_TRY = 2").succeeds();
        assert_eq!(scratch.sh("ls; cat fixed score"), "fixed\nscore\ntry2\nwhy\n4\n");

        let before = scratch.exact_snapshot();
        attempt(&["--protect", "score"], "echo 0 >score").exits(121);
        attempt(&["--max-files", "1"], "touch a b c").exits(121);
        attempt(&["--timeout", "1"], "echo >a; sleep 600").exits(124);
        attempt(&["--dry-run"], "echo >a").succeeds();
        scratch.exact_snapshot().assert_same(&before);
    });
}

#[test]
fn a_kept_attempt_is_continued_either_way_and_a_race_is_run() {
    each_user_elsewhere(|scratch| {
        scratch.attempt(&["--elsewhere", "--keep", "--name", "a"], "echo 1 >f").succeeds();
        scratch.attempt(&["--keep", "--name", "a"], "echo 2 >>f").succeeds();
        scratch.sh(r#"echo 'test "$PWD" != "$TREE" && echo 3 >>f' | "$OVERLAY_RUN" shell --elsewhere a"#);
        scratch.overlay(&["commit", "a"]).run().succeeds();
        assert_eq!(scratch.read("f"), "1\n2\n3\n");

        let race = ["race", "--elsewhere", "--try", "echo >slow; sleep 600", "--try", "echo >quick"];
        scratch.overlay(&race).run().succeeds();
        assert_eq!(scratch.sh("ls"), "f\nquick\n");
    });
}

#[test]
fn git_works_in_each_layout_and_its_pointers_stay() {
    let layouts = [
        "repo .",
        "repo $OUT/m; git -C $OUT/m worktree add -q $TREE -b w",
        "repo . --separate-git-dir $OUT/apart.git",
        "repo $OUT/sub; repo .; git submodule -q add $OUT/sub sub; git commit -qm sub",
    ];
    each_user_elsewhere(|_| {
        for layout in layouts {
            let scratch = Scratch::new();
            scratch.sh(&format!("{REPO}; {layout}; git init -q --bare $OUT/far; git remote add origin $OUT/far"));
            scratch.sh("git push -qu origin HEAD");
            let pointers = || scratch.sh("cat .git $(git rev-parse --git-dir)/commondir 2>/dev/null || :");
            let before = pointers();
            let attempt = |options: &[&str], script| scratch.attempt(&[ELSEWHERE, options].concat(), script);

            attempt(&[], "echo 2 >f; git commit -qam lost; exit 1").exits(1);
            attempt(&["--git-commit", "ours", "--push"], "echo 3 >f; git commit -qam own; echo >new").succeeds();
            assert_eq!(scratch.changes(&["path"]), ["f", "new"], "{layout}");
            assert_eq!(scratch.report()["held_back"], serde_json::json!([]), "{layout}");
            attempt(&["--keep"], "echo >kept").succeeds();
            attempt(&["--keep", "--name", scratch.report()["attempt"].as_str().unwrap()], "git status").succeeds();
            scratch.overlay(&["export", "--elsewhere", "--branch", "b"]).run().succeeds();
            scratch.overlay(&["commit", "--elsewhere", "--git-commit", "later"]).run().succeeds();

            let state = "git status --short; git diff b; git log -3 --format=%s; git log -1 --format=%s @{u}";
            assert_eq!(scratch.sh(state), "later\nours\nown\nours\n", "{layout}");
            assert_eq!((pointers(), leftovers(&scratch)), (before, String::new()), "{layout}");
        }
    });
}

#[test]
fn what_cannot_work_is_refused_before_the_command_starts() {
    each_user_elsewhere(|scratch| {
        scratch.sh(&format!("{REPO}; repo ."));
        let refused = |options: &[&str]| scratch.builder(&[ELSEWHERE, options].concat(), "echo >$OUT/ran");
        refused(&["--sandbox"]).run().exits(2).says("the sandbox needs namespaces");
        refused(&["--tree", "."]).current_dir(scratch.tree.join("d")).run().exits(2).says("leave out --tree");
        refused(&["--tree", "../tree"]).current_dir(&scratch.out).run().exits(2).says("change into the tree");

        scratch.attempt(&["--sandbox", "--keep", "--name", "a"], "echo >new").succeeds();
        refused(&["--name", "a"]).run().exits(2).says("the sandbox needs namespaces");
        assert_eq!(scratch.json(&["list", "--json"]).to_string().matches(r#""name":"a""#).count(), 1);

        // A flag must not switch off a configured sandbox.
        scratch.sh("mkdir -p ~/.config/overlay-run; echo 'sandbox = true' >~/.config/overlay-run/config.toml");
        refused(&[]).run().exits(2).says("the sandbox needs namespaces");
        scratch.sh("rm -r ~/.config; git config core.worktree $TREE");
        refused(&[]).run().exits(2).says("core.worktree").says("set it to ..");
        assert!(!scratch.out.join("ran").exists());
    });
}

#[test]
fn a_failure_of_fusermount3_is_passed_on() {
    each_user_elsewhere(|scratch| {
        scratch
            .sh(r"printf '#!/bin/sh\necho fusermount3: no luck >&2; exit 1\n' >../bin/fusermount3; chmod +x ../bin/*");
        scratch.attempt(ELSEWHERE, "echo >$OUT/ran").exits(125).says("no luck").says("setuid root");
        assert!(!scratch.out.join("ran").exists());
    });
}

#[test]
fn it_can_be_the_users_default() {
    each_user_elsewhere(|scratch| {
        scratch.sh("mkdir -p ~/.config/overlay-run; echo 'elsewhere = true' >~/.config/overlay-run/config.toml");
        scratch.attempt(&[], r#"test "$PWD" != "$TREE""#).succeeds();
        scratch.sh(r"printf '[profile.p]\nelsewhere = true\n' >.overlay-run.toml");
        scratch.attempt(&["-p", "p"], "true").exits(2).says("a tree's profile cannot set `elsewhere`");
    });
}

#[test]
fn a_tree_with_an_odd_name_may_hold_the_state_and_temporary_directories() {
    each_user_elsewhere(|scratch| {
        let tree = scratch.tree.join("-a b,c\\d\n");
        fs::create_dir_all(tree.join("tmp")).unwrap();
        let options = ["--elsewhere", "--verify", "test -e fixed", "--fix", r#"cp "$OVERLAY_RUN_FAILURE_LOG" fixed"#];
        let mut run = scratch.builder(&options, r#"test ! -e state; echo >"$(mktemp)"; echo >built"#);
        run.current_dir(&tree).env("OVERLAY_RUN_STATE_DIR", tree.join("state")).env("TMPDIR", tree.join("tmp"));
        run.env("XDG_RUNTIME_DIR", scratch.tree.with_file_name("tmp")).run().succeeds();
        assert_eq!(scratch.changes(&["path"]), ["built", "fixed"]);
    });
}

#[test]
fn daemons_end_with_their_step() {
    each_user_elsewhere(|scratch| {
        scratch.attempt(ELSEWHERE, &format!("{DAEMONS} echo kept >file")).succeeds();
        assert_eq!(scratch.read("file"), "kept\n");
    });
}

#[test]
fn a_process_outside_that_holds_the_mount_delays_nothing() {
    each_user_elsewhere(|scratch| {
        let mut running = scratch.builder(ELSEWHERE, "echo kept >file; printf %s $PWD/file >$OUT/path; pause").start();
        let open = |_: &mut Running| fs::File::open(fs::read_to_string(scratch.out.join("path")).unwrap()).unwrap();
        let _held = scratch.while_paused(&mut running, open);
        running.finish().succeeds();
        assert_eq!((scratch.read("file"), leftovers(scratch)), ("kept\n".into(), String::new()));
    });
}

/// The child of `running` that undoes its mounts.
fn mounter(running: &Running) -> OwnedFd {
    let is_it = |pid: &i32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.starts_with("Name:\toverlay-keeper\n") && status.contains(&format!("\nPPid:\t{}\n", running.child.id()))
    };
    let mut pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pidfd_open(pids.find(is_it).and_then(Pid::from_raw).unwrap(), PidfdFlags::empty()).unwrap()
}

fn wait_for_end(process: &OwnedFd) {
    let patience = Timespec { tv_sec: 60, tv_nsec: 0 };
    let ended = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&patience)));
    assert_eq!(ended, Ok(1), "the mounter hung");
}

#[test]
fn no_process_or_mount_outlives_a_killed_overlay_run() {
    each_user_elsewhere(|scratch| {
        for whole_group in [false, true] {
            let script = format!("{DAEMONS} (while :; do echo >>busy; done) & pause; wait");
            let mut running = scratch.builder(ELSEWHERE, &script).start();
            let mounter = scratch.while_paused(&mut running, |running| {
                assert!(leftovers(scratch).contains("fuse.overlay-run"));
                let mounter = mounter(running);
                match whole_group {
                    true => kill_process_group(Pid::from_child(&running.child), Signal::KILL).unwrap(),
                    false => running.signal(Signal::KILL),
                }
                mounter
            });
            assert_eq!(running.finish().status.signal(), Some(9));
            wait_for_end(&mounter);
            assert_eq!(scratch.sh("ls -A") + &leftovers(scratch), "");
            // The dead script may not have read the word to go on.
            scratch.sh("dd if=$OUT/.resume iflag=nonblock of=/dev/null 2>&1 || :");
        }
    });
}

#[test]
fn gc_removes_the_mount_of_a_run_whose_mounter_was_killed_too_and_spares_a_live_one() {
    each_user_elsewhere(|scratch| {
        let mut running = scratch.builder(ELSEWHERE, "echo >file; pause; sleep 600").start();
        scratch.while_paused(&mut running, |running| {
            let live = leftovers(scratch);
            scratch.overlay(&["gc"]).run().succeeds();
            assert_eq!(leftovers(scratch), live);
            let mounter = mounter(running);
            pidfd_send_signal(&mounter, Signal::KILL).unwrap();
            wait_for_end(&mounter);
            running.signal(Signal::KILL);
        });
        running.finish();
        assert!(leftovers(scratch).contains("fuse.overlay-run"));
        scratch.overlay(&["gc"]).run().succeeds();
        assert_eq!(scratch.sh("ls -A"), "");
    });
}
