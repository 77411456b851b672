//! Every sequence of up to three operations on a small tree, through the real layer, store and commit.
//!
//! The same sequence runs on a plain directory. The layer must accept what that accepts, and look as it does; so must
//! the tree after the commit; and after an undo the tree must be the original. A sequence ends at an operation that
//! the plain directory refuses, since that changes nothing.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;

use crate::change::{ChangeSet, Root};
use crate::commit;
use crate::layer::{Contents, Id, Layer, NewMeta, NewNode, ROOT, RenameMode};
use crate::store::{Manifest, Store};
use crate::sys::stat::Kind;

/// The tree has the files `f` and `d/f`. The rest are for new nodes, and for where `d/f` goes when `d` moves.
const PATHS: [&str; 5] = ["f", "d", "d/f", "n", "n/f"];

#[derive(Clone, Copy, Debug)]
enum Op {
    Append(&'static str),
    Mkdir(&'static str),
    Symlink(&'static str),
    Remove(&'static str),
    Chmod(&'static str),
    Link(&'static str, &'static str),
    Rename(&'static str, &'static str),
    Exchange(&'static str, &'static str),
}

fn operations() -> Vec<Op> {
    let mut all = Vec::new();
    for one in PATHS {
        all.extend([Op::Append, Op::Mkdir, Op::Symlink, Op::Remove, Op::Chmod].map(|op| op(one)));
        // The kernel never passes on a move of a directory into itself.
        for other in PATHS.into_iter().filter(|other| !other.starts_with(one) && !one.starts_with(other)) {
            all.extend([Op::Link(one, other), Op::Rename(one, other)]);
            all.extend((one < other).then_some(Op::Exchange(one, other)));
        }
    }
    all
}

/// A node's mode, its bytes or target, and for all but a directory its number of names.
type Look = BTreeMap<String, (u32, Vec<u8>, u64)>;

fn look(top: &Path) -> Look {
    let (mut all, mut waiting) = (Look::new(), vec![top.to_owned()]);
    while let Some(dir) = waiting.pop() {
        for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
            let found = path.symlink_metadata().unwrap();
            let (bytes, names) = match Kind::of(found.mode()) {
                Kind::Dir => (Vec::new(), 0),
                Kind::Symlink => (path.read_link().unwrap().into_os_string().into_encoded_bytes(), found.nlink()),
                _ => (fs::read(&path).unwrap(), found.nlink()),
            };
            all.insert(path.strip_prefix(top).unwrap().display().to_string(), (found.mode(), bytes, names));
            waiting.extend(found.is_dir().then_some(path));
        }
    }
    all
}

fn look_through(layer: &Layer) -> Look {
    let (mut all, mut waiting) = (Look::new(), vec![(ROOT, String::new())]);
    while let Some((dir, prefix)) = waiting.pop() {
        let mut names = Vec::new();
        let note = |_, name: &[u8], _: &_| {
            names.push(String::from_utf8(name.into()).unwrap());
            true
        };
        layer.list(dir, 0, note).unwrap();
        for name in names.into_iter().filter(|name| !name.starts_with('.')) {
            let (attr, path) = (layer.lookup(dir, name.as_bytes()).unwrap().unwrap(), format!("{prefix}{name}"));
            let (bytes, names) = match attr.stat.kind() {
                Kind::Dir => (Vec::new(), 0),
                Kind::Symlink => (layer.read_link(attr.id).unwrap(), attr.stat.nlink),
                _ => (layer.read(attr.id, 0, 99).unwrap(), attr.stat.nlink),
            };
            waiting.extend((attr.stat.kind() == Kind::Dir).then(|| (attr.id, format!("{path}/"))));
            all.insert(path, (attr.stat.mode, bytes, names.into()));
        }
    }
    all
}

fn old_time() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::new(1000, 7)
}

fn plant(top: &Path) {
    if top.exists() {
        fs::remove_dir_all(top).unwrap();
    }
    fs::create_dir_all(top.join("d")).unwrap();
    for (path, bytes) in [("f", &b"text"[..]), ("d/f", b"\0binary")] {
        let mut file = File::create(top.join(path)).unwrap();
        file.write_all(bytes).and_then(|()| file.set_modified(old_time())).unwrap();
    }
}

/// Symlinks lead nowhere, so that following one always fails.
const TARGET: &str = "/dev/null/nowhere";

fn on_disk(top: &Path, op: Op) -> io::Result<()> {
    let at = |path| top.join(path);
    let set_mode = |path, mode| fs::set_permissions(at(path), Permissions::from_mode(mode));
    match op {
        Op::Append(path) if at(path).exists() => File::options().append(true).open(at(path))?.write_all(b"+"),
        Op::Append(path) => fs::write(at(path), "+").and_then(|()| set_mode(path, 0o644)),
        Op::Mkdir(path) => fs::create_dir(at(path)).and_then(|()| set_mode(path, 0o755)),
        Op::Symlink(path) => symlink(TARGET, at(path)),
        Op::Remove(path) if at(path).is_dir() => fs::remove_dir(at(path)),
        Op::Remove(path) => fs::remove_file(at(path)),
        Op::Chmod(path) => set_mode(path, at(path).metadata()?.mode() ^ 0o010),
        Op::Link(from, to) => fs::hard_link(at(from), at(to)),
        Op::Rename(from, to) => fs::rename(at(from), at(to)),
        Op::Exchange(one, other) => Ok(rustix::fs::renameat_with(CWD, at(one), CWD, at(other), RenameFlags::EXCHANGE)?),
    }
}

fn on_layer(layer: &Layer, op: Op) -> io::Result<()> {
    let child = |(dir, name)| layer.lookup(dir, name)?.ok_or(io::Error::from(Errno::NOENT));
    let entry = |path: &'static str| -> io::Result<(Id, &[u8])> {
        let Some((dir, name)) = path.split_once('/') else { return Ok((ROOT, path.as_bytes())) };
        Ok((child((ROOT, dir.as_bytes()))?.id, name.as_bytes()))
    };
    let node = |path| child(entry(path)?);
    let create = |path, mode, target| {
        let ((dir, name), top) = (entry(path)?, layer.attr(ROOT)?.stat);
        layer.create(dir, Some(name), NewNode { mode, uid: top.uid, gid: top.gid, rdev: 0, target }, &None)
    };
    // The kernel looks a node up before it moves it, and the layer counts on that.
    let known = |path| node(path).and_then(|_| entry(path));
    match op {
        Op::Append(path) => {
            let file = node(path).or_else(|_| create(path, libc::S_IFREG | 0o644, b""))?;
            layer.write(file.id, file.stat.size, b"+", &None)
        }
        Op::Mkdir(path) => create(path, libc::S_IFDIR | 0o755, b"").map(drop),
        Op::Symlink(path) => create(path, libc::S_IFLNK | 0o777, TARGET.as_bytes()).map(drop),
        Op::Remove(path) => layer.remove(entry(path)?.0, entry(path)?.1, node(path)?.stat.kind() == Kind::Dir, &None),
        Op::Chmod(path) => {
            let mode = Some(node(path)?.stat.mode & 0o777 ^ 0o010);
            layer.set_meta(node(path)?.id, NewMeta { mode, ..NewMeta::default() }, &None).map(drop)
        }
        Op::Link(from, to) => layer.link(node(from)?.id, entry(to)?.0, entry(to)?.1, &None).map(drop),
        Op::Rename(from, to) => layer.rename(known(from)?, entry(to)?, RenameMode::Replace, &None),
        Op::Exchange(one, other) => layer.rename(known(one)?, known(other)?, RenameMode::Exchange, &None),
    }
}

/// Runs `ops` in the folder `scratch`. On a plain directory they gave `new`.
fn test(scratch: &Path, ops: &[Op], new: Look) {
    let [tree, state] = ["tree", "state"].map(|name| scratch.join(name));
    plant(&tree);
    let old = look(&tree);
    let store = Store::open(&state, &tree).unwrap();
    let (attempt_lock, root) = (store.lock_attempt(None).unwrap(), Root::at(&tree).unwrap());
    let contents = Contents::new(attempt_lock.contents().dir(b"").unwrap(), 1, Default::default());
    let layer = Layer::new(root.clone(), contents, Default::default()).unwrap();
    ops.iter().for_each(|&op| on_layer(&layer, op).unwrap_or_else(|error| panic!("{op:?} of {ops:?}: {error}")));
    let changes = ChangeSet { roots: vec![layer.changes().unwrap()] };
    assert_eq!(look_through(&layer), new, "the layer after {ops:?}");
    assert_eq!(look(&tree), old, "the tree beneath {ops:?}");

    attempt_lock.save(&Manifest { changes, ..Manifest::default() }).unwrap();
    let (changes, locked) =
        (attempt_lock.load().unwrap().unwrap().changes, commit::lock(&store, &[root], &|_, _| Vec::new()).unwrap());
    locked.commit(&attempt_lock, &changes, Default::default()).unwrap_or_else(|error| panic!("{ops:?}: {error}"));
    assert_eq!(look(&tree), new, "the commit of {ops:?}");

    if let Some(last) = commit::log(&store).unwrap().first() {
        let record = commit::record(&store, last.id).unwrap();
        locked.undo(&record, &record.changes, Default::default()).unwrap_or_else(|error| panic!("{ops:?}: {error}"));
    }
    assert_eq!(look(&tree), old, "the undo of {ops:?}");
    assert_eq!(["f", "d/f"].map(|path| tree.join(path).metadata().unwrap().modified().unwrap()), [old_time(); 2]);
    drop(attempt_lock);
    fs::remove_dir_all(state).unwrap();
}

/// Tests every sequence that begins with `ops` and goes on, and returns how many there are.
fn extend(scratch: &Path, all: &[Op], ops: &[Op]) -> usize {
    let plain = scratch.join("plain");
    let replay = || {
        plant(&plain);
        ops.iter().for_each(|&op| on_disk(&plain, op).unwrap());
    };
    replay();
    let mut count = 0;
    for &op in all.iter().filter(|&&op| on_disk(&plain, op).is_ok()) {
        let longer = [ops, &[op]].concat();
        test(scratch, &longer, look(&plain));
        count += 1 + if longer.len() < 3 { extend(scratch, all, &longer) } else { 0 };
        replay();
    }
    count
}

#[test]
fn every_sequence_of_up_to_three_operations_commits_as_on_a_plain_directory_and_is_undone() {
    let scratch = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    let sequences = extend(&scratch.path().canonicalize().unwrap(), &operations(), &[]);
    assert_eq!(sequences, 7008);
}
