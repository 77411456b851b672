//! What a sandboxed step can read and write.

use crate::sandbox::{boxed, guards, has_landlock, succeeds, with_boxed};
use crate::support::{Run, Scratch, Snapshot, each_user, is_root, needs};

#[test]
fn nothing_outside_the_roots_can_be_written() {
    each_user(|scratch| {
        scratch.sh(r#"echo old >$OUT/f; ln -s $OUT/f link"#);
        for options in ["", "--read $OUT"] {
            for action in [
                "echo new >>$OUT/f",
                "echo new >>link",
                "ln $OUT/f $OUT/hard; echo new >>$OUT/hard; rm $OUT/hard",
                "echo new >>/proc/self/root$OUT/f",
                "echo new >>/proc/self/cwd/../out/f",
                "chmod 644 $OUT/f",
            ] {
                guards(scratch, options, action);
            }
        }
        guards(scratch, "", "touch $OUT/../bin/planted");
        // Only the controls wrote.
        assert_eq!(scratch.sh("grep -c new $OUT/f"), "10\n");
    });
}

#[test]
fn a_hard_link_leads_nowhere() {
    each_user(|scratch| {
        scratch.sh("echo old >$OUT/f; ln $OUT/f ~/linked; ln $OUT/f linked");
        let script =
            "echo new >>~/linked; echo new >>linked; for to in ~ /tmp .; do ln $OUT/f $to/x && exit 1; done; :";
        boxed(scratch, &["--read=../out"], script).succeeds();
        assert_eq!(scratch.sh("cat $OUT/f"), "old\n");
        scratch.attempt(&[], "echo new >>~/linked").succeeds();
        assert_eq!(scratch.sh("cat $OUT/f"), "old\nnew\n");
    });
}

#[test]
fn no_descriptor_is_inherited_but_stdio() {
    each_user(|scratch| {
        for (action, opened) in [("echo x >&7", "7>$OUT/f"), ("touch /proc/self/fd/7/f", "7<$OUT")] {
            assert!(!succeeds(scratch, opened, "--sandbox", action), "{action}");
            assert!(succeeds(scratch, opened, "", action), "{action}");
        }
        assert_eq!(with_boxed(scratch, "boxed -- echo ran <$OUT || echo $?"), "125\n");
    });
}

#[test]
fn stdio_can_be_opened_again_with_no_more_access_than_it_has() {
    each_user(|scratch| {
        let copy = "echo in >$OUT/in; boxed -- sh -c 'cat /dev/stdin >/dev/stdout' <$OUT/in >$OUT/out; cat $OUT/out";
        assert_eq!(with_boxed(scratch, copy), "in\n");
        if needs::that(has_landlock(scratch, 3), "Landlock 3") {
            assert!(!succeeds(scratch, "<$OUT/in", "--sandbox", "echo x >/proc/self/fd/0"));
            assert!(succeeds(scratch, "<$OUT/in", "", "echo x >/proc/self/fd/0"));
        }
    });
}

#[test]
fn home_and_caches_take_writes_that_last_for_the_attempt_alone() {
    each_user(|scratch| {
        scratch.sh("mkdir ~/.cache $OUT/cargo; echo old | tee ~/.cache/f ~/gone $OUT/cargo/f; touch $OUT/cargo/credentials.toml");
        let cargo = scratch.out.join("cargo");
        let before = [&scratch.home, &cargo].map(|dir| Snapshot::exact(dir));
        let script = "rm ~/gone; echo new | tee -a ~/.cache/f $CARGO_HOME/f /tmp/f >f; ls $CARGO_HOME";
        let verify = "--verify=cat ~/.cache/f $CARGO_HOME/f /tmp/f >seen";
        let outcome = scratch.builder(&["--sandbox", verify], script).env("CARGO_HOME", &cargo).run().succeeds();
        assert_eq!((&*outcome.stdout, &*scratch.read("seen")), ("f\n", "old\nnew\nold\nnew\nnew\n"));
        assert_eq!(scratch.changes(&["path"]), ["f", "seen"]);
        Snapshot::exact(&scratch.home).assert_same(&before[0]);
        Snapshot::exact(&cargo).assert_same(&before[1]);
    });
}

#[test]
fn a_home_may_be_a_symlink_the_tree_or_nothing() {
    each_user(|scratch| {
        let script = r#"
            ln -s ../home $OUT/link; echo kept >~/f; mkdir .ssh
            HOME=$OUT/link boxed -- sh -c 'cat ~/f'
            HOME=$TREE boxed -- sh -c 'touch ~/made; ls -A'
            for home in / /tmp $OUT/missing; do HOME=$home boxed -- sh -c 'touch ~/f; echo ~; test ! -e $OUT/link'; done"#;
        assert_eq!(with_boxed(scratch, script), "kept\nmade\n/tmp\n/tmp\n/tmp\n");
    });
}

#[test]
fn credential_stores_and_our_own_state_are_hidden() {
    each_user(|scratch| {
        scratch.sh("cd; mkdir -p .ssh .config/gh dotfiles/aws; ln -s dotfiles/aws .aws; touch .ssh/id .config/gh/hosts .aws/key .netrc");
        for options in ["", "--read ~", "--write ~"] {
            for path in [".ssh/id", ".config/gh/hosts", ".aws/key", "dotfiles/aws/key", ".netrc"] {
                guards(scratch, options, &format!("cat ~/{path}"));
            }
        }
        for options in ["", "--read $OUT/..", "--write $OUT/.."] {
            guards(scratch, options, r#"test -n "$(ls $TREE/../state)""#);
        }
    });
}

#[test]
fn read_write_and_hide_adjust_what_is_seen() {
    each_user(|scratch| {
        scratch.sh("mkdir ~/.ssh ~/notes $OUT/dir; touch ~/.ssh/id ~/notes/f $OUT/dir/secret; echo host >~/.ssh/known");
        guards(scratch, "--hide ~/notes", "cat ~/notes/f");
        guards(scratch, "--read ~/.ssh/known", "cat ~/.ssh/id");
        guards(scratch, "--read $OUT --hide $OUT/dir/secret", "cat $OUT/dir/secret");
        guards(scratch, "--write $OUT --hide $OUT/dir/secret", "cat $OUT/dir/secret");
        guards(scratch, "--write $OUT --read $OUT/dir", "touch $OUT/dir/new");
        let script = "
            boxed --read ~/.ssh/known -- cat ~/.ssh/known
            boxed --read ~/.ssh -- ls ~/.ssh
            boxed --write $OUT/dir -- sh -c 'echo real >$OUT/dir/f; exit 1' || cat $OUT/dir/f";
        assert_eq!(with_boxed(scratch, script), "host\nid\nknown\nreal\n");
    });
}

#[test]
fn a_directory_on_path_brings_its_libraries_and_no_other_neighbour() {
    each_user(|scratch| {
        let script = r#"
            mkdir -p $OUT/v1/bin $OUT/v1/lib $OUT/v1/private $OUT/other; ln -s v1 $OUT/current; ln -s $OUT/other planted
            printf '#!/bin/sh\nls $OUT $OUT/v1\n' >$OUT/v1/lib/tool; chmod +x $OUT/v1/lib/tool; ln -s ../lib/tool $OUT/v1/bin
            PATH=$OUT/current/bin:$TREE/planted:/tmp:$PATH boxed -- tool | grep -v /"#;
        assert_eq!(with_boxed(scratch, script), "current\nv1\n\nbin\nlib\n");
    });
}

#[test]
fn a_look_alike_of_the_tree_cannot_be_left_for_the_verifier() {
    each_user(|scratch| {
        let script = "touch bad; top=${TREE%/*}; mv $top $top.moved; mkdir -p $TREE";
        boxed(scratch, &["--verify=test ! -e bad"], script).exits(125).says("no longer at its place");
        assert_eq!(scratch.sh("ls"), "");
    });
}

/// Runs `script` as uid 0 with an empty `/etc` and `/opt` of its own.
fn with_own_system(scratch: &Scratch, script: &str) -> String {
    let script = format!("mount -t tmpfs -o mode=755 x /opt; mount -t tmpfs -o mode=755 x /etc; {script}");
    let namespaces = if is_root() { "-m" } else { "-rm" };
    scratch.command("unshare").args([namespaces, "sh", "-ec", &script]).run().succeeds().stdout
}

#[test]
fn root_can_neither_write_to_the_system_nor_read_its_secrets() {
    if !needs::tool("unshare") {
        return;
    }
    each_user(|scratch| {
        let script = r#"
            echo public >/etc/public; echo secret >/etc/secret; chmod 600 /etc/secret; echo hidden >/opt/hidden
            mkdir /opt/sub; mount -t tmpfs x /opt/sub
            try='cat /etc/public /etc/secret /opt/hidden; for dir in /etc /opt /opt/sub; do touch $dir/f && echo $dir; done; :'
            "$OVERLAY_RUN" --sandbox --hide /opt/hidden -- sh -c "$try"; echo; "$OVERLAY_RUN" -- sh -c "$try""#;
        assert_eq!(with_own_system(scratch, script), "public\n\npublic\nsecret\nhidden\n/etc\n/opt\n/opt/sub\n");
    });
}

#[test]
fn with_the_network_resolv_conf_can_be_a_symlink() {
    if !needs::tool("unshare") {
        return;
    }
    each_user(|scratch| {
        let script = r#"
            mkdir $OUT/resolve; echo nameserver >$OUT/resolve/stub; touch $OUT/resolve/other
            ln -s ..$OUT/resolve/stub /etc/resolv.conf
            "$OVERLAY_RUN" --sandbox --net -- sh -c "cat /etc/resolv.conf; ls $OUT/resolve""#;
        assert_eq!(with_own_system(scratch, script), "nameserver\nstub\n");
    });
}

#[test]
fn write_does_not_let_a_hidden_file_or_the_tree_be_moved() {
    each_user(|scratch| {
        scratch.sh("mkdir -p $OUT/a/b $OUT/free $OUT/src/tree; touch $OUT/a/b/secret");
        for dir in ["a", "a/b"] {
            let there_and_back = format!("mv -T $OUT/{dir} $OUT/{dir}.moved; mv -T $OUT/{dir}.moved $OUT/{dir}");
            guards(scratch, "--write $OUT --hide $OUT/a/b/secret", &there_and_back);
        }
        let script = "cd $OUT/src/tree
            boxed --write $OUT -- sh -ec 'mv $OUT/src $OUT/moved || touch f $OUT/src/real; mv $OUT/free $OUT/freed'
            cd $OUT; find a src -type f | sort; ls -d free*";
        assert_eq!(with_boxed(scratch, script), "a/b/secret\nsrc/real\nsrc/tree/f\nfreed\n");
    });
}

#[test]
fn root_cannot_change_the_null_device_through_stdio() {
    if !(needs::root() && needs::tool("unshare")) {
        return;
    }
    // The only /dev/null within reach is the test's own.
    let script = r#"
        mount -t tmpfs x $OUT; mknod -m 666 $OUT/null c 1 3; mount --bind $OUT/null /dev/null
        test $OUT/null -ef /dev/null
        for options in --sandbox ""; do
            "$OVERLAY_RUN" $options --verify 'cat; chmod 600 /dev/stdin; :' -- sh -c 'chmod 600 /dev/stdout; echo x' >/dev/null
            stat -c %a $OUT/null
        done"#;
    let scratch = Scratch::new();
    let outcome = scratch.command("unshare").args(["-m", "sh", "-ec", script]).run().succeeds();
    assert_eq!(outcome.stdout, "666\n600\n");
}
