//! What a sandboxed step can reach beyond files: servers, processes, variables and the kernel.

use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use crate::sandbox::{boxed, guards, has_landlock, install, on_terminal, succeeds, with_boxed, without_landlock};
use crate::support::{Run, each_user, is_root, needs};

/// `dial ADDRESS [serve]` connects to a port of the loopback, a path or an `@abstract` name, perhaps serving it first.
pub const DIAL: &str = r#"
    struct sockaddr_un to = {AF_UNIX};
    int port = atoi(argv[1]), length = port ? 16 : 2 + strlen(argv[1]);
    if (port) to.sun_family = AF_INET, memcpy(to.sun_path, (char[]){port >> 8, port, 127, 0, 0, 1}, 6);
    else strcpy(to.sun_path, argv[1]), to.sun_path[0] *= argv[1][0] != '@';
    int server = socket(to.sun_family, SOCK_STREAM, 0), client = socket(to.sun_family, SOCK_STREAM, 0);
    if (argc > 2) assert(!bind(server, (void *)&to, length) && !listen(server, 1));
    return connect(client, (void *)&to, length) != 0;"#;

#[test]
fn the_hosts_tcp_servers_need_net_and_a_steps_own_do_not() {
    each_user(|scratch| {
        install(scratch, "dial", DIAL);
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let dial = format!("dial {}", server.local_addr().unwrap().port());
        guards(scratch, "", &dial);
        boxed(scratch, &["--net"], &dial).succeeds();
        boxed(scratch, &[], &format!("{dial} serve; for at in /tmp/s ~/s s @s; do dial $at serve; done; rm s"))
            .succeeds();
    });
}

#[test]
fn the_hosts_unix_sockets_are_out_of_reach_wherever_they_lie() {
    each_user(|scratch| {
        install(scratch, "dial", DIAL);
        let _servers = [&scratch.out, &scratch.home, &scratch.tree, &scratch.out.join("../bin")]
            .map(|dir| UnixListener::bind(dir.join("s")).unwrap());
        for net in ["", "--net"] {
            for (options, path) in [("", "$OUT/s"), ("--read $OUT", "$OUT/s"), ("--read $OUT/s", "$OUT/s")] {
                guards(scratch, &format!("{net} {options}"), &format!("dial {path}"));
            }
            guards(scratch, net, "dial ~/s");
            guards(scratch, net, "dial $OUT/../bin/s");
            assert!(!succeeds(scratch, &without_landlock(scratch), &format!("--sandbox {net}"), "dial s"));
        }
        scratch.sh("dial s");
        boxed(scratch, &["--write=../out/s"], "dial $OUT/s").succeeds();
    });
}

#[test]
fn a_socket_in_a_system_directory_is_out_of_reach_where_landlock_knows_how() {
    each_user(|scratch| {
        if needs::tool("unshare") && needs::that(has_landlock(scratch, 9), "Landlock 9") {
            install(scratch, "dial", DIAL);
            let _server = UnixListener::bind(scratch.out.join("s")).unwrap();
            let prefix = r#"unshare -rm sh -ec 'mount --bind $OUT /opt; exec "$@"' sh"#;
            assert!(!succeeds(scratch, prefix, "--sandbox", "dial /opt/s"));
            assert!(succeeds(scratch, prefix, "", "dial /opt/s"));
        }
    });
}

#[test]
fn the_hosts_abstract_sockets_are_out_of_reach() {
    each_user(|scratch| {
        install(scratch, "dial", DIAL);
        let name = scratch.out.to_str().unwrap();
        let _server = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
        guards(scratch, "", "dial @$OUT");
        if needs::that(has_landlock(scratch, 6), "Landlock 6") {
            assert!(!succeeds(scratch, "", "--sandbox --net --env OUT", "dial @$OUT"));
        }
    });
}

#[test]
fn only_listed_and_named_variables_get_in() {
    each_user(|scratch| {
        let search = "cat /proc/[0-9]*/environ | grep -q hunter[2]";
        assert!(!succeeds(scratch, "TOKEN=hunter2", "--sandbox", search));
        assert!(succeeds(scratch, "TOKEN=hunter2", "--sandbox --env TOKEN", search));
        assert!(succeeds(scratch, "TOKEN=hunter2", "", "grep -q hunter[2] /proc/self/environ"));
        let script = r#"
            export GIT_DIR=x; show='echo "$A $TZ ${UNSET-unset} ${GIT_DIR-unset} $GIT_TERMINAL_PROMPT"'
            boxed --env A=b=c --env UNSET --env GIT_TERMINAL_PROMPT=1 -- sh -c "$show"
            boxed --keep-git-env -- sh -c "$show""#;
        assert_eq!(with_boxed(scratch, script), "b=c UTC unset unset 0\n UTC unset x 0\n");
    });
}

#[test]
fn the_callers_processes_cannot_be_signalled() {
    each_user(|scratch| {
        // Each script has a session of its own, so its process group holds only it and the attempt.
        let script = |prefix: &str, options: &str| {
            let run = format!(r#"{prefix} "$OVERLAY_RUN" {options} -- sh -c "kill -URG $$; kill -URG 0; :""#);
            scratch.sh(&format!("trap 'echo signalled' URG; {run}"))
        };
        assert_eq!(script("", "--sandbox"), "");
        assert_eq!(script(&without_landlock(scratch), "--sandbox"), "");
        assert_eq!(script("", ""), "signalled\n");
    });
}

#[test]
fn the_callers_processes_cannot_be_reniced() {
    if !needs::tool("renice") {
        return;
    }
    each_user(|scratch| {
        // Each script has a session of its own, so its process group holds only it and the attempt.
        let lower = |options: &str| {
            let run = format!(r#""$OVERLAY_RUN" {options} -- sh -c 'renice -n 19 -g 0; :' >&2"#);
            scratch.sh(&format!("{run}; nice"))
        };
        assert_eq!(lower("--sandbox"), scratch.sh("nice"));
        assert_eq!(lower(""), "19\n");
        assert_eq!(with_boxed(scratch, "boxed -- nice -n 40 nice"), "19\n");
    });
}

#[test]
fn init_is_no_way_out() {
    each_user(|scratch| {
        let seize =
            format!("return syscall({}, {}L, atol(argv[1]), 0L, 0L) != 0;", libc::SYS_ptrace, libc::PTRACE_SEIZE);
        install(scratch, "seize", &seize);
        for action in [
            "ls /proc/$pid/fd/",
            "ls /proc/$pid/root/",
            "cat /proc/$pid/environ",
            ": </proc/$pid/mem",
            "exec seize $pid",
        ] {
            for prefix in [String::new(), without_landlock(scratch)] {
                assert!(!succeeds(scratch, &prefix, "--sandbox", &format!("pid=1; {action}")), "{action}");
                assert!(succeeds(scratch, &prefix, "--sandbox", &format!("sleep 9 & pid=$!; {action}")), "{action}");
            }
        }
    });
}

#[test]
fn nothing_outlives_its_step() {
    each_user(|scratch| {
        let daemon = "exec 9>$OUT/lock; flock 9; setsid sh -c 'read -r _ <$OUT/fifo' >/dev/null 2>&1 &";
        scratch.sh("mkfifo $OUT/fifo");
        boxed(scratch, &["--write=../out"], daemon).succeeds();
        scratch.sh("flock -n $OUT/lock true");
        scratch.sh(daemon);
        let held =
            scratch.command("sh").args(["-c", "flock -n $OUT/lock true; held=$?; echo >$OUT/fifo; exit $held"]).run();
        held.exits(1);
    });
}

#[test]
fn the_mounts_cannot_be_undone() {
    if !needs::tool("unshare") {
        return;
    }
    each_user(|scratch| {
        guards(scratch, "", "unshare -rm sh -ec 'mount -t tmpfs x ~; umount ~'");
        guards(scratch, "", "unshare -U true");
        if is_root() {
            guards(scratch, "", "cd /; umount -l $TREE");
        }
        boxed(scratch, &[], "cd /; for dir in $TREE ~ /proc /usr; do umount -l $dir && exit 1; done; :").succeeds();
    });
}

#[test]
fn a_step_has_no_privilege_and_namespaces_of_its_own() {
    each_user(|scratch| {
        let status = boxed(scratch, &[], "grep -E '^(Cap|NoNewPrivs)' /proc/self/status | cut -f2").succeeds().stdout;
        assert_eq!(status, "0000000000000000\n".repeat(5) + "1\n");
        // Only the devices' own mounts allow devices, and only a covered /proc is writable.
        let lax = "cut -d' ' -f5,6 /proc/self/mountinfo | grep -v -e nosuid,nodev -e '^/[^ ]* ro,nosuid' || :";
        assert_eq!(boxed(scratch, &[], lax).succeeds().stdout, "");
        boxed(scratch, &[], "test ! -w /proc/sys/kernel/core_pattern; test ! -w /; test ! -w /dev").succeeds();
        for kind in ["ipc", "uts", "net"] {
            let own = std::fs::read_link(format!("/proc/self/ns/{kind}")).unwrap();
            guards(scratch, "", &format!("test $(readlink /proc/self/ns/{kind}) = '{}'", own.display()));
        }
    });
}

#[test]
fn the_keyring_bpf_and_modules_are_refused() {
    each_user(|scratch| {
        // No call can do anything with these arguments, so all that differs is the error.
        install(scratch, "call", "return syscall(atol(argv[1]), -1L, 0L, 0L, 0L, 0L) < 0 && errno == EPERM;");
        let privileged = [libc::SYS_bpf, libc::SYS_init_module, libc::SYS_finit_module, libc::SYS_delete_module];
        for call in [libc::SYS_keyctl, libc::SYS_add_key, libc::SYS_request_key].into_iter().chain(privileged) {
            let action = format!("call {call}");
            if is_root() || !privileged.contains(&call) {
                guards(scratch, "", &action);
            } else {
                assert!(!succeeds(scratch, "", "--sandbox", &action));
            }
        }
    });
}

#[test]
fn no_key_can_be_pushed_into_the_terminal() {
    each_user(|scratch| {
        // A kernel that has the feature switched off says EIO. The upper half of the request must not get it through.
        let (call, request) = (libc::SYS_ioctl, libc::TIOCSTI);
        let push = format!(
            r#"puts(syscall({call}, 0, {request} | atol(argv[1]) << 32, "x") && errno == EPERM ? "refused" : "let by");"#
        );
        install(scratch, "push", &push);
        let script =
            r#"for high in 0 1; do "$OVERLAY_RUN" --sandbox -- push $high; "$OVERLAY_RUN" -- push $high; done"#;
        assert_eq!(on_terminal(scratch, script, ""), "refused\nlet by\n".repeat(2));
    });
}
