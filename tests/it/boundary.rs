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
