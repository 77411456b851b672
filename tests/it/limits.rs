//! `--max-size` and `--max-files`: the writer gets ENOSPC, and the attempt is rejected whatever it makes of that.

use crate::support::{Run, Scratch, each_user};

#[track_caller]
fn assert_only_the_limit_stops(scratch: &Scratch, limit: &[&str], builder: &str) {
    let before = scratch.exact_snapshot();
    scratch.attempt(&["--dry-run"], builder).succeeds();
    scratch
        .attempt(&[limit, &["--keep"]].concat(), &format!("({builder}) || true"))
        .exits(121)
        .says("No space left")
        .says(limit[0]);
    assert_eq!([&scratch.report()["outcome"], &scratch.report()["reason"]], ["kept", "limit"], "{builder}");
    scratch.exact_snapshot().assert_same(&before);
}

#[test]
fn every_way_of_taking_space_meets_the_size_limit() {
    each_user(|scratch| {
        scratch.sh("head -c 2000000 /dev/urandom >big");
        let builders = [
            "head -c 2000000 /dev/zero >f",
            "for n in $(seq 20); do head -c 100000 /dev/zero >$n || exit; done",
            "cp big copy",
            "echo x | cat >>big",
            "ln big link",
            "fallocate -l 2M f",
            "touch f; fallocate -n -l 2M f",
            "truncate -s 2M f",
            "for n in $(seq 300); do ln -s $(printf %04000d 1) $n || exit; done",
        ];
        for builder in builders {
            assert_only_the_limit_stops(scratch, &["--max-size", "1M"], builder);
        }
    });
}

#[test]
fn the_limits_hold_in_the_sandbox() {
    each_user(|scratch| {
        assert_only_the_limit_stops(scratch, &["--max-size", "1M", "--sandbox"], "head -c 2000000 /dev/zero >f");
        assert_only_the_limit_stops(scratch, &["--max-files", "10", "--sandbox"], "touch $(seq 11)");
    });
}

#[test]
fn a_writer_that_would_never_stop_hears_of_the_limit() {
    each_user(|scratch| {
        scratch.attempt(&["--max-size", "1M"], "yes >f || rm f").exits(121).says("No space left");
    });
}

#[test]
fn every_way_of_making_names_meets_the_file_limit() {
    each_user(|scratch| {
        scratch.sh("mkdir old; cd old; for n in $(seq 11); do echo 1 >$n; done");
        for make in ["touch $n", "mkdir $n", "ln -s x $n", "mkfifo $n", "ln old/1 $n", "truncate -s 1 old/$n"] {
            assert_only_the_limit_stops(
                scratch,
                &["--max-files", "10"],
                &format!("for n in $(seq 11); do {make} || exit; done"),
            );
        }
    });
}

#[test]
fn what_was_removed_overwritten_or_rolled_back_no_longer_counts() {
    let scratch = Scratch::new();
    scratch.sh("mkdir old; seq 500000 >old/big; for n in $(seq 20); do seq 99 >old/$n; done");
    let builder = "for n in $(seq 9); do head -c 900000 /dev/zero >f; touch a b; rm a b; done
        mv old new; chmod 600 new/big; rm new/?; touch a b; test $OVERLAY_RUN_TRY = 3";
    scratch.attempt(&["--max-size", "1M", "--max-files", "3", "--retries", "2"], builder).succeeds();
    assert_eq!(scratch.sh("ls"), "a\nb\nf\nnew\n");
}

#[test]
fn saved_bases_count() {
    let scratch = Scratch::new();
    scratch.sh("for n in 1 2 3; do seq 80000 >$n; done");
    scratch.attempt(&["--max-size", "1M"], "truncate -s 0 1 2 3").exits(121).says("--max-size");
    scratch.attempt(&["--max-size", "1M"], "truncate -s 0 1 2").succeeds();
}

#[test]
fn a_continued_attempt_counts_what_it_kept_and_keeps_it_when_rejected() {
    let scratch = Scratch::new();
    scratch.attempt(&["--keep", "--name", "w"], "head -c 700000 /dev/zero >a").succeeds();
    scratch.attempt(&["--name", "w", "--max-size", "1M"], "cp a b").exits(121);
    scratch.attempt(&["--name", "w", "--max-files", "1"], "touch b").exits(121);
    scratch.attempt(&["--name", "w", "--max-size", "1M"], "echo >>a").succeeds();
    assert_eq!(scratch.sh("wc -c *"), "700001 a\n");
}

#[test]
fn versions_that_only_earlier_runs_hold_count_and_shared_bytes_count_once() {
    let scratch = Scratch::new();
    let run = |name, builder| scratch.attempt(&["--keep", "--name", name, "--max-size", "1M"], builder);
    for (name, builder) in [
        ("large", "head -c 400000 /dev/urandom >f"),
        ("small", "for f in a b c d; do head -c 100000 /dev/urandom >$f; done"),
    ] {
        run(name, builder).succeeds();
        run(name, builder).succeeds();
        run(name, builder).exits(121);
        scratch.overlay(&["rollback", name, "--to", "1"]).run().succeeds();
        run(name, builder).succeeds();
    }
    run("log", "head -c 700000 /dev/urandom >log").succeeds();
    (0..3).for_each(|_| _ = run("log", "echo line >>log").succeeds());
}
