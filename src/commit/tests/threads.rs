//! Commits of so many files that threads stage and swap them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::crashes::{FAULTS, SETUPS, commit_point};
use super::fixture::{FaultyDisk, Fixture, STATES, State};
use super::script::{run, try_run};
use crate::commit::Options;
use crate::commit::disk::Call;
use crate::commit::journal::Journal;
use crate::commit::steps::batches::batches;
use crate::error::ErrorKind;
use crate::sys::dir::{Dir, path_of};

/// Enough of one kind of step for threads.
const MANY: usize = 140;

/// `line` for each number, which `#` stands for. `+` is the number after it.
fn each(line: &str) -> String {
    let numbered = |number: usize| line.replace('#', &number.to_string()).replace('+', &(number + 1).to_string());
    Vec::from_iter((0..MANY).rev().map(numbered)).join("; ")
}

/// Removals, replacements and additions that can run in parallel, and a chain of renames that cannot.
fn many_swaps(state: State) -> Fixture {
    let edits = each("rm gone#; write edit# !new#; write fresh# new#; write made/# !made#; mv log# log+");
    let tree = each("write gone# x; write edit# !old#; write log# #");
    Fixture::with(state, &tree, |dir| run(dir, &format!("mkdir made; {edits}")))
}

#[test]
fn a_fault_among_threads_leaves_the_tree_whole() {
    for (state, plain_renames) in SETUPS {
        let (fixture, point) = (many_swaps(state), commit_point(|| many_swaps(state)));
        // The steps are the last calls before the commit point.
        let moments = [20, 301].into_iter().chain((point - 4 * MANY..point - 2).step_by(67));
        for fault in moments.flat_map(|moment| FAULTS.map(|fault| fault(moment))) {
            fixture
                .commit_on(&FaultyDisk { fault, plain_renames, ..FaultyDisk::default() }, &Options::default())
                .unwrap_err();
            fixture.recover_on(&FaultyDisk { plain_renames, ..FaultyDisk::default() }).unwrap();
            assert!(!fixture.assert_whole(), "{fault:?}");
        }
        fixture.commit_on(&FaultyDisk { plain_renames, ..FaultyDisk::default() }, &Options::default()).unwrap();
        assert!(fixture.assert_whole());
        fixture.undo_last().unwrap();
        fixture.assert_looks(&fixture.old);
    }
}

#[test]
fn a_save_while_threads_swap_is_not_lost() {
    let edits = ["save edit7 mine", "write edit99 mine", "write gone5 mine", "write fresh50 mine"];
    for state in STATES {
        let point = commit_point(|| many_swaps(state));
        for (edit, moment) in edits.into_iter().cycle().zip((point - 4 * MANY..point).step_by(37)) {
            let (fixture, saved) = (many_swaps(state), AtomicBool::new(false));
            let save = |number| _ = saved.fetch_or(number == moment && try_run(&fixture.tree, edit).is_ok(), Relaxed);
            let result =
                fixture.commit_on(&FaultyDisk { before: Some(&save), ..FaultyDisk::default() }, &Options::default());
            assert!(result.err().is_none_or(|error| error.kind() == ErrorKind::Conflict), "{edit} at {moment}");
            assert!(saved.into_inner(), "{edit} at {moment}");
            assert_eq!(fixture.read(edit.split(' ').nth(1).unwrap()), "mine", "{edit} at {moment}");
        }
    }
}

#[test]
fn a_draft_that_reaches_a_removed_directory_during_the_last_sync_conflicts() {
    let make =
        || Fixture::new(&format!("mkdir dead; {}", each("write f# old")), &format!("rm dead; {}", each("rm f#")));
    let (fixture, last_sync) = (make(), commit_point(make) - 1);
    let dead = Dir::open(&fixture.tree.join("dead")).unwrap();
    let slow_sync = |number| {
        if number == last_sync {
            std::thread::sleep(Duration::from_millis(100));
            run(&path_of(&dead), "write draft mine");
        }
    };
    let disk = FaultyDisk { before: Some(&slow_sync), ..FaultyDisk::default() };
    assert_eq!(
        fixture.commit_on(&disk, &Options::default()).unwrap_err().conflicts(),
        [fixture.tree.join("dead/draft")]
    );
    assert_eq!((disk.calls.lock()[last_sync], fixture.read("dead/draft")), (Call::Sync, "mine".into()));
}

/// The lengths of the batches of a commit whose steps are all in the main phase.
fn batches_of(tree: &str, attempt: &str) -> Vec<usize> {
    let fixture = Fixture::new(tree, attempt);
    fixture.commit().unwrap();
    let Journal { ops, .. } =
        Journal::read(&fixture.store.commits_dir().join("1/landed"), &fixture.store).unwrap().unwrap();
    assert!(batches(&ops, 0..0).all(|batch| batch.len() == 1), "outside the main phase each step goes alone");
    batches(&ops, 0..ops.len()).map(<[_]>::len).collect()
}

#[test]
fn only_steps_that_need_nothing_of_each_other_share_a_batch() {
    let files = "write a 1; write b 2; write c 3; mkdir d; write e 5";
    assert_eq!(batches_of(files, "write a x; write b x; write new x"), [3]);
    assert_eq!(batches_of(files, "rm a; rm b; write new x"), [2, 1]);
    assert_eq!(batches_of("write a 1; link a b", "rm a; rm b"), [1, 1]);
    assert_eq!(batches_of(files, "mv b c; mv a b; write a x"), [1, 1, 1]);
    assert_eq!(batches_of(files, "exchange a b; exchange c e"), [1, 1]);
    assert_eq!(batches_of(files, "rm a; rm b; rm d; rm e"), [1, 1, 2]);
    assert_eq!(batches_of(files, "write a x; write b x; rm c; mkdir c; write e x"), [2, 1, 1]);
}
