//! Random operations over a populated tree give, in a mount and after a commit, what they give in a plain directory.

use proptest::collection::vec;

use crate::player::{self, assert_same_lines, op, populated, runner, seen, set_times};
use crate::support::{Run, Scratch, each_user};

#[test]
fn random_operations_match_a_plain_directory_inside_after_rollback_and_after_commit() {
    each_user(|_| {
        let result = runner(40).run(&vec(op(), 1..60), |ops| {
            let (plain, tree) = (populated(), populated());
            plain.sh(&player::command(&plain, "ops", &ops));
            let (play, before) = (player::command(&tree, "ops", &ops), tree.exact_snapshot());

            tree.attempt(&["-q"], &format!("{play}; exit 7")).exits(7);
            assert_same_lines(&seen(&tree, "ops"), &seen(&plain, "ops"));
            tree.exact_snapshot().assert_same(&before);

            tree.attempt(&["-q"], &play).succeeds();
            tree.snapshot().assert_same(&plain.snapshot());
            assert_eq!(set_times(&tree.tree), set_times(&plain.tree));
            Ok(())
        });
        result.unwrap();
    });
}

/// A file whose bytes change late gets a new mtime, unless a step set one. So here the files begin with none to compare.
fn populated_lately() -> Scratch {
    let scratch = populated();
    scratch.sh("find . ! -type d -exec touch -h {} +");
    scratch
}

#[test]
fn operations_spread_over_kept_runs_and_committed_in_pieces_match_a_plain_directory() {
    each_user(|_| {
        let piece = proptest::prop_oneof!["[abc]", "[abc]/[abc]", "[ab]/[abc]/[abc]"];
        let result = runner(20).run(&(vec(vec(op(), 1..20), 1..4), vec(piece, 0..6)), |(runs, pieces)| {
            let (plain, tree) = (populated_lately(), populated_lately());
            let before = tree.snapshot();
            for ops in &runs {
                plain.sh(&player::command(&plain, "ops", ops));
                tree.attempt(&["-q", "--keep", "--name", "work"], &player::command(&tree, "ops", ops)).succeeds();
                let [found, expected] = [&tree, &plain].map(|scratch| without_directory_times(seen(scratch, "ops")));
                assert_same_lines(&found, &expected);
            }
            for piece in pieces.iter().map(String::as_str).chain(["."]) {
                let done = tree.overlay(&["commit", "--", piece]).run();
                let is_idle = ["has no change at", "no kept attempt"].iter().any(|words| done.stderr.contains(words));
                assert!(done.status.success() || is_idle, "{piece}: {done}");
            }
            tree.snapshot().assert_same(&plain.snapshot());
            assert_eq!(set_times(&tree.tree), set_times(&plain.tree));
            for past in tree.json(&["log", "--json"]).as_array().unwrap() {
                tree.overlay(&["undo", &format!("@{}", past["id"])]).run().succeeds();
            }
            tree.snapshot().assert_same(&before);
            Ok(())
        });
        result.unwrap();
    });
}

/// A directory that holds a changed path gets a new mtime when its attempt is continued, as it does at commit.
fn without_directory_times(mut lines: Vec<String>) -> Vec<String> {
    for line in &mut lines {
        if let Some((start, _)) = line.split_once("Ok(\"40") {
            let names = line.split_once('[').map_or("", |(_, names)| names);
            *line = format!("{} {names}", &line[..start.len() + 9]);
        }
    }
    lines
}

#[test]
fn a_retry_and_a_rolled_back_fixer_leave_no_trace_inside_or_after_commit() {
    each_user(|_| {
        let result = runner(20).run(&[(); 4].map(|()| vec(op(), 1..25)), |[failed, built, crashed, fixed]| {
            let (plain, tree) = (populated_lately(), populated_lately());
            plain.sh(&format!(
                "{}; {}",
                player::command(&plain, "built", &built),
                player::command(&plain, "fixed", &fixed)
            ));
            let play = |name, ops| player::command(&tree, name, ops);
            let builder = format!(
                "if [ $OVERLAY_RUN_TRY = 1 ]; then {}; exit 1; fi; {}",
                play("failed", &failed),
                play("built", &built)
            );
            let crash = format!("{}; kill -9 $$", play("crashed", &crashed));
            let fix = format!("{}; touch $OUT/is-fixed", play("fixed", &fixed));
            let options = ["-q", "--retries", "1", "--verify", "test -e $OUT/is-fixed", "--fix", &crash, "--fix", &fix];
            tree.attempt(&options, &builder).succeeds();
            for name in ["built", "fixed"] {
                assert_same_lines(&seen(&tree, name), &seen(&plain, name));
            }
            tree.snapshot().assert_same(&plain.snapshot());
            Ok(())
        });
        result.unwrap();
    });
}
