//! Everything observable about a tree, for comparing it with another or with its own past. It shares no code with
//! the product, so that one fault cannot hide in both.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

/// A node's properties by name, each as text.
type Facts = BTreeMap<&'static str, String>;

/// Types, bytes, modes, owners, link targets, xattrs and hard-link groups, by path. The top directory is `.`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot(BTreeMap<PathBuf, Facts>);

impl Snapshot {
    pub fn of(top: &Path) -> Self {
        Self::exact(top).ignoring(&["mtime", "ctime", "inode"])
    }

    /// With `mtime`, `ctime` and `inode` as well.
    pub fn exact(top: &Path) -> Self {
        let mut nodes = BTreeMap::new();
        let mut first_names = HashMap::new();
        let mut pending = BTreeSet::from([PathBuf::from(".")]);
        while let Some(path) = pending.pop_first() {
            let full = top.join(&path);
            let status = fs::symlink_metadata(&full).unwrap_or_else(|error| panic!("{full:?}: {error}"));
            let mut facts = describe(&full, &status);
            if !status.is_dir() {
                let first = first_names.entry((status.dev(), status.ino())).or_insert_with(|| path.clone());
                facts.extend((*first != path).then(|| ("hard link to", format!("{first:?}"))));
            } else if let Some(entries) = unless_denied(fs::read_dir(&full)) {
                pending.extend(entries.map(|entry| path.join(entry.unwrap().file_name())));
            }
            nodes.insert(path, facts);
        }
        Self(nodes)
    }

    /// Leaves out these properties of every node, such as `ctime`.
    pub fn ignoring(mut self, properties: &[&str]) -> Self {
        self.0.values_mut().for_each(|facts| facts.retain(|name, _| !properties.contains(name)));
        self
    }

    /// Leaves out `path` and everything beneath it.
    pub fn without(mut self, path: &str) -> Self {
        let unwanted = Path::new(".").join(path);
        self.0.retain(|path, _| !path.starts_with(&unwanted));
        self
    }

    /// A line for each way in which this differs from `expected`.
    pub fn differences(&self, expected: &Self) -> Vec<String> {
        let mut lines = Vec::new();
        for path in self.0.keys().chain(expected.0.keys()).collect::<BTreeSet<_>>() {
            match (self.0.get(path), expected.0.get(path)) {
                (Some(found), Some(wanted)) => {
                    for name in found.keys().chain(wanted.keys()).collect::<BTreeSet<_>>() {
                        let [found, wanted] = [found, wanted].map(|facts| facts.get(name).map_or("none", |text| text));
                        lines.extend((found != wanted).then(|| format!("{path:?}: {name} is {found}, not {wanted}")));
                    }
                }
                (Some(found), None) => lines.push(format!("{path:?}: unexpected {}", found["type"])),
                (None, _) => lines.push(format!("{path:?}: missing")),
            }
        }
        lines
    }

    #[track_caller]
    pub fn assert_same(&self, expected: &Self) {
        let lines = self.differences(expected);
        assert!(lines.is_empty(), "{} differences:\n{}", lines.len(), lines[..lines.len().min(40)].join("\n"));
    }
}

fn describe(path: &Path, status: &Metadata) -> Facts {
    let (kind, contents) = match status.file_type() {
        kind if kind.is_file() => ("file", unless_denied(fs::read(path)).map(|bytes| show(&bytes))),
        kind if kind.is_symlink() => ("symlink", Some(format!("{:?}", fs::read_link(path).unwrap()))),
        kind if kind.is_dir() => ("directory", None),
        kind if kind.is_fifo() => ("FIFO", None),
        kind if kind.is_socket() => ("socket", None),
        kind if kind.is_block_device() => ("block device", Some(status.rdev().to_string())),
        _ => ("character device", Some(status.rdev().to_string())),
    };
    let mut facts = Facts::from([
        ("type", kind.to_owned()),
        ("mode", format!("{:04o}", status.mode() & 0o7777)),
        ("owner", format!("{}:{}", status.uid(), status.gid())),
        ("mtime", format!("{}.{:09}", status.mtime(), status.mtime_nsec())),
        ("ctime", format!("{}.{:09}", status.ctime(), status.ctime_nsec())),
        ("inode", status.ino().to_string()),
    ]);
    facts.extend(status.is_file().then(|| ("size", status.len().to_string())));
    facts.extend(contents.map(|text| ("content", text)));
    facts.extend(xattrs(path).map(|text| ("xattrs", text)));
    facts
}

fn xattrs(path: &Path) -> Option<String> {
    let mut buffer = vec![0; 64 * 1024];
    let length = match rustix::fs::llistxattr(path, &mut buffer[..]) {
        Err(rustix::io::Errno::NOTSUP) => 0,
        other => other.unwrap(),
    };
    let names = buffer[..length].to_vec();
    let mut pairs = BTreeSet::new();
    for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        let length = unless_denied(rustix::fs::lgetxattr(path, name, &mut buffer[..]).map_err(Into::into));
        let value = length.map_or_else(|| "unreadable".to_owned(), |length| show(&buffer[..length]));
        pairs.insert(format!("{}={value}", name.escape_ascii()));
    }
    (!pairs.is_empty()).then(|| Vec::from_iter(pairs).join(" "))
}

/// Short contents in full, and long ones by their start and a hash.
fn show(bytes: &[u8]) -> String {
    match bytes.split_at_checked(80) {
        None => format!("\"{}\"", bytes.escape_ascii()),
        Some((start, _)) => format!("\"{}\"... #{:x}", start.escape_ascii(), xxhash_rust::xxh3::xxh3_128(bytes)),
    }
}

/// An ordinary user may have made a node unreadable; its mode then stands for its contents.
fn unless_denied<T>(result: std::io::Result<T>) -> Option<T> {
    match result {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => None,
        other => Some(other.unwrap()),
    }
}
