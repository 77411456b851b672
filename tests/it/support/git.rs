//! The one way in which tests reach git, so that no test can read the developer's settings or touch their repository,
//! even when the suite is started from a git hook. Unit tests include this file by path, so it uses only `std`.

use std::path::Path;
use std::process::{Command, Stdio};

/// Makes hermetic every git that `command` starts: no inherited `GIT_*`, no system or global config, a fixed identity
/// and clock, and no background maintenance.
pub fn isolate(command: &mut Command) -> &mut Command {
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"GIT_")) {
        command.env_remove(name);
    }
    for role in ["AUTHOR", "COMMITTER"] {
        command.env(format!("GIT_{role}_NAME"), "Test");
        command.env(format!("GIT_{role}_EMAIL"), "test@example.invalid");
        command.env(format!("GIT_{role}_DATE"), "2020-01-01T00:00:00Z");
    }
    let settings = [("init.defaultBranch", "main"), ("maintenance.auto", "false"), ("protocol.file.allow", "always")];
    for (number, (key, value)) in settings.into_iter().enumerate() {
        command.env(format!("GIT_CONFIG_KEY_{number}"), key).env(format!("GIT_CONFIG_VALUE_{number}"), value);
    }
    command
        .env("GIT_CONFIG_COUNT", settings.len().to_string())
        .env("GIT_CONFIG_NOSYSTEM", "1")
        .env("GIT_CONFIG_GLOBAL", "/dev/null")
}

/// Runs a shell script that uses git in `dir`, stopping at its first failure, and returns what it printed.
#[track_caller]
pub fn script(dir: &Path, script: &str) -> String {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(dir).stdin(Stdio::null());
    command.env("HOME", "/nonexistent").env_remove("XDG_CONFIG_HOME").env("LC_ALL", "C");
    let output = isolate(&mut command).output().expect("sh starts");
    assert!(output.status.success(), "`{script}` failed: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Whether the installed git is at least this version.
pub fn is_at_least(major: u32, minor: u32) -> bool {
    let text = script(Path::new("/"), "git version");
    let numbers: Vec<u32> = text.split([' ', '.', '\n']).filter_map(|word| word.parse().ok()).take(2).collect();
    numbers >= vec![major, minor]
}
