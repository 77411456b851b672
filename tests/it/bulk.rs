//! Attempts large enough for what is done ahead, behind and in bulk, which must change no result.

use crate::support::{Run, Scratch, each_user};

/// 600 files of 4 KiB in 150 directories: more bases than are kept in memory.
const MANY: &str = r#"
    for dir in $(seq 150); do
        mkdir -p d/$dir
        for file in a b c d; do seq -f "$dir$file %060g" 64 >d/$dir/$file; done
    done
"#;

#[test]
fn many_files_written_again_and_again_land_as_in_a_plain_run_and_are_undone() {
    let edits = r#"
        sed -i '1i first' d/*/a d/*/b; for file in d/*/c; do echo more >>$file; done; rm d/*/d
        sleep 0.1
        for file in d/*/a; do echo again >>$file; ln $file $file.link; done; truncate -s 10 d/*/b
    "#;
    let plain = Scratch::new();
    plain.sh(&format!("{MANY}{edits}"));
    each_user(|scratch| {
        scratch.sh(MANY);
        let before = scratch.snapshot();
        scratch.attempt(&[], edits).succeeds();
        scratch.snapshot().assert_same(&plain.snapshot());
        scratch.overlay(&["undo"]).run().succeeds();
        scratch.snapshot().assert_same(&before);
    });
}

#[test]
fn the_bases_of_many_files_serve_for_a_merge_after_the_attempt_is_continued() {
    each_user(|scratch| {
        scratch.sh(MANY);
        scratch.attempt(&["--keep", "--name=many"], "sed -i '1i first' d/*/a d/*/b d/*/c").succeeds();
        scratch.attempt(&["--keep", "--name=many"], "sed -i '1i first' d/*/d").succeeds();
        scratch.sh("for file in d/*/*; do echo last >>$file; done");
        scratch.overlay(&["commit"]).run().exits(122);
        scratch.overlay(&["commit", "--merge"]).run().succeeds();
        assert_eq!(scratch.sh("cat d/*/* | grep -cx -e first -e last; cat d/*/* | wc -l"), "1200\n39600\n");
    });
}

#[test]
fn a_walk_by_name_sees_the_attempts_changes_and_later_edits_outside() {
    let walk = r#"seq 150 | sort | sed 's,.*,d/&/a d/&/b d/&/c d/&/d,' | xargs stat -c '%n %s' 2>/dev/null || true"#;
    let (inside, outside) = ("rm d/77/b; mv d/9 d/moved; mv d/10 d/9; echo >>d/120/c", "rm d/99/a; echo >d/98/b");
    let plain = Scratch::new();
    let expected = plain.sh(&format!("{MANY}{inside}; {walk}; {outside}; {walk}"));
    each_user(|scratch| {
        scratch.sh(MANY);
        let script =
            format!("{inside}; {walk}; pause; while [ -e d/99/a ] || [ $(wc -c <d/98/b) != 1 ]; do :; done; {walk}");
        assert_eq!(scratch.attempt_with_outside(&["--dry-run"], &script, outside).succeeds().stdout, expected);
    });
}
