//! The sandbox as a whole: what works inside it, its limits, and that no command runs behind half a wall.
//!
//! Also the helpers by which `sandbox_files` and `sandbox_reach` try each guard beside a control.

use std::io::Write;

use crate::filesystem::compile;
use crate::support::{Outcome, Run, Scratch, Snapshot, each_user, is_root, needs, pty};

/// `failing CALL ERRNO BITS COMMAND...` runs a command for which that system call fails, if its first argument has BITS.
const FAILING: &str = r#"
    struct { unsigned short code; unsigned char yes, no; unsigned k; } filter[] = {
        {0x20, 0, 0, 0}, {0x15, 0, 4, atoi(argv[1])}, {0x20, 0, 0, 16}, {0x54, 0, 0, atoi(argv[3])},
        {0x15, 0, 1, atoi(argv[3])}, {6, 0, 0, 0x50000 | atoi(argv[2])}, {6, 0, 0, 0x7fff0000}};
    struct { unsigned short length; void *filter; } program = {7, filter};
    int prctl(int, ...);
    assert(!prctl(38, 1L, 0L, 0L, 0L) && !prctl(22, 2L, &program));
    execvp(argv[4], argv + 4);
    return 99;"#;

/// Compiles a C program onto the scratch's `PATH`.
pub fn install(scratch: &Scratch, name: &str, body: &str) {
    compile(scratch, name, body);
    scratch.sh(&format!(r#"mv "$OUT/{name}" "$OUT/../bin""#));
}

/// Whether the kernel's Landlock has at least this version.
pub fn has_landlock(scratch: &Scratch, version: u32) -> bool {
    let ask = format!("return syscall({}, 0L, 0L, 1L) < {version};", libc::SYS_landlock_create_ruleset);
    install(scratch, "has-landlock", &ask);
    scratch.command("has-landlock").run().status.success()
}

/// Runs `script` plainly. In it, `boxed [OPTION...] -- COMMAND` runs a sandboxed attempt that knows `$OUT` and `$TREE`.
#[track_caller]
pub fn with_boxed(scratch: &Scratch, script: &str) -> String {
    scratch.sh(&format!(r#"boxed() {{ "$OVERLAY_RUN" --sandbox --env OUT --env TREE "$@"; }}; {script}"#))
}

pub fn boxed(scratch: &Scratch, options: &[&str], script: &str) -> Outcome {
    scratch.attempt(&[&["--sandbox", "--env=OUT", "--env=TREE"], options].concat(), script)
}

/// The words that run a command as if the kernel had no Landlock, so that the first wall is seen to hold alone.
pub fn without_landlock(scratch: &Scratch) -> String {
    if !scratch.out.join("../bin/failing").exists() {
        install(scratch, "failing", FAILING);
    }
    format!("failing {} {} 0", libc::SYS_landlock_create_ruleset, libc::ENOSYS)
}

/// Whether `action` succeeds in an attempt with these options, which are shell words, started through `prefix`.
#[track_caller]
pub fn succeeds(scratch: &Scratch, prefix: &str, options: &str, action: &str) -> bool {
    let tried = r#"sh -c 'sh -ec "$0" >&2 && echo yes || echo no' "$0""#;
    let script = format!(r#"{prefix} "$OVERLAY_RUN" --on-success=rollback {options} -- {tried}"#);
    let outcome = scratch.command("sh").args(["-ec", &script, action]).run().succeeds();
    assert!(matches!(&*outcome.stdout, "yes\n" | "no\n"), "{outcome}");
    outcome.stdout == "yes\n"
}

/// Asserts that `action` fails in the sandbox, with Landlock and without, and succeeds in an attempt that has none.
#[track_caller]
pub fn guards(scratch: &Scratch, options: &str, action: &str) {
    let options = format!("--sandbox --env OUT --env TREE {options}");
    for prefix in [String::new(), without_landlock(scratch)] {
        assert!(!succeeds(scratch, &prefix, &options, action), "`{action}` got through `{prefix} {options}`");
    }
    assert!(succeeds(scratch, "", "", action), "`{action}` fails even without the sandbox");
}

#[test]
fn a_wall_that_cannot_be_raised_stops_the_run_before_the_command() {
    each_user(|scratch| {
        install(scratch, "failing", FAILING);
        let mut walls = vec![
            (libc::SYS_pivot_root, 0, "root directory"),
            (libc::SYS_fsopen, 0, "root directory"),
            (libc::SYS_open_tree, 0, "in the sandbox"),
            (libc::SYS_mount_setattr, 0, "in the sandbox"),
            (libc::SYS_clone, libc::CLONE_NEWPID, "PID, IPC and UTS"),
            (libc::SYS_unshare, libc::CLONE_NEWIPC, "PID, IPC and UTS"),
            (libc::SYS_unshare, libc::CLONE_NEWUTS, "PID, IPC and UTS"),
            (libc::SYS_unshare, libc::CLONE_NEWNET, "private network"),
            (libc::SYS_capset, 0, "privileges"),
            (libc::SYS_seccomp, 0, "seccomp filter"),
            (libc::SYS_landlock_create_ruleset, 0, "Landlock"),
        ];
        if has_landlock(scratch, 2) {
            walls.push((libc::SYS_landlock_restrict_self, 0, "Landlock"));
        }
        for (call, bits, wall) in walls {
            let mut command = scratch.command("failing");
            command.args([call, libc::EPERM as _, bits as _].map(|number| number.to_string()));
            let script = r#"exec "$OVERLAY_RUN" --sandbox -- sh -c 'echo ran; touch ran'"#;
            assert_eq!(command.args(["sh", "-c", script]).run().exits(125).says(wall).says("hint: ").stdout, "");
            assert_eq!(scratch.sh("ls -A"), "");
        }
    });
}

#[test]
fn a_masked_proc_stops_a_sandboxed_run_where_another_would_go_on() {
    if !needs::tool("unshare") {
        return;
    }
    each_user(|scratch| {
        let run = |options: &str| {
            let script = format!(r#"mount -t tmpfs x /proc/fs; exec unshare -r "$OVERLAY_RUN" {options} -- echo ran"#);
            scratch.command("unshare").args(["-rm", "sh", "-ec", &script]).run()
        };
        assert_eq!(run("--sandbox").exits(125).says("private /proc").stdout, "");
        assert_eq!(run("").succeeds().stdout, "ran\n");
    });
}

#[test]
fn options_that_cannot_be_honoured_are_refused() {
    each_user(|scratch| {
        scratch.sh(r#"touch f; mkdir -p "$OVERLAY_RUN_STATE_DIR""#);
        let state = format!("--read={}", scratch.state.display());
        for (options, why) in [
            (&["--read=../missing"][..], "No such file"),
            (&["--write=f"], "it is in the tree"),
            (&["--read=/"], "has its own"),
            (&["--write=/proc/sys"], "has its own"),
            (&["--hide=/dev/null"], "has its own"),
            (&["--read=../out", "--hide=../out"], "names it too"),
            (&[&state], "state directory"),
            (&["--env==x"], "not the name of a variable"),
        ] {
            let outcome = boxed(scratch, options, "echo ran").says(why);
            assert!(!outcome.status.success() && outcome.stdout.is_empty(), "{outcome}");
        }
    });
}

#[test]
fn throwaway_space_has_the_layers_limits() {
    each_user(|scratch| {
        for dir in ["/tmp", "/var/tmp", "/run", "/dev/shm", "~"] {
            let (large, many) = (format!("head -c 3000000 /dev/zero >{dir}/f"), format!("cd {dir}; touch $(seq 60)"));
            for (limit, script) in [("--max-size=1M", large), ("--max-files=50", many)] {
                boxed(scratch, &[], &script).succeeds();
                let outcome = boxed(scratch, &[limit], &script).says("No space left on device");
                assert!(!outcome.status.success(), "{outcome}");
            }
        }
        boxed(scratch, &["--max-size=1M"], "touch f; head -c 3000000 /dev/zero >~/f || true").says("--max-size");
        assert_eq!(scratch.sh("ls -A . ~ | grep -c f$ || true"), "0\n");
    });
}

#[test]
fn a_step_can_have_only_so_many_processes() {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let version: Vec<u32> = release.split(['.', '-']).take(2).filter_map(|number| number.parse().ok()).collect();
    if is_root() && !needs::that(version >= vec![6, 14], "Linux 6.14") {
        return;
    }
    each_user(|scratch| {
        // Children that have ended count until they are reaped, and cost next to nothing.
        let spawn =
            "for (int n = atoi(argv[1]); n--;) { int pid = vfork(); if (!pid) _exit(0); if (pid < 0) return 1; }";
        install(scratch, "spawn", spawn);
        let of_the_host = scratch.sh("cat /proc/sys/kernel/pid_max");
        boxed(scratch, &[], "spawn 500; if spawn 8300; then exit 1; fi").succeeds();
        scratch.attempt(&[], "spawn 8300").succeeds();
        assert_eq!(scratch.sh("cat /proc/sys/kernel/pid_max"), of_the_host);
    });
}

#[test]
fn a_fixer_reads_the_failure_log_and_every_step_is_confined() {
    each_user(|scratch| {
        for state in [scratch.state.clone(), scratch.home.join("state"), scratch.tree.join("state")] {
            let confined = format!("test ! -e {} && test ! -e $OUT", state.display());
            let verify = format!("--verify={confined} && echo broken && test -e fixed");
            let fix = format!(
                r#"--fix={confined} && cd "$(dirname $OVERLAY_RUN_FAILURE_LOG)" && ! touch x && cat * >$TREE/fixed"#
            );
            let mut run = scratch.builder(&["--sandbox", "--env=OUT", "--env=TREE", &verify, &fix], "rm -f fixed");
            run.env("OVERLAY_RUN_STATE_DIR", state).run().succeeds();
            assert_eq!(scratch.read("fixed"), "broken\n");
        }
    });
}

#[test]
fn racers_share_no_throwaway_space() {
    each_user(|scratch| {
        let home = Snapshot::exact(&scratch.home);
        let racer = |n| format!("--try=echo {n} >>~/f; echo {n} >>/tmp/f; sleep 0.2; cat ~/f /tmp/f >f; test {n} = 3");
        scratch.overlay(&["race", "--sandbox"]).args((1..=4).map(racer)).run().succeeds();
        assert_eq!(scratch.read("f"), "3\n3\n");
        Snapshot::exact(&scratch.home).assert_same(&home);
    });
}

#[test]
fn git_commits_in_a_linked_worktree_under_home_with_its_hooks_confined() {
    each_user(|scratch| {
        let script = r#"
            git init -q; git commit -q --allow-empty -m base; git worktree add -q ~/src/linked
            printf '#!/bin/sh\ntouch ~/hooked; test ! -e "$OUT"\n' >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit
            cd ~/src/linked
            boxed -- sh -c 'echo 1 >a; git add a; git commit -qm own'
            boxed --git-commit ours -- sh -c 'echo 2 >b'
            boxed --name kept --on-success=keep -- sh -c 'echo 3 >c'
            "$OVERLAY_RUN" export kept --branch exported >/dev/null
            git log --format='%s by %an'; git status --short; git ls-tree --name-only exported; ls ~; git fsck"#;
        assert_eq!(with_boxed(scratch, script), "ours by Test\nown by Test\nbase by Test\na\nb\nc\nsrc\n");
    });
}

/// Types `keys` at `script`, which runs with job control on a terminal of its own, and returns its stdout.
pub fn on_terminal(scratch: &Scratch, script: &str, keys: &str) -> String {
    let (mut keyboard, tty) = pty::open();
    keyboard.write_all(keys.as_bytes()).unwrap();
    // The first word goes to `setsid`.
    let mut command = scratch.command("--ctty");
    command.args(["sh", "-c", &format!("exec 2>/dev/tty; set -m; {script}")]).stdin(tty).run().stdout
}

#[test]
fn an_interactive_shell_has_its_terminal_and_its_pid_namespace() {
    each_user(|scratch| {
        let script = r#""$OVERLAY_RUN" --sandbox -- sh; echo "ended $?"; read -r line; echo "$line""#;
        let keys = "echo $$; stty -g </dev/tty >/dev/stderr && touch f; exit 0\nafterwards\n";
        assert_eq!(on_terminal(scratch, script, keys), "2\nended 0\nafterwards\n");
        assert_eq!(scratch.sh("ls"), "f\n");
    });
}
