//! `--keep-home`, and the other options that a sandboxed attempt keeps.

use rustix::process::Signal;

use crate::live_exec::Live;
use crate::support::{Run, Scratch, Snapshot, each_user};

const KEEP: &[&str] = &["--keep-home", "--keep", "--name=a"];

#[track_caller]
fn chat_of(scratch: &Scratch, name: &str) -> String {
    scratch.attempt(&["--keep", "--name", name], "cat ~/chat").succeeds().stdout
}

#[test]
fn the_home_goes_with_the_attempt_through_returns_forks_and_the_trash_and_never_lands() {
    each_user(|scratch| {
        scratch.sh("echo real >~/.claude.json; echo mine >~/notes");
        let home = Snapshot::exact(&scratch.home);
        let first =
            "echo 1 >~/chat; ! cat ~/.claude.json; echo own >~/.claude.json; rm ~/notes; seq 99999 >~/big; touch f";
        scratch.attempt(KEEP, first).succeeds();
        scratch.attempt(KEEP, "echo 2 >>~/chat; touch g").succeeds();
        scratch.overlay(&["rollback", "a", "--to", "1"]).run().succeeds();
        scratch.overlay(&["fork", "a", "b"]).run().succeeds();
        scratch.attempt(&["--name=b"], "echo 3 >>~/chat; echo more >>~/big; touch h; false").exits(1);
        assert_eq!([chat_of(scratch, "a"), chat_of(scratch, "b")], ["1\n2\n", "1\n2\n3\n"]);

        scratch.overlay(&["restore", "b", "--as", "c"]).run().succeeds();
        scratch.overlay(&["rollback", "a"]).run().succeeds();
        scratch.overlay(&["restore", "a"]).run().succeeds();
        assert_eq!(chat_of(scratch, "c"), "1\n2\n3\n");
        let last = scratch.attempt(&["--name=a"], "cat ~/.claude.json; tail -n 1 ~/big; ls ~").succeeds();
        assert_eq!(last.stdout, "own\n99999\nbig\nchat\n");
        assert_eq!((scratch.sh("ls"), Snapshot::exact(&scratch.home)), ("f\n".into(), home));
    });
}

#[test]
fn a_live_attempts_home_is_forked_as_it_is_and_outlasts_a_return() {
    each_user(|scratch| {
        let _live = Live::start(scratch, &["--keep-home"]);
        let exec = |script| scratch.overlay(&["exec", "a", "--checkpoint", "--", "sh", "-ec", script]).run().succeeds();
        exec("echo 1 >~/chat");
        exec("echo 2 >>~/chat; touch f");
        scratch.overlay(&["fork", "a", "b"]).run().succeeds();
        scratch.overlay(&["rollback", "a", "--to", "1"]).run().succeeds();
        exec("echo 3 >>~/chat; test ! -e f");
        scratch.overlay(&["stop", "a"]).run().succeeds();
        scratch.overlay(&["restore", "a", "--as", "c"]).run().succeeds();
        assert_eq!(["a", "b", "c"].map(|name| chat_of(scratch, name)), ["1\n2\n3\n", "1\n2\n", "1\n2\n3\n"]);
    });
}

#[test]
fn the_home_survives_a_kill_and_a_rollback_that_changed_nothing_else() {
    each_user(|scratch| {
        let options = [KEEP, &["--write=../out"]].concat();
        let mut running = scratch.builder(&options, "echo killed >~/chat; sleep 1; pause").start();
        scratch.while_paused(&mut running, |running| running.signal(Signal::KILL));
        running.finish();
        assert_eq!(chat_of(scratch, "a"), "killed\n");

        scratch.attempt(&["--keep-home", "--name=b"], "echo failed >~/chat; false").exits(1);
        scratch.overlay(&["restore", "b"]).run().succeeds();
        assert_eq!(chat_of(scratch, "b"), "failed\n");
    });
}

#[test]
fn our_git_commit_does_not_read_the_kept_home() {
    each_user(|scratch| {
        scratch.sh("git init -q");
        let plant = "mkdir ~/hooks; printf '#!/bin/sh\\nexit 1\\n' >~/hooks/pre-commit; chmod +x ~/hooks/pre-commit
            printf '[core]\\nhooksPath = ~/hooks\\n' >~/.gitconfig; touch f; git add f; ! git commit -qm own";
        let mut run = scratch.builder(&["--keep-home", "--git-commit=made"], plant);
        run.env_remove("GIT_CONFIG_GLOBAL").run().succeeds();
        assert_eq!(scratch.sh("git log --format=%s"), "made\n");
    });
}

#[test]
fn a_continued_attempt_keeps_its_options_and_stores_no_value() {
    each_user(|scratch| {
        scratch.sh("mkdir $OUT/data $OUT/sink $OUT/other; echo seen >$OUT/data/x; ln -s data $OUT/link");
        let options =
            ["--read=../out/link", "--write=../out/sink", "--env=TOKEN=s3cr3t", "--add-file=/etc/new/a.conf=text"];
        scratch.attempt(&[KEEP, &options].concat(), "true").succeeds();
        scratch.sh("! grep -r s3cr3t $OVERLAY_RUN_STATE_DIR");
        let script = "cat ../out/link/x /etc/new/a.conf; echo $TOKEN >../out/sink/got";
        assert_eq!(scratch.builder(KEEP, script).env("TOKEN", "now").run().succeeds().stdout, "seen\ntext");
        assert_eq!(scratch.sh("cat $OUT/sink/got; echo other >$OUT/other/x; ln -sfn other $OUT/link"), "now\n");
        scratch.attempt(KEEP, "cat ../out/link/x").exits(1).says("lead elsewhere").says("what is not set: TOKEN");
    });
}

#[test]
fn a_profiles_switches_last_and_what_the_home_has_changed_cannot_be_hidden() {
    each_user(|scratch| {
        scratch.sh("echo secret >~/notes");
        scratch.attempt(&[KEEP, &["-p", "aider"]].concat(), "echo more >>~/notes").succeeds();
        assert_eq!(scratch.attempt(KEEP, "echo $AIDER_ANALYTICS").succeeds().stdout, "false\n");
        let hiding = [KEEP, &["--sandbox", "--hide=../home/notes"]].concat();
        scratch.attempt(&hiding, "cat ~/notes").exits(2).says("the kept attempt has changed it");
    });
}
