//! `undo -n`, and `undo` of some paths.

use serde_json::Value;

use crate::support::{Run, Scratch, each_user};

/// The state of each commit, oldest first.
fn states(scratch: &Scratch) -> Vec<&'static str> {
    let state =
        |past: &Value| ["undone", "partly_undone"].into_iter().find(|key| past[key] == true).unwrap_or("stands");
    scratch.json(&["log", "--json"]).as_array().unwrap().iter().rev().map(state).collect()
}

#[test]
fn a_dry_run_tells_the_changes_and_the_conflicts_and_touches_nothing() {
    each_user(|scratch| {
        scratch.sh("git init -q; echo 1 >f; git add f; git commit -qm base");
        scratch.attempt(&[], "echo 2 >f; touch new; git commit -qam inside").succeeds();
        let before = scratch.exact_snapshot();
        scratch.overlay(&["undo", "-n"]).run().succeeds().says("would undo @1").says("D  new").says("git: HEAD");
        scratch.exact_snapshot().assert_same(&before);
        scratch.sh("echo 3 >f");
        let before = scratch.exact_snapshot();
        scratch.overlay(&["undo", "-n"]).run().exits(122).says("would not undo").says("D  new").says("conflict: f\n");
        scratch.overlay(&["undo", "-n", "--force"]).run().succeeds();
        scratch.overlay(&["undo", "-n", "--", "new"]).run().succeeds().says("would undo part of @1");
        scratch.exact_snapshot().assert_same(&before);
        assert_eq!(states(scratch), ["stands"]);
    });
}

#[test]
fn a_commit_is_undone_in_parts_and_log_follows() {
    each_user(|scratch| {
        scratch.sh(
            "git init -q; mkdir d e; for f in a b d/x d/y e/z; do echo $f >$f; done; git add .; git commit -qm base",
        );
        let (before, undo) = (scratch.snapshot(), |args: &[&str]| scratch.overlay(&[&["undo"], args].concat()).run());
        scratch
            .attempt(&["--name", "work"], "echo 2 >a; rm -r b d; mv e e2; echo 2 >e2/z; git commit -qam inside")
            .succeeds();
        undo(&["--", "none"]).exits(125).says("no change at none");
        undo(&["--", ".git/index"]).exits(2).says("git directory");
        undo(&["--", "d/x"]).succeeds().says("undid part of @1");
        undo(&["work", "--", "a", "e"]).succeeds().says("undid part of @1");
        assert_eq!(scratch.sh("cat a d/* e/z; ls; git log --format=%s -1"), "a\nd/x\ne/z\na\nd\ne\ninside\n");
        assert_eq!(states(scratch), ["partly_undone", "stands", "stands"]);
        undo(&["--", "a"]).exits(125).says("undone already");
        scratch.sh("echo later >a");
        undo(&["work"]).succeeds().says("undid the rest of @1");
        assert_eq!(scratch.sh("cat a; echo a >a"), "later\n");
        assert_eq!(scratch.snapshot().without(".git"), before.without(".git"));
        assert_eq!(scratch.sh("git log --format=%s; git status --short"), "base\n");
        assert_eq!(states(scratch)[0], "undone");
        undo(&["@2", "--force"]).succeeds();
        assert_eq!((states(scratch)[0], &*scratch.sh("ls d || :")), ("partly_undone", ""));
    });
}

#[test]
fn one_path_comes_back_although_git_has_moved_on() {
    let scratch = Scratch::new();
    scratch.sh("git init -q; git commit -qm base --allow-empty; mkdir sub; echo mine >sub/draft");
    scratch.attempt(&[], "rm sub/draft; touch other").succeeds();
    scratch.sh("git commit -qm later --allow-empty");
    scratch.overlay(&["undo"]).run().exits(122);
    assert_eq!(scratch.sh(r#"cd sub; "$OVERLAY_RUN" undo -- draft; cat draft ../other"#), "mine\n");
}

#[test]
fn an_undo_just_after_a_rollback_names_what_it_reversed_and_restore() {
    let scratch = Scratch::new();
    let undo = |args: &[&str]| scratch.overlay(&[&["undo"], args].concat()).run();
    scratch.attempt(&["--name", "a"], ": >a; false").exits(1);
    undo(&[]).exits(125).says("no commit to undo").says("`overlay-run restore a`");
    undo(&["a"]).exits(125).says("`overlay-run restore a`");
    scratch.attempt(&["--name", "landed"], ": >landed").succeeds();
    assert!(!undo(&["-n"]).succeeds().stderr.contains("restore"));
    scratch.attempt(&["--name", "b"], ": >b; false").exits(1);
    assert!(!undo(&["-n", "@1"]).succeeds().stderr.contains("restore"));
    undo(&["-q"]).succeeds().says("undid @1, the commit of landed").says("`overlay-run restore b`");
    assert!(!undo(&[]).succeeds().stderr.contains("restore"));
}
