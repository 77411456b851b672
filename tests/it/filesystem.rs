//! The mount as a filesystem: what random operations do not reach, the kernel's traps, and outside edits.

use crate::support::{Run, Scratch, each_user, is_root, needs};

/// Builds a C program as `$OUT/NAME`, for the calls that no shell command makes.
pub fn compile(scratch: &Scratch, name: &str, body: &str) {
    let headers = ["assert", "dirent", "errno", "fcntl", "stdio", "stdlib", "string", "unistd", "sys/mman", "sys/stat"];
    let more = ["sys/file", "sys/socket", "sys/un", "sys/wait", "sys/statvfs", "sys/xattr", "sys/mount"];
    let includes: String = headers.iter().chain(&more).map(|header| format!("#include <{header}.h>\n")).collect();
    let source = format!("#define _GNU_SOURCE\n{includes}int main(int argc, char **argv) {{ {body}\nreturn 0; }}");
    std::fs::write(scratch.out.join(format!("{name}.c")), source).unwrap();
    scratch.sh(&format!(r#"cc -o "$OUT/{name}" "$OUT/{name}.c""#));
}

/// Waits, within a script, for an outside edit to show.
pub const UNTIL: &str =
    r#"until_true() { for _ in $(seq 500); do eval "$1" 2>/dev/null && return; sleep 0.01; done; exit 9; }"#;

#[test]
fn truncating_on_open_drops_the_old_tail() {
    each_user(|scratch| {
        scratch.sh("echo a long line of text >f");
        assert_eq!(scratch.attempt(&[], "cat f >/dev/null; echo x >f; cat f").succeeds().stdout, "x\n");
        assert_eq!(scratch.read("f"), "x\n");
    });
}

#[test]
fn writes_through_a_mapping_land_even_when_the_writer_never_syncs() {
    each_user(|scratch| {
        let body = r#"int fd = open("f", O_RDWR); char *map = mmap(0, 6, PROT_WRITE, MAP_SHARED, fd, 0);
            assert(map != MAP_FAILED); close(fd); memcpy(map, "HE", 2); _exit(0);"#;
        compile(scratch, "map", body);
        scratch.sh("echo hello >f");
        scratch.attempt(&[], "$OUT/map").succeeds();
        assert_eq!(scratch.read("f"), "HEllo\n");
    });
}

#[test]
fn a_program_built_inside_runs_inside_and_outside() {
    each_user(|scratch| {
        scratch.sh("echo 'int main(void) { return 3; }' >p.c");
        assert_eq!(scratch.attempt(&[], "cc -o p p.c; ./p || echo $?").succeeds().stdout, "3\n");
        assert_eq!(scratch.sh("./p || echo $?"), "3\n");
    });
}

#[test]
fn holes_survive_copy_up_and_commit_and_dirty_pages_are_not_holes() {
    each_user(|scratch| {
        let body = r#"int fd = open("big", O_RDWR); assert(lseek(fd, 0, SEEK_DATA) == -1 && errno == ENXIO);
            assert(pwrite(fd, "x", 1, 1 << 24) == 1); assert(lseek(fd, 0, SEEK_DATA) == 1 << 24);
            assert(lseek(fd, 1 << 24, SEEK_HOLE) < 1 << 25);"#;
        compile(scratch, "holes", body);
        scratch.sh("truncate -s 8G big");
        scratch.attempt(&[], "$OUT/holes").succeeds();
        assert_eq!(scratch.sh("stat -c %s big; test $(stat -c %b big) -lt 1000"), "8589934592\n");
    });
}

#[test]
fn locks_sockets_and_statfs_work() {
    each_user(|scratch| {
        let body = r#"int fd = open("f", O_RDWR), status; struct flock lock = {.l_type = F_WRLCK};
            assert(!fcntl(fd, F_SETLK, &lock) && !flock(fd, LOCK_EX) && write(fd, "x", 1) == 1 && !fsync(fd));
            if (!fork()) { int other = open("f", O_RDWR);
                _exit(fcntl(other, F_SETLK, &lock) == -1 && flock(other, LOCK_EX | LOCK_NB) == -1 ? 0 : 1); }
            wait(&status); assert(status == 0);
            struct sockaddr_un at = {AF_UNIX, "sock"}; int server = socket(AF_UNIX, SOCK_STREAM, 0);
            assert(!bind(server, (void *)&at, sizeof at) && !listen(server, 1));
            assert(!connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&at, sizeof at));
            struct statvfs disk; assert(!statvfs(".", &disk) && disk.f_blocks > 0 && disk.f_namemax == 255);"#;
        compile(scratch, "calls", body);
        scratch.sh("echo 1 >f");
        scratch.attempt(&[], "$OUT/calls").succeeds();
        assert_eq!(scratch.sh("stat -c %F sock"), "socket\n");
    });
}

#[test]
fn a_listing_gives_each_entry_once_while_they_are_deleted_and_others_list() {
    each_user(|scratch| {
        let body = r#"DIR *dir = opendir("d"); struct dirent *entry; int count = 0;
            while ((entry = readdir(dir))) if (entry->d_name[0] != '.') {
                assert(!unlinkat(dirfd(dir), entry->d_name, 0));
                if (++count % 500 == 0) assert(!system("ls d >/dev/null")); }
            assert(count == 3000 && !rmdir("d"));"#;
        compile(scratch, "drain", body);
        scratch.sh("mkdir d; cd d; seq 2000 | xargs touch");
        scratch.attempt(&[], "(cd d; seq 2001 3000 | xargs touch); $OUT/drain").succeeds();
        assert_eq!(scratch.sh("ls -A"), "");
    });
}

#[test]
fn long_and_non_utf8_names_land_and_are_reported_safely() {
    each_user(|scratch| {
        let script =
            r#"touch "$(printf %0255d 0)" "$(printf 'a\377')" "$(printf 'b\033[2J')"; ! touch "$(printf %0256d 0)""#;
        let outcome = scratch.attempt(&[], script).succeeds().says(r"a\xff").says(r"b\u{1b}[2J");
        assert!(!outcome.stderr.contains('\x1b'));
        assert_eq!(scratch.changes(&["path_hex"]), ["61ff", "null", "null"]);
        assert_eq!(scratch.sh("ls | wc -l").trim(), "3");
    });
}

#[test]
fn unlinked_files_stay_usable_with_more_files_open_than_the_server_has_descriptors() {
    each_user(|scratch| {
        let body = r#"int fds[100]; char name[9], byte;
            for (int i = 0; i < 100; i++) { sprintf(name, "%d", i); fds[i] = open(name, O_RDWR); assert(!unlink(name));
                if (i % 2) assert(pwrite(fds[i], "y", 1, 400000) == 1 && !fsync(fds[i])); }
            for (int i = 0; i < 100; i++) { posix_fadvise(fds[i], 0, 0, POSIX_FADV_DONTNEED);
                assert(pread(fds[i], &byte, 1, i % 2 * 400000) == 1 && byte == "xy"[i % 2]); }"#;
        compile(scratch, "hold", body);
        scratch.sh("for i in $(seq 0 99); do echo x >$i; done");
        scratch.sh(r#"ulimit -Sn 64; "$OVERLAY_RUN" -- sh -c 'ulimit -Sn 256; $OUT/hold'"#);
        assert_eq!(scratch.sh("ls"), "");
    });
}

#[test]
fn a_file_keeps_its_inode_number_and_hard_links_share_the_low_bits() {
    each_user(|scratch| {
        let real: u64 = scratch.sh("echo 1 >a; ln a b; stat -c %i a").trim().parse().unwrap();
        let shown = scratch.attempt(&[], "stat -c %i a b; echo 2 >>a; mv a c; stat -c %i c; cat b").succeeds().stdout;
        let shown: Vec<u64> = shown.lines().map(|line| line.parse().unwrap()).collect();
        assert_eq!((shown[0], shown[2], shown[3]), (real, real, 1));
        assert!(shown[1] != real && shown[1] as u32 == real as u32);
    });
}

#[test]
fn chmod_does_not_reach_a_hard_link_outside_the_tree() {
    each_user(|scratch| {
        scratch.sh("echo 1 >$OUT/store; ln $OUT/store a");
        scratch.attempt(&[], "chmod 755 a").succeeds();
        assert_eq!(scratch.sh("stat -c %a a $OUT/store"), "755\n644\n");
    });
}

#[test]
fn a_file_that_grows_outside_is_read_whole_even_while_it_is_held_open() {
    each_user(|scratch| {
        scratch.sh("printf old! >f");
        let script = format!(
            r#"{UNTIL}; sleep 0.05; exec 3<f; cat f; pause; until_true '[ "$(cat f)" != old! ] && cat f >$OUT/got'"#
        );
        scratch.attempt_with_outside(&[], &script, "printf 'twenty bytes of news' >g; cat g >f").succeeds();
        assert_eq!(scratch.sh("cat $OUT/got"), "twenty bytes of news");
    });
}

#[test]
fn outside_creations_deletions_and_replaced_directories_show_whether_or_not_watching_has_begun() {
    each_user(|scratch| {
        for delay in ["0", "0.05"] {
            scratch.sh("rm -rf ./*; mkdir -p d/s; echo 1 >d/s/f; touch gone mode");
            let script = format!(
                r#"{UNTIL}; sleep {delay}; touch mine; ls -lR >/dev/null; cat d/s/f >/dev/null; test ! -e late; test ! -e d/s/g; pause
                until_true 'test -e late && test ! -e gone && test -x mode && test -e d/s/g && grep -q 22 d/s/f'
                until_true '[ "$(echo * d/s/*)" = "d late mine mode old d/s/f d/s/g" ]'"#
            );
            // The new file is likely to get the inode number of the one just removed.
            let outside = "rm gone; touch late; chmod +x mode; mv d old; mkdir -p d/s; echo 22 >d/s/f; touch d/s/g";
            scratch.attempt_with_outside(&[], &script, outside).succeeds();
            assert_eq!(scratch.changes(&["path"]), ["mine"]);
        }
    });
}

#[test]
fn a_reader_never_gets_a_mix_of_two_versions() {
    each_user(|scratch| {
        let body = r#"static char bytes[1 << 22]; int fd = open("f", O_RDONLY); ssize_t got;
            assert(read(fd, bytes, 1) == 1 && bytes[0] == 'a' && !system("pause"));
            while ((got = read(fd, bytes, sizeof bytes)) > 0) assert(!memchr(bytes, 'b', got));"#;
        compile(scratch, "reader", body);
        let fill =
            |letter| format!(r"head -c 16M /dev/zero | tr '\0' {letter} | dd of=f conv=notrunc bs=1M status=none");
        scratch.sh(&fill('a'));
        scratch.attempt_with_outside(&[], "$OUT/reader", &fill('b')).succeeds();
    });
}

#[test]
fn a_touched_file_gives_way_to_an_outside_edit() {
    each_user(|scratch| {
        scratch.sh("echo old >f");
        let script = format!("{UNTIL}; sleep 0.05; touch f; pause; until_true 'grep -q newer f'");
        scratch.attempt_with_outside(&[], &script, "echo newer >f").succeeds();
        assert_eq!(scratch.read("f"), "newer\n");
    });
}

#[test]
fn rewriting_the_same_bytes_is_no_change_but_the_mtime_lands() {
    each_user(|scratch| {
        let inode = scratch.sh("echo same >f; stat -c %i f");
        scratch.attempt(&[], "echo same >g; mv g f; touch -d @1234.5 f").succeeds();
        assert_eq!(scratch.changes(&["path"]), [""; 0]);
        assert_eq!(scratch.sh("stat -c '%.1Y %i' f"), format!("1234.5 {inode}"));
    });
}

#[test]
fn a_state_directory_inside_the_tree_is_hidden_and_cannot_be_moved() {
    each_user(|scratch| {
        let mut command =
            scratch.builder(&[], "ls -A cache; ! mkdir cache/state; ! rmdir cache; ! mv cache c; touch f");
        let outcome = command.env("OVERLAY_RUN_STATE_DIR", scratch.tree.join("cache/state")).run().succeeds();
        assert_eq!(outcome.stdout, "");
        assert_eq!(scratch.changes(&["path"]), ["f"]);
    });
}

#[test]
fn directories_nest_only_to_the_stated_depth() {
    each_user(|scratch| {
        let body = r#"int depth = 0; while (!mkdir("dddddddddd", 0755)) { assert(!chdir("dddddddddd")); depth++; }
            assert(errno == ENAMETOOLONG && creat("f", 0644) >= 0); printf("%d", depth);"#;
        compile(scratch, "dig", body);
        assert_eq!(scratch.attempt(&["-q"], "$OUT/dig").succeeds().stdout, "511");
        assert_eq!(scratch.sh("find . -name f -printf %d"), "512");
        scratch
            .attempt(&["-q"], "mkdir e; mv dddddddddd e; find e -name f -execdir chmod 600 f ';'")
            .exits(121)
            .says("512");
    });
}

#[test]
fn a_mount_inside_the_tree_is_covered() {
    if needs::root() {
        let scratch = Scratch::new();
        let script = r#"mkdir m; mount -t tmpfs none m; echo 1 >m/f; echo 2 >g
            ! "$OVERLAY_RUN" -- sh -c 'echo lost >m/f; exit 1'; cat m/f
            "$OVERLAY_RUN" -- sh -ec 'echo 3 >>m/f; mv g m/g; ! rmdir m; ! mv m n'; cat m/f m/g; ls -A . m"#;
        let outcome = scratch.command("unshare").args(["-m", "sh", "-ec", script]).run().succeeds();
        assert_eq!(outcome.stdout, "1\n1\n3\n2\n.:\nm\n\nm:\nf\ng\n");
    }
}

#[test]
fn a_full_layer_bars_the_commit_even_if_the_builder_ignores_it() {
    if needs::root() {
        let scratch = Scratch::new();
        let script = r#"mkdir "$OVERLAY_RUN_STATE_DIR"; mount -t tmpfs -o size=1m none "$OVERLAY_RUN_STATE_DIR"
            exec "$OVERLAY_RUN" -- sh -c 'echo 1 >small; head -c 4M /dev/zero >big; rm big; true'"#;
        scratch.command("unshare").args(["-m", "sh", "-ec", script]).run().exits(125).says("No space left");
        assert_eq!(scratch.sh("ls"), "");
    }
}

#[test]
fn root_can_chown_and_a_step_can_drop_privileges() {
    if needs::root() {
        let scratch = Scratch::new();
        let script =
            "chown 7:8 f; mkdir -m 777 d; setpriv --reuid 9 --regid 9 --clear-groups sh -c 'touch d/g; ! touch h'";
        scratch.sh("echo 1 >f; chmod 4755 f");
        scratch.attempt(&[], script).succeeds();
        assert_eq!(scratch.sh("stat -c '%u:%g %a' f d/g"), "7:8 755\n9:9 644\n");
    }
}

#[test]
fn an_aborted_mount_bars_the_commit_even_if_the_builder_ignores_it() {
    if needs::root() {
        let scratch = Scratch::new();
        let body = r#"assert(write(creat("dirty", 0644), "x", 1) == 1); umount2(".", MNT_FORCE);"#;
        compile(&scratch, "abort", body);
        scratch.attempt(&[], "echo 1 >f; exec $OUT/abort").exits(125).says("stopped");
        assert_eq!(scratch.sh("ls"), "");
    }
}

#[test]
fn an_attribute_that_no_filesystem_would_take_is_refused_at_once() {
    each_user(|scratch| {
        compile(scratch, "set", r#"assert(setxattr("f", "odd.k", "v", 1, 0) == -1 && errno == EOPNOTSUPP);"#);
        scratch.attempt(&[], "touch f; $OUT/set").succeeds();
    });
}

/// A tree in which all but `e` let user 9 write, and their group only read.
fn with_access_lists() -> Scratch {
    let entries = [(0x01, 6, u32::MAX), (0x02, 6, 9), (0x04, 4, u32::MAX), (0x10, 6, u32::MAX), (0x20, 0, u32::MAX)];
    let entries = entries.into_iter().flat_map(|(tag, access, id)| [[tag, 0, access, 0], id.to_le_bytes()]);
    let list: Vec<u8> = [2, 0, 0, 0].into_iter().chain(entries.flatten()).collect();
    let scratch = Scratch::new();
    scratch.sh("for name in a b c d e; do echo 1 >$name; done");
    for name in ["a", "b", "c", "d"] {
        let flags = rustix::fs::XattrFlags::empty();
        rustix::fs::setxattr(scratch.tree.join(name), "system.posix_acl_access", &list, flags).unwrap();
    }
    scratch
}

#[test]
fn access_lists_survive_edits_and_follow_the_mode() {
    each_user(|_| {
        let (plain, tree) = (with_access_lists(), with_access_lists());
        let edits = "sed -i s/1/2/ a; echo 2 >>b; chmod 600 b; chmod 640 c; echo 2 >>c; cp -a d $OUT/copy";
        // The kernel passes access lists to a server only in the first user namespace.
        let copies = if is_root() { "cp -a a copy; cp -p c other; cp -p e d" } else { ":" };
        let script = format!("{edits}; {copies}; stat -c '%n %a' *");
        assert_eq!(tree.attempt(&[], &script).succeeds().stdout, plain.sh(&script));
        tree.snapshot().assert_same(&plain.snapshot());
    });
}

#[test]
fn reading_through_the_mount_leaves_access_times_alone() {
    each_user(|scratch| {
        scratch.sh("mkdir d; echo 1 >d/f; touch -d @5 d/f d");
        scratch.attempt(&[], "cat d/*; exit 1").exits(1);
        assert_eq!(scratch.sh("stat -c %X d d/f"), "5\n5\n");
    });
}

#[test]
fn a_copy_up_past_the_file_size_limit_is_an_error_and_not_a_death() {
    each_user(|scratch| {
        scratch.sh("seq 200000 >f");
        let script = r#"ulimit -f 100; exec "$OVERLAY_RUN" -- sh -c 'printf x | dd of=f conv=notrunc; true'"#;
        scratch.command("sh").args(["-ec", script]).run().exits(125).says("File too large");
    });
}

#[test]
fn links_and_renames_do_not_cross_the_mount() {
    each_user(|scratch| {
        scratch.sh("echo 1 >f; echo 1 >$OUT/store");
        scratch.attempt(&[], "ln $OUT/store linked").exits(1).says("cross-device");
        scratch.attempt(&[], "ln f $OUT/linked").exits(1).says("cross-device");
    });
}

#[test]
fn a_lock_does_not_reach_across_the_mount() {
    let scratch = Scratch::new();
    scratch.sh("touch lock");
    scratch
        .attempt_with_outside(&[], "exec 9<lock; flock 9; ! flock -n lock true; pause", "flock -n lock true")
        .succeeds();
}

#[test]
fn without_root_every_file_shows_as_the_callers() {
    if !needs::root() || !needs::tool("unshare") || !needs::tool("setpriv") {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh("echo 1 | tee shared >theirs; chown 1234:100 shared theirs; chmod 664 shared; chmod 777 . ..; cp $OVERLAY_RUN $OUT/binary");
    let script = r#"mount -t tmpfs tmpfs "$TMPDIR"; mknod -m 666 "$TMPDIR/fuse" c 10 229; mount --bind "$TMPDIR/fuse" /dev/fuse
        as_nobody() { setpriv --reuid 65534 --regid 65534 --groups 100 "$OUT/binary" "$@"; }
        as_nobody -- sh -c 'stat -c %u:%g:%a shared theirs; echo 2 >>shared' || echo "the owner would change: $?"
        as_nobody commit --force"#;
    let seen = scratch.command("unshare").args(["--mount", "sh", "-ec", script]).run().succeeds().stdout;
    assert_eq!(seen, "65534:65534:664\n65534:65534:444\nthe owner would change: 122\n");
    assert_eq!(scratch.sh("stat -c %g:%a shared; cat shared"), "100:664\n1\n2\n");
}

#[test]
fn without_root_a_chmod_does_not_open_an_unreadable_file() {
    each_user(|scratch| {
        scratch.sh("echo 1 >f; chmod 0 f");
        let read = scratch.attempt(&[], "chmod 600 f; cat f");
        assert_eq!(read.status.success(), rustix::process::geteuid().is_root(), "{read}");
    });
}

#[test]
fn an_inherited_file_is_the_real_one() {
    assert_eq!(Scratch::new().sh("\"$OVERLAY_RUN\" -- sh -c 'echo early; false' >log || cat log"), "early\n");
}

#[test]
fn many_lookups_are_answered_while_a_writer_wants_their_directories() {
    each_user(|scratch| {
        scratch.sh("for d in $(seq 100); do mkdir $d; (cd $d; touch $(seq 40)); done; find . -type f >$OUT/files");
        // A writer in each directory wants the lock that a waiting lookup holds.
        let builder = "for d in $(seq 100); do touch $d/new; done & xargs stat -c %s <$OUT/files | grep -c 0; wait";
        assert_eq!(scratch.attempt(&[], builder).succeeds().stdout, "4000\n");
    });
}
