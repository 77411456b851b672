//! A throwaway tree with its own home, state directory and environment.
//!
//! Scripts see `$TREE`, `$OUT` (a folder outside the tree), `$OVERLAY_RUN` (the binary) and a `pause` command, which
//! stops the script until the test has acted: see [`Scratch::while_paused`].

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::fs::Mode;
use serde_json::Value;
use tempfile::TempDir;

use super::{Outcome, Run, Running, Snapshot, git, users};

/// A child writes `pause`, because a program that this process had open for writing while another test forked would
/// fail with "Text file busy".
const SET_UP: &str = r#"
    chmod 755 . && mkdir tree home out tmp bin && mkfifo -m 666 out/.paused out/.resume
    printf '#!/bin/sh\necho >"%s/.paused" && read -r _ <"%s/.resume"\n' "$OUT" "$OUT" >bin/pause && chmod 755 bin/pause
"#;

pub struct Scratch {
    top: TempDir,
    pub tree: PathBuf,
    pub home: PathBuf,
    /// Does not exist until the binary makes it.
    pub state: PathBuf,
    /// Outside the tree, so what a step writes here is not captured.
    pub out: PathBuf,
    paused: File,
    resume: File,
}

impl Scratch {
    pub fn new() -> Self {
        Self::new_in(&std::env::temp_dir())
    }

    pub fn new_in(parent: &Path) -> Self {
        rustix::process::umask(Mode::from_raw_mode(0o022));
        let top = TempDir::with_prefix_in("overlay-run-test-", parent.canonicalize().unwrap()).unwrap();
        let [tree, home, state, out] = ["tree", "home", "state", "out"].map(|name| top.path().join(name));
        Command::new("sh").args(["-ec", SET_UP]).env("OUT", &out).current_dir(&top).run().succeeds();
        // Holding both ends keeps either side from blocking in `open`.
        let fifo = |name| File::options().read(true).write(true).open(out.join(name)).unwrap();
        let (paused, resume) = (fifo(".paused"), fifo(".resume"));
        Self { top, tree, home, state, out, paused, resume }
    }

    /// `program`, to start in the tree with the pinned environment, no stdin, and a session of its own, which keeps it
    /// from the developer's terminal.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let path = std::iter::once(self.top.path().join("bin")).chain(std::env::split_paths(&inherited));
        let launcher = launcher();
        let mut command = Command::new(launcher[0]);
        command.args(&launcher[1..]).arg(program).current_dir(&self.tree).stdin(Stdio::null()).env_clear();
        command
            .env("PATH", std::env::join_paths(path).unwrap())
            .envs([("LC_ALL", "C"), ("TZ", "UTC")])
            .envs([("HOME", &self.home), ("TREE", &self.tree), ("OUT", &self.out)])
            .env("TMPDIR", self.top.path().join("tmp"))
            .env("OVERLAY_RUN", users::binary())
            .env("OVERLAY_RUN_STATE_DIR", &self.state);
        git::isolate(&mut command);
        command
    }

    /// Runs `script` plainly in the tree with `sh -e`, asserts that it succeeds, and returns its stdout.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.command("sh").args(["-ec", script]).run().succeeds().stdout
    }

    /// The binary with exactly these arguments. Follow with [`Run::run`] or [`Run::start`].
    pub fn overlay(&self, args: &[&str]) -> Command {
        let mut command = self.command(users::binary());
        command.args(args);
        command
    }

    /// `overlay-run --report FILE OPTIONS -- sh -ec SCRIPT`, where FILE is the one that [`Self::report`] reads.
    pub fn builder(&self, options: &[&str], script: &str) -> Command {
        let _ = fs::remove_file(self.report_path());
        let mut command = self.overlay(&["--report"]);
        command.arg(self.report_path()).args(options).args(["--", "sh", "-ec", script]);
        command
    }

    /// Runs [`Self::builder`] to its end.
    #[track_caller]
    pub fn attempt(&self, options: &[&str], script: &str) -> Outcome {
        self.builder(options, script).run()
    }

    /// Waits for a script of `running` to call `pause`, calls `act`, and lets the script go on.
    #[track_caller]
    pub fn while_paused<T>(&self, running: &mut Running, act: impl FnOnce(&mut Running) -> T) -> T {
        running.wait_for(self.paused.as_fd(), "it paused");
        (&self.paused).read_exact(&mut [0]).unwrap();
        let result = act(running);
        (&self.resume).write_all(b"\n").unwrap();
        result
    }

    /// Runs an attempt whose `script` calls `pause` once, and runs `outside` plainly in the tree meanwhile.
    #[track_caller]
    pub fn attempt_with_outside(&self, options: &[&str], script: &str, outside: &str) -> Outcome {
        let mut running = self.builder(options, script).start();
        self.while_paused(&mut running, |_| self.sh(outside));
        running.finish()
    }

    /// What a verb that succeeds prints as JSON.
    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.overlay(args).run().succeeds().stdout).unwrap()
    }

    pub fn report_path(&self) -> PathBuf {
        self.out.join("report.json")
    }

    /// The JSON report of the last attempt.
    #[track_caller]
    pub fn report(&self) -> Value {
        serde_json::from_slice(&fs::read(self.report_path()).expect("a report was written")).unwrap()
    }

    /// A sorted line for each change in the report, made of these fields: `["path", "action"]` gives `a.txt added`.
    /// A missing field shows as `null`.
    #[track_caller]
    pub fn changes(&self, fields: &[&str]) -> Vec<String> {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let line = |change: &Value| fields.iter().map(|field| text(&change[field])).collect::<Vec<_>>().join(" ");
        let mut lines: Vec<_> = self.report()["changes"].as_array().expect("a list").iter().map(line).collect();
        lines.sort();
        lines
    }

    /// The text of a file in the tree.
    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.tree.join(path)).unwrap_or_else(|error| panic!("cannot read {path}: {error}"))
    }

    /// What two trees made by the same commands have in common.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::of(&self.tree)
    }

    /// Also times and inode numbers: for showing that the tree was not touched.
    pub fn exact_snapshot(&self) -> Snapshot {
        Snapshot::exact(&self.tree)
    }
}

/// A suite that was started with `&` or `nohup` ignores some signals, and the programs under test must not inherit that.
fn launcher() -> &'static [&'static str] {
    const HUP_INT_QUIT: u64 = 0b111;
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:")).unwrap();
    match u64::from_str_radix(mask.trim(), 16).unwrap() & HUP_INT_QUIT {
        0 => &["setsid"],
        _ => &["/usr/bin/env", "--default-signal", "setsid"],
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // An ordinary user cannot empty a read-only directory. `TempDir` tries again after this.
        if fs::remove_dir_all(&self.top).is_err() {
            let _ = Command::new("chmod").args(["-R", "u+rwX"]).arg(self.top.path()).output();
        }
    }
}
