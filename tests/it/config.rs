//! Defaults and profiles, from the user's file and the tree's.

use std::fs;

use crate::support::{Outcome, Run, Scratch, each_user, needs};

fn user_file(scratch: &Scratch, text: impl AsRef<[u8]>) {
    let folder = scratch.home.join(".config/overlay-run");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("config.toml"), text).unwrap();
}

fn tree_file(scratch: &Scratch, text: impl AsRef<[u8]>) {
    fs::write(scratch.tree.join(".overlay-run.toml"), text).unwrap();
}

/// The outcome of a builder that passes.
#[track_caller]
fn outcome(scratch: &Scratch, options: &[&str]) -> String {
    scratch.attempt(options, "echo more >>made").succeeds();
    scratch.report()["outcome"].as_str().unwrap().into()
}

#[track_caller]
fn refused(scratch: &Scratch, options: &[&str]) -> Outcome {
    let outcome = scratch.attempt(options, r#": >"$OUT/ran""#).exits(2);
    assert!(!scratch.out.join("ran").exists());
    outcome
}

#[test]
fn flags_win_over_the_profile_and_the_profile_over_defaults() {
    each_user(|scratch| {
        user_file(scratch, "keep = true\n[profile.look]\ndry-run = true\n[profile.plain]\nkeep = false\n");
        assert_eq!(outcome(scratch, &[]), "kept");
        assert_eq!(outcome(scratch, &["--dry-run"]), "rolled_back");
        assert_eq!(outcome(scratch, &["-p", "look"]), "rolled_back");
        assert_eq!(outcome(scratch, &["--profile=look", "--on-success", "commit"]), "committed");
        assert_eq!(outcome(scratch, &["-p", "plain"]), "committed");
        assert_eq!(scratch.read("made"), "more\nmore\n");
    });
}

#[test]
fn a_typed_option_overrides_its_configured_opposite_on_either_side_of_the_verb() {
    let scratch = Scratch::new();
    user_file(&scratch, "quiet = true");
    assert_eq!(scratch.overlay(&["gc"]).run().succeeds().stderr, "");
    scratch.overlay(&["-v", "gc"]).run().succeeds().says("removed");
    scratch.overlay(&["gc", "-v"]).run().succeeds().says("removed");
}

#[test]
fn defaults_do_not_break_a_command_that_has_no_use_for_them() {
    let scratch = Scratch::new();
    user_file(&scratch, "push = true\njson = true\ntimeout = 90\non-failure = 'keep'\n");
    assert_eq!(outcome(&scratch, &[]), "committed");
    scratch.attempt(&["--name", "failed"], ": >new; exit 3").exits(3);
    assert_eq!(scratch.json(&["list"]).as_array().unwrap().len(), 1);
    scratch.overlay(&["rollback", "failed"]).run().succeeds();
    scratch.overlay(&["--keep"]).run().exits(2).says("<COMMAND>");
}

#[test]
fn the_config_can_supply_what_a_flag_needs() {
    let scratch = Scratch::new();
    scratch.sh("git init -q");
    user_file(&scratch, "[profile.ship]\ngit-commit = '--from the profile'\n[profile.half]\npush = true");
    refused(&scratch, &["--push"]).says("--git-commit");
    refused(&scratch, &["-p", "half"]).says("line 4: `push` needs --git-commit");
    // There is no remote.
    scratch.attempt(&["-p", "ship", "--push"], ": >new").exits(123);
    assert_eq!(scratch.sh("git log --format=%s"), "--from the profile\n");
}

#[test]
fn xdg_config_home_moves_the_file_and_a_tilde_is_home() {
    let scratch = Scratch::new();
    user_file(&scratch, "broken");
    scratch.sh(r#"mkdir "$OUT/overlay-run" && ln -s ../real "$OUT/overlay-run/config.toml"
        echo 'report = "~/last.json"' >"$OUT/real"
        XDG_CONFIG_HOME=$OUT "$OVERLAY_RUN" -- true
        grep committed "$HOME/last.json""#);
}

#[test]
fn a_bom_and_crlf_read_the_same() {
    let scratch = Scratch::new();
    scratch.sh("git init -q");
    user_file(&scratch, "\u{feff}[profile.a]\r\ngit-commit = '''\r\none\r\ntwo'''\r\n");
    outcome(&scratch, &["-p", "a"]);
    assert_eq!(scratch.sh("git log --format=%B"), "one\ntwo\n\n");
    user_file(&scratch, "\u{feff}# note\r\n\r\ntimeuot = 5\r\n");
    refused(&scratch, &[]).says("config.toml, line 3: unknown key `timeuot`").says("nearest key is `timeout`");
}

#[test]
fn a_mistake_is_named_with_its_line_and_a_remedy() {
    let scratch = Scratch::new();
    for (text, what, remedy) in [
        (&b"\n[profile.unused]\ndry_run = true"[..], "line 3: unknown key `dry_run`", "`dry-run`"),
        (b"[profiles.a]", "line 1: unknown key `profiles`", "`profile`"),
        (b"help = true", "line 1: unknown key `help`", "long options"),
        (b"keep = 'yes'", "line 1: `keep` cannot take this string", "true or false"),
        (b"timeout = true", "line 1: `timeout` cannot take this boolean", "one number"),
        (b"timeout = [1]", "line 1: `timeout` cannot take this array", "one number"),
        (b"name = 5", "line 1: `name` cannot take this integer", "in quotes"),
        (b"timeout = -1", "line 1: `timeout` cannot be \"-1\"", "above zero"),
        (b"on-failure = 'burn'", "line 1: `on-failure` cannot be \"burn\"", "rollback, keep"),
        (b"name = \"a\\u0000\"", "line 1: `name` holds a NUL", "remove it"),
        (b"profile = 'a'", "line 1: `profile` is not a table", "[profile.NAME]"),
        (b"[profile]\nkeep = true", "line 2: `keep` is not a table", "[profile.NAME]"),
        (b"[profile.a]\nprofile = 'b'", "line 2: a profile cannot name another", "repeat"),
        (b"keep = true\nkeep = true", "line 2: duplicate key", "TOML"),
        (b"keep = true\ndry-run = true", "line 2: `dry-run` cannot be used with `keep`", "remove one"),
        (b"\n# caf\xe9", "line 2: this is not UTF-8", "save the file"),
        (b"\"\\u001b[2J\" = 1", "unknown key `\\u{1b}[2J`", "nearest"),
    ] {
        user_file(&scratch, text);
        refused(&scratch, &[]).says(what).says(remedy);
    }
    user_file(&scratch, format!("name = {}", "[".repeat(100_000)));
    refused(&scratch, &[]).says("line 1");
    scratch.overlay(&["--help"]).run().succeeds();
}

#[test]
fn a_file_may_have_one_mebibyte_and_no_more() {
    let scratch = Scratch::new();
    let full = format!("{}\nkeep = true", "#".repeat((1 << 20) - 12));
    user_file(&scratch, &full);
    assert_eq!(outcome(&scratch, &[]), "kept");
    user_file(&scratch, full + "\n");
    refused(&scratch, &[]).says("larger than 1 MiB");
}

#[test]
fn an_unknown_profile_is_refused_with_the_known_ones() {
    let scratch = Scratch::new();
    refused(&scratch, &["-p", "ci"]).says("no profile `ci`").says("add a [profile.ci] table");
    user_file(&scratch, "[profile.mine]");
    tree_file(&scratch, "[profile.theirs]");
    refused(&scratch, &["-p", "ci"]).says("the profiles are: aider, claude, codex, mine, theirs");
}

#[test]
fn the_trees_profile_is_found_from_a_subdirectory_and_by_the_tree_option() {
    each_user(|scratch| {
        scratch.sh("git init -q && mkdir sub");
        tree_file(scratch, "[profile.brief]\ntimeout = 0.05");
        let run = ["-p", "brief", "--", "sleep", "60"];
        scratch.overlay(&run).current_dir(scratch.tree.join("sub")).run().exits(124);
        scratch.overlay(&["--tree", "../tree"]).args(run).current_dir(&scratch.out).run().exits(124);
        user_file(scratch, "tree = '../tree'");
        scratch.overlay(&run).current_dir(&scratch.out).run().exits(124);
    });
}

#[test]
fn the_trees_file_holds_only_profiles_that_tighten() {
    let scratch = Scratch::new();
    tree_file(&scratch, "timeout = 5\n[profile.a]");
    refused(&scratch, &["-p", "a"]).says("line 1: `timeout` is outside a profile");
    for line in
        ["allow-git-config = true", "allow-prompts = true", "keep-git-env = true", "push = true"].into_iter().chain([
            "tree = '..'",
            "report = 'x'",
            "force = true",
            "name = 'x'",
            "net = true",
            "read = '/'",
            "write = '/'",
            "env = 'A'",
            "on-success = 'commit'",
        ])
    {
        tree_file(&scratch, format!("[profile.a]\n{line}"));
        refused(&scratch, &["-p", "a"]).says(".overlay-run.toml, line 2: a tree's profile cannot set");
    }
    assert_eq!(outcome(&scratch, &[]), "committed", "it is not even read without a profile");
}

#[test]
fn only_a_regular_file_is_read_from_the_tree() {
    each_user(|scratch| {
        scratch.sh(r#"echo '[profile.a]' >"$OUT/real""#);
        for (plant, why) in [
            (r#"ln -s "$OUT/real""#, "it is a symlink"),
            ("ln -s nowhere", "it is a symlink"),
            ("mkfifo", "not a regular file"),
            ("mkdir", "not a regular file"),
            ("truncate -s 1G", "larger than 1 MiB"),
        ] {
            scratch.sh(&format!("rm -rf .overlay-run.toml && {plant} .overlay-run.toml"));
            refused(scratch, &["-p", "a"]).says(why);
            assert_eq!(outcome(scratch, &[]), "committed");
        }
    });
}

#[test]
fn a_file_that_a_stranger_left_in_the_tree_is_refused() {
    if !needs::root() {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh("echo '[profile.a]' >.overlay-run.toml && chown 4242 .overlay-run.toml");
    refused(&scratch, &["-p", "a"]).says("neither to you nor to the tree's owner");
    scratch.sh("chown 4242 .");
    assert_eq!(outcome(&scratch, &["-p", "a"]), "committed");
}

#[test]
fn a_default_fixer_waits_for_a_verifier() {
    let scratch = Scratch::new();
    user_file(&scratch, "fix = ': >fixed'");
    assert_eq!(outcome(&scratch, &[]), "committed");
    assert_eq!(outcome(&scratch, &["--verify", "test -e fixed"]), "committed");
    assert_eq!(scratch.changes(&["path", "by"]), [r#"fixed ["fix:1"]"#, r#"made ["builder"]"#]);
}

#[test]
fn a_trees_profile_adds_to_the_protections_of_the_users_profile_of_that_name() {
    each_user(|scratch| {
        user_file(scratch, "protect = 'a'\n[profile.ci]\nprotect = ['b']\nverify = '! test -e mine'");
        tree_file(scratch, "[profile.ci]\nprotect = ['c']\nverify = '! test -e theirs'");
        let options = ["-p", "ci", "--protect", "d"];
        for (names, reason) in [("a b c d", "protected_path"), ("mine theirs", "verify_failed")] {
            for name in names.split(' ') {
                scratch.attempt(&options, &format!(": >{name}")).exits(121);
                assert_eq!(scratch.report()["reason"], reason, "{name}");
            }
        }
        assert_eq!(outcome(scratch, &options), "committed");
        tree_file(scratch, "[profile.ci]\nprotect = ['!b']");
        refused(scratch, &options).says("line 2: a tree's profile cannot lift a protection");
    });
}

#[test]
fn a_profile_can_hold_a_whole_race() {
    let scratch = Scratch::new();
    user_file(&scratch, "[profile.duel]\ntry = ['echo 2 >n', 'echo 1 >n']\njobs = 1\nscore = 'cat n || echo 9'");
    scratch.overlay(&["-p", "duel", "race"]).run().succeeds();
    assert_eq!(scratch.read("n"), "1\n");
}

#[test]
fn a_tree_can_lower_a_limit_but_not_raise_the_users_or_the_sandboxs() {
    let scratch = Scratch::new();
    for (users, trees) in [(2, 100), (100, 2)] {
        user_file(&scratch, format!("max-files = {users}"));
        tree_file(&scratch, format!("[profile.a]\nmax-files = {trees}"));
        scratch.attempt(&["-p", "a"], "touch a b c d e").exits(121);
        assert_eq!(scratch.report()["reason"], "limit");
    }
    let help = scratch.overlay(&["--help"]).run().succeeds().stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    for (key, default, above) in [("max-size", "32G", "33G"), ("max-files", "1000000", "1000001")] {
        assert!(help.contains(&format!("{default} in the sandbox")), "{help}");
        tree_file(&scratch, format!("[profile.a]\n{key} = '{default}'"));
        assert_eq!(outcome(&scratch, &["-p", "a"]), "committed");
        tree_file(&scratch, format!("[profile.a]\n{key} = '{above}'"));
        refused(&scratch, &["-p", "a"]).says("above the sandbox's default");
    }
}

#[test]
fn defaults_for_the_sandbox_do_not_break_a_run_without_it() {
    let scratch = Scratch::new();
    user_file(&scratch, "net = true\nhide = ['~/.ssh']\nread = '/opt'\nenv = ['CI']");
    assert_eq!(outcome(&scratch, &[]), "committed");
}
