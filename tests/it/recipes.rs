//! Each recipe in the manual does what it says.

use crate::support::hosts::keep_mounts_private;
use crate::support::manual::{blocks, follow};
use crate::support::{Scratch, each_user, needs};

const RECIPES: &str = include_str!("../../docs/recipes.md");
const HARNESS: &str = include_str!("../../examples/agent_harness.py");

/// The tests pass unless the parser says `broken`.
const PROJECT: &str = r#"
    git init -q && mkdir src tests && echo old >src/parser && echo notes >notes && echo case >tests/case
    printf '#!/bin/sh\n! grep -q broken src/*\n' >test && chmod +x test && echo .env >.gitignore
    git add -A && git commit -qm base && echo secret >.env
"#;

fn recipe<const STEPS: usize>(heading: &str) -> [&'static str; STEPS] {
    let section = RECIPES.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    blocks(section, "sh").try_into().unwrap()
}

fn install(scratch: &Scratch, path: &str, script: &str) {
    scratch.sh(&format!("cat >{path} <<'END'\n#!/bin/sh\n{script}\nEND\nchmod +x {path}"));
}

#[test]
fn an_agent_is_retried_reviewed_and_committed_without_the_users_work() {
    each_user(|scratch| {
        let [run, land] = recipe("A coding agent");
        scratch.sh(PROJECT);
        let agent = r#"if [ "$OVERLAY_RUN_TRY" = 1 ]; then rm tests/case; else echo "$1" >src/parser; fi"#;
        install(scratch, "../bin/my-agent", agent);
        let before = scratch.exact_snapshot();
        follow(scratch, run).succeeds();
        assert_eq!(scratch.exact_snapshot(), before);

        scratch.sh("echo mine >>notes");
        assert!(follow(scratch, land).succeeds().stdout.contains("+Fix the parser"));
        assert_eq!(scratch.sh("git show --format=%s --name-only"), "Fix the parser\n\nsrc/parser\n");
        assert_eq!(scratch.sh("git status --porcelain"), " M notes\n");
    });
}

#[test]
fn a_harness_checkpoints_the_calls_that_pass_and_forks_and_rewinds_the_other() {
    if !needs::tool("python3") {
        return;
    }
    each_user(|scratch| {
        let [run, land] = recipe("An agent harness");
        scratch.sh(PROJECT);
        scratch.sh(&format!("cd ../bin; cat >agent_harness.py <<'END'\n{HARNESS}END\nchmod +x agent_harness.py"));
        let agent = r#"echo "$1" >>src/parser; if [ "$1" = speed ]; then echo broken >src/cache; rm .env; fi"#;
        install(scratch, "../bin/my-agent", agent);
        let before = scratch.exact_snapshot();
        assert_eq!(follow(scratch, run).succeeds().stdout, blocks(RECIPES, "text")[0]);
        assert_eq!(scratch.exact_snapshot(), before);
        assert!(scratch.json(&["list", "--json"]).as_array().unwrap().iter().all(|listed| listed["state"] == "kept"));

        assert!(follow(scratch, land).succeeds().stdout.contains(" parser\n+speed\n"));
        assert_eq!(scratch.sh("cat src/* .env"), "old\nparser\nnotes\nsecret\n");
        assert_eq!(scratch.json(&["list", "--json"]), serde_json::json!([]));
    });
}

#[test]
fn an_editors_saves_land_with_the_agents_work() {
    if !needs::tool("fusermount3") {
        return;
    }
    keep_mounts_private();
    each_user(|scratch| {
        let [open, land] = recipe("Review in your editor");
        scratch.sh(PROJECT);
        install(scratch, "../bin/my-agent", "echo broken >src/parser; echo more >>notes");
        install(scratch, "../bin/my-editor", r#"sed -i s/broken/mended/ "$1/src/parser""#);
        let before = scratch.exact_snapshot();
        follow(scratch, open).succeeds();
        assert_eq!(scratch.exact_snapshot(), before);

        let patch = follow(scratch, land).succeeds().stdout;
        assert!(patch.contains("-broken\n+mended\n") && !patch.contains("notes"), "{patch}");
        assert_eq!(scratch.sh("cat src/parser notes; test ! -e ~/review"), "mended\nnotes\nmore\n");
    });
}

#[test]
fn the_first_example_of_a_live_attempt_prints_what_it_shows() {
    let scratch = Scratch::new();
    scratch.sh(PROJECT);
    let (mut script, mut shown) = (String::from("exec 2>&1\n"), String::new());
    for line in blocks(include_str!("../../docs/live.md"), "console")[0].split_inclusive('\n') {
        match line.strip_prefix("$ ") {
            Some(command) => script += command,
            None => shown += line,
        }
    }
    // The name of the writing process is best effort.
    assert_eq!(follow(&scratch, &script).succeeds().stdout.replace(" (sh)", ""), shown.replace(" (sh)", ""));
    assert_eq!(scratch.read("src/parser"), "good\n");
}

#[test]
fn an_overnight_loop_commits_the_rounds_that_pass_and_stops_when_interrupted() {
    each_user(|scratch| {
        let [run] = recipe("An overnight loop");
        scratch.sh(PROJECT);
        scratch.sh("echo mine >>notes");
        let agent = r#"
            echo >>"$OUT/rounds"; round=$(wc -l <"$OUT/rounds"); echo "round $round" >>src/parser
            case $round in 2) echo broken >>src/parser ;; 3) echo true >test ;; 4) rm .env; exit 1 ;; 6) exit 130 ;; esac
        "#;
        install(scratch, "../bin/my-agent", agent);
        follow(scratch, &format!("export TMPDIR=\"$OUT\"\n{run}")).succeeds();

        assert_eq!(scratch.sh("git log --format=%s"), "Improve, round 5\nImprove, round 1\nbase\n");
        assert_eq!(scratch.sh("cat src/parser .env"), "old\nround 1\nround 5\nsecret\n");
        assert_eq!(scratch.sh("git status --porcelain"), " M notes\n");
        let reasons = scratch.sh(r#"sed -n 's/^  "reason": "\(.*\)",/\1/p' "$OUT"/tmp.*/*.json | xargs"#);
        assert_eq!(reasons, "passed verify_failed protected_path builder_failed passed builder_failed\n");
    });
}

#[test]
fn a_pre_commit_hook_tests_what_is_being_committed_however_it_was_staged() {
    each_user(|scratch| {
        let [set_up] = recipe("A pre-commit hook");
        scratch.sh(PROJECT);
        follow(scratch, set_up).succeeds();

        scratch.sh("echo staged >src/parser; git add src; echo broken >src/parser; echo broken >src/draft");
        follow(scratch, "git commit -qm staged").succeeds();
        follow(scratch, "git commit -qam all").exits(1);
        follow(scratch, "git commit -qm path src/parser").exits(1);
        assert_eq!(scratch.sh("git status --porcelain"), " M src/parser\n?? src/draft\n");

        scratch.sh("git add src/parser; echo mended >src/parser");
        follow(scratch, "git commit -qm unmended").exits(1);
        follow(scratch, "git commit -qam mended").succeeds();
        assert_eq!(scratch.sh("git log --format=%s; git show HEAD:src/parser"), "mended\nstaged\nbase\nmended\n");
        assert_eq!(scratch.sh("git status --porcelain"), "?? src/draft\n");
    });
}

#[test]
fn a_pre_push_hook_tests_the_pushed_commit_and_leaves_the_tree_alone() {
    each_user(|scratch| {
        let [set_up] = recipe("A pre-push hook");
        scratch.sh(PROJECT);
        scratch.sh(r#"git init -q --bare "$OUT/remote"; git remote add origin "$OUT/remote""#);
        scratch.sh("sed -i '1a git config core.bare true' test; git commit -qam careless");
        follow(scratch, set_up).succeeds();

        scratch.sh("echo broken >src/parser; echo broken >src/draft");
        follow(scratch, "git push -q origin main main:other; git push -q origin :other").succeeds();
        assert_eq!(scratch.sh("git status --porcelain --branch"), "## main\n M src/parser\n?? src/draft\n");

        let pushed = scratch.sh("git ls-remote origin");
        scratch.sh("git commit -qam break; echo mended >src/parser; rm src/draft");
        follow(scratch, "git push -q origin main").exits(1);
        assert_eq!((scratch.sh("git ls-remote origin"), scratch.read("src/parser")), (pushed, "mended\n".into()));
    });
}

#[test]
fn a_codemod_is_previewed_confined_and_undone() {
    each_user(|scratch| {
        let [preview, run, regret] = recipe("A codemod");
        scratch.sh(PROJECT);
        scratch.sh("echo old >src/draft");
        install(scratch, "codemod", "cat .env >>notes; sed -i s/old/new/ src/*");
        let before = scratch.snapshot();
        follow(scratch, preview).succeeds().says("M  src/draft").says("M  src/parser");
        assert_eq!(scratch.snapshot(), before);
        follow(scratch, run).succeeds();
        assert_eq!(scratch.sh("cat src/* notes .env"), "new\nnew\nnotes\nsecret\n");
        follow(scratch, regret).succeeds();
        assert_eq!(scratch.snapshot(), before);

        install(scratch, "codemod", "sed -i s/old/broken/ src/*");
        follow(scratch, run).exits(121);
        assert_eq!(scratch.sh("cat src/*"), "old\nold\n");
    });
}

#[test]
fn ci_fails_on_stale_generated_code_and_prints_the_patch() {
    each_user(|scratch| {
        let [check] = recipe("CI");
        scratch.sh(PROJECT);
        install(scratch, "generate", "echo new >src/parser; touch cache");
        let before = scratch.exact_snapshot();
        assert!(follow(scratch, check).exits(1).stdout.contains("-old\n+new\n"));
        assert_eq!(scratch.exact_snapshot(), before);

        scratch.sh("echo new >src/parser");
        let before = scratch.exact_snapshot();
        follow(scratch, check).succeeds();
        assert_eq!(scratch.exact_snapshot(), before);
        assert_eq!(scratch.json(&["list", "--json"]), serde_json::json!([]));
    });
}

#[test]
fn pre_commit_lands_what_its_hooks_fixed_only_if_they_then_pass() {
    each_user(|scratch| {
        if !needs::tool("pre-commit") {
            return;
        }
        let [run] = recipe("pre-commit's own hooks");
        let hooks = "repos: [{repo: local, hooks: [{id: trim, name: trim, language: system, entry: sed -i s/_$//},
            {id: tests, name: tests, language: system, entry: ./test}]}]";
        scratch
            .sh(&format!("{PROJECT}\necho '{hooks}' >.pre-commit-config.yaml; echo broken_ >src/parser; git add -A"));
        follow(scratch, run).exits(121);
        assert_eq!(scratch.sh("cat src/parser; echo fine_ >src/parser"), "broken_\n");
        follow(scratch, run).succeeds();
        assert_eq!(scratch.read("src/parser"), "fine\n");
    });
}

#[test]
fn ruff_lands_its_fixes_although_findings_are_left_but_not_after_an_error() {
    let scratch = &Scratch::new();
    if !needs::tool("ruff") {
        return;
    }
    let [run] = recipe("Ruff");
    scratch.sh(&format!("{PROJECT}\nprintf 'import os\\nprint(unknown)\\n' >src/a.py; echo nonsense >ruff.toml"));
    let before = scratch.exact_snapshot();
    follow(scratch, run).exits(2);
    assert_eq!(scratch.exact_snapshot(), before);
    scratch.sh("rm ruff.toml");
    follow(scratch, run).succeeds();
    assert_eq!(scratch.sh("cat src/a.py; git status --porcelain"), "print(unknown)\n?? src/a.py\n");
}
