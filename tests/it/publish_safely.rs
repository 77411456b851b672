//! What `--git-commit`, `--push` and `export` must not publish or take back, in a repository that has moved on.

use crate::support::{Run, Scratch, each_user, needs};

const BASE: &str = "git init -q; seq 20 >a; seq 20 >b; git add .; git commit -qm base";
const REMOTE: &str = "git init -q --bare $OUT/remote; git remote add origin $OUT/remote; git push -qu origin main";
const PUBLISH: [&str; 3] = ["--git-commit", "x", "--push"];

#[test]
fn held_back_profiles_are_not_recorded() {
    for set_up in ["", "echo '# old' >.overlay-run.toml; git add .; git commit -qm profiles"] {
        let scratch = Scratch::new();
        scratch.sh(&format!("{BASE}; {set_up}"));
        scratch.attempt(&["--keep"], "echo '# new' >>.overlay-run.toml; echo ours >>a").succeeds();
        scratch.overlay(&["export", "--branch", "out"]).run().succeeds();
        scratch.overlay(&["commit", "--git-commit", "x"]).run().succeeds().says("held back: .overlay-run.toml");
        assert_eq!(scratch.sh("git show --format= --name-only out main; git status --short"), "a\na\n");
        scratch.attempt(&["--git-commit", "x", "--allow-git-config"], "echo '# new' >>.overlay-run.toml").succeeds();
        assert_eq!(scratch.sh("git show --format= --name-only; git status --short"), ".overlay-run.toml\n");
    }
}

#[test]
fn a_worktree_inside_its_bare_repository_is_published() {
    each_user(|scratch| {
        scratch.sh(&format!(
            "(mkdir $OUT/first; cd $OUT/first; {BASE}; git clone -q --bare . $OUT/remote); git clone -q --bare $OUT/remote .
            git worktree add -q w main; git worktree add -q other; echo mine >>w/b"
        ));
        let in_w = |mut command: std::process::Command| command.current_dir(scratch.tree.join("w")).run().succeeds();
        in_w(scratch.builder(&["--keep"], "echo ours | tee -a a ../other/b >new"));
        in_w(scratch.overlay(&["export", "--branch", "out"]));
        in_w(scratch.overlay(&["commit", "--git-commit", "x", "--push"])).says("changes in other are not in");
        let shown = "git show --format= --name-only out; git -C $OUT/remote show --format= --name-only main";
        assert_eq!(scratch.sh(&format!("{shown}; git -C w status --short")), "a\nnew\na\nnew\n M b\n");
    });
}

#[test]
fn an_old_attempt_takes_back_nothing_that_was_committed_since() {
    let scratch = Scratch::new();
    scratch.sh(BASE);
    scratch.attempt(&["--keep", "--name", "w"], "echo ours >>a; rm b").succeeds();
    scratch.sh("sed -i 1s/1/theirs/ a; touch b; git commit -qam outside");
    scratch.overlay(&["export", "--branch", "out"]).run().succeeds();
    assert_eq!(scratch.sh("git diff --numstat main out"), "1\t0\ta\n0\t20\tb\n");
    scratch.attempt(&["-k", "--name", "w", "--git-commit", "x"], "true").exits(121).says("a also changed outside");

    for (builder, outside) in
        [("echo ours >>a", "echo theirs >>a"), ("rm a", "echo more >>a"), ("echo ours >n", "echo theirs >n")]
    {
        scratch.overlay(&["rollback"]).run().succeeds();
        scratch.attempt(&["--keep"], builder).succeeds();
        scratch.sh(&format!("{outside}; git add .; git commit -qm outside"));
        scratch.overlay(&["export", "--branch", "other"]).run().exits(125).says("also changed outside");
    }
}

#[test]
fn a_renamed_directory_is_recorded_whole_whoever_touched_what_it_holds() {
    for (builder, verifier) in [("touch d/sub d/f; mv d e", "true"), ("mv d e", "chmod 750 e/sub; touch e/f e/log")] {
        let scratch = Scratch::new();
        scratch.sh(&format!("mkdir -p d/sub; echo 1 | tee d/f >d/sub/g; {BASE}"));
        scratch.attempt(&["--git-commit", "x", "--verify", verifier], builder).succeeds();
        assert_eq!(scratch.sh("git ls-tree -r --name-only HEAD"), "a\nb\ne/f\ne/sub/g\n", "{builder}");
    }
}

#[test]
fn forcing_names_the_outside_refs_that_it_displaces() {
    let scratch = Scratch::new();
    scratch.sh(BASE);
    scratch.attempt(&["--keep"], "git branch contested; git pack-refs --all").succeeds();
    scratch.sh("git branch fresh; git branch contested $(git commit-tree -m outside HEAD^{tree}); git pack-refs --all");
    scratch.overlay(&["commit", "--force"]).run().succeeds().says("refs/heads/contested");
    assert_eq!(scratch.sh("git branch --points-at main"), "  contested\n  fresh\n* main\n");
    scratch.overlay(&["undo"]).run().succeeds();
    assert_eq!(scratch.sh("git log --format=%s contested; git branch --points-at main"), "outside\n  fresh\n* main\n");
}

#[test]
fn unresolved_conflicts_in_the_index_stay() {
    let scratch = Scratch::new();
    scratch.sh(&format!("{BASE}; echo 1 >>a; git stash -q; echo 2 >>a; git commit -qam two; ! git stash pop"));
    scratch.attempt(&["--git-commit", "x"], "sed -i 1s/1/ours/ b").exits(121).says("unresolved conflicts");
    assert_eq!(scratch.sh("git status --short"), "UU a\n");
}

#[test]
fn the_deletion_of_a_hidden_file_is_never_recorded() {
    let scratch = Scratch::new();
    scratch.sh(BASE);
    let options = ["--sandbox", "--hide", "b", "--git-commit", "x"];
    scratch.attempt(&options, "echo ours >>a").succeeds();
    assert_eq!(scratch.sh("git ls-tree --name-only HEAD; git status --short"), "a\nb\n");
    scratch
        .attempt(&options, "echo own >>a; git -c user.name=n -c user.email=e commit -qam own")
        .exits(121)
        .says("changes b, which --hide hid");
    scratch.overlay(&["export", "--branch", "out"]).run().exits(125).says("changes b, which --hide hid");
    scratch.sh("printf '#!/bin/sh\ngit add -A' >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit");
    scratch.attempt(&options, "echo more >>a").exits(121).says("changes b, which --hide hid");
    assert_eq!(scratch.sh("git ls-tree --name-only HEAD; git status --short"), "a\nb\n");
}

#[test]
fn switching_to_a_branch_does_not_push_it() {
    let scratch = Scratch::new();
    scratch.sh(&format!("{BASE}; {REMOTE}; git branch private $(git commit-tree -p HEAD -m wip HEAD^{{tree}})"));
    scratch.attempt(&PUBLISH, "git switch -q private").succeeds().says("no new git commit");
    assert_eq!(scratch.sh("git -C $OUT/remote branch"), "* main\n");
}

#[test]
fn the_attempt_does_not_choose_where_the_push_goes() {
    let scratch = Scratch::new();
    scratch.sh(&format!(
        "{BASE}; {REMOTE}; git init -q --bare $OUT/public; git remote add public $OUT/public; git config push.default upstream"
    ));
    let builder = "touch c; git config branch.main.remote public; git config branch.main.merge refs/heads/release";
    scratch.attempt(&PUBLISH, builder).succeeds().says("pushed to origin/main");
    scratch.attempt(&PUBLISH, "git config -f .lfsconfig lfs.url file://$OUT/public").exits(123).says("settings");
    assert_eq!(scratch.sh("git -C $OUT/public for-each-ref"), "");
}

#[test]
fn a_ref_cannot_land_without_its_objects() {
    let scratch = Scratch::new();
    scratch.sh(BASE);
    scratch.attempt(&["--keep"], "echo ours >>a; git commit -qam own").succeeds();
    scratch.overlay(&["commit", "--", ".git/refs"]).run().exits(2).says("land together");
    scratch.overlay(&["commit", "--", ".git"]).run().succeeds();
    assert_eq!(scratch.sh("git fsck; git log -1 --format=%s"), "own\n");
}

#[test]
fn line_endings_are_converted_as_git_would() {
    let scratch = Scratch::new();
    scratch.sh(&format!("{BASE}; git config core.autocrlf true; rm a b; git checkout -q .; sed -i 1s/1/mine/ a"));
    scratch.attempt(&["--keep"], r"printf 'ours\r\n' | tee -a a >new").succeeds();
    scratch.overlay(&["export", "--branch", "out"]).run().succeeds();
    scratch.overlay(&["commit", "--git-commit", "x"]).run().succeeds();
    scratch.sh("git diff --quiet out main");
    assert_eq!(scratch.sh("git show :new; git show :a | sed -n '1p;$p'; git status --short"), "ours\n1\nours\n M a\n");
}

#[test]
fn large_files_are_stored_by_git_lfs_and_outlive_an_undo() {
    if !needs::tool("git-lfs") {
        return;
    }
    each_user(|scratch| {
        scratch.sh(&format!("git init -q; git lfs install --local; git lfs track '*.bin'; {BASE}; {REMOTE}"));
        let content = |of: &str| scratch.sh(&format!("git show {of} | grep -c ^oid; git show {of} | git lfs smudge"));
        scratch.attempt(&["--keep"], "echo one >big.bin; git add big.bin").succeeds();
        scratch.overlay(&["export", "--branch", "out"]).run().succeeds();
        assert_eq!(content("out:big.bin"), "1\none\n");
        scratch.overlay(&["commit", "--git-commit", "x", "--push"]).run().succeeds();
        assert_eq!(scratch.sh("cat $OUT/remote/lfs/objects/*/*/*; git status --short"), "one\n");

        scratch.attempt(&["--git-commit", "y"], "echo two >big.bin").succeeds();
        scratch.sh("git branch saved");
        scratch.overlay(&["undo"]).run().succeeds();
        assert_eq!(content("saved:big.bin"), "1\ntwo\n");
    });
}
