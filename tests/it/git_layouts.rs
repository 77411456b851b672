//! One transaction covers git's own files in every layout of repository.

use serde_json::json;

use crate::support::{Run, Scratch, Snapshot, each_user, git, needs};

/// `repo DIR [OPTION...]` makes a repository with two committed files.
pub const REPO: &str = r#"repo() {
    git init -q "$@"; mkdir "$1/d"; echo 1 >"$1/f"; echo 1 >"$1/d/g"; git -C "$1" add .; git -C "$1" commit -qm base
}"#;

const WORK: &str = "
    echo 2 >f; git add f; git commit -qm two; git branch side; echo 3 >f; git stash -q
    git switch -qc topic; echo t >t; git add t; git commit -qm t; git switch -q -
    echo u >u; git add u; git commit -qm u; git rebase -q topic; git gc -q; echo v >v; git add v";

/// With staged changes in a sparse index, fsck fails even after a plain run unless their tree has been written.
const STATE: &str = "
    git write-tree; git fsck --no-dangling 2>&1; git symbolic-ref HEAD; git for-each-ref; git reflog; git stash list
    git ls-files -st; git status --short; git config --local --list | grep -v 'worktree=\\|url='";

/// `set_up` makes the layout, git is used in `dir`, and `first` is what the builder does before the usual work.
fn check(set_up: &str, dir: &str, first: &str) {
    let prepare = |scratch: &Scratch| scratch.sh(&format!("{REPO}\nmkdir $OUT/r\n{set_up}"));
    let run = |scratch: &Scratch, options: &[&str], script: &str| {
        let mut builder = scratch.builder(options, script);
        builder.current_dir(scratch.tree.join(dir));
        builder
    };
    let there = |scratch: &Scratch, script: &str| scratch.sh(&format!("cd {dir}\n{script}"));
    each_user(|scratch| {
        let (plain, work) = (Scratch::new(), format!("{first}\n{WORK}"));
        prepare(&plain);
        there(&plain, &work);
        prepare(scratch);

        let everything = || [scratch.exact_snapshot(), Snapshot::exact(&scratch.out.join("r"))];
        let before = everything();
        run(scratch, &[], &format!("{work}; exit 7")).run().exits(7);
        run(scratch, &["--keep", "--name", "a"], &work).run().succeeds();
        everything().iter().zip(&before).for_each(|(now, before)| now.assert_same(before));
        let report = scratch.report();
        assert_eq!(report["held_back"], json!([]));
        assert_eq!(report["git"]["head"][1], there(&plain, "git rev-parse HEAD").trim());
        assert!(report["git"]["refs"].as_array().unwrap().contains(&json!("refs/heads/side")), "{report}");

        let verb = |args: &[&str]| scratch.overlay(args).current_dir(scratch.tree.join(dir)).run();
        verb(&["commit", "a"]).succeeds();
        assert_eq!(there(scratch, STATE), there(&plain, STATE));

        let beside = |inside: &str, outside: &str| {
            let mut running = run(scratch, &[], inside).start();
            scratch.while_paused(&mut running, |_| there(scratch, outside));
            running.finish()
        };
        let (refresh, fetch) = ("git status --short", "git fetch -q . topic:refs/remotes/o/topic");
        beside(&format!("touch f; {refresh}; echo w >w; pause"), &format!("echo x >x; git add x; {fetch}")).succeeds();
        beside("git add w; git commit -qm w; pause", &format!("touch -d @1000 f; {refresh}")).succeeds();
        assert_eq!(there(scratch, "git status --short; git show --format= --name-only"), "v\nw\nx\n");

        there(scratch, "git commit -q --allow-empty -m later");
        verb(&["undo"]).exits(122);
        beside("echo y >y; git add y; pause", "git commit -q --allow-empty -m outside").exits(122);
        assert_eq!(there(scratch, "git fsck --no-dangling 2>&1; git log -1 --format=%s"), "outside\n");
    });
}

#[test]
fn a_plain_repository() {
    check("repo .", ".", "");
}

#[test]
fn a_linked_worktree() {
    check("repo $OUT/r/m; git -C $OUT/r/m worktree add -q $TREE -b w", ".", "");
}

#[test]
fn a_bare_repository_with_a_worktree_inside_it() {
    check("repo $OUT/r/m; git clone -q --bare $OUT/r/m .; git worktree add -q w main", "w", "");
}

#[test]
fn a_separate_git_directory() {
    check("repo . --separate-git-dir $OUT/r/git", ".", "");
}

#[test]
fn a_start_inside_a_submodule() {
    check("repo $OUT/r/s; repo .; git submodule add -q $OUT/r/s s; git -C s remote rm origin", "s", "");
}

#[test]
fn an_unborn_branch() {
    check("git init -q", ".", "");
}

#[test]
fn no_repository_until_the_builder_makes_one() {
    check("echo 1 >f", ".", "git init -q");
}

const DIVERGED: &str =
    "repo .; git switch -qc o; echo o >f; git commit -qam o; git switch -q -; echo m >f; git commit -qam m";

#[test]
fn a_merge_in_progress() {
    check(&format!("{DIVERGED}; ! git merge o"), ".", "");
}

#[test]
fn a_rebase_in_progress() {
    check(&format!("{DIVERGED}; ! git rebase o"), ".", "echo r >f; git add f; GIT_EDITOR=: git rebase --continue");
}

#[test]
fn a_sparse_index() {
    if needs::newer_git(git::is_at_least(2, 35), "git 2.35") {
        let set_up = "repo .; git config advice.sparseIndexExpanded false; git sparse-checkout set --sparse-index e";
        check(set_up, ".", "");
    }
}

#[test]
fn a_split_index() {
    check("repo .; git config core.splitIndex true; git config splitIndex.maxPercentChange 70; git reset -q", ".", "");
}

#[test]
fn reftable() {
    if needs::newer_git(git::is_at_least(2, 45), "git 2.45") {
        check("repo . --ref-format=reftable", ".", "");
    }
}

#[test]
fn sha256() {
    check("repo . --object-format=sha256", ".", "");
}

#[test]
fn a_nested_repository_is_treated_as_the_trees_own_is() {
    each_user(|scratch| {
        let (plain, work) = (Scratch::new(), format!("cd n\n{WORK}"));
        for side in [scratch, &plain] {
            side.sh(&format!("{REPO}; repo .; repo n"));
        }
        plain.sh(&work);
        let before = scratch.exact_snapshot();
        scratch.attempt(&[], &format!("{work}; exit 1")).exits(1);
        scratch.exact_snapshot().assert_same(&before);
        scratch.attempt(&[], &work).succeeds();
        assert_eq!(scratch.sh(&format!("cd n\n{STATE}")), plain.sh(&format!("cd n\n{STATE}")));

        let refresh = "cd n; touch -d @1000 f; git status";
        scratch.attempt_with_outside(&[], &format!("{refresh}; pause"), "cd n; echo x >x; git add x").succeeds();
        scratch
            .attempt_with_outside(&[], "cd n; git commit -qm x; pause", "cd n; touch -d @2000 f; git status")
            .succeeds();
        scratch.attempt_with_outside(&[], "cd n; git rm -q x; pause", "cd n; git switch -qc other").exits(122);
    });
}

#[test]
fn the_summary_points_out_the_loss_of_a_repository() {
    let scratch = Scratch::new();
    scratch.sh("git init -q; git commit -qm base --allow-empty; git worktree add -q linked; git init -q vendor/lib");
    scratch.sh("git init -q --bare .git/modules/sub");
    for (builder, lost) in [
        ("rm -r .git", Some(".git")),
        ("mv .git aside", Some(".git")),
        ("rm -r .git; git init -q", Some(".git")),
        ("rm -r vendor .git/modules", Some(".git/modules/sub, vendor/lib/.git")),
        ("mv vendor third-party; chmod 700 .git; git commit -qm more --allow-empty; git worktree remove linked", None),
    ] {
        let caution = lost.map(|paths| format!("git directories that are removed, moved or replaced: {paths}"));
        for options in [&["--dry-run"][..], &["--dry-run", "--sandbox"]] {
            scratch.attempt(options, builder).succeeds().says(caution.as_deref().unwrap_or_default());
            assert_eq!(scratch.report()["cautions"][0].as_str(), caution.as_deref(), "{builder}");
        }
    }
}
