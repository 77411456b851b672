//! Checkpoints, returns and forks, of attempts that are kept, running and live.

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal};
use serde_json::Value;

use crate::support::manual::project;
use crate::support::{Run, Scratch, each_user, needs};

/// What the scripts here can use.
const FUNCTIONS: &str = r#"
    run() { "$OVERLAY_RUN" --quiet "$@"; }
    # inside NAME SCRIPT
    inside() { run exec "$1" -- sh -ec "$2"; }
    # prints TEXT COMMAND...: it succeeds and prints TEXT, on one line or several.
    prints() {
        wanted=$1 && shift && found=$("$@") && found=$(echo $found) || { echo "'$*' failed" >&2; exit 1; }
        [ "$found" = "$wanted" ] || { echo "'$*' printed '$found', not '$wanted'" >&2; exit 1; }
    }
    # exits STATUS COMMAND...
    exits() {
        wanted=$1 found=0 && shift && { "$@" || found=$?; }
        [ "$found" = "$wanted" ] || { echo "'$*' exited with $found, not $wanted" >&2; exit 1; }
    }
"#;

/// Dropping it stops the servers of the tree's attempts.
pub struct Attempts<'a>(pub &'a Scratch);

impl Attempts<'_> {
    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.0.sh(&format!("{FUNCTIONS}{script}"))
    }

    fn listed(&self) -> Vec<Value> {
        serde_json::from_str(&self.0.overlay(&["list", "--json", "--all"]).run().stdout).unwrap_or_default()
    }

    /// Sends the server of `name` a `SIGKILL`, and waits until it has gone.
    pub fn kill(&self, name: &str) {
        let listed = self.listed().into_iter().find(|listed| listed["name"] == name).unwrap();
        let pid = Pid::from_raw(listed["server"].as_i64().expect("it is live") as i32).unwrap();
        let server = rustix::process::pidfd_open(pid, PidfdFlags::empty()).unwrap();
        rustix::process::pidfd_send_signal(&server, Signal::KILL).unwrap();
        let limit = Timespec { tv_sec: 60, tv_nsec: 0 };
        assert_eq!(rustix::event::poll(&mut [PollFd::new(&server, PollFlags::IN)], Some(&limit)), Ok(1));
    }

    /// One field of each item of a list in the report of `name`.
    #[track_caller]
    fn shown(&self, name: &str, list: &str, field: &str) -> String {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let report = self.0.json(&["show", "--json", name]);
        Vec::from_iter(report[list].as_array().into_iter().flatten().map(|item| text(&item[field]))).join(" ")
    }
}

impl Drop for Attempts<'_> {
    fn drop(&mut self) {
        for listed in self.listed().iter().filter(|listed| listed["state"] == "live") {
            self.0.overlay(&["stop"]).args(listed["name"].as_str()).run();
        }
    }
}

fn with_attempts(test: impl FnOnce(&Attempts)) {
    each_user(|scratch| test(&Attempts(scratch)));
}

#[test]
fn runs_and_checkpoints_share_one_numbering() {
    with_attempts(|it| {
        it.sh(r#"
            run -k --name a -- sh -c 'echo 1 >f'
            prints 2 run checkpoint a -m kept
            prints 3 run -k --name a -- sh -c 'echo 3 >f; "$OVERLAY_RUN" checkpoint -m within; echo 4 >f'
            inside a 'echo 5 >f'; run stop a; inside a true
            prints 5 run checkpoint a -m live
        "#);
        it.kill("a");
        it.sh(
            "run exec a --checkpoint -- sh -c 'echo 6 >f'; exits 2 run rollback --to 7 a; exits 2 run fork a b --at 0",
        );
        assert_eq!(it.shown("a", "checkpoints", "label"), "null kept within null live null");
        assert_eq!(it.shown("a", "checkpoints", "is_run"), "true false false true false false");
        it.sh("
            for n in 5 4 3; do run rollback --to $n a; prints $n inside a 'cat f'; done
            prints 4 run checkpoint a; run stop a
            run rollback --to 3 a; prints 3 run -k --name a -- cat f; prints 5 run checkpoint a
        ");
    });
}

#[test]
fn kept_and_restored_attempts_return_to_their_checkpoints() {
    with_attempts(|it| {
        it.sh("
            run start a; for n in 1 2 3; do inside a \"seq ${n}0000 >f\"; run checkpoint a; done; inside a 'seq 7 >f'
            run rollback a; run restore a; prints 7 inside a 'tail -1 f'; run stop a
            run rollback --to 3 a; prints 30000 inside a 'tail -1 f'
            run restore a --as later; prints 7 inside later 'tail -1 f'
            run rollback --to 2 later; run commit later; seq 20000 | cmp - f
        ");
    });
}

#[test]
fn an_attempt_in_format_1_can_be_forked_checkpointed_and_returned_live() {
    if !needs::root() || !needs::that(std::fs::exists("/dev/loop-control").unwrap(), "loop devices") {
        return;
    }
    let script = r#"
        gzip --decompress <"$1" >"$OUT/image"
        mount -o loop "$OUT/image" "$TREE" && cd "$TREE/kept"
        export OVERLAY_RUN_STATE_DIR="$TREE/state"
        trap 'run stop runs; run stop first' EXIT
        list='find . -name .git -prune -o -type f -exec cksum {} + | sort'
        run diff runs --from 1 --to 3 | grep -q third
        run fork runs first --at 1; prints 4 run checkpoint runs
        inside runs 'test -f third'; run rollback --to 1 runs; inside runs 'test ! -e third'
        prints "$(inside first "$list" | xargs)" inside runs "$list"
    "#;
    let (scratch, image) = (Scratch::new(), project().join("tests/it/released/format-1.ext4.gz"));
    let script = format!("{FUNCTIONS}{script}");
    scratch.command("unshare").args(["--mount", "sh", "-ec", &script, "sh"]).arg(image).run().succeeds();
}

/// Holds files open in several ways while the test returns to a checkpoint, and then uses them again.
const HOLDER: &str = r#"
import contextlib, mmap, os, subprocess, sys
SIZE = 1 << 20
names = ["dirty", "mapped", "appended", "read", "made", "same", "untouched"]
fd = {name: os.open(name, os.O_RDWR | os.O_CREAT | os.O_APPEND * (name == "appended")) for name in names}
mapped = mmap.mmap(fd["mapped"], SIZE)
mapped[:4] = b"BBBB"
for name in ["dirty", "appended", "made"]:
    os.write(fd[name], b"B" * 5000)
os.pwrite(fd["read"], b"B" * SIZE, 0)
os.fsync(fd["read"])
os.posix_fadvise(fd["read"], SIZE // 2, 0, os.POSIX_FADV_DONTNEED)
subprocess.run("pause", check=True)
seen: set[int] = set()
for offset in range(0, SIZE, 4096):
    with contextlib.suppress(OSError):
        seen.update(os.pread(fd["read"], 4096, offset))
assert len(seen) <= 1, seen
if os.fork() == 0:
    mapped[4:8] = b"CCCC"
    with contextlib.suppress(OSError):
        mapped.flush()
    os._exit(0)
os.wait()
for name in ["dirty", "appended", "made"]:
    with contextlib.suppress(OSError):
        os.write(fd[name], b"C" * 5000)
# A return to a state from before the server began makes all the attempt's own files anew.
if sys.argv[1:]:
    fd["same"] = os.open("same", os.O_RDWR)
for name in ["same", "untouched"]:
    assert os.pread(fd[name], 4, 0) == b"AAAA"
    os.pwrite(fd[name], b"CCCC", 0)
    os.fsync(fd[name])
subprocess.run("pause", check=True)
"#;

#[test]
fn a_process_that_holds_files_open_cannot_bring_a_discarded_state_back() {
    with_attempts(|it| {
        if !needs::tool("python3") {
            return;
        }
        std::fs::write(it.0.out.join("holder.py"), HOLDER).unwrap();
        for restarts in ["", "run stop a"] {
            it.sh(&format!(
                r#"
                head -c 1M /dev/zero | tr '\0' A | tee dirty untouched >"$OUT/A"
                run start a; inside a 'for f in mapped appended read same; do cp "$OUT/A" $f; done'; run checkpoint a
                {restarts}
                "#
            ));
            let script = format!(
                "{FUNCTIONS} mkfifo $OUT/status
                inside a '(python3 $OUT/holder.py {restarts} && echo passed || echo failed) >$OUT/status &'
                prints passed cat $OUT/status"
            );
            let mut holder = it.0.command("sh").args(["-ec", &script]).start();
            it.0.while_paused(&mut holder, |_| it.sh("inside a true; run rollback --stop --to 1 a"));
            let check = "for f in dirty mapped appended read; do cmp \"$OUT/A\" $f; done; test ! -e made";
            it.0.while_paused(&mut holder, |_| it.sh(&format!("prints 2 run checkpoint a; inside a '{check}'")));
            holder.finish().succeeds();
            assert_eq!(it.shown("a", "damaged", "path"), "");
            it.sh(&format!("run commit a; {check}; prints CCCC head -c4 same; prints CCCC head -c4 untouched"));
            it.sh("rm ./* $OUT/status");
        }
    });
}

#[test]
fn a_return_invalidates_what_changed_and_nothing_else() {
    with_attempts(|it| {
        it.sh(r#"
            mkdir d; echo tree >d/old; echo tree >plain; run start a
            inside a 'mkdir made; echo 1 >made/same; echo 1 >edited; echo 1 >linked; ln -s edited link'
            same='stat -c "%i %y" plain made made/same'
            all='ls -R; cat edited link d/old linked; stat -c "%a %h %s" edited linked'
            run checkpoint a
            change="echo 22 >edited; ln linked twin; chmod 600 twin; ln -sf plain link; mv d e; mkdir d; : >d/old; $all"
            for restart in : 'run stop a'; do
                $restart; before=$(inside a "$same; $all" | xargs)
                inside a "$change"; run rollback --to 1 a
                prints "$before" inside a "$same; $all"
                # After a restart, only the tree's own files keep their inode numbers.
                same='stat -c "%i %y" plain; stat -c %y made made/same'
            done
        "#);
    });
}

#[test]
fn checkpoints_amid_background_writers_hold_what_was_closed_or_synced() {
    with_attempts(|it| {
        it.sh(r#"
            run start a
            inside a '(n=0; while :; do n=$((n + 1)); seq $n 9000 >new; mv new whole; echo $n >>log; done) >&- 2>&- &'
            inside a 'until [ -s log ]; do :; done'
            for n in 1 2 3; do
                prints $n inside a "echo $n >closed; exec 3>synced; echo $n >&3; sync synced; \"\$OVERLAY_RUN\" checkpoint"
                run status a; run diff a
            done >/dev/null
            run rollback --to 3 a
        "#);
        it.kill("a");
        it.sh(r#"
            for n in 3 2 1; do
                run rollback --to $n a; prints "$n $n" inside a 'cat closed synced'
                inside a 'seq $(head -1 whole) 9000 | cmp - whole; seq $(tail -1 log) | cmp - log'
            done
        "#);
        assert_eq!(it.shown("a", "damaged", "path"), "");
    });
}

#[test]
fn the_trash_gets_what_the_latest_three_returns_discarded() {
    with_attempts(|it| {
        it.sh("
            run start a; run checkpoint a
            for n in 1 2 3 4; do inside a \"seq ${n}000 >f\"; run rollback --to 1 a; done
            inside a 'echo secret >f'; run rollback --no-trash --to 1 a
            run rollback --to 1 a; run rollback --to 1 a
            for n in 4 3 2; do run restore a --as b$n; prints ${n}000 run -n --name b$n -- tail -1 f; done
            exits 125 run restore a --as b1
            inside a 'seq 5000 >f'; run checkpoint a; inside a 'seq 6000 >f'; run rollback --to 1 a
        ");
        it.kill("a");
        it.sh("
            run restore a --as c; prints 6000 inside c 'tail -1 f'; run rollback --to 2 c; prints 5000 inside c 'tail -1 f'
            prints '' inside a ls
        ");
    });
}

#[test]
fn a_fork_copies_no_contents_and_neither_side_harms_the_other() {
    with_attempts(|it| {
        it.sh(r#"
            seq 300000 >"$OUT/big"; run start a; inside a 'cp "$OUT/big" big; seq 900 >small'; run checkpoint a
            inside a 'seq 9000 >>big; sync big; truncate -r "$OUT/big" big'
            run fork a b --at 1; run fork a c; run fork b d; exits 125 run fork a b
            find "$OVERLAY_RUN_STATE_DIR" -type f -size +1000k -printf '%i\n' | sort -u >"$OUT/large"
            prints 1 wc -l <"$OUT/large"
            inside c 'echo c >>big; echo c >>small; echo c | dd of=big conv=notrunc status=none'
            run commit b; inside a 'seq 9000 >>big; echo a >>small'
            cmp big "$OUT/big"; seq 900 | cmp - small
            echo tree | dd of=big conv=notrunc status=none; echo tree >small
            prints '1 9000 a' inside a 'head -1 big; tail -1 big; tail -1 small'
            run rollback --no-trash a
            prints 'c c c' inside c 'head -1 big; tail -1 big; tail -1 small'
            run rollback --no-trash c; run commit --force d; cmp big "$OUT/big"; seq 900 | cmp - small
        "#);
    });
}

#[test]
fn running_and_live_attempts_can_be_read_checkpointed_and_forked() {
    with_attempts(|it| {
        let script = "echo one >f; pause; echo two >f";
        for (state, mut command) in [
            ("running", it.0.builder(&["--keep", "--name", "running"], script)),
            ("live", it.0.overlay(&["exec", "live", "--", "sh", "-ec", script])),
        ] {
            it.sh("run start live");
            let mut running = command.start();
            it.0.while_paused(&mut running, |_| {
                assert!(it.listed().iter().any(|listed| listed["name"] == state && listed["state"] == state));
                assert_eq!(it.shown(state, "steps", "running"), "true");
                assert_eq!(it.0.json(&["status", "--json", state])["changes"][0]["path"], "f");
                it.sh(&format!(
                    "prints 1 run checkpoint {state}; run diff {state} | grep -x +one; run fork {state} of-{state}
                    exits 125 run rollback --to 1 {state}"
                ));
            });
            running.finish().succeeds();
            it.sh(&format!(
                "run diff {state} --from 1 | grep '^[-+][a-z]' >$OUT/lines; prints '-one +two' cat $OUT/lines
                prints one inside of-{state} 'cat f'"
            ));
        }
    });
}

#[test]
fn checkpoints_within_a_run_share_its_fate() {
    with_attempts(|it| {
        it.sh(r#"
            stored() { find "$OVERLAY_RUN_STATE_DIR" -path '*/attempts/*' -type f -size +500k; }
            step='seq 200000 >f; "$OVERLAY_RUN" checkpoint; echo end >f'
            run -k --name a -- touch kept
            prints 2 run -n --name a -- sh -c "$step" ; prints '' stored
            exits 1 run --name a -- sh -c "$step; false"; prints '' stored; prints 2 run checkpoint a
            run restore a --as failed; run rollback --to 2 failed; prints 200000 inside failed 'tail -1 f'
            run -k --name retried --retries 1 --verify 'test -e second' -- sh -c \
                'if mkdir "$OUT/tried"; then seq 9000 >first; "$OVERLAY_RUN" checkpoint; else touch second; fi'
            prints 3 run checkpoint retried; run rollback --to 1 retried; prints 'first 9000' inside retried 'ls; tail -1 first'
        "#);
        let script = "seq 9000 >f; $OVERLAY_RUN checkpoint; seq 5 >f; $OVERLAY_RUN checkpoint; pause";
        let mut running = it.0.builder(&["--keep", "--name", "killed"], script).start();
        it.0.while_paused(&mut running, |running| running.signal(Signal::KILL));
        running.finish();
        assert_eq!(it.shown("killed", "checkpoints", "is_run"), "false false true");
        it.sh("run rollback --to 1 killed; run commit killed; seq 9000 | cmp - f");
    });
}

#[test]
fn protection_outlasts_stops_kills_returns_forks_and_further_options() {
    with_attempts(|it| {
        it.sh("
            echo old >guarded; run -k --name a -- touch free
            run start a --protect guarded; inside a 'echo new >guarded'; run checkpoint a
        ");
        it.kill("a");
        it.sh("
            inside a true; exits 121 run commit a
            run start a --protect other; exits 121 run commit a
            run start a --protect-untracked; run fork a b --at 2; exits 121 run commit b
            exits 121 run --name b -- true
            run rollback --to 1 a; inside a 'echo new >guarded'; exits 121 run commit a
            run rollback --to 1 b; inside b 'echo new >guarded'; exits 121 run commit b
            run commit a -- free; exits 121 run commit a; prints old cat guarded
            run commit --force a; prints new cat guarded
        ");
    });
}

#[test]
fn work_done_in_a_sandbox_stays_in_one() {
    with_attempts(|it| {
        it.sh("
            echo secret >hidden; confined='test ! -e hidden; grep -q NoNewPrivs:.1 /proc/self/status'
            run -k --name a -- touch free; run start a --sandbox --hide hidden
            run rollback --to 1 a; inside a \"$confined; touch work\"; run checkpoint a
            run fork a b --at 2; run stop a; run rollback --to 1 a; run restore a --as c
            inside c \"$confined; test -e work\"; run stop c; run rollback --to 2 c
            for name in a b c; do inside $name \"$confined\"; done
        ");
    });
}

#[test]
fn limits_outlast_stops_kills_and_returns() {
    with_attempts(|it| {
        let too_much = "exits 1 inside a 'head -c 2M /dev/zero >big'; exits 121 run commit a; run rollback --to 1 a";
        it.sh("run start a --max-size 1M --max-files 3; inside a 'touch 1 2'; run checkpoint a");
        it.kill("a");
        it.sh(&format!("{too_much}; exits 1 inside a 'touch 3 4'; prints '1 2 3' inside a ls; run rollback --to 1 a"));
        let exec = |script| it.0.overlay(&["exec", "a", "--", "sh", "-c", script]).run();
        assert_eq!(exec("touch 5").succeeds().stderr, "");
        exec("touch 6").exits(1).says("passed its limit");
        it.sh("run rollback --to 1 a; run commit a; prints '1 2' ls");
    });
}

#[test]
fn a_return_works_when_the_top_directory_is_unreadable() {
    with_attempts(|it| {
        it.sh("run start a; inside a 'touch f'; run checkpoint a; inside a 'chmod 0 f .'; run rollback --to 1 a");
        it.sh("prints f inside a ls");
    });
}

#[test]
fn an_outside_edit_between_commands_conflicts_only_if_a_reader_may_be_left() {
    with_attempts(|it| {
        it.sh(r#"
            for file in edited replaced removed; do echo old >$file; done
            run start a; run start b; inside a 'cat *'; inside b 'cat *; sleep 600 >&- 2>&- &'
            echo outside >>edited; echo outside >new; mv new replaced; rm removed
            for name in a b; do inside $name 'for file in edited replaced removed; do echo inside >>$file; done'; done
            exits 122 run commit b; run commit a
            prints 'old outside inside outside inside inside' cat edited replaced removed
            run start c; inside c 'cat edited'
        "#);
        let mut running =
            it.0.overlay(&["exec", "c", "--", "sh", "-c", "cat edited; pause; echo late >edited"]).start();
        it.0.while_paused(&mut running, |_| it.sh("echo meanwhile >>edited; inside c true"));
        running.finish().succeeds();
        it.sh("exits 122 run commit c");
    });
}

#[test]
fn git_commits_inside_conflict_with_those_outside_as_in_kept_runs() {
    with_attempts(|it| {
        it.sh(r#"
            git init -q; git commit -q --allow-empty -m base
            commit() { echo "echo $1 >$1; git add $1; git commit -qm $1"; }
            run start a; run start b; run start c
            inside a "$(commit a)"; run checkpoint a; inside b 'git log; sleep 600 >&- 2>&- &'
            run checkpoint c; inside c "$(commit discarded)"; run rollback --to 1 c
            eval "$(commit outside)"
            run fork a early --at 1; inside a true; run rollback --to 1 a
            exits 122 run commit early; exits 122 run commit a
            run rollback --to 1 a; exits 122 run commit a
            inside a true; run checkpoint a; run rollback --to 1 a; exits 122 run commit a
            inside b "$(commit b)"; run commit b
            inside c "$(commit c)"
        "#);
        it.kill("c");
        it.sh("run commit c; prints 'c b outside base' git log --format=%s; prints '' git status --short");
    });
}
