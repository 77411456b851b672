//! Real reports against the published JSON Schema.

use boon::{Compiler, Schemas};
use serde_json::{Value, json};

use crate::support::{Run, Scratch};

/// Checks against the schema, closed so that a field which it does not describe is an error too.
fn validate(report: &Value) -> Result<(), String> {
    fn close(schema: &mut Value) {
        let Some(schema) = schema.as_object_mut() else { return };
        schema.values_mut().for_each(close);
        if schema.contains_key("properties") && schema.contains_key("type") {
            schema.insert("additionalProperties".into(), false.into());
        }
    }
    let mut schema = serde_json::from_str(include_str!("../../docs/report.schema.json")).unwrap();
    close(&mut schema);
    let (mut schemas, mut compiler) = (Schemas::new(), Compiler::new());
    compiler.add_resource("urn:report", schema).unwrap();
    let index = compiler.compile("urn:report", &mut schemas).unwrap();
    schemas.validate(report, index).map_err(|error| format!("{error:#}\n{report:#}"))
}

/// `report` is valid, and has `expected` at the JSON pointer `at`.
#[track_caller]
fn fits(report: &Value, at: &str, expected: impl Into<Value>) {
    assert_eq!(report.pointer(at), Some(&expected.into()), "{report:#}");
    validate(report).unwrap_or_else(|error| panic!("{error}"));
}

#[test]
fn the_report_of_each_kind_of_run_fits_the_schema() {
    let scratch = Scratch::new();
    scratch.sh("git init -q && echo old >old");
    let cases: [(&[&str], &str, &str, Value); _] = [
        (&[], "git add old && git commit -qm one", "/git/head/0", Value::Null),
        (&["-n"], "git commit -qm two --allow-empty && git tag v1", "/git/refs/1", json!("refs/tags/v1")),
        (&["-n"], "mv old new; mkdir d; mkfifo d/f; ln -s x d/l", "/changes/3/from", json!("old")),
        (&["-n"], "rm old", "/changes/0/action", json!("deleted")),
        (&[], r#"echo a >"$(printf '\377')""#, "/changes/0/path_hex", json!("ff")),
        (&[], r#"mv "$(printf '\377')" plain"#, "/changes/0/from_hex", json!("ff")),
        (&[], "mkdir -p .git/hooks; : >.git/hooks/pre-push", "/held_back/0", json!(".git/hooks/pre-push")),
        (&["-n"], "git config core.pager x", "/held_back_keys/.git~1config/0", json!("core.pager")),
        (
            &["-n", "--sandbox"],
            ": >AGENTS.md",
            "/cautions/0",
            json!("changes to what an editor or an agent acts on: AGENTS.md"),
        ),
        (&[], "echo more >>plain; exit 3", "/reason", json!("builder_failed")),
        (&[], "kill -KILL $$", "/steps/0/signal", json!(9)),
        (&["--timeout", "0.05"], "sleep 60", "/reason", json!("timeout")),
        (&["--tree", "missing"], "true", "/reason", json!("error")),
        (&["--verify", "false", "--fix", "true", "--retries", "1"], "true", "/reason", json!("verify_failed")),
        (&["--score", "cat score || echo -1.5"], "echo 2 >score", "/reason", json!("score_worse")),
        (&["--protect", "old"], "echo new >old", "/reason", json!("protected_path")),
        (&["--git-commit", "m", "--push"], ": >pushed", "/reason", json!("push_failed")),
        (&["--git-commit", "m", "--push", "--on-success", "keep"], ": >kept", "/outcome", json!("kept")),
    ];
    for (options, script, at, expected) in cases {
        scratch.attempt(options, script);
        fits(&scratch.report(), at, expected);
    }
}

#[test]
fn the_reports_of_the_other_verbs_fit_the_schema() {
    let scratch = Scratch::new();
    scratch.attempt_with_outside(&[], "echo ours >file; pause", "echo theirs >file").exits(122);
    fits(&scratch.report(), "/conflicts/0", "file");
    fits(&scratch.json(&["status", "--json"]), "/changes/0/path", "file");
    let verb = |args: &[&str]| {
        scratch.overlay(args).arg("--report").arg(scratch.report_path()).run().succeeds();
        scratch.report()
    };
    fits(&verb(&["commit", "--force"]), "/outcome", "committed");
    let race = verb(&["race", "-j1", "--try", "false", "--try", ": >won", "--try", "sleep 60"]);
    fits(&race, "/candidates/2/verdict", Value::Null);
    fits(&verb(&["race", "--score", "echo 1", "--try", "true"]), "/candidates/0/score", 1.0);
}

#[test]
fn the_schema_refuses_a_damaged_report() {
    let scratch = Scratch::new();
    scratch.attempt(&[], ": >new").succeeds();
    for (at, wrong) in [
        ("/outcome", json!("done")),
        ("/steps/0/seconds", json!("1")),
        ("/changes/0/action", json!("renamed")),
        ("/git", json!({"head": null, "refs": [], "index": false, "undescribed": 1})),
    ] {
        let mut report = scratch.report();
        *report.pointer_mut(at).unwrap() = wrong;
        assert!(validate(&report).is_err(), "{at}");
    }
}
