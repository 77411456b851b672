//! What a sandboxed attempt cannot see in the tree, and what cannot land from it.

use serde_json::json;

use crate::support::{Run, Scratch, each_user};

const SECRETS: &str = "git init -q; mkdir conf keys; echo SECRET | tee .env conf/db keys/k >real; echo plain >conf/app
    ln .env hard; ln keys/k conf/key; ln -s .env soft; ln -s real alias";
const HIDE: [&str; 9] = ["--sandbox", "--hide", ".env", "--hide", "conf/db", "--hide", "keys/", "--hide", "alias"];

#[test]
fn a_hidden_file_cannot_be_read_under_any_name_and_leaves_no_placeholder() {
    each_user(|scratch| {
        scratch.sh(SECRETS);
        let read = "cat .env hard soft alias real conf/db conf/key keys/k conf/../.env 2>/dev/null | wc -l";
        assert_eq!(scratch.attempt(&["--sandbox"], read).succeeds().stdout, "9\n");
        let seen = scratch.attempt(&HIDE, &format!("{read}; git add -A; git ls-files")).succeeds();
        assert_eq!(seen.stdout, "0\nconf/app\nsoft\n");
    });
}

#[test]
fn a_hidden_file_cannot_be_replaced_moved_or_removed() {
    each_user(|scratch| {
        scratch.sh(SECRETS);
        let attacks = "echo x >.env; echo x >t; mv t .env; ln -s x conf/db; mkdir keys; mv conf c; rm -rf conf keys .env; git clean -fdxq; true";
        scratch.attempt(&HIDE, &format!("set +e; {attacks}")).succeeds();
        assert_eq!(scratch.sh("cat .env hard alias conf/db keys/k | grep -c SECRET; ls conf"), "5\ndb\nkey\n");
        scratch.attempt(&["--sandbox"], &format!("set +e; {attacks}")).succeeds();
        assert_eq!(scratch.sh("ls"), "");
    });
}

#[test]
fn a_sandboxed_attempt_stays_so_when_it_is_continued() {
    let scratch = Scratch::new();
    scratch.sh(SECRETS);
    scratch.attempt(&[&HIDE[..], &["--keep", "--name", "w"]].concat(), "touch f").succeeds();
    scratch.attempt(&["--name", "w"], "test ! -e .env; touch $OUT/escaped || true").succeeds();
    assert!(!scratch.out.join("escaped").exists());
}

#[test]
fn no_setuid_or_setgid_file_lands_even_from_a_kept_attempt() {
    each_user(|scratch| {
        let builder = "cp /bin/true new; chmod 4755 new; chmod 2755 old; mkdir d; chmod 2755 d";
        scratch.sh("echo 1 >old");
        scratch.attempt(&[], builder).succeeds();
        assert_eq!(scratch.sh("stat -c %a new old d; rm -r new d; chmod 0644 old"), "4755\n2755\n2755\n");
        scratch.attempt(&["--sandbox", "--keep"], builder).succeeds();
        scratch.overlay(&["commit", "--force"]).run().succeeds().says("the setuid or setgid bit of new");
        assert_eq!(scratch.sh("stat -c %a new old d"), "755\n755\n2755\n");
    });
}

#[test]
fn the_summary_points_out_what_runs_later_or_leads_away() {
    let scratch = Scratch::new();
    scratch.sh("git init -q; git config core.hooksPath tools/hooks; mkdir -p tools/hooks spare/workflows d; touch spare/workflows/ci.yml");
    let builder =
        "touch tools/hooks/pre-push d/.envrc plain; mv spare .github; mkdir .vscode; touch .vscode/tasks.json AGENTS.md
        ln -s /etc/passwd absolute; ln -s ../.. d/up; ln -s .git/config git; ln -s . dot; ln -s dot/.. sly
        ln -s ../plain d/near; ln -s $PWD/plain home";
    scratch.attempt(&["--sandbox", "--keep"], builder).succeeds().says("caution: ");
    let expected = json!([
        "new symlinks that lead out of the work tree: absolute -> /etc/passwd, d/up -> ../.., git -> .git/config, sly -> dot/..",
        "changes to what a shell runs on entering the directory: d/.envrc",
        "changes to what git runs as a hook: tools/hooks/pre-push",
        "changes to what CI runs: .github/workflows/ci.yml",
        "changes to what an editor or an agent acts on: .vscode/tasks.json, AGENTS.md",
    ]);
    assert_eq!([&scratch.report()["cautions"], &scratch.json(&["status", "--json"])["cautions"]], [&expected; 2]);
}

#[test]
fn a_continued_attempt_cannot_newly_hide_what_it_has_changed() {
    each_user(|scratch| {
        scratch.sh(SECRETS);
        for (earlier, hide) in [
            ("echo more >>conf/db", "conf/db"),
            ("echo more >>conf/db", "conf"),
            ("mv conf/db moved", "conf/db"),
            ("mv conf moved", "conf/db"),
            ("mv conf moved", "moved/db"),
            ("echo SECRET >new", "new"),
        ] {
            scratch.attempt(&["--keep", "--name=w"], earlier).succeeds();
            let refused = scratch.attempt(&["--name=w", "--sandbox", "--hide", hide], "echo ran").exits(2);
            assert_eq!(refused.says("has changed it").stdout, "", "{earlier}");
            scratch.attempt(&["--name=w", "--keep", "--sandbox", "--hide=keys"], "test ! -e keys").succeeds();
            scratch.overlay(&["discard", "w"]).run().succeeds();
        }
    });
}

#[test]
fn a_trees_profile_hides_from_its_top_and_a_path_that_hides_nothing_is_noted() {
    each_user(|scratch| {
        scratch.sh(SECRETS);
        scratch.sh(r#"printf '[profile.p]\nsandbox = true\nhide = ".env"\n' >.overlay-run.toml"#);
        let read = |options| scratch.sh(&format!(r#"cd conf; "$OVERLAY_RUN" {options} -- cat ../.env || echo hidden"#));
        assert_eq!([read("-p p"), read("--sandbox")], ["hidden\n", "SECRET\n"]);
        scratch.attempt(&["--sandbox", "--hide=*.pem"], "true").succeeds().says("nothing to hide at");
    });
}

#[test]
fn a_merge_gives_no_setuid_bit_to_what_a_sandboxed_step_wrote() {
    each_user(|scratch| {
        for (options, mode) in [(&["--keep"][..], "4755\n"), (&["--keep", "--sandbox"], "755\n")] {
            scratch.sh("echo 1 >f; chmod 0755 f");
            scratch.attempt(options, "echo 2 >>f").succeeds();
            scratch.sh("chmod 4755 f");
            scratch.overlay(&["commit", "--merge"]).run().succeeds();
            assert_eq!(scratch.sh("cat f; stat -c %a f"), format!("1\n2\n{mode}"));
        }
    });
}

#[test]
fn no_pointer_to_another_repository_lands() {
    each_user(|scratch| {
        scratch.sh("git init -q $OUT/other; git init -q; git commit -q --allow-empty -m base; mkdir sub");
        let (before, options) = (scratch.snapshot(), ["--sandbox", "--env=OUT", "--name=w"]);
        for builder in [
            "echo gitdir: $OUT/other/.git >sub/.git",
            "echo gitdir: ../../out/other/.git >sub/.git",
            "ln -s $OUT/other/.git sub/.git",
            "ln -s $OUT/other/.git .git/way; echo gitdir: ../.git/way >sub/.git",
            "mv .git old; echo gitdir: $OUT/other/.git >.git",
        ] {
            scratch.attempt(&options, builder).exits(125).says("may lead to another repository");
            scratch.overlay(&["commit", "w"]).run().exits(125).says("--allow-git-config");
            scratch.snapshot().assert_same(&before);
            scratch.overlay(&["discard", "w"]).run().succeeds();
        }
        scratch.attempt(&options, "git worktree add -q linked; mkdir cache; : >cache/.git").succeeds();
        let builder = "echo gitdir: $OUT/other/.git >sub/.git";
        scratch.attempt(&[&options[..], &["--allow-git-config"]].concat(), builder).succeeds();
        assert_eq!(scratch.sh("ls */.git"), "cache/.git\nlinked/.git\nsub/.git\n");
    });
}
