//! Commits of so many files that threads stage and swap them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::crashes::{FAULTS, GROUNDS, commit_point};
use super::fixture::{Faulty, STATES, State, World};
use super::script::{run, try_run};
use crate::commit::Options;
use crate::commit::disk::Call;
use crate::commit::journal::Journal;
use crate::commit::steps::batches::waves;
use crate::error::ErrorKind;
use crate::sys::dir::{Dir, path_of};

/// Enough of one kind of step for threads.
const MANY: usize = 140;

/// `line` for each number, which `#` stands for. `+` is the number after it.
fn each(line: &str) -> String {
    let numbered = |number: usize| line.replace('#', &number.to_string()).replace('+', &(number + 1).to_string());
    Vec::from_iter((0..MANY).rev().map(numbered)).join("; ")
}

/// Removals, replacements and additions that can go side by side, and a chain of renames that cannot.
fn many_swaps(state: State) -> World {
    let edits = each("rm gone#; write edit# !new#; write fresh# new#; write made/# !made#; mv log# log+");
    let tree = each("write gone# x; write edit# !old#; write log# #");
    World::with(state, &tree, |dir| run(dir, &format!("mkdir made; {edits}")))
}

#[test]
fn a_fault_among_threads_leaves_the_tree_whole() {
    for (state, plain_renames) in GROUNDS {
        let (world, point) = (many_swaps(state), commit_point(|| many_swaps(state)));
        // The steps are the last calls before the commit point.
        let moments = [20, 301].into_iter().chain((point - 4 * MANY..point - 2).step_by(67));
        for fault in moments.flat_map(|moment| FAULTS.map(|fault| fault(moment))) {
            world.commit_on(&Faulty { fault, plain_renames, ..Faulty::default() }, &Options::default()).unwrap_err();
            world.recover_on(&Faulty { plain_renames, ..Faulty::default() }).unwrap();
            assert!(!world.assert_whole(), "{fault:?}");
        }
        world.commit_on(&Faulty { plain_renames, ..Faulty::default() }, &Options::default()).unwrap();
        assert!(world.assert_whole());
        world.undo_last().unwrap();
        world.assert_looks(&world.old);
    }
}

#[test]
fn a_save_while_threads_swap_is_not_lost() {
    let edits = ["save edit7 mine", "write edit99 mine", "write gone5 mine", "write fresh50 mine"];
    for state in STATES {
        let point = commit_point(|| many_swaps(state));
        for (edit, moment) in edits.into_iter().cycle().zip((point - 4 * MANY..point).step_by(37)) {
            let (world, saved) = (many_swaps(state), AtomicBool::new(false));
            let save = |number| _ = saved.fetch_or(number == moment && try_run(&world.tree, edit).is_ok(), Relaxed);
            let result = world.commit_on(&Faulty { before: Some(&save), ..Faulty::default() }, &Options::default());
            assert!(result.err().is_none_or(|error| error.kind() == ErrorKind::Conflict), "{edit} at {moment}");
            assert!(saved.into_inner(), "{edit} at {moment}");
            assert_eq!(world.read(edit.split(' ').nth(1).unwrap()), "mine", "{edit} at {moment}");
        }
    }
}

#[test]
fn a_draft_that_reaches_a_removed_directory_during_the_last_sync_conflicts() {
    let make = || World::new(&format!("mkdir dead; {}", each("write f# old")), &format!("rm dead; {}", each("rm f#")));
    let (world, last_sync) = (make(), commit_point(make) - 1);
    let dead = Dir::open(&world.tree.join("dead")).unwrap();
    let slow_sync = |number| {
        if number == last_sync {
            std::thread::sleep(Duration::from_millis(100));
            run(&path_of(&dead), "write draft mine");
        }
    };
    let disk = Faulty { before: Some(&slow_sync), ..Faulty::default() };
    assert_eq!(world.commit_on(&disk, &Options::default()).unwrap_err().conflicts(), [world.tree.join("dead/draft")]);
    assert_eq!((disk.calls.lock()[last_sync], world.read("dead/draft")), (Call::Sync, "mine".into()));
}

/// The lengths of the waves of a commit whose steps are all in the main phase.
fn waves_of(tree: &str, attempt: &str) -> Vec<usize> {
    let world = World::new(tree, attempt);
    world.commit().unwrap();
    let Journal { ops, .. } =
        Journal::read(&world.store.commits_dir().join("1/landed"), &world.store).unwrap().unwrap();
    assert!(waves(&ops, 0..0).all(|wave| wave.len() == 1), "outside the main phase each step goes alone");
    waves(&ops, 0..ops.len()).map(<[_]>::len).collect()
}

#[test]
fn only_steps_that_need_nothing_of_each_other_share_a_wave() {
    let files = "write a 1; write b 2; write c 3; mkdir d; write e 5";
    assert_eq!(waves_of(files, "write a x; write b x; write new x"), [3]);
    assert_eq!(waves_of(files, "rm a; rm b; write new x"), [2, 1]);
    assert_eq!(waves_of("write a 1; link a b", "rm a; rm b"), [1, 1]);
    assert_eq!(waves_of(files, "mv b c; mv a b; write a x"), [1, 1, 1]);
    assert_eq!(waves_of(files, "exchange a b; exchange c e"), [1, 1]);
    assert_eq!(waves_of(files, "rm a; rm b; rm d; rm e"), [1, 1, 2]);
    assert_eq!(waves_of(files, "write a x; write b x; rm c; mkdir c; write e x"), [2, 1, 1]);
}
