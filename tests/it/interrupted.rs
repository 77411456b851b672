//! Runs whose process is killed, or whose terminal closes: what is left, and that it behaves as if it had been kept.

use std::process::Stdio;
use std::time::{Duration, Instant};

use overlay_run::{AttemptOptions, Step, Tree, TreeOptions};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::git_layouts::REPO;
use crate::support::{Run, Scratch, each_user, needs, pty};

const KEEP: [&str; 3] = ["--keep", "--name", "work"];
/// Makes a file whose name shows in the log once all before it is flushed. The command is logged too, hence the quotes.
const LAST: &str = "touch flushed''-last";

/// Waits until the shell command `condition` holds. It runs in the folder of the attempt `work`.
fn wait_until(scratch: &Scratch, condition: &str) {
    let (script, deadline) = (
        format!("cd \"$OVERLAY_RUN_STATE_DIR\"/*/attempts/work; {condition}"),
        Instant::now() + Duration::from_secs(60),
    );
    while !scratch.command("sh").args(["-ec", &script]).run().status.success() {
        assert!(Instant::now() < deadline, "{condition}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Kills the run once all that `script` did is logged and `condition` holds.
fn kill_when(scratch: &Scratch, options: &[&str], script: &str, condition: &str) {
    let script = format!("{script}; {LAST}; sleep 600");
    let mut running = scratch.builder(options, &script).start();
    wait_until(scratch, &format!("grep -q flushed-last log; {condition}"));
    running.signal(Signal::KILL);
    running.child.wait().unwrap();
    drop(running);
}

fn kill_after(scratch: &Scratch, options: &[&str], script: &str) {
    kill_when(scratch, options, script, "");
}

fn status(scratch: &Scratch, name: &str) -> Value {
    scratch.json(&["status", "--json", name])
}

fn paths(report: &Value) -> Vec<&str> {
    report["changes"].as_array().unwrap().iter().map(|change| change["path"].as_str().unwrap()).collect()
}

#[test]
fn a_killed_run_is_kept_marked_interrupted_and_lands_only_when_asked() {
    each_user(|scratch| {
        scratch.sh("mkdir d; echo 1 >d/f; echo 1 >gone");
        let untouched = scratch.exact_snapshot();
        kill_after(scratch, &KEEP, "mv d e; echo 2 >>e/f; rm gone; seq 100000 >large");
        assert_eq!(scratch.json(&["list", "--json"])[0]["runs"], 1);
        let report = status(scratch, "work");
        assert_eq!((&report["reason"], &report["steps"][0]["signal"]), (&json!("interrupted"), &json!(9)), "{report}");
        assert!(report["steps"][0]["command"][2].as_str().unwrap().starts_with("mv d e"));
        scratch.overlay(&["gc"]).run().succeeds();
        scratch.attempt(&[], "true").succeeds();
        assert_eq!(scratch.exact_snapshot(), untouched);
        scratch.overlay(&["commit", "work"]).run().succeeds();
        assert_eq!(scratch.sh("ls; cat e/f; seq 100000 | cmp large"), "e\nflushed-last\nlarge\n1\n2\n");
    });
}

#[test]
fn a_killed_run_that_was_not_to_be_kept_goes_to_the_trash_and_leaves_the_earlier_runs() {
    let scratch = Scratch::new();
    kill_after(&scratch, &["--name", "work"], "echo 1 >lost");
    scratch.attempt(&KEEP, "test ! -e lost; echo 1 >first").succeeds();
    assert_eq!(scratch.sh("ls \"$OVERLAY_RUN_STATE_DIR\"/*/trash/*/log | wc -l"), "1\n");
    kill_after(&scratch, &["--name", "work"], "echo 2 >first");
    assert_eq!(paths(&status(&scratch, "work")), ["first"]);
    kill_after(&scratch, &KEEP, "echo 3 >>first");
    scratch.attempt(&KEEP, "test \"$(cat first)\" = \"$(printf '1\\n3')\"").succeeds().says("was interrupted");
    assert_eq!(scratch.json(&["list", "--json"])[0]["runs"], 3);
    scratch.overlay(&["rollback", "--to", "1", "work"]).run().succeeds();
    scratch.overlay(&["commit", "work"]).run().succeeds();
    assert_eq!(scratch.sh("ls; cat first"), "first\n1\n");
}

#[test]
fn commands_that_find_a_killed_run_at_the_same_time_all_show_it_as_ended() {
    let scratch = Scratch::new();
    kill_after(&scratch, &KEEP, "seq 3000 | xargs touch");
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| assert_eq!(status(&scratch, "work")["reason"], "interrupted"));
        }
    });
}

#[test]
fn a_killed_run_conflicts_with_an_edit_to_the_version_that_it_first_read() {
    let scratch = Scratch::new();
    scratch.sh("echo 1 >f");
    let mut running = scratch
        .builder(&KEEP, "old=$(cat f); pause; echo $old more >new; mv new f; touch flushed''-last; pause")
        .start();
    scratch.while_paused(&mut running, |_| scratch.sh("echo outside >f"));
    wait_until(&scratch, "grep -q flushed-last log");
    running.signal(Signal::KILL);
    running.child.wait().unwrap();
    scratch.overlay(&["commit", "work"]).run().exits(122);
    assert_eq!(scratch.read("f"), "outside\n");
}

#[test]
fn a_killed_sandboxed_run_stays_sandboxed_and_loses_its_privileges() {
    each_user(|scratch| {
        scratch.sh("echo 1 >secret");
        let options = [&KEEP[..], &["--sandbox", "--hide", "secret"]].concat();
        kill_after(scratch, &options, "echo 1 >tool; chmod 4755 tool");
        scratch.attempt(&KEEP, "test ! -e secret").succeeds();
        scratch.overlay(&["commit", "work"]).run().succeeds();
        assert_eq!(scratch.sh("stat -c %a tool"), "755\n");
    });
}

#[test]
fn a_killed_run_is_judged_against_the_repository_as_it_was_when_the_run_began() {
    let commit = "echo 2 >f; echo 2 >draft; git commit -qm inside f";
    for (outside, exit_code) in [("git gc -q", 0), ("git add draft; git commit -qm outside", 122)] {
        let scratch = Scratch::new();
        scratch.sh(&format!("{REPO}; repo .; echo 1 >draft"));
        kill_when(&scratch, &KEEP, commit, "test -e scratch/index");
        scratch.sh(outside);
        let report = status(&scratch, "work");
        assert_eq!((paths(&report)[0], &report["changes"][0]["disposition"]), ("draft", &json!("untracked-existing")));
        scratch.overlay(&["commit", "work"]).run().exits(exit_code);
        assert_eq!(
            scratch.sh("git fsck; git log -1 --format=%s"),
            if exit_code == 0 { "inside\n" } else { "outside\n" }
        );
    }
}

#[test]
fn a_large_index_is_copied_later_even_if_nothing_more_changes() {
    let scratch = Scratch::new();
    // 15 MB, so the copy is due well after the first follow-up.
    let entries = "seq -f \"100644 $(git rev-parse HEAD:f)$(printf '\\t')%01400.0f\" 10000";
    scratch.sh(&format!("{REPO}; repo .; echo 1 >draft; {entries} | git update-index --index-info"));
    kill_when(&scratch, &KEEP, "echo 2 >draft", "test $(stat -c %s scratch/index) -gt 14000000");
    scratch.sh("git add draft");
    assert_eq!(status(&scratch, "work")["changes"][0]["disposition"], "untracked-existing");
}

#[test]
fn a_killed_retry_has_its_steps_and_nothing_of_the_try_before() {
    let scratch = Scratch::new();
    let script = "if test $OVERLAY_RUN_TRY = 1; then
        touch first''-try; until grep -q first[-]try \"$OVERLAY_RUN_STATE_DIR\"/*/attempts/work/log; do sleep .02; done; exit 1
    fi";
    kill_after(&scratch, &[&KEEP[..], &["--retries", "1"]].concat(), script);
    let report = status(&scratch, "work");
    assert_eq!(paths(&report), ["flushed-last"]);
    let steps = report["steps"].as_array().unwrap().iter().map(|step| json!([step["try"], step["rolled_back"]]));
    assert_eq!(Vec::from_iter(steps), [json!([1, true]), json!([2, false])]);
}

#[test]
fn what_a_killed_run_staged_in_a_hook_is_not_taken_for_the_real_index() {
    let scratch = Scratch::new();
    scratch.sh(&format!("{REPO}; repo .; cp .git/index .git/next-index-1.lock"));
    let mut builder = scratch.builder(&KEEP, "touch flushed''-last; pause");
    let mut running = builder.env("GIT_INDEX_FILE", ".git/next-index-1.lock").start();
    wait_until(&scratch, "grep -q flushed-last log");
    running.signal(Signal::KILL);
    running.child.wait().unwrap();
    let index = scratch.sh("rm .git/next-index-1.lock; ls -i .git/index");
    scratch.overlay(&["commit", "work"]).run().succeeds();
    assert_eq!(scratch.sh("test -e flushed-last; ls -i .git/index"), index);
}

#[test]
fn a_small_file_that_a_full_disk_cannot_take_is_named_and_costs_no_other() {
    if !needs::root() {
        return;
    }
    let script = r#"mkdir $OUT/disk; mount -t tmpfs -o size=4M small $OUT/disk; export OVERLAY_RUN_STATE_DIR=$OUT/disk/state
        flush='touch $1-flushed; until grep -q $1-flushed $OVERLAY_RUN_STATE_DIR/*/attempts/a/log; do sleep .02; done'
        $OVERLAY_RUN -k --name a -- sh -c "flush() { $flush; }; echo 1 >early; seq 10000 >small; flush first
            cat /dev/zero >$OUT/disk/fill; seq 30000 >>small; seq 30000 >new; echo 2 >late; flush second" || echo $?
        rm $OUT/disk/fill
        $OVERLAY_RUN status a | grep -o 'damaged: [a-z]*'
        $OVERLAY_RUN commit --skip-damaged a; cat early late; test ! -e small
        $OVERLAY_RUN commit --force a; seq 10000 | cmp small; wc -c <new"#;
    let scratch = Scratch::new();
    let said = scratch.command("unshare").args(["-m", "sh", "-ec", script]).run().succeeds().stdout;
    assert_eq!(said, "125\ndamaged: new\ndamaged: small\n1\n2\n0\n");
}

#[test]
fn a_run_whose_end_cannot_be_stored_leaves_what_it_had_logged() {
    let script = format!(
        "{LAST}; until grep -q flushed[-]last $OVERLAY_RUN_STATE_DIR/*/attempts/work/log; do sleep .02; done
        deep=$(printf 'd/%.0s' $(seq 260)); mkdir -p x/$deep y/$deep; mv x y/$deep"
    );
    for (options, state) in [(&KEEP[..], "kept"), (&KEEP[1..], "discarded")] {
        let scratch = Scratch::new();
        scratch.attempt(options, &script).exits(121).says("is still there");
        assert_eq!(scratch.json(&["log", "--all", "--json"])[0]["state"], state);
        let report = status(&scratch, "work");
        assert_eq!((paths(&report)[0], report["steps"].as_array().unwrap().len()), ("flushed-last", 1));
    }
}

#[test]
fn a_recovery_that_is_cut_short_does_not_repeat_the_killed_step() {
    let scratch = Scratch::new();
    kill_after(&scratch, &KEEP, "true");
    let log = "$OVERLAY_RUN_STATE_DIR/*/attempts/work/log";
    scratch.sh(&format!(
        "head -c 64 {log} >$OUT/header; $OVERLAY_RUN list; truncate -s -1 {log}; cat $OUT/header 1<>$(echo {log})"
    ));
    assert_eq!(status(&scratch, "work")["steps"].as_array().unwrap().len(), 1);
}

#[test]
fn a_run_does_not_log_the_hard_links_of_earlier_runs_again() {
    let scratch = Scratch::new();
    let length = || scratch.sh("cat $OVERLAY_RUN_STATE_DIR/*/attempts/work/log | wc -c").trim().parse::<u64>().unwrap();
    scratch.attempt(&KEEP, "mkdir m; cd m; touch $(seq 100); cp -al ../m ../n").succeeds();
    let before = length();
    scratch.attempt(&KEEP, "echo 1 >a; ln a b; echo 2 >m/1").succeeds();
    assert!(length() - before < 4096, "{}", length() - before);
    scratch.overlay(&["commit", "work"]).run().succeeds();
    assert_eq!(scratch.sh("cat b n/1 n/2; stat -c %h a m/* | uniq"), "1\n2\n2\n");
}

#[test]
fn a_file_that_a_running_attempt_has_rewritten_since_it_was_read_is_not_called_damaged() {
    let scratch = Scratch::new();
    let (mut tree_options, mut options) = (TreeOptions::default(), AttemptOptions::default());
    (tree_options.state_dir, options.name) = (Some(scratch.state.clone()), Some("work".into()));
    let tree = Tree::find(&scratch.tree, &tree_options).unwrap();
    let mut attempt = tree.begin(&options).unwrap();
    // The start of the second step flushes what the first wrote.
    let mut write = |script| [script, "true"].map(|script| attempt.run(Step::shell("builder", script)).unwrap());
    write("seq 100000 >large");
    let mut view = tree.show("work").unwrap();
    write("seq 5 200000 >large");
    let report = view.report().unwrap();
    assert_eq!((report.changes.len(), report.damaged.len()), (1, 0));
}

#[test]
fn closing_the_terminal_keeps_the_work() {
    each_user(|scratch| {
        let (master, slave) = pty::open();
        let script =
            "exec \"$OVERLAY_RUN\" --keep --name work -- sh -c 'echo 1 >f; echo >$OUT/ready; sleep 600' >&0 2>&0";
        let mut command = scratch.command("setsid");
        let running = command.args(["-cw", "sh", "-c", script]).stdin(Stdio::from(slave)).start();
        drop(command);
        wait_until(scratch, "test -e $OUT/ready");
        drop(master);
        assert_eq!(running.finish().status.code(), Some(129));
        let report = status(scratch, "work");
        assert_eq!((paths(&report), &report["reason"]), (vec!["f"], &json!("interrupted")));
    });
}

#[test]
fn a_run_that_changes_nothing_starts_no_flusher() {
    let scratch = Scratch::new();
    let mut running = scratch.builder(&KEEP, "ls; pause; touch f; pause").start();
    let flushers = |running: &mut crate::support::Running| {
        scratch.sh(&format!("cat /proc/{}/task/*/comm | grep -c flusher || :", running.child.id()))
    };
    assert_eq!([(); 2].map(|()| scratch.while_paused(&mut running, flushers)), ["0\n", "1\n"]);
    running.finish().succeeds();
}
