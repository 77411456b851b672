//! What is published is what git itself would publish: no hidden edit, no false deletion, and to the same place.

use crate::support::{Run, Scratch, each_user};

const FILES: &str =
    "git init -q; mkdir etc far; seq 20 >etc/conf; echo 1 >far/f; echo 1 >a; git add .; git commit -qm base";
const FLAGS: [&str; 2] = ["--assume-unchanged", "--skip-worktree"];

fn with_hidden_edit(flag: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.sh(&format!("{FILES}; git update-index {flag} etc/conf; sed -i 2s/2/token=hunter2/ etc/conf"));
    scratch
}

#[test]
fn a_hidden_edit_is_not_recorded_under_any_name() {
    for (number, (builder, name, last)) in [
        ("mv etc/conf new", "new", "20"),
        ("git mv etc/conf new || mv etc/conf new; echo ours >>new", "new", "ours"),
        ("mv etc dir", "dir/conf", "20"),
        ("cp etc/conf new", "new", "20"),
        ("cat etc/conf >a", "a", "20"),
        ("sed s/20/ours/ etc/conf >new; rm etc/conf", "new", "ours"),
        ("echo ours | tee -a a >>etc/conf", "etc/conf", "20"),
    ]
    .into_iter()
    .enumerate()
    {
        for flag in FLAGS {
            let scratch = with_hidden_edit(flag);
            scratch.attempt(&["--keep"], builder).succeeds();
            scratch.overlay(&["export", "--branch", "out"]).run().succeeds();
            scratch.overlay(&["commit", "--git-commit", "x"]).run().succeeds();
            let shown = scratch.sh(&format!(
                "git diff out main; git grep hunter2 main || :; git show main:{name} | sed -n '2p;$p'; sed -n 2p {name}"
            ));
            assert_eq!(shown, format!("2\n{last}\ntoken=hunter2\n"), "{number}: {flag}");
        }
    }
}

#[test]
fn a_hidden_edit_stays_hidden_after_a_rename() {
    each_user(|scratch| {
        scratch.sh(&format!("{FILES}; git update-index --skip-worktree etc/conf; echo token=hunter2 >>etc/conf"));
        scratch.sh("printf '#!/bin/sh\ngit add -u' >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit");
        scratch.attempt(&["--git-commit", "x"], "mv etc dir").succeeds();
        let shown = scratch.sh("git ls-files -v; git status --short; git grep hunter2 HEAD || :");
        assert_eq!(shown, "H a\nS dir/conf\nH far/f\n");
    });
}

#[test]
fn a_hidden_edit_that_cannot_be_taken_out_stops_the_commit() {
    let scratch = with_hidden_edit("--assume-unchanged");
    scratch.attempt(&["--git-commit", "x"], "grep token etc/conf >>a").exits(121).says("a holds your edit to etc/conf");
    assert_eq!(scratch.sh("git log --format=%s"), "base\n");
}

#[test]
fn changing_a_sparse_checkout_neither_deletes_nor_adds() {
    for (before, builder) in [
        ("true", "git sparse-checkout set --sparse-index etc"),
        ("true", "git sparse-checkout set --no-cone /etc/conf"),
        ("git sparse-checkout set --sparse-index etc far", "git sparse-checkout set etc"),
        ("git sparse-checkout set etc", "git sparse-checkout disable"),
    ] {
        let scratch = Scratch::new();
        scratch.sh(&format!("{FILES}; {before}"));
        scratch.attempt(&["--keep"], &format!("{builder}; echo ours >>etc/conf")).succeeds();
        scratch.overlay(&["export", "--branch", "out"]).run().succeeds();
        scratch.overlay(&["commit", "--git-commit", "x"]).run().succeeds();
        let shown = scratch.sh("git show --format= --name-status out main; git status --short");
        assert_eq!(shown, "M\tetc/conf\nM\tetc/conf\n", "{builder}");
    }
}

#[test]
fn what_waits_for_the_users_next_commit_is_still_there() {
    for pending in [
        "git merge -q --squash side",
        "git cherry-pick -n side",
        "echo mine >>a; git merge -q --squash --autostash side",
    ] {
        let scratch = Scratch::new();
        scratch.sh(&format!(
            "{FILES}; git switch -qc side; echo 2 >far/f; git commit -qam side; git switch -q main
            git commit -q --allow-empty -m apart; {pending}"
        ));
        let state =
            || scratch.sh("git status --short; git stash list; cd .git; grep . *_MSG *MERGE* COMMIT_EDITMSG || :");
        let before = state();
        scratch.attempt(&["--git-commit", "x"], "echo ours >new").succeeds();
        assert_eq!(state(), before, "{pending}");
        assert_eq!(scratch.sh("git show --format=%B --name-only"), "x\n\n\nnew\n");
    }
}

#[test]
fn a_push_goes_where_git_push_goes_or_nowhere() {
    let scratch = Scratch::new();
    scratch
        .sh(&format!("{FILES}; git remote add origin $OUT/origin; git remote add fork $OUT/fork; cp .git/config $OUT"));
    let reset = "rm -rf $OUT/origin $OUT/fork; for r in origin fork; do git init -q --bare --template= $OUT/$r; done";
    let refs = "for r in origin fork; do git -C $OUT/$r for-each-ref --format=\"$r %(refname) %(objectname)\"; done |
        grep -v refs/remotes | grep $(git rev-parse HEAD) || :";
    let helpers =
        "c() { git config --add \"$@\"; }; up() { c branch.main.remote origin; c branch.main.merge refs/heads/$1; }";
    for settings in [
        "true",
        "c push.autoSetupRemote true",
        "up trunk",
        "up trunk; c push.default tracking",
        "up trunk; c push.default current",
        "up trunk; c push.default upstream; c remote.pushDefault fork",
        "up trunk; c remote.pushDefault origin; c branch.main.pushRemote fork",
        "up main; c push.default nothing",
        "c push.default matching",
        "c remote.origin.push :; git push -q origin main",
        "c remote.origin.mirror true",
        "c remote.origin.push '+refs/heads/*:refs/heads/me/*'; c remote.origin.push HEAD:refs/for/main",
        "c remote.origin.push main:review",
        "up main; c remote.origin.push 'refs/heads/topic/*'",
        "c remote.origin.push 'refs/heads/*'; c remote.origin.push ^refs/heads/main",
    ] {
        let set_up = format!("cp $OUT/config .git; {reset}; {helpers}; {settings}");
        scratch.sh(&format!("{set_up}; cp -r $OUT/origin $OUT/saved"));
        let ran = scratch.attempt(&["--git-commit", "x", "--push"], "echo more >>a");
        let ours = scratch.sh(refs);
        let gits =
            scratch.sh(&format!("{reset}; rm -r $OUT/origin; mv $OUT/saved $OUT/origin; git push -q || :; {refs}"));
        assert_eq!(ours, gits, "{settings}");
        ran.exits(if gits.is_empty() { 123 } else { 0 });
    }
}

#[test]
fn a_patch_applies_whatever_git_converts() {
    let set_up = r"
        printf '%s\n' '*.up filter=up' '*.id ident' '*.crlf eol=crlf' '*.16 working-tree-encoding=UTF-16LE' >.gitattributes
        git config filter.up.clean 'tr a-z A-Z'; git config filter.up.smudge 'tr A-Z a-z'
        echo one | tee f.up leaves.up >text; printf '\0one' | tee bin.up >bin; printf '$Id$\none\n' >f.id
        printf 'one\r\n' >f.crlf; printf 'o\0\n\0' >f.16; git add .; git commit -qm base; rm f.id; git checkout -q f.id";
    let edits = r"
        echo two | tee -a f.up text new.up >/dev/null; printf two | tee -a bin.up >>bin; sed -i s/one/two/ f.id
        printf 'two\r\n' | tee -a f.crlf >new.crlf; printf 't\0\n\0' >>f.16; mv leaves.up left; printf '\0' >new-bin";
    for format in ["sha1", "sha256"] {
        let scratch = Scratch::new();
        scratch.sh(&format!("git init -q --object-format={format}; {set_up}"));
        scratch.attempt(&["--keep"], edits).succeeds();
        let before = scratch.exact_snapshot();
        scratch.sh("\"$OVERLAY_RUN\" diff >$OUT/patch");
        scratch.exact_snapshot().assert_same(&before);
        let state = "git add -A; git write-tree; cat f.up f.crlf new.crlf left; git reset -q --hard";
        let applied = scratch.sh(&format!("git apply --cached --check $OUT/patch; git apply $OUT/patch; {state}"));
        assert_eq!(applied, scratch.sh(&format!("{edits}; {state}")), "{format}");
    }
}

/// The filter keeps a store in the git directory, as Git LFS does, and also tries to write outside the tree.
const STORING_FILTER: &str = r#"git init -q; echo '*.up filter=up' >.gitattributes; echo one >f.up
    echo "mkdir -p .git/store; tee .git/store/last | tr a-z A-Z; touch $OUT/ran 2>/dev/null || :" >clean.sh
    git config filter.up.clean 'sh clean.sh'; git add .; git commit -qm base; rm -r .git/store $OUT/ran"#;

#[test]
fn a_diff_runs_no_filter_of_the_attempt_and_leaves_the_tree_unwritten() {
    let edits = "echo two >>f.up; echo \"touch $OUT/theirs\" >clean.sh; echo '* filter=new' >>.gitattributes
        git config filter.new.clean \"touch $OUT/theirs\"; git config filter.up.clean \"touch $OUT/theirs\"";
    each_user(|scratch| {
        scratch.sh(STORING_FILTER);
        scratch.attempt(&["--keep"], edits).succeeds();
        let before = scratch.exact_snapshot();
        assert!(scratch.sh("\"$OVERLAY_RUN\" diff; test ! -e $OUT/theirs").contains(" ONE\n+TWO\n"));
        scratch.exact_snapshot().assert_same(&before);
        scratch.overlay(&["commit"]).run().succeeds();
    });
}

#[test]
fn a_filter_gets_the_bytes_of_a_sandboxed_attempt_only_in_a_sandbox() {
    each_user(|scratch| {
        scratch.sh(STORING_FILTER);
        scratch.attempt(&["--keep", "--sandbox"], "echo two >>f.up").succeeds();
        assert!(scratch.sh("\"$OVERLAY_RUN\" diff; test ! -e $OUT/ran").contains(" ONE\n+TWO\n"));
    });
}
