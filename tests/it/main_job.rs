//! The main job: exit 0 lands every change, and anything else leaves the tree exactly as it was.

use serde_json::json;

use crate::support::{Run, Scratch, each_user, git, needs};

/// A work tree with a file of each disposition. `git init` comes first.
const PROJECT: &str = r"
    mkdir -p src old/deep
    echo .env >.gitignore; echo one >src/main; echo two >src/other; echo three >old/deep/kept; echo four >untouched
    git add .; git commit -qm base
    printf 'KEY=\000\377\001' >.env; chmod 600 .env; echo draft >draft; echo notes >old/notes
";

const BUILDER: &str = r"
    sh -c 'sed -i s/two/TWO/ src/other' &
    echo ONE >src/main; printf '\000\376' >.env; echo DRAFT >draft; rm -r old; echo fresh >src/fresh
    wait $!
";

const FIELDS: &[&str] = &["path", "action", "type", "disposition", "ignored"];

const CHANGES: &[&str] = &[
    ".env modified file untracked-existing true",
    "draft modified file untracked-existing false",
    "old deleted dir tracked false",
    "old/deep deleted dir tracked false",
    "old/deep/kept deleted file tracked false",
    "old/notes deleted file untracked-existing false",
    "src/fresh added file new false",
    "src/main modified file tracked false",
    "src/other modified file tracked false",
];

fn make_project(scratch: &Scratch, init_options: &str) {
    scratch.sh(&format!("git init -q {init_options}; {PROJECT}"));
}

#[track_caller]
fn assert_verdict(scratch: &Scratch, outcome: &str, reason: &str, exit_code: i32) {
    let report = scratch.report();
    assert_eq!(json!([report["outcome"], report["reason"], report["exit_code"]]), json!([outcome, reason, exit_code]));
}

/// Runs [`BUILDER`] to a failure and then to a success, in the project that `init_options` makes.
#[track_caller]
fn assert_rolls_back_then_commits(scratch: &Scratch, init_options: &str) {
    make_project(scratch, init_options);
    let before = scratch.exact_snapshot();
    scratch.attempt(&[], &format!("{BUILDER} exit 1")).exits(1);
    scratch.exact_snapshot().assert_same(&before);
    assert_verdict(scratch, "rolled_back", "builder_failed", 1);
    assert_eq!(scratch.changes(FIELDS), CHANGES);

    let plain = Scratch::new();
    make_project(&plain, init_options);
    plain.sh(BUILDER);
    scratch.attempt(&[], BUILDER).succeeds();
    scratch.snapshot().without(".git").assert_same(&plain.snapshot().without(".git"));
    assert_verdict(scratch, "committed", "passed", 0);
    assert_eq!(scratch.changes(FIELDS), CHANGES);
    assert_eq!(scratch.sh("git status --porcelain --ignored"), plain.sh("git status --porcelain --ignored"));
}

#[test]
fn a_failure_leaves_the_tree_identical_and_a_success_equals_a_plain_run() {
    each_user(|scratch| assert_rolls_back_then_commits(scratch, ""));
}

#[test]
fn a_sha256_repository_is_protected_and_labelled() {
    each_user(|scratch| assert_rolls_back_then_commits(scratch, "--object-format=sha256"));
}

#[test]
fn a_reftable_repository_is_protected_and_labelled() {
    if needs::newer_git(git::is_at_least(2, 45), "git 2.45, for reftable") {
        each_user(|scratch| assert_rolls_back_then_commits(scratch, "--ref-format=reftable"));
    }
}

#[test]
fn a_repository_that_git_cannot_read_is_still_protected() {
    each_user(|scratch| {
        make_project(scratch, "");
        scratch.sh("echo '[broken' >.git/config; echo broken >.git/index");
        let before = scratch.exact_snapshot();
        scratch.attempt(&[], "echo ONE >src/main; exit 1").exits(1);
        scratch.exact_snapshot().assert_same(&before);
        scratch.attempt(&[], "echo ONE >src/main").succeeds();
        assert_eq!(scratch.read("src/main"), "ONE\n");
        assert_eq!(scratch.changes(FIELDS), ["src/main modified file untracked-existing false"]);
    });
}

#[test]
fn a_plain_directory_is_protected_too() {
    each_user(|scratch| {
        scratch.sh("echo old >kept");
        let (before, builder) = (scratch.exact_snapshot(), "echo new >kept; echo new >made");
        scratch.attempt(&[], &format!("{builder}; exit 3")).exits(3);
        scratch.exact_snapshot().assert_same(&before);
        scratch.attempt(&[], builder).succeeds();
        assert_eq!(scratch.sh("ls -A; cat kept made"), "kept\nmade\nnew\nnew\n");
        assert_eq!(
            scratch.changes(FIELDS),
            ["kept modified file untracked-existing false", "made added file new false"]
        );
    });
}

#[test]
fn the_tree_is_untouched_while_the_builder_runs() {
    each_user(|scratch| {
        make_project(scratch, "");
        let before = scratch.exact_snapshot();
        let mut running = scratch.builder(&[], &format!("{BUILDER} pause; cat src/main")).start();
        scratch.while_paused(&mut running, |_| scratch.exact_snapshot().assert_same(&before));
        assert_eq!(running.finish().succeeds().stdout, "ONE\n");
    });
}

#[test]
fn a_commit_leaves_the_other_files_alone() {
    each_user(|scratch| {
        make_project(scratch, "");
        let others = || scratch.exact_snapshot().without("src");
        let before = others();
        scratch.attempt(&[], "cat untouched .env; echo ONE >src/main").succeeds();
        others().assert_same(&before);
    });
}

#[test]
fn a_dry_run_lists_the_changes_and_lands_none() {
    each_user(|scratch| {
        make_project(scratch, "");
        let before = scratch.exact_snapshot();
        for flag in ["--dry-run", "-n"] {
            let outcome = scratch.attempt(&[flag], BUILDER).succeeds().says(".env").says("old/notes").says("src/fresh");
            assert_eq!(outcome.stdout, "");
            scratch.exact_snapshot().assert_same(&before);
            assert_verdict(scratch, "rolled_back", "passed", 0);
            assert_eq!(scratch.changes(FIELDS), CHANGES);
        }
    });
}

#[test]
fn started_in_a_subdirectory_the_whole_tree_is_covered() {
    each_user(|scratch| {
        make_project(scratch, "");
        let (before, src) = (scratch.exact_snapshot(), scratch.tree.join("src"));
        let builder = r#"pwd -P; echo x >main; echo x >../draft; echo x >"$TREE/untouched"; exit 1"#;
        let outcome = scratch.builder(&[], builder).current_dir(&src).run().exits(1);
        assert_eq!(outcome.stdout, format!("{}\n", src.display()));
        scratch.exact_snapshot().assert_same(&before);
        assert_eq!(scratch.changes(&["path"]), ["draft", "src/main", "untouched"]);
    });
}

#[test]
fn a_chosen_tree_is_covered_and_nothing_beside_it() {
    each_user(|scratch| {
        make_project(scratch, "");
        scratch.attempt(&["--tree", "src"], "echo x >src/main; echo x >src/.env; echo x >draft; exit 1").exits(1);
        assert_eq!(scratch.sh("ls -A src; cat src/main draft"), "main\nother\none\nx\n");
        assert_eq!(scratch.report()["tree"], json!(scratch.tree.join("src")));
        assert_eq!(scratch.changes(FIELDS), [".env added file new true", "main modified file tracked false"]);
    });
}

#[test]
fn a_missing_tree_stops_the_command_from_running() {
    let scratch = Scratch::new();
    scratch.attempt(&["--tree", "nowhere"], "touch ran").exits(2).says("nowhere").says("hint:");
    assert_eq!(scratch.sh("ls -A"), "");
}

#[test]
fn a_git_commit_in_a_linked_worktree_goes_with_the_attempt() {
    each_user(|scratch| {
        scratch.sh(&format!("git init -q main; cd main; {PROJECT} git worktree add -q ../linked"));
        let (before, linked) = (scratch.exact_snapshot(), scratch.tree.join("linked"));
        let builder = "echo x >made; git add made; git commit -qm made";
        scratch.builder(&[], &format!("{builder}; exit 1")).current_dir(&linked).run().exits(1);
        scratch.exact_snapshot().assert_same(&before);
        scratch.builder(&[], builder).current_dir(&linked).run().succeeds();
        assert_eq!(scratch.changes(FIELDS), ["made added file new false"]);
        assert_eq!(scratch.sh("cd main; git fsck --no-dangling; git log --format=%s linked"), "made\nbase\n");
    });
}

#[test]
fn dispositions_go_by_the_index_before_the_attempt() {
    each_user(|scratch| {
        make_project(scratch, "");
        let builder =
            "echo x >made; echo x >draft; echo x >untouched; git add made draft; git rm -qf --cached untouched";
        scratch.attempt(&[], builder).succeeds();
        assert_eq!(
            scratch.changes(&["path", "disposition"]),
            ["draft untracked-existing", "made new", "untouched tracked"]
        );
    });
}

#[test]
fn the_report_describes_the_run() {
    each_user(|scratch| {
        make_project(scratch, "");
        let builder =
            r#"echo "$OVERLAY_RUN_ATTEMPT"; mv draft final; ln -s final link; : >"$(printf 'z\377')"; exit 5"#;
        let outcome = scratch.attempt(&[], builder).exits(5);
        let report = scratch.report();
        assert_eq!(report["version"], 1);
        assert_eq!(report["attempt"], outcome.stdout.trim());
        assert_eq!(report["tree"], json!(scratch.tree));
        assert_eq!(json!([report["held_back"], report["conflicts"]]), json!([[], []]));
        let [step] = &report["steps"].as_array().unwrap()[..] else { panic!("not one step: {report}") };
        assert_eq!(
            json!([step["id"], step["command"], step["exit_code"]]),
            json!(["builder", ["sh", "-ec", builder], 5])
        );
        assert!(step["seconds"].is_number());
        assert_eq!(
            scratch.changes(&["path", "action", "type", "from", "path_hex", "by"]),
            [
                r#"final renamed file draft null ["builder"]"#,
                r#"link added symlink null null ["builder"]"#,
                "z\u{fffd} added file null 7aff [\"builder\"]",
            ]
        );
    });
}

#[test]
fn a_report_is_written_when_the_command_cannot_start() {
    let scratch = Scratch::new();
    scratch.sh("touch not-executable");
    for (command, code) in [("./missing", 127), ("./not-executable", 126)] {
        scratch
            .overlay(&["--report", scratch.report_path().to_str().unwrap(), "--", command])
            .run()
            .exits(code)
            .says(command);
        assert_eq!(json!([scratch.report()["outcome"], scratch.report()["exit_code"]]), json!(["rolled_back", code]));
    }
}

#[test]
fn a_builder_killed_by_a_signal_is_rolled_back() {
    each_user(|scratch| {
        let before = scratch.exact_snapshot();
        scratch.attempt(&[], "touch made; kill -KILL $$").exits(137);
        scratch.exact_snapshot().assert_same(&before);
        assert_verdict(scratch, "rolled_back", "builder_failed", 137);
    });
}
