use super::*;
use crate::change::{Body, ChangeSet, Content, Meta, Node, RelPath, Root, RootChanges};
use crate::error::ErrorKind;

fn scratch_store() -> (tempfile::TempDir, Store, Name) {
    let temp = tempfile::tempdir().unwrap();
    let store = Store::open(&temp.path().join("state"), temp.path()).unwrap();
    (temp, store, Name::new("one").unwrap())
}

/// Writes the content file `number`, and returns a manifest that names it alone.
fn run_with(store: &Store, attempt_lock: &AttemptLock, number: &str) -> Manifest {
    attempt_lock.contents().open_with(number.as_bytes(), rustix::fs::OFlags::CREATE).unwrap();
    let body = Body::File { content: Content::Stored(RelPath::new(number).unwrap()), size: 0 };
    let meta = Meta { mode: libc::S_IFREG | 0o644, ..Meta::default() };
    let after = [(RelPath::new("file").unwrap(), Node { body, meta, from: None, link: None, by: Default::default() })];
    let root = RootChanges { root: Root::at(store.tree()).unwrap(), after: after.into(), ..Default::default() };
    Manifest { changes: ChangeSet { roots: vec![root] }, ..Manifest::default() }
}

#[test]
fn a_name_that_could_be_a_path_or_an_option_is_refused() {
    for bad in ["", ".", "..", "a/b", "../a", "-a", "a b", "é", &"a".repeat(65)] {
        assert_eq!(Name::new(bad).unwrap_err().kind(), ErrorKind::Usage, "{bad:?}");
    }
    (0..20).for_each(|taken| drop(Name::new(Name::random(taken).as_str()).unwrap()));
}

#[test]
fn the_state_directory_follows_the_environment() {
    let with =
        |set: &[(&str, &str)]| state_dir_from(|name| Some(set.iter().find(|(key, _)| *key == name)?.1.into())).ok();
    assert_eq!(with(&[("OVERLAY_RUN_STATE_DIR", "s"), ("HOME", "/h")]), Some("s".into()));
    assert_eq!(with(&[("XDG_STATE_HOME", "/x"), ("HOME", "/h")]), Some("/x/overlay-run".into()));
    assert_eq!(with(&[("XDG_STATE_HOME", "x"), ("HOME", "/h")]), Some("/h/.local/state/overlay-run".into()));
    assert_eq!(with(&[]), None);
}

#[test]
fn only_our_own_mounts_give_a_tree_separate_state() {
    let mountinfo = "7 1 0:5 / /a rw - fuse.sshfs host: rw\n71 1 0:6 / /b rw shared:2 - fuse.overlay-run outer rw\n";
    let mounts = mounts::parse(mountinfo.as_bytes());
    assert_eq!([7, 71, 9].map(|mount| overlay_source(&mounts, mount)), [None, Some(&b"outer"[..]), None]);
}

#[test]
fn two_runs_cannot_use_one_attempt() {
    let (_temp, store, name) = scratch_store();
    let attempt_lock = store.lock_attempt(Some(&name)).unwrap();
    attempt_lock.save(&run_with(&store, &attempt_lock, "1")).unwrap();
    assert!(store.lock_attempt(Some(&name)).unwrap_err().to_string().contains("in use"));
    assert!(store.kept().unwrap()[0].in_use);
    drop(attempt_lock);
    assert!(!store.kept().unwrap()[0].in_use);
    store.lock_kept_attempt(&name).unwrap().discard().unwrap();
    assert!(store.lock_kept_attempt(&name).unwrap_err().hint().is_some());
    assert!(store.entries().unwrap().is_empty());
}

#[test]
fn returning_to_an_earlier_run_drops_the_later_content_files() {
    let (_temp, store, name) = scratch_store();
    let attempt_lock = store.lock_attempt(Some(&name)).unwrap();
    let runs = ["1", "2"].map(|number| run_with(&store, &attempt_lock, number));
    runs.iter().for_each(|run| attempt_lock.save(run).unwrap());
    assert_eq!(attempt_lock.load().unwrap().as_ref(), Some(&runs[1]));
    assert_eq!(attempt_lock.next_content_number().unwrap(), 3);
    assert_eq!(attempt_lock.truncate_runs(3, None).unwrap_err().kind(), ErrorKind::Usage);
    attempt_lock.truncate_runs(1, None).unwrap();
    attempt_lock.release().unwrap();
    let (manifest, contents) = store.peek(&name).unwrap();
    assert_eq!((manifest, contents.list(b"").unwrap()), (runs[0].clone(), vec![b"1".to_vec()]));
}

#[test]
fn a_sweep_spares_kept_attempts_and_live_runs() {
    let (_temp, store, name) = scratch_store();
    let kept = store.lock_attempt(Some(&name)).unwrap();
    kept.save(&run_with(&store, &kept, "1")).unwrap();
    drop(kept);
    let _live = store.lock_attempt(None).unwrap();
    fs::create_dir_all(store.attempts_dir().join("dead/contents")).unwrap();
    assert_eq!((store.sweep().unwrap(), store.entries().unwrap().len()), (1, 2));
}

#[test]
fn damaged_or_newer_state_is_refused_and_left_in_place() {
    let (_temp, store, name) = scratch_store();
    let attempt_lock = store.lock_attempt(Some(&name)).unwrap();
    attempt_lock.save(&run_with(&store, &attempt_lock, "1")).unwrap();
    drop(attempt_lock);
    let path = store.attempts_dir().join("one/log");
    let sound = fs::read(&path).unwrap();
    for (at, expected) in [(0, "is damaged"), (8, "has format 3"), (20, "is damaged"), (80, "is damaged")] {
        let mut bytes = sound.clone();
        bytes[at] ^= 1;
        fs::write(&path, &bytes).unwrap();
        assert!(store.lock_kept_attempt(&name).unwrap().load().unwrap_err().to_string().contains(expected));
        store.sweep().unwrap();
        assert_eq!(fs::read(&path).unwrap(), bytes);
        assert!(path.with_file_name("contents/1").exists());
    }
}
