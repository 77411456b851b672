//! What git makes of a step's environment: which repository it acts on, its settings, its editor and its ssh.

use crate::support::{Run, Scratch, each_user};

const REPOSITORY: &str = "git init -q; echo 1 >f; git add f; git commit -qm one";

/// Runs `builder` in an attempt that inherits `variables`, and returns what it printed.
#[track_caller]
fn inheriting(scratch: &Scratch, variables: &[(&str, &str)], options: &[&str], builder: &str) -> String {
    scratch.builder(options, builder).envs(variables.iter().copied()).run().succeeds().stdout
}

/// Pushes from a linked worktree, whose pre-push hook has `runner` start a test that makes a repository of its own.
/// Returns the shared config from before and after.
fn push_with_a_careless_test(scratch: &Scratch, runner: &str) -> (String, String) {
    let config = scratch.sh(&format!(
        r#"cd "$(mktemp -d)"; git init -q --bare remote; mkdir main; cd main; {REPOSITORY}
        git worktree add -q ../linked; echo "$PWD/.git/config"
        cat >.git/hooks/pre-push <<'END'
#!/bin/sh
{runner} sh -ec 'cd "$(mktemp -d)"; git init -q; git config user.email careless@example.invalid; echo >"$OUT/ran"'
END
        chmod +x .git/hooks/pre-push"#
    ));
    let read = || std::fs::read_to_string(config.trim()).unwrap();
    let before = read();
    scratch.sh(&format!(
        r#"cd "$(dirname '{}')/../../linked"; git push -q ../remote linked; rm "$OUT/ran""#,
        config.trim()
    ));
    (before, read())
}

#[test]
fn under_a_pre_push_hook_a_careless_test_leaves_the_shared_config_alone() {
    each_user(|scratch| {
        let (_, damaged) = push_with_a_careless_test(scratch, "");
        assert!(damaged.contains("bare = true") && damaged.contains("careless@"), "the control: {damaged}");
        let (before, after) = push_with_a_careless_test(scratch, r#""$OVERLAY_RUN" --"#);
        assert_eq!(before, after);
    });
}

#[test]
fn under_a_pre_push_hook_the_shared_config_survives_even_with_git_env_kept() {
    each_user(|scratch| {
        let (before, after) = push_with_a_careless_test(scratch, r#""$OVERLAY_RUN" --keep-git-env --"#);
        assert_eq!(before, after);
    });
}

#[test]
fn repository_variables_are_removed_unless_kept() {
    each_user(|scratch| {
        scratch.sh(REPOSITORY);
        let names = "DIR WORK_TREE INDEX_FILE OBJECT_DIRECTORY ALTERNATE_OBJECT_DIRECTORIES COMMON_DIR PREFIX CONFIG";
        let names: Vec<_> = names.split(' ').map(|name| format!("GIT_{name}")).collect();
        let variables: Vec<_> = names.iter().map(|name| (name.as_str(), "/elsewhere")).collect();
        let count = "env | grep -c =/elsewhere || :";
        assert_eq!(inheriting(scratch, &variables, &[], &format!("{count}; git ls-files")), "0\nf\n");
        assert_eq!(inheriting(scratch, &variables, &["--keep-git-env"], count), "8\n");
    });
}

#[test]
fn inherited_settings_keep_their_values_and_order() {
    each_user(|scratch| {
        let counted = [("GIT_CONFIG_COUNT", "1"), ("GIT_CONFIG_KEY_0", "a.b"), ("GIT_CONFIG_VALUE_0", "counted")];
        for (parameters, expected) in [("'a.b=it'\\''s'", "counted\nit's\nown\n"), ("", "counted\nown\n")] {
            let variables = [&counted[..], &[("GIT_CONFIG_PARAMETERS", parameters)]].concat();
            assert_eq!(inheriting(scratch, &variables, &[], "git -c a.b=own config --get-all a.b"), expected);
        }
    });
}

#[test]
fn a_malformed_count_is_left_for_git_to_report() {
    each_user(|scratch| {
        for count in ["many", "-1", "9", "99999999999999999999"] {
            let builder = "git config --list 2>&1 || echo refused";
            let plain = scratch.command("sh").args(["-c", builder]).env("GIT_CONFIG_COUNT", count).run().stdout;
            assert!(plain.ends_with("refused\n"), "{plain}");
            assert_eq!(inheriting(scratch, &[("GIT_CONFIG_COUNT", count)], &[], builder), plain);
        }
    });
}

#[test]
fn neither_automatic_gc_nor_fsmonitor_runs_even_when_prompts_are_allowed() {
    each_user(|scratch| {
        scratch.sh(&format!(
            r#"{REPOSITORY}; git repack -q; git commit -q --allow-empty -m two; git repack -q
            git config gc.autoPackLimit 1; git config gc.autoDetach false; git config maintenance.autoDetach false
            git config core.fsmonitor 'echo >"$OUT/watched"; false'"#
        ));
        // The count of 0 drops the test helper's own ban on maintenance.
        let builder = r#"export GIT_CONFIG_COUNT=0; git status >/dev/null; git commit -q --allow-empty -m more
            git gc -q --auto; ls .git/objects/pack/*.pack | wc -l; ls "$OUT" | grep watched || :"#;
        assert_eq!(inheriting(scratch, &[], &[], builder), "2\n");
        assert_eq!(inheriting(scratch, &[], &["--allow-prompts"], builder), "2\n");
        assert_eq!(scratch.sh(builder), "1\nwatched\n");
    });
}

#[test]
fn a_nested_attempt_sees_the_same_git_environment() {
    each_user(|scratch| {
        let show = "env | grep -E '^(GIT|SSH|GCM)_' | sort";
        let once = inheriting(scratch, &[("GIT_SSH_COMMAND", "ssh")], &[], show);
        let variables: Vec<_> = once.lines().filter_map(|line| line.split_once('=')).collect();
        assert_eq!(inheriting(scratch, &variables, &[], show), once);
    });
}

#[test]
fn the_users_editors_are_not_started_and_proposed_messages_stand() {
    each_user(|scratch| {
        let editor = r#"echo >"$OUT/edited"; false"#;
        scratch.sh(&format!(
            "{REPOSITORY}; git config core.editor '{editor}'; git config sequence.editor '{editor}'
            git checkout -qb side; echo side >f; git commit -qam side
            git checkout -q main; echo main >f; git commit -qam main"
        ));
        let variables = ["GIT_EDITOR", "VISUAL", "EDITOR"].map(|name| (name, editor));
        let rolled_back = ["--on-success", "rollback"];
        for (builder, expected) in [
            ("git commit --allow-empty 2>&1 | grep -o 'empty commit message'", "empty commit message\n"),
            ("git merge -q --edit -s ours side; git log -1 --format=%s", "Merge branch 'side'\n"),
            (
                "{ git rebase side || { echo both >f; git add f; git rebase --continue; }; } >&2; git log --format=%s",
                "main\nside\none\n",
            ),
            (
                "echo 2 >f; git commit -qa --fixup @; git rebase -qi --autosquash @~2; git log --format=%s",
                "main\none\n",
            ),
        ] {
            assert_eq!(inheriting(scratch, &variables, &rolled_back, builder), expected, "{builder}");
        }
        assert!(!scratch.out.join("edited").exists());
        inheriting(scratch, &variables, &["--allow-prompts"], "! git commit --allow-empty");
        assert!(scratch.out.join("edited").exists());
    });
}

#[test]
fn an_editor_that_the_step_names_is_used() {
    each_user(|scratch| {
        scratch.sh(&format!("{REPOSITORY}; echo 2 >f; git commit -qam two"));
        for (command, subject) in [
            ("GIT_EDITOR='echo own >' git commit -q --amend", "own\n"),
            ("git -c core.editor='echo own >' commit -q --amend", "own\n"),
            ("GIT_SEQUENCE_EDITOR='sed -i s/^pick/drop/' git rebase -qi @~", "one\n"),
            ("GIT_EDITOR='sed -i s/^pick/drop/' git rebase -qi @~", "one\n"),
            ("git -c sequence.editor='sed -i s/^pick/drop/' rebase -qi @~", "one\n"),
            ("git -c core.editor='sed -i s/^pick/drop/' rebase -qi @~", "one\n"),
        ] {
            let builder = format!("{command}; git log -1 --format=%s");
            assert_eq!(inheriting(scratch, &[], &["--on-success", "rollback"], &builder), subject, "{command}");
        }
    });
}

#[test]
fn an_inherited_sequence_editor_fails_the_rebase_instead_of_being_skipped() {
    each_user(|scratch| {
        scratch.sh(&format!("{REPOSITORY}; echo 2 >f; git commit -qam two"));
        let rebase = |editor| scratch.builder(&[], "git rebase -qi @~").env("GIT_SEQUENCE_EDITOR", editor).run();
        assert!(!rebase("sed -i s/^pick/drop/").says("or pass --allow-prompts").status.success());
        rebase(":").succeeds();
    });
}

/// Stand-ins for ssh, which record their name and arguments and reach nothing. Only `ssh` answers git's `-G` probe.
const FAKE_SSH: &str = r#"
    for name in ssh plink wrapper; do
        cat >"../bin/$name" <<'END'
#!/bin/sh
case " $* " in *" -G "*) test "${0##*/}" = ssh; exit ;; esac
echo "${0##*/} $* [$SSH_ASKPASS_REQUIRE $SSH_ASKPASS]" >"$OUT/ssh"; exit 1
END
        chmod +x "../bin/$name"
    done"#;

#[test]
fn the_users_ssh_command_is_the_one_that_runs() {
    each_user(|scratch| {
        scratch.sh(FAKE_SSH);
        scratch.sh(r#"git config -f "$HOME/config" core.sshCommand 'ssh -i global'"#);
        let global = scratch.home.join("config");
        let later = "cd $(mktemp -d); git init -q; git config core.sshCommand 'plink -i later'; git";
        for (variables, git, expected) in [
            (&[][..], "git", "ssh"),
            (&[("GIT_SSH_COMMAND", "ssh -i 'my key'")], later, "ssh -i my key -o BatchMode=yes"),
            (&[("GIT_SSH_COMMAND", "plink -v")], "git", "plink -v -batch"),
            (&[("GIT_SSH_COMMAND", "wrapper first")], "git", "wrapper first"),
            (&[("GIT_SSH", "wrapper")], "git", "wrapper"),
            (&[("GIT_SSH", "wrapper")], later, "plink -i later"),
            (&[("GIT_CONFIG_GLOBAL", global.to_str().unwrap())], "git", "ssh -i global"),
            (&[], "git -c core.sshCommand='ssh -i own'", "ssh -i own"),
            (&[], "GIT_SSH=plink git", "plink"),
        ] {
            let builder = format!(r#"{git} -c protocol.version=0 ls-remote host.invalid:r || cat "$OUT/ssh""#);
            let expected = format!("{expected} host.invalid git-upload-pack 'r' [force false]\n");
            assert_eq!(inheriting(scratch, variables, &[], &builder), expected);
        }
    });
}

#[test]
fn no_askpass_of_the_users_is_asked() {
    each_user(|scratch| {
        scratch.sh(r#"printf '#!/bin/sh\necho secret\n' >../bin/ask; chmod +x ../bin/ask"#);
        let fill = "echo url=https://host.invalid | git $OPTIONS credential fill | grep password || echo refused";
        for variable in [("GIT_ASKPASS", "ask"), ("SSH_ASKPASS", "ask"), ("OPTIONS", "-c core.askPass=ask")] {
            assert_eq!(inheriting(scratch, &[variable], &[], fill), "refused\n");
            assert_eq!(inheriting(scratch, &[variable], &["--allow-prompts"], fill), "password=secret\n");
        }
    });
}
