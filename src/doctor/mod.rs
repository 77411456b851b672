//! Finds out what works on this host by trying it. Attempts run on a scratch tree, never on the user's.

mod disk;
mod finding;
mod trial;

use std::path::Path;

use serde::Serialize;

pub use self::finding::{Finding, Health};
use crate::attempt::{AttemptOptions, Tree, TreeOptions};
use crate::error::{Error, Result};
use crate::git;
use crate::process;
use crate::sandbox::Sandbox;

/// What to judge the host for.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DoctorOptions {
    /// The tree whose filesystem, state directory and git config are looked at.
    pub tree: TreeOptions,
    /// Whether attempts will run with [`AttemptOptions::elsewhere`].
    pub elsewhere: bool,
}

/// What works on this host, and what to do about the rest.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The version of the JSON form.
    pub version: u32,
    /// Whether no check failed.
    pub ready: bool,
    /// At least one for each check.
    pub findings: Vec<Finding>,
}

impl Diagnosis {
    /// Tries each feature, for the tree around the directory `start`. Fails only if there is no such tree.
    pub fn make(start: impl AsRef<Path>, options: &DoctorOptions) -> Result<Self> {
        let layout = git::find_layout(start.as_ref(), options.tree.tree.as_deref())?;
        let mut findings = host(options.elsewhere, &layout.roots);
        findings.extend(disk::findings(&layout.tree, Tree::find(start, &options.tree)));
        findings.extend(git_config(&layout));
        Ok(Self { version: 1, ready: findings.iter().all(|finding| finding.status != Health::Failed), findings })
    }
}

fn host(elsewhere: bool, roots: &[std::path::PathBuf]) -> Vec<Finding> {
    use Health::{Failed, Warning};
    let (in_place, away) = if elsewhere { (Warning, Failed) } else { (Failed, Warning) };
    let kernel =
        process::check_kernel().map(|()| format!("Linux {}", rustix::system::uname().release().to_string_lossy()));
    let attempt = |options| trial::run(&options, roots);
    let mounted = attempt(AttemptOptions::default());
    let sandboxed = AttemptOptions { sandbox: Some(Sandbox::default()), ..AttemptOptions::default() };
    let (proc, sandbox) = match &mounted {
        Ok(()) => (fresh_proc(), attempt(sandboxed).map(|_| "an attempt ran with --sandbox")),
        Err(_) => (Err(needs_mount()), Err(needs_mount())),
    };
    let moved = attempt(AttemptOptions { elsewhere: true, ..AttemptOptions::default() });
    vec![
        Finding::of("kernel", Failed, kernel),
        Finding::of("dev-fuse", Failed, process::try_device().map(|()| "/dev/fuse opens")),
        // Root can mount without user namespaces.
        Finding::of(
            "user-namespaces",
            if mounted.is_ok() { Warning } else { in_place },
            process::try_user_namespace().map(|()| "one can be made, and may mount"),
        ),
        Finding::of("mount", in_place, mounted.map(|_| "an attempt ran on a scratch tree, and was committed")),
        Finding::of("proc", Warning, proc),
        Finding::of("sandbox", Warning, sandbox),
        Finding::of("landlock", away, process::try_landlock().map(|()| "it refuses writes")),
        Finding::of("elsewhere", away, moved.map(|_| "an attempt ran with --elsewhere")),
    ]
}

fn needs_mount() -> Error {
    Error::failed("not tried, since the mount failed").with_hint("see `mount` above")
}

fn fresh_proc() -> Result<&'static str> {
    let Err(cause) = process::try_fresh_proc() else {
        return Ok("a sandboxed step gets its own PID namespace and /proc");
    };
    Err(Error::failed(format!("--sandbox cannot start: {cause}"))
        .with_hint("in Docker, add `--security-opt systempaths=unconfined`; a dev container takes it in `runArgs`"))
}

fn git_config(layout: &git::Layout) -> Vec<Finding> {
    let found = git::damage(layout).into_iter().map(|git::GitDamage { message, hint, .. }| {
        let error = Error::failed(format!("{message}; a leaked GIT_DIR does this")).with_hint(hint);
        Finding::of("git-config", Health::Warning, Err::<String, _>(error))
    });
    let found: Vec<_> = found.collect();
    if found.is_empty() {
        vec![Finding::of("git-config", Health::Ok, Ok("no sign of a leaked GIT_DIR"))]
    } else {
        found
    }
}
