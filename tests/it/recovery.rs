//! Damaged undo records, and what `git clean` can do to an interrupted commit.

use crate::support::{Run, Scratch, each_user};

#[test]
fn a_damaged_record_blocks_only_itself() {
    each_user(|scratch| {
        scratch.sh(r#"for n in 1 2 3 4; do "$OVERLAY_RUN" -- touch $n; done
            cd "$OVERLAY_RUN_STATE_DIR"/*/commits; : >1/info; rm 3/*  2>/dev/null || :; echo junk | tee 4/info >4/landed"#);
        assert_eq!(scratch.json(&["log", "--json"]).as_array().unwrap().len(), 4);
        // It must not pass over the last commit and undo an older one.
        scratch.overlay(&["undo"]).run().says("is damaged");
        scratch.overlay(&["undo", "@3"]).run().says("is damaged");
        let seen = scratch.sh(r#"o=$OVERLAY_RUN; $o undo @2; $o undo @1; $o -- touch 5; $o gc --count 1; echo *"#);
        assert_eq!(seen, "3 4 5\n");
    });
}

/// Kills a commit, whose state is on another mount, once it has replaced the first of many files.
fn interrupt_then(scratch: &Scratch, set_up: &str, after: &str) -> String {
    let state = tempfile::TempDir::new_in("/dev/shm").unwrap();
    let script = format!(
        r#"{set_up}; mkdir m; for n in $(seq 1000 2999); do echo old >m/$n; done; git add m
        until test -e "$OVERLAY_RUN_STATE_DIR"/*/commits/pending/journal; do
            "$OVERLAY_RUN" undo || :
            "$OVERLAY_RUN" -k --name a -- sh -c 'for f in m/*; do echo new >$f; done'
            "$OVERLAY_RUN" commit a &
            while kill -0 $! && read -r text <m/1000 && test $text = old; do :; done
            kill -9 $! || :; wait
        done
        {after}; "$OVERLAY_RUN" recover 2>&1; sort -u m/*"#
    );
    let mut command = scratch.command("bash");
    command.args(["-ec", &script]).env("OVERLAY_RUN_STATE_DIR", state.path());
    command.start().patience(std::time::Duration::from_secs(300)).finish().succeeds().stdout
}

#[test]
fn no_git_clean_takes_the_staging_folder_of_a_repository() {
    let said = interrupt_then(&Scratch::new(), "git init -q", "git clean -qffdx");
    assert!(said.ends_with("nothing is lost.\nold\n"), "{said}");
}

#[test]
fn recovery_makes_a_staging_folder_again_that_git_clean_took() {
    let set_up = r#"git init -q --separate-git-dir "$OUT/git""#;
    let said = interrupt_then(&Scratch::new(), set_up, "git clean -qfd; test -d .overlay-run-*; git clean -qfdx");
    assert!(said.ends_with("nothing is lost.\nold\n"), "{said}");
}

#[test]
fn recovery_says_so_if_displaced_files_are_gone() {
    let remove = r#"rm -r .git/.overlay-run-* "$OVERLAY_RUN_STATE_DIR"/*/commits/pending/copies"#;
    let said = interrupt_then(&Scratch::new(), "git init -q", remove);
    assert!(said.contains("Missing, so not put back") && !said.contains("nothing is lost"), "{said}");
}
