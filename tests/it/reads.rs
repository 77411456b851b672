//! What a step has read: which reads are the base of a change, and what stays readable when the tree moves on.

use crate::filesystem::{UNTIL, compile};
use crate::support::{Run, each_user};

#[test]
fn a_discarded_read_is_no_base_but_reading_again_is() {
    each_user(|scratch| {
        for (again, status, left) in [(":", 0, "outside\nmine\n"), ("cat f", 122, "outside\n")] {
            for first in [["--retries", "1"], ["--score", "cat f; echo 0"]] {
                scratch.sh("echo old >f");
                let retry =
                    if first[0] == "--retries" { "test $OVERLAY_RUN_TRY = 2 || { cat f; exit 1; }" } else { ":" };
                let script =
                    format!("{UNTIL}; {retry}; {again}; pause; until_true 'test $(stat -c %s f) = 8'; echo mine >>f");
                scratch.attempt_with_outside(&first, &script, "echo outside >g; mv g f").exits(status);
                assert_eq!(scratch.read("f"), left);
            }
        }
    });
}

#[test]
fn a_rolled_back_fixer_takes_back_its_own_reads_and_not_the_builders() {
    each_user(|scratch| {
        for (builder, status) in [("true", 0), ("cat f", 122)] {
            scratch.sh("echo old >f");
            let second = format!("{UNTIL}; until_true 'test $(stat -c %s f) = 8'; echo fixed >>f");
            let options =
                ["--verify", "test $(stat -c %s f) -gt 8", "--fix", "cat f; pause; kill -9 $$", "--fix", &second];
            scratch.attempt_with_outside(&options, builder, "echo outside >f").exits(status);
        }
    });
}

#[test]
fn a_file_that_a_retry_brought_back_still_follows_the_tree() {
    each_user(|scratch| {
        scratch.sh("echo old >f");
        let script = "test $OVERLAY_RUN_TRY = 2 || { echo first >f; exit 1; }; pause; echo mine >>f";
        scratch.attempt_with_outside(&["--retries", "1"], script, "echo outside >f").succeeds();
        assert_eq!(scratch.read("f"), "outside\nmine\n");
    });
}

#[test]
fn a_mapped_file_keeps_its_bytes_when_it_is_removed_replaced_or_moved_outside() {
    each_user(|scratch| {
        let body = r#"char *map = mmap(0, 8 << 20, PROT_READ, MAP_PRIVATE, open("d/big", O_RDONLY), 0);
            assert(map[0] == 'y' && system("cat many/* >/dev/null; pause; ls d/big; :") == 0);
            for (int at = 0; at < 8 << 20; at += 4096) assert(map[at] == 'y');"#;
        compile(scratch, "mapper", body);
        scratch.sh("mkdir many; for n in $(seq 400); do echo $n >many/$n; done");
        for outside in ["rm -r d", "echo new >new; mv new d/big", "mv d/big $OUT/away"] {
            scratch.sh("mkdir -p d; yes | head -c 8388608 >d/big");
            scratch.attempt_with_outside(&[], "$OUT/mapper", outside).succeeds();
        }
    });
}

#[test]
fn a_file_that_is_open_and_unread_keeps_its_bytes_too() {
    each_user(|scratch| {
        scratch.sh("echo old >f");
        let outcome = scratch.attempt_with_outside(&[], "exec 3<f; pause; cat <&3", "echo new >g; mv g f");
        assert_eq!(outcome.succeeds().stdout, "old\n");
    });
}

#[test]
fn git_goes_on_reading_a_pack_that_gc_has_replaced() {
    each_user(|scratch| {
        scratch.sh("git init -q; for n in $(seq 99); do echo $n >$n; done; head -c 6000000 /dev/urandom >big
            git add .; git commit -qm one; git gc -q; echo 2 >1; git commit -qam two; mkfifo $OUT/ask");
        let script = format!(
            "{UNTIL}; git cat-file --batch <$OUT/ask >$OUT/got & exec 3>$OUT/ask
            echo HEAD:2 >&3; until_true 'test -s $OUT/got'; cat [0-9]* >/dev/null; pause
            echo HEAD:big >&3; exec 3>&-; wait $!; tail -c 6000001 $OUT/got | head -c 6000000 | cmp - big"
        );
        scratch.attempt_with_outside(&[], &script, "git gc -q --prune=now").succeeds();
    });
}

#[test]
fn holding_files_for_their_readers_leaves_descriptors_for_everything_else() {
    each_user(|scratch| {
        scratch.sh("for n in $(seq 300); do truncate -s 4M $n; done");
        let script = r#"ulimit -n 200; "$OVERLAY_RUN" -- sh -ec 'head -qc 1 * >/dev/null; echo 1 >new'"#;
        scratch.command("sh").args(["-ec", script]).run().succeeds();
        assert_eq!(scratch.read("new"), "1\n");
    });
}
