//! Random operations over a populated tree give, in a mount and after a commit, what they give in a plain directory.

use proptest::collection::vec;

use crate::player::{self, assert_same_lines, op, populated, runner, seen, set_times};
use crate::support::each_user;

#[test]
fn random_operations_match_a_plain_directory_inside_after_rollback_and_after_commit() {
    each_user(|_| {
        let result = runner(40).run(&vec(op(), 1..60), |ops| {
            let (plain, tree) = (populated(), populated());
            plain.sh(&player::command(&plain, "ops", &ops));
            let (play, before) = (player::command(&tree, "ops", &ops), tree.exact_snapshot());

            tree.attempt(&["-q"], &format!("{play}; exit 7")).exits(7);
            assert_same_lines(&seen(&tree, "ops"), &seen(&plain, "ops"));
            tree.exact_snapshot().assert_same(&before);

            tree.attempt(&["-q"], &play).succeeds();
            tree.snapshot().assert_same(&plain.snapshot());
            assert_eq!(set_times(&tree.tree), set_times(&plain.tree));
            Ok(())
        });
        result.unwrap();
    });
}
