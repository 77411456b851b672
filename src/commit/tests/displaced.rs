//! Directories that are made again or removed, and displaced files that go missing.

use rustix::fs::OFlags;

use super::crashes::{FAULTS, crash_at_the_commit_point, fault_every_call};
use super::fixture::{FaultyDisk, Fixture, STATES, State, as_an_ordinary_user};
use super::script::{rel, run, snapshot};
use crate::commit::Options;
use crate::commit::disk::Call;
use crate::sys::dir::Dir;

const TREE: &str = "mkdir d/e; write d/f !old; write d/e/f old; write d/e/kept x; mkdir d/gone/in; write d/gone/in/f !x; \
    symlink d/gone/to f; chmod d/gone/in 555; mkdir kind; write kind/f x; chmod d/e 555";
const ATTEMPT: &str = "mkdir new/e; write new/f !new; write new/e/f new; chmod d/e 755; mv d/e/kept new/e/kept; rm d; \
    mv new d; xattr d note; chmod d 700; rm kind; write kind file";

fn remade(state: State) -> Fixture {
    Fixture::with(state, TREE, |dir| run(dir, ATTEMPT))
}

fn can_write_in(dir: &Dir) -> bool {
    dir.open_with(b"late", OFlags::WRONLY | OFlags::CREATE).is_ok()
}

#[test]
fn a_fault_at_any_call_leaves_remade_directories_whole() {
    as_an_ordinary_user(|| {
        for state in STATES {
            FAULTS.into_iter().for_each(|fault| fault_every_call(|| remade(state), false, fault));
        }
    });
}

#[test]
fn after_a_fault_at_any_call_remade_directories_stay_and_removed_ones_are_deleted_and_come_back() {
    for (state, fault) in STATES.into_iter().zip(FAULTS).chain([(STATES[0], FAULTS[1])]) {
        let fixture = remade(state);
        let disk = FaultyDisk::default();
        fixture.commit_on(&disk, &Options::default()).unwrap();
        let calls = disk.calls.into_inner();
        let last_step = calls.iter().rposition(|&call| call == Call::Exchange).unwrap();
        for number in last_step..=calls.len() {
            let fixture = remade(state);
            let held = ["d/gone", "d/gone/in", "kind"].map(|path| Dir::open(&fixture.tree.join(path)).unwrap());
            let landed = fixture.commit_on(&FaultyDisk::with(fault(number)), &Options::default()).is_ok();
            fixture.recover();
            if landed {
                assert!(!held.iter().any(can_write_in), "{number}");
                fixture.undo_last().unwrap();
            }
            fixture.assert_looks(&fixture.old);
            let now = snapshot(&fixture.tree);
            assert!(["d", "d/e"].map(rel).iter().all(|path| now[path].stat.ino == fixture.old[path].stat.ino));
        }
    }
}

#[test]
fn a_file_written_into_a_removed_directory_before_recovery_is_rescued() {
    for state in STATES {
        let fixture = remade(state);
        let held = Dir::open(&fixture.tree.join("d/gone")).unwrap();
        crash_at_the_commit_point(&fixture, false, true, &Options::default());
        assert!(can_write_in(&held));
        let rescued: Vec<_> = fixture.recover().unwrap().rescued.unwrap().read_dir().unwrap().collect();
        assert!(matches!(&rescued[..], [Ok(file)] if file.path().is_file()));
        fixture.undo_last().unwrap();
        assert_eq!(fixture.read("d/gone/in/f"), "!x");
    }
}

#[test]
fn recovery_names_each_displaced_file_that_was_deleted_from_its_slot() {
    for (state, plain_renames) in super::crashes::SETUPS {
        let fixture =
            Fixture::with(state, "write a lost; write b lost; write c safe; mkdir d; write d/f lost", |dir| {
                run(dir, "write a new; rm b; write c new; rm d")
            });
        crash_at_the_commit_point(&fixture, plain_renames, false, &Options::default());
        let place = if state == STATES[0] { fixture.store.commits_dir() } else { fixture.tree.clone() };
        for (path, _) in snapshot(&place).iter().filter(|(_, seen)| seen.bytes == b"lost") {
            run(&place, &format!("rm {path}"));
        }
        let recovered = fixture.recover_on(&FaultyDisk { plain_renames, ..FaultyDisk::default() }).unwrap().unwrap();
        assert_eq!(recovered.missing, ["a", "b", "d/f"].map(|path| fixture.tree.join(path)));
        assert_eq!(fixture.read("c"), "safe");
    }
}

#[test]
fn a_step_that_fails_with_exdev_is_taken_again_from_inside_the_tree() {
    let make = || Fixture::new("write a old; write b old; write c old", "write a new; write b new; rm c");
    let disk = FaultyDisk::default();
    make().commit_on(&disk, &Options::default()).unwrap();
    let crosses_at = disk.calls.into_inner().iter().rposition(|&call| call == Call::Exchange);
    let fixture = make();
    fixture.commit_on(&FaultyDisk { crosses_at, ..FaultyDisk::default() }, &Options::default()).unwrap();
    assert!(fixture.assert_whole() && fixture.store.commits_dir().join("1/copies").exists());
    fixture.undo_last().unwrap();
    fixture.assert_looks(&fixture.old);
}

#[test]
fn an_owner_or_group_that_the_user_cannot_give_to_an_edited_file_is_a_conflict() {
    for (uid, mode, conflicts) in [(1, "666", true), (65534, "664", true), (65534, "644", false)] {
        if !super::needs::root() {
            return;
        }
        as_an_ordinary_user(|| {
            let mut fixture = Fixture::new(&format!("write f old; chmod f {mode}"), "write f new");
            let node = fixture.changes.roots[0].after.get_mut(&rel("f")).unwrap();
            (node.from, node.meta.uid, node.meta.gid) = (Some(rel("f")), uid, 4321);
            assert_eq!(fixture.commit().is_err_and(|error| error.to_string().contains("lose its owner")), conflicts);
            assert_eq!(fixture.assert_whole(), !conflicts);
        });
    }
}
