//! The index reader against `git ls-files`, after generated updates.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::TestRunner;

use super::{Folder, hermetic, needs, object_format, records, seeded};
use crate::git::index::format::{parse, with_either_id_size};
use crate::git::index::{Index, entries_digest, hex, objects, shared_file};
use crate::git::layout::Repository;

const SUBMODULE: u32 = 0o160_000;
const DIRECTORY: u32 = 0o040_000;
/// The ids of the empty blob. Here, only the entries that `git add -N` makes have one.
const EMPTY_BLOBS: [&str; 2] =
    ["e69de29bb2d1d6434b8b29ae775ad8c2e48c5391", "473a0f4c3be8a93681a267e3b1e9a7dcda1185436fe141f7749120a303721813"];

type Name = Vec<u8>;

/// `-` sorts just before `/`, and `0` just after it.
fn short_name() -> impl Strategy<Value = Name> {
    const PARTS: &[&[u8]] = &[b"a", b"a", b"a-", b"a0", b"\xff \n"];
    vec(select(PARTS), 1..4).prop_map(|parts| parts.join(&b'/'))
}

/// Version 4 takes two bytes to drop 128 or more of a name, and an entry's length field is full at 4095.
fn name() -> impl Strategy<Value = Name> {
    let long =
        select(&[130, 4094, 4095, 4096, 5000][..]).prop_map(|length| [&b"a/"[..], &vec![b'x'; length - 2]].concat());
    prop_oneof![4 => short_name(), 1 => long]
}

#[derive(Clone, Debug)]
enum Update {
    /// An entry's name, mode and stage, and the byte that its id repeats.
    Add(Name, u32, u8, u8),
    /// Adds enough entries for several blocks of a seek table, and several words of a split index's bitmaps.
    AddMany(u8),
    IntentToAdd(Name),
    /// An option of `git update-index`, for one of the entries.
    Entry(&'static str, prop::sample::Index),
    /// An option of `git update-index` that leaves the entries as they are.
    Format(&'static str),
}

fn update() -> impl Strategy<Value = Update> {
    let mode = select(&[0o100_644, 0o100_755, 0o120_000, SUBMODULE][..]);
    let add = (name(), mode, select(&[0, 0, 0, 1, 2, 3][..]), 1..9_u8);
    let for_entry = select(&["--force-remove", "--skip-worktree", "--assume-unchanged"][..]);
    let format = select(&["--index-version=2", "--index-version=4", "--split-index", "--no-split-index"][..]);
    prop_oneof![
        5 => add.prop_map(|(name, mode, stage, id)| Update::Add(name, mode, stage, id)),
        1 => (9..12_u8).prop_map(Update::AddMany),
        1 => short_name().prop_map(Update::IntentToAdd),
        5 => (for_entry, any::<prop::sample::Index>()).prop_map(|(option, entry)| Update::Entry(option, entry)),
        2 => format.prop_map(Update::Format),
    ]
}

/// Git refuses some updates, such as a mark on a conflict. The reader must agree with whatever it leaves.
fn apply(folder: &Folder, id_size: usize, entries: &[Entry], update: &Update) {
    let line = |name: &[u8], mode: u32, stage: u8, id: u8| {
        [format!("{mode:o} {} {stage}\t", hex(&vec![id; id_size])).as_bytes(), name, b"\0"].concat()
    };
    let add = |lines: Vec<u8>| folder.git(&["update-index", "-z", "--index-info"], &lines);
    match update {
        Update::Add(name, mode, stage, id) => add(line(name, *mode, *stage, *id)),
        Update::AddMany(id) => {
            add((0..150).flat_map(|n| line(format!("a./{n}").as_bytes(), 0o100_644, 0, *id)).collect())
        }
        Update::IntentToAdd(name) => {
            write_file(folder, name);
            folder.git(&["add", "-N", "--pathspec-from-file=-", "--pathspec-file-nul"], name)
        }
        Update::Entry(..) if entries.is_empty() => None,
        Update::Entry(option, entry) => {
            folder.git(&["update-index", option, "-z", "--stdin"], &entry.get(entries).name)
        }
        Update::Format(option) => folder.git(&["update-index", option], b""),
    };
}

/// Does nothing if a file is in the way of a directory, or the reverse.
fn write_file(folder: &Folder, name: &[u8]) {
    let path = folder.path.join(OsStr::from_bytes(name));
    _ = fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, name));
}

#[derive(Debug, PartialEq)]
struct Entry {
    name: Name,
    mode: u32,
    id: String,
    is_intent_to_add: bool,
}

/// Reads records that end with `MODE ID STAGE\tNAME`.
fn entries_in(listing: &[u8]) -> Vec<Entry> {
    let entry = |record: &[u8]| {
        let tab = record.iter().position(|&byte| byte == b'\t').unwrap();
        let words: Vec<_> = str::from_utf8(&record[..tab]).unwrap().rsplit(' ').collect();
        let (id, mode) = (words[1], u32::from_str_radix(words[2], 8).unwrap());
        Entry { name: record[tab + 1..].to_vec(), mode, id: id.into(), is_intent_to_add: EMPTY_BLOBS.contains(&id) }
    };
    records(listing).map(entry).collect()
}

fn ls_files(folder: &Folder, options: &[&str]) -> Vec<u8> {
    folder.git(&[&["ls-files", "-z"], options].concat(), b"").unwrap()
}

fn read(folder: &Folder, name: &str) -> Option<Vec<u8>> {
    fs::read(folder.path.join(".git").join(name)).ok()
}

fn assert_entries_agree(index: &[u8], by_git: &[Entry]) {
    let entries = with_either_id_size(|id_size| {
        let mut entries = Vec::new();
        parse(index, index.len() as u64, id_size, |entry, at| {
            let (mode, is_intent_to_add) = (entry.mode(), entry.is_intent_to_add());
            entries.push(Entry { name: at.name.clone(), mode, id: hex(entry.id()), is_intent_to_add });
        })?;
        Ok(entries)
    });
    assert_eq!(entries.unwrap(), by_git);
}

/// Asks about `paths` and the directories above them, first together and then one by one.
fn assert_tracks_agrees(folder: &Folder, paths: &BTreeSet<Name>, by_git: &[Entry]) {
    fn with_parents(path: &[u8]) -> impl Iterator<Item = &[u8]> {
        (1..=path.len()).filter(|&end| matches!(path.get(end), None | Some(b'/'))).map(|end| &path[..end])
    }
    let tracked: BTreeSet<_> = by_git.iter().flat_map(|entry| with_parents(&entry.name)).collect();
    let paths = Vec::from_iter(paths.iter().flat_map(|path| with_parents(path)).collect::<BTreeSet<_>>());
    let repository = Repository::at(&folder.path).unwrap();
    let index = Index::open(&repository).unwrap();
    for paths in std::iter::once(&paths[..]).chain(paths.chunks(1)) {
        for (path, found) in paths.iter().zip(index.tracks(&repository, paths).unwrap()) {
            assert_eq!(found, tracked.contains(path), "{}", path.escape_ascii());
        }
    }
}

fn assert_objects_agree(folder: &Folder, by_git: &[Entry]) {
    let resolved = entries_in(&ls_files(folder, &["--resolve-undo"]));
    let named = by_git.iter().filter(|entry| !entry.is_intent_to_add).chain(&resolved);
    let by_git: BTreeSet<_> = named.filter(|entry| entry.mode != SUBMODULE).map(|entry| entry.id.clone()).collect();
    let ids = objects(&read(folder, "index").unwrap(), |name| read(folder, name)).unwrap();
    assert_eq!(ids.keys().map(|id| hex(id)).collect::<BTreeSet<_>>(), by_git);
}

/// Compares the reader with git after each update, and again once the index is no longer split.
fn compare(format: &str, version: u8, updates: &[Update]) {
    // Git writes version 3 in place of 2 when an entry needs it. It writes a new shared file only when told to.
    let folder = &Folder::with(&format!(
        "git init -q --template= --object-format={format}; git config splitIndex.maxPercentChange 100
            git update-index --index-version={version} --force-write-index"
    ));
    let (mut entries, mut paths) = (Vec::new(), BTreeSet::new());
    let (mut digests, mut listings) = (HashMap::new(), HashMap::new());
    for update in updates.iter().chain([&Update::Format("--no-split-index")]) {
        apply(folder, if format == "sha1" { 20 } else { 32 }, &entries, update);
        let (index, listing) = (read(folder, "index").unwrap(), ls_files(folder, &["--stage", "-v"]));
        entries = entries_in(&listing);
        if shared_file(&index).is_none() {
            assert_entries_agree(&index, &entries);
        }
        // Names that were removed stay among the questions.
        paths.extend(entries.iter().step_by(entries.len() / 8 + 1).map(|entry| entry.name.clone()));
        assert_tracks_agrees(folder, &paths, &entries);
        assert_objects_agree(folder, &entries);

        // Two indexes have the same digest exactly when git lists the same entries, stages and marks.
        let digest = entries_digest(&index, |name| read(folder, name)).unwrap();
        assert_eq!(*digests.entry(listing.clone()).or_insert(digest), digest);
        assert_eq!(*listings.entry(digest).or_insert(listing.clone()), listing);
    }
}

#[test]
fn an_index_in_any_format_has_the_entries_that_git_lists() {
    let cases = (object_format(), select(&[2, 4][..]), any::<bool>(), vec(update(), 1..16));
    let result = TestRunner::new(seeded(24)).run(&cases, |(format, version, is_split, mut updates)| {
        if is_split {
            updates.insert(updates.len() / 2, Update::Format("--split-index"));
        }
        compare(format, version, &updates);
        Ok(())
    });
    result.unwrap();
}

/// Git stores 64 or more such entries in a row as a run in the bitmap, which generated updates seldom cause.
#[test]
fn a_split_index_can_replace_a_long_run_of_shared_entries() {
    compare("sha1", 2, &[Update::AddMany(1), Update::Format("--split-index"), Update::AddMany(2)]);
}

#[test]
fn a_sparse_index_tracks_the_paths_that_git_lists() {
    if !needs::newer_git(hermetic::is_at_least(2, 36), "git 2.36, for its sparse-checkout options") {
        return;
    }
    let cone = select(&["a", "a/a", "a-", "a0/a-", "absent"][..]);
    let cases = (object_format(), select(&[3, 4][..]), cone, vec(short_name(), 1..16), vec(short_name(), 4));
    let result = TestRunner::new(seeded(16)).run(&cases, |(format, version, cone, files, others)| {
        let folder = &Folder::with(&format!("git init -q --template= --object-format={format}"));
        files.iter().for_each(|name| write_file(folder, name));
        folder.sh(&format!(
            "git config index.version {version}; git add -A; git commit -qm files
            git sparse-checkout set --cone --sparse-index --skip-checks {cone}"
        ));
        let (index, entries) =
            (read(folder, "index").unwrap(), entries_in(&ls_files(folder, &["--stage", "--sparse"])));
        assert_entries_agree(&index, &entries);
        let ids = objects(&index, |_| None).unwrap();
        let ids: HashMap<_, _> = ids.into_iter().map(|(id, is_directory)| (hex(&id), is_directory)).collect();
        for entry in &entries {
            assert_eq!(ids.get(&entry.id), Some(&(entry.mode == DIRECTORY)), "{entry:?}");
        }
        let paths = files.into_iter().chain(others).collect();
        assert_tracks_agrees(folder, &paths, &entries_in(&ls_files(folder, &["--stage"])));
        Ok(())
    });
    result.unwrap();
}
