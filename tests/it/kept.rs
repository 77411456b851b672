//! Kept attempts: keeping, continuing, listing, committing in part, merging and discarding.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Outcome, Run, Scratch, each_user, needs};

fn names(scratch: &Scratch) -> Vec<String> {
    let listed = scratch.json(&["list", "--json"]);
    listed.as_array().unwrap().iter().map(|kept| kept["name"].as_str().unwrap().into()).collect()
}

fn paths(report: &Value) -> Vec<&str> {
    report["changes"].as_array().unwrap().iter().map(|change| change["path"].as_str().unwrap()).collect()
}

fn keep(scratch: &Scratch, name: &str, script: &str) {
    scratch.attempt(&["--keep", "--name", name], script).succeeds();
}

#[test]
fn the_ending_follows_the_options() {
    let cases: [(&[&str], i32, &str); 8] = [
        (&["--keep"], 0, "kept"),
        (&["--keep"], 3, "kept"),
        (&["--on-success", "keep"], 0, "kept"),
        (&["--on-success", "keep"], 3, "rolled_back"),
        (&["--on-success", "rollback"], 0, "rolled_back"),
        (&["--on-failure", "keep"], 3, "kept"),
        (&["--on-failure", "keep"], 0, "committed"),
        (&["--name", "mine"], 0, "committed"),
    ];
    for (options, status, outcome) in cases {
        let scratch = Scratch::new();
        scratch.attempt(options, &format!("echo 1 >f; exit {status}")).exits(status);
        assert_eq!(scratch.report()["outcome"], outcome, "{options:?}");
        assert_eq!(scratch.tree.join("f").exists(), outcome == "committed", "{options:?}");
        assert_eq!(names(&scratch).len(), usize::from(outcome == "kept"), "{options:?}");
    }
}

#[test]
fn a_kept_attempt_is_listed_shown_and_committed_later() {
    each_user(|scratch| {
        scratch.sh("echo old >f");
        let before = scratch.exact_snapshot();
        scratch.attempt(&["--keep"], "echo new >f; seq 99999 >big; exit 4").exits(4).says("kept as");
        scratch.exact_snapshot().assert_same(&before);
        let listed = scratch.json(&["list", "--json"]);
        assert!(listed[0]["bytes"].as_u64().unwrap() > 500_000 && listed[0]["runs"] == 1, "{listed}");
        let status = scratch.json(&["status", "--json"]);
        assert_eq!((&status["outcome"], &status["reason"]), (&json!("kept"), &json!("builder_failed")));
        assert_eq!(status["changes"], scratch.report()["changes"]);
        assert!(scratch.overlay(&["status"]).run().succeeds().stdout.contains("untracked-existing"));

        scratch.overlay(&["commit"]).run().succeeds().says("committed 2 changes");
        assert_eq!(scratch.read("f"), "new\n");
        assert_eq!(names(scratch), [""; 0]);
    });
}

#[test]
fn a_failed_or_killed_run_leaves_what_was_kept_before_it() {
    each_user(|scratch| {
        keep(scratch, "work", "seq 99999 >big; echo 1 >f");
        scratch.attempt(&["--name", "work"], "echo 2 >>f; echo x >>big; touch g; exit 1").exits(1);
        let mut running = scratch.builder(&["--name", "work"], "echo 3 >>f; echo y >big; pause").start();
        scratch.while_paused(&mut running, |running| running.signal(Signal::KILL));
        running.finish();
        scratch.attempt(&["--name", "work"], "echo 4 >>f; seq 99999 | cmp - big").succeeds();
        assert_eq!(scratch.sh("ls; cat f"), "big\nf\n1\n4\n");
    });
}

#[test]
fn rollback_returns_to_an_earlier_run_or_discards() {
    each_user(|scratch| {
        for run in 1..=3 {
            keep(scratch, "work", &format!("seq {run}00000 >big; echo {run} >>f; touch {run}"));
        }
        scratch.overlay(&["rollback", "--to", "4"]).run().exits(2).says("no run 4");
        scratch.overlay(&["rollback", "--to", "0"]).run().exits(2).says("from 1");
        scratch.overlay(&["rollback", "--to", "2"]).run().succeeds();
        let seen = scratch.attempt(&["-n", "--name", "work"], "ls; cat f; wc -l <big").succeeds();
        assert_eq!(seen.stdout, "1\n2\nbig\nf\n1\n2\n200000\n");
        scratch.overlay(&["abort"]).run().succeeds();
        scratch.overlay(&["gc", "--trash"]).run().succeeds();
        assert_eq!(scratch.sh("ls; find \"$OVERLAY_RUN_STATE_DIR\" -type f"), "");
    });
}

#[test]
fn two_runs_cannot_use_one_attempt_but_it_can_be_read() {
    let scratch = Scratch::new();
    keep(&scratch, "work", "echo 1 >f");
    let mut running = scratch.builder(&["--name", "work"], "pause; echo 2 >>f").start();
    scratch.while_paused(&mut running, |_| {
        for args in [&["--name", "work", "--", "true"][..], &["commit"], &["rollback"], &["rollback", "--to", "1"]] {
            scratch.overlay(args).run().exits(125).says("in use");
        }
        assert_eq!(scratch.json(&["list", "--json"])[0]["in_use"], true);
        assert_eq!(paths(&scratch.json(&["status", "--json"])), ["f"]);
        scratch.overlay(&["gc"]).run().succeeds();
    });
    running.finish().succeeds();
    assert_eq!(scratch.read("f"), "1\n2\n");
}

#[test]
fn a_name_is_checked_and_may_be_left_out_only_for_a_single_attempt() {
    let scratch = Scratch::new();
    scratch.overlay(&["status"]).run().exits(125).says("no kept attempt");
    for bad in ["../x", "/abs", "", ".hidden", "a b", &"x".repeat(65)] {
        scratch.attempt(&["--name", bad], "touch $OUT/ran").exits(2).says("cannot be the name");
        scratch.overlay(&["rollback", bad]).run().exits(2);
    }
    assert!(!scratch.out.join("ran").exists());
    keep(&scratch, "one", "touch 1");
    keep(&scratch, "two", "touch 2");
    scratch.overlay(&["commit"]).run().exits(2).says("one, two");
    scratch.overlay(&["commit", "three"]).run().exits(125).says("no kept attempt named three");
    scratch.overlay(&["--dry-run", "commit", "one"]).run().exits(2).says("--dry-run");
    assert_eq!(names(&scratch), ["one", "two"]);
}

#[test]
fn a_partial_commit_takes_only_what_it_needs_and_keeps_the_rest() {
    each_user(|scratch| {
        scratch.sh("mkdir old sub; echo 1 >old/x; echo 1 >old/y; echo 1 >sub/z; echo 1 >gone");
        keep(
            scratch,
            "work",
            "mv old new; echo 2 >new/x; echo 2 >new/y; echo 2 >sub/z; rm gone; mkdir -p a/b; touch a/b/c a/d",
        );
        scratch.overlay(&["commit", "--", "absent"]).run().exits(2).says("no change at absent");
        scratch.overlay(&["commit", "--", "../out"]).run().exits(2).says("outside the tree");
        let mut from_below = scratch.overlay(&["--tree", "..", "commit", "--", "../new/x", "../a/b"]);
        from_below.current_dir(scratch.tree.join("sub")).run().succeeds().says("stays kept");
        assert_eq!(scratch.sh("grep -r . | sort; find a"), "gone:1\nnew/x:2\nnew/y:1\nsub/z:1\na\na/b\na/b/c\n");
        assert_eq!(paths(&scratch.json(&["status", "--json"])), ["a/d", "gone", "new/y", "sub/z"]);
        scratch.overlay(&["commit"]).run().succeeds();
        assert_eq!(scratch.sh("grep -r . | sort"), "new/x:2\nnew/y:2\nsub/z:2\n");
    });
}

#[test]
fn a_conflict_names_every_path_and_leaves_the_tree_untouched() {
    each_user(|scratch| {
        scratch.sh("mkdir d; for n in 1 2 3 4 5 6 7; do echo old >$n; done; echo old >d/x; echo old >other");
        keep(scratch, "work", "for n in 1 2 3 4 5 6 7; do echo ours >$n; done; rm -r d; mkdir d; touch added");
        scratch.sh("for n in 1 2 3 4 5 6 7; do echo theirs >$n; done; echo draft >d/draft; echo theirs >other");
        let before = scratch.exact_snapshot();
        let report = scratch.report_path();
        let refused = scratch.overlay(&["commit", "--report", report.to_str().unwrap()]).run().exits(122);
        assert_eq!(refused.stderr.matches("The tree is untouched").count(), 1, "{refused}");
        assert_eq!(scratch.report()["outcome"], "conflict");
        assert_eq!(scratch.report()["conflicts"], json!(["1", "2", "3", "4", "5", "6", "7", "d/draft"]));
        scratch.exact_snapshot().assert_same(&before);

        scratch.overlay(&["commit", "--force"]).run().succeeds();
        assert_eq!(scratch.sh("cat 7 other; ls d"), "ours\ntheirs\n");
        scratch.overlay(&["undo"]).run().succeeds();
        scratch
            .exact_snapshot()
            .ignoring(&["ctime", "inode", "mtime"])
            .assert_same(&before.ignoring(&["ctime", "inode", "mtime"]));
    });
}

#[test]
fn a_run_that_conflicts_is_kept() {
    each_user(|scratch| {
        scratch.sh("echo old >f");
        scratch.attempt_with_outside(&[], "echo ours >f; pause", "echo theirs >f").exits(122).says("--merge");
        assert_eq!((scratch.read("f").as_str(), names(scratch).len()), ("theirs\n", 1));
    });
}

#[test]
fn merge_joins_both_sides_and_follows_renames() {
    each_user(|scratch| {
        scratch.sh("mkdir d; for f in edited moved both mode d/x; do seq 20 >$f; done");
        keep(
            scratch,
            "work",
            "sed -i 1s/1/ours/ edited; echo ours >>both; mv both both2; mv moved moved2; chmod +x mode; mv d e",
        );
        scratch.sh("echo theirs >>edited; chmod +x edited; sed -i 1s/1/theirs/ both moved mode; echo draft >d/new");
        scratch.overlay(&["commit"]).run().exits(122);
        scratch.overlay(&["commit", "--merge"]).run().succeeds();
        assert_eq!(
            scratch.sh("grep -r '[a-z]' | sort; find . -type f -perm -100 | sort; ls"),
            "both2:ours\nboth2:theirs\ne/new:draft\nedited:ours\nedited:theirs\nmode:theirs\nmoved2:theirs\n\
             ./edited\n./mode\nboth2\ne\nedited\nmode\nmoved2\n"
        );
    });
}

#[test]
fn a_merge_that_does_not_resolve_writes_nothing() {
    each_user(|scratch| {
        scratch.sh("seq 20 >clean; seq 20 >clash; printf 'a\\0\\n1\\n2\\n3\\n4\\n' >binary");
        keep(scratch, "work", "sed -i 1s/^/ours/ clean clash binary");
        scratch.sh("echo theirs | tee -a clean >>binary; sed -i 1s/^/theirs/ clash");
        let before = scratch.exact_snapshot();
        let refused =
            scratch.overlay(&["commit", "--merge"]).run().exits(122).says("conflict: clash").says("conflict: binary");
        assert!(!refused.stderr.contains("conflict: clean"), "{refused}");
        scratch.exact_snapshot().assert_same(&before);
        scratch.overlay(&["commit", "--merge", "--force"]).run().succeeds();
        assert_eq!(scratch.sh("grep -a '[s-t]' clash clean"), "clash:ours1\nclean:ours1\nclean:theirs\n");
    });
}

#[test]
fn a_replaced_tree_is_refused_until_asked_for() {
    each_user(|scratch| {
        scratch.sh("seq 9 >f");
        keep(scratch, "work", "echo 10 >>f; touch new");
        scratch.sh("cd ..; mv tree was; cp -a was tree");
        let before = scratch.exact_snapshot();
        scratch.overlay(&["commit"]).run().exits(125).says("moved or replaced");
        scratch.exact_snapshot().assert_same(&before);
        scratch.overlay(&["commit", "--merge"]).run().succeeds();
        assert_eq!(scratch.sh("tail -n1 f; ls . ../was"), "10\n.:\nf\nnew\n\n../was:\nf\n");
    });
}

#[test]
fn attempts_and_undo_records_follow_a_tree_that_was_moved() {
    each_user(|scratch| {
        if !needs::that(scratch.tree.metadata().unwrap().created().is_ok(), "a filesystem with birth times") {
            return;
        }
        scratch.attempt(&[], "echo 1 >first").succeeds();
        keep(scratch, "work", "seq 99999 >big");
        let moved = "mv ../tree ../moved; cd ../moved; \"$OVERLAY_RUN\" undo; \"$OVERLAY_RUN\" commit; ls; wc -l <big";
        assert_eq!(scratch.sh(moved), "big\n99999\n");
    });
}

#[test]
fn a_hidden_file_stays_hidden_after_the_tree_was_moved() {
    each_user(|scratch| {
        if !needs::that(scratch.tree.metadata().unwrap().created().is_ok(), "a filesystem with birth times") {
            return;
        }
        scratch.sh("echo key >secret");
        scratch.attempt(&["--keep", "--name", "work", "--sandbox", "--hide", "secret"], "touch new").succeeds();
        let look = r#""$OVERLAY_RUN" --keep --name work -- ls"#;
        let moved = format!("mv ../tree ../one; cd ../one; {look}; mv ../one ../two; cd ../two; {look}");
        assert_eq!(scratch.sh(&moved), "new\nnew\n");
    });
}

/// Runs `script`, moves the tree before that ends, and then runs `there` in its new place.
fn moved_during(scratch: &Scratch, options: &[&str], script: &str, there: &str) -> Outcome {
    let mut running = scratch.builder(options, &format!("{script}; pause")).start();
    let away = scratch.tree.with_file_name("away");
    scratch.while_paused(&mut running, |_| std::fs::rename(&scratch.tree, &away).unwrap());
    running.finish().exits(125).says("kept");
    scratch.command("sh").args(["-ec", there]).current_dir(away).run()
}

#[test]
fn an_attempt_whose_tree_moves_during_the_step_is_kept_with_its_guards() {
    each_user(|scratch| {
        if !needs::that(scratch.tree.metadata().unwrap().created().is_ok(), "a filesystem with birth times") {
            return;
        }
        let commit_after = |options, outside| {
            let (scratch, there) =
                (Scratch::new(), format!("{outside}; \"$OVERLAY_RUN\" commit; git show :big | wc -l"));
            scratch.sh("git init -q; git commit -qm base --allow-empty");
            moved_during(&scratch, options, "seq 99999 >big; git add big; git commit -qm big", &there)
        };
        for options in [&[][..], &["--keep"]] {
            assert_eq!(commit_after(options, ":").succeeds().stdout, "99999\n");
            commit_after(options, "git symbolic-ref HEAD refs/heads/other").exits(122).says("HEAD");
        }
    });
}

#[test]
fn a_damaged_attempt_is_refused_and_left_in_place() {
    let scratch = Scratch::new();
    keep(&scratch, "work", "echo 1 >f");
    let state = "cat \"$OVERLAY_RUN_STATE_DIR\"/*/attempts/work/log | cksum";
    scratch.sh("truncate -s -1 \"$OVERLAY_RUN_STATE_DIR\"/*/attempts/work/log");
    let damaged = scratch.sh(state);
    for args in [&["status"][..], &["diff"], &["commit"], &["rollback"], &["--name", "work", "--", "true"]] {
        scratch.overlay(args).run().exits(125).says("is damaged");
    }
    scratch.overlay(&["gc"]).run().succeeds();
    assert_eq!(scratch.sh(state), damaged);
    scratch.overlay(&["rollback", "--force"]).run().succeeds();
    assert_eq!(names(&scratch), [""; 0]);
}
