//! A run with `--warm` finds the caches full, and otherwise behaves as a run without it.

use std::fs;

use crate::live_exec::{BOXED, eventually};
use crate::support::hosts::{can_confine, confined};
use crate::support::{Run, Scratch, each_user, needs};
use crate::warm_helpers::{
    WHICH, builder, mount_of, mounts_of, read_all, server, servers, stop, wait_for_no_server, warm, with_outside,
};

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
