//! Tests which paths of a change set count as git's own files.

use super::{Folder, rel};
use crate::change::{Authors, Base, Body, Known, Meta, Node, RootChanges, Version};
use crate::git::GitDirs;
use crate::sys::dir::Dir;

/// Returns the paths that are git's own, of an attempt that removed and made these. A directory ends in a slash.
fn own<'a>(folder: &Folder, removed: &[&'a str], made: &[&'a str]) -> Vec<&'a str> {
    let key = |path: &str| rel(path.trim_end_matches('/'));
    let mode = |path: &str| if path.ends_with('/') { libc::S_IFDIR } else { libc::S_IFREG };
    let mut changes = RootChanges::default();
    for path in removed {
        let version = Version { mode: mode(path), ..Version::default() };
        let base = Base { version, known: Known::Nothing, since: Default::default(), by: Authors::default() };
        changes.before.insert(key(path), base);
    }
    for path in made {
        let body = if path.ends_with('/') { Body::Dir } else { Body::Special { rdev: 0 } };
        let meta = Meta { mode: mode(path), ..Meta::default() };
        changes.after.insert(key(path), Node { body, meta, from: None, link: None, by: Authors::default() });
    }
    let dirs = GitDirs::find(&changes, &Dir::open(&folder.path).unwrap());
    removed.iter().chain(made).copied().filter(|path| dirs.contains(&key(path))).collect()
}

#[test]
fn a_git_directory_in_the_tree_is_known_by_its_contents() {
    let folder = Folder::with("repo .; git init -q --bare store; mkdir -p fake/.git; touch fake/HEAD");
    let made = [".git/refs/heads/b", ".gitignore", "store/config", "store.txt", "fake/.git/config", "fake/x"];
    assert_eq!(own(&folder, &[".git/HEAD", "f"], &made), [".git/HEAD", ".git/refs/heads/b", "store/config"]);
}

#[test]
fn a_git_directory_that_the_attempt_made_is_known_too() {
    let git = ["n/g/", "n/g/HEAD", "n/g/objects/", "n/g/refs/", "n/.git"];
    assert_eq!(own(&Folder::with(""), &[], &[&git[..], &["n/", "n/f"]].concat()), git);
}

#[test]
fn making_a_directory_look_like_gits_does_not_hide_what_it_held() {
    let disguise = ["HEAD", "objects/", "refs/"];
    assert_eq!(own(&Folder::with("touch draft"), &["draft"], &disguise), disguise);
    assert_eq!(own(&Folder::with("repo ."), &["f"], &disguise), [""; 0]);
}

#[test]
fn a_worktree_inside_a_bare_repository_is_not_gits_own() {
    let folder = Folder::with("git init -q --bare; repo r; git fetch -q r main:main; git worktree add -q w main");
    let made = ["w/g", "worktrees/w/index", "hooks/.git", "hooks/pre-push"];
    assert_eq!(own(&folder, &["w/f"], &made), made[1..]);
}
