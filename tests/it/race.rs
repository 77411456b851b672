//! `race`: candidates run side by side, and one lands.

use rustix::process::Signal;
use serde_json::json;

use crate::support::{Run, Scratch, each_user};

fn race(scratch: &Scratch, options: &[&str], candidates: &[&str]) -> std::process::Command {
    let mut command = scratch.overlay(&["race", "--report"]);
    command.arg(scratch.report_path()).args(options).args(candidates.iter().flat_map(|candidate| ["--try", candidate]));
    command
}

fn column(scratch: &Scratch, field: &str) -> serde_json::Value {
    scratch.report()["candidates"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it.pointer(field).cloned().unwrap_or_default())
        .collect()
}

#[test]
fn of_eight_on_a_dirty_tree_only_the_winner_lands_and_nothing_is_left() {
    each_user(|scratch| {
        scratch.sh("git init -q; echo 0 >f; git add f; git commit -qm base; echo dirty >>f; echo draft >draft");
        // Each holds a lock for as long as any process of it lives. The fifth goes on once all have written.
        let candidates = (1..=8).map(|n| {
            let end = if n == 5 { "until [ $(ls $OUT | grep -c ready) = 8 ]; do sleep 0.02; done; ls" } else { "sleep 600" };
            format!("exec 9>$OUT/lock{n}; flock 9; setsid sleep 600 & echo {n} >>f; seq 99999 >own{n}; pwd; touch $OUT/ready{n}; {end}")
        });
        let candidates: Vec<_> = candidates.collect();
        let ran = race(scratch, &[], &Vec::from_iter(candidates.iter().map(String::as_str)))
            .run()
            .succeeds()
            .says("[5]  won");
        assert!(ran.stdout.contains(&format!("[8] {}\n", scratch.tree.display())), "{ran}");
        assert!(ran.stdout.ends_with("[5] draft\n[5] f\n[5] own5\n"), "{ran}");
        assert_eq!(scratch.sh("cat f; ls"), "0\ndirty\n5\ndraft\nf\nown5\n");
        assert_eq!(column(scratch, "/won"), json!([false, false, false, false, true, false, false, false]));
        let left = "for lock in $OUT/lock*; do flock -n $lock true; done; ls -A $OVERLAY_RUN_STATE_DIR/*/attempts; grep $TREE /proc/mounts || true";
        assert_eq!(scratch.sh(left), "");
    });
}

#[test]
fn with_a_scorer_the_best_wins_and_only_it_makes_a_git_commit() {
    let scratch = Scratch::new();
    scratch.sh("git init -q; echo 5 >n; git add n; git commit -qm base");
    let options = ["--score", "echo >>$OUT/scored; cat n", "--git-commit", "best"];
    race(
        &scratch,
        &options,
        &["echo 4 >n", "echo 6 >n", "sleep 0.3; echo 2 >n; touch third", "echo 2 >n", "echo 1 >n; false"],
    )
    .run()
    .succeeds();
    assert_eq!(
        scratch.sh("git log --format=%s; git ls-files; cat n; wc -l <$OUT/scored"),
        "best\nbase\nn\nthird\n2\n5\n"
    );
    assert_eq!(column(&scratch, "/score"), json!([4.0, 6.0, 2.0, 2.0, null]));
    assert_eq!(
        column(&scratch, "/verdict/reason"),
        json!(["passed", "score_worse", "passed", "passed", "builder_failed"])
    );
}

#[test]
fn at_most_so_many_run_at_once_and_waiting_is_not_timed() {
    let scratch = Scratch::new();
    let failing = "mkdir $OUT/busy || touch $OUT/overlapped; sleep 1; rmdir $OUT/busy; false";
    let candidates = [failing, failing, failing, failing, "touch won", "touch $OUT/needless"];
    race(&scratch, &["-j", "1", "--timeout", "3.5", "--keep", "--name", "r"], &candidates)
        .run()
        .succeeds()
        .says("not run")
        .says("kept as r-5");
    assert_eq!(scratch.sh("ls $OUT; \"$OVERLAY_RUN\" commit; ls"), "report.json\nwon\n");
}

#[test]
fn with_no_winner_the_first_failure_is_the_result() {
    let scratch = Scratch::new();
    race(&scratch, &["--verify", "false"], &["sleep 0.2; touch a", "exit 3"]).run().exits(121).says("exited 3");
    assert_eq!((scratch.sh("ls").as_str(), scratch.json(&["list", "--json"])), ("", json!([])));
    race(&scratch, &["-j", "0"], &["true"]).run().exits(2);
    race(&scratch, &[], &[]).run().exits(2);
}

#[test]
fn a_signal_ends_every_candidate_and_commits_none() {
    let scratch = Scratch::new();
    let mut running =
        race(&scratch, &["--score", "echo 0", "-j", "1"], &["touch passed", "pause; sleep 600", "true"]).start();
    scratch.while_paused(&mut running, |running| running.signal(Signal::TERM));
    running.finish().exits(143);
    assert_eq!((scratch.sh("ls").as_str(), scratch.report()["reason"].as_str()), ("", Some("interrupted")));
}
