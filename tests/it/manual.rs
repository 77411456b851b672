//! The README's examples work, and the manual's links lead somewhere.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::manual::{README, blocks, follow, project};
use crate::support::{Scratch, each_user, needs};

fn example(beginning: &str) -> &'static str {
    blocks(README, "sh").into_iter().find(|block| block.starts_with(beginning)).unwrap()
}

#[test]
fn the_readmes_run_prints_what_it_shows() {
    each_user(|scratch| {
        scratch.sh("git init -q; mkdir src; echo old >src/lib.rs; git add src; echo key >.env; echo idea >notes.md");
        let (command, shown) = blocks(README, "console")[0].split_once('\n').unwrap();
        let before = scratch.exact_snapshot();
        let printed = follow(scratch, command.strip_prefix("$ ").unwrap()).exits(1).stderr;
        let name = scratch.json(&["log", "--all", "--json"])[0]["attempt"].clone();
        assert_eq!(printed.replace(name.as_str().unwrap(), "brisk-otter"), shown);
        assert_eq!(scratch.exact_snapshot(), before);
    });
}

#[test]
fn the_readmes_first_command_shows_changes_and_makes_none() {
    each_user(|scratch| {
        scratch.sh("git init -q; touch LICENSE-MIT README.md; git add .");
        let command = example("cargo run").lines().next().unwrap().replace("cargo run --release --", "overlay-run");
        let before = scratch.exact_snapshot();
        follow(scratch, &command).succeeds().says("D  LICENSE-MIT").says("M  README.md");
        assert_eq!(scratch.exact_snapshot(), before);
    });
}

#[test]
fn the_readmes_loop_fixes_verifies_and_records() {
    if !needs::tool("cargo-clippy") {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh(r#"
        git init -q; mkdir src; echo /target >.gitignore; echo 'pub fn one() {}' >src/lib.rs
        printf '[package]\nname = "small"\nedition = "2021"\n[lints.rust]\nunused_mut = "deny"\n' >Cargo.toml
        printf '#!/bin/sh\necho "pub fn two() -> u8 { let mut n = 2; n }" >>src/lib.rs\n' >improve; chmod +x improve
        git add -A; git commit -qm base
    "#);
    // The scratch home has no toolchain.
    let toolchain = Path::new(env!("CARGO")).parent().unwrap().display();
    follow(&scratch, &format!("PATH='{toolchain}':$PATH\n{}", example("overlay-run --verify"))).succeeds();
    assert_eq!(scratch.sh("git log -1 --format=%s"), "Tidy parser\n");
    assert!(!scratch.sh("git show HEAD:src/lib.rs | grep two").contains("mut"));
}

#[test]
fn the_readmes_completions_and_man_pages_land_where_they_are_looked_for() {
    let scratch = Scratch::new();
    follow(&scratch, example("overlay-run man")).succeeds();
    scratch.sh("cd ~/.local/share; test -s man/man1/overlay-run.1; test -s bash-completion/completions/overlay-run");
}

fn pages() -> Vec<PathBuf> {
    let folders = ["", "bench", "docs", "docs/model"].map(|folder| fs::read_dir(project().join(folder)).unwrap());
    let files = folders.into_iter().flatten().map(|entry| entry.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect()
}

fn has_anchor(page: &Path, anchor: &str) -> bool {
    let slug = |line: &str| {
        let words = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
    };
    fs::read_to_string(page).unwrap().lines().any(|line| line.starts_with('#') && slug(line) == anchor)
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in pages() {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !(anchor.is_empty() || has_anchor(&target, anchor)) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
fn the_readme_links_to_every_page() {
    for page in pages().iter().filter_map(|page| page.strip_prefix(project().join("docs")).ok()) {
        assert!(README.contains(&format!("(docs/{})", page.display())), "{}", page.display());
    }
}
