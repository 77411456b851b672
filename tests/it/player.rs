//! Random file operations, and a process that plays them wherever it is started: in a mount or in a plain directory.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rustix::fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags, RenameFlags, Timespec, Timestamps, XattrFlags};
use serde::{Deserialize, Serialize};

use crate::support::{Scratch, Snapshot};

/// A tree that has something at most of the paths that the operations draw.
pub fn populated() -> Scratch {
    let scratch = Scratch::new();
    scratch.sh(POPULATE);
    for (path, name, length) in [("a/a", "user.k", 1), ("a/c", "user.k", 0), ("c", "user.long", 2000)] {
        rustix::fs::setxattr(scratch.tree.join(path), name, &vec![b'v'; length], XattrFlags::empty()).unwrap();
    }
    scratch
}

pub const POPULATE: &str = r"
    mkdir -p a/a a/b b/a; seq 3000 >a/c; echo one >a/a/a; echo two >a/a/b; seq 90000 >b/b; : >b/a/c
    printf 'K=\0\377' >c; ln -s c b/c; ln -s ../c a/b/a; chmod 755 a/a/b; chmod 444 b/a/c
    find . -exec touch -h -d @1000.5 {} +
";

/// Times before this were set outright, so they are the same in every run.
const SET_TIMES: i64 = 1_000_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Op {
    Write(String, u64, usize),
    Append(String, usize),
    Overwrite(String, usize),
    Rewrite(String),
    Truncate(String, u64),
    Allocate(String, u64, u64, bool),
    Copy(String, String),
    Mkdir(String),
    Rmdir(String),
    Unlink(String),
    RemoveAll(String),
    Rename(String, String, u32),
    Link(String, String),
    Symlink(String, String),
    Fifo(String),
    Unnamed(String, usize),
    Chmod(String, u32),
    Touch(String, i64),
    SetXattr(String, Option<u8>),
    Hold(String),
    WriteHeld(u64, usize),
    Look(String),
}

pub fn op() -> impl Strategy<Value = Op> {
    let path = || prop_oneof!["[abc]", "[abc]/[abc]", "[ab]/[abc]/[abc]"];
    let offset = || prop_oneof![0..20u64, 4000..9000u64, 250_000..700_000u64];
    let length = || prop_oneof![4 => 0..20usize, 2 => 4000..9000usize, 1 => 250_000..300_000usize];
    prop_oneof![
        3 => (path(), offset(), length()).prop_map(|(path, at, length)| Op::Write(path, at, length)),
        2 => (path(), length()).prop_map(|(path, length)| Op::Append(path, length)),
        3 => (path(), length()).prop_map(|(path, length)| Op::Overwrite(path, length)),
        2 => path().prop_map(Op::Rewrite),
        2 => (path(), offset()).prop_map(|(path, size)| Op::Truncate(path, size)),
        1 => (path(), offset(), 1..9000u64, any::<bool>()).prop_map(|(path, at, n, punch)| Op::Allocate(path, at, n, punch)),
        1 => (path(), path()).prop_map(|(from, to)| Op::Copy(from, to)),
        4 => path().prop_map(Op::Mkdir),
        2 => path().prop_map(Op::Rmdir),
        3 => path().prop_map(Op::Unlink),
        1 => path().prop_map(Op::RemoveAll),
        9 => (path(), path(), 0..3u32).prop_map(|(from, to, flags)| Op::Rename(from, to, flags)),
        3 => (path(), path()).prop_map(|(from, to)| Op::Link(from, to)),
        1 => (path(), path()).prop_map(|(target, path)| Op::Symlink(target, path)),
        1 => path().prop_map(Op::Fifo),
        1 => (path(), length()).prop_map(|(path, length)| Op::Unnamed(path, length)),
        2 => (path(), prop::sample::select(vec![0o755, 0o700, 0o555])).prop_map(|(path, mode)| Op::Chmod(path, mode)),
        2 => (path(), -5000..5000i64).prop_map(|(path, time)| Op::Touch(path, time)),
        2 => (path(), any::<Option<u8>>()).prop_map(|(path, value)| Op::SetXattr(path, value)),
        1 => path().prop_map(Op::Hold),
        1 => (offset(), length()).prop_map(|(at, length)| Op::WriteHeld(at, length)),
        4 => path().prop_map(Op::Look),
    ]
}

/// A runner with a fixed seed. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` ask for a longer or another search.
pub fn runner(cases: u32) -> TestRunner {
    let asked = Config::default();
    TestRunner::new(Config {
        cases: if std::env::var_os("PROPTEST_CASES").is_some() { asked.cases } else { cases },
        rng_seed: if asked.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { asked.rng_seed },
        failure_persistence: None,
        max_shrink_iters: 300,
        ..asked
    })
}

/// A shell command that plays `ops` where it is run, and leaves what it saw in `$OUT/NAME.seen`.
pub fn command(scratch: &Scratch, name: &str, ops: &[Op]) -> String {
    let file = scratch.out.join(name);
    fs::write(&file, serde_json::to_vec(ops).unwrap()).unwrap();
    let exe = std::env::current_exe().unwrap();
    format!("PLAY='{}' '{}' --ignored --exact player::play >&2", file.display(), exe.display())
}

/// The result of each operation, then the whole tree as it ended.
pub fn seen(scratch: &Scratch, name: &str) -> Vec<String> {
    fs::read_to_string(scratch.out.join(name).with_extension("seen")).unwrap().lines().map(str::to_owned).collect()
}

#[track_caller]
pub fn assert_same_lines(found: &[String], expected: &[String]) {
    for (found, expected) in found.iter().zip(expected) {
        assert_eq!(found, expected);
    }
    assert_eq!(found.len(), expected.len());
}

/// The mtimes that were set outright, of everything but directories, whose own a commit moves as it likes.
pub fn set_times(top: &Path) -> Vec<String> {
    let (mut lines, mut pending) = (Vec::new(), vec![top.to_owned()]);
    while let Some(path) = pending.pop() {
        let found = fs::symlink_metadata(&path).unwrap();
        if found.is_dir() {
            pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        } else if found.mtime() < SET_TIMES {
            lines.push(format!("{:?} {}.{}", path.strip_prefix(top).unwrap(), found.mtime(), found.mtime_nsec()));
        }
    }
    lines.sort();
    lines
}

#[test]
#[ignore = "not a test: the process that other tests run as a builder"]
fn play() {
    let file = std::path::PathBuf::from(std::env::var_os("PLAY").expect("another test starts this"));
    let ops: Vec<Op> = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    let mut held = None;
    let mut apply = |(number, op): (usize, &Op)| {
        format!("{op:?} -> {:?}", apply(op, number as u8, &mut held).map_err(|error| error.raw_os_error()))
    };
    let mut lines: Vec<_> = ops.iter().enumerate().map(&mut apply).collect();
    lines.extend(format!("{:#?}", Snapshot::of(Path::new("."))).lines().map(str::to_owned));
    lines.extend(set_times(Path::new(".")));
    fs::write(file.with_extension("seen"), lines.join("\n")).unwrap();
}

/// Opens a regular file, and never waits on a FIFO.
fn open(path: &str, flags: OFlags) -> io::Result<File> {
    let file = File::from(rustix::fs::open(path, flags | OFlags::NONBLOCK, Mode::from_raw_mode(0o644))?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::ErrorKind::Unsupported.into()) }
}

fn read(mut file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map(|_| bytes)
}

fn apply(op: &Op, salt: u8, held: &mut Option<File>) -> io::Result<String> {
    let data = |length: &usize| (0..*length).map(|at| (at % 251) as u8 ^ salt).collect::<Vec<_>>();
    let digest = |bytes: &[u8]| format!("{} bytes, {:x}", bytes.len(), xxhash_rust::xxh3::xxh3_64(bytes));
    let create = OFlags::WRONLY | OFlags::CREATE;
    match op {
        Op::Write(path, at, length) => open(path, create)?.write_all_at(&data(length), *at)?,
        Op::Append(path, length) => open(path, create | OFlags::APPEND)?.write_all(&data(length))?,
        Op::Overwrite(path, length) => open(path, create | OFlags::TRUNC)?.write_all(&data(length))?,
        Op::Rewrite(path) => {
            fs::write("temporary", read(&open(path, OFlags::RDONLY)?)?)?;
            fs::rename("temporary", path)?;
        }
        Op::Truncate(path, size) => open(path, OFlags::WRONLY)?.set_len(*size)?,
        Op::Allocate(path, at, length, punch) => {
            let mode =
                if *punch { FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE } else { FallocateFlags::empty() };
            let file = open(path, OFlags::WRONLY)?;
            rustix::fs::fallocate(&file, mode, *at, *length)?;
            // Filesystems differ on whether a call that changes nothing moves the mtime.
            file.set_modified(std::time::SystemTime::now())?;
        }
        Op::Copy(from, to) => {
            let (from, to) = (open(from, OFlags::RDONLY)?, open(to, create | OFlags::EXCL)?);
            while rustix::fs::copy_file_range(&from, None, &to, None, 1 << 20)? > 0 {}
        }
        Op::Mkdir(path) => fs::create_dir(path)?,
        Op::Rmdir(path) => fs::remove_dir(path)?,
        Op::Unlink(path) => fs::remove_file(path)?,
        Op::RemoveAll(path) => remove_all(Path::new(path))?,
        Op::Rename(from, to, flags) => {
            rustix::fs::renameat_with(CWD, from, CWD, to, RenameFlags::from_bits_retain(*flags))?
        }
        Op::Link(from, to) => fs::hard_link(from, to)?,
        Op::Symlink(target, path) => std::os::unix::fs::symlink(target, path)?,
        Op::Fifo(path) => rustix::fs::mkfifoat(CWD, path, Mode::from_raw_mode(0o644))?,
        Op::Unnamed(path, length) => {
            let mut file = open(".", OFlags::WRONLY | OFlags::TMPFILE)?;
            file.write_all(&data(length))?;
            let handle = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file));
            rustix::fs::linkat(CWD, handle, CWD, path, AtFlags::SYMLINK_FOLLOW)?;
        }
        Op::Chmod(path, mode) => fs::set_permissions(path, Permissions::from_mode(*mode))?,
        Op::Touch(path, seconds) => {
            let time = Timespec { tv_sec: *seconds, tv_nsec: 123_456_789 };
            let times = Timestamps { last_access: time, last_modification: time };
            rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?;
        }
        Op::SetXattr(path, Some(value)) => rustix::fs::setxattr(path, "user.k", &[*value], XattrFlags::empty())?,
        Op::SetXattr(path, None) => rustix::fs::removexattr(path, "user.k")?,
        Op::Hold(path) => *held = Some(open(path, OFlags::RDWR)?),
        Op::WriteHeld(at, length) => {
            let file = held.as_ref().ok_or(io::ErrorKind::NotFound)?;
            file.write_all_at(&data(length), *at)?;
            file.sync_all()?;
            rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?;
            let mut bytes = vec![0; file.metadata()?.len() as usize];
            file.read_exact_at(&mut bytes, 0)?;
            return Ok(format!("{} links, {}", file.metadata()?.nlink(), digest(&bytes)));
        }
        Op::Look(path) => {
            let found = fs::symlink_metadata(path)?;
            let time = found.mtime().min(SET_TIMES);
            if found.is_dir() {
                return Ok(format!("{:o} {time} {:?}", found.mode(), sorted_entries(Path::new(path))?));
            }
            let file = open(path, OFlags::RDONLY)?;
            // So that the bytes come from the layer, and not from the kernel's cache.
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?;
            return Ok(format!(
                "{:o} {time} {} {} {}",
                found.mode(),
                found.nlink(),
                found.len(),
                digest(&read(&file)?)
            ));
        }
    }
    Ok(String::new())
}

fn sorted_entries(dir: &Path) -> io::Result<Vec<std::path::PathBuf>> {
    let mut entries = fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    entries.sort();
    Ok(entries)
}

/// In name order, so that one that fails half-way has done the same everywhere.
fn remove_all(path: &Path) -> io::Result<()> {
    if !fs::symlink_metadata(path)?.is_dir() {
        return fs::remove_file(path);
    }
    sorted_entries(path)?.iter().try_for_each(|entry| remove_all(entry))?;
    fs::remove_dir(path)
}
