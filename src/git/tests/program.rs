//! Tests running git: its errors, timeouts and limit on concurrent calls.

use std::time::Duration;

use super::Folder;
use crate::git::layout::Repository;
use crate::git::program::{AT_ONCE, BUDGET, run};

#[test]
fn a_failure_carries_what_git_said() {
    let folder = Folder::with("repo .");
    let error = run(&Repository::at(&folder.path).unwrap(), &["ls-tree", "nonsense"], BUDGET).unwrap_err();
    assert!(error.to_string().contains("`git ls-tree` exited 128: fatal: "), "{error}");
}

#[test]
fn a_call_that_hangs_is_ended_at_its_budget_and_the_next_one_works() {
    let folder = Folder::with("repo .; git config alias.hang '!sleep 600'");
    let repository = Repository::at(&folder.path).unwrap();
    let error = run(&repository, &["hang"], Duration::from_millis(100)).unwrap_err();
    assert_eq!(error.to_string(), "`git hang` did not finish in 100ms");
    assert_eq!(run(&repository, &["ls-files"], BUDGET).unwrap(), b"f\n");
}

#[test]
fn the_repositorys_fsmonitor_is_not_run() {
    let folder = Folder::with("repo .; git config core.fsmonitor 'touch ran; false'");
    run(&Repository::at(&folder.path).unwrap(), &["status"], BUDGET).unwrap();
    folder.sh("test ! -e ran; git status; test -e ran");
}

#[test]
fn only_a_few_calls_run_at_once_and_waiting_costs_none_of_the_budget() {
    let count = "mkdir in/$$; ls in | wc -l >>seen; sleep 1; rmdir in/$$";
    let folder = Folder::with(&format!("repo .; mkdir in; git config alias.count '!{count}'"));
    let repository = Repository::at(&folder.path).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..6 * AT_ONCE {
            scope.spawn(|| run(&repository, &["count"], Duration::from_secs(5)).unwrap());
        }
    });
    folder.sh(&format!("test $(wc -l <seen) = {}; test $(sort -n seen | tail -n1) -le {AT_ONCE}", 6 * AT_ONCE));
}

#[test]
fn a_descendant_that_holds_the_output_open_is_neither_waited_for_nor_ended() {
    let stay = "setsid sh -c \"cat hold; echo alive >answer\" & echo done";
    let folder = Folder::with(&format!("repo .; mkfifo hold answer; git config alias.stay '!{stay}'"));
    assert_eq!(run(&Repository::at(&folder.path).unwrap(), &["stay"], BUDGET).unwrap(), b"done\n");
    folder.sh("timeout 60 sh -c ': >hold; grep alive answer'");
}
