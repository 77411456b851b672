//! Moves into and out of the trash that fail or are killed at each call, and the deleter that empties it.

use crate::support::{Run, Scratch, each_user, needs};
use crate::trash::typed;

/// The calls with which the verbs change the state directory.
const CALLS: &str = "mkdir,rename,renameat,renameat2,linkat,fsync,fdatasync,syncfs,ftruncate,pwrite64,copy_file_range";

/// Runs `verb` on a fresh copy of the state that `set_up` leaves, once for each of its [`CALLS`] and each fault. Returns
/// the distinct things that `look` then printed.
fn outcomes(set_up: &str, verb: &str, look: &str) -> Vec<String> {
    let scratch = Scratch::new();
    let script = format!(
        r#"
        {set_up}
        state=$OVERLAY_RUN_STATE_DIR; cp -a $state $OUT/state
        strace -o $OUT/calls -e trace={CALLS} overlay-run {verb}
        grep -o '^[a-z0-9_]*(' $OUT/calls | tr -d '(' | awk '{{ print $1, ++seen[$1] }}' | while read -r call number; do
            for fault in error=EIO signal=KILL; do
                rm -r $state; cp -a $OUT/state $state
                strace -o /dev/null -e trace=$call -e inject=$call:$fault:when=$number overlay-run {verb} || test $? != 101
                echo $({look}),
            done
        done
        test -z "$(ls)"
        "#
    );
    let mut found = Vec::from_iter(typed(&scratch, &script).split_terminator(',').map(|one| one.trim().to_owned()));
    found.sort();
    found.dedup();
    found
}

const KEEP: &str = "overlay-run -k --name a -- sh -c 'echo one >file'";
/// Each attempt of the history, with the last line of its patch.
const LOOK: &str =
    "for it in $(overlay-run log --all | cut -d' ' -f1 | sort); do echo $it; overlay-run diff $it | tail -n 1; done";

#[test]
fn after_any_fault_in_a_rollback_or_a_restore_the_attempt_is_whole_in_one_place() {
    if needs::tool("strace") {
        assert_eq!(outcomes(KEEP, "rollback", LOOK), ["a +one", "a~1 +one"]);
        assert_eq!(outcomes(&format!("{KEEP}; overlay-run rollback"), "restore a", LOOK), ["a +one", "a~1 +one"]);
    }
}

#[test]
fn after_any_fault_in_a_return_to_an_earlier_run_the_later_one_is_somewhere() {
    if needs::tool("strace") {
        let set_up = format!("{KEEP}; overlay-run -k --name a -- sh -c 'echo two >file'");
        assert_eq!(outcomes(&set_up, "rollback --to 1", LOOK), ["a +one a~1 +two", "a +two", "a +two a~1 +two"]);
    }
}

#[test]
fn a_rollback_reads_nothing_of_an_attempt_that_is_as_it_was_kept() {
    if needs::tool("strace") {
        let scratch = Scratch::new();
        scratch.attempt(&["-k", "--name", "a"], "seq 100000 >large; for n in $(seq 300); do : >$n; done").succeeds();
        let calls = scratch.sh("strace -f -y $OVERLAY_RUN rollback a 2>&1");
        let reads = calls.lines().filter(|call| call.contains("read") && call.contains("/a/log>"));
        let read: u64 = reads.map(|call| call.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum();
        assert!(
            read < 1024 && !calls.lines().any(|call| call.starts_with("getdents") && call.contains("contents")),
            "{calls}"
        );
    }
}

/// More than is deleted in the foreground, in folders that are deep and closed, with a symlink that leads out.
const GARBAGE: &str = r#"
    overlay-run -- true; mkdir -p $OUT/precious $OVERLAY_RUN_STATE_DIR/garbage/1; : >$OUT/precious/file
    (cd $OVERLAY_RUN_STATE_DIR/garbage/1; mkdir -p $(seq -s/ 60); ln -s $OUT/precious 1/link; cd 1/2; touch $(seq 100 200); chmod 500 .; chmod 0 3)
"#;

#[test]
fn a_later_command_deletes_what_a_killed_deleter_left() {
    each_user(|scratch| {
        typed(scratch, GARBAGE);
        scratch.attempt(&[], "true").succeeds();
        let wait = r#"cd $OVERLAY_RUN_STATE_DIR; while test -n "$(ls garbage)"; do sleep .02; done; flock garbage ls $OUT/precious"#;
        assert_eq!(typed(scratch, wait), "file");
    });
}

#[test]
fn the_deleter_holds_nothing_of_its_caller() {
    if !needs::tool("strace") {
        return;
    }
    let scratch = Scratch::new();
    typed(&scratch, &format!("{KEEP}{GARBAGE}"));
    // Only the deleter lowers its priority, and it is stopped there. `-D` makes the verb the shell's own child.
    let script = r#"
        exec 7>$OUT/lock; flock 7
        (exec strace -DD -f -o $OUT/calls -e trace=setpriority -e inject=setpriority:signal=STOP overlay-run rollback a)
        until pid=$(awk '/stopped by/ { print $1; exit }' $OUT/calls) && test -n "$pid"; do sleep .02; done
        trap 'kill -KILL $pid' EXIT
        cat /proc/$pid/comm; readlink /proc/$pid/cwd; readlink /proc/$pid/fd/* | sed 's,.*/,,'
        test $(cut -d' ' -f6 /proc/$pid/stat) = $pid
    "#;
    assert_eq!(typed(&scratch, script), "overlay-delete / garbage");
    scratch.overlay(&["gc"]).run().succeeds();
    assert_eq!(scratch.sh("ls $OVERLAY_RUN_STATE_DIR/garbage"), "");
}

#[test]
fn after_any_fault_in_trimming_the_trash_an_attempt_is_whole_or_gone_or_says_what_it_lost() {
    if needs::tool("strace") {
        let set_up = "git init -q; echo target >.gitignore
            overlay-run --name a -- sh -c 'echo one >file; mkdir target; seq 200000 >target/o; false' || :
            overlay-run --name b -- sh -c ': >other; false' || :";
        let look = r#"overlay-run show a --json 2>&1 | grep -oE '"path": "(file|target/o)|changes in: target|damaged' | tr -d '"'"#;
        let found = outcomes(set_up, "gc --trash-size 500K", look);
        // An attempt that cannot be trimmed is still over the limit, so it goes.
        assert_eq!(found, ["", "path: file changes in: target", "path: file path: target/o"]);
    }
}
