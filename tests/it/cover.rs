//! `--cover`: roots besides the tree.

use crate::live_exec::Live;
use crate::review::{names, verb};
use crate::support::{Run, Snapshot, each_user};

const SIBLING: &str =
    "git init -q $OUT/lib; cd $OUT/lib; echo 1 | tee tracked >draft; git add tracked; git commit -qm base";
const EDIT: &str =
    "touch f; cd ../out/lib; echo 2 >tracked; rm draft; touch .git/hooks/planted; git commit -qam second";

#[test]
fn a_covered_repository_is_rolled_back_committed_and_undone_with_the_tree() {
    each_user(|scratch| {
        scratch.sh(SIBLING);
        let (lib, state) =
            (scratch.out.join("lib"), "ls; cd $OUT/lib; ls . .git/hooks/p*d 2>/dev/null; git log --format=%s");
        let before = Snapshot::exact(&lib);
        scratch.attempt(&["--cover=../out/lib"], &format!("{EDIT}; false")).exits(1);
        let listed = ["draft untracked-existing", "tracked tracked"].map(|line| format!("{}/{line}", lib.display()));
        assert_eq!(scratch.changes(&["path", "disposition"]), [&listed[0], &listed[1], "f new"]);
        assert_eq!(Snapshot::exact(&lib), before);

        scratch.attempt(&["--cover=../out/lib", "--sandbox"], EDIT).succeeds().says("held back");
        let state = || scratch.command("sh").args(["-c", state]).run().stdout;
        assert_eq!(state(), "f\n.:\ntracked\nsecond\nbase\n");
        verb(scratch, "undo").succeeds();
        assert_eq!(state(), ".:\ndraft\ntracked\nbase\n");
    });
}

#[test]
fn a_kept_attempt_goes_on_covering_and_its_paths_can_be_reviewed() {
    each_user(|scratch| {
        scratch.sh(SIBLING);
        scratch.attempt(&["--keep", "--name=a"], "touch f").succeeds();
        drop(Live::start(scratch, &["--cover=../out/lib"]));
        scratch.attempt(&["--keep", "--name=a"], "cd ../out/lib; echo 2 | tee tracked draft >new").succeeds();
        assert_eq!(names(scratch, ""), "f");
        assert!(verb(scratch, "diff -- ../out/lib/tracked").succeeds().stdout.contains("+++ b/tracked\n"));
        scratch.sh("echo mine >$OUT/lib/draft");
        verb(scratch, "commit").exits(122).says("lib/draft");
        verb(scratch, "rollback -- ../out/lib/draft").succeeds();
        verb(scratch, "commit -- '../out/lib/n*'").succeeds();
        assert_eq!(
            scratch.sh("ls; cat $OUT/lib/*; $OVERLAY_RUN commit; ls; cat $OUT/lib/tracked"),
            "mine\n2\n1\nf\n2\n"
        );
    });
}

#[test]
fn what_cannot_be_covered_is_refused_before_anything_runs() {
    each_user(|scratch| {
        scratch.sh("mkdir inside; printf '[profile.p]\\ncover = \"..\"\\n' >.overlay-run.toml");
        for (options, why) in [
            (&["--cover=../missing"][..], "mkdir -p"),
            (&["--cover=.."], "it holds"),
            (&["--cover=../bin/pause"], "not a directory"),
            (&["--cover=../out", "--elsewhere"], "--elsewhere"),
            (&["-p", "p"], "a tree's profile cannot set `cover`"),
        ] {
            scratch.attempt(options, "touch f").exits(2).says(why);
        }
        scratch.attempt(&["--cover=inside", "--cover=../out", "--cover=../out/."], "test ! -e f").succeeds();
    });
}

#[test]
fn a_rollback_warns_of_a_build_directory_that_is_not_covered() {
    each_user(|scratch| {
        let warns = |mut command: std::process::Command| {
            command.env("CARGO_TARGET_DIR", &scratch.home).run().stderr.contains("may now hold the discarded build")
        };
        assert!(warns(scratch.builder(&[], "touch f; false")));
        assert!(!warns(scratch.builder(&["--cover=../home"], "touch f; false")));
        assert!(!warns(scratch.builder(&["--keep"], "touch f")) && warns(scratch.overlay(&["rollback"])));
    });
}

#[test]
fn changes_to_a_covered_repositorys_own_files_are_named() {
    each_user(|scratch| {
        scratch.sh(SIBLING);
        let run = |script| scratch.attempt(&["--dry-run", "--cover=../out/lib"], script).succeeds();
        run("rm -rf ../out/lib/.git").says("removed, moved or replaced").says("lib/.git");
        run("git -C ../out/lib branch side").says("in the repository of").says("refs/heads/side");
    });
}

#[test]
fn a_covered_directory_that_was_removed_stops_only_its_own_changes() {
    each_user(|scratch| {
        let keep = |script| {
            scratch.sh("mkdir $OUT/build");
            scratch.attempt(&["--keep", "--name=a", "--cover=../out/build"], script).succeeds();
            scratch.sh("rmdir $OUT/build");
        };
        keep("touch f");
        scratch.attempt(&["--name=a"], "test -e f").succeeds();
        keep("touch g ../out/build/app");
        verb(scratch, "commit").exits(125).says("mkdir");
        verb(scratch, "commit --verify 'test -e g' -- g").succeeds();
        assert_eq!(scratch.sh("mkdir $OUT/build; $OVERLAY_RUN commit --force; ls $OUT/build"), "app\n");
        scratch.attempt(&["--cover=../out/build"], "rm f; touch ../out/build/lib").succeeds();
        assert_eq!(scratch.sh("rm -r $OUT/build; $OVERLAY_RUN undo -- f; ls"), "f\ng\n");
    });
}
