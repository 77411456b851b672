//! The sandbox that a live attempt's commands share, and its channel for checkpoints.

use std::io::Read;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use crate::live_exec::{BOXED, Live};
use crate::sandbox::{install, without_landlock};
use crate::sandbox_reach::DIAL;
use crate::support::{Run, Scratch, each_user, pty};
use crate::terminal::Session;

/// `ask SOCKET JSON [TIMES]` sends a request, and prints each reply.
const ASK: &str = r#"
    struct sockaddr_un to = {AF_UNIX};
    int client = socket(AF_UNIX, SOCK_SEQPACKET, 0), length;
    char packet[512] = "OVRN\1\0\0\0", reply[512];
    strcpy(to.sun_path, argv[1]), strcpy(packet + 8, argv[2]);
    if (connect(client, (void *)&to, sizeof to)) return 1;
    for (int times = argc > 3 ? atoi(argv[3]) : 1; times--; printf("%.*s\n", length - 8, reply + 8))
        assert(write(client, packet, 8 + strlen(argv[2])) > 0 && (length = read(client, reply, 512)) > 8);"#;

#[test]
fn commands_share_a_loopback_a_tmp_and_their_processes() {
    each_user(|scratch| {
        let serve = DIAL
            .replace("return connect", "if (argc > 2 && !fork()) sleep(600);\nif (argc > 2) return 0;\nreturn connect");
        install(scratch, "dial", &serve);
        let hosts = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = hosts.local_addr().unwrap().port();
        let live = Live::start(scratch, BOXED);
        live.exec(&[], &format!("dial {port}")).run().exits(1);
        let places = format!("for at in {port} /tmp/s s @s");
        live.sh(&format!("exec >/dev/null 2>&1; {places}; do dial $at serve; done; sleep 600 & echo $! >/tmp/pid"));
        live.sh(&format!("{places}; do dial $at; done"));
        live.sh("read -r pid </tmp/pid; test -e /proc/$pid; kill $pid; while test -e /proc/$pid; do sleep 0.01; done");
    });
}

#[test]
fn exec_cannot_loosen_the_walls() {
    each_user(|scratch| {
        scratch.sh("echo secret | tee hidden >../private");
        let live = Live::start(scratch, &[BOXED, &["--hide=hidden", "--env=NAMED"]].concat());
        let script = format!(
            r#"echo "${{TOKEN-unset}} $NAMED"; cat hidden ../private /proc/self/fd/7 || :; ls {:?} || :
            cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline | grep -a hunter[2] || :
            grep -E '^(CapEff|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2"#,
            scratch.state
        );
        for prefix in [String::new(), without_landlock(scratch)] {
            let exec =
                format!(r#"HOME=$OUT/.. TOKEN=hunter2 NAMED=in {prefix} "$OVERLAY_RUN" exec a -- sh -c "$0" 7<hidden"#);
            let outcome = scratch.command("sh").args(["-c", &exec, &script]).run().succeeds();
            assert_eq!(outcome.stdout, "unset in\n0000000000000000\n1\n2\n");
        }
        scratch.overlay(&["stop"]).run().succeeds();
        live.exec(&[], "cat hidden || cat ../private").run().exits(1);
    });
}

#[test]
fn init_and_the_supervisor_show_only_their_names() {
    each_user(|scratch| {
        let _live = Live::start(scratch, BOXED);
        let script = r#"for pid in 1 $PPID; do
            tr -d '\0' </proc/$pid/cmdline; echo
            for link in root cwd exe fd/3 ns/user; do readlink /proc/$pid/$link; done
            for file in environ maps mem; do (: </proc/$pid/$file) && echo $file; done
        done; kill -KILL 1; kill -STOP $PPID"#;
        for prefix in [String::new(), without_landlock(scratch)] {
            let exec = format!(r#"{prefix} "$OVERLAY_RUN" exec a -- sh -c "$0""#);
            let outcome = scratch.command("sh").args(["-c", &exec, script]).run().succeeds();
            assert_eq!(outcome.stdout, "overlay-init\noverlay-step\n");
        }
    });
}

#[test]
fn the_callers_processes_cannot_be_signalled() {
    each_user(|scratch| {
        let script = r#"set +m; trap 'echo signalled' URG
            "$OVERLAY_RUN" exec a -- sh -c "kill -URG $$; kill -URG -$$; kill -URG 0; :""#;
        for (options, heard) in [(&[][..], true), (BOXED, false)] {
            let _live = Live::start(scratch, options);
            assert_eq!(scratch.sh(script).contains("signalled"), heard);
            assert_eq!(Session::start(scratch, script, "").output().contains("signalled"), heard);
        }
    });
}

#[test]
fn without_a_terminal_a_command_can_signal_its_own_group() {
    each_user(|scratch| {
        let live = Live::start(scratch, BOXED);
        live.exec(&[], "sleep 600 & kill 0").run().exits(143);
        live.exec(&[], "timeout 0.1 sh -c 'sleep 600; :'").run().exits(124);
    });
}

#[test]
fn a_command_that_kills_its_supervisor_leaves_the_attempt_working() {
    each_user(|scratch| {
        let live = Live::start(scratch, BOXED);
        let script = "exec 9>$OUT/lock >/dev/null 2>&1; flock 9; setsid sleep 600 & kill -KILL $PPID; wait";
        live.exec(&[], script).run().exits(125).says("was killed");
        live.sh("true");
        scratch.overlay(&["stop"]).run().succeeds();
        scratch.sh("flock -n $OUT/lock true");
    });
}

#[test]
fn the_channel_takes_only_checkpoints_and_reaches_no_other_attempt() {
    each_user(|scratch| {
        install(scratch, "ask", ASK);
        scratch.attempt(&["-k", "--name=other"], "touch other").succeeds();
        let state = format!("--env=OVERLAY_RUN_STATE_DIR={}", scratch.state.display());
        let options = [BOXED, &[&state]].concat();
        let script = r#"touch f
            for request in '"Flush"' '"Snapshot"' '"FillTrash"' '{"Stop":{"stop":true}}' '{"Fork":{"new":"other"}}' \
                '{"Return":{"to":1,"stop":true,"no_trash":true}}' '{"Attach":{"id":"x","command":[]}}'
            do ask $OVERLAY_RUN_SOCKET "$request" | grep -q 'can only take a checkpoint'; done
            for words in 'commit a' 'commit other' 'stop a' 'checkpoint other' 'rollback other' 'exec other -- true'
            do "$OVERLAY_RUN" $words && exit 1; done
            rm $OVERLAY_RUN_SOCKET && exit 1
            OVERLAY_RUN_ATTEMPT=other "$OVERLAY_RUN" checkpoint -m "$(printf '\033[31m')""#;
        let other = scratch.json(&["show", "other", "--json"]);
        assert_eq!(
            scratch.attempt(&[&["-n"], &options[..]].concat(), script).succeeds().stdout.lines().next(),
            Some("1")
        );
        let live = Live::start(scratch, &options);
        assert_eq!(live.sh(script), "1\n");
        assert!(!scratch.overlay(&["show", "a"]).run().succeeds().stdout.contains('\x1b'));
        assert_eq!(scratch.json(&["show", "other", "--json"]), other);
        assert_eq!(scratch.sh("ls"), "");
    });
}

#[test]
fn the_channel_has_a_bounded_rate() {
    each_user(|scratch| {
        install(scratch, "ask", ASK);
        let live = Live::start(scratch, BOXED);
        let started = Instant::now();
        let replies = live.sh(r#"ask $OVERLAY_RUN_SOCKET '{"Checkpoint":{}}' 60"#);
        assert_eq!(replies.lines().last(), Some(r#"{"Number":60}"#));
        // After a burst of 40, each waits for a twentieth of a second. A slow machine only takes longer.
        assert!(started.elapsed() > Duration::from_millis(900));
    });
}

/// Runs `script` on a terminal, which is all of the stdio of `boxed`.
fn on_terminal(scratch: &Scratch, script: &str, builder: &str) -> Session {
    let boxed = r#"boxed() { "$OVERLAY_RUN" exec a -- sh -c "$BUILDER" >&2; }"#;
    let script = format!("{boxed}; modes=$(stty -g); {script}; test $modes = $(stty -g) || echo modes changed");
    Session::start(scratch, &script, builder)
}

#[test]
fn a_background_process_lives_on_without_the_callers_terminal() {
    each_user(|scratch| {
        let live = Live::start(scratch, BOXED);
        let builder = "(until test -e $OUT/ended; do sleep 0.02; done; stty -echo </dev/tty
            seq 50000 && touch $OUT/wrote; exec cat </dev/tty >got) &";
        let wait = "touch $OUT/ended; until test -e $OUT/wrote; do sleep 0.02; done; echo >$OUT/.paused; sleep 0.2";
        let mut session = on_terminal(scratch, &format!("boxed; {wait}; read -r line; echo $line"), builder);
        session.press_when_paused(scratch, "later\n");
        assert_eq!(session.output(), "later\n");
        assert_eq!(live.sh("cat got; grep -lx cat /proc/[0-9]*/comm | wc -l"), "1\n");
    });
}

#[test]
fn the_private_terminal_has_the_callers_modes_and_size_and_passes_all_output() {
    each_user(|scratch| {
        let _live = Live::start(scratch, BOXED);
        let builder = r#"test "$(stty -g) $(stty size)" = "$(cat $OUT/modes) 7 80" || exit 1
            trap 'test "$(stty size)" = "7 91" && stty raw && exit 7' WINCH; sleep 600 & touch $OUT/ready; wait"#;
        let resize = "(until test -e $OUT/ready; do sleep 0.02; done; stty cols 91 </dev/tty) &";
        let script = format!("set +m; stty rows 7 cols 80 erase ^H; stty -g >$OUT/modes; {resize} boxed; echo $?");
        assert_eq!(on_terminal(scratch, &format!("{script}; stty $modes"), builder).output(), "7\n");

        // This terminal is not a controlling one.
        let (mut screen, tty) = pty::open();
        let mut exec = scratch.command("sh");
        exec.args(["-c", r#""$OVERLAY_RUN" exec a -- sh -c 'test -t 1 && seq 20000; echo err >&2' >&0"#]).stdin(tty);
        let (running, mut shown) = (exec.start(), Vec::new());
        drop(exec);
        // It ends with EIO once nothing has the terminal open.
        let _ = screen.read_to_end(&mut shown);
        assert_eq!(running.finish().succeeds().stderr, "err\n");
        assert!(shown == String::from_iter((1..=20000).map(|line| format!("{line}\r\n"))).as_bytes());
    });
}

#[test]
fn keys_signal_and_suspend_a_command_on_a_private_terminal() {
    each_user(|scratch| {
        let _live = Live::start(scratch, BOXED);
        let ready = "read -r _; echo >$OUT/.paused";
        for (key, signal) in [("\x03", "INT"), ("\x1c", "QUIT")] {
            let script = format!("set +m; ulimit -c 0; trap 'echo {signal}' {signal}; boxed; echo $?");
            let mut session = on_terminal(scratch, &script, &format!("{ready}; exec sleep 600"));
            session.press("\n");
            session.press_when_paused(scratch, key);
            assert_eq!(session.output(), format!("{signal}\n{}\n", if signal == "INT" { 130 } else { 131 }));
        }
        // The subshell has to stop too.
        let script =
            "(boxed; exit $?); echo $?; test $modes = $(stty -g) && echo >$OUT/.paused; fg >/dev/null; echo $?";
        let mut session = on_terminal(scratch, script, &format!("{ready}; read -r status; exit $status"));
        session.press("\n");
        session.press_when_paused(scratch, "\x1a");
        session.press_when_paused(scratch, "5\n");
        assert_eq!(session.output(), "148\n5\n");

        let script = "boxed; echo $?";
        assert_eq!(on_terminal(scratch, script, "sleep 600 & kill 0").output(), "143\n");
        let mut session = on_terminal(scratch, script, "exec sh -i");
        session.press("sh -c 'kill -TSTP $$; exit 9'\nfg\nexit $?\n");
        assert_eq!(session.output(), "9\n");
    });
}

#[test]
fn a_client_in_the_background_or_in_a_pipeline_leaves_the_keys_alone() {
    each_user(|scratch| {
        let _live = Live::start(scratch, BOXED);
        let builder = "echo >$OUT/.paused; until rm $OUT/read 2>/dev/null; do sleep 0.02; done";
        let reader =
            "{ until test -e $OUT/typed; do sleep 0.02; done; sleep 0.1; head -n 1 </dev/tty; touch $OUT/read; }";
        let piped = r#""$OVERLAY_RUN" exec a -- sh -c "$BUILDER" |"#;
        for client in ["boxed &", "boxed </dev/null |", piped] {
            let mut session = on_terminal(scratch, &format!("{client} {reader}; wait; rm $OUT/typed"), builder);
            session.press_when_paused(scratch, "mine\n");
            scratch.sh("touch $OUT/typed");
            assert_eq!(session.output(), "mine\n", "{client}");
        }
    });
}

#[test]
fn overlapping_clients_share_a_terminal_and_leave_it_as_it_was() {
    each_user(|scratch| {
        let _live = Live::start(scratch, BOXED);
        let wait = |file: &str| format!("until rm $OUT/{file} 2>/dev/null; do sleep 0.02; done");
        let first = format!(r#"set +m; "$OVERLAY_RUN" exec a -- sh -c '{}' </dev/tty >&2 &"#, wait("end"));
        let first = format!("{first} while test $modes = $(stty -g); do sleep 0.02; done");
        let script = format!("{first}; boxed; touch $OUT/end; wait");
        assert_eq!(on_terminal(scratch, &script, "stty raw; sleep 0.3").output(), "");

        let script = format!("{first}; boxed </dev/tty & {}; touch $OUT/end; wait; cat $OUT/modes", wait("ready"));
        let builder = "stty -a | grep -o -- '-*icanon' >$OUT/modes; touch $OUT/ready";
        assert_eq!(on_terminal(scratch, &script, builder).output(), "icanon\n");
    });
}

#[test]
fn a_reader_of_the_private_terminal_ends_when_the_callers_is_closed() {
    each_user(|scratch| {
        let _live = Live::start(scratch, BOXED);
        let (mut screen, tty) = pty::open();
        let mut exec = scratch.command("sh");
        exec.args(["-c", r#""$OVERLAY_RUN" exec a -- sh -c 'echo ready; cat; cat; exit 7' >&0"#]).stdin(tty);
        let running = exec.start();
        screen.read_exact(&mut [0; 5]).unwrap();
        drop(screen);
        running.finish().exits(7);
    });
}
