//! The shape of the source, as `docs/architecture.md` gives it.

mod imports;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crate::support::manual::project;

/// Each Rust file under `dir` of the project: its path and its code, less the comments.
fn sources(dir: &Path) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for entry in fs::read_dir(project().join(dir)).unwrap().map(Result::unwrap) {
        let path = dir.join(entry.file_name());
        if entry.path().is_dir() {
            found.extend(sources(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(entry.path()).unwrap();
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>();
            found.push((path.to_str().unwrap().into(), code.join("\n")));
        }
    }
    found
}

/// The modules in the order of the table, from the top.
fn rows() -> Vec<String> {
    let page = fs::read_to_string(project().join("docs/architecture.md")).unwrap();
    let table = page.split("\n## ").find(|section| section.starts_with("Modules")).unwrap();
    let cells = table.lines().filter_map(|line| line.strip_prefix("| `")?.split_once("/` |"));
    cells.map(|(cell, _)| cell.rsplit('`').next().unwrap().into()).collect()
}

fn is_in_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// What `code`, the file at `path`, names at the top of the crate and may not. A group such as `crate::{..}` counts.
fn upward_imports(rows: &[String], path: &str, code: &str) -> Vec<String> {
    let module = path.split('/').nth(1).unwrap();
    let row = rows.iter().position(|row| row == module).unwrap_or_else(|| panic!("{module} has no row"));
    let to_the_top = "super::".repeat(path.trim_end_matches("/mod.rs").matches('/').count());
    // An inline module is one level further down.
    let outside_tests = code.split("mod tests {").next().unwrap();
    let starts = code.split("crate::").skip(1).chain(outside_tests.split(&to_the_top).skip(1));
    let named = starts.map(|rest| rest.split(|letter| !is_in_word(letter)).next().unwrap());
    let is_knowing_git = |name: &str| ["commit", "layer"].contains(&module) && ["fuser", "git2"].contains(&name);
    let named = named.filter(|name| *name != "error" && !rows[row..].iter().any(|row| row == name));
    let outside = code.split(|letter| !is_in_word(letter)).filter(|name| is_knowing_git(name));
    named.chain(outside).map(|name| format!("{path}: {name}")).collect()
}

#[test]
fn a_module_imports_only_from_rows_below_its_own() {
    let (rows, sources) = (rows(), sources(Path::new("src")));
    let in_modules =
        sources.iter().filter(|(path, _)| !["src/lib.rs", "src/main.rs", "src/error.rs"].contains(&&**path));
    let found: Vec<_> = in_modules.flat_map(|(path, code)| upward_imports(&rows, path, code)).collect();
    assert_eq!(found, [""; 0]);
}

#[test]
fn an_upward_import_is_noticed_however_it_is_spelled() {
    for (path, code, breaches) in [
        ("src/layer/node.rs", "use crate::fuse::Server;", 1),
        ("src/layer/node.rs", "use crate::{fuse, sys};", 1),
        ("src/layer/node.rs", "fn f(tree: &crate::Tree) {}", 1),
        ("src/layer/node.rs", "use super::super::commit::Plan;", 1),
        ("src/layer/mod.rs", "use super::commit::Plan;", 1),
        ("src/commit/plan.rs", "use git2::Oid;", 1),
        ("src/layer/node.rs", "use super::table::Table; use crate::error::Error; use crate::sys::dir::Dir;", 0),
    ] {
        assert_eq!(upward_imports(&rows(), path, code).len(), breaches, "{code}");
    }
}

#[test]
fn no_files_use_each_other_in_a_circle() {
    let circles = imports::circles(&imports::graph(&sources(Path::new("src"))));
    assert!(circles.is_empty(), "{circles:#?}");
}

#[test]
fn a_circle_is_noticed_however_it_is_spelled() {
    for (parent, one, two, circles) in [
        ("", "use super::two::B;", "use super::one::A;", 1),
        ("", "use super::{two::{self}}; fn f(_: two::B) {}", "fn g() { crate::m::one::f() }", 1),
        ("pub use self::one::A;", "use super::two::B;", "use super::A as Other;", 1),
        ("fn f(_: one::A) {}", "use super::two::B;", "use super::f;", 1),
        ("pub use self::one::A; pub struct C;", "use super::{C, two::B};", "use super::C;", 0),
        ("", "use super::two::B;", "mod tests { use crate::m::one::A; }", 0),
    ] {
        let files = [("lib", "mod m;"), ("m/mod", parent), ("m/one", one), ("m/two", two)];
        let files = files.map(|(name, code)| (format!("src/{name}.rs"), code.to_owned()));
        assert_eq!(imports::circles(&imports::graph(&files)).len(), circles, "{files:?}");
    }
}

#[test]
fn no_folder_has_more_than_twenty_source_files() {
    let mut counts = BTreeMap::new();
    for (path, _) in sources(Path::new("src")) {
        *counts.entry(Path::new(&path).parent().unwrap().to_owned()).or_insert(0) += 1;
    }
    counts.retain(|_, count| *count > 20);
    assert!(counts.is_empty(), "{counts:?}");
}

#[test]
fn only_sys_is_unsafe() {
    let is_unsafe = |code: &str| code.split(|letter| !is_in_word(letter)).any(|word| word == "unsafe");
    let (inside, outside): (Vec<_>, Vec<_>) = sources(Path::new("src"))
        .into_iter()
        .filter(|(_, code)| is_unsafe(code))
        .map(|(path, _)| path)
        .partition(|path| path.starts_with("src/sys/"));
    assert!(!inside.is_empty() && outside.is_empty(), "{outside:?}");
}
