//! Refs are compared by value: packing them, expiring their logs or merging their tables is no change.

use crate::git_objects::{assert_sound, fresh};
use crate::support::{Run, Scratch, each_user, git, needs};

/// The tests' clock stands years back, so `git gc` would otherwise empty every reflog.
const BRANCHES: &str = "git config gc.reflogExpire never; git config gc.reflogExpireUnreachable never
    git branch a/old; git tag -am note v1; git branch spare";
const WORK: &str = "echo 2 >f; git commit -qam two; git branch -qD a/old; git tag -d v1; git branch new/deep/x";
const OUTSIDE: &str = "git branch theirs spare; git branch -qD spare; git gc -q";

fn refs(scratch: &Scratch) -> String {
    assert_sound(scratch);
    scratch.sh("git for-each-ref --format='%(refname:short)=%(subject)' | xargs")
}

fn with_reftables(test: impl Fn(&Scratch, &str)) {
    if needs::newer_git(git::is_at_least(2, 45), "git 2.45, for reftable") {
        test(&Scratch::new(), "--ref-format=reftable");
        test(&Scratch::new(), "--ref-format=reftable --object-format=sha256");
    }
}

fn merges_both_sides(scratch: &Scratch, options: &str) {
    for (before, inside) in [(":", ":"), ("git pack-refs --all", ":"), (":", "git gc -q")] {
        fresh(scratch, options, &format!("{BRANCHES}; {before}"));
        scratch.attempt_with_outside(&[], &format!("{WORK}; {inside}; pause"), OUTSIDE).succeeds();
        assert_eq!(refs(scratch), "main=two new/deep/x=two theirs=base\n", "{before}, {inside}");
        assert_eq!(scratch.sh("git log -g -1 --format=%gs main"), "commit: two\n");

        scratch.sh("git tag later theirs; git pack-refs --all");
        scratch.overlay(&["undo"]).run().succeeds();
        assert_eq!(refs(scratch), "a/old=base main=base theirs=base later=base v1=note\n", "{before}, {inside}");
        assert_eq!(scratch.sh("git log -g --format=%gs main | grep -c two || :"), "0\n");

        scratch.sh("git pack-refs --all");
        scratch.overlay(&["undo"]).run().succeeds();
        assert_eq!(refs(scratch), "main=two new/deep/x=two theirs=base later=base\n", "{before}, {inside}");
    }
}

#[test]
fn refs_packed_on_either_side_merge_in_a_commit_and_in_its_undo() {
    each_user(|scratch| merges_both_sides(scratch, ""));
}

#[test]
fn reftables_merged_on_either_side_merge_in_a_commit_and_in_its_undo() {
    with_reftables(merges_both_sides);
}

fn conflicts_by_value(scratch: &Scratch, options: &str) {
    for (inside, outside, forced) in [
        ("git branch -f spare $two", "git branch -f spare $three", "main=base other=base spare=two"),
        ("git branch -f spare $two", "git branch -qD spare", "main=base other=base spare=two"),
        ("git branch -qD spare", "git branch -f spare $three", "main=base other=base"),
        ("git branch x $two", "git branch x/y", "main=base other=base spare=base x=two"),
        ("git branch x/y $two", "git branch x", "main=base other=base spare=base x/y=two"),
    ] {
        let ids = "two=$(git commit-tree -m two HEAD^{tree}); three=$(git commit-tree -m three HEAD^{tree})";
        fresh(scratch, options, "git branch spare; git pack-refs --all");
        scratch.attempt(&["--keep"], &format!("{ids}; {inside}")).succeeds();
        scratch.sh(&format!("{ids}; {outside}; git branch other; git pack-refs --all"));
        let theirs = refs(scratch);
        scratch.overlay(&["commit"]).run().exits(122).says("conflict: .git/refs/heads/");
        scratch.overlay(&["commit", "--force"]).run().succeeds();
        assert_eq!(refs(scratch).trim(), forced, "{inside} against {outside}");
        scratch.overlay(&["undo"]).run().succeeds();
        assert_eq!(refs(scratch), theirs);
    }
}

#[test]
fn a_ref_changed_on_both_sides_conflicts_though_packed_and_force_takes_only_that_ref() {
    conflicts_by_value(&Scratch::new(), "");
}

#[test]
fn a_ref_changed_on_both_sides_conflicts_in_reftables() {
    with_reftables(conflicts_by_value);
}

#[test]
fn a_stash_made_inside_joins_a_log_that_was_rewritten_outside() {
    let test = |scratch: &Scratch, options: &str| {
        fresh(scratch, options, "for n in a b c; do echo $n >f; git stash push -qm $n; done");
        scratch.attempt(&["--keep"], "echo d >f; git stash push -qm d").succeeds();
        scratch.sh("git stash drop -q stash@{1}; git gc -q");
        let stashes = || scratch.sh("git stash list --format=%s | sed 's/.* //' | xargs");
        scratch.overlay(&["commit"]).run().succeeds();
        assert_eq!(stashes(), "d c a\n");
        scratch.sh("git stash drop -q stash@{2}; git gc -q");
        scratch.overlay(&["undo"]).run().succeeds();
        assert_eq!(stashes(), "c\n");
        assert_sound(scratch);
    };
    test(&Scratch::new(), "");
    with_reftables(test);
}

#[test]
fn a_commit_in_a_nested_repository_or_a_linked_worktree_survives_a_gc_during_the_run() {
    each_user(|scratch| {
        for (before, dir) in [("repo n", "n"), ("git worktree add -q w", "w")] {
            fresh(scratch, "", &format!("{before}; git -C {dir} pack-refs --all"));
            let inside = format!("cd {dir}; echo 2 >f; git commit -qam two; pause");
            let outside = format!("cd {dir}; git tag t; git reflog expire --expire=now --all; git gc -q");
            scratch.attempt_with_outside(&[], &inside, &outside).succeeds();
            assert_eq!(
                scratch.sh(&format!("cd {dir}; git fsck --no-dangling; git log --format=%s; git tag")),
                "two\nbase\nt\n"
            );
        }
    });
}
