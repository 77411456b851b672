//! Compares commits with a model, which is a plain directory given the same changes. Undo must restore the original.

use std::os::unix::fs::MetadataExt;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::fixture::{Fault, FaultyDisk, Fixture, STATES, as_an_ordinary_user, lock, recover};
use super::script::{rel, run, snapshot, try_run};
use crate::change::{Body, Content, MAX_DEPTH};
use crate::commit::{Options, log};
use crate::store::Manifest;

pub fn seeded(cases: u32) -> Config {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn command() -> impl Strategy<Value = String> {
    let path = || "[abc](/[ab]){0,2}";
    (0..10, path(), path(), 0..100).prop_map(|(verb, one, other, number)| match verb {
        0 => format!("write {one} {number}"),
        1 => format!("write {one} !{number}"),
        2 => format!("mkdir {one}"),
        3 => format!("rm {one}"),
        4 => format!("chmod {one} {}", if number < 50 { 555 } else { 700 }),
        5..8 => format!("mv {one} {other}"),
        _ => format!("exchange {one} {other}"),
    })
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn any_changes_survive_a_crash_then_land_and_can_be_undone(
        commands in prop::collection::vec(command(), 1..20),
        state in prop::sample::select(&STATES[..]),
        plain_renames: bool,
        crash in 10..90usize,
    ) {
        let tree = "mkdir a/a; write a/a/a !1; write a/a/b 2; write a/b !3; mkdir b/b; write b/a !4; write c !5";
        let fixture = Fixture::with(state, tree, |dir| commands.iter().for_each(|command| drop(try_run(dir, command))));
        prop_assume!(!fixture.changes.is_empty());
        let disk = |fault| FaultyDisk { fault, plain_renames, ..FaultyDisk::default() };
        let _ = fixture.commit_on(&disk(Fault::Crash(crash)), &Options::default());
        prop_assert!(fixture.recover_on(&disk(Fault::None)).unwrap().is_none_or(|recovered| recovered.left.is_empty() && recovered.missing.is_empty()));
        if !fixture.assert_whole() {
            fixture.commit_on(&disk(Fault::None), &Options::default()).unwrap();
        }
        fixture.assert_looks(&fixture.new);
        fixture.undo_on(&disk(Fault::None), 1).unwrap();
        fixture.assert_looks(&fixture.old);
        fixture.undo_on(&disk(Fault::None), 2).unwrap();
        fixture.assert_looks(&fixture.new);
    }
}

fn assert_round_trip(tree: &str, attempt: &str) {
    for state in STATES {
        let fixture = Fixture::with(state, tree, |dir| run(dir, attempt));
        assert_eq!(fixture.commit().unwrap().unfinished, None);
        fixture.assert_looks(&fixture.new);
        fixture.undo_last().unwrap();
        fixture.assert_looks(&fixture.old);
    }
}

#[test]
fn read_only_directories_move_for_an_ordinary_user() {
    as_an_ordinary_user(|| {
        assert_round_trip(
            "mkdir a/b; write a/b/f x; chmod a/b 555; chmod a 555; mkdir gone/in; write gone/in/f x; chmod gone/in 500; \
             chmod gone 555; mkdir to; write ro x; chmod ro 444",
            "chmod a 755; mv a to/a; chmod to/a 555; write to/a/b/f new; rm gone; chmod to 555; \
             chmod ro 644; xattr ro note; chmod ro 444",
        );
    });
}

#[test]
fn every_kind_of_node_and_metadata_lands_and_comes_back() {
    assert_round_trip(
        "write big !x; grow big 2000000; fifo pipe; symlink to big; write x x; xattr x old; write one 1; link one two",
        "write big !y; grow big 3000000; mv pipe moved; fifo pipe; rm to; symlink to x; xattr x new; rm one; rm two; \
         write set id; chmod set 4755; mkdir d; xattr d note; chmod . 700",
    );
}

#[test]
fn the_deepest_path_lands_and_comes_back() {
    let deep = vec!["d"; MAX_DEPTH - 1].join("/");
    let files =
        |text| (1..MAX_DEPTH).map(|depth| format!("write {}/a {text};", &deep[..2 * depth - 1])).collect::<String>();
    let fixture =
        Fixture::new(&format!("mkdir {deep}; {}", files("old")), &format!("{} mkdir n/{}", files("new"), &deep[2..]));
    fixture.commit().unwrap();
    fixture.assert_looks(&fixture.new);
    fixture.undo_last().unwrap();
    fixture.assert_looks(&fixture.old);
}

#[test]
fn a_file_with_a_name_outside_the_tree_is_never_altered_there() {
    let mut fixture = Fixture::new("write f shared; write g shared", "chmod f 755; rm g");
    fixture.outside("link f ../f; link g ../g");
    fixture.changes.roots[0].before.values_mut().for_each(|base| base.known = crate::change::Known::Stamp);
    fixture.commit().unwrap();
    fixture.assert_looks(&fixture.new);
    assert_eq!(fixture.tree.join("../f").metadata().unwrap().mode(), fixture.old[&rel("f")].stat.mode);
    fixture.outside("write ../g edited");
    fixture.undo_last().unwrap();
    fixture.assert_looks(&fixture.old);
}

#[test]
fn a_content_file_is_linked_only_if_nothing_else_needs_it() {
    let mut fixture = Fixture::new("", "write a !same; write b !same; write kept !kept");
    let after = &mut fixture.changes.roots[0].after;
    after.get_mut(&rel("b")).unwrap().body = Body::File { content: Content::Stored(rel("1")), size: 5 };
    let linked = fixture.store.peek(&fixture.name).unwrap().1.stat(b"1").unwrap().unwrap().ino;
    let mut rest = Manifest { changes: fixture.changes.clone(), ..Manifest::default() };
    rest.changes.roots[0].after.retain(|path, _| *path == rel("kept"));
    fixture.commit_on(&FaultyDisk::default(), &Options { remainder: Some(&rest), ..Options::default() }).unwrap();
    fixture.assert_looks(&fixture.new);
    fixture.assert_unaliased();
    assert_eq!(snapshot(&fixture.tree)[&rel("a")].stat.ino, linked);
}

#[test]
fn several_roots_land_together_or_not_at_all() {
    let (mut fixture, other) = (Fixture::new("write f old", "write f new"), Fixture::new("write g old", "write g new"));
    fixture.changes.roots.extend(other.changes.roots.clone());
    let attempt_lock = fixture.store.lock_kept_attempt(&fixture.name).unwrap();
    let unlocked = lock(&fixture.store, &[]).unwrap().commit(&attempt_lock, &fixture.changes, Options::default());
    assert!(unlocked.unwrap_err().to_string().contains("not locked"));
    drop(attempt_lock);
    super::crashes::crash_at_the_commit_point(&fixture, false, false, &Options::default());
    assert!(!recover(&fixture.store).unwrap().unwrap().landed);
    assert_eq!([fixture.read("f"), other.read("g")], ["old", "old"]);
    fixture.commit().unwrap();
    assert_eq!([fixture.read("f"), other.read("g")], ["new", "new"]);
}

#[test]
fn no_changes_leave_no_record() {
    let fixture = Fixture::new("write f old", "");
    fixture.commit().unwrap();
    assert!(log(&fixture.store).unwrap().is_empty() && !fixture.is_kept());
}
