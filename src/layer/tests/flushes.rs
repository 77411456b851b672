//! Replaying the flushes of a layer must give a state that the layer had.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::random::{Op, SPILLED, Visitor, op};
use super::*;
use crate::change::{ChangeSet, Content};
use crate::store::{AttemptLock, Manifest, Store};

/// A real log for a layer.
struct TestLog {
    logged: Logged,
    attempt_lock: AttemptLock,
    _state: TempDir,
}

impl TestLog {
    /// `kept` is what `layer` was resumed from.
    fn new(layer: &Layer, kept: RootChanges) -> Self {
        let state = TempDir::new().unwrap();
        let attempt_lock = Store::open(state.path(), layer.root().path()).unwrap().lock_attempt(None).unwrap();
        layer.track_changes(Box::new(|| {}), !kept.before.is_empty() || !kept.after.is_empty());
        let changes = ChangeSet { roots: vec![RootChanges { root: layer.root().clone(), ..kept }] };
        attempt_lock.log(&Manifest { changes, ..Manifest::default() }).unwrap();
        Self { logged: Logged::default(), attempt_lock, _state: state }
    }

    fn flush(&mut self, layer: &Layer) {
        let captured = layer.pause().capture().unwrap();
        let flush = layer.describe_captured(captured).unwrap();
        assert!(self.attempt_lock.appender().append(|batch| batch.update_root(0, &flush.delta)).unwrap());
        self.logged.update(flush);
    }

    fn replay(&self, layer: &Layer) -> RootChanges {
        let mut manifest = self.attempt_lock.appender().read(layer.root().path()).unwrap().unwrap();
        comparable(manifest.changes.roots.remove(0), layer)
    }
}

/// `changes` with the bytes of each file inline, and without the times that are read from the clock.
fn comparable(mut changes: RootChanges, layer: &Layer) -> RootChanges {
    changes.before.values_mut().for_each(|base| base.since = Default::default());
    for node in changes.after.values_mut() {
        if let Body::File { content, .. } = &mut node.body {
            *content = Content::inline(content.open(layer.contents().dir()).unwrap().read().unwrap());
        }
    }
    changes
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 160, ..Config::default() })]

    #[test]
    fn replaying_the_flushes_gives_the_changes(ops in vec((op(), 0..6), 1..60)) {
        let mut it = fixture(&[("a/a/a", b"1"), ("a/b", SPILLED), ("a/c", b""), ("b/a/b", b"2"), ("c", b"33")]);
        let (mut log, mut marks) = (TestLog::new(&it.layer, RootChanges::default()), Vec::new());
        for (salt, (op, then)) in (b'0'..).zip(&ops) {
            match op {
                Op::Mark => marks.push(it.layer.mark()),
                Op::Return(index) if !marks.is_empty() => {
                    marks.truncate(index + 1);
                    it.layer.return_to(*marks.last().unwrap()).unwrap();
                }
                Op::Resume => {
                    let kept = it.layer.changes().unwrap();
                    drop(log);
                    (it, marks) = (it.resumed(&kept), Vec::new());
                    log = TestLog::new(&it.layer, kept);
                }
                // Some writes put back the bytes that `c` had.
                _ => drop(Visitor(&it.layer, Vec::new()).apply(op, if salt % 2 == 0 { b'3' } else { salt })),
            }
            if *then < 2 {
                log.flush(&it.layer);
            }
            if *then == 0 {
                prop_assert_eq!(log.replay(&it.layer), comparable(it.layer.changes().unwrap(), &it.layer));
            }
        }
        log.flush(&it.layer);
        prop_assert_eq!(log.replay(&it.layer), comparable(it.layer.changes().unwrap(), &it.layer));
    }
}

#[test]
fn a_flush_beside_a_writer_has_no_half_rename_and_no_write_without_the_one_before() {
    let (it, is_done) = (fixture(&[("a", b"moves")]), AtomicBool::new(false));
    let mut log = TestLog::new(&it.layer, RootChanges::default());
    let files = ["first", "second"].map(|name| it.create(name, &0u64.to_le_bytes()));
    let states: Vec<_> = std::thread::scope(|scope| {
        scope.spawn(|| {
            for count in (1u64..).take_while(|_| !is_done.load(Relaxed)) {
                files.iter().for_each(|&file| it.layer.write(file, 0, &count.to_le_bytes(), &None).unwrap());
                if count % 2 == 1 { it.rename("a", "b") } else { it.rename("b", "a") }
            }
        });
        let mut flush = || {
            log.flush(&it.layer);
            log.replay(&it.layer)
        };
        let states = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| (0..150).map(|_| flush()).collect()));
        is_done.store(true, Relaxed);
        states.unwrap()
    });
    for state in states {
        let [first, second] = ["first", "second"].map(|name| match &state.after[&path(name)].body {
            Body::File { content: Content::Inline(bytes), .. } => u64::from_le_bytes(bytes[..].try_into().unwrap()),
            other => panic!("{other:?}"),
        });
        let is_moved = state.after.contains_key(&path("b"));
        assert_eq!(state.before.contains_key(&path("a")), is_moved);
        assert!(first == second || (first == second + 1 && is_moved == (second % 2 == 1)), "{state:?}");
    }
}

#[test]
fn a_flush_describes_only_what_changed() {
    let it = fixture(&[]);
    let mut log = TestLog::new(&it.layer, RootChanges::default());
    let files: Vec<_> = (0..20).map(|number| it.create(&number.to_string(), b"1")).collect();
    log.flush(&it.layer);
    assert!(!it.layer.is_dirty());
    it.layer.write(files[7], 0, b"2", &None).unwrap();
    assert!(it.layer.is_dirty());
    let captured = it.layer.pause().capture().unwrap();
    assert_eq!(paths(&it.layer.describe_captured(captured).unwrap().delta.set), [vec![], vec!["7"]]);
}

#[test]
fn a_large_file_that_was_put_back_leaves_the_log_once_it_is_quiet() {
    let it = fixture(&[("large", LARGE)]);
    let mut log = TestLog::new(&it.layer, RootChanges::default());
    it.layer.write(it.id("large"), 5, &LARGE[..1], &None).unwrap();
    for expected in [vec!["large"], vec![]] {
        assert!(it.layer.is_dirty());
        log.flush(&it.layer);
        assert_eq!(paths(&log.replay(&it.layer))[1], expected);
    }
    assert!(!it.layer.is_dirty());
}
