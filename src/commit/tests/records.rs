//! Undo across several commits, and retention.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use super::crashes::crash_at_the_commit_point;
use super::fixture::{Fault, FaultyDisk, Fixture, lock};
use super::script::rel;
use crate::change::{Base, Body, Content, Known, Node, RelPath};
use crate::commit::lock::lock_on;
use crate::commit::prune::prune_on;
use crate::commit::transaction::Source;
use crate::commit::{Classifier, Options, Part, Policy, RETENTION, Record, log, prune, record};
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
    let annotate = || Ok(crate::commit::Annotations { note: text.into(), ..Default::default() });
    let options = Options { annotate: Some(&annotate), ..Options::default() };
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

/// A repository that ignores `target`, and has the files whose names begin with `git`.
struct ByName;

impl Classifier for ByName {
    fn ignored_dirs(&self, _: &Record) -> BTreeSet<RelPath> {
        [rel("target")].into()
    }

    fn is_in_git(&self, _: &Record, _: usize, files: &[(&RelPath, &Node)]) -> Vec<bool> {
        files.iter().map(|(path, _)| path.name().starts_with(b"git")).collect()
    }
}

/// No limit, and no only copy is due.
fn policy() -> Policy<'static> {
    let (count, age, size, announced_before) = (usize::MAX, Duration::MAX, u64::MAX, SystemTime::UNIX_EPOCH);
    Policy { count, age, size, announced_before, is_thorough: false, tree_is_gone: false, classifier: &ByName }
}

#[test]
fn retention_is_bounded_by_count_size_and_age_but_keeps_the_newest() {
    let fixture = Fixture::new("", "mkdir d; write d/f first");
    fixture.commit().unwrap();
    ["2", "33", "444", "5555"].iter().for_each(|text| commit_text(&fixture, text));
    let after = |policy| (prune(&fixture.store, &policy).unwrap().records, ids(&fixture).len());
    assert_eq!(after(policy()), (0, 5));
    assert_eq!(after(Policy { count: 4, ..policy() }), (1, 4));
    let size = log(&fixture.store).unwrap()[..3].iter().map(|info| info.bytes).sum();
    assert_eq!(after(Policy { size, ..policy() }), (1, 3));
    let in_use = record(&fixture.store, 4).unwrap();
    assert_eq!(after(Policy { age: Duration::ZERO, ..policy() }), (1, 2));
    drop(in_use);
    assert_eq!(after(Policy { count: 0, age: Duration::ZERO, size: 0, ..policy() }), (1, 1));
    assert_eq!(ids(&fixture), [5]);
}

#[test]
fn pruning_and_sweeping_spare_an_unfinished_journal_and_its_attempt() {
    let fixture = Fixture::new("write f old", "write f !new");
    crash_at_the_commit_point(&fixture, false, false, &Options::default());
    prune(&fixture.store, &Policy { count: 0, age: Duration::ZERO, size: 0, ..policy() }).unwrap();
    fixture.store.sweep().unwrap();
    fixture.recover();
    assert!(!fixture.assert_whole());
}

/// Three commits. The first displaced files of every tier, and the second only what the first wrote.
fn with_every_tier() -> Fixture {
    let tree = "mkdir target; write target/o o; mkdir e; write e/draft mine; write e/git-a 1; write git-b 2";
    let fixture = Fixture::new(tree, "rm target; rm e; rm git-b; mkdir d; write d/f first");
    fixture.commit().unwrap();
    ["2", "3"].iter().for_each(|text| commit_text(&fixture, text));
    fixture
}

/// The saved files of the first commit that are still on disk. Asserts that each of the others is listed as lost.
#[track_caller]
fn saved_files(fixture: &Fixture) -> Vec<String> {
    let Record { info, changes, contents, .. } = record(&fixture.store, 1).unwrap();
    let mut present = Vec::new();
    for (path, node) in &changes.roots[0].after {
        match &node.body {
            Body::File { content, .. } if content.open(&contents).is_ok() => present.push(path.to_string()),
            Body::File { .. } => assert!(info.losses.lost.iter().any(|lost| path.is_within(&lost.path)), "{path}"),
            _ => {}
        }
    }
    present
}

#[test]
fn pruning_that_stops_at_any_call_promises_no_missing_file_and_is_finished_by_the_next() {
    let policy = Policy { count: 1, size: 0, ..policy() };
    for fault in [Fault::Crash, Fault::Fail, Fault::Full] {
        for call in 0.. {
            let (fixture, disk) = (with_every_tier(), FaultyDisk::with(fault(call)));
            let pruned = prune_on(&disk, &fixture.store, &policy).unwrap();
            assert_eq!(pruned.failure.is_some(), disk.struck.load(Relaxed));
            assert!(saved_files(&fixture).contains(&"e/draft".into()));
            let again = prune_on(&FaultyDisk::default(), &fixture.store, &policy).unwrap();
            assert_eq!((saved_files(&fixture), ids(&fixture)), (vec!["e/draft".into()], vec![3, 1]));
            assert_eq!((again.expiring.len(), again.expired.len()), (1, 0));
            if pruned.failure.is_none() {
                assert!(call > 5);
                break;
            }
        }
    }
}

#[test]
fn damage_to_prunings_own_files_loses_no_only_copy_and_hides_no_loss() {
    let fixture = with_every_tier();
    prune(&fixture.store, &Policy { count: 2, size: 1 << 20, ..policy() }).unwrap();
    for entry in std::fs::read_dir(fixture.store.folder().join(RETENTION)).unwrap() {
        std::fs::write(entry.unwrap().path(), [7; 100]).unwrap();
    }
    assert_eq!(saved_files(&fixture), ["e/draft"]);
    let policy = Policy { count: 1, age: Duration::ZERO, announced_before: SystemTime::now(), ..policy() };
    let pruned = prune(&fixture.store, &policy).unwrap();
    assert_eq!((saved_files(&fixture), ids(&fixture)), (vec!["e/draft".into()], vec![3, 1]));
    assert_eq!((pruned.expiring.len(), pruned.expired.len()), (1, 0));
}

#[test]
fn after_a_fault_at_any_call_a_part_counts_as_undone_only_if_it_is_back() {
    let part = Part { paths: vec![rel("e/draft")], ..Part::default() };
    for fault in [Fault::Crash, Fault::Fail, Fault::Full] {
        for call in 0.. {
            let fixture = Fixture::new("mkdir e; write e/draft mine; write e/other x", "rm e; write new n");
            fixture.commit().unwrap();
            let (disk, first) = (FaultyDisk::with(fault(call)), record(&fixture.store, 1).unwrap());
            let mut changes = first.changes.clone();
            changes.roots[0] = changes.roots[0].split(|path| part.paths.contains(path)).0;
            let options = Options { part: Some(&part), ..Options::default() };
            let undone = lock_on(&disk, &fixture.store, &[changes.roots[0].root.clone()], &|_, _| Vec::new())
                .and_then(|locked| locked.land(&disk, Source::Record(&first), &changes, &options));
            fixture.recover();
            let info = record(&fixture.store, 1).unwrap().info;
            assert_eq!((info.undone, info.undone_parts.len()), (false, usize::from(undone.is_ok())));
            if undone.is_ok() {
                assert_eq!([fixture.read("e/draft"), fixture.read("new")], ["mine", "n"]);
                assert!(!fixture.tree.join("e/other").exists());
            } else {
                fixture.assert_looks(&fixture.new);
                fixture.undo_on(&FaultyDisk::default(), 1).unwrap();
                fixture.assert_looks(&fixture.old);
            }
            if !disk.struck.into_inner() {
                assert!(undone.is_ok() && call > 5);
                break;
            }
        }
    }
}
