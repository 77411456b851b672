//! Git inside an attempt and git outside it, at the same time or before an undo.

use serde_json::json;

use crate::git_layouts::REPO;
use crate::support::{Run, Scratch, each_user};

const COMMIT: &str = "echo 2 >f; git commit -qam two";

fn fresh(scratch: &Scratch, more: &str) {
    scratch.sh(&format!("{REPO}; rm -rf .git ./* $OUT/w; repo .; {more}"));
}

#[test]
fn outside_work_that_clashes_is_a_conflict_and_is_left_as_it_is() {
    each_user(|scratch| {
        for (inside, outside, path) in [
            (COMMIT, "git commit -q --allow-empty -m outside", ".git/refs/heads/main"),
            (COMMIT, "git switch -qc other", ".git/HEAD"),
            (COMMIT, "echo u >u; git add u", ".git/index"),
            ("git switch -qc mine", "git commit -q --allow-empty -m outside", ".git/refs/heads/main"),
            ("git branch mine", "git branch mine/x; git pack-refs --all", ".git/refs/heads/mine/x"),
            ("git remote add o /a", "git remote add o /b", ".git/config"),
        ] {
            fresh(scratch, ":");
            let mut running = scratch.builder(&[], &format!("{inside}; pause")).start();
            let left = scratch.while_paused(&mut running, |_| {
                scratch.sh(outside);
                scratch.snapshot()
            });
            running.finish().exits(122);
            let conflicts = &scratch.report()["conflicts"];
            assert!(conflicts.as_array().unwrap().contains(&json!(path)), "{inside} against {outside}: {conflicts}");
            scratch.snapshot().assert_same(&left);
        }
    });
}

#[test]
fn outside_work_that_does_not_clash_stands_beside_the_attempts() {
    each_user(|scratch| {
        let objects = "for n in $(seq 40); do echo $n | git hash-object -w --stdin; done";
        for (before, inside, outside, check, expected) in [
            (
                "git worktree add -q $OUT/w",
                COMMIT,
                "git -C $OUT/w commit -q --allow-empty -m w",
                "git log -1 --format=%s w",
                "w\n",
            ),
            (
                ":",
                &format!("git fetch -q . main; {COMMIT}"),
                "git fetch -q . main:refs/remotes/o/m",
                "git branch -r",
                "  o/m\n",
            ),
            (":", &format!("{objects}; {COMMIT}"), objects, "git log --format=%s", "two\nbase\n"),
            (":", &format!("git add d; {COMMIT}"), "git repack -adq", "git log --format=%s", "two\nbase\n"),
            (":", "echo 1 >n; git add n", "git gc -q --prune=now", "git show :n", "1\n"),
            // An older git writes `packed-refs` at every deletion, which is a change unless it was there already.
            ("git pack-refs; git branch a/b", "git branch -qD a/b", "git branch a/c", "git branch", "  a/c\n* main\n"),
            (":", "git remote add a /a", "git config user.name Me", "git remote; git config user.name", "a\nMe\n"),
        ] {
            fresh(scratch, before);
            scratch.attempt_with_outside(&[], &format!("{inside}; pause"), outside).succeeds();
            assert_eq!(scratch.sh(&format!("git fsck --no-dangling 2>&1; {check}")), expected, "{inside}");
        }
    });
}

#[test]
fn an_object_that_the_attempt_reused_and_that_was_pruned_outside_is_a_conflict() {
    each_user(|scratch| {
        fresh(scratch, "echo old | git hash-object -w --stdin; touch -d @1000 .git/objects/??/*");
        scratch.attempt(&["--keep"], "echo old >n; git add n").succeeds();
        scratch.sh("git prune");
        scratch.overlay(&["commit"]).run().exits(122).says(".git/objects/");
    });
}

#[test]
fn a_pack_that_is_freshened_outside_can_still_be_read_inside() {
    each_user(|scratch| {
        fresh(scratch, "head -c 3000000 /dev/urandom >big; git add big; git gc -q; touch -d @1000 .git/objects/pack/*");
        let inside = "exec 3<$(echo .git/objects/pack/*.pack); pause; cksum <&3";
        let read = scratch.attempt_with_outside(&[], inside, "git hash-object -w big").succeeds().stdout;
        assert_eq!(read, scratch.sh("cksum <$(find .git -name '*.pack' -newermt 2001-01-01)"));
    });
}

#[test]
fn a_lock_left_inside_is_dropped_and_one_held_outside_stops_the_commit() {
    each_user(|scratch| {
        fresh(scratch, ":");
        let inside = format!("{COMMIT}; touch .git/index.lock .git/refs/heads/x.lock Cargo.lock; pause");
        scratch
            .attempt_with_outside(&[], &inside, "touch .git/refs/heads/main.lock")
            .exits(122)
            .says("main.lock is held");
        scratch.sh("rm .git/refs/heads/main.lock");
        scratch.overlay(&["commit"]).run().succeeds().says("git: HEAD ").says("refs/heads/main, the index");
        assert_eq!(scratch.sh("find . -name '*.lock'"), "./Cargo.lock\n");
    });
}

#[test]
fn undo_takes_back_a_git_commit_after_a_refresh_and_keeps_its_objects() {
    each_user(|scratch| {
        fresh(scratch, ":");
        scratch.attempt(&[], &format!("{COMMIT}; git gc -q")).succeeds();
        let made = scratch.sh("touch -d @1000 d/g; git status --short; git rev-parse HEAD");
        scratch.overlay(&["undo"]).run().succeeds();
        let check = format!("git fsck --no-dangling; git status --short; git log --format=%s; git cat-file -t {made}");
        assert_eq!(scratch.sh(&check), "base\ncommit\n");
        scratch.overlay(&["undo"]).run().succeeds();
        assert_eq!(scratch.sh(&check), "two\nbase\ncommit\n");
    });
}

#[test]
fn undo_of_work_tree_changes_beneath_a_later_git_commit_is_a_conflict() {
    each_user(|scratch| {
        for dir in [".", "n"] {
            fresh(scratch, "repo n");
            scratch.attempt(&[], &format!("echo 2 >{dir}/f")).succeeds();
            scratch.sh(&format!("git -C {dir} commit -qam later"));
            scratch.overlay(&["undo"]).run().exits(122).says(".git/refs/heads/main");
            assert_eq!(scratch.read(&format!("{dir}/f")), "2\n");
            scratch.overlay(&["undo", "--force"]).run().succeeds();
            assert_eq!(scratch.read(&format!("{dir}/f")), "1\n");
        }
    });
}
