//! Damaged manifests and journals cause no panic, and no write outside the roots.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::Index;
use xxhash_rust::xxh3::xxh3_64;

use super::crashes::{crash_at_the_commit_point, every_swap};
use super::fixture::{FaultyDisk, Fixture, STATES};
use super::model::seeded;
use super::script::{identity, run, snapshot};
use crate::commit::journal::{Intent, Journal};
use crate::commit::{Options, RecordInfo};
use crate::store::Manifest;
use crate::store::format::{self, Magic};

fn damage() -> impl Strategy<Value = Vec<(Index, u8)>> {
    prop::collection::vec((any::<Index>(), prop_oneof![any::<u8>(), 0..4u8, Just(b'.'), Just(b'/')]), 1..4)
}

/// Returns the file's new bytes, if they differ.
fn corrupt(path: &Path, damage: &[(Index, u8)], fix_checksum: bool) -> Option<Vec<u8>> {
    let sound = fs::read(path).unwrap();
    let mut bytes = sound.clone();
    let (summed, sum) = bytes.split_last_chunk_mut().unwrap();
    damage.iter().for_each(|(at, byte)| *at.get_mut(summed) = *byte);
    if fix_checksum {
        *sum = xxh3_64(summed).to_le_bytes();
    }
    fs::write(path, &bytes).unwrap();
    (bytes != sound).then_some(bytes)
}

/// All that lies beside the tree, which includes a directory of the same names.
fn surroundings(fixture: &Fixture) -> Vec<String> {
    let mut all = snapshot(fixture.tree.parent().unwrap());
    all.retain(|path, _| !path.is_within(&super::script::rel("tree")));
    identity(&all)
}

/// Reads a file that a release wrote, and asserts that nothing in it was passed over.
fn read_released<T: serde::Serialize + serde::de::DeserializeOwned>(name: &str, magic: &Magic) -> T {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/commit/tests/format-1").join(name);
    let (value, mut again) = (format::read(&path, magic).unwrap().unwrap(), Vec::new());
    format::write(&mut again, magic, &value).unwrap();
    let body = |file: &[u8]| file[12..file.len() - 8].to_vec();
    assert!(body(&again) == body(&fs::read(path).unwrap()), "{name}");
    value
}

#[test]
fn format_1_is_still_read() {
    let manifest: Manifest = read_released("run.1", Manifest::MAGIC);
    let journal: Journal = read_released("journal", Journal::MAGIC);
    let (intent, info): (Intent, RecordInfo) =
        (read_released("intent", Intent::MAGIC), read_released("info", RecordInfo::MAGIC));
    assert_eq!((intent.token, info.name.as_str(), info.id), (journal.intent.token, "try", 1));
    let (forward, back) = (&manifest.changes.roots[0], &journal.undo.roots[0]);
    assert_eq!(forward.after[&super::script::rel("tool")].meta.mode, 0o100_755);
    assert!(forward.before.keys().eq(back.after.keys()) && forward.after.keys().eq(back.before.keys()));
    crate::store::validate(&manifest.changes, forward.root.path()).unwrap();
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_damaged_manifest_is_refused_or_stays_within_the_roots(damage in damage(), fix_checksum in prop::bool::weighted(0.9)) {
        let mut fixture = every_swap(STATES[0]);
        run(&fixture.tree, "symlink out ../plain");
        let (path, outside) = (fixture.store.attempts_dir().join("try/run.1"), surroundings(&fixture));
        // A manifest of format 1 has one checksum, which is easy to forge. A log is validated by the same code.
        let (manifest, _) = fixture.store.peek(&fixture.name).unwrap();
        format::write(fs::File::create(&path).unwrap(), Manifest::MAGIC, &manifest).unwrap();
        fs::remove_file(path.with_file_name(crate::store::LOG)).unwrap();
        let Some(bytes) = corrupt(&path, &damage, fix_checksum) else { return Ok(()) };
        match fixture.store.peek(&fixture.name) {
            Ok((manifest, _)) => {
                prop_assert!(fix_checksum);
                fixture.changes = manifest.changes;
                let _ = fixture.commit_on(&FaultyDisk::default(), &Options { force: true, ..Options::default() });
            }
            Err(_) => prop_assert_eq!(fs::read(&path).unwrap(), bytes),
        }
        prop_assert_eq!(surroundings(&fixture), outside);
    }

    #[test]
    fn a_damaged_journal_is_refused_or_stays_within_the_roots(
        damage in damage(),
        fix_checksum in prop::bool::weighted(0.9),
        landed: bool,
        state in prop::sample::select(&STATES[..]),
    ) {
        let fixture = every_swap(state);
        crash_at_the_commit_point(&fixture, false, landed, &Options::default());
        let path = fixture.store.commits_dir().join("pending").join(if landed { "landed" } else { "journal" });
        let (outside, inside) = (surroundings(&fixture), identity(&snapshot(&fixture.tree)));
        let Some(bytes) = corrupt(&path, &damage, fix_checksum) else { return Ok(()) };
        let recovered = fixture.recover_on(&FaultyDisk::default());
        if !fix_checksum {
            prop_assert!(recovered.is_err_and(|error| error.hint().is_some()));
            prop_assert_eq!((fs::read(&path).unwrap(), identity(&snapshot(&fixture.tree))), (bytes, inside));
        }
        let _ = fixture.undo_on(&FaultyDisk::default(), 1);
        prop_assert_eq!(surroundings(&fixture), outside);
    }
}
