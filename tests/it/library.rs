//! The library in a host program, and the examples.
//!
//! The host is this test binary, started again for one test, so that it has the scratch environment and no other test
//! shares its descriptors, threads, children or output.

#[expect(dead_code, reason = "`main` only hands its arguments to `run`")]
#[path = "../../examples/builder_loop.rs"]
mod builder_loop;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Barrier;
use std::time::Duration;

use overlay_run::{Attempt, AttemptOptions, Ending, ErrorKind, Outcome, Retention, Step, Tree, TreeOptions};

use crate::support::{Run, Scratch, Snapshot, each_user, needs};

const IS_HOST: &str = "OVERLAY_RUN_TEST_HOST";
const MARK: &str = "<host>";

/// Runs `host` in a process of its own, in a scratch tree, as each user. It must print exactly `printed`.
#[track_caller]
fn hosted(printed: &str, host: impl FnOnce(&Tree)) {
    if std::env::var_os(IS_HOST).is_some() {
        println!("{MARK}");
        host(&Tree::find(".", &TreeOptions::default()).unwrap());
        return println!("{MARK}");
    }
    each_user(|scratch| {
        let mut command = scratch.command(std::env::current_exe().unwrap());
        // With more threads, the test runner itself would print that a test is slow.
        command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture", "--test-threads=1"]);
        command.env(IS_HOST, "1");
        let outcome = command.start().patience(Duration::from_secs(500)).finish().succeeds();
        assert_eq!(outcome.stdout.split(&format!("{MARK}\n")).nth(1), Some(printed), "{outcome}");
        assert_eq!(outcome.stderr, "");
    });
}

/// An attempt in which `script` has succeeded.
#[track_caller]
fn after(tree: &Tree, script: &str) -> Attempt {
    let mut attempt = tree.begin(&AttemptOptions::default()).unwrap();
    assert!(attempt.run(Step::shell("builder", script).detached()).unwrap().succeeded(), "{script}");
    attempt
}

/// What this process holds that can be counted exactly.
#[derive(Debug, PartialEq)]
struct Held {
    descriptors: usize,
    threads: usize,
    /// Zombies too.
    children: usize,
    mounts: usize,
    files: usize,
}

impl Held {
    fn now() -> Self {
        let folders = ["OVERLAY_RUN_STATE_DIR", "TMPDIR", "TREE"].map(|name| std::env::var_os(name).unwrap());
        Self { files: folders.iter().map(|folder| disk_use(folder.as_ref()).0).sum(), ..Self::without_files() }
    }

    /// Safe to call while files are being deleted in the background.
    fn without_files() -> Self {
        let entries = |dir| fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
        let status = |dir: &Path| fs::read_to_string(dir.join("status")).unwrap_or_default();
        let parent = format!("PPid:\t{}\n", std::process::id());
        Self {
            descriptors: entries("/proc/self/fd").count(),
            threads: entries("/proc/self/task").filter(|task| !is_exiting(task)).count(),
            children: entries("/proc").filter(|process| status(process).contains(&parent)).count(),
            mounts: fs::read_to_string("/proc/self/mounts").unwrap().lines().count(),
            files: 0,
        }
    }

    /// Returns once there is no child, and there are as many threads and descriptors as here.
    fn wait_for_background_work(&self) {
        let is_over = |now: Self| (now.children, now.threads, now.descriptors) == (0, self.threads, self.descriptors);
        while !is_over(Self::without_files()) {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

/// A thread that was joined is still listed for a moment.
fn is_exiting(task: &Path) -> bool {
    const PF_EXITING: u64 = 4;
    let stat = fs::read_to_string(task.join("stat")).unwrap_or_default();
    let flags = stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(6)?.parse::<u64>().ok());
    flags.is_none_or(|flags| flags & PF_EXITING != 0)
}

/// The number of names at and beneath `path`, and the bytes in its files.
fn disk_use(path: &Path) -> (usize, u64) {
    let status = path.symlink_metadata().unwrap();
    if !status.is_dir() {
        return (1, status.len());
    }
    let within = fs::read_dir(path).unwrap().map(|entry| disk_use(&entry.unwrap().path()));
    within.fold((1, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1))
}

fn resident_kib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

/// Each way for an attempt to end, in turn.
fn one_attempt(tree: &Tree, number: usize) {
    let mut options = AttemptOptions::default();
    options.no_trash = true;
    let mut attempt = tree.begin(&options).unwrap();
    assert!(
        attempt
            .run(Step::shell("builder", format!("echo {number:03} >count; sleep 60 &")).detached())
            .unwrap()
            .succeeded()
    );
    match number % 5 {
        0 | 1 => assert_eq!(attempt.commit().unwrap().outcome, Outcome::Committed),
        2 => tree.discard(&attempt.keep().unwrap().attempt).unwrap(),
        3 => {
            let savepoint = attempt.savepoint().unwrap();
            assert!(!attempt.run(Step::shell("fix", "echo more >>count; kill -KILL $$")).unwrap().succeeded());
            attempt.return_to(&savepoint).unwrap();
            attempt.roll_back().unwrap();
        }
        _ => {
            let missing = attempt.run(Step::new("fix", ["./missing"])).unwrap_err();
            assert_eq!(missing.kind(), ErrorKind::CommandNotFound);
        }
    }
}

#[test]
fn five_hundred_attempts_in_a_row_leak_nothing() {
    hosted("", |tree| {
        let state = std::env::var_os("OVERLAY_RUN_STATE_DIR").unwrap();
        let measure = |attempts: std::ops::Range<usize>| {
            attempts.for_each(|number| one_attempt(tree, number));
            (Held::now(), resident_kib(), disk_use(state.as_ref()).1)
        };
        // By then the undo records have reached their limit.
        let (before, memory, disk) = measure(0..150);
        assert_eq!(tree.log().unwrap().len(), Retention::default().count);
        let (held, memory_after, disk_after) = measure(150..500);
        assert_eq!((&held, held.children), (&before, 0));
        assert!(memory_after < 16 << 10, "{memory_after} KiB has room for one of fuser's buffers, cleared in full");
        assert!(memory_after < memory + 1024, "from {memory} KiB to {memory_after} KiB");
        assert!(disk_after < disk + disk / 10, "from {disk} bytes to {disk_after}");
        assert_eq!(fs::read_to_string("count").unwrap(), "496\n");
    });
}

#[test]
fn a_dropped_attempt_is_restored_and_a_host_that_adopts_orphans_gets_no_zombie_from_the_deleter() {
    hosted("", |tree| {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid())).unwrap();
        drop(after(tree, "echo dropped >file"));
        after(tree, "echo rolled back >file").roll_back().unwrap();
        let history = tree.history(None).unwrap();
        assert_eq!(Vec::from_iter(history.iter().map(|past| past.outcome)), [Outcome::RolledBack; 2]);
        let mut options = AttemptOptions::default();
        options.name = Some(tree.restore(&history[1].reference, &Default::default()).unwrap());
        drop(tree.open(&options).unwrap());
        assert_eq!(tree.open(&options).unwrap().commit().unwrap().commit, Some(1));
        assert_eq!((&*fs::read_to_string("file").unwrap(), tree.history(None).unwrap().len()), ("dropped\n", 2));

        let (before, garbage) =
            (Held::now(), Path::new(&std::env::var_os("OVERLAY_RUN_STATE_DIR").unwrap()).join("garbage"));
        fs::create_dir_all(&garbage).unwrap();
        (0..100).for_each(|number| fs::write(garbage.join(number.to_string()), "").unwrap());
        drop(after(tree, "true"));
        before.wait_for_background_work();
        assert_eq!(fs::read_dir(&garbage).unwrap().count(), 0);
    });
}

#[test]
fn an_outside_edit_after_a_quick_discard_does_not_reach_the_trash() {
    hosted("", |tree| {
        fs::create_dir("dir").unwrap();
        let (before, state) = (Held::now(), PathBuf::from(std::env::var_os("OVERLAY_RUN_STATE_DIR").unwrap()));
        // Only a run that lasts a while watches the tree.
        let script = "echo ours >dir/file; touch -d 2001-01-01 dir; sleep 1.5; ls -l . dir >/dev/null";
        let report = after(tree, script).end(Ending::Discard(0));
        let discarded = disk_use(&state);
        fs::set_permissions("dir", fs::Permissions::from_mode(0o700)).unwrap();
        before.wait_for_background_work();
        assert_eq!((report.omits_changes, disk_use(&state)), (true, discarded));

        let mut options = AttemptOptions::default();
        options.name = Some(tree.restore(&report.attempt, &Default::default()).unwrap());
        tree.open(&options).unwrap().commit().unwrap();
        assert_eq!(fs::read_to_string("dir/file").unwrap(), "ours\n");
    });
}

#[test]
fn attempts_in_threads_are_blind_to_each_other_and_all_land() {
    const THREADS: usize = 8;
    hosted("", |tree| {
        let (before, all_there) = (Held::without_files(), Barrier::new(THREADS));
        let work = |number| {
            // Nothing may panic between the waits, or the others would wait for ever.
            let mut attempt = tree.begin(&AttemptOptions::default());
            let mut run = |script| attempt.as_mut().ok()?.run(Step::shell("builder", script).detached()).ok();
            let wrote = run(format!("echo {number} >file-{number}"));
            all_there.wait();
            let looked = run(format!(r#"test "$(ls)" = file-{number}"#));
            all_there.wait();
            assert!(wrote.unwrap().succeeded() && looked.unwrap().succeeded());
            attempt.unwrap()
        };
        // Each outlives the thread that began it, and is committed by another.
        let attempts = std::thread::scope(|scope| {
            let threads: [_; THREADS] = std::array::from_fn(|number| scope.spawn(move || work(number)));
            threads.map(|thread| thread.join().unwrap())
        });
        std::thread::scope(|scope| {
            let land = |mut attempt: Attempt| {
                assert!(attempt.run(Step::shell("verify", "ls >/dev/null").detached()).unwrap().succeeded());
                attempt.commit().unwrap()
            };
            for thread in attempts.map(|attempt| scope.spawn(move || land(attempt))) {
                assert_eq!(thread.join().unwrap().changes.len(), 1);
            }
        });
        for number in 0..THREADS {
            assert_eq!(fs::read_to_string(format!("file-{number}")).unwrap(), format!("{number}\n"));
        }
        assert_eq!(Held::without_files(), before);
    });
}

#[test]
fn dropping_an_attempt_rolls_it_back_even_in_a_panic() {
    hosted("", |tree| {
        fs::write("old", "old").unwrap();
        let mut everything = overlay_run::GcOptions::default();
        everything.trash = true;
        drop(after(tree, "true"));
        tree.gc(&everything).unwrap();
        let before = (Snapshot::exact(tree.path()), Held::now());
        let script = "rm old; mkdir new; echo x >new/file";
        drop(after(tree, script));
        let unwound = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let _attempt = after(tree, script);
            std::panic::resume_unwind(Box::new("quietly"))
        }));
        assert!(unwound.is_err() && tree.kept().unwrap().is_empty());
        assert_eq!(tree.gc(&everything).unwrap().collected.trash, 2);
        assert_eq!((Snapshot::exact(tree.path()), Held::now()), before);
    });
}

#[test]
fn only_the_steps_print_even_when_things_go_wrong() {
    hosted("from the step\n", |tree| {
        let mut attempt = after(tree, "echo from the step; echo ours >file");
        let slow = Step::new("verify", ["sleep", "60"]).timeout(Duration::from_millis(20));
        assert!(attempt.run(slow).unwrap().timed_out);
        assert_eq!(attempt.run(Step::new("fix", ["./file"])).unwrap_err().kind(), ErrorKind::CommandNotRunnable);
        fs::write("file", "theirs").unwrap();
        assert_eq!(attempt.commit().unwrap_err().kind(), ErrorKind::Conflict);
        assert_eq!(tree.kept().unwrap().len(), 1);
    });
}

/// A verifier, a fixer, and ideas that pass, need the fixer, are past fixing, and fail.
const LOOP: [&str; 6] = [
    "! grep -qr 'bad\\|ugly' .",
    "sed -i s/ugly/neat/ *",
    "echo good >a",
    "echo ugly >b",
    "echo bad >a",
    "rm a; false",
];
const LOOP_PRINTS: &str = "\
committed: echo good >a
  a by builder
committed: echo ugly >b
  b by builder, fix:1
rolled back: echo bad >a
rolled back: rm a; false
";

fn assert_improved(tree: &Path) {
    assert_eq!(["a", "b"].map(|name| fs::read_to_string(tree.join(name)).unwrap()), ["good\n", "neat\n"]);
}

#[test]
fn the_rust_example_commits_the_ideas_that_pass() {
    hosted(LOOP_PRINTS, |tree| {
        builder_loop::run(&LOOP.map(String::from)).unwrap();
        assert_improved(tree.path());
    });
}

#[test]
fn the_python_example_commits_the_ideas_that_pass() {
    if !needs::tool("python3") {
        return;
    }
    let scratch = Scratch::new();
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/builder_loop.py");
    assert_eq!(scratch.command("python3").arg(example).args(LOOP).run().succeeds().stdout, LOOP_PRINTS);
    assert_improved(&scratch.tree);
}

#[test]
fn warm_attempts_share_their_caches_and_leave_nothing_in_the_host() {
    hosted("", |tree| {
        fs::write("f", "old").unwrap();
        let mut options = AttemptOptions::default();
        options.warm = Some(Duration::from_secs(600));
        // The server is the `overlay-run` on `PATH`, whose first directory is the scratch one.
        std::os::unix::fs::symlink(std::env::var_os("OVERLAY_RUN").unwrap(), "../bin/overlay-run").unwrap();
        let reads = || {
            let mut attempt = tree.begin(&options).unwrap();
            assert!(attempt.run(Step::shell("builder", "grep -q old f").detached()).unwrap().succeeded());
            attempt.commit().unwrap().requests.get("read").copied()
        };
        assert_eq!(reads(), Some(1));
        let before = Held::without_files();
        assert_eq!([reads(), reads()], [None; 2]);
        assert_eq!(Held::without_files(), before);
        assert!(tree.stop_warm().unwrap() && !tree.stop_warm().unwrap());
    });
}
