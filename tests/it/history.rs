//! `log --all`, `show` and `list`, for attempts in every state.

use serde_json::json;

use crate::support::{Run, Scratch, each_user};
use crate::trash::{entries, typed};

#[test]
fn the_log_lists_every_ending_and_plain_log_only_commits() {
    let scratch = Scratch::new();
    scratch.attempt(&["--name", "landed"], ": >one").succeeds();
    scratch.attempt(&["--name", "idle"], "true").succeeds();
    scratch.attempt(&["--name", "rejected", "--verify", "false"], ": >two").exits(121);
    scratch.attempt(&["--name", "stored", "-k"], ": >three; exit 4").exits(4);
    scratch.attempt_with_outside(&["--name", "clashed"], "echo 1 >four; pause", "echo 2 >four").exits(122);
    scratch.overlay(&["undo"]).run().succeeds();
    assert_eq!(
        entries(&scratch, &["log", "--all"], &["id", "ref", "attempt", "state", "outcome", "reason", "changes"]),
        [
            "2 @2 landed committed committed passed 1",
            "null clashed clashed kept conflict passed 1",
            "null stored stored kept kept builder_failed 1",
            "null rejected~1 rejected discarded rolled_back verify_failed 1",
            "null idle~1 idle committed committed passed 0",
            "1 @1 landed committed committed passed 1",
        ]
    );
    let (all, plain) = (scratch.json(&["log", "--all", "--since", "1h", "--json"]), scratch.json(&["log", "--json"]));
    assert_eq!((&all[3]["command"], &all[5]["command"][2]), (&json!(["sh", "-ec", ": >two"]), &json!(": >one")));
    assert_eq!((plain.as_array().unwrap().len(), plain[0].get("outcome")), (2, None));
    assert_eq!(scratch.json(&["log", "--all", "--since", "1ns", "--json"]), json!([]));
    assert!(typed(&scratch, "overlay-run log --all").contains("rolled back verify failed 1 change sh -ec : >two"));
    for reference in entries(&scratch, &["log", "--all"], &["ref"]) {
        scratch.overlay(&["show", &reference]).run().succeeds();
    }
    for (wrong, status) in [("nobody", 125), ("@9", 125), ("idle~2", 125), ("@x", 2), ("a/b", 2)] {
        scratch.overlay(&["show", wrong]).run().exits(status);
    }
}

#[test]
fn show_status_and_diff_say_the_same_in_every_state() {
    each_user(|scratch| {
        scratch
            .sh("git init -q; echo old >edited; echo old >gone; seq 9 >moved; : >tool; ln -s a link; git add edited");
        let script =
            "echo new >>edited; rm gone; mv moved there; chmod +x tool; ln -sf b link; mkdir d; echo new >d/added";
        scratch.attempt(&["-k", "--name", "a"], script).succeeds();
        let (changes, patch) = (scratch.report()["changes"].clone(), scratch.sh("$OVERLAY_RUN diff"));
        let files = |patch: &str| std::collections::BTreeSet::from_iter(patch.split("diff --git").map(str::to_owned));
        let check = |name: &str, state: &str, outcome: &str| {
            let shown = scratch.json(&["show", name, "--json"]);
            assert_eq!((&shown["state"], &shown["outcome"]), (&json!(state), &json!(outcome)));
            assert_eq!((&shown["changes"], &shown["steps"][0]["command"][2]), (&changes, &json!(script)));
            assert_eq!(scratch.json(&["status", name, "--json"])["changes"], changes);
            for verb in ["show --patch", "diff"] {
                assert_eq!(files(&scratch.sh(&format!("$OVERLAY_RUN {verb} {name}"))), files(&patch), "{state}");
            }
        };
        check("a", "kept", "kept");
        scratch.overlay(&["rollback"]).run().succeeds().says("`overlay-run restore a`");
        check("a", "discarded", "rolled_back");
        scratch.overlay(&["status"]).run().exits(125);
        scratch.overlay(&["diff", "a"]).run().succeeds().says("a is discarded");
        typed(scratch, "overlay-run restore a; overlay-run commit; rm -r d link; echo later >edited");
        check("@1", "committed", "committed");
        assert_eq!(scratch.json(&["show", "a", "--json"])["commit"], 1);
    });
}

#[test]
fn a_commit_without_a_stored_report_is_read_from_its_undo_record_and_from_later_ones() {
    let scratch = Scratch::new();
    scratch.sh("echo old >edited; echo old >gone; : >from");
    scratch.attempt(&[], "echo new >edited; rm gone; mv from to; echo one >added; echo mine >lost").succeeds();
    scratch.attempt(&[], "echo two >added").succeeds();
    scratch.sh("rm $OVERLAY_RUN_STATE_DIR/*/commits/1/report; echo x >$(echo $OVERLAY_RUN_STATE_DIR/*/commits/1/changes); echo edit >lost");
    let shown = scratch.json(&["show", "@1", "--json"]);
    let changes = shown["changes"].as_array().unwrap().iter();
    let changes = Vec::from_iter(changes.map(|it| format!("{} {}", it["path"], it["action"]).replace('"', "")));
    assert_eq!(changes, ["added added", "edited modified", "gone deleted", "lost added", "to renamed"]);
    let patch = scratch.overlay(&["show", "@1", "--patch"]).run().exits(125).says("no longer stored: lost\n").stdout;
    let lines = patch.lines().filter(|line| line.len() == 4 && line.starts_with(['+', '-']));
    assert_eq!(Vec::from_iter(lines), ["+one", "-old", "+new", "-old"], "{patch}");
    scratch.overlay(&["diff", "@1", "--", "edited"]).run().succeeds();
    assert_eq!(typed(&scratch, "overlay-run undo; overlay-run show @3 --patch | tail -n 2"), "-two +one");
}

#[test]
fn show_has_the_end_of_what_a_failed_verifier_and_fixer_printed() {
    let scratch = Scratch::new();
    let verifier = r"seq 5000; printf '\033]0;title\007\033[31mred\033[0m\b\n' >&2; false";
    let options = ["--name", "a", "--verify", "echo fine", "--verify", verifier, "--fix", "echo stuck; exit 7"];
    assert!(scratch.attempt(&options, ": >file").exits(121).stdout.contains("\n2500\n"));
    let steps = scratch.json(&["show", "a", "--json"])["steps"].clone();
    assert_eq!((steps[1].get("output"), &steps[3]["output"]), (None, &json!("stuck")));
    assert_eq!(steps[2]["output"].as_str().unwrap().lines().count(), 100);
    let text = scratch.overlay(&["show", "a"]).run().succeeds().says("restore a").stdout;
    assert!(["| 4999\n", "red", "exit 7", "A  file"].iter().all(|part| text.contains(part)), "{text}");
    assert!(!text.contains(|letter: char| letter.is_control() && letter != '\n'), "{text:?}");
}

#[test]
fn a_running_attempt_is_listed_for_people_and_can_be_read() {
    let scratch = Scratch::new();
    let mut running = scratch.builder(&["--name", "busy"], "echo work >file; pause").start();
    scratch.while_paused(&mut running, |_| {
        assert!(typed(&scratch, "overlay-run list").ends_with("running"));
        assert_eq!(entries(&scratch, &["list"], &["name"]), [""; 0]);
        assert_eq!(entries(&scratch, &["list", "--all"], &["name", "state"]), ["busy running"]);
        assert_eq!(scratch.json(&["log", "--all", "--json"]), json!([]));
        scratch.overlay(&["status"]).run().exits(125);
        scratch.sh("until $OVERLAY_RUN show busy --patch | grep -qx +work; do sleep .02; done");
        assert_eq!(scratch.json(&["show", "busy", "--json"])["state"], "running");
    });
    running.finish().succeeds();
}
