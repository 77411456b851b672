//! `diff`: a patch that git takes, and that a terminal can safely show.

use crate::support::{Run, Scratch, each_user};

const TREE: &str = r#"
    git init -q; mkdir -p d/s 'with space'; seq 30 >text; seq 9 >d/s/x; echo y >d/y; echo 1 >'with space/a b'
    printf 'a\0b' >binary; printf '\0' >was-binary; printf 'no newline' >tail; : >empty; ln -s text link; echo 1 >type
    echo 1 >mode; seq 40 >moved; echo 1 >to-dir; printf 'a\r\n' >crlf
"#;

const EDITS: &str = r#"
    sed -i 5s/5/five/ text; mv d e; echo 10 >>e/s/x; echo 2 >'with space/a b'; printf 'a\0c' >binary; rm was-binary empty
    printf ' still' >>tail; ln -sf tail link; ln -sf text type; chmod +x mode; echo 41 >>moved; mv moved there
    rm to-dir; mkdir to-dir; echo 2 >to-dir/f; : >new-empty; seq 500 | gzip -n >new-binary; printf 'b\r\n' >>crlf
    echo odd >"$(printf 'tab\t"quote\377')"; git add text
"#;

#[test]
fn git_apply_of_the_patch_gives_what_a_plain_run_gives() {
    each_user(|scratch| {
        let plain = Scratch::new();
        plain.sh(&format!("{TREE}{EDITS}"));
        scratch.sh(TREE);
        scratch.attempt(&["--keep"], EDITS).succeeds();
        scratch.sh("\"$OVERLAY_RUN\" diff >$OUT/patch; git apply --whitespace=nowarn $OUT/patch");
        scratch.snapshot().without(".git").assert_same(&plain.snapshot().without(".git"));
        scratch
            .sh("grep -qx 'rename to e/y' $OUT/patch; git apply -R --whitespace=nowarn $OUT/patch; test -f was-binary");
    });
}

#[test]
fn the_patch_is_against_the_base_even_after_an_outside_edit() {
    let scratch = Scratch::new();
    scratch.sh("echo old >f; echo old >g");
    scratch.attempt(&["--keep"], "echo ours >f; echo ours >g").succeeds();
    scratch.sh("echo theirs >f");
    let patch = scratch.overlay(&["diff", "--", "f"]).run().succeeds().stdout;
    assert!(patch.ends_with("--- a/f\n+++ b/f\n@@ -1 +1 @@\n-old\n+ours\n"), "{patch}");
}

#[test]
fn stat_counts_lines() {
    let scratch = Scratch::new();
    scratch.sh("seq 3 >f; echo 1 >a");
    scratch.attempt(&["--keep"], "seq 2 5 >f; printf '\\0' >bin; mv a b").succeeds();
    assert_eq!(
        scratch.overlay(&["diff", "--stat"]).run().succeeds().stdout,
        " a => b  | 0\n bin     | Bin\n f       | 3    ++-\n 3 files changed, 2 insertions(+), 1 deletion(-)\n"
    );
}

#[test]
fn a_coloured_patch_cannot_drive_the_terminal() {
    let scratch = Scratch::new();
    scratch.attempt(&["--keep"], r"printf 'a\033[2Jb\n' >f").succeeds();
    let shown = scratch.overlay(&["diff"]).env("CLICOLOR_FORCE", "1").run().succeeds().stdout;
    assert!(shown.ends_with("\x1b[32m+a\\u{1b}[2Jb\x1b[0m\n"), "{shown:?}");
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let scratch = Scratch::new();
    scratch.attempt(&["--keep"], "seq 99999 >f").succeeds();
    assert_eq!(
        scratch.sh("{ \"$OVERLAY_RUN\" diff 2>$OUT/said; echo $? >>$OUT/said; } | head -n1 >/dev/null; cat $OUT/said"),
        "0\n"
    );
}
