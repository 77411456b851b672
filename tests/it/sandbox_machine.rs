//! The sandbox on an ordinary machine: linked tools and dotfiles, borrowed objects, other worktrees, signing keys, and
//! coding agents.

use std::os::unix::net::UnixListener;

use crate::sandbox::{boxed, with_boxed};
use crate::support::{Run, each_user, needs};

const REPOSITORY: &str = "git init -q; echo 1 >f; echo secret >token; git add .; git commit -qm base";

#[test]
fn tools_and_dotfiles_that_are_symlinks_work_and_show_nothing_hidden() {
    each_user(|scratch| {
        scratch.sh(
            r#"cd $OUT; tool() { mkdir -p ${1%/*}; printf '#!/bin/sh\n%s\n' "$2" >$1; chmod +x $1; ln -s $PWD/$1 ../bin; }
            mkdir -p brew/Cellar/dep/1 brew/opt venv/lib dots/aws private ~/.aws ~/.config/tool
            echo brew >brew/Cellar/dep/1/data; ln -s ../Cellar/dep/1 brew/opt/dep; echo pipx >venv/lib/data
            tool brew/Cellar/one/1/bin/one "cat $OUT/brew/opt/dep/data"; tool venv/bin/two "cat $OUT/venv/lib/data"
            echo stow | tee dots/rc dots/settings dots/aws/credentials private/key >~/linked
            ln -s $OUT/dots/rc ~/.rc; ln -s $OUT/dots/settings ~/.config/tool/; ln -s $OUT/dots/aws/credentials ~/.aws/
            ln -s ../linked ~/.aws/config; ln -s $OUT/private ~/.ssh; ln -s ~/.ssh/key ../bin/key; ln -s .. ~/.up
            mkdir ~/keys; touch ~/keys/k; ln -s ../keys ~/.aws/sso"#,
        );
        assert_eq!(
            boxed(scratch, &[], "one; two; cat ~/.rc ~/.config/tool/settings").succeeds().stdout,
            "brew\npipx\nstow\nstow\n"
        );
        for path in ["$OUT/dots/aws/credentials", "~/linked", "~/keys/k", "$OUT/private/key", "$OUT/../bin/key"] {
            boxed(scratch, &[], &format!("cat {path}")).exits(1);
        }
    });
}

#[test]
fn a_symlink_that_a_step_can_have_planted_shows_nothing() {
    each_user(|scratch| {
        let script = "mkdir bin $OUT/sink $OUT/private; touch $OUT/private/key; ln -s $OUT/private/key bin/
            ln -s $OUT/private/key $OUT/sink/; PATH=$TREE/bin:$OUT/sink:$PATH
            boxed --write $OUT/sink -- test ! -e $OUT/private/key
            ln -s ../private $OUT/sink/dir; export PATH=$OUT/sink/dir:$PATH CARGO_HOME=$OUT/sink/dir
            boxed --write $OUT/sink -- test ! -e $OUT/private/key";
        with_boxed(scratch, script);
    });
}

#[test]
fn borrowed_objects_are_readable_and_other_worktrees_are_never_forgotten() {
    each_user(|scratch| {
        scratch.sh(&format!(
            "(mkdir $OUT/base; cd $OUT/base; {REPOSITORY}); git clone -q --shared $OUT/base $OUT/middle
             git clone -q --shared $OUT/middle .; git worktree add -q $OUT/w"
        ));
        boxed(scratch, &["--git-commit=second"], "git worktree prune; test ! -e $OUT/w/f; echo 2 >f").succeeds();
        boxed(scratch, &[], "rm -r .git/worktrees; touch g").succeeds().says("the removal of the worktree");
        assert_eq!(
            scratch.sh("git log --format=%s; git -C $OUT/w status --short --branch; ls g"),
            "second\nbase\n## w\ng\n"
        );
    });
}

#[test]
fn a_step_cannot_choose_whose_objects_a_later_one_reads() {
    each_user(|scratch| {
        scratch.sh(&format!(
            "git init -q $OUT/private; {REPOSITORY}; mkdir -p store/pack store/info
             echo ../../store >.git/objects/info/alternates"
        ));
        let borrow = "echo $(dirname $PWD)/out/private/.git/objects >";
        boxed(scratch, &[], &format!("{borrow}store/info/alternates")).succeeds();
        boxed(scratch, &[], "test ! -e $OUT/private").succeeds();
        let script = format!("git init -q sub; {borrow}sub/.git/objects/info/alternates");
        boxed(scratch, &[], &script).exits(125).says("may lead to another repository");
    });
}

#[test]
fn our_git_commits_are_signed_and_no_step_or_hook_sees_the_key() {
    each_user(|scratch| {
        if !needs::tool("ssh-keygen") {
            return;
        }
        scratch.sh(&format!(
            r#"{REPOSITORY}; mkdir ~/.ssh; ssh-keygen -qt ed25519 -N '' -f ~/.ssh/k; echo "* $(cat ~/.ssh/k.pub)" >$OUT/signers
            git config gpg.format ssh; git config user.signingkey ~/.ssh/k; git config commit.gpgsign true
            git config gpg.ssh.allowedSignersFile $OUT/signers
            printf '#!/bin/sh\ntest ! -e ~/.ssh/k\n' >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit"#
        ));
        boxed(scratch, &["--git-commit=one"], "test ! -e ~/.ssh/k; echo 2 >f").succeeds();
        boxed(scratch, &["--keep", "--git-commit=replayed"], "touch g").succeeds();
        scratch.sh("git commit -q --no-verify --allow-empty -m outside; $OVERLAY_RUN commit");
        boxed(scratch, &["--keep"], "touch h").succeeds();
        scratch.overlay(&["export", "--branch=side", "-m", "exported"]).run().succeeds();
        let log = scratch.sh("git fsck --no-dangling; git status --porcelain; git log --format='%G? %s %an' side");
        assert_eq!(log, "G exported Test\nG replayed Test\nG outside Test\nG one Test\nN base Test\n");
    });
}

#[test]
fn a_staged_change_to_a_hidden_file_is_named() {
    each_user(|scratch| {
        scratch.sh(REPOSITORY);
        let run = |script| scratch.attempt(&["--sandbox", "--hide=token"], script).succeeds();
        let outcome = run("echo 2 >f; git add f");
        assert!(!outcome.stderr.contains("token"), "{outcome}");
        run("git add -A").says("`git restore --staged` takes back: token");
        assert_eq!(scratch.sh("git restore --staged token; git status --short -uno"), "M  f\n");

        scratch.attempt(&["--sandbox", "--hide=token", "--keep", "--name=a"], "git add -A").succeeds();
        scratch.sh("git rm -q --cached f");
        let outcome = scratch.overlay(&["commit", "a"]).run().exits(122);
        assert!(!outcome.stderr.contains("token"), "{outcome}");
        scratch.overlay(&["commit", "--force", "a"]).run().succeeds().says("takes back: token");
    });
}

#[test]
fn a_hidden_submodule_is_guarded_even_if_git_is_told_to_ignore_it() {
    let scratch = &crate::support::Scratch::new();
    scratch.sh(REPOSITORY);
    let link = "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),m; git commit -qm link";
    scratch.sh("mkdir m; printf '[submodule \"m\"]\\npath = m\\nignore = all\\n' >.gitmodules; git add .gitmodules");
    scratch.sh(link);
    boxed(scratch, &["--hide=m"], &format!("{link} --allow-empty")).exits(121).says("changes m, which --hide hid");
}

#[test]
fn a_steps_git_commit_that_changes_a_hidden_file_does_not_land() {
    each_user(|scratch| {
        scratch.sh(REPOSITORY);
        let before = scratch.exact_snapshot();
        let rewrite =
            "git update-index --cacheinfo 100644,$(echo evil | git hash-object -w --stdin),token; git commit -qm x";
        for script in [
            "git commit -qam gone".into(),
            format!("{rewrite}; git reset -q HEAD~ -- token; git commit -qm back"),
            format!("{rewrite}; git tag kept; git reset -q HEAD~"),
            format!("{rewrite}; git replace HEAD HEAD~"),
        ] {
            boxed(scratch, &["--hide=token", "--name=a"], &script).exits(121).says("changes token, which --hide hid");
            scratch.overlay(&["commit", "a"]).run().exits(121);
            scratch.overlay(&["rollback", "a"]).run().succeeds();
        }
        assert_eq!(scratch.exact_snapshot(), before);
        boxed(scratch, &["--hide=token"], "echo 2 >f; git commit -qm fine f").succeeds();

        scratch.sh("git branch side $(git commit-tree -p HEAD -m side HEAD:); echo new >token; git commit -qam new");
        boxed(scratch, &["--hide=token"], "git merge -q side").succeeds();
        let plant = format!("{rewrite}; git update-ref refs/remotes/origin/main HEAD; git reset -q HEAD~");
        boxed(scratch, &["--hide=token"], &plant).succeeds();
        boxed(scratch, &["--hide=token"], "git update-ref HEAD origin/main").exits(121);
    });
}

#[test]
fn a_built_in_profile_is_added_to_by_flags_and_replaced_by_the_users_own() {
    each_user(|scratch| {
        let show = "echo $ANTHROPIC_API_KEY $OTHER ${https_proxy:+proxy}; ls /etc/claude-code/* 2>/dev/null || true";
        let run = |options| {
            let mut command = scratch.builder(options, show);
            command.envs([("ANTHROPIC_API_KEY", "key"), ("OTHER", "other")]).run().succeeds().stdout
        };
        assert_eq!(run(&["-p", "claude", "--env=OTHER"]), "key other proxy\noverlay-run.json\n");
        assert_eq!(run(&["-p", "claude", "--net"]), "key\noverlay-run.json\n");
        scratch.sh("printf '[profile.claude]\\nverify = \"false\"\\n' >.overlay-run.toml");
        scratch.attempt(&["-p", "claude"], "true").exits(121);
        scratch.sh("rm .overlay-run.toml; mkdir -p ~/.config/overlay-run
            printf '[profile.claude]\\nsandbox = true\\n' >~/.config/overlay-run/config.toml");
        assert_eq!(run(&["-p", "claude"]), "\n");
    });
}

#[test]
fn the_manual_shows_the_built_in_profiles_as_they_are() {
    assert!(include_str!("../../docs/agents.md").contains(include_str!("../../src/cli/config/built_in.toml")));
}

#[test]
fn an_added_file_replaces_none_of_the_hosts() {
    each_user(|scratch| {
        let outcome = boxed(scratch, &["--add-file=/etc/passwd=ours"], "cat /etc/passwd").succeeds();
        assert!(outcome.says("own files as they are: /etc/passwd").stdout.starts_with("root:"));
        for path in ["/usr/a", "/etc/../a", "etc/a", "/etc"] {
            boxed(scratch, &[&format!("--add-file={path}=text")], "true").exits(2).says("beneath /etc");
        }
    });
}

#[test]
fn a_daemon_that_an_agent_would_use_is_named_before_it_runs_unless_it_is_out_of_reach() {
    each_user(|scratch| {
        scratch.sh("mkdir -p ~/.codex/app-server-control");
        let _daemon = UnixListener::bind(scratch.home.join(".codex/app-server-control/s")).unwrap();
        let warns = |options, script| scratch.attempt(options, script).succeeds().stderr.contains("codex has a daemon");
        assert!(warns(&["-q"], ": /opt/codex exec"));
        assert!(!warns(&[], ": codex --no-daemon") && !warns(&["--sandbox"], ": codex") && !warns(&[], ": codex.md"));
    });
}
