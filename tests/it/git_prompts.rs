//! Git on a controlling terminal at which nobody types. Each control shows its prompt, and ends only once answered.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;

use crate::support::{Outcome, Run, Running, Scratch, each_user, needs, pty};

const PLAINLY: &str = "";
const ATTEMPT: &str = r#""$OVERLAY_RUN" --"#;
const ALLOWING_PROMPTS: &str = r#""$OVERLAY_RUN" --allow-prompts --"#;

struct Terminal {
    keyboard: File,
    /// Keeps the screen readable whatever the shell closes.
    _device: File,
    shell: Running,
}

impl Terminal {
    fn start(scratch: &Scratch, runner: &str, script: &str) -> Self {
        let (keyboard, device) = pty::open();
        // The first word goes to `setsid`.
        let mut command = scratch.command("--ctty");
        command.args(["sh", "-c", &format!(r#"{runner} sh -ec "$SCRIPT""#)]).env("SCRIPT", script);
        Self { keyboard, shell: command.stdin(device.try_clone().unwrap()).start(), _device: device }
    }

    #[track_caller]
    fn answer(mut self, prompt: &str, line: &str) -> Self {
        let mut screen = Vec::new();
        while !String::from_utf8_lossy(&screen).contains(prompt) {
            self.shell.wait_for(self.keyboard.as_fd(), &format!("it asked for {prompt}"));
            let mut buffer = [0; 256];
            let length = self.keyboard.read(&mut buffer).unwrap();
            screen.extend(&buffer[..length]);
        }
        writeln!(self.keyboard, "{line}").unwrap();
        self
    }

    #[track_caller]
    fn finish(self) -> Outcome {
        self.shell.finish()
    }
}

/// Serves an empty repository on loopback to `user:secret`, and 401 to anyone else. Returns its URL.
fn start_server() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/repository", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().flatten().for_each(respond));
    url
}

fn respond(mut stream: TcpStream) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let (status, body) = if request.iter().any(|line| line.ends_with("Basic dXNlcjpzZWNyZXQ=")) {
        (
            "200 OK\r\nContent-Type: application/x-git-upload-pack-advertisement",
            "001e# service=git-upload-pack\n00000000",
        )
    } else {
        ("401 Unauthorized\r\nWWW-Authenticate: Basic realm=\"test\"", "")
    };
    let _ = write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}", body.len());
}

/// Sets up a repository whose `origin` wants a password, and returns commands that need it.
fn commands_that_need_a_password(scratch: &Scratch) -> [String; 2] {
    let url = start_server();
    scratch.sh(&format!("git init -q; git remote add origin {url}"));
    [format!("echo url={url} | git credential fill"), "git fetch origin".into()]
}

#[test]
fn git_fails_instead_of_asking_for_a_password() {
    each_user(|scratch| {
        for command in commands_that_need_a_password(scratch) {
            let outcome = Terminal::start(scratch, ATTEMPT, &command).finish().says("terminal prompts disabled");
            assert!(!outcome.status.success(), "{outcome}");
            for control in [PLAINLY, ALLOWING_PROMPTS] {
                let terminal = Terminal::start(scratch, control, &command);
                terminal.answer("Username", "user").answer("Password", "secret").finish().succeeds();
            }
        }
    });
}

#[test]
fn credential_helpers_authenticate_in_their_order() {
    each_user(|scratch| {
        let commands = commands_that_need_a_password(scratch);
        scratch.sh(r#"
            add() { git config --add credential.helper "!f() { test \$1 != get || { echo $1 >>\$OUT/asked; $2; }; }; f"; }
            add 'first $GCM_INTERACTIVE' :
            add second 'echo username=user; echo password=secret'
            add third 'echo username=user; echo password=wrong'"#);
        for command in commands {
            Terminal::start(scratch, ATTEMPT, &command).finish().succeeds();
            assert_eq!(scratch.sh(r#"cat "$OUT/asked"; rm "$OUT/asked""#), "first never\nsecond\n");
        }
    });
}

#[test]
fn no_pager_waits() {
    each_user(|scratch| {
        scratch.sh("git init -q; git commit -q --allow-empty -m one
            git config pager.log 'cat >/dev/null; echo More; read -r _ </dev/tty'");
        Terminal::start(scratch, ATTEMPT, "git log >/dev/tty").finish().succeeds();
        Terminal::start(scratch, PLAINLY, "git log >/dev/tty").answer("More", "q").finish().succeeds();
    });
}

/// `ssh-keygen` asks through the same routine as `ssh`, and needs no server.
#[test]
fn openssh_fails_instead_of_asking_for_a_passphrase() {
    if !needs::tool("ssh-keygen") {
        return;
    }
    each_user(|scratch| {
        scratch.sh(r#"ssh-keygen -q -t ed25519 -a 1 -N secret -f "$OUT/key""#);
        let unlock = r#"ssh-keygen -y -f "$OUT/key""#;
        let outcome = Terminal::start(scratch, ATTEMPT, unlock).finish().says("incorrect passphrase");
        assert!(!outcome.status.success(), "{outcome}");
        Terminal::start(scratch, PLAINLY, unlock).answer("passphrase", "secret").finish().succeeds();
    });
}
