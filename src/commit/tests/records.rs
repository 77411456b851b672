//! Undo across several commits, and retention.

use std::time::Duration;

use super::crashes::crash_at_the_commit_point;
use super::fixture::{FaultyDisk, Fixture, lock};
use super::script::rel;
use crate::change::{Base, Body, Content, Known};
use crate::commit::{Options, Retention, log, prune, record};
use crate::error::ErrorKind;
use crate::sys::stat::{Stat, Time};

/// Commits `text` over the file `d/f`, as a further attempt, through the real disk.
fn commit_text(fixture: &Fixture, text: &str) {
    let mut changes = fixture.changes.clone();
    let (root, path) = (&mut changes.roots[0], rel("d/f"));
    let locked = lock(&fixture.store, std::slice::from_ref(&root.root)).unwrap();
    let version = (&Stat::of(std::fs::File::open(fixture.tree.join("d/f")).unwrap()).unwrap()).into();
    root.before =
        [(path.clone(), Base { version, known: Known::Nothing, since: Time::now(), by: Default::default() })].into();
    root.after.retain(|other, _| *other == path);
    root.after.get_mut(&path).unwrap().body =
        Body::File { content: Content::inline(text.into()), size: text.len() as u64 };
    let options = Options { note: text.into(), ..Options::default() };
    locked.commit(&fixture.store.lock_attempt(None).unwrap(), &changes, options).unwrap();
}

fn ids(fixture: &Fixture) -> Vec<u64> {
    log(&fixture.store).unwrap().iter().map(|info| info.id).collect()
}

#[test]
fn commits_are_undone_newest_first_and_never_over_a_later_edit() {
    let fixture = Fixture::new("", "mkdir d; write d/f first");
    fixture.commit().unwrap();
    commit_text(&fixture, "second");
    assert_eq!(fixture.undo_on(&FaultyDisk::default(), 1).unwrap_err().kind(), ErrorKind::Conflict);
    let second = record(&fixture.store, 2).unwrap();
    assert_eq!((&second.note[..], second.info.changes), (&b"second"[..], 1));
    lock(&fixture.store, &[]).unwrap().undo(&second, &second.changes, Options::default()).unwrap();
    fixture.undo_on(&FaultyDisk::default(), 1).unwrap();
    fixture.assert_looks(&fixture.old);
    fixture.undo_last().unwrap();
    let log: Vec<_> = log(&fixture.store).unwrap().iter().map(|info| (info.undoes, info.undone)).collect();
    assert_eq!(log, [(Some(4), false), (Some(1), true), (Some(2), false), (None, true), (None, false)]);
}

#[test]
fn commits_from_several_threads_take_turns() {
    let fixture = Fixture::new("", "mkdir d; write d/f first");
    fixture.commit().unwrap();
    std::thread::scope(|scope| ["a", "b", "c", "d"].map(|text| scope.spawn(|| commit_text(&fixture, text))).len());
    assert_eq!(ids(&fixture), [5, 4, 3, 2, 1]);
}

#[test]
fn retention_is_bounded_by_count_size_and_age_but_keeps_the_newest() {
    let fixture = Fixture::new("", "mkdir d; write d/f first");
    fixture.commit().unwrap();
    ["2", "3", "4", "5"].iter().for_each(|text| commit_text(&fixture, text));
    let after = |retention| (prune(&fixture.store, &retention).unwrap().records, ids(&fixture).len());
    assert_eq!(after(Retention::default()), (0, 5));
    assert_eq!(after(Retention { count: 4, ..Retention::default() }), (1, 4));
    let size = log(&fixture.store).unwrap()[..3].iter().map(|info| info.bytes).sum();
    assert_eq!(after(Retention { size, ..Retention::default() }), (1, 3));
    let in_use = record(&fixture.store, 3).unwrap();
    assert_eq!(after(Retention { age: Duration::ZERO, ..Retention::default() }), (1, 2));
    drop(in_use);
    assert_eq!(after(Retention { count: 0, age: Duration::ZERO, size: 0 }), (1, 1));
    assert_eq!(ids(&fixture), [5]);
}

#[test]
fn pruning_and_sweeping_spare_an_unfinished_journal_and_its_attempt() {
    let fixture = Fixture::new("write f old", "write f !new");
    crash_at_the_commit_point(&fixture, false, false, &Options::default());
    prune(&fixture.store, &Retention { count: 0, age: Duration::ZERO, size: 0 }).unwrap();
    fixture.store.sweep().unwrap();
    fixture.recover();
    assert!(!fixture.assert_whole());
}
