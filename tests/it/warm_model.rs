//! Warm runs that commit, roll back or are kept take turns with outside edits. Each must see exactly the tree.

use proptest::prelude::*;

use crate::live_model::{LIST, TREE, script};
use crate::player::runner;
use crate::support::{Run, Scratch, each_user};
use crate::warm_helpers::{OVERFLOW, builder, mount_of};

/// What git makes of the tree, and the times by which build tools judge it.
const LIST_MORE: &str = "
    git --no-optional-locks status --porcelain --branch; git rev-parse HEAD
    find . -path ./.git -prune -o '(' -type f -o -type d ')' -printf '%p %m %T@\\n' | sort
";

#[derive(Clone, Debug)]
enum Op {
    Commit(String),
    RollBack(String),
    /// The outside script runs while the attempt holds the changes of the first, which are then rolled back.
    Overlap {
        inside: String,
        outside: String,
    },
    /// The attempt is kept, looked at in a second run, and discarded.
    Keep(String),
    Outside(String),
    Overflow,
}

/// Edits and renames, or git's own commits and checkouts.
fn change() -> impl Strategy<Value = String> {
    let checkout = prop::sample::select(&["main", "other"][..]).prop_map(|branch| format!("git checkout -qf {branch}"));
    prop_oneof![5 => script(), 2 => checkout, 1 => Just("git add -A; git commit -qm more --allow-empty".to_owned())]
}

/// No watch tells of a hard link that is made outside, unless it is still there and in a directory that a run has seen.
fn outside_change() -> impl Strategy<Value = String> {
    change().prop_map(|script| script.replace("ln -T", "cp -PT"))
}

fn op() -> impl Strategy<Value = Op> {
    prop_oneof![
        4 => change().prop_map(Op::Commit),
        4 => change().prop_map(Op::RollBack),
        3 => (script(), outside_change()).prop_map(|(inside, outside)| Op::Overlap { inside, outside }),
        2 => script().prop_map(Op::Keep),
        6 => outside_change().prop_map(Op::Outside),
    ]
}

fn check(ops: &[Op]) {
    let scratch = Scratch::new();
    scratch.sh(&format!(
        "git init -q; mkdir noise; echo /noise >.git/info/exclude; {TREE}; git add -A; git commit -qm base
        git checkout -qb other; git mv d c; echo other >>a; echo other >d; git add -A; git commit -qm other"
    ));
    let list = format!("{{ {LIST}\n{LIST_MORE}\n}} | grep -v -F -e ' ./.git/' -e './.git/'");
    let mut mount = None;
    // The run lists the tree before its script. Returns what the script printed.
    let mut run = |options: &[&str], script: &str, outside: Option<&str>, follows_overflow: bool| {
        let expected = scratch.sh(&list);
        let mut running = builder(&scratch, options, &format!("{list}; echo ---; {script}")).start();
        if let Some(outside) = outside {
            scratch.while_paused(&mut running, |_| scratch.sh(outside));
        }
        let outcome = running.finish().succeeds();
        let (seen, printed) = outcome.stdout.split_once("---\n").unwrap();
        assert_eq!(seen, expected, "before `{script}`");
        if let Some(earlier) = mount.replace(mount_of(&outcome)) {
            assert_eq!(earlier != mount_of(&outcome), follows_overflow, "whether `{script}` started cold");
        }
        printed.to_owned()
    };
    let work_tree = format!("{{ {LIST}\n}} | grep -v -F ./.git");
    run(&[], "", None, false);
    for op in ops {
        match op {
            Op::Commit(script) => {
                let seen = run(&[], &format!("{{ {script}\n}} >/dev/null; {work_tree}"), None, false);
                assert_eq!(without_link_counts(&seen), without_link_counts(&scratch.sh(&work_tree)));
            }
            Op::RollBack(script) => _ = run(&["--on-success=rollback"], &format!("{script}\n{list}"), None, false),
            Op::Overlap { inside, outside } => _ = run(&["-n"], &format!("{inside}\npause"), Some(outside), false),
            Op::Keep(script) => {
                let seen = run(&["-k", "--name=a"], &format!("{{ {script}\n}} >/dev/null; {work_tree}"), None, false);
                run(&["-n"], "", None, false);
                let again = builder(&scratch, &["-n", "--name=a"], &work_tree).run().succeeds().stdout;
                assert_eq!(without_link_counts(&again), without_link_counts(&seen));
                scratch.overlay(&["rollback", "a"]).run().succeeds();
            }
            Op::Outside(script) => _ = scratch.sh(script),
            Op::Overflow => {
                scratch.sh(&format!("{OVERFLOW}; echo after >last"));
                run(&["-n"], "", None, true);
            }
        }
    }
    run(&[], "", None, false);
}

/// A change to one name of a hard-linked file leaves the others' counts as they were, until it lands.
fn without_link_counts(listing: &str) -> Vec<Vec<&str>> {
    listing.lines().map(|line| line.split(' ').take(4).chain(line.split(' ').skip(5)).collect()).collect()
}

#[test]
fn every_warm_run_sees_exactly_the_tree() {
    each_user(|_| {
        let test = |(before, after): (Vec<Op>, Vec<Op>)| {
            check(&[before, vec![Op::Overflow], after].concat());
            Ok(())
        };
        runner(2).run(&(prop::collection::vec(op(), 5..15), prop::collection::vec(op(), 5..15)), test).unwrap();
    });
}
