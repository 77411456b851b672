//! Damaged paths: a write was refused or lost, or stored bytes are no longer whole. They are named, and the rest lands.

use std::fs;

use overlay_run::{AttemptOptions, CommitOptions, Damage, Ending, Outcome, Step, Tree, TreeOptions};

use crate::support::{Run, Scratch, each_user, needs};

const KEEP: [&str; 5] = ["--keep", "--name", "a", "--max-size", "1M"];
const REPO: &str = "git init -q; echo 1 >f; git add f; git commit -qm base";
/// Defines `fill FILE`, whose write the limit refuses.
const FILL: &str = "fill() { ! dd if=/dev/zero of=$1 bs=1 count=1 seek=2M conv=notrunc 2>/dev/null; }";

/// `path cause` for each damaged path that `status` names.
#[track_caller]
fn damaged(scratch: &Scratch) -> Vec<String> {
    let status = scratch.json(&["status", "--json", "a"]);
    let line =
        |one: &serde_json::Value| format!("{} {}", one["path"].as_str().unwrap(), one["cause"].as_str().unwrap());
    status["damaged"].as_array().into_iter().flatten().map(line).collect()
}

#[track_caller]
fn keep_past_the_limit(scratch: &Scratch, builder: &str) {
    scratch.attempt(&KEEP, &format!("{FILL}; {builder}")).exits(121);
    assert_eq!([&scratch.report()["outcome"], &scratch.report()["reason"]], ["kept", "limit"]);
}

#[test]
fn a_file_that_met_the_limit_lands_only_by_force_and_the_others_land_without() {
    each_user(|scratch| {
        scratch.sh(REPO);
        keep_past_the_limit(scratch, "echo work >n; mkdir d; echo work >d/n; echo part >f; fill f");
        scratch.overlay(&["diff", "a"]).run().succeeds().says("f is damaged");
        let before = scratch.snapshot();
        for (refused, status) in [
            (&["commit", "a"][..], 121),
            (&["commit", "a", "--merge"], 121),
            (&["commit", "a", "--git-commit", "two"], 121),
            (&["commit", "a", "--", "f", "n"], 121),
            (&["export", "a", "--branch", "b"], 121),
        ] {
            scratch.overlay(refused).run().exits(status).says("f is damaged").says("--skip-damaged");
        }
        scratch.snapshot().assert_same(&before);
        scratch.overlay(&["commit", "a", "--", "n"]).run().succeeds();
        scratch.overlay(&["commit", "a", "--skip-damaged", "--git-commit", "two"]).run().succeeds().says("damaged: f");
        assert_eq!(scratch.sh("cat n d/n f; git show HEAD:d/n HEAD:f"), "work\nwork\n1\nwork\n1\n");
        assert_eq!(damaged(scratch), ["f limit"]);
        scratch.overlay(&["commit", "a", "--force"]).run().succeeds();
        assert_eq!(scratch.read("f"), "part\n");
    });
}

#[test]
fn the_mark_follows_the_file_through_runs_until_it_is_deleted_or_rewritten() {
    let scratch = Scratch::new();
    scratch.sh("echo old >kept");
    let builder = "mkdir d; for f in d/moved gone anew kept; do fill $f; done; ln d/moved link; mv d e; rm gone";
    keep_past_the_limit(&scratch, builder);
    assert_eq!(damaged(&scratch), ["anew limit", "e/moved limit", "kept limit", "link limit"]);

    let second = "echo whole >anew; mv kept e/kept; echo more >>link; rm e/moved";
    scratch.attempt(&["--name", "a"], second).exits(121).says("not committed");
    assert_eq!(damaged(&scratch), ["e/kept limit", "link limit"]);
    scratch.overlay(&["rollback", "a", "--to", "1"]).run().succeeds();
    assert_eq!(damaged(&scratch).len(), 4);
    scratch.attempt(&["--name", "a"], "rm -r e link; echo whole | tee anew >kept").succeeds();
    assert_eq!(scratch.sh("cat *"), "whole\nwhole\n");
}

#[test]
fn skipping_a_damaged_file_never_removes_the_file_that_it_was_to_replace() {
    let scratch = Scratch::new();
    scratch.sh("mkdir d r; for f in a b c d/x r/x r/y; do echo old >$f; done");
    let builder = "fill tmp; mv tmp a; mv b b2; fill b2; mv c c.bak; fill c
        rm -r d; mkdir d; fill d/x; echo new >d/y; mv r s; fill s/x; echo new >s/y";
    keep_past_the_limit(&scratch, builder);
    scratch.overlay(&["commit", "a", "--", "c.bak"]).run().exits(121).says("c is damaged");
    scratch.overlay(&["commit", "a", "--skip-damaged"]).run().succeeds();
    let landed = "a:old\nb:old\nc:old\nd/x:old\nd/y:new\ns/x:old\ns/y:new\n";
    assert_eq!(scratch.sh("grep -r . * | sort"), landed);
    scratch.overlay(&["commit", "a", "--force"]).run().succeeds();
    assert_eq!(scratch.sh("echo *"), "a b2 c c.bak d s\n");
}

#[test]
fn a_name_that_could_not_be_made_is_named_until_it_is_made() {
    let scratch = Scratch::new();
    scratch.sh("echo old >old");
    let builder = "touch one; rm old; touch old file || mkdir dir || ln -s x sym || ln one link || true";
    scratch.attempt(&["-k", "--name", "a", "--max-files", "1"], builder).exits(121).says("damaged: dir");
    assert_eq!(damaged(&scratch), ["dir limit", "file limit", "link limit", "old limit", "sym limit"]);
    scratch.overlay(&["commit", "a", "--skip-damaged"]).run().succeeds();
    assert_eq!(scratch.sh("echo *"), "old one\n");
    scratch.attempt(&["--name", "a"], "touch dir file link old sym").succeeds();
}

#[test]
fn damage_in_a_git_directory_holds_all_of_it_back_even_from_force() {
    let scratch = Scratch::new();
    scratch.sh(REPO);
    keep_past_the_limit(&scratch, "echo 2 >f; git commit -qam two; fill .git/index");
    scratch.overlay(&["commit", "a", "--force"]).run().exits(121).says(".git/index is damaged");
    scratch.overlay(&["commit", "a", "--skip-damaged"]).run().succeeds();
    assert_eq!(scratch.sh("git fsck --no-dangling; git log --format=%s; git status --short"), "base\n M f\n");
}

#[test]
fn an_object_that_git_could_not_finish_does_not_keep_its_commits_from_being_forced() {
    let scratch = Scratch::new();
    scratch.sh(&format!("{REPO}; head -c 2M /dev/urandom >big"));
    keep_past_the_limit(&scratch, "echo 2 >f; git commit -qam two; git add big");
    scratch.overlay(&["commit", "a"]).run().exits(121).says("tmp_obj_");
    scratch.overlay(&["commit", "a", "--force"]).run().succeeds();
    assert_eq!(scratch.sh("git fsck --no-dangling; git log --format=%s"), "two\nbase\n");
}

#[test]
fn after_the_mount_was_aborted_nothing_lands_without_force() {
    if !needs::root() {
        return;
    }
    let scratch = Scratch::new();
    scratch.attempt(&["-k", "--name", "a"], "touch m; echo work >n; umount -f $TREE || true").exits(125);
    scratch.attempt(&["-k", "--name", "a"], "true").succeeds();
    for part in [&["--skip-damaged"][..], &["--", "n"]] {
        scratch.overlay(&[&["commit", "a"], part].concat()).run().exits(125).says("any path").says("--force");
    }
    scratch.overlay(&["commit", "a", "--force", "--", "n"]).run().succeeds();
    assert_eq!((scratch.read("n"), damaged(&scratch)), ("work\n".into(), vec![". unknown".into()]));
}

#[test]
fn a_write_that_an_outside_edit_made_impossible_is_named_and_the_edit_stays() {
    let scratch = Scratch::new();
    scratch.sh("seq 5000 >log");
    let builder = "echo work >n; exec 3<>log; dd bs=1 count=1 <&3 >/dev/null 2>&1; pause; printf X >&3 || true";
    scratch.attempt_with_outside(&["-k", "--name", "a"], builder, "echo outside >>log").exits(125);
    assert_eq!(damaged(&scratch), ["log lost_write"]);
    scratch.overlay(&["commit", "a"]).run().exits(125).says("log is damaged");
    scratch.overlay(&["commit", "a", "--skip-damaged"]).run().succeeds();
    assert_eq!(scratch.sh("cat n; tail -1 log"), "work\noutside\n");
}

#[test]
fn a_return_to_a_savepoint_restores_the_marks_of_that_time() {
    let scratch = Scratch::new();
    let mut at = TreeOptions::default();
    (at.tree, at.state_dir) = (Some(scratch.tree.clone()), Some(scratch.state.clone()));
    let tree = Tree::find(&scratch.tree, &at).unwrap();
    let mut options = AttemptOptions::default();
    options.max_size = Some(1 << 20);
    let mut attempt = tree.begin(&options).unwrap();
    attempt.run(Step::shell("one", format!("{FILL}; fill early"))).unwrap_err();
    let savepoint = attempt.savepoint().unwrap();
    attempt.run(Step::shell("two", format!("{FILL}; : >early; fill late"))).unwrap_err();
    attempt.return_to(&savepoint).unwrap();

    let mut force = CommitOptions::default();
    force.force = true;
    let report = attempt.end(Ending::Commit(force));
    let damaged = Vec::from_iter(report.damaged.iter().map(|one| (one.path.to_str().unwrap(), one.cause)));
    assert_eq!((report.outcome, damaged), (Outcome::Kept, vec![("early", Damage::Limit)]));
}

/// Runs `damage` on each content file whose first line is `start`.
fn damage_stored(scratch: &Scratch, start: &str, damage: &str) {
    let files = scratch.sh("find $OVERLAY_RUN_STATE_DIR -type f -path '*/contents/*'");
    let found = Vec::from_iter(files.lines().filter(|file| fs::read(file).unwrap().starts_with(start.as_bytes())));
    assert!(!found.is_empty(), "nothing stored starts with {start}");
    found.iter().for_each(|file| _ = scratch.sh(&format!("c={file}; {damage}")));
}

#[test]
fn stored_bytes_that_are_not_whole_never_land_and_the_rest_does() {
    let scratch = Scratch::new();
    scratch.sh(REPO);
    let builder = "echo work >n; for f in f altered gone whole; do (echo $f; seq 60000) >$f; done";
    scratch.attempt(&["-k", "--name", "a"], builder).succeeds();
    damage_stored(&scratch, "f\n", "truncate -s 1000 $c");
    damage_stored(&scratch, "altered\n", "printf X | dd of=$c bs=1 seek=5000 conv=notrunc");
    damage_stored(&scratch, "gone\n", "rm $c");
    assert_eq!(damaged(&scratch), ["altered corrupt", "f corrupt", "gone corrupt"]);
    let diff = scratch.overlay(&["diff", "a"]).run().succeeds().says("gone is damaged");
    assert!(diff.stdout.contains("+work") && !diff.stdout.contains("altered"));
    for refused in [&["commit", "a", "--force"][..], &["export", "a", "--branch", "b"]] {
        scratch.overlay(refused).run().exits(125).says("altered, f, gone").says("--skip-damaged");
    }
    scratch.attempt(&["--name", "a"], "rm gone; echo more >>altered || true").exits(125);
    scratch.overlay(&["commit", "a", "--skip-damaged", "--force"]).run().succeeds();
    assert_eq!(scratch.sh("echo *; cat f n; tail -1 whole"), "f n whole\n1\nwork\n60000\n");
}

#[test]
fn the_rest_lands_although_a_content_file_is_missing() {
    let scratch = Scratch::new();
    scratch.attempt(&["-k", "--name", "a"], "echo work >n; (echo gone; seq 60000) >gone").succeeds();
    damage_stored(&scratch, "gone\n", "rm $c");
    scratch.overlay(&["commit", "a", "--skip-damaged"]).run().succeeds();
    assert_eq!((scratch.sh("echo *"), damaged(&scratch)), ("n\n".into(), vec!["gone corrupt".into()]));
}

#[test]
fn bytes_that_are_altered_during_the_first_run_are_refused_by_name() {
    // The start of the second step logs the first one's files, and so makes their checksums.
    let alter = "printf X | dd of=$(echo $OVERLAY_RUN_STATE_DIR/*/attempts/a/contents/1) conv=notrunc";
    for (options, status) in [(&[][..], 125), (&["--git-commit", "two"], 121)] {
        let scratch = Scratch::new();
        scratch.sh(REPO);
        let options = [&["--name", "a", "--verify", alter], options].concat();
        scratch.attempt(&options, "echo work >n; seq 60000 >big").exits(status).says(match status {
            125 => "\"big\": its stored bytes",
            _ => "big is damaged",
        });
        scratch.overlay(&["commit", "a", "--skip-damaged"]).run().succeeds();
        assert_eq!(scratch.sh("echo *; git log --format=%s"), "f n\nbase\n");
    }
}

#[test]
fn damage_that_undoes_an_edit_does_not_pass_for_no_edit() {
    let scratch = Scratch::new();
    scratch.sh("(echo old; seq 60000) >f");
    scratch.attempt(&["-k", "--name", "a"], "echo new | dd of=f conv=notrunc").succeeds();
    damage_stored(&scratch, "new\n", "echo old | dd of=$c conv=notrunc");
    scratch.attempt(&["--name", "a"], "echo work >n").exits(125).says("f is damaged");
    assert_eq!(damaged(&scratch), ["f corrupt"]);
}

#[test]
fn a_saved_base_that_is_not_whole_is_never_merged_and_stops_nothing_else() {
    let scratch = Scratch::new();
    scratch.sh("seq 120000 >first; (echo second; seq 120000) >second");
    scratch.attempt(&["-k", "--name", "a"], "sed -i '$a its' first; sed -i -e '1i its' second").succeeds();
    // Both bases are in the pack, one after the other.
    let alter = "at=$(grep -abm1 ^second$ $c | cut -d: -f1); printf 'mine!!' | dd of=$c bs=1 seek=$at conv=notrunc";
    scratch.sh(&format!("c=$(echo $OVERLAY_RUN_STATE_DIR/*/attempts/a/contents/pack.0); {alter}"));
    assert_eq!(damaged(&scratch), [""; 0]);
    assert!(!scratch.overlay(&["diff", "a"]).run().succeeds().stdout.contains("mine"));
    scratch.sh("echo mine >>second");
    scratch.overlay(&["commit", "a", "--merge"]).run().exits(122);
    scratch.overlay(&["commit", "a", "--", "first"]).run().succeeds();
}

#[test]
fn an_attempt_that_fills_the_disk_is_kept() {
    if !needs::root() {
        return;
    }
    let script = r#"$OVERLAY_RUN -k --name a -- sh -c 'echo work >n; head -c 9M /dev/urandom >big' || echo $?
        $OVERLAY_RUN status a | grep -c 'damaged: big'
        mount -o remount,size=16M $OUT/disk
        $OVERLAY_RUN commit --skip-damaged a; echo *"#;
    assert_eq!(on_a_small_disk(script), "125\n1\nn\n");
}

/// Runs `script` with the state directory on a disk of 4 MiB at `$OUT/disk`, and returns its output.
#[track_caller]
fn on_a_small_disk(script: &str) -> String {
    let mount = "mkdir $OUT/disk; mount -t tmpfs -o size=4M small $OUT/disk; export OVERLAY_RUN_STATE_DIR=$OUT/disk/s";
    Scratch::new().command("unshare").args(["-m", "sh", "-ec", &format!("{mount}\n{script}")]).run().succeeds().stdout
}

#[test]
fn a_commit_that_fills_the_disk_needs_no_room_to_abort_although_the_trash_shares_its_files() {
    if !needs::root() {
        return;
    }
    let script = r#"mkdir $OUT/disk/tree; cd $OUT/disk/tree
        $OVERLAY_RUN -k --name a -- sh -c 'seq 400000 >big'
        $OVERLAY_RUN --name a -- sh -c 'touch n; false' || true
        $OVERLAY_RUN commit a 2>&1 | grep -c 'The tree is untouched'
        $OVERLAY_RUN gc --trash >&2; $OVERLAY_RUN commit a; tail -1 big"#;
    assert_eq!(on_a_small_disk(script), "1\n400000\n");
}
