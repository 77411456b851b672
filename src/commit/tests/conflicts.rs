//! What conflicts, what does not, and what the rules and `force` change about that.

use std::fs::File;

use super::crashes::{commit_point, crash_at_the_commit_point};
use super::fixture::{FaultyDisk, Fixture, State};
use super::script::{identity, rel, snapshot};
use crate::change::{Phase, Policy, Treatment};
use crate::commit::Options;
use crate::error::ErrorKind;

const TREE: &str = "write f old; write bin !old; mkdir d/e; write d/f old; write d/e/f old; mkdir other";

/// The attempt, the outside change, and the paths that conflict.
const CONFLICTS: [(&str, &str, &str); 18] = [
    ("write f new; write bin !new", "write f mine; write bin !mine", "bin f"),
    ("write f new", "rm f", "f"),
    ("rm f", "write f mine", "f"),
    ("write n new", "write n mine", "n"),
    ("mkdir n; write n/f new; write n/g new", "mkdir n; write n/f mine", "n/f"),
    ("mkdir n", "write n mine", "n"),
    ("write f new", "rm f; mkdir f; write f/draft mine", "f"),
    ("rm d; write d new", "write d/e/f mine", "d/e/f"),
    ("rm d", "write d/e/draft mine", "d/e/draft"),
    ("rm d; mkdir d; write d/f new", "write d/draft mine", "d/draft"),
    ("mv d moved", "write d/e/f mine", "d/e/f"),
    ("mv d moved", "rm d/e/f", "d/e"),
    ("mv f moved", "write f mine", "f"),
    ("write d/e/n new", "rm d", "d/e/n"),
    ("write d/n new; rm d/f", "mv d other/d; symlink d other/d", "d/f d/n"),
    ("write bin !new", "touch bin 9", "bin"),
    ("chmod f 600", "chmod f 755", "f"),
    ("mv f bin", "write bin !mine", "bin"),
];

#[track_caller]
fn assert_conflicts(fixture: &Fixture, paths: &str) {
    let before = identity(&snapshot(&fixture.tree));
    let error = fixture.commit().unwrap_err();
    let expected: Vec<_> = paths.split(' ').map(|path| fixture.tree.join(path)).collect();
    assert_eq!((error.kind(), error.conflicts()), (ErrorKind::Conflict, &expected[..]), "{error}");
    assert_eq!(identity(&snapshot(&fixture.tree)), before);
    assert!(fixture.is_kept() && error.hint().is_some());
}

#[test]
fn every_kind_of_conflict_is_named_and_leaves_the_tree_untouched() {
    for (attempt, outside, paths) in CONFLICTS {
        let fixture = Fixture::new(TREE, attempt);
        fixture.outside(outside);
        assert_conflicts(&fixture, paths);
    }
}

#[test]
fn force_takes_the_attempts_side_and_undo_gives_back_the_users() {
    for (attempt, outside, _) in CONFLICTS {
        let fixture = Fixture::new(TREE, attempt);
        fixture.outside(outside);
        let mine = snapshot(&fixture.tree);
        fixture.commit_on(&FaultyDisk::default(), &Options { force: true, ..Options::default() }).unwrap();
        let now = snapshot(&fixture.tree);
        for (path, node) in &fixture.changes.roots[0].after {
            assert_eq!(now[path].stat.mode, node.meta.mode, "{attempt}");
            assert!(node.existing().is_some() || now[path].bytes == fixture.new[path].bytes, "{attempt}");
        }
        fixture.undo_last().unwrap();
        fixture.assert_looks(&mine);
    }
}

#[test]
fn other_files_equal_contents_and_a_touch_do_not_conflict() {
    for (attempt, outside, path, expected) in [
        ("write f new", "write d/f mine; write draft mine", "f", "new"),
        ("write f new", "touch f 9", "f", "new"),
        ("write f new", "save f old", "f", "new"),
        ("write bin !new", "write bin !new", "bin", "!new"),
        ("write n new", "write n new", "n", "new"),
        ("rm d; write f new", "rm d", "f", "new"),
        ("rm d; write f new", "rm d/e", "f", "new"),
        ("mv bin moved", "mv bin moved", "moved", "!old"),
        ("mkdir n; write n/f new", "mkdir n; write n/g mine", "n/g", "mine"),
        ("touch f 5", "write f mine", "f", "mine"),
    ] {
        let fixture = Fixture::new(TREE, attempt);
        fixture.outside(outside);
        fixture.commit().unwrap_or_else(|error| panic!("{attempt}: {error}"));
        assert_eq!((fixture.read(path).as_str(), fixture.is_kept()), (expected, false));
        assert!(fixture.new.keys().all(|path| fixture.tree.join(path.as_path()).exists()));
    }
}

#[test]
fn a_file_that_is_open_for_writing_conflicts_until_it_is_closed() {
    let fixture = Fixture::new(TREE, "write f new; rm d");
    let open = ["d/e/f", "f"].map(|path| File::options().append(true).open(fixture.tree.join(path)).unwrap());
    assert_conflicts(&fixture, "d/e/f f");
    drop(open);
    let _reader = File::open(fixture.tree.join("f")).unwrap();
    fixture.commit().unwrap();
}

#[test]
fn a_file_that_is_opened_for_writing_after_the_check_conflicts() {
    let (fixture, open) = (Fixture::new(TREE, "write bin !new"), std::sync::OnceLock::new());
    let before = |_| _ = open.get_or_init(|| File::options().append(true).open(fixture.tree.join("bin")).unwrap());
    let error = fixture
        .commit_on(&FaultyDisk { before: Some(&before), ..FaultyDisk::default() }, &Options::default())
        .unwrap_err();
    assert_eq!(error.conflicts(), [fixture.tree.join("bin")]);
    assert!(!fixture.assert_whole());
    drop(open);
    fixture.commit().unwrap();
}

#[test]
fn a_change_between_check_and_swap_conflicts_even_if_it_keeps_size_and_mtime() {
    for (attempt, outside) in [
        ("write f new", "write f !odd; touch f 1000"),
        ("rm f", "write f !odd; touch f 1000"),
        ("write f new", "xattr f mine"),
        ("chmod f 600", "chmod f 755"),
    ] {
        let fixture = Fixture::with(State::OtherFilesystem, "write f !old", |dir| super::script::run(dir, attempt));
        let before = |number| {
            if number == 0 {
                fixture.outside(outside)
            }
        };
        let error =
            fixture.commit_on(&FaultyDisk { before: Some(&before), ..FaultyDisk::default() }, &Options::default());
        assert_eq!(error.unwrap_err().conflicts(), [fixture.tree.join("f")], "{outside}");
        assert_conflicts(&fixture, "f");
    }
}

#[test]
fn a_tree_that_was_replaced_is_refused() {
    let fixture = Fixture::new(TREE, "write n new");
    super::script::run(fixture.tree.parent().unwrap(), "mv tree away; mkdir tree");
    assert!(fixture.commit().unwrap_err().to_string().contains("moved or replaced"));
    assert_eq!(snapshot(&fixture.tree).len(), 1);
}

#[test]
fn a_held_lock_conflicts_and_is_never_removed() {
    let mut fixture = Fixture::new("write index.lock theirs", "write f new");
    fixture.changes.roots[0].rules.locks = ["HEAD.lock", "missing/x.lock", "index.lock"].map(rel).into();
    assert_conflicts(&fixture, "index.lock");
    fixture.outside("rm index.lock");
    crash_at_the_commit_point(&fixture, false, true, &Options::default());
    assert!(fixture.read("index.lock").starts_with("overlay-run"));
    fixture.outside("save index.lock theirs");
    fixture.recover();
    assert_eq!((fixture.read("index.lock").as_str(), fixture.tree.join("HEAD.lock").exists()), ("theirs", false));
}

#[test]
fn a_guard_that_breaks_before_the_locks_are_held_conflicts() {
    let make = || {
        let mut fixture = Fixture::new(TREE, "write n new");
        fixture.changes.roots[0].rules.guards =
            [(rel("f"), Some((&fixture.old[&rel("f")].stat).into())), (rel("x"), None)].into();
        fixture
    };
    assert!(commit_point(make) > 0);
    for force in [false, true] {
        let fixture = make();
        let before = |number| fixture.outside(if number == 0 { "write f mine; write x mine" } else { "" });
        let error = fixture
            .commit_on(
                &FaultyDisk { before: Some(&before), ..FaultyDisk::default() },
                &Options { force, ..Options::default() },
            )
            .unwrap_err();
        assert_eq!(error.conflicts().len(), 2);
        assert_conflicts(&fixture, "f x");
    }
}

#[test]
fn recovery_leaves_what_was_added_for_good() {
    let mut fixture =
        Fixture::new("write f old", "write f new; write n new; mkdir z; write z/o object; write z2 object");
    let permanent = Treatment { phase: Phase::First, policy: Policy::AddPermanently };
    fixture.changes.roots[0].rules.treatments = [(rel("z/o"), permanent), (rel("z2"), permanent)].into();
    crash_at_the_commit_point(&fixture, false, false, &Options::default());
    fixture.recover();
    assert_eq!(["f", "z/o", "z2"].map(|path| fixture.read(path)), ["old", "object", "object"]);
    assert!(!fixture.tree.join("n").exists());
}

#[test]
fn the_rules_order_changes_and_settle_their_conflicts() {
    let mut fixture = Fixture::new(
        "write head old",
        "write a ref; write m work; mkdir z; write z/o object; write z2 object; write head new",
    );
    let treat = |phase, policy| Treatment { phase, policy };
    let permanent = treat(Phase::First, Policy::AddPermanently);
    fixture.changes.roots[0].rules.treatments = [
        (rel("a"), treat(Phase::Last, Policy::Conflict)),
        (rel("head"), treat(Phase::Main, Policy::Overwrite)),
        (rel("z/o"), permanent),
        (rel("z2"), permanent),
    ]
    .into();
    fixture.outside("write head mine; write z2 theirs");
    let in_order = |_| assert!(["a", "m", "z/o"].map(|path| fixture.tree.join(path).exists()).is_sorted());
    fixture.commit_on(&FaultyDisk { before: Some(&in_order), ..FaultyDisk::default() }, &Options::default()).unwrap();
    assert_eq!(["head", "z2"].map(|path| fixture.read(path)), ["new", "theirs"]);
    fixture.undo_on(&FaultyDisk { before: Some(&in_order), ..FaultyDisk::default() }, 1).unwrap();
    assert_eq!(["head", "z/o"].map(|path| fixture.read(path)), ["mine", "object"]);
    assert!(!fixture.tree.join("a").exists());
}

#[test]
fn a_base_that_is_removed_at_any_call_before_the_steps_is_a_conflict() {
    let fixture = || Fixture::new(TREE, "write f new; rm bin; rm d; write other/new x");
    for path in ["f", "bin", "d/e"] {
        for number in 0..commit_point(fixture) {
            let (fixture, was_there) = (fixture(), std::sync::OnceLock::new());
            let remove = |now| {
                // Once the steps have begun, the base may have left the tree.
                if now == number && snapshot(&fixture.tree).keys().eq(fixture.old.keys()) {
                    fixture.outside(&format!("rm {path}"));
                    was_there.set(()).unwrap();
                }
            };
            let disk = FaultyDisk { before: Some(&remove), ..FaultyDisk::default() };
            if let Err(error) = fixture.commit_on(&disk, &Options::default()) {
                assert!(was_there.get().is_some() && error.kind() == ErrorKind::Conflict, "{path}, {number}: {error}");
            }
        }
    }
}

#[test]
fn a_lock_whose_directory_is_removed_is_a_conflict_at_the_file_that_it_locks() {
    let fixture = || {
        let mut fixture = Fixture::new(TREE, "write f new");
        fixture.changes.roots[0].rules.locks.push(rel("other/ref.lock"));
        fixture
    };
    let mut named = std::collections::BTreeSet::new();
    for number in 0..commit_point(fixture) {
        let fixture = fixture();
        // This fails once the lock file is there.
        let remove = |now| drop((now == number).then(|| std::fs::remove_dir(fixture.tree.join("other"))));
        let disk = FaultyDisk { before: Some(&remove), ..FaultyDisk::default() };
        if let Err(error) = fixture.commit_on(&disk, &Options::default()) {
            assert_eq!(error.kind(), ErrorKind::Conflict, "{number}: {error}");
            named.extend(error.conflicts().iter().map(|path| path.strip_prefix(&fixture.tree).unwrap().to_owned()));
        }
    }
    assert_eq!(Vec::from_iter(named), [std::path::Path::new("other/ref")]);
}
