//! What a commit displaces: directories that processes stand in, attributes, and files on awkward filesystems.

use crate::support::hosts::keep_mounts_private;
use crate::support::{Run, Scratch, each_user, needs};

const REPOSITORY: &str = "git init -q; echo 1 >f; git add f; git commit -qm base";

#[test]
fn a_shell_stays_in_a_directory_however_it_was_made_again() {
    each_user(|scratch| {
        scratch.sh(REPOSITORY);
        for remake in [
            "git stash -uq; git stash pop >&2; echo 2 >a/b/f",
            "mkdir -p new/b; echo 2 >new/b/f; mv a old; mv new a; rm -r old",
            "cp -a a copy; rm -r a; mv copy a; echo 2 >a/b/f",
        ] {
            let seen = scratch.sh(&format!(
                r#"rm -rf a; mkdir -p a/b; echo 1 >a/b/f; cd a/b
                "$OVERLAY_RUN" -- sh -ec 'cd "$TREE"; {remake}'; echo mine >draft; cat f "$TREE/a/b/draft"
                "$OVERLAY_RUN" undo; echo again >draft; cat f "$TREE/a/b/draft""#
            ));
            assert_eq!(seen, "2\nmine\n1\nagain\n", "{remake}");
        }
    });
}

#[test]
fn a_write_into_a_directory_that_a_commit_or_an_undo_removed_fails() {
    each_user(|scratch| {
        let seen = scratch.sh(r#"mkdir -p a/b; echo 1 >a/b/f; cd a/b
            (cd "$TREE"; "$OVERLAY_RUN" -- sh -c 'rm -r a; echo file >a'); touch draft || echo refused
            cd "$TREE"; "$OVERLAY_RUN" undo; cd a/b; cat f
            (cd "$TREE"; "$OVERLAY_RUN" undo); touch draft || echo refused"#);
        assert_eq!(seen, "refused\n1\nrefused\n");
    });
}

#[test]
fn an_attribute_set_outside_is_a_conflict_whatever_would_drop_it() {
    if !needs::tool("setfattr") {
        return;
    }
    each_user(|scratch| {
        for (script, path) in [
            ("sed -i s/1/2/ d/f", "d/f"),
            ("mv d/f g; echo 2 >>g", "d/f"),
            ("setfattr -n user.other -v x d/f", "d/f"),
            ("rm -r d; mkdir d; echo 2 >d/f", "d"),
        ] {
            scratch.sh("rm -rf d; mkdir d; echo 1 >d/f");
            scratch.attempt(&["-k", "--name", "a"], script).succeeds();
            scratch.sh(&format!("setfattr -n user.note -v mine {path}"));
            let refused = scratch.overlay(&["commit", "a"]).run().says(&format!("{path} also changed"));
            assert!(!refused.status.success());
            scratch.sh(r#""$OVERLAY_RUN" commit --force a; "$OVERLAY_RUN" undo"#);
            assert_eq!(scratch.sh(&format!("getfattr --only-values -n user.note {path}")), "mine", "{script}");
        }
    });
}

#[test]
fn a_merge_carries_over_a_user_attribute_that_was_set_outside() {
    if !needs::tool("setfattr") {
        return;
    }
    each_user(|scratch| {
        for (script, merged) in [("echo 6 >>f", "x23456mine"), ("setfattr -n user.other -v x f", "x2345mine")] {
            scratch.sh("rm -f f; seq 5 >f");
            let outside = "sed -i s/1/x/ f; setfattr -n user.note -v mine f";
            scratch.attempt_with_outside(&["-k", "--name", "a"], &format!("{script}; pause"), outside).succeeds();
            scratch.overlay(&["commit", "--merge", "a"]).run().succeeds();
            assert_eq!(scratch.sh(r"tr -d '\n' <f; getfattr --only-values -n user.note f"), merged);
        }
    });
}

#[test]
fn a_merge_conflicts_where_the_two_sides_grant_different_rights() {
    if !(needs::root() && needs::tool("setfattr")) {
        return;
    }
    let grant = "setfattr -n security.capability -v 0x0100000200200000000000000000000000000000 f";
    for (inside, outside) in [("true", "chown 7 f"), ("chown 7 f", "true"), ("true", grant)] {
        let scratch = Scratch::new();
        scratch.sh("seq 5 >f");
        scratch.attempt(&["-k", "--name", "a"], &format!("echo 6 >>f; {inside}")).succeeds();
        scratch.sh(&format!("sed -i s/1/x/ f; {outside}"));
        scratch.overlay(&["commit", "--merge", "a"]).run().says("f also changed");
        assert_eq!(scratch.sh(r#""$OVERLAY_RUN" commit --merge --force a; tr -d '\n' <f"#), "x23456");
    }
}

#[test]
fn a_git_commit_lands_in_a_repository_whose_logs_another_member_of_the_group_made() {
    if !(needs::root() && needs::tool("setpriv")) {
        return;
    }
    // Committing needs no mount, so only that part runs as the second member.
    let seen = Scratch::new().sh(r#"umask 002; chgrp 500 .; chmod 2775 .; git init -q --shared=group
        echo 1 >f; git add f; git commit -qm base
        "$OVERLAY_RUN" -k --name a -- sh -ec 'echo 2 >g; git add g; git commit -qm next'
        cp "$OVERLAY_RUN" "$OUT/run"; chmod a+rx .. "$OUT"; chown -R 502 "$HOME" "$OVERLAY_RUN_STATE_DIR"; chown 502 . .git
        setpriv --reuid 502 --regid 502 --groups 500 "$OUT/run" commit a
        wc -l <.git/logs/HEAD; stat -c %u:%g:%a .git/logs/HEAD"#);
    assert_eq!(seen, "2\n502:500:664\n");
}

#[test]
fn undo_tells_the_commits_own_attributes_from_later_ones() {
    if !needs::tool("setfattr") {
        return;
    }
    each_user(|scratch| {
        scratch.sh("echo 1 >f");
        scratch.attempt(&["--name", "first"], "echo 2 >f; setfattr -n user.ours -v x f").succeeds();
        scratch.attempt(&[], "echo 3 >f").succeeds();
        scratch.sh(r#""$OVERLAY_RUN" undo; setfattr -n user.note -v mine f"#);
        scratch.overlay(&["undo", "first"]).run().says("f also changed");
        scratch.sh(r#"setfattr -x user.note f; "$OVERLAY_RUN" undo first"#);
        assert_eq!(scratch.sh("cat f; getfattr -d f"), "1\n");
    });
}

#[test]
fn a_record_that_says_nothing_of_attributes_is_undone_without_a_false_conflict() {
    if needs::tool("setfattr") {
        let scratch = Scratch::new();
        scratch.sh("echo 1 >f; setfattr -n user.note -v old f");
        scratch.attempt(&[], "seq 99999 >new; mv new f").succeeds();
        // Earlier releases wrote no such file.
        scratch.sh(r#"rm "$OVERLAY_RUN_STATE_DIR"/*/commits/1/attributes; "$OVERLAY_RUN" undo"#);
        assert_eq!(scratch.sh("cat f; getfattr --only-values -n user.note f"), "1\nold");
    }
}

#[test]
fn an_owner_set_outside_is_a_conflict() {
    if needs::root() {
        let scratch = Scratch::new();
        scratch.sh("echo 1 >f");
        scratch.attempt_with_outside(&[], "echo 2 >>f; pause", "chown 7:8 f").says("f also changed");
        assert_eq!(scratch.sh("stat -c %u:%g f"), "7:8\n");
    }
}

#[test]
fn inode_flags_survive_edits_renames_and_undo() {
    each_user(|scratch| {
        let set =
            scratch.command("sh").args(["-ec", "mkdir d; seq 99999 | tee a b c >d/f; chattr +dA a b d d/f"]).run();
        if !needs::that(set.status.success(), "`chattr`, on a filesystem with inode flags") {
            return;
        }
        let flagged = || scratch.sh("lsattr -d * d/f 2>/dev/null | sed -n 's/^[^ ]*dA[^ ]* //p'");
        let script = "sed -i s/1/2/ a; mv b moved; echo >>moved; echo >>c; rm -r d; pause";
        scratch.attempt_with_outside(&[], script, "chattr +dA c").succeeds();
        assert_eq!(flagged(), "a\nc\nmoved\n");
        scratch.overlay(&["undo"]).run().succeeds();
        assert_eq!(flagged(), "a\nb\nc\nd\nd/f\n");
    });
}

#[test]
fn hard_linked_files_from_an_image_are_edited_moved_removed_and_restored() {
    if !needs::root() {
        return;
    }
    keep_mounts_private();
    let seen = Scratch::new().sh(r#"cd "$OUT"; mkdir -p image/t/d upper work top
        (cd image/t; printf 'old\0' >a; for name in b c d/e; do ln a $name; done)
        mount -t overlay o -o lowerdir=image,upperdir=upper,workdir=work top; trap 'umount -l "$OUT/top"' EXIT; cd top/t
        "$OVERLAY_RUN" -- sh -ec 'printf new >>a; mv b moved; rm -r d'; echo * $(cat a c moved | tr '\0' -)
        "$OVERLAY_RUN" undo; echo * $(cat a b c d/e | tr '\0' -)"#);
    assert_eq!(seen, "a c moved old-newold-old-\na b c d old-old-old-old-\n");
}

/// Runs `script` in an ext4 image that was made with `options`, if this host can mount one.
fn on_ext4(options: &str, script: &str) -> Option<String> {
    if !(needs::root() && needs::tool("mkfs.ext4")) {
        return None;
    }
    keep_mounts_private();
    let scratch = Scratch::new();
    let mount = format!(r#"cd "$OUT"; mkdir m; mkfs.ext4 -q {options} image 16M >&2; mount -o loop image m"#);
    needs::that(scratch.command("sh").args(["-ec", &mount]).run().status.success(), "a loop device").then(|| {
        scratch.sh(&format!(
            r#"trap 'umount -l "$OUT/m"' EXIT; cd "$OUT/m"; export OVERLAY_RUN_STATE_DIR="$PWD/state"; mkdir t
            {script}"#
        ))
    })
}

#[test]
fn changes_land_in_and_move_into_an_encrypted_directory_on_the_state_directorys_mount() {
    if !needs::tool("e4crypt") {
        return;
    }
    let script = r#"cd t; mkdir secret d; echo plain >d/f
        e4crypt new_session >&2; echo phrase | e4crypt add_key -S 0x01 secret >&2; echo 1 >secret/f
        lsattr -d secret | cut -d" " -f1 | grep -c E
        "$OVERLAY_RUN" -- sh -ec "echo 2 >secret/f; mv d secret/d; echo new >g"; cat secret/f secret/d/f g
        "$OVERLAY_RUN" undo; cat secret/f d/f; ls -A secret"#;
    if let Some(seen) = on_ext4("-O encrypt -b 4096", script) {
        assert_eq!(seen, "1\n2\nplain\nnew\n1\nplain\nf\n");
    }
}

#[test]
fn with_times_in_whole_seconds_a_quick_edit_conflicts_and_undo_works() {
    let script = r#"cd t; echo 1 >f; echo 1 >g
        "$OVERLAY_RUN" -k --name a -- sh -c 'echo 2 >f'; echo 3 >f; "$OVERLAY_RUN" commit a || cat f
        "$OVERLAY_RUN" -- sh -c 'touch -d @5.5 g; mv g h'; "$OVERLAY_RUN" undo; ls"#;
    if let Some(seen) = on_ext4("-I 128", script) {
        assert_eq!(seen, "3\nf\ng\n");
    }
}
