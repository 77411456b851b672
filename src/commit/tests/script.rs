//! A tiny language for changing a directory, and snapshots to compare directories by.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FileType, Mode, RenameFlags, Timespec, Timestamps, XattrFlags};

use crate::change::RelPath;
use crate::sys::dir::Dir;
use crate::sys::remove::remove_all;
use crate::sys::stat::{Kind, Stat};
use crate::sys::xattr::{self, Xattrs};

pub fn rel(path: &str) -> RelPath {
    RelPath::new(path).unwrap()
}

/// Runs commands separated by `;`.
pub fn run(dir: &Path, script: &str) {
    for command in script.split(';').filter(|command| !command.trim().is_empty()) {
        try_run(dir, command).unwrap_or_else(|error| panic!("{command}: {error}"));
    }
}

pub fn try_run(dir: &Path, command: &str) -> io::Result<()> {
    let at = |path: &str| dir.join(path);
    match command.split_whitespace().collect::<Vec<_>>()[..] {
        ["write", path, text] => fs::write(at(path), text),
        // As an editor saves.
        ["save", path, text] => fs::write(at(".saving"), text).and_then(|()| fs::rename(at(".saving"), at(path))),
        ["mkdir", path] => fs::create_dir_all(at(path)),
        ["rm", path] => remove_all(&Dir::open(at(path).parent().unwrap())?, rel(path).name()),
        ["mv", from, to] => fs::rename(at(from), at(to)),
        ["exchange", one, other] => Ok(rustix::fs::renameat_with(CWD, at(one), CWD, at(other), RenameFlags::EXCHANGE)?),
        ["link", from, to] => fs::hard_link(at(from), at(to)),
        ["symlink", path, target] => symlink(target, at(path)),
        ["fifo", path] => Ok(rustix::fs::mknodat(CWD, at(path), FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?),
        ["chmod", path, mode] => {
            fs::set_permissions(at(path), Permissions::from_mode(u32::from_str_radix(mode, 8).unwrap()))
        }
        ["grow", path, size] => File::options().write(true).open(at(path))?.set_len(size.parse().unwrap()),
        ["xattr", path, value] => {
            Ok(rustix::fs::setxattr(at(path), "user.note", value.as_bytes(), XattrFlags::empty())?)
        }
        ["touch", path, seconds] => {
            let time = Timespec { tv_sec: seconds.parse().unwrap(), tv_nsec: 7 };
            let times = Timestamps { last_access: time, last_modification: time };
            Ok(rustix::fs::utimensat(CWD, at(path), &times, AtFlags::SYMLINK_NOFOLLOW)?)
        }
        _ => panic!("no such command: {command}"),
    }
}

#[derive(Clone, Debug)]
pub struct Seen {
    pub stat: Stat,
    pub bytes: Vec<u8>,
    pub xattrs: Xattrs,
}

pub type Snapshot = BTreeMap<RelPath, Seen>;

pub fn snapshot(path: &Path) -> Snapshot {
    let dir = Dir::open(path).unwrap();
    let (mut waiting, mut all) = (vec![RelPath::root()], Snapshot::new());
    while let Some(path) = waiting.pop() {
        let stat = dir.stat(&path).unwrap().unwrap();
        let bytes = match stat.kind() {
            Kind::File => dir.read(&path).unwrap(),
            Kind::Symlink => dir.read_link(&path).unwrap(),
            _ => Vec::new(),
        };
        if stat.kind() == Kind::Dir {
            waiting.extend(dir.list(&path).unwrap().iter().map(|name| path.join(name)));
        }
        all.insert(path.clone(), Seen { stat, bytes, xattrs: xattr::read_all(dir.node(&path).unwrap()).unwrap() });
    }
    all
}

/// Names, bytes, modes, link counts, xattrs and, but for directories, mtimes.
pub fn looks(snapshot: &Snapshot) -> Vec<String> {
    let line = |(path, Seen { stat, bytes, xattrs }): (&RelPath, &Seen)| {
        let detail = (stat.kind() != Kind::Dir).then_some((stat.nlink, stat.mtime.seconds, stat.mtime.nanos));
        let start = bytes[..bytes.len().min(20)].escape_ascii();
        format!("{path} {:o} {start} {} {detail:?} {xattrs:?}", stat.mode, bytes.len())
    };
    snapshot.iter().map(line).collect()
}

/// [`looks`], and inode numbers.
pub fn identity(snapshot: &Snapshot) -> Vec<String> {
    looks(snapshot).into_iter().zip(snapshot.values()).map(|(line, seen)| format!("{line} {}", seen.stat.ino)).collect()
}
