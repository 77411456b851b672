//! `undo`, `log` and `gc`.

use rustix::process::Signal;
use serde_json::json;

use crate::support::{Run, Scratch, each_user};

fn ids(scratch: &Scratch) -> Vec<u64> {
    scratch.json(&["log", "--json"]).as_array().unwrap().iter().map(|past| past["id"].as_u64().unwrap()).collect()
}

#[test]
fn undo_brings_back_every_disposition_and_can_itself_be_undone() {
    each_user(|scratch| {
        scratch.sh(r"git init -q; echo .env >.gitignore; echo 1 >f; git add .; git commit -qm base
            printf 'K=\0\377' >.env; chmod 600 .env; mkdir d; echo draft >d/notes; ln -s f l; touch -d @1000.5 f .env");
        let before = scratch.snapshot();
        scratch
            .attempt(&["--name", "work"], "echo 2 >f; chmod +x f; rm -r .env d; echo new >d; ln -sf new l; touch new")
            .succeeds();
        let after = scratch.snapshot();
        scratch.overlay(&["undo"]).run().succeeds().says("the commit of work");
        assert_eq!(scratch.snapshot(), before);
        let log = scratch.json(&["log", "--json"]);
        assert_eq!((&log[0]["undoes"], &log[1]["undone"]), (&json!(1), &json!(true)));
        scratch.overlay(&["undo", "@1"]).run().exits(125).says("undone already");
        scratch.overlay(&["undo"]).run().succeeds();
        assert_eq!(scratch.snapshot(), after);
        assert!(scratch.overlay(&["log"]).run().succeeds().stdout.starts_with("@3  work"));
    });
}

#[test]
fn undo_refuses_to_overwrite_later_edits() {
    each_user(|scratch| {
        scratch.sh("echo 1 >f");
        scratch.attempt(&[], "echo 2 >f; mkdir d; touch d/x").succeeds();
        scratch.sh("echo 3 >f; echo draft >d/draft");
        let edited = scratch.exact_snapshot();
        scratch.overlay(&["undo"]).run().exits(122).says("conflict: f\n").says("conflict: d/draft\n");
        scratch.exact_snapshot().assert_same(&edited);
        scratch.overlay(&["undo", "--force"]).run().succeeds();
        assert_eq!(scratch.sh("ls; cat f"), "f\n1\n");
        scratch.overlay(&["undo"]).run().succeeds();
        assert_eq!(scratch.sh("cat f d/draft"), "3\ndraft\n");
    });
}

#[test]
fn commits_are_undone_by_name_and_one_beneath_another() {
    each_user(|scratch| {
        scratch.overlay(&["undo"]).run().exits(125).says("no commit");
        for (name, script) in [("a", "echo 1 >f"), ("b", "echo 2 >f"), ("c", "touch other")] {
            scratch.attempt(&["--name", name], script).succeeds();
        }
        scratch.overlay(&["undo", "a"]).run().exits(122);
        scratch.overlay(&["undo", "b"]).run().succeeds();
        scratch.overlay(&["undo", "a"]).run().succeeds();
        assert_eq!(scratch.sh("ls"), "other\n");
    });
}

#[test]
fn gc_drops_old_records_and_dead_runs_but_no_kept_attempt() {
    let scratch = Scratch::new();
    scratch.attempt(&["--keep", "--name", "kept"], "touch k").succeeds();
    for number in 1..=5 {
        scratch.attempt(&[], &format!("seq {number}0000 >f")).succeeds();
    }
    let mut running = scratch.builder(&[], "seq 99999 >big; pause").start();
    scratch.while_paused(&mut running, |running| running.signal(Signal::KILL));
    running.finish();
    let collected = scratch.json(&["gc", "--json", "--count", "4"]);
    assert_eq!((&collected["records"], &collected["layers"]), (&json!(1), &json!(1)));
    scratch.overlay(&["gc", "--size", "1000K"]).run().succeeds();
    assert_eq!(ids(&scratch), [5, 4]);
    scratch.overlay(&["gc", "--age", "1ns"]).run().succeeds();
    assert_eq!(ids(&scratch), [5]);
    scratch.overlay(&["commit", "kept"]).run().succeeds();
}

#[test]
fn ordinary_runs_bound_the_undo_records() {
    let scratch = Scratch::new();
    scratch.sh("for n in $(seq 52); do \"$OVERLAY_RUN\" -q -- touch $n; done");
    assert_eq!(ids(&scratch), Vec::from_iter((3..=52).rev()));
}

#[test]
fn an_undo_does_not_credit_its_changes_to_the_builder() {
    let scratch = Scratch::new();
    scratch.attempt(&[], "touch made").succeeds();
    let undone = scratch.overlay(&["undo"]).run().succeeds().says("D  made");
    assert!(!undone.stderr.contains("builder"), "{undone}");
}
