//! Resizing, stopping and continuing a step.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};

use crate::support::{Run, each_user, needs};
use crate::terminal::Session;

const OPTIONS: [&str; 4] = ["", "--retries 1", "--sandbox", "--sandbox --retries 1"];

fn run(options: &str) -> String {
    format!(r#""$OVERLAY_RUN" -q {options} -- sh -c "$BUILDER""#)
}

#[test]
fn a_command_that_stops_itself_stops_the_job_with_the_same_signal() {
    each_user(|scratch| {
        for options in OPTIONS {
            let script = format!("{}; echo $?; fg >/dev/null; echo $?; fg >/dev/null; echo $?", run(options));
            let builder = "echo one; kill -STOP $$; echo two; kill -TSTP $$; echo three";
            assert_eq!(
                Session::start(scratch, &script, builder).output(),
                "one\n147\ntwo\n148\nthree\n0\n",
                "{options}"
            );
        }
    });
}

#[test]
fn a_command_that_stops_its_group_stops_the_job_once() {
    each_user(|scratch| {
        for (signal, status) in [("STOP", 147), ("TSTP", 148)] {
            for options in ["", "--retries 1"] {
                let script = format!("{}; echo $?; fg >/dev/null; echo $?", run(options));
                let output = Session::start(scratch, &script, &format!("kill -{signal} 0; echo back")).output();
                assert_eq!(output, format!("{status}\nback\n0\n"), "{signal} {options}");
            }
        }
    });
}

#[test]
fn a_command_that_is_continued_or_killed_alone_takes_the_job_with_it() {
    each_user(|scratch| {
        for signal in ["CONT", "KILL"] {
            let until_reported = "until test -s $OUT/report.json; do sleep 0.05; done; rm $OUT/report.json";
            let attempt = run("--report $OUT/report.json");
            let script = format!("{attempt}; echo $?; kill -{signal} $(cat $OUT/pid); {until_reported}");
            let builder = "echo $$ >$OUT/pid; kill -STOP $$; echo more >>file";
            assert_eq!(Session::start(scratch, &script, builder).output(), "147\n");
            assert_eq!(scratch.read("file"), "more\n");
        }
    });
}

#[test]
fn without_a_shell_to_notice_a_stopped_command_keeps_its_mount_and_its_time_limit() {
    each_user(|scratch| {
        let script = format!("set +m; {}; echo $?", run("--timeout 1"));
        assert_eq!(Session::start(scratch, &script, "kill -STOP $$").output(), "124\n");
    });
}

#[test]
fn ctrl_z_is_for_the_command_to_ignore_or_handle() {
    each_user(|scratch| {
        let mut session = Session::start(scratch, "attempt; echo $?", "trap '' TSTP; echo >$OUT/.paused; read -r _");
        session.press_when_paused(scratch, "\x1a\n");
        assert_eq!(session.output(), "0\n");

        // The handler needs the mount before it stops.
        let handler = "echo tidied >file; cat file; trap - TSTP; kill -TSTP $$; exit 0";
        let builder = format!("trap '{handler}' TSTP; sleep 600 & echo >$OUT/.paused; wait");
        let mut session = Session::start(scratch, "attempt; echo $?; fg >/dev/null; echo $?", &builder);
        session.press_when_paused(scratch, "\x1a");
        assert_eq!(session.output(), "tidied\n148\n0\n");
    });
}

#[test]
fn ctrl_z_and_ctrl_c_reach_a_command_that_makes_its_own_process_group() {
    each_user(|scratch| {
        let attempt = r#""$OVERLAY_RUN" -- timeout 600 sh -c "$BUILDER""#;
        let builder = "trap 'echo >$OUT/.paused' CONT; sleep 600 & echo >$OUT/.paused; wait; exec sleep 600";
        let mut session = Session::start(scratch, &format!("{attempt}; echo $?; fg >/dev/null"), builder);
        session.press_when_paused(scratch, "\x1a");
        session.press_when_paused(scratch, "\x03");
        assert_eq!(session.output(), "148\n");
    });
}

#[test]
fn a_job_goes_on_in_the_background_and_stops_to_read_the_terminal() {
    each_user(|scratch| {
        for options in OPTIONS {
            let until_stopped = "until jobs >$OUT/jobs; grep -q 'tty input' $OUT/jobs; do sleep 0.05; done";
            let script = format!("{}; bg >/dev/null; {until_stopped}; fg >/dev/null; echo $?", run(options));
            let mut session = Session::start(scratch, &script, "kill -TSTP $$; read -r line; echo $line");
            session.press("typed\n");
            assert_eq!(session.output(), "typed\n0\n", "{options}");
        }
    });
}

#[test]
fn an_interactive_shell_has_job_control_and_can_suspend_itself() {
    each_user(|scratch| {
        for options in OPTIONS.into_iter().filter(|_| needs::tool("bash")) {
            let script = format!(r#""$OVERLAY_RUN" {options} -- bash --norc -i; echo $?; fg >/dev/null; echo $?"#);
            let mut session = Session::start(scratch, &script, "");
            session.press("sh -c 'kill -TSTP $$; echo back'\nkill -STOP $$\nfg >/dev/null\nexit 0\n");
            assert_eq!(session.output(), "147\nback\n0\n", "{options}");
        }
    });
}

#[test]
fn a_shell_that_the_builder_starts_has_job_control_with_retries() {
    each_user(|scratch| {
        let builders = ["env A=1 bash --norc", "nice bash --norc -i", "sh -c 'cd . && bash --norc; true'"];
        for builder in builders.into_iter().filter(|_| needs::tool("bash")) {
            let mut session = Session::start(scratch, &format!(r#""$OVERLAY_RUN" --retries 1 -- {builder}"#), "");
            session.press("case $- in *m*) echo monitors;; esac; exit\n");
            assert_eq!(session.output(), "monitors\n", "{builder}");
        }
    });
}

#[test]
fn a_builder_that_only_mentions_a_shell_has_its_output_kept() {
    each_user(|scratch| {
        let builder = "test $OVERLAY_RUN_TRY = 2 && exec cat $OVERLAY_RUN_FAILURE_LOG; echo sh; echo false | sh";
        let output = Session::start(scratch, &run("--retries 1"), builder).output();
        assert_eq!(output.lines().filter(|line| *line == "sh").count(), 2, "{output}");
    });
}

#[test]
fn a_step_whose_output_is_kept_shares_the_size_and_the_modes_of_the_terminal() {
    each_user(|scratch| {
        let builder = r#"stty -echo <&2; until stty </dev/tty | grep -q -- -echo; do sleep 0.05; done
            trap 'test "$(stty size <&2)" = "0 91" && exit 0' WINCH; sleep 600 & stty cols 91 </dev/tty; wait; wait"#;
        let verifier = r#""$OVERLAY_RUN" --verify "$BUILDER" --fix false -- true"#.to_owned();
        for attempt in [run("--retries 1"), run("--sandbox --retries 1"), verifier] {
            let script = format!(r#"stty cols 80; modes=$(stty -g); {attempt} && test $modes = $(stty -g); echo $?"#);
            assert_eq!(Session::start(scratch, &script, builder).output(), "0\n", "{attempt}");
        }
    });
}

#[test]
fn a_step_whose_output_is_kept_gets_keys_from_stderr_as_from_stdin() {
    each_user(|scratch| {
        let line = "echo >$OUT/.paused; read -r line <&2; echo $line; cat <&2";
        let key = "stty -icanon -echo <&2; echo >$OUT/.paused; head -c 4 <&2; echo";
        let stdin = "stty -icanon -echo <&2; echo >$OUT/.paused; head -c 4; echo";
        for options in ["--retries 1", "--sandbox --write $OUT --env OUT --retries 1"] {
            for (builder, keys) in [(line, "keys\n\x04"), (key, "keys"), (stdin, "keys")] {
                let mut session = Session::start(scratch, &format!("{}; echo $?", run(options)), builder);
                session.press_when_paused(scratch, keys);
                assert_eq!(session.output(), "keys\n0\n", "{options} {builder}");
            }
        }
    });
}

#[test]
fn sigstop_stops_overlay_run_at_any_moment() {
    each_user(|scratch| {
        scratch.sh("for d in $(seq 30); do mkdir $d; (cd $d; seq 200 | xargs touch); done; find . -type f >$OUT/files");
        // Lookups set off listings, and the return for the retry sets off notifications.
        let builder = "xargs stat <$OUT/files >/dev/null; touch 1/*; test $OVERLAY_RUN_TRY = 2";
        for send in [kill_process, kill_process_group] {
            let running = scratch.builder(&["--retries", "1"], builder).start();
            let pid = Pid::from_child(&running.child);
            // `setsid` has to make the group first.
            while rustix::process::getpgid(Some(pid)) != Ok(pid) {
                std::thread::yield_now();
            }
            loop {
                send(pid, Signal::STOP).unwrap();
                let deadline = Instant::now() + Duration::from_secs(30);
                let changes = WaitIdOptions::STOPPED | WaitIdOptions::EXITED;
                let status = loop {
                    match waitid(WaitId::Pid(pid), changes | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT).unwrap() {
                        Some(status) => break status,
                        None => assert!(Instant::now() < deadline, "the stop never became complete"),
                    }
                    std::thread::sleep(Duration::from_millis(1));
                };
                if !status.stopped() {
                    break;
                }
                send(pid, Signal::CONT).unwrap();
                std::thread::sleep(Duration::from_millis(3));
            }
            running.finish().succeeds();
        }
    });
}
