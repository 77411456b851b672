//! Starts warm runs, and finds out which mount and which server they used.

use std::fs;
use std::process::Command;

use rustix::process::Pid;

use crate::filesystem::UNTIL;
use crate::live_exec::eventually;
use crate::support::{Outcome, Run, Scratch};

/// Prints the name of the mount's superblock on stderr. A run that is warm has the same as the run before.
pub const WHICH: &str =
    r#"grep " $PWD .* fuse.overlay-run " /proc/self/mountinfo | sed -n '$s/.* fuse.overlay-run /mount: /p' >&2"#;

pub fn builder(scratch: &Scratch, options: &[&str], script: &str) -> Command {
    scratch.builder(&[&["--warm"], options].concat(), &format!("{UNTIL}; {WHICH}; {script}"))
}

#[track_caller]
pub fn warm(scratch: &Scratch, options: &[&str], script: &str) -> Outcome {
    builder(scratch, options, script).run()
}

/// The superblocks that steps have named.
pub fn mounts_of(outcome: &Outcome) -> Vec<String> {
    outcome.stderr.lines().filter_map(|line| Some(line.strip_prefix("mount: ")?.split(' ').next()?.into())).collect()
}

#[track_caller]
pub fn mount_of(outcome: &Outcome) -> String {
    mounts_of(outcome).into_iter().next().unwrap_or_else(|| panic!("no mount is named: {outcome}"))
}

/// Reads the whole tree in a warm run, and returns its mount.
#[track_caller]
pub fn read_all(scratch: &Scratch, options: &[&str]) -> String {
    mount_of(&warm(scratch, options, "find . -type f -exec cat {} + >/dev/null").succeeds())
}

/// Runs a `script` that calls `pause` once, and runs `outside` plainly meanwhile.
#[track_caller]
pub fn with_outside(scratch: &Scratch, options: &[&str], script: &str, outside: &str) -> Outcome {
    let mut running = builder(scratch, options, script).start();
    scratch.while_paused(&mut running, |_| scratch.sh(outside));
    running.finish()
}

/// The warm servers of the scratch tree.
pub fn servers(scratch: &Scratch) -> Vec<Pid> {
    let is_ours = |pid: &i32| {
        let words = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        words.starts_with("overlay-run\0--serve-warm-mount\0") && words.contains(scratch.state.to_str().unwrap())
    };
    let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.filter(is_ours).filter_map(Pid::from_raw).collect()
}

#[track_caller]
pub fn server(scratch: &Scratch) -> Pid {
    let [server] = servers(scratch)[..] else { panic!("there is not exactly one server") };
    server
}

#[track_caller]
pub fn wait_for_no_server(scratch: &Scratch) {
    eventually("no server is left", || servers(scratch).is_empty());
}

#[track_caller]
pub fn stop(scratch: &Scratch) -> Outcome {
    scratch.overlay(&["stop", "--warm"]).run().succeeds()
}

/// A script that makes more events than the kernel queues, in a directory that a run has looked into.
pub const OVERFLOW: &str = r#"mkdir -p noise; cd noise; left=$(cat /proc/sys/fs/inotify/max_queued_events)
    while [ "$left" -gt 0 ]; do : >a; : >b; left=$((left - 2)); done; cd .."#;
