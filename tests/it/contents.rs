//! Stored contents: how much room they take, how they land, and what happens when they are damaged.

use crate::support::{Run, Scratch, each_user};

fn keep(scratch: &Scratch, script: &str) {
    scratch.attempt(&["--keep", "--name", "a"], script).succeeds();
}

/// A shell word for the content files of the attempt.
const CONTENTS: &str = "\"$OVERLAY_RUN_STATE_DIR\"/*/attempts/a/contents/*";

fn kib(scratch: &Scratch, files: &str) -> u64 {
    scratch.sh(&format!("du -kcs {files} | tail -1 | cut -f1")).trim().parse().unwrap()
}

#[test]
fn runs_share_the_ranges_that_they_leave_unchanged() {
    let scratch = Scratch::new();
    let edits = "
        echo line >>log; echo line >>notes
        printf x | dd of=table bs=1 seek=$(wc -c <notes) conv=notrunc status=none
        sed -i \"$(wc -l <notes)i line\" source; sed 1d source >\"$OUT/rest\"; cat \"$OUT/rest\" >rewritten";
    scratch.sh("head -c 2M /dev/urandom | tee log >table; seq 9000 >notes; seq 80000 >source; cp -r . \"$OUT/plain\"");
    keep(&scratch, edits);
    let first = kib(&scratch, "\"$OVERLAY_RUN_STATE_DIR\"/*/attempts/a/contents");
    (1..8).for_each(|_| keep(&scratch, edits));
    let grown = kib(&scratch, CONTENTS).saturating_sub(first);
    assert!(grown <= 16, "{grown} KiB");

    scratch.overlay(&["rollback", "--to", "5", "a"]).run().succeeds();
    keep(&scratch, edits);
    scratch.overlay(&["commit", "a"]).run().succeeds();
    scratch.sh(&format!("cd \"$OUT/plain\"; for run in $(seq 6); do {edits}; done; diff -r . \"$TREE\""));
}

#[test]
fn a_run_that_was_rolled_back_gives_back_its_room_and_its_share_of_the_limit() {
    let scratch = Scratch::new();
    keep(&scratch, "seq 60000 | tee log >table; seq 9000 >small");
    let runaway = "head -c 400k /dev/urandom | dd of=table conv=notrunc; head -c 9M /dev/urandom >>log";
    scratch.attempt(&["--name", "a", "--max-size", "5M"], runaway).exits(121);
    assert!(kib(&scratch, CONTENTS) < 1200);
    scratch.attempt(&["--name", "a", "--max-size", "5M"], "seq 60001 400000 >>log").succeeds();
    scratch.sh("seq 400000 | cmp - log; seq 60000 | cmp - table");
}

#[test]
fn a_file_lands_that_is_spread_over_more_content_files_than_a_reader_holds_open() {
    let scratch = Scratch::new();
    keep(&scratch, "seq 60000 >log");
    // No run writes to a pack that has another link, as it has once the trash shares it.
    let runs = format!(
        r#"mkdir "$OUT/other"
        for run in $(seq 60001 60020); do
            ln -f {CONTENTS} "$OUT/other"; "$OVERLAY_RUN" -qk --name a -- sh -c "echo $run >>log"
        done"#
    );
    assert_eq!(scratch.sh(&format!("{runs}; ls {CONTENTS} | wc -l")), "21\n");
    scratch.overlay(&["commit", "a"]).run().succeeds();
    scratch.sh("seq 60020 | cmp - log");
}

#[test]
fn a_large_file_lands_without_a_copy_and_holes_stay_holes() {
    each_user(|scratch| {
        keep(scratch, "seq 100000 >large; echo start >sparse; truncate -s 1G sparse");
        let inodes = scratch.sh(&format!("stat -c %i {CONTENTS}"));
        keep(scratch, "echo more >>large; echo START | dd of=sparse conv=notrunc status=none; echo end >>sparse");
        scratch.overlay(&["commit", "a"]).run().succeeds();
        assert!(inodes.contains(&scratch.sh("stat -c %i large")));
        assert_eq!(scratch.sh("tail -2 large; head -1 sparse; tail -c 4 sparse"), "100000\nmore\nSTART\nend\n");
        assert!(kib(scratch, "sparse") < 100);
    });
}

#[test]
fn a_content_file_with_another_link_is_neither_modified_nor_linked_into_the_tree() {
    let scratch = Scratch::new();
    keep(&scratch, "seq 100000 | tee edited >untouched; seq 9000 >small");
    let sums = scratch.sh(&format!("mkdir \"$OUT/other\"; ln {CONTENTS} \"$OUT/other\"; cksum \"$OUT\"/other/*"));
    keep(&scratch, "echo more | tee -a edited >>small");
    scratch.overlay(&["commit", "a"]).run().succeeds();
    assert_eq!(scratch.sh("tail -qn1 edited untouched small; echo | tee -a *"), "more\n100000\nmore\n\n");
    assert_eq!(scratch.sh("cksum \"$OUT\"/other/*"), sums);
}

#[test]
fn damaged_bytes_neither_land_nor_are_read() {
    let alter = "printf '?' | dd of=$file bs=1 seek=20000 conv=notrunc status=none";
    for (lines, harm) in [(9000, alter), (200_000, alter), (200_000, "truncate -s 1000 $file"), (9000, "rm $file")] {
        let scratch = Scratch::new();
        keep(&scratch, &format!("seq {lines} >f"));
        scratch.sh(&format!("for file in {CONTENTS}; do {harm}; done"));
        for verb in [&["commit", "a"][..], &["commit", "--force", "a"]] {
            scratch.overlay(verb).run();
            assert_eq!(scratch.sh("ls"), "", "{verb:?} after {harm}");
        }
        scratch.attempt(&["--keep", "--name", "a"], "cat f >\"$OUT/read\" || true");
        assert_eq!(scratch.sh("cat \"$OUT/read\""), "");
        scratch.attempt(&["--name", "a"], "echo again >f").succeeds();
        assert_eq!(scratch.read("f"), "again\n");
    }
}

#[test]
fn an_undo_refuses_a_replaced_file_that_was_truncated() {
    let scratch = Scratch::new();
    scratch.sh("seq 50000 >f");
    scratch.attempt(&[], "echo new >f").succeeds();
    scratch.sh("find \"$OVERLAY_RUN_STATE_DIR\"/*/commits -type f -size +200k -exec truncate -s 9 {} +");
    let undo = scratch.overlay(&["undo"]).run().says("truncated");
    assert!(!undo.status.success());
    assert_eq!(scratch.read("f"), "new\n");
}
