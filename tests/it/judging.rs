//! The builder's loop: verifiers, fixers, the scorer, retries, protected paths and nesting.

use rustix::process::Signal;
use serde_json::json;

use crate::support::{Run, Scratch, each_user, needs};

/// Each step as `TRY ID`, with a `-` where its writes were rolled back.
fn steps(scratch: &Scratch) -> String {
    let report = scratch.report();
    let shown = report["steps"].as_array().unwrap().iter().map(|step| {
        format!(
            "{} {}{}",
            step["try"],
            step["id"].as_str().unwrap(),
            if step["rolled_back"] == true { "-" } else { "" }
        )
    });
    Vec::from_iter(shown).join(", ")
}

#[track_caller]
fn assert_rolled_back_for(scratch: &Scratch, reason: &str) {
    assert_eq!([&scratch.report()["outcome"], &scratch.report()["reason"]], ["rolled_back", reason]);
}

#[test]
fn a_real_crate_is_fixed_by_cargo_fmt_and_the_fixer_is_credited() {
    if !needs::tool("cargo") || !needs::tool("rustfmt") {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh("mkdir src; printf '[package]\\nname=\"x\"\\nedition=\"2021\"\\n' >Cargo.toml; echo 'fn  main( ){}' >src/main.rs");
    let run = |options: &[&str]| {
        let home = |name, default| {
            std::env::var_os(name).unwrap_or_else(|| std::env::home_dir().unwrap().join(default).into())
        };
        let mut command = scratch
            .builder(&[&["--verify", "cargo fmt --check", "--fix", "cargo fmt"], options].concat(), "echo 1 >built");
        command.env("RUSTUP_HOME", home("RUSTUP_HOME", ".rustup")).run()
    };
    let before = scratch.exact_snapshot();
    run(&["--verify", "false"]).exits(121);
    assert_rolled_back_for(&scratch, "verify_failed");
    scratch.exact_snapshot().assert_same(&before);
    run(&[]).succeeds();
    assert_eq!(scratch.read("src/main.rs"), "fn main() {}\n");
    assert_eq!(scratch.changes(&["path", "by"]), [r#"built ["builder"]"#, r#"src/main.rs ["fix:1"]"#]);
    assert_eq!(scratch.changes(&["path", "process"])[1], "src/main.rs rustfmt");
}

#[test]
fn fixers_are_tried_in_order_and_every_verifier_runs_again() {
    each_user(|scratch| {
        let verify = ["--verify", "touch -d @1000 built", "--verify", "grep -q b f"];
        let fix = ["--fix", "echo a >>f", "--fix", "echo b >>f; exit 1", "--fix", "echo c >>f"];
        scratch.attempt(&[&verify[..], &fix].concat(), "echo 0 >f").succeeds();
        assert_eq!(scratch.sh("cat f; stat -c %Y built"), "0\na\nb\n1000\n");
        let round = "1 verify:1, 1 verify:2";
        assert_eq!(steps(scratch), format!("1 builder, {round}, 1 fix:1, {round}, 1 fix:2, {round}"));
        assert_eq!(scratch.changes(&["path", "by"]), [r#"built ["verify:1"]"#, r#"f ["builder","fix:1","fix:2"]"#]);
    });
}

#[test]
fn a_fixer_that_dies_or_times_out_is_rolled_back_alone() {
    each_user(|scratch| {
        scratch.sh("seq 99999 >big; mkdir d; touch d/x");
        let wreck = "echo junk >big; echo more >>f; rm -r d; touch junk ok";
        let fixers = ["kill -SEGV $$", "sh -c 'kill -9 $$'; exit $?", "sleep 600"].map(|end| format!("{wreck}; {end}"));
        let mut options = vec!["--timeout", "3", "--verify", "test -e ok"];
        options.extend(fixers.iter().flat_map(|fixer| ["--fix", fixer]));
        options.extend(["--fix", "wc -c big f >ok; ls . d >>ok"]);
        scratch.attempt(&options, "echo 1 >f").succeeds().says("fix:3 was rolled back");
        assert_eq!(scratch.sh("echo $(cat ok)"), "588888 big 2 f 588890 total .: big d f ok d: x\n");
        assert_eq!(steps(scratch), "1 builder, 1 verify:1, 1 fix:1-, 1 fix:2-, 1 fix:3-, 1 fix:4, 1 verify:1");
    });
}

#[test]
fn a_builder_that_fails_is_not_verified_or_fixed() {
    let scratch = Scratch::new();
    scratch.attempt(&["--verify", "true", "--fix", "true"], "exit 121").exits(121);
    assert_rolled_back_for(&scratch, "builder_failed");
    assert_eq!(steps(&scratch), "1 builder");
}

#[test]
fn the_score_is_compared_with_the_tree_as_it_was() {
    each_user(|scratch| {
        scratch.sh("echo 5 >n");
        let score = ["--score", "echo ran >>scored; echo noise; printf ' %s\\r\\n' $(cat n); exit 9"];
        scratch.attempt(&score, "test ! -e scored; echo 5.5 >n").exits(121).says("the score rose from 5 to 5.5");
        assert_rolled_back_for(scratch, "score_worse");
        scratch.attempt(&score, "echo +5.0 >n").succeeds();
        assert_eq!(scratch.sh("cat scored; rm scored"), "ran\n");
        scratch
            .attempt(
                &[&score[..], &["--fix", "grep -q 'rose from' $OVERLAY_RUN_FAILURE_LOG && echo -1 >n"]].concat(),
                "echo 7 >n",
            )
            .succeeds();
        assert_eq!(steps(scratch), "0 score-, 1 builder, 1 score, 1 fix:1, 1 score");
        let scores =
            scratch.report()["steps"].as_array().unwrap().iter().map(|step| step["score"].clone()).collect::<Vec<_>>();
        assert_eq!(json!(scores), json!([5.0, null, 7.0, null, -1.0]));
    });
}

#[test]
fn a_score_that_is_no_number_is_an_error_before_or_after_the_builder() {
    let scratch = Scratch::new();
    scratch.attempt(&["--score", "echo NaN"], "touch $OUT/ran").exits(125).says("\"NaN\"");
    assert!(!scratch.out.join("ran").exists());
    scratch.attempt(&["--score", "cat n 2>/dev/null || echo 1"], "echo 0 errors >n").exits(125).says("\"0 errors\"");
    assert_rolled_back_for(&scratch, "error");
}

#[test]
fn only_the_builder_reads_stdin() {
    let scratch = Scratch::new();
    let run = r#"echo input | "$OVERLAY_RUN" -q --score 'cat >/dev/null; echo 0' --verify 'test -z "$(cat)"' -- sh -c 'cat >f'"#;
    scratch.sh(run);
    assert_eq!(scratch.read("f"), "input\n");
}

#[test]
fn a_retry_starts_over_in_the_same_mount_with_the_failing_output() {
    each_user(|scratch| {
        scratch.sh("echo base >f");
        let builder = r#"stat -c %d . >>$OUT/mounts; cat f; ls; cat ${OVERLAY_RUN_FAILURE_LOG-/dev/null} >log
            echo $OVERLAY_RUN_TRY >>f; touch try$OVERLAY_RUN_TRY; [ $OVERLAY_RUN_TRY != 1 ] || { echo broke >&2; exit 3; }"#;
        let verify = "test -e try3 || { echo not yet after $(tail -n1 log); exit 1; }";
        let ran = scratch.attempt(&["--retries", "5", "--verify", verify], builder).succeeds().says("broke");
        assert_eq!(ran.stdout, "base\nf\nbase\nf\nnot yet after broke\nbase\nf\n");
        assert_eq!(
            scratch.sh("ls; cat f log; uniq $OUT/mounts | wc -l"),
            "f\nlog\ntry3\nbase\n3\nnot yet after broke\n1\n"
        );
        assert_eq!(steps(scratch), "1 builder-, 2 builder-, 2 verify:1-, 3 builder, 3 verify:1");
    });
}

#[test]
fn retries_run_out_and_return_only_to_where_a_continued_run_began() {
    let scratch = Scratch::new();
    scratch.attempt(&["--keep", "--name", "w"], "echo kept >f").succeeds();
    scratch
        .attempt(&["--name", "w", "--retries", "2", "--on-failure", "keep"], "echo $OVERLAY_RUN_TRY >>f; exit 7")
        .exits(7);
    assert_eq!(scratch.sh("\"$OVERLAY_RUN\" commit; cat f"), "kept\n3\n");
}

#[test]
fn the_failure_log_is_bounded_and_outside_the_tree_while_output_streams_live() {
    let scratch = Scratch::new();
    let verify = "test -e ok && exit; seq 900000; pause; exit 1";
    let fix = r#"L=$OVERLAY_RUN_FAILURE_LOG; case $L in $TREE/*) exit;; esac; [ $(wc -c <$L) -le 1048576 ] && sed -n '1p;$p' $L >ok"#;
    let script = format!("exec \"$OVERLAY_RUN\" --verify '{verify}' --fix \"$FIX\" -- true >$OUT/live");
    let mut command = scratch.command("sh");
    let mut running =
        command.args(["-c", &script]).env("FIX", fix).env("OVERLAY_RUN_STATE_DIR", scratch.tree.join("state")).start();
    scratch
        .while_paused(&mut running, |_| scratch.sh("until tail -n1 $OUT/live | grep -q 900000; do sleep 0.01; done"));
    running.finish().succeeds();
    assert_eq!(scratch.sh("cat ok; ls $TMPDIR"), "1\n900000\n");
}

#[test]
fn a_timeout_is_retried_but_a_signal_is_not() {
    let scratch = Scratch::new();
    scratch.attempt(&["--retries", "1", "--timeout", "1", "--verify", "sleep 600"], "touch f").exits(124);
    assert_rolled_back_for(&scratch, "timeout");
    assert_eq!(steps(&scratch), "1 builder-, 1 verify:1-, 2 builder, 2 verify:1");
    let mut running =
        scratch.builder(&["--retries", "3", "--verify", "pause; sleep 600", "--fix", "true"], "touch f").start();
    scratch.while_paused(&mut running, |running| running.signal(Signal::TERM));
    running.finish().exits(143);
    assert_rolled_back_for(&scratch, "interrupted");
    assert_eq!(steps(&scratch), "1 builder, 1 verify:1");
}

#[test]
fn protect_catches_edits_deletions_and_renames_of_the_path_or_a_parent() {
    let scratch = Scratch::new();
    scratch.sh("mkdir -p a/tests/sub other/tests; echo 1 | tee a/tests/sub/t a/free other/tests/t x.lock >keep.lock");
    let protect = ["--protect", "a/tests/**", "--protect", "*.lock", "--protect", "!keep.lock", "--protect", "./made/"];
    let caught = [
        "echo 2 >a/tests/sub/t",
        "rm a/tests/sub/t",
        "chmod +x x.lock",
        "touch a/tests/new",
        "mv x.lock y",
        "mv a/free a/z.lock",
        "mv a b",
        "mv a/tests/sub s",
        "rm -r a",
        "mv a b; ln -s b a",
        "mkdir made",
        "mv other made",
        "mv a b; mv other a",
    ];
    for builder in caught {
        scratch.attempt(&protect, builder).exits(121).says("the protected path");
        assert_rolled_back_for(&scratch, "protected_path");
    }
    for builder in
        ["echo 2 >a/free", "echo 2 >keep.lock", "touch x.lock; echo 1 >a/tests/sub/t", "mv a b; mv b a", "mv other o"]
    {
        scratch.attempt(&protect, builder).succeeds();
    }
    let by_fixer = ["--verify", "test ! -e x.lock", "--fix", "rm x.lock"];
    scratch.attempt(&[&protect[..], &by_fixer].concat(), "true").exits(121).says("x.lock");
    scratch.attempt(&[&protect[..], &["--verify", "echo 2 >x.lock"]].concat(), "true").exits(121).says("x.lock");
}

#[test]
fn options_that_could_not_work_are_refused_before_anything_runs() {
    let scratch = Scratch::new();
    let refused = [
        ["--fix", "true"],
        ["--verify", " "],
        ["--protect", ""],
        ["--protect", "#a"],
        ["--protect", "../a"],
        ["--protect", "a["],
        ["--retries", "x"],
    ];
    for options in refused {
        scratch.attempt(&[&options[..], &["--keep"]].concat(), "touch $OUT/ran").exits(2);
    }
    assert!(!scratch.out.join("ran").exists());
    assert_eq!(scratch.json(&["list", "--json"]), json!([]));
}

#[test]
fn a_git_commit_holds_what_the_fixers_wrote_but_not_the_verifiers_output() {
    let scratch = Scratch::new();
    scratch.sh("git init -q; git commit -q --allow-empty -m base");
    let options = ["--verify", "touch output; test -e fixed", "--fix", "touch fixed", "--git-commit", "x"];
    scratch.attempt(&options, "touch built").succeeds();
    assert_eq!(scratch.sh("git show --format= --name-only; git status --short"), "built\nfixed\n?? output\n");
}

#[test]
fn an_inner_commit_lands_or_goes_with_the_outer_attempt() {
    each_user(|scratch| {
        scratch.sh("echo 0 >f; mkdir d; touch d/x");
        let before = scratch.exact_snapshot();
        let inner = r#""$OVERLAY_RUN" -- sh -c 'echo 1 >>f; mv d e; seq 99999 >big'; ! "$OVERLAY_RUN" -- sh -c 'echo 2 >>f; false'
            "$OVERLAY_RUN" -k -- touch never; cat f; ls"#;
        assert_eq!(scratch.attempt(&[], &format!("{inner}; exit 9")).exits(9).stdout, "0\n1\nbig\ne\nf\n");
        scratch.exact_snapshot().assert_same(&before);
        assert_eq!([scratch.json(&["log", "--json"]), scratch.json(&["list", "--json"])], [json!([]), json!([])]);
        scratch.attempt(&[], inner).succeeds();
        assert_eq!(scratch.sh("cat f; ls"), "0\n1\nbig\ne\nf\n");
    });
}
