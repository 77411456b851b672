//! `commit --patch`: choosing hunks on a terminal, and through the library.

use std::fs;

use overlay_run::{AttemptOptions, CommitOptions, Ending, Outcome, Step, Tree, TreeOptions};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::review::{keep, names, verb};
use crate::support::{Scratch, each_user};
use crate::terminal::Session;

/// Types `keys` at `overlay-run WORDS`, and returns its status.
#[track_caller]
fn answer(scratch: &Scratch, words: &str, keys: &str) -> String {
    let mut session = Session::start(scratch, &format!("$OVERLAY_RUN {words}; echo $?"), "");
    session.press(keys);
    session.output()
}

#[test]
fn hunks_are_chosen_on_a_terminal_and_the_rest_lands_later() {
    each_user(|scratch| {
        scratch.sh("git init -q; seq 9 >f; seq 3 >g; mkdir old; touch old/x; echo build >.gitignore; git add .; git commit -qm base");
        keep(
            scratch,
            "mkdir build; touch build/1 build/2 new; sed -i '2s/$/a/; 4s/$/b/; 8d' f; sed -i '1d; 3d' g; rm -r old",
        );
        let before = scratch.exact_snapshot();
        verb(scratch, "commit --patch").exits(2).says("needs a terminal");
        assert_eq!(["y\ny\n\x04", "q\n"].map(|keys| answer(scratch, "commit --patch", keys)), ["0\n"; 2]);
        assert_eq!(answer(scratch, "commit --patch --verify 'grep -q 4b f' -- f", "y\nd\n"), "121\n");
        assert_eq!(scratch.exact_snapshot(), before);

        // build/, three hunks of f, two of g, new, old/x.
        let keys = "n\nwhat\nn\nk\ny\nn\ny\nd\nn\ny\n";
        assert_eq!(answer(scratch, "commit --patch --verify '! grep 4b f' --git-commit part", keys), "0\n");
        assert_eq!(scratch.sh("git show HEAD:f | xargs; git status --porcelain; ls"), "1 2a 3 4 5 6 7 9\nf\ng\n");
        assert_eq!(names(scratch, ""), "build/1 build/2 f g new");
        assert_eq!(scratch.attempt(&["--name=a"], "xargs <f").succeeds().stdout, "1 2a 3 4b 5 6 7 9\n");
        assert_eq!(scratch.sh("cat f g | xargs; ls build"), "1 2a 3 4b 5 6 7 9 2\n1\n2\n");
    });
}

#[test]
fn hunks_merge_with_an_outside_edit_and_the_rest_has_no_conflict() {
    each_user(|scratch| {
        scratch.sh("seq 9 >f");
        keep(scratch, "sed -i '1s/$/a/; 5s/$/b/' f");
        scratch.sh("sed -i '9s/$/c/' f");
        assert_eq!(answer(scratch, "commit --patch", "n\ny\n"), "122\n");
        assert_eq!(answer(scratch, "commit --patch --merge", "n\ny\n"), "0\n");
        assert_eq!(
            scratch.sh("xargs <f; $OVERLAY_RUN commit; xargs <f"),
            "1 2 3 4 5b 6 7 8 9c\n1a 2 3 4 5b 6 7 8 9c\n"
        );
    });
}

#[test]
fn a_repository_is_removed_and_a_mode_changed_only_when_that_was_shown() {
    each_user(|scratch| {
        scratch.sh("echo 1 >f; git init -q sub; touch sub/x; git init -q $OUT/lib");
        let script = "chmod 755 f; echo 2 >>f; rm -rf sub ../out/lib/.git";
        scratch.attempt(&["--keep", "--cover=../out/lib"], script).succeeds();
        let mut session = Session::start(scratch, "$OVERLAY_RUN commit --patch; echo $?", "");
        session.press_when_shown("new mode 100755", "y\ny\nn\nn\n");
        assert_eq!(session.output(), "0\n");
        assert_eq!(scratch.sh("xargs <f; ls -A sub; ls -A $OUT/lib"), "1 2\n.git\n.git\n");
    });
}

#[test]
fn ask_offers_hunks_too() {
    each_user(|scratch| {
        scratch.sh("seq 5 >f");
        // What is typed before the question is thrown away, so wait for it on the terminal.
        let script = r#"$OVERLAY_RUN --on-success ask -- sed -i '1d; 5d' f; echo $?"#;
        let mut session = Session::start(scratch, script, "");
        session.press_when_shown("[p]ick hunks", "p\ny\nn\n");
        assert_eq!(session.output(), "0\n");
        assert_eq!(scratch.sh("xargs <f; $OVERLAY_RUN commit; xargs <f"), "2 3 4 5\n2 3 4\n");
    });
}

/// Few kinds of line, so that texts have much in common. One is not UTF-8.
fn texts() -> impl Strategy<Value = Vec<u8>> {
    let line = prop::sample::select(vec![&b"a\n"[..], b"b\n", b"c\n", b"a\r\n", b"b\r\n", b"\n", b"\xff\r\r\n"]);
    let end = prop::sample::select(vec![&b""[..], b"", b"a", b"b\r"]);
    (prop::collection::vec(line, 0..12), end).prop_map(|(lines, end)| [&lines.concat(), end].concat())
}

#[test]
fn landing_any_hunks_and_then_the_rest_equals_landing_it_all() {
    let config = Config { cases: 12, rng_seed: RngSeed::Fixed(18), failure_persistence: None, ..Config::default() };
    let cases = (prop::collection::vec((texts(), texts()), 8), prop::collection::vec(any::<u64>(), 2));
    let result = TestRunner::new(config).run(&cases, |(files, rounds)| {
        let (scratch, mut options) = (Scratch::new(), TreeOptions::default());
        for (number, (old, new)) in files.iter().enumerate() {
            fs::write(scratch.tree.join(number.to_string()), old).unwrap();
            fs::write(scratch.out.join(number.to_string()), new).unwrap();
        }
        options.state_dir = Some(scratch.state.clone());
        let (tree, mut which) = (Tree::find(&scratch.tree, &options).unwrap(), AttemptOptions::default());
        which.name = Some("a".into());
        let mut attempt = tree.begin(&which).unwrap();
        attempt.run(Step::shell("builder", "cp ../out/[0-9] .")).unwrap();
        let size = |number: &str| fs::read(scratch.tree.join(number)).unwrap().len() as i64;
        for bits in rounds {
            let mut how = CommitOptions::default();
            let mut choices = attempt.choices(&how).unwrap();
            let mut sizes = Vec::from_iter((0..files.len()).map(|number| size(&number.to_string())));
            // The last stays, so that there is a rest. Each hunk that lands changes the size by what it shows.
            for (index, choice) in choices.iter_mut().rev().enumerate().filter(|(index, _)| *index > 0) {
                choice.is_chosen = bits >> (index % 64) & 1 == 1;
                let number: usize = choice.path.to_str().unwrap().parse().unwrap();
                sizes[number] += growth(choice.hunk.as_ref().unwrap()) * i64::from(choice.is_chosen);
            }
            how.choices = Some(choices);
            prop_assert_eq!(attempt.end(Ending::Commit(how)).outcome, Outcome::Committed);
            prop_assert_eq!(Vec::from_iter((0..files.len()).map(|number| size(&number.to_string()))), sizes);
            attempt = tree.open(&which).unwrap();
        }
        attempt.commit().unwrap();
        for (number, (_, new)) in files.iter().enumerate() {
            prop_assert_eq!(&fs::read(scratch.tree.join(number.to_string())).unwrap(), new);
        }
        Ok(())
    });
    result.unwrap();
}

/// How many bytes a hunk adds to its file.
fn growth(hunk: &[u8]) -> i64 {
    let mut sign = 0;
    let of_line = |line: &[u8]| match line[0] {
        b'\\' => -sign,
        mark => {
            sign = i64::from(mark == b'+') - i64::from(mark == b'-');
            sign * (line.len() as i64 - 1)
        }
    };
    hunk.split_inclusive(|&byte| byte == b'\n').map(of_line).sum()
}
