//! Under a hook of `git commit`, steps see and change the index that is being committed.

use crate::git_layouts::REPO;
use crate::support::{Run, Scratch, each_user};

/// Makes `script` the pre-commit hook of the repository in the tree. `run` is the binary.
fn set_hook(scratch: &Scratch, script: &str) {
    scratch.sh(&format!(
        "cat >.git/hooks/pre-commit <<'END'\n#!/bin/sh -e\nrun() {{ \"$OVERLAY_RUN\" \"$@\"; }}\n{script}\nEND
        chmod +x .git/hooks/pre-commit"
    ));
}

const NO_LOCKS: &str = "find $TREE/.git -name '*.lock'";

#[test]
fn a_check_sees_what_is_being_committed() {
    each_user(|scratch| {
        scratch.sh(&format!("{REPO}; repo .; git worktree add -q $OUT/linked"));
        for (dir, before, options) in [
            (".", "", "-n"),
            (".", "", "--sandbox"),
            (".", "", "--keep-git-env"),
            ("$OUT/linked", "", ""),
            (".", "GIT_INDEX_FILE=.git/${GIT_INDEX_FILE##*/}; cd d;", ""),
        ] {
            set_hook(scratch, &format!("{before} run {options} -- git diff --cached --name-only >$OUT/seen; exit 1"));
            for (commit, seen) in [("", "f\n"), ("-a", "d/g\nf\n"), ("d/g", "d/g\n"), ("-i d/g", "d/g\nf\n")] {
                let script = format!(
                    "cd {dir}; echo 2 >f; git add f; echo 2 >d/g; git commit -qm x {commit} || cat $OUT/seen; {NO_LOCKS}"
                );
                assert_eq!(scratch.sh(&script), seen, "{dir} {before} {options} {commit}");
            }
        }
    });
}

#[test]
fn what_a_formatter_stages_is_committed_as_in_a_plain_hook() {
    each_user(|scratch| {
        let format = "sh -ec 'echo formatted >>f; git add f; git status >/dev/null'";
        for (set_up, commit) in [("", "-a"), ("", "f"), ("git update-index --split-index", "-a")] {
            let results =
                ["", "run --", "run --keep-git-env --", "run --verify 'git diff --quiet f' --"].map(|runner| {
                    scratch.sh(&format!("{REPO}; rm -rf .git ./*; repo .; {set_up}"));
                    set_hook(scratch, &format!("{runner} {format}"));
                    scratch.sh(&format!(
                        "echo 2 >f; echo 2 >d/g; git add d; git commit -qm x {commit}
                    git show HEAD:f HEAD:d/g; git status --short; {NO_LOCKS}"
                    ))
                });
            assert!(results[0].starts_with("2\nformatted\n"), "{results:?}");
            assert!(results.iter().all(|result| *result == results[0]), "{commit}: {results:?}");
        }
    });
}

#[test]
fn neither_a_failed_step_nor_another_repository_changes_what_is_committed() {
    each_user(|scratch| {
        scratch.sh(&format!("{REPO}; repo ."));
        set_hook(
            scratch,
            r#"run -- sh -c 'git rm -q --cached f; exit 1' || true
            run -- sh -ec 'cd "$(mktemp -d)"; git init -q; echo >stray; git add stray'
            run -- sh -ec 'git init -q nested; cd nested; echo >stray; git add stray'"#,
        );
        assert_eq!(scratch.sh("echo 2 >f; git commit -qam x; git ls-tree -r --name-only HEAD"), "d/g\nf\n");
    });
}

#[test]
fn what_a_kept_attempt_staged_under_a_hook_lands_after_the_git_commit() {
    each_user(|scratch| {
        scratch.sh(&format!("{REPO}; repo ."));
        set_hook(
            scratch,
            "run -k --name a -- sh -c 'echo >one; git add one'; run -k --name a -- sh -c 'echo >two; git add two'",
        );
        scratch.sh("echo 2 >f; git commit -qam x");
        scratch.overlay(&["commit", "a"]).run().succeeds();
        assert_eq!(scratch.sh(&format!("git status --short; {NO_LOCKS}")), "A  one\nA  two\n");
    });
}

#[test]
fn an_undo_after_an_aborted_git_commit_leaves_no_lock() {
    each_user(|scratch| {
        scratch.sh(&format!("{REPO}; repo ."));
        set_hook(scratch, "run -- sh -c 'echo formatted >f; git add f'; exit 1");
        scratch.sh("echo 2 >f; ! git commit -qam x");
        scratch.overlay(&["undo"]).run().succeeds();
        assert_eq!(scratch.sh(&format!("cat f; {NO_LOCKS}")), "2\n");
    });
}

#[test]
fn an_index_that_steps_cannot_see_is_named() {
    let scratch = Scratch::new();
    scratch.sh(&format!("{REPO}; repo .; cp .git/index $OUT/other"));
    scratch.builder(&[], "true").env("GIT_INDEX_FILE", scratch.out.join("other")).run().succeeds().says("out/other");
}

#[test]
fn what_was_staged_under_a_hook_goes_with_the_git_directory_in_a_partial_commit() {
    let stage = "run -k --name a -- sh -c 'echo >one; git add one; echo >other'";
    for (hook, after) in [("run commit a -- .git one", ""), ("run commit a -- other; run commit a", ""), ("", "one")] {
        let scratch = Scratch::new();
        scratch.sh(&format!("{REPO}; repo ."));
        set_hook(&scratch, &format!("{stage}; {hook}"));
        scratch.sh("echo 2 >f; git commit -qam x");
        if !after.is_empty() {
            scratch.overlay(&["commit", "a", "--", ".git", after]).run().succeeds();
        }
        assert_eq!(scratch.sh(&format!("git ls-files one; {NO_LOCKS}")), "one\n", "{hook}");
    }
}
