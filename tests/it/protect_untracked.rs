//! `--protect-untracked`: a try that overwrites or deletes a file that git cannot bring back is rejected.

use crate::support::{Run, Scratch, each_user};

const TREE: &str = "git init -q; mkdir d target; echo 1 >f; echo 1 >d/f; printf 'target\\n.env\\n' >.gitignore
    git add .; git commit -qm base; for path in draft d/draft .env target/out; do echo mine >$path; done; ln -s f link
    git init -q inner; echo 1 >inner/f; git -C inner add f";

#[test]
fn every_way_of_losing_an_untracked_file_is_rejected_by_name() {
    let scratch = Scratch::new();
    scratch.sh(TREE);
    let before = scratch.exact_snapshot();
    for (builder, lost) in [
        ("echo more >>draft", "draft"),
        ("rm .env", ".env"),
        ("rm -r d", "d/draft"),
        ("mv f draft", "draft"),
        ("sed -i s/mine/its/ draft", "draft"),
        ("mv draft moved; echo its >moved", "draft"),
        ("mv d e; rm e/draft", "d/draft"),
        ("mv d e; mkdir d; echo its >d/draft", "d/draft"),
        ("rm draft; mkdir draft", "draft"),
        ("ln -sf d link", "link"),
        ("echo draft >>.gitignore; git add -f draft; git rm -qf draft", "draft"),
        ("rm -rf inner", "inner/.git"),
    ] {
        let message = format!("the untracked file {lost} was overwritten or deleted");
        scratch.attempt(&["--protect-untracked"], builder).exits(121).says(&message);
        assert_eq!(scratch.report()["reason"], "protected_path");
    }
    scratch.exact_snapshot().assert_same(&before);
}

#[test]
fn changes_that_lose_no_untracked_bytes_pass() {
    each_user(|scratch| {
        scratch.sh(TREE);
        let builder = "echo 2 >f; echo 2 >inner/f; rm -r target; echo new >new; mv draft moved; mv d e; rm e/f
            chmod 600 e/draft; echo mine >.env; chmod 600 .env; ln .env linked";
        scratch.attempt(&["--protect-untracked"], builder).succeeds();
        assert_eq!(scratch.sh("cat moved e/draft linked"), "mine\nmine\nmine\n");
    });
}

#[test]
fn without_git_every_file_is_protected_from_every_step_and_run() {
    let scratch = Scratch::new();
    scratch.sh("echo mine >draft");
    let fixed = ["--protect-untracked", "--verify", "test ! -e draft", "--fix", "rm draft"];
    scratch.attempt(&fixed, "true").exits(121).says("untracked file draft");
    scratch.attempt(&["--protect-untracked", "--verify", "rm draft"], "true").exits(121);
    scratch.attempt(&["--keep", "--name", "a"], "rm draft").succeeds();
    scratch.attempt(&["--protect-untracked", "--name", "a"], "true").exits(121);

    let learns = r#"if test $OVERLAY_RUN_TRY = 1; then rm draft; else cp "$OVERLAY_RUN_FAILURE_LOG" told; fi"#;
    scratch.attempt(&["--protect-untracked", "--retries", "1"], learns).succeeds();
    assert!(scratch.read("told").contains("untracked file draft"));
    let race = ["race", "--protect-untracked", "-j1", "--try", "rm draft", "--try", "touch won"];
    scratch.overlay(&race).run().succeeds();
    assert_eq!(scratch.sh("ls"), "draft\ntold\nwon\n");
}

#[test]
fn a_trees_profile_can_turn_it_on_but_not_off() {
    let scratch = Scratch::new();
    scratch.sh("echo mine >draft
        printf '[profile.on]\\nprotect-untracked = true\\n' >.overlay-run.toml");
    scratch.attempt(&["-p", "on"], "rm draft").exits(121);
    scratch.sh("sed -i s/true/false/ .overlay-run.toml");
    scratch.attempt(&["-p", "on"], "rm draft").exits(2).says("cannot switch `protect-untracked` off");
}
