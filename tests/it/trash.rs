//! What is rolled back goes to the trash, and `restore` brings it back.

use crate::support::manual::follow;
use crate::support::{Run, Scratch, each_user};

/// Runs `script` with `overlay-run` on `PATH`, and returns its stdout with white space collapsed.
#[track_caller]
pub fn typed(scratch: &Scratch, script: &str) -> String {
    Vec::from_iter(follow(scratch, script).succeeds().stdout.split_whitespace()).join(" ")
}

/// These fields of each entry that a verb prints as JSON.
#[track_caller]
pub fn entries(scratch: &Scratch, verb: &[&str], fields: &[&str]) -> Vec<String> {
    let text = |value: &serde_json::Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let line = |entry: &serde_json::Value| Vec::from_iter(fields.iter().map(|field| text(&entry[field]))).join(" ");
    scratch.json(&[verb, &["--json"]].concat()).as_array().unwrap().iter().map(line).collect()
}

#[test]
fn a_failed_run_is_out_of_the_way_until_it_is_restored() {
    each_user(|scratch| {
        scratch.sh("echo old >edited; echo old >gone");
        let before = scratch.exact_snapshot();
        scratch
            .attempt(&["--name", "a"], "echo new >edited; rm gone; seq 100000 >large; exit 3")
            .exits(3)
            .says("hint: `overlay-run restore a` brings it back");
        assert_eq!((&scratch.report()["in_trash"], scratch.exact_snapshot()), (&true.into(), before));
        assert_eq!(entries(scratch, &["list", "--all"], &["name"]), [""; 0]);
        scratch.overlay(&["commit"]).run().exits(125).says("no kept attempt");
        scratch.overlay(&["commit", "a"]).run().exits(125).says("no kept attempt");

        scratch.attempt(&["-k", "--name", "a"], "test -e gone; : >other").succeeds();
        scratch.overlay(&["restore", "a"]).run().exits(125).says("--as NEW");
        scratch.overlay(&["restore", "a", "--as", "../b"]).run().exits(2);
        scratch.overlay(&["restore", "a", "--as", "b"]).run().succeeds().says("kept as b");
        scratch.overlay(&["restore", "a", "--as", "c"]).run().exits(125).says("trash has no attempt named a");
        scratch.attempt(&["-k", "--name", "b"], "echo more >>large").succeeds();
        assert_eq!(
            typed(scratch, "overlay-run commit b; ls; cat edited; tail -n 2 large"),
            "edited large new 100000 more"
        );
    });
}

#[test]
fn a_restored_attempt_has_the_same_conflicts_and_sandbox() {
    each_user(|scratch| {
        scratch.sh("git init -q; echo old >file; echo secret >hidden; git add file; git commit -qm base");
        let sandboxed = ["--name", "a", "--sandbox", "--hide", "hidden"];
        scratch.attempt(&sandboxed, "echo ours >file; : >tool; chmod u+s tool; false").exits(1);
        scratch.attempt(&["--name", "b"], "git commit -qm ours --allow-empty; false").exits(1);
        typed(
            scratch,
            "echo theirs >file; git commit -qm theirs --allow-empty; overlay-run restore a; overlay-run restore b",
        );
        scratch
            .attempt(&["-k", "--name", "a"], "test ! -e hidden; grep -q 'NoNewPrivs:.1' /proc/self/status")
            .succeeds();
        scratch.overlay(&["commit", "a"]).run().exits(122).says("conflict: file");
        scratch.overlay(&["commit", "b"]).run().exits(122).says("refs/heads/main");
        assert_eq!(typed(scratch, "overlay-run commit --force a; cat file; stat -c %a tool"), "ours 644");
    });
}

#[test]
fn each_discarded_attempt_of_one_name_can_be_reached() {
    let scratch = Scratch::new();
    for script in ["echo 1 >file; false", "echo 2 >file; false", "false"] {
        scratch.attempt(&["--name", "a"], script).exits(1);
    }
    assert_eq!(entries(&scratch, &["log", "--all"], &["ref", "changes"]), ["a~1 0", "a~2 1", "a~3 1"]);
    assert_eq!(typed(&scratch, "cd $OVERLAY_RUN_STATE_DIR; stat -c %F */trash/*"), "directory directory regular file");
    scratch.overlay(&["restore", "a~1"]).run().exits(125).says("changed nothing");
    scratch.overlay(&["restore", "a~4"]).run().exits(125).says("no attempt named a~4");
    for wrong in ["a~0", "a~", "a~x", "~1", "@1"] {
        scratch.overlay(&["restore", wrong]).run().exits(2);
    }
    let script = "overlay-run restore a~3 --as first; overlay-run restore a; for name in first a; do overlay-run diff $name | tail -n 1; done";
    assert_eq!(typed(&scratch, script), "+1 +2");
}

#[test]
fn the_rolled_back_runs_of_a_kept_attempt_outlive_that_attempt() {
    let scratch = Scratch::new();
    scratch.attempt(&["-k", "--name", "a"], "seq 100000 >file").succeeds();
    scratch.attempt(&["-k", "--name", "a"], "echo second >>file").succeeds();
    scratch
        .attempt(&["--name", "a"], "echo third >>file; false")
        .exits(1)
        .says("a stays kept as it was")
        .says("`overlay-run restore a --as NEW`");
    scratch.attempt(&["--name", "a"], "cat file >/dev/null; false").exits(1);
    assert!(scratch.report()["in_trash"].is_null(), "a run that changed nothing took room");
    scratch.attempt(&["--name", "a", "--no-trash"], "false").exits(1).says("a stays kept as it was");
    scratch.overlay(&["rollback", "--to", "1"]).run().succeeds().says("`overlay-run restore a --as NEW`");
    assert!(!scratch.overlay(&["rollback", "--to", "1"]).run().succeeds().stderr.contains("restore"));
    scratch.overlay(&["rollback", "--to", "2"]).run().exits(2);

    assert_eq!(
        typed(&scratch, "overlay-run commit a; tail -n 1 file; echo scribble | tee file >/dev/null; rm file"),
        "100000"
    );
    typed(&scratch, "overlay-run restore a --as two; overlay-run restore a --as three");
    assert_eq!(entries(&scratch, &["list"], &["name", "runs"]), ["two 2", "three 3"]);
    assert_eq!(typed(&scratch, "overlay-run commit two; sed -n '1p; $p' file; rm file"), "1 second");
    assert_eq!(typed(&scratch, "overlay-run commit three; tail -n 3 file"), "100000 second third");
}

#[test]
fn no_trash_a_dry_run_and_a_lost_race_leave_nothing() {
    let scratch = Scratch::new();
    let script = r#"
        overlay-run --no-trash -- sh -c 'echo SECRET >file; false' || :
        overlay-run --dry-run -- sh -c 'echo SECRET >file'
        overlay-run -k --name a -- sh -c ': >file'
        overlay-run --name a --no-trash -- sh -c 'echo SECRET >file; false' || :
        overlay-run -k --name a -- sh -c 'echo SECRET >file'
        overlay-run rollback --no-trash --to 1 a
        overlay-run -k --name b -- sh -c 'echo SECRET >file'
        overlay-run rollback --no-trash b
        overlay-run race -j1 --name r --score 'echo 1' --try 'printf %s%s SEC RET >file; false' --try ': >won'
        grep -rl SECRET "$OVERLAY_RUN_STATE_DIR" || :
    "#;
    let outcome = follow(&scratch, script).succeeds();
    assert!(
        outcome.stdout.replace(['1', '2', '[', ']', '\n', ' '], "") == "tree" && !outcome.stderr.contains("restore"),
        "{outcome}"
    );
    assert_eq!(entries(&scratch, &["log", "--all"], &["attempt", "state"]), ["r-2 committed", "a kept"]);
}

#[test]
fn the_trash_follows_a_tree_that_was_moved() {
    let scratch = Scratch::new();
    let script = "mkdir one; cd one; overlay-run --name a -- sh -c 'echo work >file; false' || :
        cd ..; mv one two; cd two; overlay-run restore a; overlay-run commit; cat file";
    assert_eq!(typed(&scratch, script), "work");
}

#[test]
fn a_damaged_entry_is_listed_and_is_not_restored() {
    let scratch = Scratch::new();
    scratch.attempt(&["-k", "--name", "a"], "echo work >file").succeeds();
    scratch.sh("printf XXXX | dd of=$(echo $OVERLAY_RUN_STATE_DIR/*/attempts/a/log) bs=1 seek=100 conv=notrunc");
    scratch.overlay(&["rollback", "a"]).run().exits(125).says("is damaged");
    scratch.overlay(&["rollback", "--force", "a"]).run().succeeds();
    for verb in ["restore", "show"] {
        scratch.overlay(&[verb, "a"]).run().exits(125).says("is damaged");
    }
    assert_eq!(entries(&scratch, &["log", "--all"], &["state", "reason"]), ["discarded error"]);
}
