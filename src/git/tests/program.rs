use std::time::Duration;

use super::Folder;
use crate::git::layout::Repository;
use crate::git::program::{BUDGET, run};

#[test]
fn a_failure_carries_what_git_said() {
    let folder = Folder::with("repo .");
    let error = run(&Repository::at(&folder.path).unwrap(), &["ls-tree", "nonsense"], BUDGET).unwrap_err();
    assert!(error.to_string().contains("`git ls-tree nonsense` failed (exit status: 128): "), "{error}");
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
