//! The log under faults: a failure or a crash at every call, and a cut or a flipped bit at every byte.

use std::cell::{Cell, RefCell};
use std::fs;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tempfile::TempDir;

use super::disk::{Call, HOOK};
use super::{Header, LOG, MarkKind};
use crate::change::{Body, ChangeSet, Content, Meta, Node, RelPath, Root, RootChanges};
use crate::error::Result;
use crate::store::{AttemptLock, GUARD, Manifest, Name, Store, format, run_file};

struct Fixture {
    _temp: TempDir,
    store: Store,
    name: Name,
}

impl Fixture {
    fn new() -> Self {
        // Syncs cost nothing in memory, and these tests make thousands.
        let temp = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
        let store = Store::open(&temp.path().join("state"), temp.path()).unwrap();
        Self { _temp: temp, store, name: Name::new("one").unwrap() }
    }

    /// With runs 1 to `count` kept, in this format.
    fn with_runs(count: u8, format: u32) -> Self {
        let it = Self::new();
        let attempt_lock = it.lock();
        for number in 1..=count {
            let run = it.run_in(&attempt_lock, number);
            match format {
                1 => {
                    let file = fs::File::create(it.path(&run_file(u64::from(number) + 3))).unwrap();
                    format::write(file, Manifest::MAGIC, &run).unwrap()
                }
                _ => attempt_lock.save(&run).unwrap(),
            }
        }
        drop(attempt_lock);
        it
    }

    fn lock(&self) -> AttemptLock {
        self.store.lock_attempt(Some(&self.name)).unwrap()
    }

    fn path(&self, file: &str) -> PathBuf {
        self.store.attempts_dir().join("one").join(file)
    }

    fn manifest(&self, files: impl IntoIterator<Item = (String, Content)>) -> Manifest {
        let file = |(name, content): (String, Content)| {
            let (body, meta) =
                (Body::File { content, size: 0 }, Meta { mode: libc::S_IFREG | 0o644, ..Meta::default() });
            (RelPath::new(name).unwrap(), Node { body, meta, from: None, link: None, by: Default::default() })
        };
        let (root, after) = (Root::at(self.store.tree()).unwrap(), files.into_iter().map(file).collect());
        let changes = ChangeSet { roots: vec![RootChanges { root, after, ..RootChanges::default() }] };
        Manifest { changes, ..Manifest::default() }
    }

    /// A state that differs from the one before by an addition, a removal, an append and a note.
    fn run(&self, number: u8) -> Manifest {
        let stored = (format!("file-{number}"), Content::Stored(RelPath::new(number.to_string()).unwrap()));
        let grown = ("grown".into(), Content::inline((0..200 + number).collect()));
        Manifest { notes: [("note".into(), vec![number].into())].into(), ..self.manifest([stored, grown]) }
    }

    fn run_in(&self, attempt_lock: &AttemptLock, number: u8) -> Manifest {
        fs::write(attempt_lock.folder().join(format!("contents/{number}")), "").unwrap();
        self.run(number)
    }

    fn die_in_run(&self, number: u8) {
        let attempt_lock = self.lock();
        attempt_lock.reserve_room();
        attempt_lock.log(&self.run_in(&attempt_lock, number)).unwrap();
        attempt_lock.abandon_run();
    }

    /// Logs the state `number` within an unfinished run, and marks it.
    fn mark(&self, attempt_lock: &AttemptLock, number: u8, kind: MarkKind) -> Result<()> {
        attempt_lock.log(&Manifest { unfinished: Some(vec![1].into()), ..self.run_in(attempt_lock, number) })?;
        attempt_lock.appender().mark(kind, Vec::new()).map(drop)
    }

    /// With run 1 and the checkpoints 2 and 3, and stopped in the state 4.
    fn with_checkpoints() -> Self {
        let it = Self::with_runs(1, 2);
        let attempt_lock = it.lock();
        [2, 3].into_iter().for_each(|number| it.mark(&attempt_lock, number, MarkKind::Checkpoint(None)).unwrap());
        attempt_lock.take_no_number();
        attempt_lock.save(&it.run_in(&attempt_lock, 4)).unwrap();
        drop(attempt_lock);
        it
    }

    fn trash_dead_run(&self, attempt_lock: &AttemptLock) -> Result<()> {
        attempt_lock.trash_run(&attempt_lock.load_dead_run()?.unwrap().0, Vec::new())
    }

    /// Keeps a dead run, as the next command would. Returns the number of each kept run, having checked that it is whole.
    fn recovered(&self) -> Vec<u8> {
        let attempt_lock = self.lock();
        if let Some((dead, _)) = attempt_lock.load_dead_run().unwrap() {
            attempt_lock.save(&dead).unwrap();
        }
        attempt_lock.release().unwrap();
        let attempt_lock = self.lock();
        let check = |run: Manifest| {
            let number = run.notes["note"][0];
            assert_eq!(Manifest { unfinished: None, ..run }, self.run(number));
            assert!(self.path(&format!("contents/{number}")).exists(), "{number}");
            number
        };
        let runs: Vec<_> = (1..).map_while(|count| attempt_lock.load_run(count).unwrap()).map(check).collect();
        assert_eq!(self.store.kept().unwrap().first().map_or(0, |kept| kept.runs), runs.len());
        runs
    }

    fn wasteful(&self, salt: u8) -> Manifest {
        let bytes = (0..100_000u32).map(|at| (at as u8).wrapping_mul(2 * (salt % 100) + 1).wrapping_add(salt));
        self.manifest([("large".into(), Content::inline(bytes.collect()))])
    }
}

fn with_hook<T>(hook: impl FnMut(Call) -> std::io::Result<()> + 'static, act: impl FnOnce() -> T) -> T {
    HOOK.set(Some(Box::new(hook)));
    let result = act();
    HOOK.set(None);
    result
}

/// A hook that fails the call `number` and, if it `crashes`, every later one. Also returns its count of the calls.
fn fault_at(number: u32, crashes: bool) -> (impl FnMut(Call) -> std::io::Result<()>, Rc<Cell<u32>>) {
    let calls = Rc::new(Cell::new(0));
    let counted = calls.clone();
    let hook = move |_| match counted.replace(counted.get() + 1) {
        call if call == number || (crashes && call > number) => Err(rustix::io::Errno::IO.into()),
        _ => Ok(()),
    };
    (hook, calls)
}

/// Calls `act` with a failure, and with a crash, at each call in turn. The runs must then be `old` or `new`.
fn fault_every_call(
    make: impl Fn() -> Fixture,
    act: impl Fn(&Fixture, &AttemptLock) -> Result<()>,
    old: &[u8],
    new: &[u8],
) {
    for crashes in [false, true] {
        for number in 0.. {
            let (it, (hook, calls)) = (make(), fault_at(number, crashes));
            let result = with_hook(hook, || {
                let attempt_lock = it.lock();
                act(&it, &attempt_lock).inspect_err(|_| {
                    if crashes {
                        attempt_lock.abandon_run();
                    }
                })
            });
            let is_migrating = it.path("run.4").exists() && it.path(LOG).exists();
            assert!(!is_migrating || it.path(GUARD).exists(), "call {number}: format 1 could add a run");
            let runs = it.recovered();
            assert!(runs == new || (runs == old && result.is_err()), "call {number}, {crashes}: {runs:?} {result:?}");
            if it.path(LOG).exists() {
                assert!(it.path(GUARD).exists(), "call {number}");
            }
            if calls.get() <= number {
                assert!(number > 3);
                break;
            }
        }
    }
}

#[test]
fn a_fault_at_any_call_of_keeping_or_migrating_loses_no_run() {
    let keep = |it: &Fixture, attempt_lock: &AttemptLock| attempt_lock.save(&it.run_in(attempt_lock, 9));
    fault_every_call(Fixture::new, keep, &[], &[9]);
    for format in [1, 2] {
        fault_every_call(|| Fixture::with_runs(2, format), keep, &[1, 2], &[1, 2, 9]);
    }
}

#[test]
fn a_fault_at_any_call_of_a_rewind_leaves_all_the_runs_or_the_first_ones() {
    for format in [1, 2] {
        let make = || Fixture::with_runs(3, format);
        fault_every_call(make, |_, attempt_lock| attempt_lock.truncate_runs(2, None), &[1, 2, 3], &[1, 2]);
        let replace = |it: &Fixture, attempt_lock: &AttemptLock| attempt_lock.truncate_runs(2, Some(&it.run(3)));
        fault_every_call(make, replace, &[1, 2, 3], &[1, 3]);
    }
}

#[test]
fn a_fault_at_any_call_of_a_checkpoint_of_a_kept_attempt_adds_that_number_or_none() {
    let checkpoint = |it: &Fixture, attempt_lock: &AttemptLock| {
        attempt_lock.appender().mark(MarkKind::Checkpoint(None), Vec::new())?;
        attempt_lock.take_no_number();
        attempt_lock.save(&it.run(2))
    };
    for format in [1, 2] {
        fault_every_call(|| Fixture::with_runs(2, format), checkpoint, &[1, 2], &[1, 2, 2]);
    }
}

#[test]
fn a_fault_at_any_call_of_a_return_leaves_all_the_numbers_or_the_first_ones() {
    let live = |it: &Fixture, attempt_lock: &AttemptLock| {
        for kind in [MarkKind::Snapshot, MarkKind::Return(2)] {
            attempt_lock.appender().mark(kind, Vec::new())?;
        }
        attempt_lock.take_no_number();
        attempt_lock.save(&it.run(2))
    };
    fault_every_call(Fixture::with_checkpoints, live, &[1, 2, 3], &[1, 2]);
    let kept = |it: &Fixture, attempt_lock: &AttemptLock| attempt_lock.truncate_runs(2, Some(&it.run(2)));
    fault_every_call(Fixture::with_checkpoints, kept, &[1, 2, 3], &[1, 2]);
}

#[test]
fn a_fault_at_any_call_of_a_fork_leaves_it_whole_or_empty_and_its_source_as_it_was() {
    let fork = |it: &Fixture, attempt_lock: &AttemptLock| {
        let (other, log) = (it.store.folder().join("other"), attempt_lock.appender());
        fs::create_dir(&other).unwrap();
        let shared = log.share(log.find(Some(2))?.unwrap(), &other);
        assert!(shared.is_err() || other.join(LOG).exists());
        assert!(!other.join(LOG).exists() || [1, 2].iter().all(|file| other.join(format!("contents/{file}")).exists()));
        assert!(!other.join("contents/3").exists());
        shared
    };
    fault_every_call(Fixture::with_checkpoints, fork, &[1, 2, 3], &[1, 2, 3]);
}

#[test]
fn a_fault_at_any_call_of_a_compaction_loses_no_run() {
    let make = || Fixture::with_runs(1, 2);
    let compact = |it: &Fixture, attempt_lock: &AttemptLock| {
        let mut run = it.run_in(attempt_lock, 9);
        run.unfinished = Some(vec![7; 50_000].into());
        attempt_lock.log(&run)?;
        attempt_lock.save(&Manifest { unfinished: Some(vec![1].into()), ..run })
    };
    fault_every_call(make, compact, &[1], &[1, 9]);
    let it = make();
    compact(&it, &it.lock()).unwrap();
    assert!(it.path(LOG).metadata().unwrap().len() < 2000);
}

#[test]
fn nothing_is_named_before_it_is_durable() {
    use Call::{Create, Remove, Rename, Sync, Write};
    let it = Fixture::with_runs(1, 1);
    let (attempt_lock, calls) = (it.lock(), Rc::new(RefCell::new(Vec::new())));
    let noted = calls.clone();
    let note = move |call| {
        noted.borrow_mut().push(call);
        Ok(())
    };
    with_hook(note, || attempt_lock.save(&it.run_in(&attempt_lock, 2)).unwrap());
    calls.borrow_mut().dedup();
    let migration = [Create, Write, Create, Write, Sync, Rename, Sync, Remove];
    // The batch, the content files, the mark, and the header.
    assert_eq!(calls.take(), [&migration[..], &[Write, Sync, Write, Sync, Write]].concat());
}

#[test]
fn a_log_cut_or_altered_at_any_byte_is_an_earlier_state_or_is_damaged() {
    let it = Fixture::with_runs(1, 2);
    let (attempt_lock, length) = (it.lock(), || it.path(LOG).metadata().unwrap().len() as usize);
    let mut ends = vec![length()];
    for number in [2, 3] {
        attempt_lock.log(&it.run_in(&attempt_lock, number)).unwrap();
        ends.push(length());
    }
    let whole = fs::read(it.path(LOG)).unwrap();
    for (at, cuts) in (0..whole.len()).flat_map(|at| [(at, true), (at, false)]) {
        let mut bytes = whole.clone();
        if cuts {
            bytes.truncate(at)
        } else {
            bytes[at] ^= 0x10
        }
        fs::write(it.path(LOG), bytes).unwrap();
        let (latest, kept) = (it.store.peek_running(&it.name), it.store.peek(&it.name));
        match ends.iter().filter(|&&end| end <= at).count() as u8 {
            0 => {
                let errors = [latest, kept].map(|read| read.unwrap_err().to_string());
                assert!(errors.iter().all(|error| error.contains("left in place")), "{at}: {errors:?}");
                assert_eq!((it.store.kept().unwrap().len(), it.store.sweep().unwrap()), (1, 0));
            }
            number => assert_eq!([latest, kept].map(|read| read.unwrap().0), [it.run(number), it.run(1)], "{at}"),
        }
    }
}

#[test]
fn a_dead_run_is_kept_up_to_its_last_whole_batch_and_a_lost_header_is_written_again() {
    let it = Fixture::with_runs(1, 2);
    let attempt_lock = it.lock();
    [2, 3].into_iter().for_each(|number| attempt_lock.log(&it.run_in(&attempt_lock, number)).unwrap());
    attempt_lock.abandon_run();
    drop(attempt_lock);
    let log = fs::read(it.path(LOG)).unwrap();
    fs::write(it.path(LOG), &log[..log.len() - 1]).unwrap();
    assert_eq!(it.recovered(), [1, 2]);
    assert!(!it.path("contents/3").exists());

    let marked = fs::read(it.path(LOG)).unwrap();
    fs::write(it.path(LOG), [&log[..Header::LENGTH], &marked[Header::LENGTH..], b"torn"].concat()).unwrap();
    assert_eq!(it.recovered(), [1, 2]);
    assert_eq!(fs::read(it.path(LOG)).unwrap(), marked);
}

#[test]
fn a_kept_run_whose_header_was_lost_stays_kept_when_the_dead_run_after_it_is_trashed() {
    let it = Fixture::with_runs(1, 2);
    it.die_in_run(2);
    let log = fs::read(it.path(LOG)).unwrap();
    fs::write(it.path(LOG), [&Header::EMPTY.encode(), &log[Header::LENGTH..]].concat()).unwrap();
    it.trash_dead_run(&it.lock()).unwrap();
    assert_eq!(it.recovered(), [1]);
    assert_eq!(it.store.peek_folder(&it.store.trash().unwrap()[0].path).unwrap().0, it.run(2));
}

#[test]
fn a_fault_at_any_call_of_trashing_a_dead_run_leaves_it_in_the_log_or_in_the_trash() {
    for (kept, crashes) in [(0, false), (0, true), (1, false), (1, true)] {
        for number in 0.. {
            let it = Fixture::with_runs(kept, 2);
            it.die_in_run(2);
            let (hook, calls) = fault_at(number, crashes);
            with_hook(hook, || {
                let attempt_lock = it.lock();
                it.trash_dead_run(&attempt_lock).unwrap_or_else(|_| attempt_lock.abandon_run());
            });
            let mut runs = it.recovered();
            let trashed = it.store.trash().unwrap().into_iter().map(|entry| it.store.peek_folder(&entry.path).unwrap());
            runs.extend(trashed.map(|(run, _)| run.notes["note"][0]));
            runs.dedup();
            assert_eq!(runs, [1, 2][usize::from(kept == 0)..], "call {number}, {crashes}");
            if calls.get() <= number {
                break;
            }
        }
    }
}

#[test]
fn a_dead_run_that_the_trash_cannot_take_stays() {
    let it = Fixture::new();
    it.die_in_run(1);
    fs::write(it.store.folder().join("trash"), "").unwrap();
    it.trash_dead_run(&it.lock()).unwrap_err();
    assert_eq!(it.recovered(), [1]);
}

#[test]
fn keeping_a_dead_run_gives_back_the_room_that_it_reserved() {
    use std::os::unix::fs::MetadataExt;
    let it = Fixture::new();
    it.die_in_run(1);
    assert_eq!(it.recovered(), [1]);
    assert!(it.path(LOG).metadata().unwrap().blocks() * 512 < 100_000);
}

#[test]
fn rewriting_one_file_leaves_the_log_short_and_readable_throughout() {
    let (it, is_done) = (Fixture::with_runs(1, 2), AtomicBool::new(false));
    let (attempt_lock, states) = (it.lock(), [1, 2, 3].map(|salt| it.wasteful(salt)));
    attempt_lock.log(&states[0]).unwrap();
    let longest = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                assert_eq!(it.store.peek(&it.name).unwrap().0, it.run(1));
                assert!(states.contains(&it.store.peek_running(&it.name).unwrap().0));
            }
        });
        let log = |state| attempt_lock.log(state).ok().and_then(|()| Some(it.path(LOG).metadata().ok()?.len()));
        let lengths: Option<Vec<_>> = states.iter().cycle().take(45).map(log).collect();
        is_done.store(true, Relaxed);
        lengths.unwrap().into_iter().max().unwrap()
    });
    assert!((1 << 20..2 << 20).contains(&longest), "{longest}");
    drop(attempt_lock);
    assert_eq!(it.recovered(), [1]);
}

#[test]
fn a_run_costs_the_log_only_what_it_changed() {
    let it = Fixture::new();
    let (attempt_lock, mut text) = (it.lock(), Vec::new());
    for run in 0..100 {
        text.extend(format!("line {run} of a text that every run adds to\n").bytes());
        let files = (0..=run).map(|file| (format!("file-{file}"), Content::inline(vec![1; 50])));
        let manifest = it.manifest(files.chain([("text".into(), Content::inline(text.clone()))]));
        attempt_lock.save(&manifest).unwrap();
    }
    assert!(it.path(LOG).metadata().unwrap().len() < 100 * 250);
}

#[test]
fn a_shared_attempt_has_the_ended_run_and_the_same_content_files() {
    use std::os::unix::fs::MetadataExt;
    for format in [1, 2] {
        let it = Fixture::with_runs(2, format);
        let (attempt_lock, other) = (it.lock(), it.store.folder().join("other"));
        attempt_lock.save_unsynced(&it.run_in(&attempt_lock, 3)).unwrap();
        fs::create_dir(&other).unwrap();
        attempt_lock.share_into(&other).unwrap();
        drop(attempt_lock);
        assert_eq!(it.recovered(), [1, 2]);
        let shared = it.store.lock_folder(&other, it.name.clone()).unwrap().unwrap();
        assert_eq!([1, 2, 3].map(|count| shared.load_run(count).unwrap().unwrap()), [1, 2, 3].map(|run| it.run(run)));
        let links = [1, 2, 3].map(|file| other.join(format!("contents/{file}")).metadata().unwrap().nlink());
        assert_eq!(links, [2, 2, 1]);
    }
}

#[test]
fn reading_an_attempt_in_format_1_does_not_migrate_it() {
    let it = Fixture::with_runs(2, 1);
    assert_eq!((it.recovered(), it.store.peek(&it.name).unwrap().0), (vec![1, 2], it.run(2)));
    assert_eq!(it.lock().load().unwrap(), Some(it.run(2)));
    assert!(!it.path(LOG).exists() && it.path("run.5").exists());
}
