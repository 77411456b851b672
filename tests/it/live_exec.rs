//! Live attempts: `start`, `exec` and `stop`, the server's life, and its socket.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Command;
use std::time::{Duration, Instant};

use overlay_run::{ExecOptions, StartOptions, Step, StopOptions, Tree, TreeOptions};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open, pidfd_send_signal};

use crate::sandbox::install;
use crate::support::hosts::{each_user_elsewhere, keep_mounts_private};
use crate::support::{Outcome, Run, Running, Scratch, each_user, needs};
use crate::terminal::Session;

/// A sandbox in which scripts can use `$OUT`, `$OVERLAY_RUN` and `pause`.
pub const BOXED: &[&str] = &["--sandbox", "--env=OUT", "--env=OVERLAY_RUN", "--write=../out"];
const BOTH: [&[&str]; 2] = [&[], BOXED];
/// Leaves a process in a session of its own, which holds `$OUT/lock`.
const DAEMON: &str = "exec 9>$OUT/lock; flock 9; setsid sleep 600 >/dev/null 2>&1 &";

/// The live attempt `a`. Dropping this stops it.
pub struct Live<'a>(&'a Scratch);

impl<'a> Live<'a> {
    #[track_caller]
    pub fn start(scratch: &'a Scratch, options: &[&str]) -> Self {
        let live = Self(scratch);
        assert_eq!(scratch.overlay(&["start", "a"]).args(options).run().succeeds().stdout, "a\n");
        live
    }

    pub fn exec(&self, options: &[&str], script: &str) -> Command {
        let mut command = self.0.overlay(&["exec", "a"]);
        command.args(options).args(["--", "sh", "-ec", script]);
        command
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.exec(&[], script).run().succeeds().stdout
    }

    /// Starts a command that runs `script`, and then stays attached.
    #[track_caller]
    fn attach(&self, options: &[&str], script: &str) -> Running {
        let mut running = self.exec(options, &format!("{script}\npause; sleep 600; :")).start();
        self.0.while_paused(&mut running, |_| {});
        running
    }

    fn listed(&self) -> serde_json::Value {
        self.0.json(&["list", "--json"])[0].clone()
    }

    fn signal_server(&self, signal: Signal) {
        let server = Pid::from_raw(self.listed()["server"].as_i64().unwrap() as i32).unwrap();
        pidfd_send_signal(pidfd_open(server, PidfdFlags::empty()).unwrap(), signal).unwrap();
    }
}

impl Drop for Live<'_> {
    fn drop(&mut self) {
        let _ = self.0.overlay(&["stop", "a"]).output();
    }
}

#[track_caller]
fn verb(scratch: &Scratch, words: &str) -> Outcome {
    scratch.overlay(&Vec::from_iter(words.split(' '))).run()
}

fn daemon_lives(scratch: &Scratch) -> bool {
    !scratch.command("sh").args(["-c", "flock -n $OUT/lock true"]).run().status.success()
}

#[track_caller]
pub fn eventually(what: &str, is_so: impl Fn() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < Duration::from_secs(30), "still not so: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn exec_passes_on_arguments_stdio_directory_umask_and_status() {
    each_user(|scratch| {
        scratch.sh("git init -q; mkdir sub; echo >plain");
        for options in BOTH {
            let live = Live::start(scratch, options);
            let script = r#"cd sub; umask 027; ulimit -n 99; echo in | "$OVERLAY_RUN" exec a -- sh -c '
                printf "[%s]" "$@" | od -An -c | tr -d " "; cat; echo ${PWD##*/}; umask; ulimit -n; echo err >&2
                exit 7' sh '' 'a b' "$(printf '\377')" 2>&1 || echo $?"#;
            assert_eq!(scratch.sh(script), "[][ab][377]\nin\nsub\n0027\n99\nerr\n7\n");
            verb(scratch, "exec a -- no-such-command").exits(127).says("no-such-command");
            verb(scratch, "exec a -- ./plain").exits(126);
            live.exec(&[], "kill -USR1 $$").run().exits(138);
            live.exec(&["--timeout=0.1"], "sleep 600; :").run().exits(124).says("timed out");
            live.sh("true");
        }
        verb(scratch, "exec unknown -- true").exits(125).says("unknown");
    });
}

#[test]
fn exec_has_the_terminal_and_job_control() {
    each_user(|scratch| {
        for options in BOTH {
            let _live = Live::start(scratch, options);
            let exec = r#""$OVERLAY_RUN" exec a -- sh -c "$BUILDER"; echo $?"#;
            let script = format!("{exec}; pause; fg >/dev/null; echo $?");
            let mut session = Session::start(scratch, &script, r#"echo >$OUT/.paused; read -r a </dev/tty; echo $a"#);
            session.press_when_paused(scratch, "\x1a");
            session.press_when_paused(scratch, "resumed\n");
            assert_eq!(session.output(), "148\nresumed\n0\n");
            let builder = "trap 'echo INT; exit 3' INT; echo >$OUT/.paused; while :; do sleep 0.05; done";
            let mut session = Session::start(scratch, exec, builder);
            session.press_when_paused(scratch, "\x03");
            assert_eq!(session.output(), "INT\n3\n");
            // Neither builder took its answer from `pause`.
            scratch.sh("read -r _ <$OUT/.resume; read -r _ <$OUT/.resume");
        }
    });
}

#[test]
fn a_signal_reaches_the_command_and_one_that_ends_it_ends_its_children() {
    each_user(|scratch| {
        for options in BOTH {
            let live = Live::start(scratch, options);
            let running = live.attach(&[], DAEMON);
            running.signal(Signal::TERM);
            running.finish().exits(143);
            assert!(!daemon_lives(scratch));
            let mut running = live.exec(&[], "trap 'exit 5' HUP; echo >$OUT/.paused; while :; do sleep 0.05; done");
            let mut running = running.start();
            scratch.while_paused(&mut running, |running| running.signal(Signal::HUP));
            running.finish().exits(5);
            scratch.sh("read -r _ <$OUT/.resume");
        }
    });
}

#[test]
fn commands_see_each_others_writes_and_the_background_lives_until_stop() {
    each_user(|scratch| {
        for options in BOTH {
            let live = Live::start(scratch, options);
            let mut first = live.exec(&[], "echo one >f; pause; cat f").start();
            scratch.while_paused(&mut first, |_| live.sh("echo two >>f"));
            assert_eq!(first.finish().succeeds().stdout, "one\ntwo\n");
            live.sh(DAEMON);
            live.sh("true");
            assert!(daemon_lives(scratch));
            let attached = live.attach(&[], "");
            verb(scratch, "stop").succeeds();
            assert!(!daemon_lives(scratch));
            attached.finish().exits(143).says("the attempt was stopped");
            assert_eq!((live.listed()["state"].as_str(), &*scratch.sh("ls")), (Some("kept"), ""));
        }
    });
}

#[test]
fn a_killed_server_ends_its_processes_and_leaves_the_attempt_kept() {
    each_user(|scratch| {
        for options in BOTH {
            let live = Live::start(scratch, options);
            live.sh(&format!("echo work >f; {DAEMON}"));
            let attached = live.attach(&[], "");
            live.signal_server(Signal::KILL);
            attached.finish().exits(125).says("the server of the attempt a has ended");
            eventually("the daemon is gone", || !daemon_lives(scratch));
            assert_eq!(live.sh("cat f; rm f"), "work\n");
        }
    });
}

#[test]
fn a_signal_to_the_callers_group_reaches_the_commands_children() {
    each_user(|scratch| {
        for options in BOTH {
            let live = Live::start(scratch, options);
            let mut running = live.exec(&[], "trap : TERM; sh -c 'pause; exec sleep 600' || echo $?").start();
            let group = Pid::from_child(&running.child);
            scratch.while_paused(&mut running, |_| kill_process_group(group, Signal::TERM).unwrap());
            assert_eq!(running.finish().succeeds().stdout, "143\n");
        }
    });
}

#[test]
fn removing_the_state_directory_ends_even_a_process_that_ignores_sigterm() {
    let scratch = &Scratch::new();
    let live = Live::start(scratch, &[]);
    live.sh(&format!("trap '' TERM; {DAEMON}"));
    let server = Pid::from_raw(live.listed()["server"].as_i64().unwrap() as i32).unwrap();
    let server = pidfd_open(server, PidfdFlags::empty()).unwrap();
    fs::remove_dir_all(&scratch.state).unwrap();
    eventually("the server is gone", || {
        poll(&mut [PollFd::new(&server, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    });
    assert!(!daemon_lives(scratch));
}

#[test]
fn a_killed_client_takes_only_its_own_command_with_it() {
    each_user(|scratch| {
        for options in BOTH {
            let live = Live::start(scratch, options);
            let server = live.listed()["server"].clone();
            for whole_group in [false, true] {
                let running = live.attach(&[], DAEMON);
                match whole_group {
                    true => kill_process_group(Pid::from_child(&running.child), Signal::KILL).unwrap(),
                    false => running.signal(Signal::KILL),
                }
                running.finish();
                eventually("the daemon is gone", || !daemon_lives(scratch));
            }
            live.sh("true");
            assert_eq!(live.listed()["server"], server);
        }
    });
}

#[test]
fn the_server_holds_nothing_of_its_caller_and_sleeps_when_idle() {
    each_user(|scratch| {
        let live = Live(scratch);
        let script = r#""$OVERLAY_RUN" start a 7>&1 8>$OUT/held | cat"#;
        assert_eq!(Session::start(scratch, script, "").output(), "a\n");
        live.sh("echo >f");
        let proc = format!("/proc/{}", live.listed()["server"]);
        assert_eq!(scratch.sh(&format!("ls -l {proc}/fd | grep -e /dev/pts -e /dev/tty -e held || :")), "");
        assert_eq!(scratch.sh(&format!("cut -d' ' -f7 {proc}/stat; readlink {proc}/cwd")), "0\n/\n");
        let switches = format!("cat {proc}/task/*/status | grep ctxt_switches || :");
        eventually("no thread wakes", || scratch.sh(&format!("{switches}; sleep 0.3")) == scratch.sh(&switches));
    });
}

#[test]
fn exec_leaves_no_process_for_init_to_reap() {
    each_user(|scratch| {
        let adopter = "int prctl(int, ...), wait(int *), orphans = -1; assert(!prctl(36, 1L));
            if (!fork()) execvp(argv[1], argv + 1);
            while (wait(0) > 0) orphans++;
            return orphans;";
        install(scratch, "adopter", adopter);
        for options in BOTH {
            let _live = Live::start(scratch, options);
            scratch.sh(r#"adopter "$OVERLAY_RUN" exec a -- true"#);
        }
    });
}

#[test]
fn commit_and_rollback_refuse_while_a_command_is_attached() {
    each_user(|scratch| {
        for (words, files) in [("rollback --to 1", ""), ("rollback", ""), ("commit", "f\n")] {
            let live = Live::start(scratch, &[]);
            verb(scratch, "checkpoint").succeeds();
            let attached = live.attach(&["--checkpoint"], "touch f");
            verb(scratch, words).exits(125).says("touch f").says("--stop");
            verb(scratch, &format!("{words} --stop")).succeeds();
            attached.finish().exits(143).says("the command was ended");
            assert_eq!(scratch.sh("ls"), files);
            if words.contains("--to") {
                assert_eq!(live.sh(r#"ls; "$OVERLAY_RUN" checkpoint"#), "2\n");
            }
        }
    });
}

#[test]
fn shell_joins_a_live_attempt_and_refuses_options_that_it_cannot_meet() {
    each_user(|scratch| {
        let live = Live::start(scratch, &[]);
        live.sh("echo one >f");
        assert_eq!(scratch.sh(r#"echo 'cat f; echo two >f; exit 4' | "$OVERLAY_RUN" shell || echo $?"#), "one\n4\n");
        assert_eq!(live.sh("cat f"), "two\n");
        verb(scratch, "shell --sandbox").exits(2).says("has no sandbox");
        drop(live);
        let _live = Live::start(scratch, BOXED);
        verb(scratch, "shell --sandbox").succeeds();
        verb(scratch, "shell --sandbox --hide f").exits(125).says("cannot change");
        verb(scratch, "start a --sandbox --net").exits(125).says("cannot change");
    });
}

#[test]
fn execs_that_race_to_make_an_attempt_live_share_one_server() {
    each_user(|scratch| {
        let live = Live(scratch);
        scratch.attempt(&["-k", "--name=a"], "echo >log").succeeds();
        let racers = Vec::from_iter((0..6).map(|_| live.exec(&[], "echo >>log").start()));
        racers.into_iter().for_each(|racer| drop(racer.finish().succeeds()));
        assert_eq!(live.sh("wc -l <log"), "7\n");
    });
}

#[test]
fn garbage_and_stalled_clients_harm_no_one() {
    each_user(|scratch| {
        let live = Live::start(scratch, &[]);
        let path = live.sh(r#"printf %s "$OVERLAY_RUN_SOCKET""#);
        let (dir, name) = path.rsplit_once('/').unwrap();
        let dir = File::open(dir).unwrap();
        let connect = || -> OwnedFd {
            let socket =
                rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None);
            let address = SocketAddrUnix::new(format!("/proc/self/fd/{}/{name}", dir.as_raw_fd())).unwrap();
            socket.inspect(|socket| rustix::net::connect(socket, &address).unwrap()).unwrap()
        };
        let attached = live.attach(&[], "");
        let _silent = Vec::from_iter((0..100).map(|_| connect()));
        let other_version = b"OVRN\x63\0\0\0{\"Stop\":{\"stop\":true}}";
        let nested = [&b"OVRN\x01\0\0\0"[..], &[b'['; 150_000]].concat();
        for packet in [&b"x"[..], b"OVRN\x01\0\0\0{", other_version, &nested] {
            let (socket, mut reply) = (connect(), [0; 512]);
            rustix::net::send(&socket, packet, SendFlags::NOSIGNAL).unwrap();
            let (length, _) = rustix::net::recv(&socket, &mut reply, RecvFlags::empty()).unwrap();
            assert!(String::from_utf8_lossy(&reply[..length]).contains("cannot read the request"));
        }
        // It never reads a reply, so the server hangs up on it in the end.
        let deaf = connect();
        while rustix::net::send(&deaf, b"OVRN\x01\0\0\0\"FillTrash\"", SendFlags::NOSIGNAL).is_ok() {}
        live.sh("true");
        attached.signal(Signal::TERM);
        assert_eq!(attached.finish().exits(143).stderr, "");
    });
}

#[test]
fn a_server_of_another_version_can_be_stopped() {
    each_user(|scratch| {
        let mock = r#"
            struct sockaddr_un at = {AF_UNIX};
            int server = socket(AF_UNIX, SOCK_SEQPACKET, 0);
            strcpy(at.sun_path, argv[1]);
            assert(!bind(server, (void *)&at, sizeof at) && !listen(server, 9) && !system("pause"));
            for (;;) send(accept(server, 0, 0), "OVRN\x63\0\0\0?", 9, MSG_NOSIGNAL);"#;
        install(scratch, "mock", mock);
        let path = Live::start(scratch, &[]).sh(r#"touch f; printf %s "$OVERLAY_RUN_SOCKET""#);
        let (dir, name) = path.rsplit_once('/').unwrap();
        let mut server = scratch.command("mock").arg(name).current_dir(dir).start();
        scratch.while_paused(&mut server, |_| {});
        verb(scratch, "exec a -- true").exits(125).says("another version").says("overlay-run stop a");
        verb(scratch, "stop a").succeeds();
        assert_eq!(std::os::unix::process::ExitStatusExt::signal(&server.finish().status), Some(libc::SIGTERM));

        let live = Live::start(scratch, &[]);
        live.signal_server(Signal::TERM);
        eventually("it is kept", || live.listed()["state"] == "kept");
        assert_eq!(live.sh("ls"), "f\n");
    });
}

#[test]
fn a_step_can_take_a_checkpoint_in_a_run_and_in_a_live_attempt() {
    each_user(|scratch| {
        let script = r#"echo one >f; "$OVERLAY_RUN" checkpoint -m first; echo two >f"#;
        for options in BOTH {
            for is_live in [false, true] {
                let live = if is_live { Live::start(scratch, options) } else { Live(scratch) };
                let run = || scratch.attempt(&[&["-k", "--name=a"], options].concat(), script).succeeds().stdout;
                assert_eq!(if is_live { live.sh(script) } else { run() }, "1\n");
                verb(scratch, "rollback --to 1").succeeds();
                assert_eq!(live.sh("cat f"), "one\n");
                verb(scratch, "rollback --no-trash").succeeds();
            }
        }
    });
}

#[test]
fn a_watcher_at_the_mount_hears_of_writes_and_no_mount_is_left() {
    if !needs::tool("fusermount3") {
        return;
    }
    keep_mounts_private();
    each_user(|scratch| {
        let watch = r#"
            int inotify_init(void), inotify_add_watch(int, char *, unsigned), watcher = inotify_init();
            char event[512];
            assert(inotify_add_watch(watcher, argv[1], 8) >= 0 && !system("pause") && read(watcher, event, 512) > 16);
            puts(event + 16);"#;
        install(scratch, "watch-writes", watch);
        let view = scratch.out.join("view");
        let is_mounted = || scratch.sh("cat /proc/self/mounts").contains(view.to_str().unwrap());
        for signal in [Signal::TERM, Signal::KILL] {
            let live = Live::start(scratch, &["--mount=../out/view"]);
            let mut watcher = scratch.command("watch-writes").arg(&view).start();
            scratch.while_paused(&mut watcher, |_| live.sh("echo step >f"));
            assert_eq!(watcher.finish().succeeds().stdout, "f\n");
            scratch.sh("echo editor >>$OUT/view/f");
            assert_eq!(live.sh("cat f"), "step\neditor\n");
            live.signal_server(signal);
            eventually("the mount is gone", || !is_mounted() && !view.exists());
            assert_eq!(live.sh("cat f"), "step\neditor\n");
        }
        assert_eq!(scratch.sh("ls"), "");
    });
}

#[test]
fn a_mount_is_refused_where_it_would_do_harm() {
    if !needs::tool("fusermount3") {
        return;
    }
    keep_mounts_private();
    each_user(|scratch| {
        let _live = Live(scratch);
        verb(scratch, "start a --mount ../out").exits(2).says("not empty");
        verb(scratch, "start a --mount inside").exits(2).says("inside");
        verb(scratch, "start a --mount ../out/view --sandbox").exits(2).says("sandboxed");
        assert_eq!(scratch.json(&["list", "--json"]), serde_json::json!([]));
        scratch.attempt(&["-k", "--name=a", "--sandbox"], "touch f").succeeds();
        verb(scratch, "start a --mount ../out/view").exits(2).says("sandboxed");
        scratch.sh("git init -q; git commit -q --allow-empty -m first; git worktree add -q $OUT/linked");
        let mut linked = scratch.overlay(&["start", "--mount=../view"]);
        linked.current_dir(scratch.out.join("linked")).run().exits(2).says("linked worktree");
        assert!(!scratch.out.join("view").exists());
    });
}

#[test]
fn an_attempt_can_be_live_elsewhere() {
    each_user_elsewhere(|scratch| {
        let live = Live::start(scratch, &["--elsewhere"]);
        live.sh(&format!(r#"test "$PWD" != "$TREE"; echo one >f; "$OVERLAY_RUN" checkpoint; {DAEMON}"#));
        assert!(!live.exec(&[], "echo >$TREE/real").run().status.success());
        assert!(daemon_lives(scratch));
        verb(scratch, "commit").succeeds();
        assert!(!daemon_lives(scratch));
        assert_eq!(scratch.sh("ls; cat f"), "f\none\n");
    });
}

#[test]
fn the_library_starts_the_server_that_it_is_given() {
    each_user(|scratch| {
        let _live = Live(scratch);
        let mut at = TreeOptions::default();
        (at.tree, at.state_dir) = (Some(scratch.tree.clone()), Some(scratch.state.clone()));
        let tree = Tree::find(&scratch.tree, &at).unwrap();
        let mut options = StartOptions::default();
        (options.attempt.name, options.server) = (Some("a".into()), Some("true".into()));
        assert!(tree.start(&options).unwrap_err().hint().unwrap().contains("serve_if_requested"));
        options.server = Some(scratch.sh(r#"printf %s "$OVERLAY_RUN""#).into());
        let live = tree.start(&options).unwrap();
        let mut exec = ExecOptions::default();
        exec.checkpoint = true;
        std::thread::scope(|threads| {
            for _ in 0..4 {
                let step = Step::shell("agent", "echo >>log; exit 3").detached();
                threads.spawn(|| assert_eq!(live.exec(step, &exec).unwrap().step.exit_code, 3));
            }
        });
        assert_eq!(tree.checkpoint("a", None).unwrap(), 5);
        assert!(tree.stop("a", &StopOptions::default()).unwrap().is_some());
        assert!(live.exec(Step::new("late", ["true"]), &exec).unwrap_err().to_string().contains("no longer live"));
        verb(scratch, "commit").succeeds();
        assert_eq!(fs::read(scratch.tree.join("log")).unwrap(), b"\n\n\n\n");
    });
}
