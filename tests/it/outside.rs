//! Outside edits that reach the kernel's caches late, or that no watch or version tells of.

use crate::filesystem::{UNTIL, compile};
use crate::support::each_user;

#[test]
fn a_rename_moves_the_version_that_the_tree_has_now() {
    each_user(|scratch| {
        // No watch hears of an edit through a link that lies outside the tree.
        scratch.sh("echo old >f; ln f $OUT/link");
        let script = "sleep 0.05; test -f f; pause; mv f g; cat g";
        assert_eq!(scratch.attempt_with_outside(&[], script, "echo newer >$OUT/link").succeeds().stdout, "newer\n");
        assert_eq!(scratch.sh("ls; cat g"), "g\nnewer\n");
    });
}

#[test]
fn creating_a_file_that_has_just_appeared_outside_opens_it() {
    each_user(|scratch| {
        // The inner attempt's tree is a mount, which cannot be watched, so the absence stays cached for a while.
        let script = r#"mkfifo $OUT/looked $OUT/made
            (read -r _ <$OUT/looked; echo outside >f; echo >$OUT/made) &
            "$OVERLAY_RUN" -- sh -ec 'test ! -e f; echo >$OUT/looked; read -r _ <$OUT/made; echo inside >>f'"#;
        scratch.attempt(&[], script).succeeds();
        assert_eq!(scratch.read("f"), "outside\ninside\n");
    });
}

#[test]
fn a_file_that_was_read_while_empty_conflicts_unless_its_new_bytes_were_read() {
    each_user(|scratch| {
        for (source, status, left) in [("/dev/null", 122, "outside\n"), ("f", 0, "outside\nmine\n")] {
            scratch.sh(": >f");
            let script =
                format!("{UNTIL}; cat f; pause; until_true 'test -s f'; cat {source} >g; echo mine >>g; mv g f");
            scratch.attempt_with_outside(&[], &script, "echo outside >f").exits(status);
            assert_eq!(scratch.read("f"), left);
        }
    });
}

#[test]
fn writes_through_a_mapping_show_once_the_writer_has_closed_the_file() {
    each_user(|scratch| {
        // Only the first write to a page moves the mtime.
        let body = r#"char *map = mmap(0, 2, PROT_WRITE, MAP_SHARED, open("f", O_RDWR), 0), byte; map[0] = 'b';
            if (!fork()) { munmap(map, 2); close(3); execl("/bin/sh", "sh", "-c", argv[1], NULL); }
            assert(read(open(argv[2], O_RDONLY), &byte, 1) == 1); map[0] = 'c'; munmap(map, 2); close(3);
            int status; wait(&status); assert(status == 0);"#;
        compile(scratch, "mapper", body);
        scratch.sh("echo a >f; mkfifo $OUT/read");
        let inside = format!("{UNTIL}; sleep 0.05; grep -q b f; echo >$OUT/read; until_true 'grep -q c f'");
        std::fs::write(scratch.out.join("inside"), inside).unwrap();
        scratch.sh(r#"$OUT/mapper '"$OVERLAY_RUN" -- sh -e $OUT/inside' $OUT/read"#);
    });
}

#[test]
fn a_retry_sees_an_edit_that_came_before_any_watch() {
    each_user(|scratch| {
        let script = r#"echo 1 >f; mkfifo $OUT/read $OUT/edited
            (read -r _ <$OUT/read; echo outside >>f; echo >$OUT/edited) &
            "$OVERLAY_RUN" --retries 1 -- sh -ec 'if [ $OVERLAY_RUN_TRY = 2 ]; then echo inside >>f; exit; fi
                read -r _ <f; echo >$OUT/read; read -r _ <$OUT/edited; exit 1'; cat f"#;
        assert_eq!(scratch.sh(script), "1\noutside\ninside\n");
    });
}

#[test]
fn a_symlink_is_based_on_the_target_that_was_read() {
    each_user(|scratch| {
        scratch.sh("ln -s old link");
        let script = format!(
            r#"{UNTIL}; old=$(readlink link); pause; until_true 'test "$(readlink link)" = new'; ln -sfn $old.x link"#
        );
        scratch.attempt_with_outside(&[], &script, "ln -sfn new link").exits(122);
        assert_eq!(scratch.sh("readlink link"), "new\n");
    });
}
