//! Pushes the current branch after an attempt has landed.
//!
//! The push runs outside the attempt, so nothing that the attempt wrote may decide what runs or where the push goes.
//! The relevant settings and hooks are recorded before the commit, and compared after it.

mod destination;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use self::destination::{Destination, PushConfig};
use crate::change::{ChangeSet, RelPath, beneath};
use crate::error::{Error, Result};
use crate::git::program::{Git, PUSH_BUDGET};

/// The config keys that decide where a push goes and which programs it runs.
const TRANSPORT_KEYS: &str = r"^(remote\..*\.(url|pushurl|receivepack|vcs|proxy)|url\..*|credential\..*|http\..*|core\.(sshcommand|gitproxy|askpass|hookspath)|hook\..*|lfs\.(customtransfer|standalone|url|pushurl).*|filter\..*)$";

/// The most pushes to try when concurrent pushes interfere, and the remote's messages that show such a race.
const TRIES: usize = 8;
const LOST_A_RACE: [&str; 3] = ["cannot lock ref", "failed to update ref", "incorrect old value"];

/// The refs, settings and hooks as they were before the commit.
pub struct PushPlan {
    head: Option<String>,
    /// A line for each branch: its commit and its name.
    branches: String,
    config: PushConfig,
    transport_settings: Option<String>,
    changes_lfs_config: bool,
    had_hook: bool,
    changes_hooks: bool,
}

impl PushPlan {
    /// `git` runs outside, and `changes` are about to land.
    pub fn new(git: &Git<'_>, changes: &ChangeSet, holds_back: &[PathBuf]) -> Result<Self> {
        let mut hooks = git.run(&["rev-parse", "--git-path", "hooks"])?;
        hooks.pop();
        let hooks = git.repository.work_tree.join(OsString::from_vec(hooks));
        let hook = hooks.join("pre-push");
        // The hooks directory or the hook may be a symlink into the tree. A hook in a directory named `_` may call
        // scripts in its parent.
        let mut places = vec![hooks.clone()];
        places.extend([&hooks, &hook].into_iter().filter_map(|path| path.canonicalize().ok()));
        places.extend(hooks.parent().filter(|_| hooks.ends_with("_")).map(Path::to_owned));
        places.retain(|place| !holds_back.iter().any(|held| place.starts_with(held)));
        let changes_hooks = places.iter().any(|place| touches(changes, place));
        Ok(Self {
            head: git.head()?,
            branches: git
                .ask(&["for-each-ref", "--format=%(objectname) %(refname)", "refs/heads"])?
                .unwrap_or_default(),
            config: PushConfig::read(git)?,
            transport_settings: transport_settings(git)?,
            changes_lfs_config: touches(changes, &git.repository.work_tree.join(".lfsconfig")),
            had_hook: hook.exists(),
            changes_hooks,
        })
    }

    /// Pushes without force, and returns where to; `None` if the attempt left the branch where it was.
    pub fn push(&self, git: &Git<'_>) -> Result<Option<String>> {
        let (head, local) = (git.head()?, git.branch()?);
        let tip = head.as_deref().zip(local.as_deref());
        if head == self.head || self.branches.lines().any(|line| line.split_once(' ') == tip) {
            return Ok(None);
        }
        let refuse =
            |why: &str| Err(Error::failed(why).with_hint("look over the change, then run `git push` yourself"));
        if transport_settings(git)? != self.transport_settings || self.changes_lfs_config {
            return refuse("the attempt changed the settings that a push uses");
        }
        if self.changes_hooks && self.had_hook {
            return refuse("the attempt changed the hooks that a push runs");
        }
        let Some(local) = local else { return refuse("HEAD is on no branch") };
        let remotes = git.ask(&["remote"])?.unwrap_or_default();
        let Destination { remote, refs, must_exist } = match self.config.destination(&local, &remotes) {
            Ok(destination) => destination,
            Err(why) => return refuse(&why),
        };
        if must_exist && !has_ref(git, &remote, &local)? {
            return refuse(&format!("{remote} has no {local}, and `git push` would not create it"));
        }

        // An explicit refspec overrides any configured one, which could force.
        let mirror = format!("remote.{remote}.mirror=false");
        let refspecs: Vec<_> = refs.iter().map(|target| format!("{local}:{target}")).collect();
        let mut args = vec!["-c", &mirror];
        args.extend(self.changes_hooks.then_some(["-c", "core.hooksPath=/dev/null"]).into_iter().flatten());
        args.extend(["push", "--", &remote].into_iter().chain(refspecs.iter().map(String::as_str)));
        let mut output = git.call(&args, b"", PUSH_BUDGET)?;
        // Retry if a parallel run that pushes the same branch got to the remote's ref first.
        let mut pushed = head;
        for _ in 1..TRIES {
            if output.code == 0 {
                break;
            }
            let before = std::mem::replace(&mut pushed, git.resolve(&local)?);
            if before == pushed && !LOST_A_RACE.iter().any(|words| output.says(words)) {
                break;
            }
            output = git.call(&args, b"", PUSH_BUDGET)?;
        }
        output.checked(&args)?;
        let names = refs.iter().map(|target| format!("{remote}/{}", target.trim_start_matches("refs/heads/")));
        Ok(Some(Vec::from_iter(names).join(", ")))
    }
}

/// Whether every repository that a push to `remote` reaches has the ref `name`.
fn has_ref(git: &Git<'_>, remote: &str, name: &str) -> Result<bool> {
    for url in git.ask(&["remote", "get-url", "--push", "--all", "--", remote])?.unwrap_or_default().lines() {
        let args = ["ls-remote", "--", url, name];
        let listing = git.call(&args, b"", PUSH_BUDGET)?.checked(&args)?;
        if !String::from_utf8_lossy(&listing).lines().any(|line| line.split('\t').nth(1) == Some(name)) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn transport_settings(git: &Git<'_>) -> Result<Option<String>> {
    git.ask(&["config", "--get-regexp", TRANSPORT_KEYS])
}

/// Whether `changes` alter anything at or beneath `place`, or move or replace a directory above it.
fn touches(changes: &ChangeSet, place: &Path) -> bool {
    let plain: PathBuf = place.components().collect();
    changes.roots.iter().any(|changes| {
        RelPath::within(changes.root.path(), &plain).is_some_and(|place| {
            let is_replaced = |path: RelPath| match changes.after.get(&path) {
                Some(node) => node.existing() != Some(&path) || path == place,
                None => changes.before.contains_key(&path),
            };
            beneath(&changes.before, &place).next().is_some()
                || beneath(&changes.after, &place).next().is_some()
                || place.ancestors().chain([place.clone()]).any(is_replaced)
        })
    })
}
