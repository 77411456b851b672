//! The readers of loose refs, `packed-refs` and reftables against git, after generated updates.

use std::collections::BTreeMap;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::TestRunner;

use super::{Folder, hermetic, needs, object_format, rel, seeded};
use crate::git::gitdir::refs::{Checkout, Head};
use crate::git::gitdir::view::View;
use crate::git::layout::Repository;
use crate::sys::dir::Dir;

/// `a` and `a/b` cannot both exist. Each work tree has its own copy of the last two.
const NAMES: &[&str] =
    &["refs/heads/main", "refs/heads/a", "refs/heads/a/b", "refs/tags/é", "refs/worktree/a", "refs/bisect/a"];
/// Two commits and an annotated tag.
const TARGETS: &[&str] = &["one", "two", "annotated"];
const WORK_TREES: &[&str] = &["main", "linked"];

#[derive(Clone, Debug)]
enum Update {
    Set(&'static str, &'static str),
    Delete(&'static str),
    Symbolic(&'static str, &'static str),
    Pack,
    /// Adds enough refs to fill several blocks of a reftable.
    AddMany,
}

fn update() -> impl Strategy<Value = Update> {
    let name_or_head = || prop_oneof![3 => select(NAMES), 1 => Just("HEAD")];
    prop_oneof![
        6 => (name_or_head(), select(TARGETS)).prop_map(|(name, target)| Update::Set(name, target)),
        3 => select(NAMES).prop_map(Update::Delete),
        3 => (name_or_head(), select(NAMES)).prop_map(|(name, target)| Update::Symbolic(name, target)),
        3 => Just(Update::Pack),
        1 => Just(Update::AddMany),
    ]
}

struct WorkTree<'a> {
    folder: &'a Folder,
    name: &'a str,
}

impl WorkTree<'_> {
    fn git(&self, arguments: &[&str], input: &str) -> Option<String> {
        let output = self.folder.git(&[&["-C", self.name], arguments].concat(), input.as_bytes())?;
        Some(String::from_utf8(output).unwrap().trim_end().into())
    }

    /// Git refuses some updates, such as a tag for a branch. The readers must agree with whatever it leaves.
    fn apply(&self, update: &Update) {
        match *update {
            Update::Set(name, target) => self.git(&["update-ref", "--no-deref", name, target], ""),
            Update::Delete(name) => self.git(&["update-ref", "--no-deref", "-d", name], ""),
            Update::Symbolic(name, target) => self.git(&["symbolic-ref", name, target], ""),
            Update::Pack => self.git(&["pack-refs", "--all"], ""),
            Update::AddMany => {
                let id = self.git(&["rev-parse", "two"], "").unwrap();
                let line = |number| format!("update refs/notes/{number}{} {id}\n", "x".repeat(200));
                self.git(&["update-ref", "--stdin"], &(0..40).map(line).collect::<String>())
            }
        };
    }

    fn read<T>(&self, read: impl Fn(&Checkout, &View) -> T) -> T {
        let root = &self.folder.path;
        let checkout = Checkout::within(root, &Repository::at(&root.join(self.name)).unwrap()).unwrap();
        read(&checkout, &View::now(&Dir::open(root).unwrap()))
    }

    /// Each ref's id, and whether the ref is symbolic.
    fn for_each_ref(&self) -> BTreeMap<String, (String, bool)> {
        let listing = self.git(&["for-each-ref", "--format=%(refname) %(objectname) %(symref)"], "").unwrap();
        let entry = |line: &str| {
            let words: Vec<_> = line.split_whitespace().collect();
            (words[0].into(), (words[1].into(), words.len() > 2))
        };
        listing.lines().map(entry).collect()
    }

    fn assert_head_agrees(&self) {
        let head = self.read(Checkout::head);
        let commit = self.git(&["rev-parse", "--verify", "HEAD"], "");
        match self.git(&["symbolic-ref", "HEAD"], "") {
            // Git names no branch when symbolic refs form a loop or too long a chain.
            None if commit.is_none() => assert_eq!(head.commit, None),
            branch => assert_eq!(head, Head { branch: branch.as_deref().map(rel), commit }),
        }
    }

    fn assert_ids_agree(&self) {
        let direct = self.for_each_ref().into_values().filter(|(_, is_symbolic)| !is_symbolic).map(|(id, _)| id);
        let is_detached = self.read(Checkout::head).branch.is_none();
        let mut by_git: Vec<_> =
            direct.chain(is_detached.then(|| self.git(&["rev-parse", "HEAD"], "").unwrap())).collect();
        let values = self.read(Checkout::values).into_iter().map(|value| String::from_utf8(value).unwrap());
        let mut ids: Vec<_> = values.filter(|value| value.bytes().all(|byte| byte.is_ascii_hexdigit())).collect();
        by_git.sort();
        ids.sort();
        assert_eq!(ids, by_git);
    }

    /// Looks each name up by pointing `HEAD` at it.
    fn assert_names_agree(&self) {
        let by_git = self.for_each_ref();
        for &name in NAMES {
            self.git(&["symbolic-ref", "HEAD", name], "").unwrap();
            assert_eq!(self.read(Checkout::head).commit.as_ref(), by_git.get(name).map(|(id, _)| id), "{name}");
        }
    }
}

fn compare(init_options: &str) {
    let templates = Folder::with(&format!(
        "for format in sha1 sha256; do (
            repo $format --template= --object-format=$format {init_options}; cd $format
            git tag one; git commit -qm two --allow-empty; git tag two; git tag -am note annotated
        ) done"
    ));
    let cases = (object_format(), vec((select(WORK_TREES), update()), 1..16));
    let result = TestRunner::new(seeded(20)).run(&cases, |(format, updates)| {
        let template = templates.path.join(format);
        let folder = &Folder::with(&format!(
            "cp -R '{}' main; git -C main worktree add -qb a ../linked one",
            template.display()
        ));
        for (name, update) in &updates {
            WorkTree { folder, name }.apply(update);
        }
        WorkTree { folder, name: "main" }.assert_ids_agree();
        for name in WORK_TREES {
            let work_tree = WorkTree { folder, name };
            work_tree.assert_head_agrees();
            work_tree.assert_names_agree();
        }
        Ok(())
    });
    result.unwrap();
}

#[test]
fn loose_and_packed_refs_have_the_values_that_git_gives() {
    compare("");
}

#[test]
fn refs_in_reftables_have_the_values_that_git_gives() {
    if needs::newer_git(hermetic::is_at_least(2, 45), "git 2.45, for reftable") {
        compare("--ref-format=reftable");
    }
}

#[test]
fn a_chain_of_symbolic_refs_is_followed_as_far_as_git_follows_it() {
    let folder = &Folder::with("repo main; git -C main branch 0");
    for link in 1..7 {
        let (name, target) = (format!("refs/heads/{link}"), format!("refs/heads/{}", link - 1));
        folder.sh(&format!("cd main; git symbolic-ref {name} {target}; echo 'ref: {name}' >.git/HEAD"));
        WorkTree { folder, name: "main" }.assert_head_agrees();
    }
}
