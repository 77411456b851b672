//! `--git-commit` on a branch that moves on meanwhile.

use rustix::process::Signal;

use crate::support::{Run, Scratch, each_user, git, needs};

const FILES: &str = "for f in a b c; do seq 20 >$f; done; git add .; git commit -qm base";
const THEIRS: &str = "echo theirs >u; git add u; git commit -qm theirs u";
const STATE: &str = "git log --format=%s; git status --short; git fsck --no-dangling; ls .git | grep overlay || :";

fn repository(scratch: &Scratch) {
    scratch.sh(&format!("git init -q; {FILES}"));
}

fn hook(name: &str, script: &str) -> String {
    format!("printf '%s\\n' '#!/bin/sh' '{script}' >.git/hooks/{name}; chmod +x .git/hooks/{name}")
}

#[test]
fn parallel_runs_on_different_files_all_land_and_are_pushed() {
    each_user(|scratch| {
        repository(scratch);
        scratch.sh("git init -q --bare $OUT/r; git remote add origin $OUT/r; git push -qu origin main
            echo mine >>a; git add a");
        let runs = (1..=6).map(|number| {
            let script = format!(
                "git status >/dev/null; mkdir d{number}; for n in $(seq 15); do echo {number} $n >d{number}/$n; done
                touch $OUT/ready{number}; until test $(ls $OUT | grep -c ready) = 6; do sleep .05; done"
            );
            scratch.overlay(&["--git-commit", "run", "--push", "--", "sh", "-ec", &script]).start()
        });
        for run in Vec::from_iter(runs) {
            run.patience(std::time::Duration::from_secs(240)).finish().succeeds();
        }
        assert_eq!(scratch.sh(STATE), format!("{}base\nM  a\n", "run\n".repeat(6)));
        assert_eq!(scratch.sh("git -C $OUT/r ls-tree -r main | wc -l"), "93\n");
    });
}

#[test]
fn kept_commits_are_made_again_with_their_messages_and_no_hook_runs_twice() {
    each_user(|scratch| {
        repository(scratch);
        scratch.sh(&hook("commit-msg", r#"echo >>"$1"; echo Hooked >>"$1""#));
        let keep = |message| ["-k", "--name", "w", "--git-commit", message];
        scratch.builder(&keep("one"), "git mv a moved").env("GIT_AUTHOR_NAME", "First").run().succeeds();
        scratch.attempt(&keep("two"), "echo ours >>b").succeeds();
        scratch.sh(&format!("{THEIRS}; echo staged >>c; git add c; git gc -q"));
        scratch.overlay(&["commit"]).run().succeeds();
        assert_eq!(scratch.sh(STATE), "two\none\ntheirs\nbase\nM  c\n");
        assert_eq!(scratch.sh("git log -2 --format='%an %b'"), "Test Hooked\n\nFirst Hooked\n\n");
        scratch.overlay(&["undo"]).run().succeeds();
        assert_eq!(scratch.sh(STATE), "theirs\nbase\nM  c\n");
    });
}

#[test]
fn a_commit_is_made_again_in_every_layout() {
    let mut layouts = vec![
        "git init -q",
        "git init -q --object-format=sha256; first",
        "git init -q; first; git update-index --split-index",
        "git init -q; first; git checkout -q --detach",
        "git init -q; first; git pack-refs --all",
        "(git init -q $OUT/main; cd $OUT/main; first; git worktree add -q $TREE)",
    ];
    if needs::newer_git(git::is_at_least(2, 45), "git 2.45, for reftable") {
        layouts.push("git init -q --ref-format=reftable; first");
    }
    for layout in layouts {
        let scratch = Scratch::new();
        scratch.sh(&format!("first() {{ {FILES}; }}; {layout}"));
        scratch.attempt(&["--keep", "--git-commit", "ours"], "echo ours >new").succeeds();
        scratch.sh(THEIRS);
        scratch.overlay(&["commit"]).run().succeeds();
        let shown = scratch.sh("git log -2 --format=%s --name-only; git status --short; git fsck --no-dangling");
        assert_eq!(shown, "ours\n\nnew\ntheirs\n\nu\n", "{layout}");
    }
}

#[test]
fn staging_outside_is_no_conflict_even_in_the_same_file() {
    let scratch = Scratch::new();
    repository(&scratch);
    scratch.sh("sed -i 1s/1/mine/ a");
    scratch.attempt(&["--keep", "--git-commit", "ours"], "echo ours >>a").succeeds();
    scratch.sh("git add a");
    scratch.overlay(&["commit"]).run().succeeds();
    assert_eq!(scratch.sh(STATE), "ours\nbase\nM  a\n");
    assert_eq!(scratch.sh("git show HEAD:a | sed -n '1p;$p'; git show :a | sed -n '1p;$p'"), "1\nours\nmine\nours\n");
}

#[test]
fn the_same_file_is_a_conflict_until_it_is_merged() {
    let scratch = Scratch::new();
    repository(&scratch);
    scratch.attempt(&["--keep", "--git-commit", "ours"], "echo ours >>a").succeeds();
    scratch.sh("sed -i 1s/1/theirs/ a; git commit -qam theirs");
    scratch.overlay(&["commit"]).run().exits(122);
    assert_eq!(scratch.sh(STATE), "theirs\nbase\n");
    scratch.overlay(&["commit", "--merge"]).run().succeeds();
    assert_eq!(scratch.sh(&format!("{STATE}; sed -n '1p;$p' a")), "ours\ntheirs\nbase\ntheirs\nours\n");
}

#[test]
fn an_overlap_another_branch_or_a_steps_own_commit_stays_a_conflict() {
    for (builder, outside) in [
        (
            "echo ours >>a",
            "git update-index --cacheinfo 100644,$(echo x | git hash-object -w --stdin),a; git commit -qm x",
        ),
        ("echo ours >>a", "git switch -qc other; git commit -q --allow-empty -m x"),
        ("echo own >>b; git commit -qam own; echo ours >>a", THEIRS),
    ] {
        let scratch = Scratch::new();
        repository(&scratch);
        scratch.attempt(&["--keep", "--git-commit", "ours"], builder).succeeds();
        let before = scratch.sh(&format!("{outside}; {STATE}"));
        scratch.overlay(&["commit"]).run().exits(122);
        assert_eq!(scratch.sh(STATE), before, "{outside}");
    }
}

#[test]
fn a_commit_that_comes_during_our_own_hook_is_not_taken_back() {
    let scratch = Scratch::new();
    repository(&scratch);
    scratch.sh(&hook("pre-commit", "test -e $OUT/once || { touch $OUT/once; pause; }"));
    scratch.attempt_with_outside(&["--git-commit", "ours"], "echo ours >>a", THEIRS).succeeds();
    assert_eq!(scratch.sh(&format!("{STATE}; git show --format= --name-only")), "ours\ntheirs\nbase\na\n");
}

#[test]
fn the_winner_of_a_race_lands_on_the_new_head() {
    let scratch = Scratch::new();
    repository(&scratch);
    let mut race =
        scratch.overlay(&["race", "--git-commit", "ours", "--try", "echo ours >>a; pause", "--try", "false"]).start();
    scratch.while_paused(&mut race, |_| scratch.sh(THEIRS));
    race.finish().succeeds();
    assert_eq!(scratch.sh(STATE), "ours\ntheirs\nbase\n");
}

#[test]
fn a_signal_during_our_own_git_call_is_reported_as_that_signal() {
    let scratch = Scratch::new();
    repository(&scratch);
    scratch.sh("git init -q --bare $OUT/r; git remote add origin $OUT/r; git push -qu origin main");
    scratch.sh("printf '#!/bin/sh\necho >$OUT/.paused; exec sleep 600\n' >$OUT/hang; chmod +x $OUT/hang");
    scratch.attempt(&["--keep"], "echo ours >>a").succeeds();
    let interrupt = |args: &[&str]| {
        let mut running = scratch.overlay(args).start();
        scratch.while_paused(&mut running, |running| running.signal(Signal::TERM));
        running.finish().exits(143).says("interrupted by SIGTERM")
    };
    scratch.sh("echo 'a filter=hang' >.git/info/attributes; git config filter.hang.clean $OUT/hang");
    interrupt(&["export", "--branch", "out"]);
    scratch.sh("rm .git/info/attributes; cp $OUT/hang .git/hooks/pre-commit");
    interrupt(&["commit", "--git-commit", "ours"]);
    assert_eq!(scratch.sh(&format!("{STATE}; git branch")), "base\n* main\n");
    scratch.sh("mv .git/hooks/pre-commit .git/hooks/pre-push");
    interrupt(&["commit", "--git-commit", "ours", "--push"]).says("not pushed");
    assert_eq!(scratch.sh(&format!("{STATE}; git -C $OUT/r log --format=%s main")), "ours\nbase\nbase\n");
}

#[test]
fn a_commit_made_outside_while_ours_is_being_made_is_no_conflict() {
    for name in ["post-commit", "reference-transaction"] {
        let scratch = Scratch::new();
        repository(&scratch);
        scratch.sh("sed -i 1s/1/staged/ a; git add a");
        scratch.sh(&hook(name, "test -e $OUT/once || { touch $OUT/once; pause; }"));
        scratch.attempt_with_outside(&["--git-commit", "ours"], "echo ours >>a", THEIRS).succeeds();
        assert_eq!(scratch.sh(STATE), "ours\ntheirs\nbase\nM  a\n", "{name}");
        assert_eq!(scratch.sh("git diff --cached | grep '^[-+][^-+]'; git show :a | tail -n 1"), "-1\n+staged\nours\n");
    }
}
