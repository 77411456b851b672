//! Tests finding the tree and its git directories.

use std::path::Path;

use super::Folder;
use crate::error::ErrorKind;
use crate::git::find_layout;

#[track_caller]
fn assert_roots(folder: &Folder, cwd: &str, tree: Option<&str>, expected: &[&str]) {
    let layout = find_layout(&folder.path.join(cwd), tree.map(Path::new)).unwrap();
    assert_eq!(layout.roots, expected.iter().map(|root| folder.path.join(root)).collect::<Vec<_>>());
    assert_eq!(layout.tree, layout.roots[0]);
}

#[test]
fn the_tree_is_the_work_tree_around_the_current_directory() {
    let folder = Folder::with("repo r; mkdir -p r/a/b; ln -s r/a link; repo r/nested");
    for cwd in ["r", "r/a/b", "link", "r/.git", "r/.git/refs/heads"] {
        assert_roots(&folder, cwd, None, &["r"]);
    }
    assert_roots(&folder, "r/nested", None, &["r/nested"]);
}

#[test]
fn without_a_repository_the_tree_is_the_current_directory() {
    let folder = Folder::with("mkdir -p a/.git a/b c d; echo 'gitdir: gone' >c/.git; mkfifo d/.git");
    for cwd in ["a/b", "c", "d"] {
        assert_roots(&folder, cwd, None, &[cwd]);
    }
}

#[test]
fn git_directories_outside_the_tree_are_roots() {
    let folder = Folder::with(
        "repo r; git -C r worktree add -q ../linked; git -C r worktree add -q inner
         repo apart --separate-git-dir store; git -C r submodule -q add ../apart sub
         repo symlinked; mv symlinked/.git moved; ln -s ../moved symlinked/.git",
    );
    assert_roots(&folder, "linked", None, &["linked", "r/.git"]);
    assert_roots(&folder, "r/.git/worktrees/linked", None, &["linked", "r/.git"]);
    assert_roots(&folder, "r/inner", None, &["r/inner", "r/.git"]);
    assert_roots(&folder, "apart", None, &["apart", "store"]);
    assert_roots(&folder, "r/sub", None, &["r/sub", "r/.git/modules/sub"]);
    assert_roots(&folder, "r/.git/modules/sub", None, &["r"]);
    assert_roots(&folder, "symlinked", None, &["symlinked", "moved"]);
}

#[test]
fn a_bare_repository_is_covered_whole() {
    let folder = Folder::with(
        "repo r; git clone -q --bare r b; git -C b worktree add -q ../beside; git -C b worktree add -q within",
    );
    assert_roots(&folder, "beside", None, &["beside", "b"]);
    for cwd in ["b", "b/refs", "b/within"] {
        assert_roots(&folder, cwd, None, &["b"]);
    }
}

#[test]
fn a_chosen_tree_brings_its_own_repository_along() {
    let folder = Folder::with("repo r; repo other; mkdir r/part");
    assert_roots(&folder, "other", Some("../r/part"), &["r/part", "r/.git"]);
    assert_roots(&folder, "r", Some(".."), &[""]);
}

#[test]
fn a_tree_that_cannot_be_covered_is_refused_with_a_hint() {
    let folder = Folder::with("touch file");
    for tree in ["missing", "file", "/"] {
        let error = find_layout(&folder.path, Some(Path::new(tree))).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Usage);
        assert!(error.to_string().contains(tree) && error.hint().is_some(), "{error}");
    }
}
