//! Seeing conflicts before a commit, and `resolve`.

use serde_json::json;

use crate::review::{keep, names, verb};
use crate::support::each_user;

#[test]
fn status_shows_which_paths_conflict_and_which_of_those_would_merge() {
    each_user(|scratch| {
        scratch.sh("git init -q; for f in apart clash ours same; do seq 9 >$f; done; git add .; git commit -qm base");
        keep(scratch, "sed -i 1d apart clash ours same; git branch side");
        scratch
            .sh("sed -i 9d apart; sed -i 1s/1/x/ clash; sed -i 1d same; git branch side $(git commit-tree -m x HEAD:)");
        let before = scratch.exact_snapshot();
        let status = scratch.json(&["status", "--json"]);
        let conflicts = json!([".git/logs/refs/heads/side", ".git/refs/heads/side", "apart", "clash"]);
        assert_eq!(status["conflicts"], conflicts);
        assert_eq!([&status["mergeable"], &status["outcome"]], [&json!(["apart"]), &json!("kept")]);
        let text = verb(scratch, "status").succeeds().stdout;
        assert!(text.contains("conflict: apart (would merge)\n") && text.contains("overlay-run resolve a"), "{text}");
        assert_eq!(scratch.exact_snapshot(), before);
        verb(scratch, "commit --report $OUT/report.json").exits(122);
        assert_eq!(scratch.report()["conflicts"], conflicts);
    });
}

#[test]
fn markers_are_written_only_in_the_attempt_and_none_lands() {
    each_user(|scratch| {
        scratch.sh("git init -q; seq 9 >apart; printf 'Title\\r\\n=======\\r\\n\\r\\nold\\r\\n' >clash; git add .; git commit -qm base");
        keep(scratch, "sed -i 1d apart; sed -i s/old/ours/ clash; mkdir new; echo ours >new/both");
        scratch.sh("sed -i 9d apart; sed -i s/old/theirs/ clash; mkdir new; echo theirs | tee new/both >new/other");
        let before = scratch.exact_snapshot();
        verb(scratch, "resolve").exits(122).says("merged: apart").says("markers: clash").says("markers: new/both");
        let run = |script| scratch.attempt(&["--keep", "--name=a"], script).succeeds().stdout;
        let marked = "<<<<<<< attempt\nours\n=======\ntheirs\n>>>>>>> tree\n";
        assert_eq!(
            run("cat new/both new/other; tail -n 5 clash"),
            format!("{marked}theirs\n{}", marked.replace('\n', "\r\n"))
        );

        // One marker is left, beside a line that only looks like one.
        run("echo both >new/both; sed -i '/^[<>]/d' clash");
        for words in ["commit", "commit --merge", "commit -- clash", "resolve", "export --branch side"] {
            verb(scratch, words).exits(122).says("clash");
        }
        run("sed -i '5s/.*/>>>>>>> tree/' clash; mv clash moved");
        verb(scratch, "commit").exits(122).says("moved");
        assert_eq!(scratch.json(&["status", "--json"])["conflicts"], json!(["moved"]));
        assert_eq!(scratch.exact_snapshot(), before);
        run("sed -i 5d moved");
        verb(scratch, "resolve").succeeds();
        verb(scratch, "commit").succeeds();
        assert_eq!(
            scratch.sh("cat apart moved new/* | tr -d '\\r' | xargs"),
            "2 3 4 5 6 7 8 Title ======= ours theirs both theirs\n"
        );
    });
}

#[test]
fn a_clean_merge_exits_0_and_a_later_outside_edit_still_conflicts() {
    each_user(|scratch| {
        scratch.sh("seq 9 >f; mkdir d; touch d/x");
        keep(scratch, "sed -i 1d f; mv d e");
        scratch.sh("sed -i 9d f; touch d/y");
        verb(scratch, "resolve").succeeds().says("merged: f");
        scratch.sh("sed -i 5d f");
        verb(scratch, "commit").exits(122);
        assert_eq!(scratch.sh("$OVERLAY_RUN resolve; $OVERLAY_RUN commit; xargs <f; ls e"), "2 3 4 6 7 8\nx\ny\n");
    });
}

#[test]
fn what_cannot_be_marked_is_named_and_either_side_can_be_taken() {
    const START: &str =
        "printf 'a\\0' >binary; echo 1 | tee edited deleted kind >moved; mkdir gone dir; echo 1 >gone/f";
    const OURS: &str = "printf 'ours\\0' >binary; echo ours | tee edited kind gone/f >gone/new; rm -r deleted dir";
    const THEIRS: &str =
        "printf 'theirs\\0' >binary; rm -r edited kind gone; mkdir kind; echo theirs | tee kind/x deleted >dir/new";
    for (side, script) in [("attempt", OURS), ("tree", THEIRS)] {
        let (scratch, plain) = (&crate::support::Scratch::new(), crate::support::Scratch::new());
        plain.sh(&format!("{START}; {script}; touch other"));
        scratch.sh(START);
        keep(scratch, &format!("{OURS}; touch other"));
        scratch.sh(THEIRS);
        verb(scratch, "resolve")
            .exits(122)
            .says("binary (changed on both sides, and not as text")
            .says("edited (changed in the attempt, and deleted in the tree)")
            .says("deleted (deleted in the attempt, and changed in the tree)")
            .says("--take attempt");
        verb(scratch, "resolve --take tree -- nosuch").exits(125);
        let outcome = verb(scratch, &format!("resolve --take {side} -- 'bin*'")).exits(122).says("conflict: edited");
        assert!(!outcome.stderr.contains("conflict: binary"), "{outcome}");
        verb(scratch, &format!("resolve --take {side}")).succeeds();
        verb(scratch, "commit").succeeds();
        assert_eq!(scratch.snapshot(), plain.snapshot(), "{side}");
        if side == "tree" {
            verb(scratch, "restore a").succeeds();
            assert!(names(scratch, "").contains("gone/new"));
        }
    }
}

#[test]
fn markers_get_into_no_git_commit_and_no_copy() {
    each_user(|scratch| {
        scratch.sh("git init -q; echo 1 >f; git add f; git commit -qm base");
        keep(scratch, "echo ours >f");
        scratch.sh("echo theirs >f; git commit -qam theirs");
        verb(scratch, "resolve").exits(122);
        scratch.attempt(&["--name=a", "--git-commit=marked"], "true").exits(121).says("markers are left in: f");
        scratch.attempt(&["--name=a"], "cp f copy; echo both >f").exits(122).says("copy");
        scratch.attempt(&["--name=a", "--git-commit=mended"], "rm copy").succeeds();
        assert_eq!(scratch.sh("git log --format=%s; git show HEAD:f"), "mended\ntheirs\nbase\nboth\n");
    });
}

#[test]
fn an_outside_change_of_mode_or_owner_is_not_resolved_away() {
    each_user(|scratch| {
        scratch.sh("echo 1 | tee clash ours owner >theirs");
        keep(scratch, "echo ours | tee clash ours owner theirs >new; chmod 755 clash ours");
        scratch.sh("echo theirs | tee clash ours theirs >new; chmod 600 clash new theirs");
        let is_given_away = crate::support::is_root() && scratch.sh("chown 1234 owner").is_empty();
        let outcome = verb(scratch, "resolve").exits(122).says("conflict: clash").says("conflict: new");
        assert_eq!(outcome.stderr.contains("conflict: owner"), is_given_away, "{outcome}");
        assert_eq!(scratch.sh("$OVERLAY_RUN -k --name a -- stat -c %a ours theirs"), "755\n600\n");
    });
}

#[test]
fn taking_a_side_settles_a_moved_directory_and_names_all_that_goes() {
    each_user(|scratch| {
        scratch.sh("mkdir d; echo 1 | tee f d/x >d/y");
        keep(scratch, "mv d e; echo 2 >>e/x; echo 3 >e/z; mkdir n; ln f n/link; echo 2 >>f");
        scratch.sh("rm -r d; touch n");
        verb(scratch, "resolve --take tree -- n").exits(122).says("took the tree's: f\n");
        verb(scratch, "resolve --take attempt").succeeds();
        assert_eq!(scratch.sh("$OVERLAY_RUN commit; cat e/* f n | xargs"), "1 2 3 1\n");
    });
}

#[test]
fn markers_in_a_steps_own_git_commit_do_not_land() {
    const GIT: &str = "git -c user.name=n -c user.email=e";
    each_user(|scratch| {
        scratch.sh("git init -q; echo '* -diff' >.gitattributes; printf '1\\r\\n' >f");
        scratch.sh("echo '>>>>>>> tree' | tee gone moved linked >cleaned; git add .; git commit -qm base");
        keep(scratch, "printf 'ours\\r\\n' >f");
        scratch.sh("printf 'theirs\\r\\n' >f; git commit -qam theirs");
        verb(scratch, "resolve").exits(122);
        let before = scratch.exact_snapshot();
        let run = |script: &str| scratch.attempt(&["--keep", "--name=a"], script).succeeds();
        run(&format!("sed -i 's/^/  /' f; {GIT} commit -qam marked; echo both >f"));
        for words in ["commit", "export --branch side"] {
            verb(scratch, words).exits(122).says("a git commit in the attempt has conflict markers in: f");
        }
        run(&format!("{GIT} commit -qam mended"));
        verb(scratch, "commit").exits(122).says("markers in: f");
        assert_eq!(scratch.exact_snapshot(), before);

        // To move or take out a marker that the repository had is no fault.
        let link = "rm linked; mkdir linked; git update-index --cacheinfo 160000,$(git rev-parse HEAD | rev),linked";
        run(&format!("git reset -q --soft HEAD~2; git rm -q gone; git mv moved there; echo >cleaned; {link}"));
        run(&format!("git add cleaned; {GIT} commit -qm clean"));
        verb(scratch, "commit").succeeds();
        assert_eq!(scratch.sh("git log --format=%s; git show HEAD:f"), "clean\ntheirs\nbase\nboth\n");
    });
}

#[test]
fn force_lands_markers_in_our_git_commit_too() {
    let scratch = &crate::support::Scratch::new();
    scratch.sh("git init -q; echo 1 >f; git add f; git commit -qm base");
    keep(scratch, "echo ours >f");
    scratch.sh("echo theirs >f; git commit -qam theirs");
    verb(scratch, "resolve").exits(122);
    verb(scratch, "commit --force --git-commit marked --verify false").exits(121);
    verb(scratch, "commit").exits(122).says("markers are left in: f");
    verb(scratch, "commit --force --git-commit marked").succeeds();
    assert_eq!(scratch.sh("git show HEAD:f | head -n 1"), "<<<<<<< attempt\n");
}
