//! Commits in difficult environments: containers, reboots, mounts inside the tree, full disks, and trees that move.

use std::fs;
use std::os::unix::fs::chown;

use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use super::crashes::{crash_at_the_commit_point, fault_every_call};
use super::fixture::{Fault, FaultyDisk, Fixture, State, as_an_ordinary_user, mount_tmpfs, recover, with_mounts};
use super::model::{command, seeded};
use super::script::{identity, run, snapshot, try_run};
use crate::commit::{Options, log};
use crate::sys::stat::Kind;

fn container() -> Fixture {
    let tree = "write f !old; mkdir dead/deep; write dead/deep/f !x; mkdir src/in; write src/in/f !f; write src/g !g; \
        mkdir out; write out/f !old; mkdir ro/in; chmod ro 555";
    let attempt = "write f !new; rm dead; mv src lib; write lib/g !new; rm out; mkdir out; write out/g !new; rm ro";
    Fixture::with(State::Container, tree, |dir| run(dir, attempt))
}

#[test]
fn directories_from_a_containers_image_are_moved_and_removed_whatever_call_fails() {
    with_mounts(|| [Fault::Fail, Fault::Crash].into_iter().for_each(|fault| fault_every_call(container, false, fault)));
}

#[test]
fn any_changes_in_a_container_land_and_can_be_undone() {
    with_mounts(|| {
        let test = |commands: Vec<String>| {
            let tree = "mkdir a/a; write a/a/a !1; write a/a/b 2; write a/b !3; mkdir b/b; write b/a !4; write c !5";
            let attempt = |dir: &_| commands.iter().for_each(|command| drop(try_run(dir, command)));
            let fixture = Fixture::with(State::Container, tree, attempt);
            match fixture.commit() {
                Ok(_) if log(&fixture.store).unwrap().is_empty() => {}
                Ok(receipt) => {
                    assert!(receipt.unfinished.is_none() && fixture.assert_whole());
                    fixture.undo_last().unwrap();
                    fixture.assert_looks(&fixture.old);
                }
                Err(error) => {
                    let is_dir = |seen: &super::script::Seen| seen.stat.kind() == Kind::Dir;
                    let gives_way = |path| fixture.new.get(path).is_some_and(|seen| !is_dir(seen));
                    assert!(fixture.old.iter().any(|(path, seen)| is_dir(seen) && gives_way(path)), "{error}");
                    assert!(error.to_string().contains("overlayfs") && !fixture.assert_whole());
                }
            }
            Ok(())
        };
        TestRunner::new(seeded(100)).run(&prop::collection::vec(command(), 1..20), test).unwrap();
    });
}

#[test]
fn a_draft_that_slips_into_a_directory_being_emptied_stays() {
    with_mounts(|| {
        let fixture = container();
        let before = |number| run(&fixture.tree, if number == 0 { "write dead/deep/draft mine" } else { "" });
        let receipt =
            fixture.commit_on(&FaultyDisk { before: Some(&before), ..FaultyDisk::default() }, &Options::default());
        assert!(receipt.unwrap().unfinished.unwrap().contains("dead/deep"));
        assert_eq!(fixture.read("dead/deep/draft"), "mine");
        assert!(recover(&fixture.store).unwrap().is_none());
    });
}

#[test]
fn a_kept_attempt_a_journal_and_an_undo_record_survive_a_reboot() {
    with_mounts(|| {
        let mut fixture = container();
        fixture.reboot();
        fixture.changes = fixture.store.peek(&fixture.name).unwrap().0.changes;
        crash_at_the_commit_point(&fixture, false, false, &Options::default());
        fixture.reboot();
        assert!(fixture.recover().unwrap().left.is_empty() && !fixture.assert_whole());
        fixture.reboot();
        fixture.commit().unwrap();
        assert!(fixture.assert_whole());
        fixture.reboot();
        fixture.undo_last().unwrap();
        fixture.assert_looks(&fixture.old);

        let fixture = container();
        fixture.outside("write f !odd");
        fixture.reboot();
        assert_eq!(fixture.commit().unwrap_err().conflicts(), [fixture.tree.join("f")]);
    });
}

#[test]
fn changes_land_in_and_across_a_mount_inside_the_tree() {
    with_mounts(|| {
        let mut fixture =
            Fixture::new("mkdir m; write f !f; write m/g g; write m/h h", "mv f m/f; mv m/g g; write m/h new");
        mount_tmpfs(&fixture.tree.join("m"), "mode=755");
        run(&fixture.tree, "write m/g g; write m/h h; touch m/g 1000; touch m/h 1000");
        fixture.old = snapshot(&fixture.tree);
        crash_at_the_commit_point(&fixture, false, false, &Options::default());
        fixture.recover();
        assert!(!fixture.assert_whole());
        fixture.commit().unwrap();
        assert!(fixture.assert_whole());
        fixture.undo_last().unwrap();
        fixture.assert_looks(&fixture.old);
        unmount(fixture.tree.join("m"), UnmountFlags::DETACH).unwrap();
    });
}

#[test]
fn a_directory_with_a_mount_point_in_it_is_not_removed() {
    with_mounts(|| {
        for point in ["d/f", "d/e"] {
            let fixture = Fixture::with(State::OtherFilesystem, "mkdir d/e; write d/f x", |dir| run(dir, "rm d"));
            let point = fixture.tree.join(point);
            mount_bind(&point, &point).unwrap();
            assert!(fixture.commit().unwrap_err().to_string().contains("mount point"));
            assert!(!fixture.assert_whole());
            unmount(&point, UnmountFlags::DETACH).unwrap();
        }
    });
}

#[test]
fn a_filesystem_that_really_is_full_refuses_the_commit_until_there_is_room() {
    with_mounts(|| {
        let fixture = Fixture::new("mkdir m; write f old", "write f new; write m/a !a; write m/b !b");
        mount_tmpfs(&fixture.tree.join("m"), "size=12k,mode=755");
        run(&fixture.tree, "write m/ballast x");
        let before = identity(&snapshot(&fixture.tree));
        assert!(fixture.commit().unwrap_err().to_string().contains("No space left"));
        assert_eq!(identity(&snapshot(&fixture.tree)), before);
        run(&fixture.tree, "rm m/ballast");
        fixture.commit().unwrap();
        assert!(fixture.assert_whole());
        unmount(fixture.tree.join("m"), UnmountFlags::DETACH).unwrap();
    });
}

#[test]
fn what_a_landed_commit_may_not_remove_does_not_hold_up_later_commands() {
    if !super::needs::root() {
        return;
    }
    let mut made = None;
    as_an_ordinary_user(|| {
        made =
            Some(Fixture::with(State::OtherFilesystem, "mkdir d/theirs; write d/theirs/f x", |dir| run(dir, "rm d")));
    });
    let fixture = made.unwrap();
    chown(fixture.tree.join("d/theirs"), Some(0), None).unwrap();
    as_an_ordinary_user(|| {
        assert!(fixture.commit().unwrap().unfinished.unwrap().contains("cannot remove"));
        assert!(recover(&fixture.store).unwrap().is_none());
        fixture.undo_last().unwrap();
        assert_eq!(fixture.read("d/theirs/f"), "x");
    });
}

#[test]
fn an_interrupted_commit_waits_for_its_tree_and_leaves_another_alone() {
    let fixture = Fixture::new("write f old", "write f new");
    crash_at_the_commit_point(&fixture, false, false, &Options::default());
    run(fixture.tree.parent().unwrap(), "mv tree away; mkdir tree; write tree/f other");
    assert!(recover(&fixture.store).unwrap_err().hint().unwrap().contains("move it back"));
    assert_eq!((fixture.read("f").as_str(), snapshot(&fixture.tree).len()), ("other", 2));
    fs::remove_dir_all(&fixture.tree).unwrap();
    run(fixture.tree.parent().unwrap(), "mv away tree");
    fixture.recover();
    assert!(!fixture.assert_whole());
}
