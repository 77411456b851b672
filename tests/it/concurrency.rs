//! Commits while other things happen: saves, reads, other commits and signals.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::support::{Run, Running, Scratch, each_user};

const ATTEMPTS: usize = 8;
const CONFLICT: i32 = 122;
const PATIENCE: Duration = Duration::from_secs(60);

/// Calls `repeat` with 0, 1, 2 and so on in another thread for as long as `main` runs.
fn meanwhile<T>(mut repeat: impl FnMut(usize) + Send, main: impl FnOnce() -> T) -> T {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let stopped = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| (0..).take_while(|_| !stopped.load(Ordering::Relaxed)).for_each(&mut repeat));
        let _stop = StopOnDrop(&stopped);
        main()
    })
}

#[track_caller]
fn wait_until(event: &str, mut happened: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !happened() {
        assert!(Instant::now() < deadline, "gave up waiting until {event}");
        thread::sleep(Duration::from_micros(100));
    }
}

fn keep(scratch: &Scratch, name: &str, script: &str) {
    scratch.attempt(&["--keep", "--name", name], script).succeeds();
}

/// Waits for each, and says which landed. The others must have met a conflict.
fn landed(commits: Vec<Running>) -> Vec<bool> {
    let has_landed = |commit: Running| {
        let outcome = commit.finish();
        // A save can also fall between a builder's opening of the file and its write, which then fails.
        let met_a_save = ["echo: I/O error", "changed outside while"].iter().any(|text| outcome.stderr.contains(text));
        assert!(matches!(outcome.status.code(), Some(0 | CONFLICT)) || met_a_save, "{outcome}");
        outcome.status.success()
    };
    commits.into_iter().map(has_landed).collect()
}

/// Adds a line to a file as an editor would: in place, or by renaming a new file over it.
fn save(path: &Path, line: &str, draft: Option<&Path>) {
    if let Some(draft) = draft {
        fs::write(draft, fs::read_to_string(path).unwrap() + line + "\n").unwrap();
        fs::rename(draft, path).unwrap();
    } else {
        File::options().append(true).open(path).unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }
}

/// Every save and every attempt adds a line of its own, so a version that is lost shows as a line that is missing.
#[test]
fn no_save_is_lost_while_eight_attempts_commit_at_once() {
    each_user(|scratch| {
        scratch.sh(&format!("for n in $(seq 0 {ATTEMPTS}); do : >shared-$n; mkdir own$n; done"));
        let mut saves = Vec::new();
        let (mut landings, mut conflicts) = (0, 0);
        let draft = scratch.out.join("draft");
        let saver = |number: usize| {
            // A file that no attempt changes takes most saves, or else no attempt would ever land.
            let file = if number.is_multiple_of(31) { number / 31 % ATTEMPTS } else { ATTEMPTS };
            let line = format!("save {number}");
            let by_rename = number.is_multiple_of(3);
            save(&scratch.tree.join(format!("shared-{file}")), &line, by_rename.then_some(&draft));
            saves.push(line);
            // The pace varies, so that on any machine some saves fall inside a commit and some commits between saves.
            thread::sleep(Duration::from_micros(250 << (number / 500 % 5)));
        };
        meanwhile(saver, || {
            for round in 0.. {
                if round >= 6 && landings > 0 && conflicts > 0 {
                    break;
                }
                assert!(round < 200, "{landings} attempts landed and {conflicts} conflicted; the test needs both");
                let start = |n| {
                    let files = format!("for file in $(seq 20); do echo {round} >own{n}/$file; done");
                    scratch.builder(&[], &format!("{files}; echo attempt {round} >>shared-{n}")).start()
                };
                for (n, has_landed) in landed((0..ATTEMPTS).map(start).collect()).into_iter().enumerate() {
                    let changed = scratch.sh(&format!("grep -rlx {round} own{n} | wc -l"));
                    assert_eq!(changed.trim(), if has_landed { "20" } else { "0" }, "attempt {n} of round {round}");
                    *if has_landed { &mut landings } else { &mut conflicts } += 1;
                }
            }
        });
        // A save that a commit took out by mistake, and that was saved over before it could go back, is rescued.
        let rescued = r#"find "$OVERLAY_RUN_STATE_DIR" -path '*/rescued/*' -type f -exec cat {} +"#;
        let text = scratch.sh(&format!("cat shared-*; {rescued}"));
        let found: BTreeSet<_> = text.lines().collect();
        let lost: Vec<_> = saves.iter().filter(|line| !found.contains(line.as_str())).collect();
        assert!(lost.is_empty(), "of {} saves, these are lost: {lost:?}", saves.len());
    });
}

#[test]
fn of_eight_commits_to_the_same_files_exactly_one_lands() {
    each_user(|scratch| {
        let write = |text: &str| format!("for file in $(seq 50); do echo {text} >$file; done");
        scratch.sh(&write("old"));
        let names: Vec<_> = (0..ATTEMPTS).map(|n| format!("rival{n}")).collect();
        names.iter().for_each(|name| keep(scratch, name, &write(name)));
        let landed = landed(names.iter().map(|name| scratch.overlay(&["commit", name]).start()).collect());
        let winners: Vec<_> = names.iter().zip(&landed).filter(|(_, landed)| **landed).map(|(name, _)| name).collect();
        assert_eq!(winners.len(), 1, "{winners:?}");
        assert_eq!(scratch.sh("cat *"), format!("{}\n", winners[0]).repeat(50));
        let kept = scratch.overlay(&["list"]).run().succeeds().stdout;
        assert!(names.iter().all(|name| kept.contains(name) == (name != winners[0])), "{kept}");
    });
}

#[test]
fn a_path_that_exists_before_and_after_is_never_missing_or_partial() {
    const SIZE: usize = 100_000;
    each_user(|scratch| {
        let write =
            |letter: char| format!("for f in a b dir/c; do head -c {SIZE} /dev/zero | tr '\\0' {letter} >$f; done");
        scratch.sh(&format!("mkdir dir; {}", write('o')));
        let builders = [
            write('p'),
            format!("rm a b dir/c; {}", write('q')),
            format!("rm -r dir; mkdir dir; {}", write('r')),
            format!("{}; mv a b; cp b a", write('s')),
            "mv a spare; mv b a; mv dir/c b; mv spare dir/c".into(),
        ];
        let mut letters = BTreeSet::new();
        let reader = |number: usize| {
            let path = ["a", "b", "dir/c"][number % 3];
            let bytes = fs::read(scratch.tree.join(path)).unwrap_or_else(|error| panic!("{path}: {error}"));
            assert!(bytes.len() == SIZE && bytes[1..] == bytes[..SIZE - 1], "{path} is partial");
            letters.insert(bytes[0]);
        };
        meanwhile(reader, || {
            for builder in builders.iter().cycle().take(2 * builders.len()) {
                scratch.attempt(&[], builder).succeeds();
                scratch.overlay(&["undo"]).run().succeeds();
            }
        });
        assert!(letters.len() > 1, "the reader never saw a commit");
    });
}

const SWAPS: usize = 300;

fn write_many(text: &str) -> String {
    format!("mkdir -p many; for file in $(seq -w {SWAPS}); do echo {text} >many/$file; done")
}

/// Stops a commit of [`write_many`] between its first swap and its last. Returns it with the text that it writes.
fn stopped_while_swapping(scratch: &Scratch, start: impl Fn(&str) -> Running) -> (Running, String) {
    for round in 0..50 {
        scratch.sh(&write_many("old"));
        let text = format!("new{round}\n");
        let commit = start(&write_many(text.trim()));
        wait_until("the first swap", || scratch.read("many/001") == text);
        commit.signal(Signal::STOP);
        let threads = || fs::read_dir(format!("/proc/{}/task", commit.child.id())).unwrap().flatten();
        let states = || threads().filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok());
        let is_still = |state: String| ["State:\tT", "State:\tZ"].iter().any(|line| state.contains(line));
        wait_until("every thread stops", || states().all(is_still));
        if scratch.read(&format!("many/{SWAPS}")) != text {
            return (commit, text);
        }
        commit.signal(Signal::CONT);
        commit.finish().succeeds();
    }
    panic!("no commit was caught while swapping");
}

fn commit_kept(scratch: &Scratch, script: &str) -> Running {
    keep(scratch, "first", script);
    scratch.overlay(&["commit", "first"]).start()
}

#[test]
fn a_commit_waits_for_the_one_that_is_swapping() {
    each_user(|scratch| {
        keep(scratch, "second", "echo second >other");
        let (first, text) = stopped_while_swapping(scratch, |script| commit_kept(scratch, script));
        let halfway = scratch.exact_snapshot();
        let second = scratch.overlay(&["commit", "second"]).start();
        let pid = second.child.id().to_string();
        let is_waiter = |line: &str| line.contains("->") && line.split_whitespace().any(|word| word == pid);
        wait_until("the second waits for a lock", || fs::read_to_string("/proc/locks").unwrap().lines().any(is_waiter));
        scratch.exact_snapshot().assert_same(&halfway);
        first.signal(Signal::CONT);
        assert_eq!(landed(vec![first, second]), [true, true]);
        assert_eq!(scratch.sh("cat many/* other"), text.repeat(SWAPS) + "second\n");
    });
}

/// The tree is read before any other command could recover it.
fn assert_signals_wait(scratch: &Scratch, start: impl Fn(&str) -> Running) {
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let (commit, text) = stopped_while_swapping(scratch, &start);
        commit.signal(signal);
        commit.signal(Signal::CONT);
        let outcome = commit.finish();
        assert!(scratch.sh("cat many/*") == text.repeat(SWAPS), "{signal:?} cut the commit short: {outcome}");
        scratch.overlay(&["undo"]).run().succeeds();
        assert_eq!(scratch.sh("cat many/*"), "old\n".repeat(SWAPS));
    }
}

#[test]
fn signals_wait_while_a_run_swaps() {
    each_user(|scratch| assert_signals_wait(scratch, |script| scratch.builder(&[], script).start()));
}

#[test]
fn signals_wait_while_a_kept_attempt_swaps() {
    each_user(|scratch| assert_signals_wait(scratch, |script| commit_kept(scratch, script)));
}
