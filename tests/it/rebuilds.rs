//! A file whose bytes change late must look newer than what was built from the bytes that it replaces.

use crate::support::{Run, Scratch, each_user, needs};

/// Sets up `build SOURCE OUTPUT`, which copies as make would and says so, and `tick`, which waits for the clock.
fn set_up(scratch: &Scratch, script: &str) {
    scratch.sh(r#"cd $OUT/../bin
        echo 'touch $OUT/t0 $OUT/t1; until test $OUT/t1 -nt $OUT/t0; do touch $OUT/t1; done' >tick
        echo 'if ! test -e $2 || test $1 -nt $2; then tick; cp $1 $2; echo built; fi' >build
        sed -i '1i #!/bin/sh' tick build; chmod +x tick build"#);
    scratch.sh(&format!("{script}; tick"));
}

fn verb(scratch: &Scratch, args: &[&str]) {
    scratch.overlay(args).run().succeeds();
}

#[test]
fn undo_and_redo_are_noticed_however_the_bytes_were_replaced() {
    each_user(|scratch| {
        set_up(scratch, "mkdir d; echo old >d/f");
        let edits = ["echo new >d/f", "mv d/f g; echo new >d/f", "mv d e; mkdir d; echo new >d/f"];
        for edit in edits {
            scratch.attempt(&[], edit).succeeds();
            scratch.sh("build d/f $OUT/o");
            for expected in ["built\nold\n", "built\nnew\n", "built\nold\n"] {
                verb(scratch, &["undo"]);
                assert_eq!(scratch.sh("build d/f $OUT/o; cat $OUT/o; tick"), expected, "{edit}");
            }
        }
    });
}

#[test]
fn undo_keeps_the_order_of_what_comes_back_and_leaves_a_stale_output_stale() {
    each_user(|scratch| {
        set_up(scratch, "git init -q; echo '*.o' >.gitignore; echo 1 >a; echo 1 >b; git add .; build b b.o");
        scratch.sh("tick; echo 2 >b; build a a.o");
        scratch.attempt(&[], "tick; echo 2 >a; build a a.o; build b b.o").succeeds();
        verb(scratch, &["undo"]);
        assert_eq!(scratch.sh("build a a.o; cat a.o; build b b.o; cat b.o"), "1\nbuilt\n2\n");
    });
}

#[test]
fn large_and_renamed_files_are_undone_one_commit_beneath_another() {
    each_user(|scratch| {
        scratch.sh("echo 0 >big; echo 0 >a");
        scratch.attempt(&[], "head -c 2000000 /dev/zero >big; mv a b").succeeds();
        scratch.attempt(&[], "echo more >>big; mv b c").succeeds();
        for id in ["@2", "@3", "@2", "@1"] {
            verb(scratch, &["undo", id]);
        }
        assert_eq!(scratch.sh("ls; cat big"), "a\nbig\n0\n");
    });
}

#[test]
fn python_does_not_run_the_bytecode_of_an_undone_edit() {
    if !needs::tool("python3") {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh("echo 'print(1)' >m.py; touch -d @1000 m.py");
    scratch.attempt(&[], "echo 'print(2)' >m.py").succeeds();
    assert_eq!(scratch.sh("python3 -c 'import m'; $OVERLAY_RUN undo; python3 -c 'import m'"), "2\n1\n");
}

#[test]
fn a_kept_attempt_lands_newer_than_a_build_made_meanwhile_with_its_own_build_still_fresh() {
    each_user(|scratch| {
        set_up(scratch, "echo 1 >f; echo 1 >g; echo 2 >h; echo 1 >stamped");
        let script = "echo 2 >f; mv h g; build f o; echo 2 >stamped; touch -d @1000 stamped; cp -p stamped copy";
        scratch.attempt(&["--keep", "--name", "k"], script).succeeds();
        scratch.sh("build f $OUT/f; build g $OUT/g");
        verb(scratch, &["commit", "k"]);
        assert_eq!(scratch.sh("build f $OUT/f; build g $OUT/g; build f o"), "built\nbuilt\n");
        assert_eq!(scratch.sh("test o -nt f; stat -c %Y stamped copy"), "1000\n1000\n");
    });
}

#[test]
fn each_part_of_a_kept_attempt_is_noticed_when_it_lands() {
    each_user(|scratch| {
        set_up(scratch, "echo 1 >f; echo 1 >g");
        scratch.attempt(&["--keep", "--name", "k"], "echo 2 >f; echo 2 >g").succeeds();
        for (name, args) in [("f", &["commit", "k", "--", "f"][..]), ("g", &["commit", "--merge", "k"])] {
            scratch.sh(&format!("build {name} $OUT/{name}"));
            verb(scratch, args);
            assert_eq!(scratch.sh(&format!("build {name} $OUT/{name}; cat $OUT/{name}")), "built\n2\n");
        }
    });
}

#[test]
fn a_kept_output_does_not_overtake_a_source_that_was_edited_since() {
    each_user(|scratch| {
        set_up(scratch, "echo 1 >f; echo 1 >g");
        scratch.attempt(&["--keep", "--name", "k"], "echo 2 >f; build g o").succeeds();
        scratch.sh("tick; echo 2 >g");
        verb(scratch, &["commit", "k"]);
        assert_eq!(scratch.sh("build g o; cat o"), "built\n2\n");
    });
}

#[test]
fn a_run_keeps_its_times_unless_the_old_bytes_were_read_outside_meanwhile() {
    each_user(|scratch| {
        set_up(scratch, "echo 1 >f");
        scratch.attempt(&[], "sleep 0.05; sed -i s/1/2/ f; build f $OUT/inside").succeeds();
        assert_eq!(scratch.sh("build f $OUT/inside"), "");
        for edit in ["echo 3 >f", "sed -i s/3/4/ f"] {
            let script = format!("sleep 0.05; {edit}; pause");
            scratch.attempt_with_outside(&[], &script, "rm -f $OUT/o; build f $OUT/o").succeeds();
            assert_eq!(scratch.sh("build f $OUT/o; cmp f $OUT/o"), "built\n", "{edit}");
        }
    });
}

#[test]
fn looking_at_the_changes_between_steps_does_not_count_as_a_read_outside() {
    each_user(|scratch| {
        set_up(scratch, "echo 1 >f");
        let options = ["--protect", "other", "--verify", "build f $OUT/inside"];
        scratch.attempt(&options, "sleep 0.05; echo 2 >f").succeeds();
        assert_eq!(scratch.sh("build f $OUT/inside"), "");
    });
}

#[test]
fn every_later_try_notices_what_a_discarded_one_built() {
    each_user(|scratch| {
        set_up(scratch, "mkdir d; echo old >d/f");
        for edit in ["echo new >d/f", "sed -i s/old/new/ d/f", "mv d e; mkdir d; echo new >d/f"] {
            let script = format!(
                "case $OVERLAY_RUN_TRY in 1) {edit}; rm -f $OUT/o; build d/f $OUT/o >/dev/null; exit 1;; 2) exit 1;; esac
                build d/f $OUT/o; cat $OUT/o"
            );
            assert_eq!(scratch.attempt(&["--retries", "2"], &script).succeeds().stdout, "built\nold\n", "{edit}");
            assert_eq!(scratch.changes(&["path"]), [""; 0]);
        }
    });
}

#[test]
fn what_a_rolled_back_fixer_built_is_built_again() {
    each_user(|scratch| {
        set_up(scratch, "echo 1 >f");
        let dies = "tick; echo fixer >f; build f $OUT/o; kill -9 $$";
        let options = ["--verify", "build f $OUT/o; test -e done", "--fix", dies, "--fix", "touch done"];
        scratch.attempt(&options, "echo builder >f").succeeds();
        assert_eq!(scratch.sh("cat $OUT/o"), "builder\n");
    });
}

#[test]
fn an_output_that_the_scorer_rebuilt_is_stale_again_afterwards() {
    each_user(|scratch| {
        set_up(scratch, "echo 1 >f; build f o; tick; echo 2 >f");
        let outcome = scratch.attempt(&["--score", "build f o >/dev/null; echo 0"], "build f o; cat o").succeeds();
        assert!(outcome.stdout.contains("built\n2\n"), "{outcome}");
    });
}

#[test]
fn a_return_to_an_earlier_run_is_noticed_by_the_next() {
    each_user(|scratch| {
        set_up(scratch, "echo 0 >f; echo 0 >g; echo 0 >h");
        let (keep, build) = (["--keep", "--name", "k"], "for x in f g h; do build $x $OUT/$x; done");
        scratch.attempt(&keep, "echo 1 >f; echo 1 >h").succeeds();
        scratch.attempt(&keep, &format!("echo 2 >f; echo 2 >g; {build}")).succeeds();
        verb(scratch, &["rollback", "--to", "1", "k"]);
        let next = scratch.attempt(&keep, &format!("{build}; cat $OUT/f $OUT/g")).succeeds();
        assert_eq!(next.stdout, "built\nbuilt\n1\n0\n");
    });
}
