//! The two files that the history adds to an undo record: the commit's report, and the bytes that it wrote.
//!
//! An undo needs neither. So they are not synced, and one that is missing or damaged only makes `show` say less.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::stored_report::StoredReport;
use crate::change::{Body, ChangeSet, Content, RelPath, RootChanges};
use crate::error::{Context, Result};
use crate::git::Disposition;
use crate::report::{Action, Change, FileType, Report};
use crate::store::Store;
use crate::store::format::{self, Magic};
use crate::sys::dir::Dir;

const REPORT: (&str, &Magic) = ("report", b"OVRUNRPT");
const CHANGES: (&str, &Magic) = ("changes", b"OVRUNCHG");

/// The limits on the written bytes, which keep their cost to a small part of a commit's time and room.
const LARGEST_FILE: u64 = 1 << 20;
const MOST_BYTES: u64 = 4 << 20;
const MOST_READS: usize = 256;
/// For a commit of more files than that, whose patch would be incomplete anyway.
const MOST_BYTES_OF_MANY: u64 = 256 << 10;

/// What a commit changed. It is stored as declared.
#[derive(Default, Serialize, Deserialize)]
pub struct Changes {
    listed: Vec<StoredChange>,
    /// The new bytes or target at each path, as far as the limits allow. The tree may lose them at any time.
    pub written: BTreeMap<RelPath, Content>,
}

#[derive(Serialize, Deserialize)]
struct StoredChange {
    path: ByteBuf,
    action: Action,
    from: Option<ByteBuf>,
    file_type: FileType,
    disposition: Disposition,
    ignored: bool,
    ignored_dir: Option<ByteBuf>,
    by: Vec<String>,
    process: Option<String>,
}

/// The names and contents of the files, for a commit of `changes` that `report` and `warnings` describe.
pub fn for_commit(
    report: &Report,
    warnings: &[String],
    changes: &ChangeSet,
    contents: &Dir,
) -> Vec<(&'static str, Vec<u8>)> {
    let lands = |change: &&Change| !report.held_back.iter().any(|held| change.path.starts_with(held));
    let landing = Vec::from_iter(report.changes.iter().filter(lands));
    let stored = Changes {
        listed: landing.iter().map(|&change| change.into()).collect(),
        written: changes.roots.first().map(|changes| written(&landing, changes, contents)).unwrap_or_default(),
    };
    let mut report = StoredReport::full(report);
    report.warnings.extend_from_slice(warnings);
    let files = [encode(REPORT, &ByteBuf::from(report.encode())), encode(CHANGES, &stored)];
    files.into_iter().flatten().collect()
}

fn encode((name, magic): (&'static str, &Magic), value: &impl Serialize) -> Option<(&'static str, Vec<u8>)> {
    let mut bytes = Vec::new();
    format::write(&mut bytes, magic, value).ok().map(|()| (name, bytes))
}

fn written(listed: &[&Change], changes: &RootChanges, contents: &Dir) -> BTreeMap<RelPath, Content> {
    let wanted = Vec::from_iter(listed.iter().filter(|change| change.ignored_dir.is_none()));
    let (mut room, mut reads) = (if wanted.len() > MOST_READS { MOST_BYTES_OF_MANY } else { MOST_BYTES }, 0);
    let mut bytes_at = |change: &Change| {
        let path = RelPath::new(change.path.as_os_str().as_encoded_bytes())?;
        let content = match &changes.after.get(&path)?.body {
            Body::Symlink { target } => Content::inline(target.clone()),
            Body::File { content, size } if *size <= LARGEST_FILE.min(room) => {
                reads += usize::from(!matches!(content, Content::Inline(_)));
                if reads > MOST_READS {
                    return None;
                }
                room -= size;
                Content::inline(content.open(contents).ok()?.read().ok()?)
            }
            _ => return None,
        };
        Some((path, content))
    };
    wanted.into_iter().filter_map(|change| bytes_at(change)).collect()
}

fn path(store: &Store, id: u64, (name, _): (&str, &Magic)) -> PathBuf {
    store.commits_dir().join(id.to_string()).join(name)
}

pub fn report(store: &Store, id: u64) -> Option<StoredReport> {
    StoredReport::decode(&format::read::<ByteBuf>(&path(store, id, REPORT), REPORT.1).ok()??)
}

pub fn changes(store: &Store, id: u64) -> Option<Changes> {
    format::read(&path(store, id, CHANGES), CHANGES.1).ok()?
}

/// Replaces the report of the commit `id`, after something that followed the commit has failed.
pub fn amend(store: &Store, id: u64, report: &Report) -> Result<()> {
    // It is written in place, because the ctime of the record's folder says when the commit landed.
    let file = File::options().write(true).truncate(true).open(path(store, id, REPORT));
    let written =
        file.and_then(|file| format::write(file, REPORT.1, &ByteBuf::from(StoredReport::full(report).encode())));
    written.context(|| format!("cannot record that in the history of @{id}"))
}

impl Changes {
    pub fn listed(self) -> Vec<Change> {
        self.listed.into_iter().map(Change::from).collect()
    }
}

impl From<&Change> for StoredChange {
    fn from(change: &Change) -> Self {
        let bytes = |path: &Path| ByteBuf::from(path.as_os_str().as_encoded_bytes());
        Self {
            path: bytes(&change.path),
            action: change.action,
            from: change.from.as_deref().map(bytes),
            file_type: change.file_type,
            disposition: change.disposition,
            ignored: change.ignored,
            ignored_dir: change.ignored_dir.as_deref().map(bytes),
            by: change.by.clone(),
            process: change.process.clone(),
        }
    }
}

impl From<StoredChange> for Change {
    fn from(stored: StoredChange) -> Self {
        let StoredChange { path, action, from, file_type, disposition, ignored, ignored_dir, by, process } = stored;
        let of =
            |bytes: ByteBuf| PathBuf::from(<OsString as std::os::unix::ffi::OsStringExt>::from_vec(bytes.into_vec()));
        let (path, from, ignored_dir) = (of(path), from.map(of), ignored_dir.map(of));
        Self { path, action, from, file_type, disposition, ignored, ignored_dir, by, process }
    }
}
