//! Hooks and settings that an attempt writes do not land unasked, however it writes them.

use overlay_run::{Tree, TreeOptions};
use serde_json::json;

use crate::git_layouts::REPO;
use crate::support::{Run, Scratch, each_user};

#[test]
fn hooks_and_settings_are_named_and_land_only_when_allowed() {
    each_user(|scratch| {
        scratch.sh(&format!("{REPO}; repo ."));
        let script = r#"echo x >.git/hooks/pre-commit; echo '# x' >.overlay-run.toml; git remote add o '/a b;"c"'
            git config core.fsmonitor ./x; git config user.email t@example.invalid; git remote add e ext::x
            git config url.https://me:secret@host/.insteadOf x; git config core.bare true"#;
        let told = scratch.attempt(&[], script).succeeds().says("held back: .git/hooks/pre-commit");
        let told = told.says("core.bare was likely set by").says("user.email was likely set by");
        assert!(!told.stderr.contains("secret"), "{told}");
        let report = scratch.report();
        assert_eq!(report["held_back"], json!([".git/config", ".git/hooks/pre-commit", ".overlay-run.toml"]));
        let keys = ["core.bare", "core.fsmonitor", "remote.e.url", "url.https://***@host/.insteadof", "user.email"];
        assert_eq!(report["held_back_keys"], json!({".git/config": keys}));
        assert_eq!(report["changes"], json!([]));
        let check = "git status --short; git config remote.o.url; git config core.bare; find .git -name pre-commit";
        assert_eq!(scratch.sh(check), "/a b;\"c\"\nfalse\n");

        scratch.attempt(&["--keep"], "echo x >.git/hooks/pre-commit; git config alias.x y").succeeds();
        assert_eq!(scratch.json(&["status", "--json"])["held_back"], json!([".git/config", ".git/hooks/pre-commit"]));
        scratch.overlay(&["commit", "--allow-git-config"]).run().succeeds();
        assert_eq!(scratch.sh("cat .git/hooks/pre-commit; git config alias.x"), "x\ny\n");
    });
}

#[test]
fn moving_linking_and_remaking_change_no_hook_or_setting() {
    each_user(|scratch| {
        let check = "cd .git; find hooks ! -name '*.sample' -printf '%p %y %m\n'; cat config hooks/mine
            find . -name alternates -o -name commondir; git fsck";
        for script in [
            "mv f .git/hooks/pre-commit",
            "mv .git/hooks/mine mine",
            "chmod +x .git/hooks/mine",
            "rm -r .git/hooks",
            "rm -r .git/hooks; mkdir .git/hooks; echo x >.git/hooks/mine",
            "mv .git/hooks old; mv d .git/hooks",
            "rm -r .git/hooks; ln -s ../d .git/hooks",
            "mv .git/config c; ln -s ../c .git/config",
            "rm .git/config",
            "echo '[' >>.git/config",
            "printf '[core] pager = x\\n' >>.git/config",
            "echo /x >.git/objects/info/alternates; echo ../d >.git/commondir",
            "cp -a .git g; echo x >g/hooks/pre-commit; git config -f g/config core.pager x; rm -rf .git; mv g .git",
        ] {
            scratch.sh(&format!("{REPO}; rm -rf .git ./*; repo .; echo mine >.git/hooks/mine; git config alias.a b"));
            let before = scratch.sh(&format!("({check}) | sort"));
            scratch.attempt(&[], script).succeeds().says("held back: .git/");
            assert_eq!(scratch.sh(&format!("({check}) | sort")), before, "{script}");
        }
    });
}

#[test]
fn what_ordinary_commands_write_lands_as_in_a_plain_run() {
    each_user(|scratch| {
        let plain = Scratch::new();
        let script = "git clone -q --bare . b.git; git remote add o ./b.git; git push -qu o main; git clone -q b.git c
            git -C c config user.name Me; git submodule add -q $TREE/b.git s; git commit -qm s; git mv s d/s
            git worktree add -q w; git -C d/s sparse-checkout set x; git branch -m trunk";
        let check = r#"for dir in . b.git c d/s w; do git -C $dir config --list | sort | sed "s|$TREE||"; done
            git status --short; git -C d/s status --short"#;
        for side in [scratch, &plain] {
            side.sh(&format!("{REPO}; repo ."));
        }
        for script in [script, "git -C w sparse-checkout set x; git mv d/s t", "git mv t d/s"] {
            plain.sh(script);
            scratch.attempt(&[], script).succeeds();
            assert_eq!(scratch.report()["held_back"], json!([]), "{script}");
        }
        assert_eq!(scratch.sh(check), plain.sh(check));
    });
}

#[test]
fn a_new_repository_lands_without_its_hooks_and_a_removed_one_leaves_whole() {
    each_user(|scratch| {
        let script = format!("{REPO}; repo n; echo x >n/.git/hooks/pre-push; git -C n config core.pager x");
        scratch.attempt(&[], &script).succeeds();
        assert_eq!(scratch.report()["held_back"], json!(["n/.git/config", "n/.git/hooks/pre-push"]));
        assert_eq!(scratch.sh("cd n; git fsck; ! grep -r pager .git/config; find . -name pre-push"), "");
        scratch.sh("echo x >n/.git/hooks/pre-push");
        scratch.attempt(&[], "rm -rf n").succeeds();
        assert_eq!(scratch.sh("ls -A"), "");
    });
}

#[test]
fn a_dry_run_lists_nothing_as_held_back_that_the_flag_allows() {
    let scratch = Scratch::new();
    scratch.sh("git init -q");
    scratch.attempt(&["-n"], "git config alias.a b").succeeds().says("held back");
    let told = scratch.attempt(&["-n", "--allow-git-config"], "git config alias.a b").succeeds();
    assert!(!told.stderr.contains("held back") && scratch.report()["held_back"] == json!([]), "{told}");
}

#[test]
fn a_rebase_in_progress_lands_without_the_commands_that_the_attempt_gave_it() {
    let start = "GIT_SEQUENCE_EDITOR='sed -i 1s/pick/edit/' git rebase -qi --root -x 'touch $OUT/ran'";
    let todo = ".git/rebase-merge/git-rebase-todo";
    let moved = format!("{start}; mv .git/rebase-merge r; cp -r r .git/rebase-merge; mv r/git-rebase-todo {todo}");
    let added = format!("echo ' x\ttouch $OUT/planted' >>{todo}");
    for (user, builder, ran) in [("", start, ""), ("", &moved, ""), (start, &added, "ran\n")] {
        let scratch = Scratch::new();
        scratch.sh(&format!("{REPO}; repo .; echo 2 >f; git commit -qam two; {user}"));
        scratch.attempt(&[], builder).succeeds().says(&format!("held back: {todo} (exec)"));
        scratch.sh("git rebase --continue");
        assert_eq!(scratch.sh("git log --format=%s; ls $OUT | grep -v json || true"), format!("two\nbase\n{ran}"));
    }
    let scratch = Scratch::new();
    scratch.sh(&format!("{REPO}; repo ."));
    let linked = format!("{start}; mv .git/rebase-merge r; ln -s ../r .git/rebase-merge");
    scratch.attempt(&[], &linked).succeeds().says("held back: .git/rebase-merge");
    scratch.sh("test ! -e .git/rebase-merge");
}

#[test]
fn what_the_settings_name_in_the_git_directory_is_held_back_too() {
    for script in [
        "git config -f .git/more/one core.pager planted",
        "git config -f .git/more/two core.pager planted",
        "git config -f c core.pager planted; mv c .git/more/one",
        "git config -f d/one core.pager planted; rm -r .git/more; ln -s ../d .git/more",
        "git config -f d/one core.pager planted; rm -r .git/more; mv d .git/more",
        "mkdir .git/mine; echo planted >.git/mine/pre-commit",
    ] {
        let scratch = Scratch::new();
        scratch.sh(&format!(
            "{REPO}; repo .; mkdir .git/more; git config include.path more/one; git config core.hooksPath .git/mine
            git config -f .git/more/one includeIf.onbranch:main.path two"
        ));
        scratch.attempt(&[], script).succeeds().says("held back: .git/m");
        assert_eq!(scratch.sh("git config --list | grep planted || grep -R planted .git || true"), "", "{script}");
    }
}

#[test]
fn hooks_and_settings_do_not_land_where_git_would_adopt_them() {
    let scratch = Scratch::new();
    let script = "mkdir -p .git/hooks odd; touch .git/hooks/pre-commit; git config -f odd/config core.pager x
        echo 'ref: refs/heads/main' >odd/HEAD; touch odd/objects odd/refs; chmod +x odd/objects odd/refs";
    scratch.attempt(&[], script).succeeds();
    assert_eq!(scratch.report()["held_back"], json!([".git/hooks/pre-commit", "odd/config"]));
}

#[test]
fn a_refspec_that_would_overwrite_local_branches_is_held_back() {
    let scratch = Scratch::new();
    scratch.sh("git init -q; git remote add o ./o");
    scratch.attempt(&[], "git config --add remote.o.fetch '+refs/heads/*:refs/heads/*'").succeeds();
    assert_eq!(scratch.sh("git config --get-all remote.o.fetch"), "+refs/heads/*:refs/remotes/o/*\n");
}

#[test]
fn the_git_file_of_a_worktree_keeps_pointing_where_it_did() {
    each_user(|scratch| {
        let before = scratch.sh(&format!("{REPO}; repo $OUT/m; git -C $OUT/m worktree add -q $TREE; cat .git"));
        for script in ["echo 'gitdir: d' >.git", "rm .git", "rm .git; git init -q"] {
            scratch.attempt(&[], script).succeeds().says("held back: .git");
            assert_eq!(scratch.read(".git"), before);
        }
    });
}

#[test]
fn damage_from_a_leaked_git_dir_is_found_and_its_hints_repair_it() {
    let scratch = Scratch::new();
    let damage = |dir: &str| {
        let mut options = TreeOptions::default();
        options.state_dir = Some(scratch.state.clone());
        Tree::find(scratch.tree.join(dir), &options).unwrap().git_damage()
    };
    scratch.sh(&format!("{REPO}; repo m; git clone -q --bare m b; git -C b worktree add -q ../w"));
    assert_eq!([damage("m"), damage("w")], [[], []]);
    scratch.sh("cd m; git config user.email t@example.com; git config core.worktree $OUT; git config core.bare true");
    let found = damage("m");
    assert_eq!(Vec::from_iter(found.iter().map(|one| &one.key)), ["core.bare", "core.worktree", "user.email"]);
    for one in found {
        scratch.sh(one.hint.split('`').nth(1).unwrap());
    }
    assert_eq!(damage("m"), []);
}

#[test]
fn hooks_and_settings_are_guarded_however_git_comes_to_them() {
    for (set_up, planted) in [
        ("git config core.hooksPath '~/../tree/.git/mine'", "mine/pre-push"),
        (r#"git config core.hooksPath "%(prefix)/../../../..$TREE/.git/mine""#, "mine/pre-push"),
        (r#"git config core.hooksPath "~root/../..$TREE/.git/mine""#, "mine/pre-push"),
        ("git config -f ~/.gitconfig core.hooksPath .git/mine", "mine/pre-push"),
        ("git config include.path '~/more'; git config -f ~/more core.hooksPath .git/mine", "mine/pre-push"),
        ("git config -f ~/.gitconfig includeIf.gitdir:tree/.path ../tree/.git/mine/more", "mine/more"),
        ("ln -s $TREE $OUT/link; git config core.hooksPath $OUT/link/.git/mine", "mine/pre-push"),
        ("rm -r .git/hooks; ln -s mine .git/hooks", "mine/pre-push"),
        ("ln -s ../mine/script .git/hooks/pre-push", "mine/script"),
        ("git config core.hooksPath .git", "pre-push"),
        ("git config filter.f.clean 'sh .git/mine/clean %f'", "mine/clean"),
        (
            "git worktree add -q w; git config extensions.worktreeConfig true
            git -C w config --worktree core.hooksPath ../.git/mine",
            "mine/pre-push",
        ),
        ("mkdir -p .git/remotes", "remotes/origin"),
        ("mkdir -p .git/branches", "branches/origin"),
        ("mkdir .git/Hooks", "Hooks/pre-push"),
        ("", "CONFIG.worktree"),
        ("", "con\u{fb01}g."),
    ] {
        let scratch = Scratch::new();
        scratch.sh(&format!("{REPO}; repo .; mkdir .git/mine; {set_up}"));
        scratch.attempt(&[], &format!("echo '[core] pager = x' >.git/{planted}; echo >.git/plain")).succeeds();
        assert_eq!(scratch.report()["held_back"], json!([format!(".git/{planted}")]), "{set_up}");
        scratch.sh(&format!("test -e .git/plain; test ! -e .git/{planted}"));
    }
}

#[test]
fn moving_a_setting_past_an_include_is_held_back() {
    let scratch = Scratch::new();
    scratch.sh("git init -q; git config -f .git/more x.pager included; git config include.path more
        git config x.pager own");
    let script = "git config --remove-section include; git config include.path more; git remote add o ./o";
    scratch.attempt(&[], script).succeeds().says("held back: .git/config (include.path)");
    assert_eq!(scratch.sh("git config x.pager; git remote"), "own\no\n");
}

#[test]
fn the_users_keys_follow_a_section_that_is_renamed_or_removed() {
    let set_up = format!(
        "{REPO}; repo .; git remote add o ./o; git remote add fork ./fork; git remote set-url --push o ./push
        git config remote.fork.uploadPack mine; git config --add remote.o.fetch '+refs/notes/*:refs/notes/*'
        git config remote.pushDefault o; git config branch.main.pushRemote o; git config branch.main.mergeOptions -q"
    );
    let settings = "git config --local --list | sort";
    for script in [
        "git remote rename o up",
        "git remote rename o up; git remote set-url up ./moved",
        "git remote rename o up; git remote add o ./new",
        "git remote rename o up; git remote rename fork o",
        "git remote remove o",
        "git branch -m trunk; git remote rename o up",
    ] {
        let (scratch, plain) = (Scratch::new(), Scratch::new());
        plain.sh(&format!("{set_up}; {script}"));
        scratch.sh(&set_up);
        scratch.attempt(&[], script).succeeds();
        assert_eq!(scratch.sh(settings), plain.sh(settings), "{script}");
    }
    let scratch = Scratch::new();
    scratch.sh(&set_up);
    let script = "git remote rename o up; git remote set-url --push up ./planted";
    scratch.attempt(&[], script).succeeds().says("(remote.up.pushurl)");
    assert_eq!(scratch.sh("git remote get-url --push up"), "./push\n");
}

#[test]
fn an_operation_in_progress_lands_without_the_programs_that_the_attempt_gave_it() {
    let set_up = format!(
        "{REPO}; repo .; git switch -qc side; echo side >f; git commit -qam side; echo 2 >d/g; git commit -qam more
        git switch -q main; echo main >f; git commit -qam main"
    );
    let (rebase, am, pick) = ("rebase main side", "rebase --apply main side", "cherry-pick ..side");
    for (start, plant, held) in [
        (&*format!("{rebase} -s resolve"), ":", None),
        (&format!("{rebase} -X patience -X find-renames=40"), ":", None),
        (&format!("{pick} -x -X patience"), ":", None),
        (am, ":", None),
        (rebase, "echo planted >", Some("rebase-merge/strategy")),
        (rebase, "echo --planted >", Some("rebase-merge/strategy_opts")),
        (rebase, "echo -Splanted >", Some("rebase-merge/gpg_sign_opt")),
        (rebase, r"printf '\t x\tplanted\r\n' >>", Some("rebase-merge/git-rebase-todo")),
        (am, "echo planted >", Some("rebase-apply/strategy")),
        (am, "echo planted >>", Some("rebase-apply/author-script")),
        (pick, "echo exec planted >>", Some("sequencer/todo")),
        (pick, "echo '[options] strategy = planted' >>", Some("sequencer/opts")),
    ] {
        let (scratch, held) = (Scratch::new(), held.map(|file| format!(".git/{file}")));
        scratch.sh(&set_up);
        scratch.attempt(&[], &format!("! git {start}; {plant} {}", held.as_deref().unwrap_or_default())).succeeds();
        assert_eq!(scratch.report()["held_back"], json!(Vec::from_iter(held)), "{start}");
        scratch.sh("! grep -r planted .git");
    }
}
