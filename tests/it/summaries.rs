//! What a person reads, for each way in which a run can end.

use crate::support::{Run, Scratch};

const TREE: &str = r"
    git init -q; mkdir src; echo 1 >src/parse.rs; echo 1 >old; printf '.env\ntarget/\n' >.gitignore; git add .; git commit -qm base
    echo secret >.env
";
const BUILDER: &str = "echo 2 >src/parse.rs; echo 1 >src/cache.rs; mv old new";

/// The exit status, the report's outcome and reason, and stderr.
fn ending(options: &[&str], builder: &str, outside: &str) -> String {
    let scratch = Scratch::new();
    scratch.sh(TREE);
    let ran = scratch.attempt_with_outside(
        &[&["--name", "brisk-otter"], options].concat(),
        &format!("{BUILDER}; pause; {builder}"),
        outside,
    );
    let report = scratch.report();
    assert_eq!(report["exit_code"], ran.status.code().unwrap());
    let text = format!("{} {} {}\n{}", report["exit_code"], report["outcome"], report["reason"], ran.stderr);
    // Which process wrote is best effort, and commit ids and paths are those of this run.
    let steady = text
        .lines()
        .map(|line| line.rsplit_once(" (").filter(|_| line.starts_with("  ")).map_or(line, |(kept, _)| kept));
    let heads = report["git"]["head"].as_array().into_iter().flatten().zip(["OLD", "NEW"]);
    let text = Vec::from_iter(steady).join("\n").replace(scratch.tree.to_str().unwrap(), "TREE");
    heads.fold(text, |text, (id, mask)| text.replace(&id.as_str().unwrap()[..7], mask))
}

macro_rules! endings {
    ($($name:ident: $options:expr, $builder:expr, $outside:expr;)*) => {$(
        #[test]
        fn $name() {
            insta::assert_snapshot!(ending(&$options, $builder, $outside));
        }
    )*};
}

endings! {
    committed: [], "", "";
    kept: ["--keep"], "", "";
    dry_run: ["--dry-run"], "", "";
    builder_failed: [], "exit 3", "";
    builder_killed: [], "kill -9 $$", "";
    verify_failed: ["--verify", "mkdir -p target; touch target/a target/b; exit 101", "--fix", "echo x >.env"], "", "";
    score_worse: ["--score", "cat src/parse.rs"], "", "";
    protected_path: ["--protect", "src/parse.rs"], "", "";
    limit: ["--max-files", "3"], "touch a 2>/dev/null; touch b 2>/dev/null", "";
    git_commit_failed: ["--git-commit", "x"], "", "printf '#!/bin/sh\necho no; exit 1' >.git/hooks/pre-commit; chmod +x .git/hooks/*";
    conflict: [], "", "echo theirs >src/parse.rs";
    push_failed: ["--git-commit", "x", "--push"], "", "";
    timeout: ["--timeout", "3", "--verify", "sleep 600"], "", "";
    error: ["--score", "cat src/cache.rs >/dev/null 2>&1 && echo NaN || echo 1"], "", "";
}

#[test]
fn the_verbs_on_a_kept_attempt() {
    let scratch = Scratch::new();
    scratch.sh(TREE);
    scratch.attempt(&["--keep", "--name", "brisk-otter"], "echo 2 >src/parse.rs; echo x >.env").succeeds();
    let verbs = [
        &["diff", "--stat"][..],
        &["diff", "--", "src"],
        &["commit", "--", "src"],
        &["undo"],
        &["rollback"],
        &["list"],
        &["recover"],
        &["gc"],
    ];
    let transcript = verbs.map(|args| {
        let ran = scratch.overlay(args).run().succeeds();
        format!("$ overlay-run {}\n{}{}", args.join(" "), ran.stdout, ran.stderr.replace(" (sh)", ""))
    });
    insta::assert_snapshot!(transcript.concat());
}

#[test]
fn a_command_that_cannot_start_has_a_shells_status() {
    let scratch = Scratch::new();
    scratch.sh("touch plain");
    let said = [("./absent", 127), ("./plain", 126)]
        .map(|(command, status)| scratch.overlay(&["--", command]).run().exits(status).stderr);
    insta::assert_snapshot!(said.concat());
}
