//! Applies random changes, mixed with savepoints and resumes. Each return or resume must restore exactly what the layer
//! showed.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::sys::stat::{Kind, Time};

pub const SPILLED: &[u8] = &[1; 300_000];
/// An offset that takes a file out of memory.
const FAR: u64 = 280_000;

#[derive(Clone, Debug)]
pub enum Op {
    Create(String, u32),
    Write(String, u64),
    Resize(String, u64),
    Chmod(String, u32),
    Touch(String, i64),
    Xattr(String, Option<u8>),
    Remove(String, bool),
    Rename(String, String, RenameMode),
    Link(String, String),
    Mark,
    Return(usize),
    Resume,
}

pub fn op() -> impl Strategy<Value = Op> {
    use prop::sample::select;
    let path = || prop_oneof!["[abc]", "[abc]/[abc]", "[ab]/[ab]/[ab]"];
    let offset = || select(vec![0, 1, FAR]);
    let kind = select(vec![libc::S_IFREG, libc::S_IFDIR, libc::S_IFLNK, libc::S_IFIFO]);
    let mode = select(vec![RenameMode::Replace, RenameMode::Exchange]);
    prop_oneof![
        4 => (path(), kind).prop_map(|(path, kind)| Op::Create(path, kind)),
        4 => (path(), offset()).prop_map(|(path, at)| Op::Write(path, at)),
        2 => (path(), offset()).prop_map(|(path, size)| Op::Resize(path, size)),
        1 => (path(), select(vec![0o644, 0o700])).prop_map(|(path, mode)| Op::Chmod(path, mode)),
        1 => (path(), 0..9i64).prop_map(|(path, time)| Op::Touch(path, time)),
        1 => (path(), any::<Option<u8>>()).prop_map(|(path, value)| Op::Xattr(path, value)),
        4 => (path(), any::<bool>()).prop_map(|(path, is_dir)| Op::Remove(path, is_dir)),
        8 => (path(), path(), mode).prop_map(|(from, to, mode)| Op::Rename(from, to, mode)),
        3 => (path(), path()).prop_map(|(from, to)| Op::Link(from, to)),
        3 => Just(Op::Mark),
        2 => (0..4usize).prop_map(Op::Return),
        1 => Just(Op::Resume),
    ]
}

/// Uses a layer as a cache would, and forgets every node when it is dropped.
pub struct Visitor<'a>(pub &'a Layer, pub Vec<Id>);

impl Visitor<'_> {
    fn id(&mut self, path: &str) -> io::Result<Id> {
        path.split('/').filter(|name| !name.is_empty()).try_fold(ROOT, |dir, name| {
            let id = self.0.lookup(dir, name.as_bytes())?.ok_or(io::ErrorKind::NotFound)?.id;
            self.1.push(id);
            Ok(id)
        })
    }

    fn place<'p>(&mut self, path: &'p str) -> io::Result<(Id, &'p [u8])> {
        let _ = self.id(path);
        let (dir, name) = path.rsplit_once('/').unwrap_or(("", path));
        Ok((self.id(dir)?, name.as_bytes()))
    }

    pub fn apply(&mut self, op: &Op, salt: u8) -> io::Result<()> {
        let (layer, none) = (self.0, NewMeta::default());
        let mut set = |path, new| layer.set_meta(self.id(path)?, new, &None).map(drop);
        match op {
            Op::Resize(path, size) => set(path, NewMeta { size: Some(*size), ..none }),
            Op::Chmod(path, mode) => set(path, NewMeta { mode: Some(*mode), ..none }),
            Op::Touch(path, seconds) => {
                set(path, NewMeta { mtime: Some(Time { seconds: *seconds, nanos: 0 }), ..none })
            }
            Op::Create(path, kind) => {
                let ((dir, name), new) = (self.place(path)?, NewNode::default());
                let new = NewNode { mode: kind | 0o644, target: b"target", ..new };
                layer.create(dir, Some(name), new, &None).map(|made| self.1.push(made.id))
            }
            Op::Write(path, at) => layer.write(self.id(path)?, *at, &[salt; 2], &None),
            Op::Xattr(path, value) => {
                let value = value.as_ref().map(std::slice::from_ref);
                layer.set_xattr(self.id(path)?, b"user.k", value, XattrMode::Either, &None)
            }
            Op::Remove(path, is_dir) => {
                self.place(path).and_then(|(dir, name)| layer.remove(dir, name, *is_dir, &None))
            }
            Op::Rename(from, to, mode) => layer.rename(self.place(from)?, self.place(to)?, *mode, &None),
            Op::Link(from, to) => {
                let (id, (dir, name)) = (self.id(from)?, self.place(to)?);
                layer.link(id, dir, name, &None).map(|linked| self.1.push(linked.id))
            }
            Op::Mark | Op::Return(_) | Op::Resume => Ok(()),
        }
    }

    /// A line for each name.
    fn view(mut self) -> Vec<String> {
        let (mut lines, mut pending) = (Vec::new(), vec![(String::new(), ROOT)]);
        while let Some((path, id)) = pending.pop() {
            let stat = self.0.attr(id).unwrap().stat;
            let bytes = match stat.kind() {
                Kind::File => [0, FAR - 2].map(|at| self.0.read(id, at, 6).unwrap()).concat(),
                Kind::Symlink => self.0.read_link(id).unwrap(),
                Kind::Dir | Kind::Special => Vec::new(),
            };
            let own = (stat.kind() != Kind::Dir).then_some((stat.size, stat.mtime));
            let xattrs = self.0.xattrs(id).unwrap();
            lines.push(format!("{path} {:o} {} {own:?} {bytes:?} {xattrs:?}", stat.mode, stat.nlink));
            if stat.kind() == Kind::Dir {
                let accept = |_, name: &[u8], attr: &Attr| {
                    if !name.starts_with(b".") {
                        self.1.push(attr.id);
                        pending.push((format!("{path}/{}", name.escape_ascii()), attr.id));
                    }
                    true
                };
                self.0.list(id, 0, accept).unwrap();
            }
        }
        lines.sort();
        lines
    }
}

impl Drop for Visitor<'_> {
    fn drop(&mut self) {
        self.1.iter().for_each(|&id| self.0.forget(id, 1));
    }
}

fn state(layer: &Layer) -> (Vec<String>, [Vec<String>; 2]) {
    (Visitor(layer, Vec::new()).view(), paths(&layer.changes().unwrap()))
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn returning_and_resuming_give_back_what_the_layer_showed(ops in vec(op(), 1..50)) {
        let mut it = fixture(&[("a/a/a", b"1"), ("a/b", SPILLED), ("a/c", b""), ("b/a/b", b"2"), ("c", b"3")]);
        let mut marks = Vec::new();
        for (salt, op) in (0..).zip(&ops) {
            match op {
                // Taking the changes freezes contents too, so only the view is taken of every other savepoint.
                Op::Mark if salt % 2 == 0 => marks.push((it.layer.mark(), Visitor(&it.layer, Vec::new()).view(), None)),
                Op::Mark => {
                    let (view, paths) = state(&it.layer);
                    marks.push((it.layer.mark(), view, Some(paths)));
                }
                Op::Return(index) if !marks.is_empty() => {
                    marks.truncate(index + 1);
                    let (mark, view, changed) = marks.last().unwrap();
                    it.layer.return_to(*mark).unwrap();
                    prop_assert_eq!(&Visitor(&it.layer, Vec::new()).view(), view);
                    if let Some(changed) = changed {
                        prop_assert_eq!(&paths(&it.layer.changes().unwrap()), changed);
                    }
                }
                Op::Resume => {
                    let (shown, kept) = (state(&it.layer), it.layer.changes().unwrap());
                    (it, marks) = (it.resumed(&kept), Vec::new());
                    prop_assert_eq!(state(&it.layer), shown);
                }
                _ => drop(Visitor(&it.layer, Vec::new()).apply(op, salt)),
            }
        }
    }
}
