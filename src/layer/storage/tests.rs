//! Tests of blobs and their versions, against a plain model.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::fs::FallocateFlags;
use tempfile::TempDir;

use super::blob::Blob;
use super::contents::Contents;
use super::version::Sealed;
use crate::change::content::checksum::{self, is_damage};
use crate::change::{Content, Opened};
use crate::sys::dir::Dir;

const KIB: usize = 1024;

fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    let pattern = Vec::from_iter(
        (0..509).flat_map(|at: u64| xxhash_rust::xxh3::xxh3_64_with_seed(&at.to_le_bytes(), seed).to_le_bytes()),
    );
    for (round, chunk) in bytes.chunks_mut(pattern.len()).enumerate() {
        chunk.copy_from_slice(&pattern[..chunk.len()]);
        chunk[0] = round as u8;
    }
    bytes
}

/// The contents of a new run in `dir`.
fn begin(dir: &Path) -> Arc<Contents> {
    let numbers = fs::read_dir(dir).unwrap().filter_map(|entry| entry.unwrap().file_name().to_str()?.parse().ok());
    let contents = Contents::new(Dir::open(dir).unwrap(), numbers.max().unwrap_or(0) + 1, Default::default());
    contents.continue_attempt();
    contents
}

/// The version that the end of a run would store.
fn kept(blob: &Blob) -> Content {
    let sealed = blob.seal();
    sealed.content().inspect(|_| sealed.keep()).unwrap()
}

fn room(dir: &Path) -> usize {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().metadata().unwrap().blocks() as usize * 512).sum()
}

fn assert_holds(dir: &Path, content: &Content, bytes: &[u8]) {
    let dir = Dir::open(dir).unwrap();
    let opened = content.open_sized(&dir, bytes.len() as u64).unwrap();
    assert!(opened.read().unwrap() == bytes, "{content:?}");
    assert!(content.checksum().is_none_or(|sum| sum == checksum::of_blocks(0, bytes)));
    if let Opened::Pieces(reader) = &opened
        && let Some((_, file, _)) = reader.whole_file().unwrap()
    {
        assert!(Opened::File(file.try_clone().unwrap()).read().unwrap() == bytes);
    }
}

/// Stores `bytes` as a first run would.
fn first_run(bytes: &[u8]) -> (TempDir, Content) {
    let dir = TempDir::new().unwrap();
    let mut blob = begin(dir.path()).empty();
    blob.write(0, bytes).unwrap();
    let content = kept(&blob);
    (dir, content)
}

#[derive(Clone, Debug)]
enum Op {
    Write {
        at: usize,
        length: usize,
    },
    /// Writes whole pages, as the kernel does.
    Append(usize),
    Resize(usize),
    Allocate(usize, usize, FallocateFlags),
    /// Replaces the file by a new one that has some bytes inserted.
    Insert {
        at: usize,
        by_rename: bool,
    },
    /// `stored` is whether the content is asked for at once.
    Seal {
        stored: bool,
    },
    WriteBehind,
    Drop(usize),
    Keep(usize),
    Savepoint,
    Return,
    /// Ends the run, perhaps links its files into another attempt, and continues from a kept version.
    Reopen {
        shares: bool,
        from: usize,
    },
}

fn op() -> impl Strategy<Value = Op> {
    let offset = || prop_oneof![3 => 0..20 * KIB, 2 => 0..600 * KIB, 1 => (0..150usize).prop_map(|page| page * 4096)];
    let length = || prop_oneof![4 => 1..200usize, 3 => 1..9 * KIB, 1 => 250 * KIB..600 * KIB];
    let modes =
        [FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, FallocateFlags::ZERO_RANGE, FallocateFlags::empty()];
    let mode = proptest::sample::select(modes.to_vec());
    prop_oneof![
        12 => (offset(), length()).prop_map(|(at, length)| Op::Write { at, length }),
        4 => length().prop_map(Op::Append),
        2 => prop_oneof![offset(), Just(0)].prop_map(Op::Resize),
        2 => (offset(), length(), mode).prop_map(|(at, length, mode)| Op::Allocate(at, length, mode)),
        2 => (offset(), any::<bool>()).prop_map(|(at, by_rename)| Op::Insert { at, by_rename }),
        8 => any::<bool>().prop_map(|stored| Op::Seal { stored }),
        1 => Just(Op::WriteBehind),
        5 => any::<usize>().prop_map(Op::Drop),
        2 => any::<usize>().prop_map(Op::Keep),
        1 => Just(Op::Savepoint),
        1 => Just(Op::Return),
        2 => (any::<bool>(), 0..3usize).prop_map(|(shares, from)| Op::Reopen { shares, from }),
    ]
}

/// Two files of an attempt, with the bytes that each of their versions must have.
struct World {
    dir: TempDir,
    contents: Arc<Contents>,
    files: [(Arc<Blob>, Vec<u8>); 2],
    savepoint: Option<[(Arc<Blob>, Vec<u8>); 2]>,
    sealed: Vec<(Sealed, Vec<u8>)>,
    kept: Vec<(Content, Vec<u8>)>,
    /// The other attempts' links, each with the bytes that it had when it was made.
    links: (TempDir, Vec<Vec<u8>>),
}

fn put(model: &mut Vec<u8>, at: usize, bytes: &[u8]) {
    model.extend(vec![0; (at + bytes.len()).saturating_sub(model.len())]);
    model[at..at + bytes.len()].copy_from_slice(bytes);
}

impl World {
    fn new() -> Self {
        let (dir, links) = (TempDir::new().unwrap(), (TempDir::new().unwrap(), Vec::new()));
        let contents = begin(dir.path());
        let files = [(); 2].map(|()| (Arc::new(contents.empty()), Vec::new()));
        Self { dir, contents, files, savepoint: None, sealed: Vec::new(), kept: Vec::new(), links }
    }

    fn apply(&mut self, file: usize, op: &Op, seed: u64) {
        let (shared, model) = &mut self.files[file];
        let blob = Blob::make_writable(shared).unwrap();
        match *op {
            Op::Write { at, length } => {
                blob.write(at as u64, &noise(seed, length)).unwrap();
                put(model, at, &noise(seed, length));
            }
            Op::Append(length) => {
                let page = model.len() / 4096 * 4096;
                put(model, model.len(), &noise(seed, length));
                blob.write(page as u64, &model[page..]).unwrap();
            }
            Op::Resize(size) => {
                blob.resize(size as u64).unwrap();
                put(model, size, &[]);
                model.truncate(size);
            }
            Op::Allocate(at, length, mode) => {
                let (size, _) = blob.allocate(at as u64, length as u64, mode).unwrap();
                let expected = if mode.contains(FallocateFlags::KEEP_SIZE) { 0 } else { at + length }.max(model.len());
                put(model, at, &vec![0; if mode.is_empty() { 0 } else { length }]);
                put(model, expected, &[]);
                model.truncate(expected);
                assert_eq!(size, expected as u64);
            }
            Op::Insert { at, by_rename } => {
                let at = at.min(model.len());
                *model = [&model[..at], &noise(seed, 30), &model[at..]].concat();
                if by_rename {
                    let mut new = self.contents.empty();
                    new.write(0, model).unwrap();
                    new.replaces(blob);
                    *blob = new;
                } else {
                    blob.resize(0).and_then(|()| blob.write(0, model)).unwrap();
                }
            }
            Op::Seal { stored } => {
                let sealed = blob.seal();
                stored.then(|| sealed.content().unwrap());
                self.sealed.push((sealed, model.clone()));
            }
            Op::WriteBehind => {
                let sealed = blob.seal();
                sealed.store(Some(false)).unwrap();
                blob.leave_memory(&sealed);
            }
            Op::Drop(_) | Op::Keep(_) if self.sealed.is_empty() => {}
            Op::Drop(index) | Op::Keep(index) => {
                let (sealed, bytes) = self.sealed.remove(index % self.sealed.len());
                assert_holds(self.dir.path(), &sealed.content().unwrap(), &bytes);
                if let Op::Keep(_) = op {
                    sealed.keep();
                    self.kept.push((sealed.content().unwrap(), bytes));
                }
            }
            Op::Savepoint => self.savepoint = Some(self.files.clone()),
            Op::Return => self.files = self.savepoint.clone().unwrap_or_else(|| self.files.clone()),
            Op::Reopen { shares, from } => self.reopen(shares, from),
        }
        let (blob, model) = &self.files[file];
        assert!(blob.read(0, model.len() + 1).unwrap() == *model, "after {op:?}");
    }

    /// Ends the run. Only the content files that a kept version names stay.
    fn end_run(&mut self) {
        self.sealed
            .drain(..)
            .for_each(|(sealed, bytes)| assert_holds(self.dir.path(), &sealed.content().unwrap(), &bytes));
        for (blob, model) in &mut self.files {
            self.kept.push((kept(blob), model.clone()));
            *blob = Arc::new(self.contents.empty());
        }
        self.savepoint = None;
        let named =
            BTreeSet::from_iter(self.kept.iter().flat_map(|(content, _)| content.files()).map(|name| name.as_path()));
        for entry in fs::read_dir(self.dir.path()).unwrap().map(Result::unwrap) {
            if !named.contains(Path::new(&entry.file_name())) {
                fs::remove_file(entry.path()).unwrap();
            }
        }
    }

    fn reopen(&mut self, shares: bool, from: usize) {
        self.end_run();
        let (others, bytes) = &mut self.links;
        for entry in fs::read_dir(self.dir.path()).unwrap().map(Result::unwrap).filter(|_| shares) {
            fs::hard_link(entry.path(), others.path().join(bytes.len().to_string())).unwrap();
            bytes.push(fs::read(entry.path()).unwrap());
        }
        self.contents = begin(self.dir.path());
        // Both files can continue from the same version.
        self.files = [0, from].map(|back| {
            let (content, bytes) = &self.kept[self.kept.len().saturating_sub(back + 1)];
            (Arc::new(self.contents.adopt(content, bytes.len() as u64)), bytes.clone())
        });
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: std::env::var("PROPTEST_CASES").map_or(24, |cases| cases.parse().unwrap()),
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        max_shrink_iters: 500,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_version_ever_changes(ops in proptest::collection::vec((0..4usize, op()), 1..120)) {
        let mut world = World::new();
        ops.iter().zip(0..).for_each(|((file, op), seed)| world.apply(file / 3, op, seed));
        world.end_run();
        world.kept.iter().for_each(|(content, bytes)| assert_holds(world.dir.path(), content, bytes));
        for (number, bytes) in world.links.1.iter().enumerate() {
            assert!(fs::read(world.links.0.path().join(number.to_string())).unwrap() == *bytes);
        }
    }
}

/// Seals as the log's flush does: the earlier version is dropped once the new one is stored.
fn flush(blob: &Blob, last: &mut Option<Sealed>) -> Content {
    let sealed = blob.seal();
    let content = sealed.content().unwrap();
    *last = Some(sealed);
    content
}

#[test]
fn a_file_that_is_overwritten_between_flushes_takes_bounded_room() {
    for size in [64 * KIB, 512 * KIB] {
        let dir = TempDir::new().unwrap();
        let (mut blob, mut model, mut last) = (begin(dir.path()).empty(), noise(0, size), None);
        blob.write(0, &model).unwrap();
        for round in 1..100 {
            let (content, flushed) = (flush(&blob, &mut last), model.clone());
            for page in (0..12).map(|turn| (round * 37 + turn * turn) % (size / 4096)) {
                put(&mut model, page * 4096, &noise((round * 1000 + page) as u64, 4096));
                blob.write(page as u64 * 4096, &model[page * 4096..][..4096]).unwrap();
            }
            assert_holds(dir.path(), &content, &flushed);
        }
        assert!(room(dir.path()) <= 3 * size, "{} for {size}", room(dir.path()));
        drop((blob, last));
        assert!(room(dir.path()) <= 512 * KIB);
    }
}

#[test]
fn a_file_that_is_written_front_to_back_between_flushes_is_one_whole_content_file() {
    let (dir, model) = (TempDir::new().unwrap(), noise(1, 900 * KIB));
    let (mut blob, mut last) = (begin(dir.path()).empty(), None);
    for start in (0..model.len()).step_by(50_001) {
        let page = start / 4096 * 4096;
        blob.write(page as u64, &model[page..model.len().min(start + 50_001)]).unwrap();
        flush(&blob, &mut last);
    }
    let content = kept(&blob);
    let name = content.whole_file(&Dir::open(dir.path()).unwrap()).unwrap();
    assert!(fs::read(dir.path().join(name.as_path())).unwrap() == model);
}

#[test]
fn a_run_with_a_small_edit_takes_little_room_and_a_short_record() {
    const RUNS: usize = 100;
    type Edit = fn(&mut Blob, &mut Vec<u8>, usize);
    let append: Edit = |blob, model, run| {
        let page = model.len() / 4096 * 4096;
        model.extend(noise(run as u64, 40));
        blob.write(page as u64, &model[page..]).unwrap();
    };
    let overwrite: Edit = |blob, model, run| {
        let at = run * 7919 % (model.len() - 40);
        put(model, at, &noise(run as u64, 40));
        blob.write(
            at as u64 / 4096 * 4096,
            &model[at / 4096 * 4096..(at + 40).next_multiple_of(4096).min(model.len())],
        )
        .unwrap();
    };
    let rewrite: Edit = |blob, model, run| {
        let at = run * 7919 % model.len();
        *model = [&noise(run as u64, 5), &model[..at], &noise(run as u64, 40), &model[at..]].concat();
        blob.resize(0).and_then(|()| blob.write(0, model)).unwrap();
    };
    for (size, edit) in
        [10 * KIB, 300 * KIB].into_iter().flat_map(|size| [append, overwrite, rewrite].map(|edit| (size, edit)))
    {
        let mut model = noise(u64::MAX, size);
        let (dir, mut content) = first_run(&model);
        for run in 0..RUNS {
            let mut blob = begin(dir.path()).adopt(&content, model.len() as u64);
            edit(&mut blob, &mut model, run);
            content = kept(&blob);
            assert!(postcard::to_stdvec(&content).unwrap().len() < 100);
        }
        assert_holds(dir.path(), &content, &model);
        assert!(room(dir.path()) <= size + RUNS * KIB, "{} for {size}", room(dir.path()));
    }
}

#[test]
fn damage_shows_in_every_version_that_is_built_on_it() {
    let model = noise(2, 300 * KIB);
    let alter = |file: fs::File| file.write_all_at(b"?", 299 * KIB as u64).unwrap();
    let truncate = |file: fs::File| file.set_len(1000).unwrap();
    for harm in [alter, truncate] {
        let (dir, content) = first_run(&model);
        harm(fs::File::options().write(true).open(dir.path().join("1")).unwrap());
        let (contents, size) = (begin(dir.path()), model.len() as u64);
        assert!(!content.verify(contents.dir(), size).unwrap());
        let mut blob = contents.adopt(&content, size);
        assert!(is_damage(&blob.read(0, 1).unwrap_err()));
        blob.write(size, b"more").unwrap();
        assert!(!kept(&blob).verify(contents.dir(), size + 4).unwrap());
        blob.resize(0).and_then(|()| blob.write(0, &model)).unwrap();
        assert_holds(dir.path(), &kept(&blob), &model);
    }
}

#[test]
fn a_content_file_of_format_1_is_shared_but_never_modified() {
    let (dir, mut model) = (TempDir::new().unwrap(), noise(3, 400 * KIB));
    fs::write(dir.path().join("1"), &model).unwrap();
    let (old, size) = (Content::Stored(crate::change::RelPath::new("1").unwrap()), model.len() as u64);
    let mut blob = begin(dir.path()).adopt(&old, size);
    blob.resize(size - 1).unwrap();
    let shorter = kept(&blob);
    let mut blob = begin(dir.path()).adopt(&shorter, size - 1);
    blob.write(size, b"more").unwrap();
    assert_holds(dir.path(), &old, &model);
    put(&mut model, size as usize - 1, b"\0more");
    assert_holds(dir.path(), &kept(&blob), &model);
    assert!(room(dir.path()) < 420 * KIB);
    assert!(!old.verify(&Dir::open(dir.path()).unwrap(), size + 1).unwrap());
}

#[test]
fn a_base_is_saved_once_and_has_a_checksum() {
    let (dir, bytes) = (TempDir::new().unwrap(), noise(4, 100 * KIB));
    let contents = begin(dir.path());
    let saved = contents.save_base(bytes.clone()).unwrap();
    assert_eq!(contents.save_base(bytes.clone()).unwrap(), saved);
    assert_holds(dir.path(), &saved, &bytes);
    fs::File::options().write(true).open(dir.path().join("pack.0")).unwrap().write_all_at(b"??", 9).unwrap();
    assert!(is_damage(&saved.open(contents.dir()).unwrap().read().unwrap_err()));
}
