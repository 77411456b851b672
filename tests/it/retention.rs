//! Which undo records and which parts of the trash are kept, and `gc` of state that no tree can open.

use serde_json::{Value, json};

use crate::support::{Run, Scratch, each_user};
use crate::trash::entries;

/// Defines `o`, a quiet overlay-run; `run SCRIPT`; `repo`; and `config LINE...`.
const PRELUDE: &str = r#"
    o() { "$OVERLAY_RUN" -q "$@"; }
    run() { o -- sh -ec "$1"; }
    repo() { git init -q "$@"; printf 'target/\n.env\n' >.gitignore; echo 1 >f; git add .; git commit -qm base; }
    config() { mkdir -p ~/.config/overlay-run; printf '%s\n' "$@" >~/.config/overlay-run/config.toml; }
"#;

#[track_caller]
fn sh(scratch: &Scratch, script: &str) -> String {
    scratch.sh(&format!("{PRELUDE}{script}"))
}

/// Each record, oldest first, as `ID ONLY,COPIES -LOST,PATHS`.
fn records(scratch: &Scratch) -> Vec<String> {
    let joined =
        |paths: &Value| Vec::from_iter(paths.as_array().unwrap().iter().map(|path| path.as_str().unwrap())).join(",");
    let line = |past: &Value| format!("{} {} -{}", past["id"], joined(&past["only_copies"]), joined(&past["lost"]));
    let log = scratch.json(&["log", "--json"]);
    log.as_array().unwrap().iter().rev().map(|past| line(past).trim_end_matches([' ', '-']).into()).collect()
}

#[test]
fn count_spares_the_only_copies_and_nothing_else() {
    each_user(|scratch| {
        sh(
            scratch,
            r#"repo; config 'count = 1'; echo 1 >edited; ln -s f link; git add .; git commit -qm more
            mkdir -p target/read-only; echo o >target/read-only/o; chmod 555 target/read-only
            echo mine >edited; echo secret >.env; echo draft >draft; echo staged >staged; git add staged
            run 'chmod -R u+w target; rm -r target .env draft link; git rm -qf staged; echo 2 >f; echo 2 >edited
                git commit -qam inside'
            run 'echo 3 >f'; run 'echo 4 >f; git commit -qam again'; run 'echo 5 >f'"#,
        );
        let kept = records(scratch);
        assert!(
            kept[0].starts_with("1 .env,draft,edited,staged -.git/") && kept[0].ends_with(",f,link,target"),
            "{kept:?}"
        );
        assert_eq!(kept[1..], ["4"]);
        let log = scratch.overlay(&["log"]).run().succeeds().stdout;
        assert!(
            log.contains("kept for the only copy of: .env, draft") && log.contains("can no longer bring back"),
            "{log}"
        );
        scratch.overlay(&["undo", "@1", "--", "f"]).run().exits(125).says("retention removed it");
        scratch.overlay(&["undo", "@1"]).run().succeeds().says("undid part of @1").says("left as they are");
        let seen = sh(scratch, "cat .env draft edited staged f; ls; git log --format=%s -1; git fsck --no-dangling");
        assert_eq!(seen, "secret\ndraft\nmine\nstaged\n5\ndraft\nedited\nf\nstaged\nagain\n");
        sh(scratch, "run 'echo 6 >f'");
        assert_eq!(records(scratch), ["6"], "what was given back is no only copy");
    });
}

#[test]
fn a_file_is_the_users_unless_an_attempt_wrote_exactly_it() {
    let scratch = Scratch::new();
    sh(
        &scratch,
        r#"config 'count = 1'; echo mine >moved; echo mine >undone
        run 'for f in written edited retimed; do echo old >$f; done; mv moved renamed; echo new >undone'
        o undo -- undone; echo new >edited; cp -p retimed "$OUT"; echo new >retimed; touch -r "$OUT/retimed" retimed
        run 'rm *'; run 'touch last'"#,
    );
    assert_eq!(records(&scratch), ["3 edited,renamed,retimed,undone -written", "4"]);
}

#[test]
fn git_is_asked_in_any_repository_and_only_the_earlier_ignore_rules_count() {
    let scratch = Scratch::new();
    sh(
        &scratch,
        r#"repo; config 'count = 1'; mkdir drafts inner doomed; echo mine >drafts/d; echo mine >target
        (cd inner; repo --object-format=sha256; ln -s f link; git add link; git commit -qm link; echo mine >new)
        (cd doomed; git init -q --template=)
        run 'echo drafts >>.gitignore; rm -r drafts target inner/f inner/link inner/new; mkdir target; : >target/o'
        run 'git gc -q'; run 'rm -r doomed'; run 'touch last'"#,
    );
    let expected =
        ["1 drafts/d,inner/new,target -.gitignore,inner/f,inner/link", "3 doomed/.git/HEAD,doomed/.git/config", "4"];
    assert_eq!(records(&scratch), expected);
}

#[test]
fn size_gives_up_the_cheapest_loss_first_and_names_an_only_copy_before_it_goes() {
    let scratch = Scratch::new();
    sh(
        &scratch,
        r#"repo; mkdir target; for f in big draft target/o; do head -c 1M /dev/urandom >$f; done; git add big
        git commit -qm big; echo small >note; run 'rm note'; run 'rm draft'; run 'rm big'; run 'rm -r target; echo 2 >f'
        run 'touch last'"#,
    );
    let gc = |size| scratch.overlay(&["gc", "--size", size]).run().succeeds();
    gc("2500K");
    assert_eq!(records(&scratch), ["1", "2", "3", "4  -target", "5"]);
    gc("1500K");
    assert_eq!(records(&scratch), ["1 note", "2 draft", "4  -target", "5"]);
    sh(&scratch, "config 'size = \"500K\"'");
    for _ in 0..2 {
        scratch.attempt(&[], "true").succeeds().says("about to be removed, with the only copy of: draft.");
    }
    assert!(scratch.overlay(&["log"]).run().stdout.contains("about to be removed, with the only copy of: draft"));
    assert!(!gc("2G").stderr.contains("draft"), "a higher limit withdraws the announcement");
    gc("500K").says("about to be removed, with the only copy of: draft.");
    assert_eq!(records(&scratch), ["1 note", "2 draft", "5"]);
    gc("500K").says("was removed as announced, with the only copy of: draft");
    assert_eq!(records(&scratch), ["1 note", "5"]);
}

#[test]
fn a_later_run_removes_an_announced_copy_but_a_race_does_not_do_both() {
    let scratch = Scratch::new();
    sh(&scratch, r#"echo mine >draft; run 'rm draft'; run 'touch last'; config 'age = "1ns"'"#);
    scratch
        .overlay(&["race", "--try", "false", "--try", "false", "--try", "true"])
        .run()
        .succeeds()
        .says("only copy of: draft");
    assert_eq!(records(&scratch), ["1 draft", "2"]);
    scratch.attempt(&[], "true").succeeds().says("was removed as announced");
    assert_eq!(records(&scratch), ["2"]);
}

#[test]
fn a_trees_file_cannot_set_retention() {
    let scratch = Scratch::new();
    for key in ["count", "age", "size", "trash-age", "trash-size"] {
        scratch.sh(&format!("printf '[profile.p]\\n{key} = 1\\n' >.overlay-run.toml"));
        scratch.attempt(&["-p", "p"], "true").exits(2).says(&format!("cannot set `{key}`"));
    }
}

#[test]
fn a_lost_file_stays_as_it_is_beneath_a_directory_that_moves_back() {
    let scratch = Scratch::new();
    let seen = sh(
        &scratch,
        r#"mkdir old; echo 1 >old/f; repo; echo mine >old/draft
        run 'mv old new; echo 2 >new/f; rm new/draft'; run 'touch last'; o gc --count 1; o undo @1; cat old/*"#,
    );
    assert_eq!(seen, "mine\n2\n");
}

#[test]
fn gc_names_the_state_of_a_missing_tree_and_keeps_its_work() {
    each_user(|scratch| {
        sh(
            scratch,
            r#"cd "$OUT"; mkdir away empty old
            (cd away; echo mine >draft; run 'rm draft'; run 'echo 1 >f'; run 'echo 2 >f'; o -k --name work -- touch k
                o --name rejected --on-success rollback -- touch r)
            (cd empty; o list); (cd old; run 'touch f'); rm -r empty old; mv away moved"#,
        );
        let flags = ["gc", "--count", "1", "--age", "1ns", "--trash"];
        let gc = scratch.overlay(&flags).run().succeeds();
        gc.says("removed the empty state").says("1 kept attempt (work) and 3 undo records").says("for good, remove /");
        assert_eq!(sh(scratch, r#"ls "$OVERLAY_RUN_STATE_DIR"/*/trash | grep -c rejected"#), "1\n");
        // Format 1 did not record the path.
        sh(scratch, r#"rm -r "$OVERLAY_RUN_STATE_DIR"/paths; config 'age = "1ns"'"#);
        let report = scratch.json(&["gc", "--json"]);
        assert_eq!(report["orphans"][0]["commits"][1]["only_copies"], json!(["draft"]));
        assert_eq!((&report["orphans"][1]["removed"], &report["records"]), (&json!(true), &json!(0)));
        for _ in 0..2 {
            scratch.overlay(&["gc"]).run().succeeds().says("@1 there is kept for the only copy of: draft");
        }
        assert_eq!(sh(scratch, r#"cd "$OUT/moved"; o undo @1; o commit work; cat draft; ls"#), "mine\ndraft\nf\nk\n");
    });
}

#[test]
fn gc_removes_the_state_of_a_nested_run_only_once_the_outer_attempt_has_ended() {
    each_user(|scratch| {
        let inner = r#""$OVERLAY_RUN" -k --name inner -- touch new"#;
        let script = format!(r#"{inner}; "$OVERLAY_RUN" gc; pause; "$OVERLAY_RUN" status inner"#);
        scratch.attempt_with_outside(&["-n"], &script, r#""$OVERLAY_RUN" gc"#).succeeds();
        scratch.overlay(&["gc"]).run().succeeds().says("removed the state of a run nested").says("(inner)");
        // Format 1 did not record the path.
        scratch.attempt(&["-n"], r#""$OVERLAY_RUN" -- touch new; rm -r "$OVERLAY_RUN_STATE_DIR/paths""#).succeeds();
        assert_eq!(scratch.json(&["gc", "--json"])["orphans"][0]["nested"], true);
        assert_eq!(scratch.sh(r#"ls -d "$OVERLAY_RUN_STATE_DIR"/*/attempts | wc -l"#), "1\n");
    });
}

#[test]
fn quiet_does_not_hide_that_an_only_copy_must_go() {
    let scratch = Scratch::new();
    sh(&scratch, r#"echo mine >draft; run 'rm draft'; run 'touch last'; o -k --name a -- touch a; config 'size = 1'"#);
    scratch.attempt(&["-q"], "true").succeeds().says("only copy of: draft");
    scratch.attempt(&["-q", "--verify", "false"], "true").exits(121).says("only copy of: draft");
    scratch.overlay(&["rollback", "-q", "a"]).run().succeeds().says("only copy of: draft");
}

#[test]
fn the_users_files_among_ignored_ones_and_among_gits_are_only_copies() {
    let scratch = Scratch::new();
    sh(
        &scratch,
        r#"repo; config 'count = 1'; mkdir target; echo 1 >target/patch; git add -f target; git commit -qm patch
        echo mine >target/patch; echo o >target/o; echo mine >.git/TODO
        run 'rm -r target .git/TODO'; run 'touch last'"#,
    );
    let kept = records(&scratch);
    assert!(kept[0].starts_with("1 .git/TODO,") && kept[0].contains(",target/patch"), "{kept:?}");
}

#[test]
fn a_large_build_in_the_trash_loses_its_ignored_directories_and_pushes_out_nothing() {
    each_user(|scratch| {
        sh(
            scratch,
            r#"repo; config 'trash-size = "1M"'; mkdir target; echo old >target/old; echo moved >moved
            fail() { o --name $1 -- sh -ec "$2; false" || :; }
            fail night 'echo night >work'
            fail build 'echo 2 >f; git commit -qam inside; rm target/old; mv moved target; head -c 2M /dev/urandom >target/o'
            fail data 'head -c 2M /dev/urandom >data'; fail last ': >last'"#,
        );
        assert_eq!(entries(scratch, &["log", "--all"], &["ref", "changes"]), ["last~1 1", "build~1 2", "night~1 1"]);
        assert_eq!(sh(scratch, r#"o gc; find "$OVERLAY_RUN_STATE_DIR" -size +1000k"#), "");
        let shown = scratch.overlay(&["show", "build"]).run().succeeds().stdout;
        assert!(shown.contains("its changes in: target") && shown.contains("exit 1"), "{shown}");
        sh(scratch, "o restore build");
        scratch.overlay(&["commit", "build"]).run().succeeds().says("its changes in: target");
        let seen = sh(scratch, "cat f target/*; git log --format=%s -1; git fsck --no-dangling");
        assert_eq!(seen, "2\nmoved\nold\ninside\n");
    });
}

#[test]
fn emptying_the_trash_takes_a_run_that_was_killed_too() {
    let scratch = Scratch::new();
    sh(
        &scratch,
        r#""$OVERLAY_RUN" --name a -- sh -c 'echo work >f; exec sleep 60' &
        until o diff a 2>/dev/null | grep -q work; do sleep .02; done; kill -KILL $!; wait $! || :
        flock "$OVERLAY_RUN_STATE_DIR"/*/attempts/a true; o gc --trash"#,
    );
    assert_eq!(scratch.json(&["log", "--all", "--json"]), json!([]));
}
