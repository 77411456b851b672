//! Repositories are found and trusted as git finds and trusts them, and their parts outside the roots are named.

use serde_json::json;

use crate::git_layouts::REPO;
use crate::support::{Run, Scratch, each_user, needs};

#[test]
fn the_search_for_the_tree_stops_where_gits_does() {
    let scratch = Scratch::new();
    scratch.sh(&format!("{REPO}; repo .; mkdir d/e; ln -s $TREE/d $OUT/link"));
    for ceilings in ["$TREE", "$TREE/d/", "$TREE/d/e", "/none:$OUT/link", ":$OUT/link", "..", "$TREE/.."] {
        let both = scratch.sh(&format!(
            "cd d/e; export GIT_CEILING_DIRECTORIES={ceilings}; $OVERLAY_RUN -n --report $OUT/report.json -- true
            git rev-parse --show-toplevel || pwd"
        ));
        assert_eq!(scratch.report()["tree"], both.trim(), "{ceilings}");
    }
}

#[test]
fn a_change_to_a_part_of_a_repository_outside_the_roots_is_named() {
    each_user(|scratch| {
        let commit = "git commit -q --allow-empty -m inside";
        for (set_up, dir, builder, part) in [
            ("git -C $OUT/r worktree add -q $TREE/d/w", "d/w", commit, "r/.git"),
            ("repo n --separate-git-dir $OUT/r/store", "n", "git tag t", "r/store"),
            ("repo n; mv n/.git $OUT/r/store; ln -s $OUT/r/store n/.git", "n", "git tag t", "r/store"),
            ("mv .git/refs $OUT/r; ln -s $OUT/r/refs .git", ".", commit, "r/refs"),
            ("mv .git/objects $OUT/r; ln -s $OUT/r/objects .git", ".", commit, "r/objects"),
            ("mv .git/hooks $OUT/r; ln -s $OUT/r/hooks .git", ".", "echo >.git/hooks/pre-push", "r/hooks"),
            ("ln -s $OUT/r/packed .git/packed-refs", ".", "git pack-refs --all", "r/packed"),
        ] {
            scratch.sh(&format!("{REPO}; rm -rf .git ./* $OUT/r; repo .; repo $OUT/r; {set_up}"));
            scratch.attempt(&[], &format!("cd {dir}; git log; exit 1")).exits(1).says("The tree is untouched");
            let part = scratch.out.join(part);
            let told = scratch.attempt(&[], &format!("cd {dir}; {builder}; exit 1")).exits(1);
            let told = told.says(part.to_str().unwrap());
            assert!(!told.stderr.contains("untouched"), "{told}");
            assert_eq!(scratch.report()["changed_outside"], json!([part]), "{set_up}");
        }
    });
}

/// Runs `script` as `user`, with a `/dev/fuse` that it can open and `run` for the binary.
fn as_user(scratch: &Scratch, user: u32, script: &str) -> String {
    let outer = r#"stage=$(mktemp -d); mount -t tmpfs -o mode=777 tmpfs $stage
        mknod -m 666 $stage/fuse c 10 229; mount --bind $stage/fuse /dev/fuse
        : >$stage/run; mount --bind $OVERLAY_RUN $stage/run
        export PATH=$stage:/usr/local/bin:/usr/bin:/bin OVERLAY_RUN_STATE_DIR=$stage/state TMPDIR=$stage
        exec setpriv --reuid $0 --regid $0 --clear-groups sh -c "$1""#;
    scratch.command("unshare").args(["-m", "sh", "-ec", outer, &user.to_string(), script]).run().succeeds().stdout
}

#[test]
fn git_refuses_a_repository_of_another_owner_unless_it_is_marked_safe() {
    if !(needs::root() && needs::tool("unshare") && needs::tool("setpriv")) {
        return;
    }
    for (user, foreign, dir) in
        [(1234, ".", "."), (1234, ".git", "d"), (1234, "n", "n"), (1234, "b.git", "b.git"), (65534, ".", "d")]
    {
        let scratch = Scratch::new();
        scratch.sh(&format!(
            "{REPO}; repo .; repo n; git init -q --bare b.git; git config -f $HOME/safe safe.directory '*'
            for dir in . n b.git; do git -C $dir config alias.hi '!echo ran'; done
            chown -R {user} .; chown -R 1:1 {foreign}"
        ));
        let run = format!("run -n -- sh -c 'cd {dir}; git hi || git rev-parse 2>&1 | grep -o \"dubious ownership\"'");
        assert_eq!(as_user(&scratch, user, &run), "dubious ownership\n", "{user} {foreign}");
        assert_eq!(as_user(&scratch, user, &format!("GIT_CONFIG_GLOBAL=$HOME/safe {run}")), "ran\n", "{foreign}");
        if user != 65534 {
            let own = "run -n -- sh -ec 'cd $(mktemp -d); git init -q; git status --short; echo own'";
            assert_eq!(as_user(&scratch, user, own), "own\n");
        }
    }
}

#[test]
fn the_personal_ignore_file_is_the_one_that_git_uses() {
    for set_up in [
        r#"git config core.excludesFile "~root/../..$HOME/ignore""#,
        r#"git config core.excludesFile "%(prefix)/../../../..$HOME/ignore""#,
        "export GIT_CONFIG_GLOBAL=~/more",
        "git config core.excludesFile none; git config include.path '~/more'",
        "git config include.path '~/more'; git config -f ~/last core.excludesFile none; cat ~/last >>.git/config",
    ] {
        let scratch = Scratch::new();
        let ignored = scratch.sh(&format!(
            "git init -q; echo made >~/ignore; git config -f ~/more core.excludesFile '~/ignore'; {set_up}
            $OVERLAY_RUN -n --report $OUT/report.json -- touch made; git check-ignore made || true"
        ));
        assert_eq!(scratch.report()["changes"][0]["ignored"] == true, !ignored.is_empty(), "{set_up}");
    }
}
