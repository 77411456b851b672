//! Fails the suite if a test could start git outside the hermetic helper.
//!
//! Any program may start git in turn, so test code may make a `Command` only as the argument of `git::isolate`, or at a
//! place listed here. The product may name git in one file.

use std::fs;
use std::path::Path;

use crate::support::{Run, Scratch, git};

const RUNNER: &str = "src/git/program/mod.rs";

/// The file and program of each `Command` that is made some other way, one entry for each.
const EXCEPTIONS: &[(&str, &str)] = &[
    // The helpers, which isolate it in a later statement.
    ("tests/it/support/git.rs", r#""sh""#),
    ("tests/it/support/scratch.rs", "launcher[0]"),
    // These only make or open up files.
    ("tests/it/support/scratch.rs", r#""sh""#),
    ("tests/it/support/scratch.rs", r#""chmod""#),
    ("src/fuse/tests.rs", r#""sh""#),
    // These start a test binary again.
    ("tests/it/support/users.rs", r#""unshare""#),
    ("src/process/tests.rs", "std::env::current_exe()"),
];

/// In two parts, so that this file is held to its own rule.
const NEW: &str = concat!("Command", "::new(");
const RENAMED: &str = concat!("Command", " as ");

/// `FILE:LINE` for each breach in the Rust files of `project`.
fn breaches(project: &Path) -> Vec<String> {
    let mut found = Vec::new();
    let mut pending = vec![project.join("src"), project.join("tests")];
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let file = path.strip_prefix(project).unwrap().to_str().unwrap();
            found.extend(breaches_in(file, &fs::read_to_string(&path).unwrap()));
        }
    }
    found.sort();
    found
}

fn breaches_in(file: &str, source: &str) -> Vec<String> {
    // Clap's type of the same name starts nothing.
    if source.contains("clap::") && !source.contains("process") {
        return Vec::new();
    }
    let tests_start = if file.contains("tests") { Some(0) } else { source.find("mod tests {") };
    let mut excepted: Vec<_> = EXCEPTIONS.iter().filter(|(listed, _)| *listed == file).collect();
    let mut is_allowed = |at: usize| {
        let program = source[at..].strip_prefix(NEW).unwrap_or_default().trim_start();
        if tests_start.is_none_or(|start| at < start) {
            let name = program.split([')', ',']).next().unwrap_or_default().trim_end();
            return file == RUNNER || !(name == r#""git""# || name.ends_with(r#"/git""#));
        }
        let exception = excepted.iter().position(|(_, listed)| program.starts_with(listed));
        source[..at].trim_end().ends_with("isolate(&mut") || exception.map(|index| excepted.remove(index)).is_some()
    };
    let places = source.match_indices(NEW).chain(source.match_indices(RENAMED)).map(|(at, _)| at);
    places.filter(|at| !is_allowed(*at)).map(|at| format!("{file}:{}", source[..=at].lines().count())).collect()
}

#[test]
fn no_test_starts_git_outside_the_hermetic_helper() {
    let project = Path::new(env!("CARGO_MANIFEST_DIR"));
    assert!(project.join(RUNNER).is_file());
    let found = breaches(project);
    assert!(found.is_empty(), "{found:?}: use `Scratch::command`, `git::script` or `git::isolate(&mut {NEW}..))`");
}

#[test]
fn the_guard_fires_on_each_way_round_the_helper() {
    for (file, source, line) in [
        ("tests/it/new.rs", format!("\n{NEW}\"git\").status();"), Some(2)),
        ("tests/it/new.rs", format!("{NEW}\"sh\").args([\"-c\", \"git init\"]);"), Some(1)),
        ("tests/it/new.rs", format!("git::isolate(&mut other);\nstd::process::{NEW}\nprogram);"), Some(2)),
        ("tests/it/new.rs", format!("use std::process::{RENAMED}Other;"), Some(1)),
        ("src/fuse/tests.rs", format!("{NEW}\"sh\");\n{NEW}\"sh\");"), Some(2)),
        ("src/new.rs", format!("{NEW}\"sh\");\nmod tests {{\n{NEW}\"sh\"); }}"), Some(3)),
        ("src/new.rs", format!("{NEW}\"git\");"), Some(1)),
        ("src/new.rs", format!("{NEW}\"/usr/bin/git\");"), Some(1)),
        ("tests/it/new.rs", format!("git::isolate(&mut {NEW}\"git\")).status();"), None),
        ("src/tests.rs", format!("use clap::Arg;\nstd::process::{NEW}\"sh\");"), Some(2)),
        ("src/tests.rs", format!("clap::{NEW}\"name\");"), None),
        (RUNNER, format!("{NEW}\"git\");"), None),
    ] {
        let project = tempfile::tempdir().unwrap();
        let path = project.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, &source)).unwrap();
        assert_eq!(breaches(project.path()), Vec::from_iter(line.map(|line| format!("{file}:{line}"))), "{source}");
    }
}

#[test]
fn the_helpers_act_on_their_own_repository() {
    let script = "cd $(mktemp -d ./XXXXXX); git init -q; git config user.name Own; test -d .git";
    let scratch = Scratch::new();
    scratch.sh(script);
    git::script(&scratch.tree, script);
}

#[test]
fn a_suite_started_from_a_hook_leaves_that_repository_alone() {
    let scratch = Scratch::new();
    scratch.sh("git init -q");
    let before = scratch.exact_snapshot();
    let mut suite = scratch.command(std::env::current_exe().unwrap());
    suite.args(["--exact", "git_guard::the_helpers_act_on_their_own_repository"]);
    assert!(suite.env("GIT_DIR", scratch.tree.join(".git")).run().succeeds().stdout.contains(" 1 passed;"));
    assert_eq!(scratch.exact_snapshot(), before);
}
