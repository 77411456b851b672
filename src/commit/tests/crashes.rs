//! Failing and crashing at every call, and what the user does meanwhile.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::fixture::{Fault, FaultyDisk, Fixture, STATES, State, as_an_ordinary_user};
use super::script::{Snapshot, looks, run, snapshot};
use crate::commit::disk::Call;
use crate::commit::{Options, log};
use crate::error::ErrorKind;
use crate::store::Manifest;

const TREE: &str = "write edit old; write bin !old; write gone x; write a !a; write b !b; write c !c; write log !1; \
    mkdir dead/deep; write dead/deep/f x; write dead/saved !s; mkdir src; write src/f old; write src/g g; \
    write kind file; write tool t; mkdir ro; write ro/f old; chmod ro 555; write twin !t; link twin twin2; mkdir git";

/// A replacement, an addition, a removal, a cycle, a chain, a move out of a removed directory into a new one, an edit
/// inside a renamed one, a change of type, of mode and of a file with two names, links, and read-only directories.
const EVERY_SWAP: &str = "write edit new; write bin !new; rm gone; exchange a b; exchange b c; mv log log.1; \
    write log !2; mkdir made; mv dead/saved made/saved; rm dead; write made/f !f; link made/f made/g; chmod made 555; \
    mv src lib; write lib/f new; rm kind; mkdir kind; chmod tool 755; touch tool 5; write ro/f new; symlink to edit; \
    rm twin2";

/// Where the state is, and whether the filesystem has only plain renames.
pub const SETUPS: [(State, bool); 4] = [(STATES[0], false), (STATES[1], false), (STATES[0], true), (STATES[1], true)];

pub const FAULTS: [fn(usize) -> Fault; 2] = [Fault::Fail, Fault::Crash];

pub fn every_swap(state: State) -> Fixture {
    let mut fixture = Fixture::with(state, TREE, |dir| run(dir, EVERY_SWAP));
    fixture.changes.roots[0].rules.locks.push(super::script::rel("git/index.lock"));
    fixture
}

/// The number of the call that is the commit point.
pub fn commit_point(fixture: impl Fn() -> Fixture) -> usize {
    let disk = FaultyDisk::default();
    let (fixture, point) = (fixture(), AtomicUsize::new(0));
    let watch = |number| {
        if fixture.store.commits_dir().join("pending/journal").exists() {
            point.store(number, Relaxed);
        }
    };
    fixture.commit_on(&FaultyDisk { before: Some(&watch), ..disk }, &Options::default()).unwrap();
    point.into_inner()
}

/// Commits with a fault at each call in turn. A reversed commit is followed by the next on the same tree.
pub fn fault_every_call(make: impl Fn() -> Fixture, plain_renames: bool, fault: fn(usize) -> Fault) {
    let (mut fixture, mut outcomes) = (make(), [0, 0]);
    for number in 0.. {
        let disk = FaultyDisk { fault: fault(number), plain_renames, ..FaultyDisk::default() };
        let result = fixture.commit_on(&disk, &Options::default());
        assert!(result.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Failed), "{number}: {result:?}");
        if result.is_err() && matches!(disk.fault, Fault::Fail(_)) {
            assert!(!fixture.assert_whole(), "{number}: a failure needs no recovery");
        }
        let recovered = fixture.recover_on(&FaultyDisk { plain_renames, ..FaultyDisk::default() }).unwrap();
        assert!(
            recovered.is_none_or(|recovered| recovered.left.is_empty() && recovered.missing.is_empty()),
            "{number}"
        );
        assert_eq!(fixture.assert_whole(), result.is_ok(), "{number}");
        outcomes[usize::from(result.is_ok())] += 1;
        if !disk.struck.into_inner() {
            break;
        }
        if result.is_ok() {
            fixture = make();
        }
    }
    assert!(outcomes[0] > 50 && outcomes[1] > 5, "{outcomes:?}");
}

#[test]
fn a_failure_at_any_call_leaves_the_tree_whole() {
    STATES.into_iter().for_each(|state| fault_every_call(|| every_swap(state), false, Fault::Fail));
}

#[test]
fn a_crash_at_any_call_leaves_the_tree_whole() {
    as_an_ordinary_user(|| {
        STATES.into_iter().for_each(|state| fault_every_call(|| every_swap(state), false, Fault::Crash))
    });
}

#[test]
fn a_fault_at_any_call_leaves_the_mode_right_on_the_directory_that_holds_the_staging_folder() {
    let make = || {
        Fixture::with(State::OtherFilesystem, "write a old; write b old; write c old", |dir| {
            run(dir, "write a new; write b new; write c new; chmod . 555")
        })
    };
    as_an_ordinary_user(|| FAULTS.into_iter().for_each(|fault| fault_every_call(make, false, fault)));
}

#[test]
fn a_fault_at_any_call_leaves_the_tree_whole_without_exchange() {
    for state in STATES {
        FAULTS.into_iter().for_each(|fault| fault_every_call(|| every_swap(state), true, fault));
    }
}

#[test]
fn a_fault_at_any_call_of_a_recovery_leaves_the_tree_whole() {
    for (state, plain_renames) in SETUPS {
        for (lands, fault) in FAULTS.into_iter().flat_map(|fault| [(false, fault), (true, fault)]) {
            let mut fixture = every_swap(state);
            for number in 0.. {
                crash_at_the_commit_point(&fixture, plain_renames, lands, &Options::default());
                let disk = FaultyDisk { fault: fault(number), plain_renames, ..FaultyDisk::default() };
                let _ = fixture.recover_on(&disk);
                let again = fixture.recover_on(&FaultyDisk { plain_renames, ..FaultyDisk::default() }).unwrap();
                assert!(again.is_none_or(|again| again.missing.is_empty()), "{state:?} {number}");
                assert_eq!(fixture.assert_whole(), lands, "{state:?} {number}");
                if !disk.struck.into_inner() {
                    break;
                }
                if lands {
                    fixture = every_swap(state);
                }
            }
        }
    }
}

#[test]
fn a_disk_that_fills_at_any_call_and_stays_full_needs_no_recovery() {
    for state in STATES {
        let fixture = every_swap(state);
        let full = |number| fixture.commit_on(&FaultyDisk::with(Fault::Full(number)), &Options::default());
        let failures = (0..).take_while(|&number| full(number).is_err()).inspect(|_| assert!(!fixture.assert_whole()));
        let failures = failures.count();
        assert!(failures > 40 && fixture.assert_whole(), "{failures}");

        let fixture = every_swap(state);
        crash_at_the_commit_point(&fixture, false, false, &Options::default());
        fixture.recover_on(&FaultyDisk::with(Fault::Full(0))).unwrap();
        assert!(!fixture.assert_whole());
    }
}

/// Leaves every step taken, and the journal renamed or not.
pub fn crash_at_the_commit_point(fixture: &Fixture, plain_renames: bool, lands: bool, options: &Options) {
    let [journal, landed] = ["journal", "landed"].map(|name| fixture.store.commits_dir().join("pending").join(name));
    let die = |_| {
        if landed.exists() {
            std::panic::resume_unwind(Box::new(()));
        }
    };
    let disk = FaultyDisk { before: Some(&die), plain_renames, ..FaultyDisk::default() };
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| fixture.commit_on(&disk, options))).is_err());
    if !lands {
        std::fs::rename(landed, journal).unwrap();
    }
}

#[test]
fn a_fault_at_any_call_of_an_undo_leaves_the_tree_whole() {
    let committed = |state| {
        let fixture = every_swap(state);
        fixture.commit().unwrap();
        fixture
    };
    for ((state, plain_renames), fault) in
        SETUPS.into_iter().zip([Fault::Crash, Fault::Fail, Fault::Fail, Fault::Crash])
    {
        let mut fixture = committed(state);
        for number in 0.. {
            let disk = FaultyDisk { fault: fault(number), plain_renames, ..FaultyDisk::default() };
            let result = fixture.undo_on(&disk, 1);
            fixture.recover_on(&FaultyDisk { plain_renames, ..FaultyDisk::default() }).unwrap();
            fixture.assert_looks(&if result.is_ok() { unlinked(&fixture.old) } else { fixture.new.clone() });
            assert_eq!(log(&fixture.store).unwrap().last().unwrap().undone, result.is_ok());
            if !disk.struck.into_inner() {
                result.unwrap();
                break;
            }
            if result.is_ok() {
                fixture = committed(state);
            }
        }
    }
}

/// Undo brings a removed name back as a file of its own, even if its other name is still there.
fn unlinked(snapshot: &Snapshot) -> Snapshot {
    let mut snapshot = snapshot.clone();
    snapshot.values_mut().for_each(|seen| seen.stat.nlink = 1);
    snapshot
}

#[test]
fn a_path_that_exists_before_and_after_is_never_missing_or_partly_written() {
    for state in STATES {
        let fixture = every_swap(state);
        let watch = |number| {
            let now = snapshot(&fixture.tree);
            for path in fixture.old.keys().filter(|path| fixture.new.contains_key(path)) {
                let bytes = &now.get(path).unwrap_or_else(|| panic!("{path} is missing at {number}")).bytes;
                assert!(fixture.old.values().chain(fixture.new.get(path)).any(|seen| seen.bytes == *bytes));
            }
        };
        let fault = Fault::Fail(commit_point(|| every_swap(state)));
        fixture
            .commit_on(&FaultyDisk { before: Some(&watch), fault, ..FaultyDisk::default() }, &Options::default())
            .unwrap_err();
        fixture.commit_on(&FaultyDisk { before: Some(&watch), ..FaultyDisk::default() }, &Options::default()).unwrap();
    }
}

#[test]
fn the_journal_is_synced_before_the_first_step_and_the_steps_before_the_commit_point() {
    let (fixture, disk) = (Fixture::new("write f old", "write f new"), FaultyDisk::default());
    fixture.commit_on(&disk, &Options::default()).unwrap();
    let mut calls = disk.calls.into_inner();
    calls.dedup();
    use Call::{Exchange, Rename, Sync, Write};
    let order = [Write, Sync, Rename, Sync, Exchange, Sync, Rename, Sync];
    assert!(calls.windows(order.len()).any(|window| window == order), "{calls:?}");
}

#[test]
fn a_save_at_any_moment_of_a_commit_is_not_lost() {
    let edits = ["save f mine", "write f mine", "save gone mine", "write dead/draft mine", "write fresh mine"];
    for (state, edit) in STATES.into_iter().flat_map(|state| edits.map(|edit| (state, edit))) {
        let make = || {
            Fixture::with(state, "write f !old; write gone x; mkdir dead", |dir| {
                run(dir, "write f !new; rm gone; rm dead; write fresh new")
            })
        };
        let point = commit_point(make);
        for moment in point.saturating_sub(16)..=point {
            let (fixture, saved) = (make(), AtomicBool::new(false));
            let save = |number| {
                saved.fetch_or(number == moment && super::script::try_run(&fixture.tree, edit).is_ok(), Relaxed);
            };
            let result =
                fixture.commit_on(&FaultyDisk { before: Some(&save), ..FaultyDisk::default() }, &Options::default());
            assert!(result.err().is_none_or(|error| error.kind() == ErrorKind::Conflict), "{edit} at {moment}");
            assert!(
                !saved.into_inner() || fixture.read(edit.split(' ').nth(1).unwrap()) == "mine",
                "{edit} at {moment}"
            );
        }
    }
}

#[test]
fn a_save_at_any_moment_of_a_recovery_is_not_lost() {
    for (edit, moment) in ["save f mine", "write f mine"].into_iter().flat_map(|edit| (0..5).map(move |at| (edit, at)))
    {
        let fixture = Fixture::new("write f old", "write f new");
        crash_at_the_commit_point(&fixture, false, false, &Options::default());
        let save = |number| run(&fixture.tree, if number == moment { edit } else { "" });
        fixture.recover_on(&FaultyDisk { before: Some(&save), ..FaultyDisk::default() }).unwrap();
        assert_eq!(fixture.read("f"), "mine", "{edit} at {moment}");
    }
}

#[test]
fn edits_after_a_crash_stay_and_what_they_block_is_rescued() {
    for (state, plain_renames) in SETUPS {
        let fixture = Fixture::with(state, "write a old-a; write b !old-b; write c old-c; write d old-d", |dir| {
            run(dir, "write a new; write b !new; rm c; write d new; mkdir made; write made/f new");
        });
        crash_at_the_commit_point(&fixture, plain_renames, false, &Options::default());
        assert!(fixture.store.lock_kept_attempt(&fixture.name).unwrap_err().to_string().contains("has not finished"));
        fixture.outside("save a mine; write b mine; write c mine; write made/draft mine");
        let recovered = fixture.recover_on(&FaultyDisk { plain_renames, ..FaultyDisk::default() }).unwrap().unwrap();
        assert_eq!(
            ["a", "b", "c", "made/draft", "d"].map(|path| fixture.read(path)),
            ["mine", "mine", "mine", "mine", "old-d"]
        );
        assert_eq!(recovered.left, ["a", "b", "c", "made"].map(|path| fixture.tree.join(path)));
        let rescued = std::fs::read_dir(recovered.rescued.unwrap()).unwrap();
        let mut rescued: Vec<_> =
            rescued.map(|entry| std::fs::read_to_string(entry.unwrap().path()).unwrap()).collect();
        rescued.sort();
        assert_eq!(rescued, ["!old-b", "old-a", "old-c"]);
        fixture.assert_unaliased();
    }
}

#[test]
fn a_staging_folder_that_was_cleaned_away_is_made_again_or_its_copies_are_rescued() {
    let tree = "write f precious; write gone x; mkdir d/e; write d/e/f x; symlink d/to e; xattr f note";
    for (plain_renames, fault) in [false, true].into_iter().zip(FAULTS) {
        for number in 0.. {
            let fixture = Fixture::with(STATES[1], tree, |dir| run(dir, "write f new; rm gone; rm d; write fresh new"));
            crash_at_the_commit_point(&fixture, plain_renames, false, &Options::default());
            let staging = snapshot(&fixture.tree).into_keys().find(|path| path.starts_with(b".overlay-run-")).unwrap();
            run(&fixture.tree, &format!("rm {staging}"));
            let disk = FaultyDisk { fault: fault(number), plain_renames, ..FaultyDisk::default() };
            let first = fixture.recover_on(&disk).ok().flatten();
            let recovered =
                fixture.recover_on(&FaultyDisk { plain_renames, ..FaultyDisk::default() }).unwrap().or(first);
            if !disk.struck.into_inner() {
                assert!(recovered.is_some_and(|all| all.missing.is_empty() && all.left.is_empty()));
                fixture.assert_looks(&fixture.old);
                break;
            }
            if looks(&snapshot(&fixture.tree)) != looks(&fixture.old) {
                let recovered = recovered.unwrap();
                assert!(!recovered.missing.is_empty(), "{number}");
                assert!(snapshot(&recovered.rescued.unwrap()).values().any(|seen| seen.bytes == b"precious"));
            }
        }
    }
}

#[test]
fn a_crash_at_any_call_of_a_partial_commit_keeps_all_or_the_remainder() {
    for number in 0.. {
        let mut fixture = Fixture::new("", "write a !a; write b !b");
        let mut rest = Manifest { changes: fixture.changes.clone(), ..Manifest::default() };
        let all = rest.clone();
        rest.changes.roots[0].after.pop_first();
        fixture.changes.roots[0].after.pop_last();
        let disk = FaultyDisk::with(Fault::Crash(number));
        let landed = fixture.commit_on(&disk, &Options { remainder: Some(&rest), ..Options::default() }).is_ok();
        fixture.recover();
        assert_eq!(looks(&snapshot(&fixture.tree)), looks(&fixture.new)[..1 + usize::from(landed)]);
        assert_eq!(fixture.store.peek(&fixture.name).unwrap().0, if landed { rest } else { all });
        assert_eq!(fixture.store.kept().unwrap()[0].runs, 1);
        fixture.assert_unaliased();
        if !disk.struck.into_inner() {
            break;
        }
    }
}
