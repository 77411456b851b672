//! Warns that an agent may hand its work to a daemon outside the attempt, whose writes no overlay captures. A sandbox
//! needs no warning, since it cannot reach the daemon.

use std::ffi::OsStr;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::output::{headline, hint_line, say};

/// Says so at once, even with `--quiet`, if `command` names an agent whose daemon has a socket.
pub fn warn(command: &[impl AsRef<OsStr>]) {
    let text = Vec::from_iter(command.iter().map(|word| word.as_ref().to_string_lossy())).join(" ");
    let names =
        |name: &str| text.split(|it: char| !(it.is_alphanumeric() || "-_.".contains(it))).any(|word| word == name);
    let codex_home =
        std::env::var_os("CODEX_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".codex")));
    let of_claude = PathBuf::from(format!("/tmp/cc-daemon-{}", rustix::process::getuid().as_raw()));
    let daemons = [
        ("codex", codex_home.map(|home| home.join("app-server-control")), !names("--no-daemon"), "give it --no-daemon"),
        ("claude", Some(of_claude), true, "keep its sessions in the foreground"),
    ];
    for (agent, dir, may_use_it, remedy) in daemons {
        if let Some(dir) = dir.filter(|dir| names(agent) && may_use_it && holds_socket(dir, 1)) {
            let dir = dir.display();
            say(&headline(&format!(
                "{agent} has a daemon outside the attempt, at {dir}. What that writes is not captured."
            )));
            say(&hint_line(Some(&format!("unless the attempt is sandboxed, as with `-p {agent}`, {remedy}"))));
        }
    }
}

fn holds_socket(dir: &Path, depth: u8) -> bool {
    dir.read_dir().into_iter().flatten().flatten().any(|entry| {
        let is_socket = entry.path().metadata().is_ok_and(|found| found.file_type().is_socket());
        is_socket || (depth > 0 && holds_socket(&entry.path(), depth - 1))
    })
}
