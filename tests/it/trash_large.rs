//! A run with many changes goes to the trash just as it was logged, and is ended when it is first read.

use std::os::unix::fs::PermissionsExt;

use crate::support::{Run, Scratch, each_user, needs};
use crate::trash::{entries, typed};

/// The room that these take varies, up to a block each: the log holds a small file itself if it is flushed in time.
const MANY_FILES: &str = "mkdir -p many; for n in $(seq 300); do echo $n >many/$n; done";

/// Rolls back `script` and many new files, with nothing to print.
#[track_caller]
fn discard(scratch: &Scratch, options: &[&str], script: &str) {
    let script = format!("{script}; {MANY_FILES}; exit 3");
    scratch.overlay(&[&["-q"], options, &["--", "sh", "-ec", &script]].concat()).run().exits(3);
}

/// How many of the trash's entries have not been read yet. Only those still have a copy of the index.
fn unread(scratch: &Scratch) -> String {
    typed(scratch, "find $OVERLAY_RUN_STATE_DIR/*/trash -name index | wc -l")
}

#[test]
fn it_is_restored_with_the_labels_conflicts_and_sandbox_that_it_had() {
    each_user(|scratch| {
        scratch.sh("git init -q; echo old | tee file draft; echo secret >hidden; git add file; git commit -qm base");
        let before = scratch.exact_snapshot();
        let script = "echo ours | tee file draft; seq 100000 >large; : >tool; chmod u+s tool; : >~/junk";
        discard(scratch, &["--name", "a", "--sandbox", "--hide", "hidden"], script);
        discard(scratch, &["--name", "b"], "git commit -qm ours --allow-empty");
        assert_eq!((unread(scratch), scratch.exact_snapshot()), ("2".into(), before));
        assert_eq!(
            typed(scratch, "ls $OVERLAY_RUN_STATE_DIR/*/trash/*-a/scratch; overlay-run list --json"),
            "index []"
        );

        scratch.sh("echo theirs >file; git add draft; git commit -qm theirs");
        let shown = scratch.json(&["show", "a", "--json"]);
        assert_eq!([&shown["reason"], &shown["steps"][0]["id"]], ["builder_failed", "builder"]);
        assert_eq!(
            [&shown["changes"][0]["path"], &shown["changes"][0]["disposition"]],
            ["draft", "untracked-existing"]
        );
        assert_eq!((shown["steps"].as_array().unwrap().len(), unread(scratch)), (1, "1".into()));

        typed(scratch, "overlay-run restore a; overlay-run restore b");
        scratch.attempt(&["-k", "--name", "a"], "test ! -e hidden").succeeds();
        scratch.overlay(&["commit", "a"]).run().exits(122).says("conflict: file");
        scratch.overlay(&["commit", "b"]).run().exits(122).says("refs/heads/main");
        let landed = "overlay-run commit --force a; cat file many/300; tail -n 1 large; ls many | wc -l";
        assert_eq!(typed(scratch, landed), "ours 300 100000 300");
        assert_eq!(scratch.tree.join("tool").metadata().unwrap().permissions().mode() & 0o4000, 0);
    });
}

#[test]
fn readers_at_once_all_get_its_changes() {
    let scratch = Scratch::new();
    discard(&scratch, &["--name", "a"], ":");
    let readers = "for n in 1 2 3; do overlay-run diff a | grep -c '^diff' & done; wait";
    assert_eq!(typed(&scratch, readers), "300 300 300");
    discard(&scratch, &["--name", "a"], ": >extra");
    let listed = entries(&scratch, &["log", "--all"], &["ref", "reason", "changes"]);
    assert_eq!(listed, ["a~1 builder_failed 302", "a~2 builder_failed 301"]);
}

#[test]
fn retention_takes_its_ignored_directories_first() {
    let scratch = Scratch::new();
    scratch.sh("git init -q; echo many >.gitignore");
    discard(&scratch, &["--name", "a"], "echo kept >draft; mkdir many; seq 200000 >many/large");
    scratch.attempt(&["--name", "b"], ": >other; false").exits(1);
    let script = "overlay-run -q gc --trash-size 500KiB >/dev/null; overlay-run restore a; overlay-run commit a; ls";
    assert_eq!(typed(&scratch, script), "draft");
}

#[test]
fn the_summary_of_a_huge_rollback_says_where_the_list_is() {
    let scratch = Scratch::new();
    let script = "seq 20001 | xargs touch; false";
    let ended = scratch.overlay(&["--name", "a", "--", "sh", "-c", script]).run().exits(1);
    ended.says("`overlay-run show a` lists them").says("`overlay-run restore a` brings it back");
}

#[test]
fn retention_spares_a_directory_that_was_ignored_only_later() {
    let scratch = Scratch::new();
    scratch.sh("git init -q; echo target >.gitignore");
    discard(&scratch, &["--name", "a"], "mkdir target; seq 500000 >target/output");
    scratch.sh("echo many >>.gitignore");
    scratch.attempt(&["--name", "b"], ": >other; false").exits(1);
    let script = "overlay-run -q gc --trash-size 2MiB >/dev/null; overlay-run restore a; overlay-run commit a; ls";
    assert_eq!(typed(&scratch, script), "many");
}

#[test]
fn retention_goes_by_its_real_size() {
    let scratch = Scratch::new();
    discard(&scratch, &["--name", "a"], "truncate -s 1G sparse");
    scratch.attempt(&["--name", "b"], ": >other; false").exits(1);
    let script = "overlay-run -q gc --trash-size 4MiB >/dev/null; overlay-run restore a; overlay-run commit a; ls";
    assert_eq!(typed(&scratch, script), "many sparse");
}

#[test]
fn a_run_that_touched_many_files_and_changed_none_is_passed_over() {
    let scratch = Scratch::new();
    scratch.sh(MANY_FILES);
    scratch.attempt(&["--name", "a"], "echo precious >draft; false").exits(1);
    scratch.overlay(&["-q", "--name", "a", "--", "sh", "-c", "chmod +x many/*; chmod -x many/*; false"]).run().exits(1);
    assert_eq!(typed(&scratch, "overlay-run restore a; overlay-run commit a; cat draft"), "precious");
}

#[test]
fn a_reader_that_is_killed_at_any_write_loses_nothing() {
    if !needs::tool("strace") {
        return;
    }
    for write in 1..=4 {
        let scratch = Scratch::new();
        let options = ["-q", "--name", "a", "--verify", "false", "--fix", "kill -9 $$", "--", "sh", "-c", MANY_FILES];
        scratch.overlay(&options).run().exits(121);
        let inject = format!("-e trace=pwrite64,unlink -e inject=pwrite64,unlink:signal=KILL:when={write}");
        typed(&scratch, &format!("strace -f -o /dev/null {inject} overlay-run show a >/dev/null || :"));
        let shown = scratch.json(&["show", "a", "--json"]);
        assert_eq!(shown["changes"].as_array().unwrap().len(), 301, "{write}");
        assert!(shown["warnings"][0].as_str().unwrap().contains("fix:1 was rolled back"), "{write}");
    }
}

#[test]
fn a_full_disk_costs_neither_the_run_nor_the_reading_of_it() {
    if !needs::root() {
        return;
    }
    let scratch = Scratch::new();
    let entry = r#"{ print "100644 e69de29bb2d1d6434b8b29ae775ad8c2e48c5391\tlong/name/of/a/file/" $0 }"#;
    let script = format!(
        "mount -t tmpfs -o size=1m tmpfs $OUT; export OVERLAY_RUN_STATE_DIR=$OUT/state; git init -q
        discard() {{ overlay-run -q --name $1 -- sh -c 'seq 300 | xargs touch; false' || :; }}
        discard small; cat /dev/zero >$OUT/filler 2>/dev/null || :
        overlay-run status small --json | grep -c added; rm $OUT/filler
        seq 30000 | awk '{entry}' | git update-index --add --index-info
        discard large; overlay-run restore large; overlay-run status large --json | grep -c added"
    );
    std::fs::write(scratch.home.join("script"), script).unwrap();
    assert_eq!(typed(&scratch, "unshare --mount sh -e ~/script"), "300 300");
}
