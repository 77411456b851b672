//! `--git-commit`, `--push` and `export`: only what the attempt's authors changed is published.

use proptest::collection::vec;

use crate::player::{self, op, populated, runner};
use crate::support::{Run, Scratch, each_user};

/// A repository with a remote, and with work of the user's in every state.
const BUSY: &str = r"
    git init -q; git init -q --bare $OUT/remote; git remote add origin $OUT/remote
    for f in plain staged loose both; do seq 30 >$f; done; printf '.env\nbuild/\n' >.gitignore
    git add .; git commit -qm base; git push -qu origin main
    sed -i 1s/1/staged/ staged both; echo mine >added; git add .
    sed -i 10s/10/loose/ loose both; echo secret >.env; echo draft >draft
";

/// The lines that each of these adds: the last commit, the index, and the work tree.
const ADDED: &str = r"
    for what in 'show --format=' 'diff --cached' diff; do
        echo $(git $what -U0 | sed -n 's/^+++ b.\(.*\)/\1:/p; s/^+\([^+]\)/\1/p')
    done
";

#[test]
fn only_the_accepted_attempt_is_pushed_and_the_users_work_is_as_it_was() {
    each_user(|scratch| {
        scratch.sh(BUSY);
        let publish = ["--git-commit", "Improve", "--push"];
        scratch.attempt(&publish, "sh -c 'echo rejected >>plain'; touch rejected; exit 1").exits(1);
        let builder = "echo ours | tee -a plain staged loose both draft .env >new; mkdir build; touch build/out";
        scratch.attempt(&publish, builder).succeeds().says("pushed to origin/main");
        assert_eq!(
            scratch.sh(ADDED),
            "both: ours loose: ours new: ours plain: ours staged: ours\nadded: mine both: staged staged: staged\nboth: loose loose: loose\n"
        );
        assert_eq!(scratch.sh("git status --short"), "A  added\nMM both\n M loose\nM  staged\n?? draft\n");
        assert_eq!(
            scratch
                .sh("git -C $OUT/remote log --format=%s main; git fsck --no-dangling; ls .git | grep overlay || true"),
            "Improve\nbase\n"
        );
        scratch.sh("! git cat-file -e $(git hash-object .env); test $(git rev-parse HEAD) = $(git -C $OUT/remote rev-parse main)");
    });
}

#[test]
fn hunks_that_cannot_be_separated_fail_by_name_and_keep_the_attempt() {
    for (builder, path) in [("sed -i s/loose/ours/ loose", "loose"), ("echo ours >>added", "added")] {
        let scratch = Scratch::new();
        scratch.sh(BUSY);
        let before = scratch.exact_snapshot();
        scratch
            .attempt(&["--git-commit", "x"], builder)
            .exits(121)
            .says(&format!("changes to {path} cannot be separated"));
        assert_eq!([&scratch.report()["outcome"], &scratch.report()["reason"]], ["kept", "git_commit_failed"]);
        scratch.exact_snapshot().assert_same(&before);
        scratch.overlay(&["commit"]).run().succeeds();
        scratch.sh(&format!("grep -q ours {path}; test $(git rev-list --count HEAD) = 1"));
    }
}

#[test]
fn a_rename_carries_neither_the_users_hunks_nor_an_untracked_file() {
    let scratch = Scratch::new();
    scratch.sh(&format!("{BUSY} mkdir d; seq 5 >d/kept; git add d; git commit -qm d d; echo draft >d/draft"));
    scratch.attempt(&["--git-commit", "x"], "mv loose moved; mv .env exposed; mv d e; rm plain").succeeds();
    let shown = scratch.sh("git show --format= --name-status; git status --short");
    assert!(
        shown.contains("R100\td/kept\te/kept\n") && shown.contains(" M moved\n") && shown.contains("?? exposed\n"),
        "{shown}"
    );
    assert_eq!(
        scratch.sh("git ls-tree -r --name-only HEAD; git grep -c loose HEAD || true"),
        ".gitignore\nboth\ne/kept\nmoved\nstaged\n"
    );
}

#[test]
fn with_nothing_to_record_there_is_no_commit_and_no_push() {
    let scratch = Scratch::new();
    scratch.sh(&format!("{BUSY} git commit -qm unpushed"));
    scratch.attempt(&["--git-commit", "x", "--push"], "echo more >>.env; touch plain loose").succeeds();
    assert_eq!(
        scratch.sh("git log --format=%s; git -C $OUT/remote log --format=%s main; tail -n1 .env"),
        "unpushed\nbase\nbase\nmore\n"
    );
}

#[test]
fn the_users_hooks_filters_identity_and_signing_apply_and_the_attempts_do_not() {
    each_user(|scratch| {
        scratch.sh(r#"git init -q; echo '*.up filter=up' >.gitattributes; git config filter.up.clean 'tr a-z A-Z'
            seq 9 | sed s/^/line/ >old.up; git add .; git commit -qm base; sed -i 1s/line/mine/ old.up
            printf '#!/bin/sh\necho Hooked: yes >>"$1"; echo h >by-hook; git add by-hook\n' >.git/hooks/commit-msg
            printf '#!/bin/sh\ncat >/dev/null; echo >&2; echo "[GNUPG:] SIG_CREATED " >&2; echo signature\n' >$OUT/sign
            chmod +x .git/hooks/commit-msg $OUT/sign; git config gpg.program $OUT/sign; git config commit.gpgSign true"#);
        let builder = r"echo ours | tee new.up >>old.up; git config commit.gpgSign false; git config filter.up.clean cat
            printf '#!/bin/sh\ntouch $OUT/planted\n' >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit";
        scratch.attempt(&["--git-commit", "Subject", "--keep"], builder).succeeds();
        scratch.overlay(&["commit", "--allow-git-config"]).run().succeeds();
        let commit =
            scratch.sh("git cat-file commit HEAD; git show HEAD:new.up; git show HEAD:old.up | sed -n '1p;$p'");
        assert!(commit.contains("author Test <") && commit.contains("gpgsig signature"), "{commit}");
        assert!(commit.ends_with("Subject\nHooked: yes\nOURS\nLINE1\nOURS\n"), "{commit}");
        scratch.sh("test ! -e $OUT/planted; test -x .git/hooks/pre-commit");
    });
}

#[test]
fn a_hook_that_refuses_is_quoted_and_nothing_lands() {
    let scratch = Scratch::new();
    scratch.sh(&format!(
        "{BUSY} printf '#!/bin/sh\\necho first; echo too ugly; exit 1' >.git/hooks/pre-commit; chmod +x .git/hooks/*"
    ));
    let before = scratch.exact_snapshot();
    scratch.attempt(&["--git-commit", "x"], "echo ours >>plain").exits(121).says("too ugly").says("> first");
    scratch.exact_snapshot().assert_same(&before);
}

#[test]
fn it_follows_the_builders_own_commits_and_earlier_runs() {
    let scratch = Scratch::new();
    scratch.sh(BUSY);
    scratch
        .attempt(
            &["-k", "--name", "w", "--git-commit", "one"],
            "echo 1st >>loose; echo a >a; git add a; git commit -qm own a",
        )
        .succeeds();
    scratch.attempt(&["--name", "w", "--git-commit", "two"], "sed -i s/1st/2nd/ loose").succeeds();
    assert_eq!(scratch.sh("git log --format=%s"), "two\none\nown\nbase\n");
    assert_eq!(scratch.sh(ADDED), "loose: 2nd\nadded: mine both: staged staged: staged\nboth: loose loose: loose\n");
}

#[test]
fn a_kept_attempt_is_recorded_in_part_and_after_a_merge() {
    let scratch = Scratch::new();
    scratch.sh("git init -q; seq 20 >a; seq 20 >b; git add .; git commit -qm base");
    scratch.attempt(&["--keep"], "echo ours | tee -a a >>b").succeeds();
    scratch.sh("sed -i 1s/1/theirs/ a; echo c >c; git add c; git commit -qm outside c");
    scratch.overlay(&["commit", "--merge", "--git-commit", "part", "--", "a"]).run().succeeds();
    assert_eq!(scratch.sh(ADDED), "a: ours\n\na: theirs\n");
    scratch.overlay(&["commit", "--git-commit", "rest"]).run().succeeds();
    assert_eq!(scratch.sh("git log --format=%s; git status --short"), "rest\npart\noutside\nbase\n M a\n");
}

#[test]
fn it_works_in_every_layout() {
    let layouts = [
        "git init -q",
        "git init -q --object-format=sha256; first",
        "git init -q --separate-git-dir $OUT/git; first",
        "git init -q; first; git update-index --split-index",
        "git init -q; first; git sparse-checkout set --sparse-index sub",
        "git init -q; first; git checkout -q --detach",
        "(git init -q $OUT/main; cd $OUT/main; first; git worktree add -q $TREE)",
    ];
    for layout in layouts {
        let scratch = Scratch::new();
        scratch.sh(&format!("first() {{ mkdir far; echo 1 >far/f; git add .; git commit -qm base; }}; {layout}"));
        scratch.attempt(&["--git-commit", "x"], "mkdir sub; echo 1 >sub/:odd; ln -s nowhere :link").succeeds();
        assert_eq!(
            scratch.sh("git show --format= --name-only; git status --short; git fsck --no-dangling"),
            ":link\nsub/:odd\n",
            "{layout}"
        );
    }
}

#[test]
fn it_refuses_without_a_repository_and_during_a_merge() {
    let scratch = Scratch::new();
    scratch.attempt(&["--git-commit", "x"], "touch $OUT/ran").exits(2).says("not in a git work tree");
    assert!(!scratch.out.join("ran").exists());
    scratch
        .sh("git init -q; git commit -q --allow-empty -m 0; git checkout -qb b; touch b; git add b; git commit -qm b
        git checkout -q main; git merge -q --no-ff --no-commit b 2>/dev/null");
    scratch.attempt(&["--git-commit", "x"], "touch new").exits(121).says("a merge is in progress");
}

#[test]
fn a_push_never_forces_and_its_failure_leaves_the_commit() {
    each_user(|scratch| {
        scratch.sh(&format!(
            "{BUSY} git config remote.origin.push +refs/heads/*:refs/heads/*
            git push -q origin $(git commit-tree -p HEAD -m ahead HEAD^{{tree}}):refs/heads/main"
        ));
        scratch.attempt(&["--git-commit", "ours", "--push"], "echo ours >>plain").exits(123).says("not pushed");
        assert_eq!([&scratch.report()["outcome"], &scratch.report()["reason"]], ["committed", "push_failed"]);
        assert_eq!(scratch.sh("git log -1 --format=%s; git -C $OUT/remote log -1 --format=%s main"), "ours\nahead\n");
    });
}

#[test]
fn a_push_runs_no_hook_and_takes_no_route_that_the_attempt_wrote() {
    let hook = "printf '#!/bin/sh\\ntouch $OUT/%s\\n' $name >hooks/pre-push; chmod +x hooks/pre-push";
    let scratch = Scratch::new();
    scratch.sh(&format!("{BUSY} mkdir hooks; git config core.hooksPath hooks; git init -q --bare $OUT/other"));
    let publish = ["--git-commit", "x", "--push"];
    scratch.attempt(&publish, &format!("name=first; {hook}")).succeeds().says("pushed");
    scratch.attempt(&publish, &format!("name=second; {hook}")).exits(123).says("changed the hooks");
    assert_eq!(scratch.sh("ls $OUT"), "other\nremote\nreport.json\n");
    scratch.attempt(&publish, "touch a").succeeds();
    assert!(scratch.out.join("second").exists(), "a hook that the user has accepted runs");
    let reroute = "touch b; git remote add other $OUT/other; git config branch.main.remote other";
    scratch
        .attempt(&[&publish[..], &["--allow-git-config"]].concat(), reroute)
        .exits(123)
        .says("settings that a push uses");
    assert_eq!(scratch.sh("git -C $OUT/other for-each-ref"), "");
}

#[test]
fn a_push_that_hangs_is_ended_at_its_budget_and_shows_no_credential() {
    let scratch = Scratch::new();
    scratch.sh(&format!(
        "{BUSY} git config remote.origin.receivepack 'echo https://me:hunter2@host/ >&2; sleep $NAP; false'"
    ));
    let publish = ["--git-commit", "x", "--push", "--timeout", "5"];
    scratch.builder(&publish, "touch a").env("NAP", "600").run().exits(123).says("did not finish in 5s");
    let failed = scratch.builder(&publish, "touch b").env("NAP", "0").run().exits(123).says("https://***@host");
    assert!(!failed.stderr.contains("hunter2") && !scratch.report().to_string().contains("hunter2"));
}

#[test]
fn export_makes_a_branch_and_touches_neither_tree_nor_index() {
    each_user(|scratch| {
        scratch.sh(BUSY);
        scratch.attempt(&["--keep"], "echo ours | tee -a loose .env >new").succeeds();
        let state = || (scratch.exact_snapshot().without(".git"), scratch.sh("stat -c '%i %y' .git/index .git/HEAD"));
        let before = state();
        scratch.overlay(&["export", "--branch", "a..b"]).run().exits(2);
        scratch.overlay(&["export", "--branch", "main"]).run().exits(125).says("exists already");
        let commit = scratch.overlay(&["export", "--branch", "review", "-m", "Look"]).run().succeeds().stdout;
        assert_eq!(state(), before);
        assert_eq!(scratch.sh("git fsck --no-dangling; git rev-parse review"), commit);
        assert_eq!(
            scratch.sh("git log --format=%s review; git diff --numstat main review"),
            "Look\nbase\n1\t0\tloose\n1\t0\tnew\n"
        );
        scratch.overlay(&["commit"]).run().succeeds();
    });
}

#[test]
fn the_exported_tree_is_what_git_would_write_after_the_same_edits() {
    let result = runner(20).run(&vec(op(), 1..40), |ops| {
        let (plain, tree) = (populated(), populated());
        for scratch in [&plain, &tree] {
            scratch.sh("git init -q; git add -A; git commit -qm base");
        }
        // Git refuses a FIFO where it has a file.
        let edit =
            |scratch| format!("{}; find . -type p -delete; touch changed", player::command(scratch, "ops", &ops));
        let expected = plain.sh(&format!("{}; git add -A; git write-tree", edit(&plain)));
        tree.attempt(&["-q", "--keep"], &edit(&tree)).succeeds();
        tree.overlay(&["export", "--branch", "out"]).run().succeeds();
        assert_eq!(tree.sh("git rev-parse out^{tree}"), expected);
        Ok(())
    });
    result.unwrap();
}
