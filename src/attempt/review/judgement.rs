//! Remembers an attempt's last verdict once it no longer covers the attempt, with a fingerprint of what was judged.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3Default;

use crate::change::ChangeSet;
use crate::git::GitDirs;
use crate::report::{LastVerdict, Reason, Verdict};
use crate::sys::dir::Dir;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Judgement {
    /// Whether a job reached the present verdict. An attempt that nothing has judged has the default one, a pass.
    pub is_current: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    earlier: Option<(Verdict, u64)>,
}

impl Judgement {
    pub fn covers(&self, verdict: &Verdict) -> bool {
        self.is_current || !verdict.passed()
    }

    /// Call this before `changes` may change. It resets `verdict`.
    pub fn supersede(&mut self, verdict: &mut Verdict, changes: &ChangeSet) {
        if self.covers(verdict) {
            *self = Self { is_current: false, earlier: Some((std::mem::take(verdict), fingerprint(changes))) };
        }
    }

    /// Why it was last rejected, unless it has passed since.
    pub fn rejection(&self, verdict: &Verdict) -> Option<Reason> {
        self.latest(verdict).map(on_the_work).filter(|&reason| reason != Reason::Passed)
    }

    pub fn last(&self, verdict: &Verdict, changes: &ChangeSet) -> Option<LastVerdict> {
        let (latest, earlier) = (self.latest(verdict)?, self.earlier.as_ref().filter(|_| !self.covers(verdict)));
        let reason = on_the_work(latest);
        let message = latest.message.clone().filter(|_| reason != Reason::Passed);
        Some(LastVerdict {
            reason,
            message,
            changed_since: earlier.is_some_and(|(_, then)| *then != fingerprint(changes)),
        })
    }

    fn latest<'a>(&'a self, verdict: &'a Verdict) -> Option<&'a Verdict> {
        if self.covers(verdict) { Some(verdict) } else { self.earlier.as_ref().map(|(verdict, _)| verdict) }
    }
}

/// Only an attempt that has passed gets as far as a git commit.
fn on_the_work(verdict: &Verdict) -> Reason {
    if matches!(verdict.reason, Reason::GitCommitFailed | Reason::PushFailed) { Reason::Passed } else { verdict.reason }
}

/// It leaves out times and git's own files, which a mere `git status` can change.
fn fingerprint(changes: &ChangeSet) -> u64 {
    let mut hash = Xxh3Default::new();
    for changes in &changes.roots {
        let gits = Dir::open(changes.root.path()).map(|dir| GitDirs::find(changes, &dir)).unwrap_or_default();
        let before = changes.before.keys().map(|path| (path, changes.after.get(path)));
        for (path, node) in before.chain(changes.after.iter().map(|(path, node)| (path, Some(node)))) {
            if node.is_some_and(|node| node.is_only_retimed_at(path)) || gits.contains(path) {
                continue;
            }
            let node = node.map(|node| (node.meta.mode, &node.body, node.existing()));
            hash.update(&postcard::to_stdvec(&(path, node)).unwrap_or_default());
        }
    }
    hash.digest()
}
