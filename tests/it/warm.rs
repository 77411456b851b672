//! A run with `--warm` finds the caches full, and otherwise behaves as a run without it.

use std::fs;
use std::process::Command;

use rustix::process::{Pid, Signal};

use crate::filesystem::UNTIL;
use crate::live_exec::{BOXED, eventually};
use crate::support::hosts::{can_confine, confined, each_user_elsewhere};
use crate::support::{Outcome, Run, Scratch, each_user, needs};

/// Prints the name of the mount's superblock on stderr. A run that is warm has the same as the run before.
const WHICH: &str =
    r#"grep " $PWD .* fuse.overlay-run " /proc/self/mountinfo | sed -n '$s/.* fuse.overlay-run /mount: /p' >&2"#;

pub fn builder(scratch: &Scratch, options: &[&str], script: &str) -> Command {
    scratch.builder(&[&["--warm"], options].concat(), &format!("{UNTIL}; {WHICH}; {script}"))
}

#[track_caller]
fn warm(scratch: &Scratch, options: &[&str], script: &str) -> Outcome {
    builder(scratch, options, script).run()
}

/// The superblocks that steps have named.
fn mounts_of(outcome: &Outcome) -> Vec<String> {
    outcome.stderr.lines().filter_map(|line| Some(line.strip_prefix("mount: ")?.split(' ').next()?.into())).collect()
}

#[track_caller]
pub fn mount_of(outcome: &Outcome) -> String {
    mounts_of(outcome).into_iter().next().unwrap_or_else(|| panic!("no mount is named: {outcome}"))
}

/// Reads the whole tree in a warm run, and returns its mount.
#[track_caller]
fn read_all(scratch: &Scratch, options: &[&str]) -> String {
    mount_of(&warm(scratch, options, "find . -type f -exec cat {} + >/dev/null").succeeds())
}

/// Runs a `script` that calls `pause` once, and runs `outside` plainly meanwhile.
#[track_caller]
fn with_outside(scratch: &Scratch, options: &[&str], script: &str, outside: &str) -> Outcome {
    let mut running = builder(scratch, options, script).start();
    scratch.while_paused(&mut running, |_| scratch.sh(outside));
    running.finish()
}

/// The warm servers of the scratch tree.
fn servers(scratch: &Scratch) -> Vec<Pid> {
    let is_ours = |pid: &i32| {
        let words = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        words.starts_with("overlay-run\0--serve-warm-mount\0") && words.contains(scratch.state.to_str().unwrap())
    };
    let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.filter(is_ours).filter_map(Pid::from_raw).collect()
}

#[track_caller]
fn server(scratch: &Scratch) -> Pid {
    let [server] = servers(scratch)[..] else { panic!("there is not exactly one server") };
    server
}

#[track_caller]
fn wait_for_no_server(scratch: &Scratch) {
    eventually("no server is left", || servers(scratch).is_empty());
}

#[track_caller]
fn stop(scratch: &Scratch) -> Outcome {
    scratch.overlay(&["stop", "--warm"]).run().succeeds()
}

/// A script that makes more events than the kernel queues, in a directory that a run has looked into.
pub const OVERFLOW: &str = r#"mkdir -p noise; cd noise; left=$(cat /proc/sys/fs/inotify/max_queued_events)
    while [ "$left" -gt 0 ]; do : >a; : >b; left=$((left - 2)); done; cd .."#;

#[test]
fn a_second_run_reads_nothing_again() {
    each_user(|scratch| {
        scratch.sh("git init -q; mkdir -p d/e; seq 1000 >d/e/f; echo g >g; git add .; git commit -qm base");
        for options in [&[][..], &["--sandbox"]] {
            let first = read_all(scratch, options);
            assert!(scratch.report()["requests"]["read"].as_u64() > Some(2));
            let outcome = warm(scratch, options, "ls d d/e >/dev/null; cat d/e/f g | wc -l").succeeds();
            assert_eq!((mount_of(&outcome), &*outcome.stdout), (first, "1001\n"));
            let requests = &scratch.report()["requests"];
            assert!(["read", "lookup", "readdir"].iter().all(|kind| requests[kind].is_null()), "{requests}");
        }
        stop(scratch).says("stopped the warm mount");
        wait_for_no_server(scratch);
        stop(scratch).says("no warm mount");
    });
}

#[test]
fn a_run_without_the_option_leaves_the_warm_mount_alone() {
    each_user(|scratch| {
        scratch.sh("echo old >f");
        scratch.attempt(&[], "cat f").succeeds();
        assert_eq!(servers(scratch), []);
        let first = read_all(scratch, &[]);
        assert_ne!(mount_of(&scratch.attempt(&[], &format!("{WHICH}; echo new >f")).succeeds()), first);
        let outcome = warm(scratch, &[], "cat f").succeeds();
        assert_eq!((mount_of(&outcome), &*outcome.stdout), (first, "new\n"));
    });
}

#[test]
fn a_linked_worktree_has_both_its_roots_warm() {
    each_user(|scratch| {
        scratch.sh("git init -q $OUT/main; cd $OUT/main; git commit -qm base --allow-empty; git worktree add -q $TREE");
        let first = mount_of(&warm(scratch, &["-n"], "git commit -qm gone --allow-empty").succeeds());
        warm(scratch, &["--git-commit=kept"], "echo new >f").succeeds();
        let outcome = warm(scratch, &[], "git log --format=%s; git status --porcelain").succeeds();
        assert_eq!((mount_of(&outcome), &*outcome.stdout), (first, "kept\nbase\n"));
    });
}

#[test]
fn an_outside_edit_to_a_file_that_was_read_from_the_cache_conflicts() {
    each_user(|scratch| {
        for outside in ["echo outside >d/f", "echo outside >new; mv new d/f", "mv d e; mkdir d; echo outside >d/f"] {
            scratch.sh("rm -rf d e; mkdir d; echo old >d/f");
            let first = read_all(scratch, &[]);
            let script = "read -r line <d/f; pause; until_true 'test $(stat -c %s d/f) = 8'; echo $line >d/f";
            assert_eq!(mount_of(&with_outside(scratch, &[], script, outside).exits(122)), first);
            assert_eq!(scratch.read("d/f"), "outside\n");
        }
    });
}

/// Whether a run can tell which cached files its steps open. Older kernels have no fanotify marks on FUSE.
fn can_tell_opens() -> bool {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let version = Vec::from_iter(release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok()));
    needs::that(version >= vec![6, 8] && fs::exists("/proc/sys/fs/fanotify").unwrap(), "Linux 6.8's fanotify")
}

#[test]
fn an_edit_during_a_run_conflicts_exactly_if_it_would_in_a_cold_run() {
    if !can_tell_opens() {
        return;
    }
    each_user(|scratch| {
        let after = "pause; until_true 'test $(stat -c %s d/f) = 8'; sed -i s/side/ward/ d/f";
        let cases = [("cat d/other", 0, "outward\n"), ("cat d/f", 122, "outside\n")];
        for outside in ["echo outside >d/f", "echo outside >new; mv new d/f"] {
            for ((before, status, left), options) in cases.into_iter().flat_map(|case| [(case, &[][..]), (case, BOXED)])
            {
                scratch.sh("mkdir -p d; echo old | tee d/f d/other");
                let first = read_all(scratch, options);
                // This run reads from the cache, and that must not count in the next.
                read_all(scratch, options);
                let outcome = with_outside(scratch, options, &format!("{before}; {after}"), outside).exits(status);
                assert_eq!((mount_of(&outcome), &*scratch.read("d/f")), (first, left));
            }
        }
    });
}

#[test]
fn a_read_from_the_cache_counts_after_more_opens_than_the_kernel_reports() {
    each_user(|scratch| {
        scratch.sh("echo old >f; mkdir many; cd many; for name in $(seq 500); do echo $name >$name; done");
        read_all(scratch, &[]);
        let script = "for _ in $(seq 40); do cat many/* >/dev/null; done; cat f; pause
            until_true 'grep outside f'; sed -i s/side/ward/ f";
        with_outside(scratch, &[], script, "echo outside >f").exits(122);
    });
}

#[test]
fn an_edit_between_runs_or_during_a_discarded_try_is_no_conflict() {
    each_user(|scratch| {
        scratch.sh("echo old | tee read blind retried; : >empty");
        let first = read_all(scratch, &[]);
        scratch.sh("echo outside | tee read blind empty");
        warm(scratch, &[], "sed -i s/side/ward/ read; echo mine | tee blind empty").succeeds();
        let script = "test $OVERLAY_RUN_TRY = 2 || { pause; exit 1; }; sed -i s/side/ward/ retried";
        let outcome = with_outside(scratch, &["--retries=1"], script, "echo outside >retried").succeeds();
        assert_eq!(mount_of(&outcome), first);
        assert_eq!(scratch.sh("cat read blind empty retried"), "outward\nmine\nmine\noutward\n");
    });
}

#[test]
fn a_file_that_appeared_outside_while_the_attempt_had_its_name_shows_in_the_next_run() {
    each_user(|scratch| {
        let script = "echo mine >f; pause; until_true 'test -e later'; rm f";
        let first = mount_of(&with_outside(scratch, &["-n"], script, "echo outside >f; : >later").succeeds());
        let outcome = warm(scratch, &[], "cat f").succeeds();
        assert_eq!((mount_of(&outcome), &*outcome.stdout), (first, "outside\n"));
    });
}

#[test]
fn a_file_with_a_hard_link_outside_is_read_anew() {
    each_user(|scratch| {
        scratch.sh("echo old >f; ln f $OUT/link");
        let first = read_all(scratch, &[]);
        scratch.sh("echo newer >$OUT/link");
        let outcome = warm(scratch, &[], "cat f").succeeds();
        assert_eq!((mount_of(&outcome), &*outcome.stdout), (first, "newer\n"));
    });
}

#[test]
fn an_edit_through_a_new_hard_link_in_the_tree_shows_under_both_names() {
    each_user(|scratch| {
        scratch.sh("mkdir d; echo old >f");
        let first = read_all(scratch, &[]);
        scratch.sh("ln f d/link; echo newer >d/link");
        let outcome = warm(scratch, &[], "cat f d/link").succeeds();
        assert_eq!((mount_of(&outcome), &*outcome.stdout), (first, "newer\nnewer\n"));
    });
}

#[test]
fn an_edit_that_no_watch_reports_is_not_overwritten() {
    each_user(|scratch| {
        scratch.sh("echo old >f");
        read_all(scratch, &[]);
        scratch.sh("ln f $OUT/link; echo outside >$OUT/link");
        warm(scratch, &[], "cat f >g; mv g f").exits(122);
        assert_eq!(scratch.read("f"), "outside\n");
    });
}

#[test]
fn a_directory_that_was_read_in_and_changed_is_the_trees_again() {
    each_user(|scratch| {
        let list = "stat -c '%n %a %y' . d d/e";
        let before = scratch.sh(&format!("mkdir -p d/e; echo 1 >d/e/f; {list}"));
        warm(scratch, &[], "cat d/e/f; chmod 700 . d; touch -d @5 d; : >d/e/new; false").exits(1);
        assert_eq!(warm(scratch, &[], list).succeeds().stdout, before);
    });
}

#[test]
fn a_file_that_had_a_writer_is_read_anew() {
    each_user(|scratch| {
        let script = r#"echo old >$OUT/f; exec 7>>$OUT/f; ln $OUT/f f; rm $OUT/f
            "$OVERLAY_RUN" --warm -- cat f 7>&-; echo new >&7; exec 7>&-; "$OVERLAY_RUN" --warm -- cat f"#;
        assert_eq!(scratch.sh(script), "old\nold\nnew\n");
    });
}

#[test]
fn a_bind_mounted_file_is_read_anew() {
    if !can_confine() {
        return;
    }
    let script = r#"echo old >$OUT/f; : >f; mount --bind $OUT/f f
        "$OVERLAY_RUN" --warm -- cat f; echo new >$OUT/f; "$OVERLAY_RUN" --warm -- cat f"#;
    each_user(|scratch| assert_eq!(confined(scratch, script).run().succeeds().stdout, "old\nnew\n"));
}

#[test]
fn a_look_at_the_servers_descriptors_does_not_hang() {
    let scratch = Scratch::new();
    scratch.sh("echo 1 >f");
    warm(&scratch, &[], "cat f; : >new; false").exits(1);
    let look = format!("timeout -s KILL 20 stat -L -c %F /proc/{}/fd/*", server(&scratch).as_raw_pid());
    eventually("the mount is stashed", || {
        !scratch.sh(&format!("ls -l /proc/{}/fd", server(&scratch).as_raw_pid())).contains("/dev/fuse")
    });
    assert!(!scratch.sh(&look).contains("directory"));
}

#[test]
fn verifiers_fixers_and_retries_share_the_mount() {
    each_user(|scratch| {
        scratch.sh("echo 0 >f");
        let first = read_all(scratch, &[]);
        let options = ["--verify=grep -x 2 f && grep fixed f", "--fix=echo fixed >>f", "--retries=1"];
        let outcome = warm(scratch, &options, "echo $OVERLAY_RUN_TRY >>f").succeeds();
        assert_eq!(mounts_of(&outcome), [first.clone(), first.clone()]);
        let outcome = warm(scratch, &[], "cat f").succeeds();
        assert_eq!((mount_of(&outcome), &*outcome.stdout), (first, "0\n2\nfixed\n"));
    });
}

#[test]
fn a_large_rollback_leaves_the_mount_warm_and_can_be_restored() {
    each_user(|scratch| {
        let first = read_all(scratch, &[]);
        let script = format!("{WHICH}; mkdir d; for name in $(seq 400); do echo $name >d/$name; done; exit 1");
        scratch.overlay(&["--warm", "--quiet", "--name=a", "--", "sh", "-c", &script]).run().exits(1);
        let outcome = warm(scratch, &[], "ls").succeeds();
        assert_eq!((mount_of(&outcome), &*outcome.stdout), (first, ""));
        scratch.sh(r#""$OVERLAY_RUN" restore a"#);
        assert_eq!(warm(scratch, &["--name=a"], "cat d/* | wc -l").succeeds().stdout, "400\n");
    });
}

#[test]
fn a_running_attempt_can_be_read_and_a_second_run_starts_cold() {
    each_user(|scratch| {
        scratch.sh("echo old >f");
        let first = read_all(scratch, &[]);
        let mut running = builder(scratch, &["--name=a", "-k"], "echo new >f; pause").start();
        scratch.while_paused(&mut running, |_| {
            assert!(scratch.sh(r#""$OVERLAY_RUN" diff a"#).contains("+new"));
            assert_eq!(scratch.sh(r#""$OVERLAY_RUN" checkpoint a"#), "1\n");
            let second = warm(scratch, &[], "cat f").succeeds();
            assert_ne!(mount_of(&second), first);
            assert_eq!(second.stdout, "old\n");
        });
        assert_eq!(mount_of(&running.finish().succeeds()), first);
        for (options, text) in [(&[][..], "old\n"), (&["--name=a"], "new\n")] {
            let outcome = warm(scratch, options, "cat f").succeeds();
            assert_eq!((&mount_of(&outcome), &*outcome.stdout), (&first, text));
        }
    });
}

#[test]
fn a_sandbox_leaves_nothing_to_the_next_and_cannot_reach_the_server() {
    each_user(|scratch| {
        scratch.sh("echo old >f");
        let script = "echo new | tee f /tmp/left ~/left; setsid sleep 600 >/dev/null 2>&1 & exit 3";
        let first = mount_of(&warm(scratch, BOXED, script).exits(3));
        let script = format!(
            r#"cat f; ls /tmp/left ~/left {} 2>/dev/null || :; grep -x -e sleep -e overlay-warm /proc/*/comm || :
            OVERLAY_RUN_STATE_DIR={} "$OVERLAY_RUN" stop --warm || :"#,
            scratch.sh("echo $OVERLAY_RUN_STATE_DIR/*/warm.socket").trim(),
            scratch.state.display(),
        );
        let outcome = warm(scratch, BOXED, &script).succeeds();
        assert_eq!((&mount_of(&outcome), &*outcome.stdout), (&first, "old\n"));
        assert_eq!(read_all(scratch, BOXED), first);
    });
}

#[test]
fn what_one_run_has_cached_stays_hidden_from_a_sandbox_that_hides_it() {
    each_user(|scratch| {
        scratch.sh("echo secret >key; echo plain >f");
        let open = read_all(scratch, &["--sandbox"]);
        let outcome = warm(scratch, &["--sandbox", "--hide=key"], "ls; cat key").exits(1);
        assert_ne!(mount_of(&outcome), open);
        assert_eq!(outcome.stdout, "f\n");
        assert_eq!(warm(scratch, &[], "cat key").succeeds().stdout, "secret\n");
    });
}

#[test]
fn nested_attempts_of_the_last_run_do_not_show_in_the_next() {
    each_user(|scratch| {
        let script = r#""$OVERLAY_RUN" --warm -k --name=inner -- touch f; "$OVERLAY_RUN" list --json | grep -q inner"#;
        let first = mount_of(&warm(scratch, &[], script).succeeds());
        let outcome = warm(scratch, &[], r#""$OVERLAY_RUN" list --json"#).succeeds();
        assert_eq!((mount_of(&outcome), outcome.stdout.trim()), (first, "[]"));
    });
}

#[test]
fn a_mount_that_a_step_made_does_not_show_in_the_next_run() {
    if !needs::root() {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh("mkdir d $OUT/d; touch d/real $OUT/d/real");
    for point in ["d", "$OUT/d", "$TREE"] {
        warm(&scratch, &[], &format!("mount -t tmpfs tmpfs {point}")).succeeds();
        assert_eq!(warm(&scratch, &[], "ls d; ls $OUT/d").succeeds().stdout, "real\nreal\n");
    }
    warm(&scratch, &[], "mount -i -o remount,ro $TREE").succeeds();
    warm(&scratch, &[], "touch f").succeeds();
}

#[test]
fn files_that_the_kernel_has_evicted_keep_their_conflicts_and_are_cached_again() {
    if !needs::root() || !can_tell_opens() {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh("mkdir -p d/e; echo old | tee d/e/f d/e/g");
    let first = read_all(&scratch, &[]);
    // Remounting read-only evicts every unused inode, as a lack of memory would.
    let evict = "mount -i -o remount,ro $TREE; mount -i -o remount,rw $TREE";
    let script = format!("cat d/e/f; {evict}; pause; cat d/e/g; echo mine >d/e/f");
    with_outside(&scratch, &[], &script, "echo outside >d/e/f").exits(122);
    assert!(scratch.report()["requests"]["forget"].as_u64() >= Some(4));
    let script = "cat d/e/g; pause; until_true 'grep outside d/e/g'; echo mine >d/e/g";
    assert_eq!(mount_of(&with_outside(&scratch, &[], script, "echo outside >d/e/g").exits(122)), first);
}

#[test]
fn a_mount_that_an_outside_process_holds_is_ended() {
    each_user(|scratch| {
        scratch.sh("echo old >f");
        let mut running = builder(scratch, &[], "echo $$ >$OUT/pid; pause").start();
        let held = scratch.while_paused(&mut running, |_| {
            let path = format!("/proc/{}/cwd/f", scratch.sh("cat $OUT/pid").trim());
            fs::File::options().append(true).open(path).unwrap()
        });
        let first = mount_of(&running.finish().succeeds());
        assert!(std::io::Write::write_all(&mut &held, b"late\n").and_then(|()| held.sync_all()).is_err());
        let outcome = warm(scratch, &[], "cat f").succeeds();
        assert_ne!(mount_of(&outcome), first);
        assert_eq!(outcome.stdout, "old\n");
    });
}

#[test]
fn a_write_that_the_layer_refused_does_not_show_in_the_next_run() {
    each_user(|scratch| {
        scratch.sh("seq 100000 >f");
        read_all(scratch, &[]);
        warm(scratch, &["--max-size=1k"], "echo lost 1<>f").exits(121);
        assert_eq!(warm(scratch, &[], "head -n 2 f").succeeds().stdout, "1\n2\n");
    });
}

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
