//! Neither a commit nor an undo leaves git naming a missing object, whatever was pruned outside meanwhile.

use crate::git_layouts::REPO;
use crate::support::{Run, Scratch, each_user, git, needs};

const PRUNE: &str = "git reflog expire --expire=now --all; git gc -q --prune=now";
/// Makes a commit with a file of its own, which no ref leads to, and puts its id in `$OUT/id`.
const STRAY: &str = "git switch -qc stray; mkdir s; echo stray >s/x; git add s; git commit -qm stray
    git rev-parse HEAD >$OUT/id; git switch -q main; git branch -qD stray; git reflog expire --expire=now --all";

pub fn fresh(scratch: &Scratch, options: &str, more: &str) {
    scratch.sh(&format!("{REPO}; rm -rf .git ./* $OUT/other; repo . {options}; {more}"));
}

#[track_caller]
pub fn assert_sound(scratch: &Scratch) {
    assert_eq!(scratch.sh("git fsck --no-dangling 2>&1; git status --short >/dev/null"), "");
}

/// The verb conflicts even when it is forced, and changes nothing.
#[track_caller]
fn assert_refused(scratch: &Scratch, verb: &str, why: &str) {
    let before = scratch.snapshot();
    for args in [&[verb][..], &[verb, "--force"]] {
        scratch.overlay(args).run().exits(122).says(why);
    }
    scratch.snapshot().assert_same(&before);
    assert_sound(scratch);
}

fn refuses_to_name_what_was_pruned(scratch: &Scratch, options: &str) {
    for (inside, why) in [
        ("git switch -q --detach $id", "would name"),
        ("git tag -am note t $id", "refs/tags/t would name"),
        ("git branch child $(git commit-tree -p $id -m child HEAD^{tree})", "refs/heads/child would name"),
        ("git branch tree $(git commit-tree -m reused $id^{tree}); git pack-refs --all", "refs/heads/tree would name"),
        ("git read-tree $id", "index would name"),
        ("git merge -q --no-ff --no-commit -s ours $id", "MERGE_HEAD would name"),
    ] {
        // In a pack, so that the attempt leaves no trace on the objects that it reuses.
        fresh(scratch, options, &format!("{STRAY}; git repack -adkq"));
        scratch.attempt(&["--keep"], &format!("id=$(cat $OUT/id); {inside}")).succeeds();
        scratch.sh(PRUNE);
        assert_refused(scratch, "commit", why);
        scratch.overlay(&["rollback"]).run().succeeds();
    }
}

#[test]
fn a_commit_that_would_name_a_pruned_object_is_refused() {
    each_user(|scratch| refuses_to_name_what_was_pruned(scratch, ""));
}

#[test]
fn pruned_objects_are_noticed_with_sha256_and_reftables() {
    if needs::newer_git(git::is_at_least(2, 45), "git 2.45, for reftable") {
        refuses_to_name_what_was_pruned(&Scratch::new(), "--object-format=sha256 --ref-format=reftable");
    }
}

#[test]
fn an_undo_that_would_name_a_pruned_object_is_refused() {
    each_user(|scratch| {
        for (before, inside, why) in [
            ("for n in 2 3; do echo $n >f; git stash -q; done", "git stash drop -q stash@{1}", "refs/stash would name"),
            ("echo staged >f; git add f", "git reset -q", "index would name"),
            (
                "git worktree add -q --detach w; git -C w commit -q --allow-empty -m w",
                "git worktree remove w",
                "worktrees/w/HEAD would name",
            ),
        ] {
            fresh(scratch, "", before);
            scratch.attempt(&[], inside).succeeds();
            scratch.sh("git prune");
            assert_refused(scratch, "undo", why);
        }
    });
}

#[test]
fn objects_pruned_from_an_alternate_or_a_nested_repository_are_noticed() {
    let scratch = Scratch::new();
    fresh(&scratch, "", &format!("repo $OUT/other; (cd $OUT/other; {STRAY}); git clone -q --shared $OUT/other n"));
    scratch.attempt(&["--keep"], "git -C n branch mark $(cat $OUT/id)").succeeds();
    scratch.sh("git -C $OUT/other prune");
    assert_refused(&scratch, "commit", "n/.git/refs/heads/mark would name");
}

#[test]
fn undo_keeps_an_alternate_that_a_later_ref_needs() {
    let scratch = Scratch::new();
    fresh(&scratch, "", &format!("repo $OUT/other; cd $OUT/other; {STRAY}"));
    let borrow = "echo $OUT/other/.git/objects >.git/objects/info/alternates";
    scratch.attempt(&["--allow-git-config"], borrow).succeeds();
    scratch.sh("git branch later $(cat $OUT/id)");
    assert_refused(&scratch, "undo", "refs/heads/later would name");
    scratch.sh("git worktree add -q --detach $OUT/w later; git branch -qD later");
    assert_refused(&scratch, "undo", "worktrees/w/");
    scratch.sh("git worktree remove $OUT/w");
    scratch.overlay(&["undo"]).run().succeeds();
}

#[test]
fn undo_leaves_a_pack_of_any_name() {
    each_user(|scratch| {
        fresh(scratch, "", ":");
        scratch.attempt(&[], "echo HEAD | git pack-objects -q --revs .git/objects/pack/mine; echo 2 >f").succeeds();
        scratch.sh("git prune-packed");
        scratch.overlay(&["undo", "--force"]).run().succeeds();
        assert_eq!(scratch.sh("cat f; git show HEAD:d/g"), "1\n1\n");
        assert_sound(scratch);
    });
}

#[test]
fn a_reflog_entry_whose_commit_was_pruned_is_dropped() {
    let scratch = Scratch::new();
    let formats = ["", "--ref-format=reftable"];
    for options in &formats[..1 + usize::from(needs::newer_git(git::is_at_least(2, 45), "git 2.45, for reftable"))] {
        fresh(&scratch, options, STRAY);
        scratch.attempt(&["--keep"], "git branch b $(cat $OUT/id); git branch -f b main").succeeds();
        scratch.sh("git prune");
        scratch.overlay(&["commit"]).run().succeeds();
        assert_eq!(scratch.sh("git log -g --format=%s b"), "base\n");
        assert_sound(&scratch);
    }
}

#[test]
fn undo_brings_back_a_shared_index_that_has_expired() {
    each_user(|scratch| {
        fresh(scratch, "", "git update-index --split-index");
        scratch.attempt(&[], "echo n >n; git add n").succeeds();
        scratch.sh("git update-index --no-split-index; rm .git/sharedindex.*");
        scratch.overlay(&["undo"]).run().succeeds();
        assert_eq!(scratch.sh("git ls-files"), "d/g\nf\n");
    });
}

#[test]
fn an_index_whose_shared_file_has_expired_does_not_land() {
    let scratch = Scratch::new();
    fresh(&scratch, "", "git config splitIndex.maxPercentChange 100; git update-index --split-index");
    scratch.attempt(&["--keep"], "echo n >n; git add n").succeeds();
    scratch.sh("git update-index --no-split-index; rm .git/sharedindex.*");
    assert_refused(&scratch, "commit", "the index needs .git/sharedindex.");
}

#[test]
fn objects_that_a_partial_or_shallow_clone_never_had_are_not_missed() {
    let scratch = Scratch::new();
    for clone in ["--filter=blob:none --sparse", "--depth=1"] {
        scratch.sh(&format!(
            "{REPO}; rm -rf .git ./* $OUT/other; repo $OUT/other; git -C $OUT/other config uploadpack.allowFilter true
            git -C $OUT/other commit -q --allow-empty -m two; git clone -q {clone} file://$OUT/other .
            cd $OUT/other; echo 3 >d/g; git commit -qam three"
        ));
        scratch.attempt(&[], "git pull -q --ff-only; echo 4 >f; git commit -qam four").succeeds();
        scratch.overlay(&["undo"]).run().succeeds();
        assert_sound(&scratch);
    }
}

#[test]
fn objects_that_land_or_are_reused_count_as_recent() {
    each_user(|scratch| {
        fresh(scratch, "", &format!("{STRAY}; touch -d @1000 .git/objects/??/*"));
        let inside = "git branch b $(git commit-tree -p $(cat $OUT/id) -m old HEAD^{tree})
            find .git/objects -type f -newermt 2001-01-01 -exec touch -d @1000 {} +";
        scratch.attempt(&[], inside).succeeds();
        scratch.sh("id=$(git rev-parse b); git branch -qD b; git prune --expire=1.day.ago; git branch b $id");
        scratch.sh("find .git/objects/$(cut -c-2 $OUT/id) -type f -newermt 2001-01-01 | grep -q $(cut -c3- $OUT/id)");
        assert_sound(scratch);
    });
}

#[test]
fn a_list_of_reftables_that_names_a_merged_table_does_not_land() {
    if !needs::newer_git(git::is_at_least(2, 45), "git 2.45, for reftable") {
        return;
    }
    let scratch = Scratch::new();
    let tags = "for n in $(seq 200); do echo create refs/tags/$n HEAD; done | git update-ref --stdin; git pack-refs";
    fresh(&scratch, "--ref-format=reftable", tags);
    // With a change beneath `refs/` too, the files are all that the record has.
    scratch.attempt(&[], "git branch b; echo >.git/refs/stray").succeeds();
    scratch.sh("git tag later; git pack-refs");
    scratch.overlay(&["undo", "--force"]).run().exits(122).says("merged into another table");
    assert_eq!(scratch.sh("git tag | wc -l"), "201\n");
}

/// Kills `verb` at each of its renames in turn, prunes, and recovers. Where recovery cannot reverse the git directory,
/// it must say so, and forcing the verb must give the state that `finished` tests for.
fn survives_a_prune_after_a_crash(options: &str, set_up: &str, verb: &str, finished: &str) {
    if !needs::tool("strace") {
        return;
    }
    let (scratch, mut stayed) = (Scratch::new(), 0);
    // The swaps use the first, and the commit point uses the second.
    for rename in ["renameat2", "renameat"] {
        for call in 1..100 {
            scratch.sh(r#"rm -rf "${OVERLAY_RUN_STATE_DIR:?}"/*"#);
            fresh(&scratch, options, set_up);
            let kill = format!("strace -f -o /dev/null -e trace={rename} -e inject={rename}:signal=KILL:when={call}");
            if scratch.sh(&format!("{kill} $OVERLAY_RUN {verb} >/dev/null 2>&1 || echo killed")).is_empty() {
                break;
            }
            let said = scratch.sh("git prune; $OVERLAY_RUN recover 2>&1");
            assert_eq!(scratch.sh("git fsck --no-dangling --no-reflogs 2>&1 || :"), "", "{rename} {call}: {said}");
            if said.contains("/.git stays as the commit left it") {
                assert!(!said.contains("nothing is lost"), "{said}");
                scratch.sh(&format!("$OVERLAY_RUN {verb} --force; {finished}"));
                assert_sound(&scratch);
                stayed += 1;
            } else {
                let is_whole =
                    ["nothing is lost", "landed whole", "no commit was"].iter().any(|text| said.contains(text));
                assert!(is_whole, "{rename} {call}: {said}");
            }
        }
    }
    assert!(stayed > 0, "no kill came after git's files were swapped");
}

#[test]
fn recovery_does_not_put_back_an_index_whose_blob_was_pruned() {
    let set_up = "echo staged >f; git add f; $OVERLAY_RUN -k -- sh -c 'echo new >f; git commit -qam new'";
    survives_a_prune_after_a_crash("", set_up, "commit", "git diff --quiet HEAD; grep -q new f");
}

#[test]
fn recovery_does_not_put_back_a_stash_that_was_pruned() {
    let set_up = "echo 2 >f; git stash -q; $OVERLAY_RUN -k -- git stash pop -q";
    survives_a_prune_after_a_crash("", set_up, "commit", "test -z \"$(git stash list)\"; grep -q 2 f");
}

#[test]
fn recovery_does_not_put_back_a_worktree_whose_head_was_pruned() {
    let set_up = "git worktree add -q --detach w; git -C w commit -q --allow-empty -m w
        $OVERLAY_RUN -k -- git worktree remove w";
    survives_a_prune_after_a_crash("", set_up, "commit", "test ! -e w");
}

#[test]
fn recovery_of_an_undo_does_not_put_back_a_ref_that_was_pruned() {
    let set_up = "$OVERLAY_RUN -- sh -c 'echo 2 >f; git tag t $(git commit-tree -m t HEAD^{tree})'";
    survives_a_prune_after_a_crash("", set_up, "undo", "test -z \"$(git tag)\"; grep -q 1 f");
}

#[test]
fn recovery_reverses_a_git_directory_whose_objects_are_all_there() {
    if needs::tool("strace") {
        let scratch = Scratch::new();
        fresh(&scratch, "", "echo staged >f; git add f; $OVERLAY_RUN -k -- git commit -q --amend -m new");
        let said = scratch.sh("until git log --format=%s | grep -q new; do $OVERLAY_RUN recover; n=$((${n:-0} + 1))
                strace -f -o /dev/null -e inject=renameat:signal=KILL:when=$n $OVERLAY_RUN commit || :
            done; $OVERLAY_RUN recover 2>&1; git log --format=%s");
        assert!(said.ends_with("nothing is lost.\nbase\n"), "{said}");
    }
}

#[test]
fn recovery_does_not_put_back_a_packed_ref_or_a_reftable_whose_commit_was_pruned() {
    let set_up = "git tag t $(git commit-tree -m t HEAD^{tree}); git pack-refs --all; $OVERLAY_RUN -k -- git tag -d t";
    survives_a_prune_after_a_crash("", set_up, "commit", "test -z \"$(git tag)\"");
    if needs::newer_git(git::is_at_least(2, 45), "git 2.45, for reftable") {
        survives_a_prune_after_a_crash("--ref-format=reftable", set_up, "commit", "test -z \"$(git tag)\"");
    }
}
