//! Tests of the layer, without a mount.

mod flushes;
mod listings;
mod random;

use std::sync::Arc;
use std::{fs, io};

use tempfile::TempDir;

use super::*;
use crate::change::{Body, RelPath, Root, RootChanges};
use crate::sys::dir::Dir;

struct Fixture {
    tree: TempDir,
    contents: TempDir,
    layer: Layer,
}

fn fixture(files: &[(&str, &[u8])]) -> Fixture {
    let (tree, contents) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    for (path, bytes) in files {
        let path = tree.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    let held = Contents::new(Dir::open(contents.path()).unwrap(), 0, Default::default());
    let layer = Layer::new(Root::at(tree.path()).unwrap(), held, Options::default()).unwrap();
    Fixture { tree, contents, layer }
}

impl Fixture {
    fn id(&self, path: &str) -> Id {
        path.split('/').fold(ROOT, |dir, name| self.layer.lookup(dir, name.as_bytes()).unwrap().unwrap().id)
    }

    fn create(&self, name: &str, bytes: &[u8]) -> Id {
        let new = NewNode { mode: libc::S_IFREG | 0o644, ..NewNode::default() };
        let id = self.layer.create(ROOT, Some(name.as_bytes()), new, &None).unwrap().id;
        self.layer.write(id, 0, bytes, &None).unwrap();
        id
    }

    fn rename(&self, from: &str, to: &str) {
        self.id(from);
        self.layer.rename((ROOT, from.as_bytes()), (ROOT, to.as_bytes()), RenameMode::Replace, &None).unwrap();
    }

    /// A new layer over the same tree and content files, resumed from `kept`.
    fn resumed(self, kept: &RootChanges) -> Self {
        let Self { tree, contents, layer } = self;
        drop(layer);
        let numbers = fs::read_dir(contents.path()).unwrap().map(|entry| entry.unwrap().file_name());
        let next = numbers.filter_map(|name| name.to_str()?.parse::<u64>().ok()).max().map_or(0, |last| last + 1);
        let held = Contents::new(Dir::open(contents.path()).unwrap(), next, Default::default());
        let layer = Layer::new(kept.root.clone(), held, Options::default()).unwrap();
        layer.resume(kept).unwrap();
        Self { tree, contents, layer }
    }

    fn content_files(&self) -> usize {
        fs::read_dir(self.contents.path()).unwrap().count()
    }
}

fn paths(changes: &RootChanges) -> [Vec<String>; 2] {
    [changes.before.keys().map(RelPath::to_string).collect(), changes.after.keys().map(RelPath::to_string).collect()]
}

fn path(text: &str) -> RelPath {
    RelPath::new(text).unwrap()
}

const LARGE: &[u8] = &[7; 2 << 20];

#[test]
fn a_content_file_that_a_change_set_names_has_no_writer() {
    let fixture = fixture(&[]);
    fixture.create("big", LARGE);
    let file = fs::File::open(fixture.contents.path().join("0")).unwrap();
    assert!(crate::sys::opens::lease::has_writer(&file));
    fixture.layer.changes().unwrap();
    // A child that another test is starting shares every descriptor until its exec.
    assert!((0..500).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        !crate::sys::opens::lease::has_writer(&file)
    }));
}

#[test]
fn renaming_chmod_and_truncation_to_zero_copy_nothing() {
    let it = fixture(&[("d/big", LARGE), ("other", LARGE)]);
    it.layer.set_meta(it.id("d/big"), NewMeta { mode: Some(0o600), ..NewMeta::default() }, &None).unwrap();
    it.layer.set_meta(it.id("other"), NewMeta { size: Some(0), ..NewMeta::default() }, &None).unwrap();
    it.rename("d", "e");
    let changes = it.layer.changes().unwrap();
    assert_eq!(paths(&changes), [["d", "d/big", "other"], ["e", "e/big", "other"]]);
    assert!(matches!(changes.after[&path("e/big")].body, Body::Existing { altered } if altered.mode));
    assert_eq!(it.content_files(), 0);
}

#[test]
fn what_is_put_back_as_it_was_is_no_change() {
    let it = fixture(&[("a", b"1")]);
    it.rename("a", "b");
    it.rename("b", "a");
    it.create("temporary", b"x");
    it.layer.remove(ROOT, b"temporary", false, &None).unwrap();
    assert_eq!(paths(&it.layer.changes().unwrap()), [[""; 0]; 2]);
}

#[test]
fn the_base_is_the_version_first_read() {
    let it = fixture(&[("f", b"old")]);
    let old = it.id("f");
    assert_eq!(it.layer.read(old, 0, 99).unwrap(), b"old");
    fs::write(it.tree.path().join("f"), "edited outside").unwrap();
    assert_eq!(it.layer.read(old, 0, 99).unwrap_err().raw_os_error(), Some(libc::ESTALE));
    assert_ne!(it.id("f"), old);
    it.create("new", b"rewritten");
    it.rename("new", "f");
    assert_eq!(it.layer.changes().unwrap().before[&path("f")].version.size, 3);
}

#[test]
fn a_write_to_a_file_that_has_changed_outside_is_kept_if_it_needs_none_of_the_old_bytes() {
    let it = fixture(&[("whole", b"old"), ("part", b"old")]);
    let ids = ["whole", "part"].map(|name| it.id(name));
    ["whole", "part"].iter().for_each(|name| fs::write(it.tree.path().join(name), "edited outside").unwrap());
    it.layer.write(ids[0], 0, b"old, and more", &None).unwrap();
    it.layer.contents().check().unwrap();
    assert_eq!(it.layer.read(ids[0], 0, 99).unwrap(), b"old, and more");
    assert_eq!(it.layer.changes().unwrap().before[&path("whole")].version.size, 3);
    it.layer.write(ids[1], 1, b"x", &None).unwrap_err();
    assert!(it.layer.contents().check().unwrap_err().to_string().contains("part changed outside"));
}

#[test]
fn such_a_write_is_kept_after_the_edit_was_noticed_unless_the_new_version_is_in_use() {
    let it = fixture(&[("noticed", b"old"), ("used", b"old")]);
    let [noticed, used] = ["noticed", "used"].map(|name| {
        let id = it.id(name);
        fs::write(it.tree.path().join(name), "edited outside").unwrap();
        it.layer.recheck(ROOT, name.as_bytes(), &mut Vec::new()).unwrap();
        id
    });
    let mark = it.layer.mark();
    it.layer.write(noticed, 0, b"mine", &None).unwrap();
    assert_eq!(it.layer.read(it.id("noticed"), 0, 99).unwrap(), b"mine");
    assert_eq!(it.layer.changes().unwrap().before[&path("noticed")].version.size, 3);
    it.layer.return_to(mark).unwrap();
    assert_eq!(it.layer.read(it.id("noticed"), 0, 99).unwrap(), b"edited outside");
    it.layer.contents().check().unwrap();

    let newer = it.id("used");
    it.layer.write(used, 0, b"mine", &None).unwrap_err();
    assert_eq!(it.layer.read(newer, 0, 99).unwrap(), b"edited outside");
    assert!(it.layer.contents().check().unwrap_err().to_string().contains("used changed outside"));
}

#[test]
fn forgotten_nodes_and_their_contents_are_freed() {
    let it = fixture(&[("d/e/f", b"1")]);
    let dir = it.layer.lookup(ROOT, b"d").unwrap().unwrap().id;
    let inner = it.layer.lookup(dir, b"e").unwrap().unwrap().id;
    let file = it.layer.lookup(inner, b"f").unwrap().unwrap().id;
    let unlinked = it.create("big", LARGE);
    it.layer.remove(ROOT, b"big", false, &None).unwrap();
    assert_eq!((it.layer.read(unlinked, 5, 1).unwrap(), it.content_files()), (vec![7], 1));
    for id in [dir, inner, file, unlinked] {
        it.layer.forget(id, 1);
    }
    assert_eq!((it.layer.table.len(), it.content_files()), (1, 0));
}

#[test]
fn a_savepoint_freezes_contents_and_brings_back_names() {
    let it = fixture(&[("kept", b"1"), ("d/f", b"2")]);
    let big = it.create("big", LARGE);
    let (mark, before) = (it.layer.mark(), paths(&it.layer.changes().unwrap()));
    it.layer.write(big, 0, b"later", &None).unwrap();
    it.rename("big", "kept");
    it.rename("d", "e");
    let stale = it.layer.return_to(mark).unwrap();
    assert!(stale.contains(&Stale::Entry(ROOT, b"kept"[..].into())));
    assert_eq!(paths(&it.layer.changes().unwrap()), before);
    assert_eq!(it.layer.read(it.id("big"), 0, 2).unwrap(), [7, 7]);
    assert_eq!(it.layer.read(it.id("d/f"), 0, 2).unwrap(), b"2");
}

#[test]
fn a_file_that_replaces_another_is_credited_to_both_steps() {
    let it = fixture(&[]);
    it.layer.begin_step("builder");
    it.create("f", b"1");
    it.layer.begin_step("fix:1");
    it.create("temporary", b"2");
    it.rename("temporary", "f");
    assert_eq!(it.layer.changes().unwrap().after[&path("f")].by.steps, ["builder".into(), "fix:1".into()]);
}

#[test]
fn what_was_read_in_a_directory_that_was_replaced_outside_is_still_the_base() {
    let it = fixture(&[("d/e/f", b"old")]);
    it.layer.read(it.id("d/e/f"), 0, 99).unwrap();
    fs::remove_dir_all(it.tree.path().join("d")).unwrap();
    assert!(it.layer.lookup(ROOT, b"d").unwrap().is_none());
    fs::create_dir_all(it.tree.path().join("d/e")).unwrap();
    fs::write(it.tree.path().join("d/e/f"), "edited outside").unwrap();
    it.layer.set_meta(it.id("d/e/f"), NewMeta { size: Some(0), ..NewMeta::default() }, &None).unwrap();
    assert_eq!(it.layer.changes().unwrap().before[&path("d/e/f")].version.size, 3);
}

#[test]
fn forgetting_a_directory_does_not_deadlock_with_changes_to_its_former_parent_within_it() {
    let it = Arc::new(fixture(&[("a/b/f", b"1")]));
    let (outer, inner) = (it.id("a"), it.id("a/b"));
    it.layer.rename((outer, b"b"), (ROOT, b"b"), RenameMode::Replace, &None).unwrap();
    it.layer.rename((ROOT, b"a"), (inner, b"a"), RenameMode::Replace, &None).unwrap();
    let (done, finished) = std::sync::mpsc::channel();
    for forgets in [true, false] {
        let (it, done) = (it.clone(), done.clone());
        std::thread::spawn(move || {
            for _ in 0..50_000 {
                if forgets { it.layer.forget(inner, 0) } else { it.layer.lookup(inner, b"a").map(drop).unwrap() }
            }
            done.send(()).unwrap();
        });
    }
    (0..2).for_each(|_| finished.recv_timeout(std::time::Duration::from_secs(60)).unwrap());
}

#[test]
fn resuming_keeps_each_base_and_lets_a_touched_file_give_way() {
    let it = fixture(&[("edited", b"1"), ("removed", b"1"), ("written", b"1"), ("moved", b"1")]);
    let touch = NewMeta { atime: Some(Default::default()), mtime: Some(Default::default()), ..NewMeta::default() };
    for name in ["edited", "removed"] {
        it.layer.set_meta(it.id(name), touch, &None).unwrap();
    }
    it.layer.write(it.id("written"), 0, b"mine", &None).unwrap();
    it.rename("moved", "there");
    let kept = it.layer.changes().unwrap();
    ["edited", "written"].iter().for_each(|name| fs::write(it.tree.path().join(name), "outside").unwrap());
    ["removed", "moved"].iter().for_each(|name| fs::remove_file(it.tree.path().join(name)).unwrap());

    let it = it.resumed(&kept);
    assert!(it.layer.lookup(ROOT, b"removed").unwrap().is_none());
    assert_eq!(it.layer.read(it.id("edited"), 0, 99).unwrap(), b"outside");
    assert_eq!(it.layer.read(it.id("written"), 0, 99).unwrap(), b"mine");
    assert_eq!(it.layer.read(it.id("there"), 0, 99).unwrap_err().raw_os_error(), Some(libc::ESTALE));
    let changes = it.layer.changes().unwrap();
    assert_eq!(paths(&changes), [["moved", "written"], ["there", "written"]]);
    assert!(changes.before.iter().all(|(path, base)| base.version == kept.before[path].version));
}
