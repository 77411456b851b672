//! Where the mount differs from a plain directory, as `docs/filesystem.md` says that it does.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::XattrFlags;

use crate::filesystem::{UNTIL, compile};
use crate::support::{Run, Scratch, each_user, needs};

#[test]
fn every_test_that_the_page_names_exists() {
    let project = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = fs::read_dir(project.join("tests/it")).unwrap();
    let sources: String = files.filter_map(|file| fs::read_to_string(file.unwrap().path()).ok()).collect();
    let page = fs::read_to_string(project.join("docs/filesystem.md")).unwrap();
    let is_name = |word: &&str| word.len() > 20 && word.bytes().all(|byte| byte == b'_' || byte.is_ascii_lowercase());
    let names: Vec<_> = page.split('`').filter(is_name).collect();
    assert!(!names.is_empty(), "{names:?}");
    for name in names {
        assert!(sources.contains(&format!("#[test]\nfn {name}()")), "{name}");
    }
}

#[test]
fn the_mount_has_its_own_type_and_device_and_no_birth_times() {
    each_user(|scratch| {
        let device = scratch.sh("touch f; stat -c %d f");
        let script = format!("test $(stat -c %d f) != {}; stat -f -c %t .; getconf LINK_MAX .", device.trim());
        assert_eq!(scratch.attempt(&[], &format!("{script}; stat -c %W f")).succeeds().stdout, "65735546\n127\n0\n");
        // That figure is only the C library's guess.
        scratch.attempt(&[], "for name in $(seq 130); do ln f $name; done").succeeds();
        assert_eq!(scratch.sh("stat -c %h f"), "131\n");
    });
}

#[test]
fn calls_that_only_some_filesystems_have_are_refused() {
    each_user(|scratch| {
        let body = r#"extern int ioctl(int, unsigned long, ...);
            enum { GET_FLAGS = 0x80086601, CLONE = 0x40049409 }; long flags; int fd = open("f", O_RDWR);
            assert(ioctl(fd, GET_FLAGS, &flags) == -1 && ioctl(creat("g", 0644), CLONE, fd) == -1);
            assert(fallocate(fd, FALLOC_FL_COLLAPSE_RANGE, 0, 4096) == -1 && errno == EOPNOTSUPP);
            assert(fallocate(fd, FALLOC_FL_INSERT_RANGE, 0, 4096) == -1 && errno == EOPNOTSUPP);
            assert(renameat2(AT_FDCWD, "f", AT_FDCWD, "h", RENAME_WHITEOUT) == -1);"#;
        compile(scratch, "rare", body);
        scratch.sh("seq 9000 >f");
        scratch.attempt(&[], "$OUT/rare; cp --reflink=auto f g").succeeds();
        assert_eq!(scratch.sh("cmp f g; seq 9000 | cmp - f; ls"), "f\ng\n");
    });
}

#[test]
fn what_a_step_has_synced_goes_with_an_attempt_that_is_killed() {
    each_user(|scratch| {
        let mut running = scratch.builder(&[], "echo 1 >f; sync f .; pause").start();
        scratch.while_paused(&mut running, |running| running.child.kill().unwrap());
        running.finish();
        scratch.overlay(&["recover"]).run().succeeds();
        assert_eq!(scratch.sh("ls -A"), "");
    });
}

#[test]
fn the_attributes_of_a_file_take_only_so_much_room() {
    each_user(|scratch| {
        let body = r#"static char value[40000]; assert(!setxattr("f", "user.a", value, sizeof value, 0));
            assert(setxattr("f", "user.b", value, sizeof value, 0) == -1 && errno == ENOSPC);"#;
        compile(scratch, "fill", body);
        scratch.attempt(&[], "touch f; $OUT/fill; rm f").succeeds();
    });
}

/// Beside the owner, user 9 alone may read.
fn list_for_user_9() -> Vec<u8> {
    let entries = [(0x01, 7, u32::MAX), (0x02, 5, 9), (0x04, 0, u32::MAX), (0x10, 5, u32::MAX), (0x20, 0, u32::MAX)];
    let entries = entries.into_iter().flat_map(|(tag, access, id)| [[tag, 0, access, 0], id.to_le_bytes()]);
    [2, 0, 0, 0].into_iter().chain(entries.flatten()).collect()
}

fn has_list(path: &Path) -> bool {
    rustix::fs::getxattr(path, "system.posix_acl_access", &mut [0u8; 99]).is_ok()
}

#[test]
fn what_lands_inherits_no_access_list_from_where_it_was_staged() {
    for place in [std::env::temp_dir(), "/dev/shm".into()] {
        each_user(|scratch| {
            let state = tempfile::tempdir_in(&place).unwrap();
            std::os::unix::fs::chown(&state, Some(scratch.tree.metadata().unwrap().uid()), None).unwrap();
            scratch.sh("mkdir d; echo 1 >d/edited");
            for dir in [&scratch.tree, state.path()] {
                rustix::fs::setxattr(dir, "system.posix_acl_default", &list_for_user_9(), XattrFlags::empty()).unwrap();
            }
            let mut builder = scratch.builder(&[], "cd d; echo 2 >>edited; seq 99999 >big; mkdir sub");
            builder.env("OVERLAY_RUN_STATE_DIR", state.path()).run().succeeds();
            assert_eq!(["d/edited", "d/big", "d/sub"].map(|name| has_list(&scratch.tree.join(name))), [false; 3]);
        });
    }
}

#[test]
fn access_lists_grant_nothing_inside_and_are_not_inherited() {
    if !needs::root() || !needs::tool("setpriv") {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh("chmod 755 .; mkdir -m 755 d; echo 1 >f");
    for (name, kind) in [("f", "system.posix_acl_access"), ("d", "system.posix_acl_default")] {
        rustix::fs::setxattr(scratch.tree.join(name), kind, &list_for_user_9(), XattrFlags::empty()).unwrap();
    }
    let read = "setpriv --reuid 9 --regid 9 --clear-groups cat f";
    assert_eq!(scratch.sh(&format!("{read}; touch d/plain")), "1\n");
    scratch.attempt(&[], &format!("touch d/inside; {read} || true")).succeeds().says("Permission denied");
    assert_eq!(["d/plain", "d/inside"].map(|name| has_list(&scratch.tree.join(name))), [true, false]);
}

#[test]
fn a_directory_gets_the_time_of_the_commit_that_changes_it() {
    each_user(|scratch| {
        scratch.sh("mkdir d; echo 1 >d/f; touch -d @5 d");
        assert_eq!(scratch.attempt(&[], "echo 2 >>d/f; stat -c %Y d").succeeds().stdout, "5\n");
        assert_ne!(scratch.sh("stat -c %Y d"), "5\n");
        scratch.sh("touch -d @5 d");
        scratch.attempt(&["--keep", "--name=kept"], "echo 3 >>d/f").succeeds();
        assert_ne!(scratch.attempt(&["--name=kept"], "stat -c %Y d").succeeds().stdout, "5\n");
    });
}

#[test]
fn a_watcher_inside_hears_of_writes_inside_and_not_of_those_outside() {
    each_user(|scratch| {
        let body = r#"extern int inotify_init1(int), inotify_add_watch(int, const char *, unsigned);
            enum { CREATE = 0x100, HEADER = 16 }; char events[4096]; int fd = inotify_init1(0);
            assert(inotify_add_watch(fd, ".", CREATE) >= 0 && !system("pause"));
            while (access("outside", F_OK)) usleep(1000);
            assert(creat("inside", 0644) >= 0 && read(fd, events, sizeof events) > 0); puts(events + HEADER);"#;
        compile(scratch, "watch", body);
        assert_eq!(scratch.attempt_with_outside(&[], "$OUT/watch", "touch outside").succeeds().stdout, "inside\n");
    });
}

#[test]
fn a_cached_write_that_an_outside_edit_overtakes_is_a_conflict_or_fails_the_attempt() {
    each_user(|scratch| {
        // Once `z` shows, the edit that came before it has been noticed.
        let body = r#"int fd = open(argv[1], O_RDWR); assert(write(fd, "new", 3) == 3);
            char path[999]; sprintf(path, "%s/written", getenv("OUT")); assert(!mkdir(path, 0755));
            while (access("z", F_OK)) usleep(1000);"#;
        compile(scratch, "write", body);
        for (size, code) in [(3, 122), (9000, 125)] {
            scratch.sh(&format!("rm -rf z $OUT/written; yes | head -c {size} >f"));
            let script = format!("{UNTIL}; sleep 0.05; $OUT/write f & until_true 'test -e $OUT/written'; pause; wait");
            scratch.attempt_with_outside(&[], &script, "echo outside >f; touch z").exits(code);
            assert_eq!(scratch.read("f"), "outside\n");
        }
        scratch.overlay(&["commit", "--force"]).run().succeeds();
        assert_eq!(scratch.read("f"), "new");
    });
}
