//! Reviewing a kept attempt: globs, dropping changes, its last verdict, and verifying what would land.

use serde_json::json;

use crate::support::manual::follow;
use crate::support::{Outcome, Run, Scratch, each_user, needs};
use crate::terminal::Session;

const PROJECT: &str =
    "git init -q; mkdir -p src/deep; for f in f g src/a.rs src/deep/b.rs src/c.txt; do seq 9 >$f; done
    git add .; git commit -qm base";

pub fn keep(scratch: &Scratch, script: &str) {
    scratch.attempt(&["--keep", "--name=a"], script).succeeds();
}

/// The binary with these arguments, which are shell words.
#[track_caller]
pub fn verb(scratch: &Scratch, words: &str) -> Outcome {
    scratch.command("sh").args(["-c", &format!("exec \"$OVERLAY_RUN\" {words}")]).run()
}

#[track_caller]
pub fn names(scratch: &Scratch, words: &str) -> String {
    verb(scratch, &format!("diff --name-only {words}")).succeeds().stdout.trim().replace('\n', " ")
}

#[test]
fn a_path_is_literal_if_it_matches_and_otherwise_a_glob_in_every_verb() {
    each_user(|scratch| {
        scratch.sh(PROJECT);
        keep(scratch, "sed -i 1d f src/*.* src/deep/*; touch '[ab]' a b 'new\nline'; git add a");
        assert_eq!(names(scratch, "-- '*.rs'"), "src/a.rs src/deep/b.rs");
        assert_eq!(names(scratch, "-- 'src/**/a.*' '[ab]'"), "[ab] src/a.rs");
        assert_eq!(scratch.sh("cd src; $OVERLAY_RUN diff --name-only -- '?.txt' '../[f-g]'"), "f\nsrc/c.txt\n");
        assert_eq!([names(scratch, "-- 'new*'"), names(scratch, "-z -- 'new*'")], ["new\\nline", "new line\0"]);
        assert_eq!(verb(scratch, "diff --name-only -- f '*.c'").succeeds().says("no change at *.c").stdout, "f\n");
        for words in ["commit -- f '*.c'", "rollback -- f g", "commit -- '*index'"] {
            verb(scratch, words).exits(125).says("no change at");
        }
        verb(scratch, "commit -- '*.rs'").succeeds();
        verb(scratch, "undo -- '*.c'").exits(125).says("no change at");
        verb(scratch, "undo -- '*/b.rs'").succeeds();
        assert_eq!(scratch.sh("git status --porcelain"), " M src/a.rs\n");
    });
}

#[test]
fn rollback_of_paths_takes_them_out_with_what_depends_on_them_and_loses_nothing() {
    each_user(|scratch| {
        scratch.sh(PROJECT);
        let before = scratch.exact_snapshot();
        keep(scratch, "echo new >f; mv g h; rm -r src/deep src/c.txt; mkdir d; touch d/x d/y");
        verb(scratch, "rollback -- g src/deep/b.rs d/x").succeeds().says("restore a --as NEW");
        assert_eq!(names(scratch, ""), "d/y f src/c.txt");
        assert_eq!(scratch.exact_snapshot(), before);
        verb(scratch, "rollback -- .git").exits(125);
        verb(scratch, "commit").succeeds();
        assert_eq!(scratch.sh("git status --porcelain -uall"), " M f\n D src/c.txt\n?? d/y\n");
        verb(scratch, "restore a").succeeds();
        assert_eq!(names(scratch, "-- d/x h"), "d/x h");
    });
}

#[test]
fn what_was_built_from_a_dropped_change_is_built_again() {
    each_user(|scratch| {
        if needs::tool("make") {
            scratch.sh("echo old >f; printf 'app: f\\n\\tcp f app\\n' >Makefile; touch -d 2020-01-01 f");
            keep(scratch, "echo dropped >f; make -s");
            verb(scratch, "rollback -- f").succeeds();
            assert_eq!(scratch.attempt(&["--name=a"], "make -s; cat app").succeeds().stdout, "old\n");
        }
    });
}

#[test]
fn an_attempt_remembers_its_verdict_and_a_rejected_one_is_never_reported_as_passed() {
    each_user(|scratch| {
        scratch.sh(PROJECT);
        let listed = || verb(scratch, "list").succeeds().stdout;
        let exec = |script| scratch.sh(&format!("$OVERLAY_RUN exec a -- sh -c '{script}'; $OVERLAY_RUN stop a"));
        scratch.attempt(&["--keep", "--name=a", "--verify=false"], "sed -i 1d f g").exits(121);
        exec("git status; touch src/a.rs");
        assert!(listed().ends_with("rejected\n"), "{}", listed());
        assert_eq!(scratch.json(&["status", "--json"])["reason"], "verify_failed");
        exec("echo more >>f");
        let last = json!({"reason": "verify_failed", "message": "`false` exited 1", "changed_since": true});
        assert_eq!(scratch.json(&["list", "--json"])[0]["last_verdict"], last);

        scratch.sh("echo mine >g");
        verb(scratch, "commit --report $OUT/report.json").exits(122);
        assert_eq!(scratch.report()["reason"], "verify_failed");
        verb(scratch, "commit --report $OUT/report.json -- f")
            .succeeds()
            .says("its last verdict: rejected, changed since");
        assert_eq!([&scratch.report()["outcome"], &scratch.report()["reason"]], ["committed", "verify_failed"]);
        assert_eq!(scratch.json(&["show", "--json", "@1"])["reason"], "verify_failed");

        scratch.attempt(&["--keep", "--name=a", "--verify=true"], "true").succeeds();
        assert!(listed().ends_with("passed\n"), "{}", listed());
        verb(scratch, "rollback -- g").succeeds();
        assert!(listed().ends_with("passed, changed since\n"), "{}", listed());
    });
}

#[test]
fn commit_verifies_exactly_what_would_land_over_todays_tree() {
    each_user(|scratch| {
        scratch.sh(PROJECT);
        keep(scratch, "sed -i 1s/1/ours/ f; echo broken >g; mkdir new; touch new/ours; touch .git/hooks/planted");
        scratch.sh("sed -i 9s/9/theirs/ f; mkdir new; touch new/theirs");
        let (tree, patch) = (scratch.exact_snapshot(), verb(scratch, "diff").stdout);
        verb(scratch, "commit --verify true").exits(122).says("conflict: f");
        let words =
            "commit --merge --report $OUT/report.json --verify true --verify 'echo x >f; echo why; ! grep -q broken g'";
        verb(scratch, words).exits(121).says("not committed");
        assert_eq!([&scratch.report()["reason"], &scratch.report()["steps"][2]["output"]], ["verify_failed", "why"]);
        assert_eq!((scratch.exact_snapshot(), verb(scratch, "diff").stdout), (tree, patch));

        let check = "sed -n \"1p;9p\" f; head -n 1 g; ls new; git log -1 --format=%s; echo x >f; touch litter";
        let outcome =
            verb(scratch, &format!("commit --merge --git-commit part --verify '{check}' -- f new")).succeeds();
        assert_eq!(outcome.stdout, "ours\ntheirs\n1\nours\ntheirs\npart\n");
        assert_eq!(scratch.sh("sed -n '1p;9p' f; ls"), "ours\ntheirs\nf\ng\nnew\nsrc\n");
        verb(scratch, "commit --verify 'test ! -e .git/hooks/planted'").succeeds();
    });
}

#[test]
fn commit_verifies_in_the_attempts_sandbox_and_only_when_asked() {
    each_user(|scratch| {
        scratch.sh("mkdir -p ~/.config/overlay-run; echo secret >token");
        scratch.attempt(&["--keep", "--sandbox", "--hide=token"], "touch f g").succeeds();
        verb(scratch, "commit --verify \"! cat token && ! touch $OUT/escaped\" -- f").succeeds();
        scratch.sh("echo 'verify = \"false\"' >~/.config/overlay-run/config.toml");
        verb(scratch, "commit").succeeds();
    });
}

#[test]
fn ok_exit_says_which_statuses_of_the_builder_pass() {
    each_user(|scratch| {
        scratch.attempt(&["--ok-exit=0,1", "--verify=test -e f"], "touch f; exit 1").succeeds();
        assert_eq!(
            [&scratch.report()["reason"], &scratch.report()["steps"][0]["exit_code"]],
            [&json!("passed"), &json!(1)]
        );
        scratch.attempt(&["--ok-exit=0,1"], "touch g; exit 3").exits(3);
        scratch.attempt(&["--ok-exit=1"], "touch g").exits(121);
        scratch.attempt(&["--ok-exit=137"], "touch g; kill -9 $$").exits(137);
        scratch.attempt(&["--ok-exit=0,256"], "touch g").exits(2).says("0 to 255");
        scratch.sh("mkdir -p ~/.config/overlay-run; echo 'ok-exit = [0, 4]' >~/.config/overlay-run/config.toml");
        scratch.attempt(&[], "touch h; exit 4").succeeds();
        assert_eq!(scratch.sh("ls"), "f\nh\n");
    });
}

#[test]
fn diff_on_a_terminal_goes_through_the_git_pager() {
    each_user(|scratch| {
        scratch.sh(&format!("{PROJECT}; git config core.pager 'echo $LESS >$OUT/paged; cat >>$OUT/paged'"));
        keep(scratch, "printf '\\033]0;title\\n' >f");
        let on_terminal =
            |prefix| Session::start(scratch, &format!("{prefix} $OVERLAY_RUN diff >/dev/tty; echo $?"), "").output();
        assert!(verb(scratch, "diff").stdout.contains("title") && !scratch.out.join("paged").exists());
        assert_eq!(on_terminal(""), "0\n");
        let paged = scratch.sh("cat $OUT/paged; rm $OUT/paged; git config pager.diff false");
        assert!(paged.starts_with("FRX\n") && paged.contains("+\\u{1b}]0;title"), "{paged}");
        assert!(on_terminal("") == "0\n" && !scratch.out.join("paged").exists());
        scratch.sh("git config pager.diff missing-pager");
        assert_eq!([on_terminal(""), on_terminal("GIT_PAGER=true")], ["125\n", "0\n"]);
    });
}

#[test]
fn completions_offer_the_names_that_a_verb_can_take() {
    let scratch = Scratch::new();
    scratch.attempt(&["--keep", "--name=kept"], "touch f").succeeds();
    scratch.attempt(&["--name=gone"], "touch f; false").exits(1);
    let bash = r#"eval "$(overlay-run completions bash)"
        COMP_WORDS=(overlay-run "$@") COMP_CWORD=$#
        _overlay_run_with_attempts overlay-run "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[*]}""#;
    std::fs::write(scratch.out.join("complete"), bash).unwrap();
    let offered = |words: &str| follow(&scratch, &format!("bash $OUT/complete {words}")).succeeds().stdout;
    assert_eq!(
        ["commit ''", "diff --stat k", "restore ''", "show ''"].map(offered),
        ["kept\n", "kept\n", "gone\n", "gone kept\n"]
    );
    assert!(!offered("commit --git-commit ''").contains("kept") && !offered("commit -- ''").contains("kept"));
    if needs::tool("fish") {
        let fish = r#"fish -c 'overlay-run completions fish | source; complete -C "overlay-run commit "'"#;
        assert_eq!(follow(&scratch, fish).succeeds().stdout, "kept\n");
    }
    if needs::tool("zsh") {
        let zsh = r#"overlay-run completions zsh >$OUT/script; grep -q "name -- .*:_overlay_run_attempts" $OUT/script
            zsh -c 'compdef() { :; }; compadd() { echo ${(P)2}; }; source $OUT/script; words=(restore); _overlay_run_attempts'"#;
        assert_eq!(follow(&scratch, zsh).succeeds().stdout, "gone\n");
    }
}

#[test]
fn rollback_of_a_directory_keeps_the_repository_in_it() {
    each_user(|scratch| {
        scratch.sh(&format!("{PROJECT}; git init -q sub; touch sub/x; git -C sub add x; git -C sub commit -qm own"));
        keep(scratch, "rm -rf sub .git; sed -i 1d f");
        verb(scratch, "rollback -- sub .git").succeeds();
        verb(scratch, "commit").succeeds();
        assert_eq!(scratch.sh("git -C sub log --format=%s; git diff --name-only"), "own\nf\n");
    });
}

#[test]
fn a_dropped_change_does_not_land_in_our_git_commit() {
    each_user(|scratch| {
        scratch.sh(PROJECT);
        scratch.attempt(&["--keep", "--name=a", "--git-commit=all"], "sed -i 1d f; touch secret").succeeds();
        verb(scratch, "rollback -- secret").succeeds().says("its git commit is taken out too");
        verb(scratch, "commit --git-commit part").succeeds();
        assert_eq!(scratch.sh("git status --porcelain; git log -1 --format=%s --name-only"), "part\n\nf\n");

        keep(scratch, "sed -i 1d f g; git commit -qam own");
        verb(scratch, "rollback -- g").succeeds().says("`rollback -- .git` takes those out");
        verb(scratch, "rollback -- .git").succeeds();
        verb(scratch, "commit").succeeds();
        assert_eq!(scratch.sh("git status --porcelain; git log --format=%s"), " M f\npart\nbase\n");
    });
}

#[test]
fn a_part_that_passed_but_did_not_land_leaves_the_verdict_as_it_was() {
    each_user(|scratch| {
        scratch.sh(PROJECT);
        scratch.attempt(&["--keep", "--name=a", "--verify=false"], "sed -i 1d f g").exits(121);
        scratch.sh("exec 7>>f; ! $OVERLAY_RUN commit --verify true --report $OUT/report.json -- f");
        assert_eq!([&scratch.report()["outcome"], &scratch.report()["reason"]], ["conflict", "verify_failed"]);
        assert_eq!(scratch.json(&["list", "--json"])[0]["last_verdict"]["reason"], "verify_failed");
        assert!(scratch.sh("$OVERLAY_RUN rollback; $OVERLAY_RUN log --all").contains("2 changes"));
    });
}
