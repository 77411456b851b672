//! Tests the labels of changed paths against real repositories.

use std::collections::HashSet;
use std::path::Path;

use super::{Folder, hermetic, needs, rel};
use crate::git::{Baseline, Disposition, Layout, find_layout, label};

fn begin(folder: &Folder, tree: &str) -> (Layout, Baseline) {
    let layout = find_layout(&folder.path, Some(Path::new(tree))).unwrap();
    let baseline = Baseline::take(&layout);
    (layout, baseline)
}

/// Each expectation is a path, with a final slash for a directory, and its label in words.
#[track_caller]
fn assert_labels((layout, baseline): &(Layout, Baseline), expected: &[(&str, &str)]) {
    let ask = |path: &str| (rel(path.trim_end_matches('/')), layout.tree.join(path).exists(), path.ends_with('/'));
    let paths: Vec<_> = expected.iter().map(|(path, _)| ask(path)).collect();
    for (label, (path, wanted)) in label(layout, baseline, &paths).into_iter().zip(expected) {
        let disposition = serde_json::to_value(label.disposition).unwrap();
        let words = format!("{}{}", disposition.as_str().unwrap(), if label.ignored { " ignored" } else { "" });
        assert_eq!(words, *wanted, "{path}");
    }
}

const FILL: &str = "cd r; mkdir -p src/deep src-old out; echo /personal >../excludes
    git config core.excludesFile \"$PWD/../excludes\"; printf '*.bin\\nout/\\n' >.gitignore
    touch src/deep/a src.c kept.bin gone; git add -f .; git commit -qm more; rm gone
    touch draft secret.bin out/o intended; git add -N intended";

const FILLED: &[(&str, &str)] = &[
    ("f", "tracked"),
    ("src/", "tracked"),
    ("src/deep/a", "tracked"),
    ("kept.bin", "tracked"),
    ("gone", "tracked"),
    ("intended", "tracked"),
    ("src-old/", "untracked-existing"),
    ("draft", "untracked-existing"),
    ("secret.bin", "untracked-existing ignored"),
    ("out/", "untracked-existing ignored"),
    ("out/x/y", "new ignored"),
    ("personal", "new ignored"),
    ("sr", "new"),
    ("src/deep/b", "new"),
    ("src/out", "new"),
    ("src/out/", "new ignored"),
];

/// Also shows that labelling writes nothing, not even a time.
#[track_caller]
fn assert_format_is_read(options: &str, then: &str) {
    let folder = Folder::with(&format!("repo r {options}; {FILL}; {then}"));
    let listing = || folder.sh("find r -printf '%p %i %T@ %C@\\n'");
    let before = listing();
    assert_labels(&begin(&folder, "r"), FILLED);
    assert_eq!(listing(), before);
}

#[test]
fn paths_are_labelled_by_the_index_and_the_ignore_rules() {
    assert_format_is_read("", "");
}

#[test]
fn every_index_format_gives_the_same_labels() {
    assert_format_is_read("", "git update-index --index-version 4");
    assert_format_is_read("", "git update-index --split-index");
    assert_format_is_read("", "git update-index --index-version 4 --split-index; echo 2 >f; git add f");
    assert_format_is_read(
        "",
        "git sparse-checkout set --cone --sparse-index out; git ls-files --sparse | grep -x src/",
    );
}

#[test]
fn repositories_that_libgit2_refuses_give_the_same_labels() {
    assert_format_is_read("--object-format=sha256", "");
    if needs::newer_git(hermetic::is_at_least(2, 45), "git 2.45, for reftable") {
        assert_format_is_read("--ref-format=reftable", "");
    }
    if needs::root() {
        assert_format_is_read("", "chown -R 65534 .");
    }
}

#[test]
fn entries_removed_from_a_split_index_are_untracked() {
    let folder = Folder::with(
        "repo r; cd r; git config splitIndex.maxPercentChange 100; touch $(seq 100 599); git add -f .
         git update-index --split-index; git rm -q --cached $(seq 150 400) 402 599; touch 600; git add -f 600",
    );
    let (layout, baseline) = begin(&folder, "r");
    let paths: Vec<_> = (100..=601).map(|number| (rel(&number.to_string()), true, false)).collect();
    let labelled = paths.iter().zip(label(&layout, &baseline, &paths));
    let tracked = labelled.filter(|(_, label)| label.disposition == Disposition::Tracked);
    assert_eq!(
        tracked.map(|(path, _)| format!("{}\n", path.0)).collect::<String>(),
        folder.sh("git -C r ls-files '???'")
    );
}

#[test]
fn an_index_that_could_not_be_read_is_tried_again() {
    let folder = Folder::with("repo r; cd r; git update-index --split-index; mv .git/sharedindex.* ..");
    let begun = begin(&folder, "r");
    assert_labels(&begun, &[("f", "untracked-existing")]);
    folder.sh("mv sharedindex.* r/.git");
    assert_labels(&begun, &[("f", "tracked")]);
}

#[test]
fn a_path_is_found_wherever_it_lies_in_a_long_index() {
    let formats = [
        "",
        "git update-index --index-version 4",
        "git update-index --split-index; git rm -qr --cached 1063 1064 1100",
        "git sparse-checkout set --cone --sparse-index 1000",
    ];
    for format in formats {
        let folder = Folder::with(&format!(
            "repo r; cd r; mkdir $(seq 1000 2 1200) 1063; touch $(seq -f %g/{long} 1000 2 1200) 1063/x $(seq -f %g- 1000 1200)
             git add -f .; git commit -qm more; {format}",
            long = "n".repeat(250)
        ));
        let (layout, baseline) = begin(&folder, "r");
        baseline.index.iter().for_each(|index| index.read_ahead());
        let listed = folder.sh("git -C r ls-files");
        let names = |number| [format!("{number}"), format!("{number}-"), format!("{number}/{}", "n".repeat(250))];
        // One at a time, so that all before it is passed over.
        for path in (999..1202).flat_map(names) {
            let expected = listed.lines().any(|line| rel(line).is_within(&rel(&path)));
            let found = label(&layout, &baseline, &[(rel(&path), true, false)])[0].disposition;
            assert_eq!(found == Disposition::Tracked, expected, "{path} after {format:?}");
        }
    }
}

#[test]
fn a_name_longer_than_its_length_field_is_found() {
    let long = vec!["n".repeat(200); 25].join("/");
    for version in [2, 4] {
        let folder = Folder::with(&format!(
            "repo r; cd r; {{ seq -f {long}/%g 99; echo z; }} | sed \"s/^/100644 $(git rev-parse :f)\t/\" | git update-index --index-info
             git update-index --index-version {version}"
        ));
        assert_labels(&begin(&folder, "r"), &[(&format!("{long}/99"), "tracked"), ("z", "tracked")]);
    }
}

#[test]
fn both_sides_of_an_unfinished_merge_are_tracked() {
    let folder = Folder::with(
        "repo r; cd r; git checkout -qb side; echo 2 >f; git commit -qam 2
         git checkout -q main; echo 3 >f; git commit -qam 3; ! git merge side",
    );
    assert_labels(&begin(&folder, "r"), &[("f", "tracked")]);
}

#[test]
fn the_index_counts_as_it_was_when_the_attempt_began() {
    let folder = Folder::with("repo r; touch r/draft; git init -q unborn; touch unborn/draft");
    let (born, unborn) = (begin(&folder, "r"), begin(&folder, "unborn"));
    folder.sh("git -C r add draft; git -C r rm -q --cached f; git -C unborn add draft");
    assert_labels(&born, &[("f", "tracked"), ("draft", "untracked-existing")]);
    assert_labels(&unborn, &[("draft", "untracked-existing")]);
}

#[test]
fn submodules_and_nested_repositories_judge_their_own_files() {
    let folder = Folder::with(
        "repo r; repo lib; cd r; git submodule -q add ../lib sub; repo a/nested
         echo outer >.gitignore; echo inner >sub/.gitignore; touch sub/draft; ln -s sub link",
    );
    let expected = [
        ("sub/", "tracked"),
        ("sub/f", "tracked"),
        ("sub/draft", "untracked-existing"),
        ("sub/x/inner", "new ignored"),
        ("sub/outer", "new"),
        ("a/nested/", "untracked-existing"),
        ("a/nested/f", "tracked"),
        ("a/outer", "new ignored"),
        ("link/inner", "new"),
    ];
    assert_labels(&begin(&folder, "r"), &expected);
    assert_labels(&begin(&folder, "."), &[("r/f", "tracked"), ("r/sub/f", "tracked"), ("f", "new")]);
}

#[test]
fn a_tree_within_a_work_tree_is_labelled_by_that_repository() {
    let folder = Folder::with(&format!("repo r; {FILL}"));
    assert_labels(&begin(&folder, "r/src"), &[("deep/a", "tracked"), ("f", "new"), ("x.bin", "new ignored")]);
}

#[test]
fn a_linked_worktree_has_its_own_index_and_the_shared_excludes() {
    let folder =
        Folder::with("repo r; git -C r worktree add -q ../w; echo x >>r/.git/info/exclude; touch w/g; git -C w add g");
    assert_labels(&begin(&folder, "w"), &[("g", "tracked"), ("x", "new ignored")]);
}

#[test]
fn a_damaged_index_never_panics_and_leaves_files_untracked() {
    let folder = Folder::with("repo r; git -C r update-index --index-version 4 --split-index");
    let path = folder.path.join("r/.git/index");
    let whole = std::fs::read(&path).unwrap();
    let (layout, _) = begin(&folder, "r");
    let disposition_with = |bytes: &[u8]| {
        std::fs::write(&path, bytes).unwrap();
        label(&layout, &Baseline::take(&layout), &[(rel("f"), true, false)])[0].disposition
    };
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 0xff;
        assert_ne!(disposition_with(&flipped), Disposition::New);
        assert_ne!(disposition_with(&whole[..at]), Disposition::New);
    }
    assert_eq!(disposition_with(&whole[..whole.len() - 1]), Disposition::UntrackedExisting);
    assert_eq!(disposition_with(&whole), Disposition::Tracked);
}

#[test]
fn ignore_rules_agree_with_git() {
    let mut dirs = vec![String::new()];
    for parent in 0..13 {
        dirs.extend(["a", "b", "B"].map(|name| format!("{}{name}/", dirs[parent])));
    }
    let files = dirs.iter().flat_map(|dir| ["x.o", "y.o", "z", "$z"].map(|name| format!("{dir}{name}")));
    let paths: Vec<_> = (dirs[1..].iter().map(|dir| (rel(dir.trim_end_matches('/')), true, true)))
        .chain(files.map(|file| (rel(&file), false, false)))
        .collect();
    let folder = Folder::with(&format!("git init -q; git config core.excludesFile personal; mkdir {}", dirs.join(" ")));
    let list: Vec<_> = paths.iter().map(|(path, ..)| format!("'{path}'")).collect();
    for (personal, top, inner, fold) in [
        ("", "*.o", "!x.o", false),
        ("", "a/* !a/b", "z", false),
        ("", "* !*/ !z", "/z", false),
        ("z *.o", "!y.o b/", "!b", true),
        ("", "/a/**/z **/b/*.o $z", "b/*/ #z [xz].?", false),
        ("", "a !a/z", "!x.o", false),
    ] {
        for (file, patterns) in [("personal", personal), (".gitignore", top), ("a/.gitignore", inner)] {
            std::fs::write(folder.path.join(file), patterns.replace(' ', "\n")).unwrap();
        }
        let ignored = folder.sh(&format!("git config core.ignoreCase {fold}; git check-ignore {}", list.join(" ")));
        let ignored: HashSet<_> = ignored.lines().map(rel).collect();
        let (layout, baseline) = begin(&folder, ".");
        for ((path, ..), label) in paths.iter().zip(label(&layout, &baseline, &paths)) {
            assert_eq!(label.ignored, ignored.contains(path), "{path} under {top:?} and {inner:?}");
        }
    }
}
