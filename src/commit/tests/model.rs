//! A commit gives what a plain directory gives, and undo gives back the original.

use std::os::unix::fs::MetadataExt;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::fixture::{Fault, Faulty, STATES, World, as_an_ordinary_user};
use super::script::{rel, run, snapshot, try_run};
use crate::change::{Body, Content, MAX_DEPTH};
use crate::commit::{Options, lock, log};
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
        let world = World::with(state, tree, |dir| commands.iter().for_each(|command| drop(try_run(dir, command))));
        prop_assume!(!world.changes.is_empty());
        let disk = |fault| Faulty { fault, plain_renames, ..Faulty::default() };
        let _ = world.commit_on(&disk(Fault::Crash(crash)), &Options::default());
        prop_assert!(world.recover_on(&disk(Fault::None)).unwrap().is_none_or(|recovered| recovered.left.is_empty() && recovered.missing.is_empty()));
        if !world.assert_whole() {
            world.commit_on(&disk(Fault::None), &Options::default()).unwrap();
        }
        world.assert_looks(&world.new);
        world.undo_on(&disk(Fault::None), 1).unwrap();
        world.assert_looks(&world.old);
        world.undo_on(&disk(Fault::None), 2).unwrap();
        world.assert_looks(&world.new);
    }
}

fn assert_round_trip(tree: &str, attempt: &str) {
    for state in STATES {
        let world = World::with(state, tree, |dir| run(dir, attempt));
        assert_eq!(world.commit().unwrap().unfinished, None);
        world.assert_looks(&world.new);
        world.undo_last().unwrap();
        world.assert_looks(&world.old);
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
    let world =
        World::new(&format!("mkdir {deep}; {}", files("old")), &format!("{} mkdir n/{}", files("new"), &deep[2..]));
    world.commit().unwrap();
    world.assert_looks(&world.new);
    world.undo_last().unwrap();
    world.assert_looks(&world.old);
}

#[test]
fn a_file_with_a_name_outside_the_tree_is_never_altered_there() {
    let mut world = World::new("write f shared; write g shared", "chmod f 755; rm g");
    world.outside("link f ../f; link g ../g");
    world.changes.roots[0].before.values_mut().for_each(|base| base.known = crate::change::Known::Stamp);
    world.commit().unwrap();
    world.assert_looks(&world.new);
    assert_eq!(world.tree.join("../f").metadata().unwrap().mode(), world.old[&rel("f")].stat.mode);
    world.outside("write ../g edited");
    world.undo_last().unwrap();
    world.assert_looks(&world.old);
}

#[test]
fn a_content_file_is_linked_only_if_nothing_else_needs_it() {
    let mut world = World::new("", "write a !same; write b !same; write kept !kept");
    let after = &mut world.changes.roots[0].after;
    after.get_mut(&rel("b")).unwrap().body = Body::File { content: Content::Stored(rel("1")), size: 5 };
    let linked = world.store.peek(&world.name).unwrap().1.stat(b"1").unwrap().unwrap().ino;
    let mut rest = Manifest { changes: world.changes.clone(), ..Manifest::default() };
    rest.changes.roots[0].after.retain(|path, _| *path == rel("kept"));
    world.commit_on(&Faulty::default(), &Options { remainder: Some(&rest), ..Options::default() }).unwrap();
    world.assert_looks(&world.new);
    world.assert_unaliased();
    assert_eq!(snapshot(&world.tree)[&rel("a")].stat.ino, linked);
}

#[test]
fn several_roots_land_together_or_not_at_all() {
    let (mut world, other) = (World::new("write f old", "write f new"), World::new("write g old", "write g new"));
    world.changes.roots.extend(other.changes.roots.clone());
    let claim = world.store.claim_kept(&world.name).unwrap();
    let unlocked = lock(&world.store, &[]).unwrap().commit(&claim, &world.changes, Options::default());
    assert!(unlocked.unwrap_err().to_string().contains("not locked"));
    drop(claim);
    super::crashes::crash_at_the_commit_point(&world, false, false, &Options::default());
    assert!(!crate::commit::recover(&world.store).unwrap().unwrap().landed);
    assert_eq!([world.read("f"), other.read("g")], ["old", "old"]);
    world.commit().unwrap();
    assert_eq!([world.read("f"), other.read("g")], ["new", "new"]);
}

#[test]
fn no_changes_leave_no_record() {
    let world = World::new("write f old", "");
    world.commit().unwrap();
    assert!(log(&world.store).unwrap().is_empty() && !world.is_kept());
}
