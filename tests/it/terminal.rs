//! The command on a terminal, started by a shell with job control as a user's would be.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;

use crate::support::{Run, Running, Scratch, each_user, needs, pty};

pub struct Session {
    keyboard: File,
    device: String,
    shell: Running,
}

impl Session {
    /// Runs `script`, in which `attempt` runs `builder` under overlay-run. The terminal is stdin and stderr.
    pub fn start(scratch: &Scratch, script: &str, builder: &str) -> Self {
        let (keyboard, tty) = pty::open();
        let device = rustix::pty::ptsname(&keyboard, []).unwrap().into_string().unwrap();
        let prelude = r#"exec 2>/dev/tty; set -m; attempt() { "$OVERLAY_RUN" -- sh -c "$BUILDER"; }"#;
        // The first word goes to `setsid`.
        let mut command = scratch.command("--ctty");
        command.args(["sh", "-c", &format!("{prelude}; {script}")]).env("BUILDER", builder);
        Self { keyboard, device, shell: command.stdin(tty).start() }
    }

    pub fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Reads the screen until it shows `text`.
    #[track_caller]
    pub fn press_when_shown(&mut self, text: &str, keys: &str) {
        let (mut screen, mut more) = (String::new(), [0; 4096]);
        while !screen.contains(text) {
            self.shell.wait_for(self.keyboard.as_fd(), text);
            let length = self.keyboard.read(&mut more).unwrap();
            screen += &String::from_utf8_lossy(&more[..length]);
        }
        self.press(keys);
    }

    pub fn press_when_paused(&mut self, scratch: &Scratch, keys: &str) {
        scratch.while_paused(&mut self.shell, |_| self.keyboard.write_all(keys.as_bytes()).unwrap());
    }

    #[track_caller]
    pub fn output(self) -> String {
        self.shell.finish().stdout
    }
}

#[test]
fn ctrl_c_reaches_the_command_once_and_leaves_the_mount_working() {
    each_user(|scratch| {
        let builder =
            "trap 'echo INT >>log' INT; pause & until [ -e log ]; do sleep 0.05; done; sleep 0.3; cat log; exit 1";
        let mut session = Session::start(scratch, "attempt", builder);
        session.press_when_paused(scratch, "\x03");
        assert_eq!(session.output(), "INT\n");
        assert_eq!(scratch.sh("ls -A"), "");
    });
}

#[test]
fn ctrl_c_rolls_back_and_is_reported() {
    each_user(|scratch| {
        let script = r#""$OVERLAY_RUN" --report "$OUT/report.json" -- sh -c "$BUILDER""#;
        let mut session = Session::start(scratch, script, "echo >file; pause & exec sleep 600");
        session.press_when_paused(scratch, "\x03");
        session.output();
        assert_eq!(scratch.report()["reason"], "interrupted");
        assert_eq!(scratch.report()["exit_code"], 130);
        assert_eq!(scratch.sh("ls -A"), "");
    });
}

#[test]
fn ctrl_z_suspends_the_job_and_fg_resumes_it() {
    each_user(|scratch| {
        let script = "attempt; echo $?; pause; fg >/dev/null; echo $?";
        let builder = r#"echo >"$OUT/.paused"; read -r line; echo "$line" >file"#;
        let mut session = Session::start(scratch, script, builder);
        session.press_when_paused(scratch, "\x1a");
        session.press_when_paused(scratch, "resumed\n");
        assert_eq!(session.output(), "148\n0\n");
        assert_eq!(scratch.read("file"), "resumed\n");
    });
}

#[test]
fn a_command_that_suspends_itself_suspends_the_job() {
    each_user(|scratch| {
        let session = Session::start(scratch, "attempt; echo $?; fg >/dev/null; echo $?", "kill -TSTP $$; echo back");
        assert_eq!(session.output(), "148\nback\n0\n");
    });
}

#[test]
fn a_job_can_be_suspended_while_a_directory_is_being_listed_ahead() {
    each_user(|scratch| {
        scratch.sh("mkdir few many; (cd few; touch $(seq 400)); cd many; seq 4000 | xargs touch");
        for whom in ["0", "$$"] {
            let names = "$(seq -f few/%g 400) $(seq -f many/%g 12)";
            let builder = format!("for name in {names}; do test -e $name; done; kill -TSTP {whom}; echo back");
            let session = Session::start(scratch, "attempt; echo $?; fg >/dev/null; echo $?", &builder);
            assert_eq!(session.output(), "148\nback\n0\n");
        }
    });
}

#[test]
fn the_command_hears_of_a_resize() {
    each_user(|scratch| {
        let mut session = Session::start(scratch, "attempt", "trap 'stty size; exit' WINCH; sleep 600 & pause; wait");
        scratch.while_paused(&mut session.shell, |_| scratch.sh(&format!("stty -F {} cols 91", session.device)));
        assert_eq!(session.output(), "0 91\n");
    });
}

#[test]
fn the_command_can_open_the_terminal() {
    each_user(|scratch| {
        let mut session = Session::start(scratch, "attempt </dev/null", "head -n 1 /dev/tty");
        session.press("secret\n");
        assert_eq!(session.output(), "secret\n");
    });
}

#[test]
fn the_modes_are_restored_unless_a_pager_may_have_set_them() {
    each_user(|scratch| {
        let compare = |run| format!(r#"before=$(stty -g); {run}; test "$before" = "$(stty -g)"; echo $?"#);
        for (run, builder, differ) in [
            ("attempt >/dev/tty", "stty raw -echo", "0\n"),
            ("attempt | cat", "stty raw -echo; kill -KILL $$", "0\n"),
            ("attempt | cat", "stty raw -echo", "1\n"),
        ] {
            assert_eq!(Session::start(scratch, &compare(run), builder).output(), differ, "{run}: {builder}");
        }
    });
}

#[test]
fn a_background_attempt_leaves_the_terminal_alone() {
    each_user(|scratch| {
        let script = r#"attempt >/dev/tty & read -r _ <"$OUT/.paused"; stty -echo; echo >"$OUT/.resume"; wait $!; echo $?; stty"#;
        let output = Session::start(scratch, script, "pause").output();
        assert!(output.starts_with("0\n") && output.contains("-echo"), "{output}");
    });
}

#[test]
fn an_interactive_shell_has_job_control_and_the_terminal_comes_back() {
    each_user(|scratch| {
        for shell in ["bash --norc -i", "sh -i"].into_iter().filter(|_| needs::tool("bash")) {
            // With job control off, the outer shell can read only if overlay-run took the terminal back.
            let script = r#"set +m; "$OVERLAY_RUN" -- $BUILDER; echo $?; read -r line; echo "$line""#;
            let mut session = Session::start(scratch, script, shell);
            session.press("sh -c 'kill -TSTP $$; echo back'\necho stopped; fg >/dev/null\nexit 0\nouter\n");
            assert_eq!(session.output(), "stopped\nback\n0\nouter\n", "{shell}");
        }
    });
}

/// Runs `overlay-run --on-success ask`, and types each of `answers` once it has been asked for.
fn ask(scratch: &Scratch, answers: &[&str]) -> String {
    let script = r#""$OVERLAY_RUN" --report "$OUT/report.json" --on-success ask -- sh -c "$BUILDER" >/dev/tty"#;
    let mut session = Session::start(scratch, script, "echo fresh >file");
    let mut shown = String::new();
    for (asked, answer) in answers.iter().enumerate() {
        while shown.matches("oll back?").count() <= asked {
            let mut bytes = [0; 4096];
            session.shell.wait_for(session.keyboard.as_fd(), "it asked");
            let length = session.keyboard.read(&mut bytes).unwrap();
            shown += &String::from_utf8_lossy(&bytes[..length]);
        }
        session.press(answer);
    }
    session.output();
    shown
}

#[test]
fn ask_offers_commit_diff_keep_and_roll_back() {
    let scratch = Scratch::new();
    for (answer, outcome) in [("r\n", "rolled_back"), ("k\n", "kept"), ("\x04", "kept"), ("\x03", "kept")] {
        ask(&scratch, &[answer]);
        assert_eq!((scratch.report()["outcome"].as_str(), scratch.sh("ls").as_str()), (Some(outcome), ""));
    }
    let shown = ask(&scratch, &["what\n", "d\n", "C\n"]);
    assert!(shown.contains("file") && shown.contains("+fresh"), "{shown}");
    assert_eq!(scratch.read("file"), "fresh\n");
}

#[test]
fn ask_keeps_the_attempt_when_there_is_no_terminal() {
    Scratch::new().attempt(&["--on-success", "ask"], "touch file").succeeds().says("kept as");
}

#[test]
fn a_builder_whose_output_is_kept_for_a_retry_still_writes_to_a_terminal() {
    each_user(|scratch| {
        let builder = r#"test -t 2 && printf '\033[31mred\033[0m\n' >&2; cat "$OVERLAY_RUN_FAILURE_LOG" 2>/dev/null"#;
        let session = Session::start(scratch, r#""$OVERLAY_RUN" --retries 1 -- sh -c "$BUILDER""#, builder);
        assert_eq!(session.output(), "red\n");
    });
}

#[test]
fn shell_works_in_a_new_or_kept_attempt_and_keeps_it() {
    each_user(|scratch| {
        for (line, seen) in [
            ("echo 1 >f; echo ${GIT_TERMINAL_PROMPT-asks}; exit 3", "asks\n3\n"),
            ("echo 2 >>f; cat f; exit", "1\n2\n0\n"),
        ] {
            let mut session = Session::start(scratch, r#""$OVERLAY_RUN" shell; echo $?"#, "");
            session.press(&format!("{line}\n"));
            assert_eq!(session.output(), seen);
        }
        assert_eq!(scratch.sh("ls; \"$OVERLAY_RUN\" commit; cat f"), "1\n2\n");
    });
}

#[test]
fn colour_is_for_a_terminal_and_honours_no_color() {
    let scratch = Scratch::new();
    for (setting, is_coloured) in [("TERM=xterm", true), ("TERM=xterm NO_COLOR=1", false)] {
        let mut session = Session::start(&scratch, &format!(r#"{setting} "$OVERLAY_RUN" -n -- touch f; pause"#), "");
        let mut bytes = [0; 4096];
        let length = scratch.while_paused(&mut session.shell, |_| session.keyboard.read(&mut bytes).unwrap());
        assert_eq!(bytes[..length].contains(&0x1b), is_coloured, "{}", bytes[..length].escape_ascii());
    }
}
