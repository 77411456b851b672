//! The commit as a wall of the sandbox: what never lands from a sandboxed attempt, and what to look at before it does.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::work::Work;
use super::{Action, Change, FileType, Sandbox, Tree};
use crate::change::{Body, ChangeSet, RelPath, RootChanges, beneath};
use crate::error::{Error, Result};
use crate::git::Patterns;
use crate::sys::dir::Dir;
use crate::sys::stat::Kind;

/// How many paths one warning names.
const NAMED: usize = 10;

/// What runs without being asked for, once it is in the tree.
const RUNS_LATER: [(&str, &str); 4] = [
    ("a shell runs on entering the directory", ".envrc .direnv/ mise.toml .mise.toml .autoenv"),
    ("git runs as a hook", ".husky/ .githooks/ .pre-commit-config.yaml lefthook.yml .lefthook.yml"),
    (
        "CI runs",
        "/.github/workflows/ /.github/actions/ /.gitea/workflows/ /.forgejo/workflows/ .gitlab-ci.yml /.circleci/ /.buildkite/ \
         /.ci/ .travis.yml .drone.yml .woodpecker.yml /.woodpecker/ Jenkinsfile azure-pipelines.yml bitbucket-pipelines.yml",
    ),
    (
        "an editor or an agent acts on",
        ".vscode/ *.code-workspace .idea/ .zed/ .helix/ .devcontainer/ .devcontainer.json .exrc .nvim.lua .vimrc .dir-locals.el \
         .claude/ .codex/ .cursor/ .cursorrules .gemini/ .windsurf/ .aider.conf.yml .mcp.json AGENTS.md CLAUDE.md GEMINI.md \
         /.github/copilot-instructions.md",
    ),
];

/// Kept with an attempt that has had a sandboxed run.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Confinement {
    /// What its runs hid; absolute.
    hidden: BTreeSet<OsString>,
    /// What was taken out of its changes, in words.
    withheld: BTreeSet<String>,
}

impl Confinement {
    /// An attempt that was once sandboxed holds code that nobody has read, so it stays so, and hides what it hid.
    /// Returns a note on each path to hide that names nothing.
    pub fn carry_over(work: &mut Work, asked: &mut Option<Sandbox>, tree: &Tree) -> Result<Vec<String>> {
        let mut notes = Vec::new();
        if work.history.confinement.is_none() && asked.is_none() {
            return Ok(notes);
        }
        let (kept, asked) = (work.history.confinement.get_or_insert_default(), asked.get_or_insert_default());
        for path in asked.hide.iter().map(|path| tree.start.join(path)) {
            if path.symlink_metadata().is_err() {
                notes.push(format!("there was nothing to hide at {}", path.display()));
            }
            for name in names_of(&path).into_iter().filter(|name| kept.hidden.insert(name.into())) {
                if work.changes.roots.iter().any(|changes| has_changed(changes, &name)) {
                    return Err(Error::usage(format!(
                        "cannot hide {}: the kept attempt has changed it",
                        name.display()
                    ))
                    .with_hint("commit or discard that attempt first, or begin another"));
                }
            }
        }
        asked.hide = kept.hidden.iter().map(Into::into).collect();
        Ok(notes)
    }

    /// Takes out of `changes` whatever would give a program more rights than its user has.
    pub fn disarm(&mut self, changes: &mut ChangeSet) {
        const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;
        for changes in &mut changes.roots {
            changes.after.retain(|path, node| {
                let is_device = matches!(node.meta.mode & libc::S_IFMT, libc::S_IFCHR | libc::S_IFBLK);
                let is_file = node.kind() == Kind::File;
                let altered = match &mut node.body {
                    Body::Existing { altered } if !altered.beyond_times() => return true,
                    Body::Existing { altered } => Some(altered),
                    _ if is_device => {
                        self.withheld.insert(format!("the device node {path}"));
                        return false;
                    }
                    _ => None,
                };
                if is_file && node.meta.mode & SET_ID != 0 {
                    node.meta.mode &= !SET_ID;
                    altered.into_iter().for_each(|altered| altered.mode = true);
                    self.withheld.insert(format!("the setuid or setgid bit of {path}"));
                }
                if node.meta.xattrs.remove(&b"security.capability"[..]).is_some() {
                    self.withheld.insert(format!("the capabilities of {path}"));
                }
                true
            });
        }
    }

    /// What to tell of `listed`, the changes to the work tree.
    pub fn warnings(
        &self,
        tree: &Tree,
        changes: &RootChanges,
        listed: &[Change],
        contents: &Dir,
    ) -> Result<Vec<String>> {
        let (dir, mut paths) = (tree.dir()?, Vec::new());
        let relative = |change: &Change| RelPath::new(change.path.as_os_str().as_bytes());
        let files = changes.files(&dir).unwrap_or_default();
        for change in listed.iter().filter(|change| change.action != Action::Deleted) {
            let Some(path) = relative(change) else { continue };
            match change.file_type {
                FileType::Dir if change.action == Action::Renamed => {
                    let moved = beneath(&files, &path).filter(|(_, file)| file.after.is_some());
                    paths.extend(moved.map(|(path, _)| path.clone()));
                }
                FileType::Dir => {}
                _ => paths.push(path),
            }
        }
        let paths = BTreeSet::from_iter(paths);
        let mut warnings =
            Vec::from_iter(sentence("left out, since the attempt was sandboxed", self.withheld.iter().cloned()));

        let leaving = paths.iter().filter_map(|path| {
            let link = files.get(path)?.after.as_ref().filter(|side| Kind::of(side.mode) == Kind::Symlink)?;
            let target = link.open(&dir, contents).ok()??.read().ok()?;
            let target = Path::new(std::ffi::OsStr::from_bytes(&target));
            leaves(tree.path(), path, target).then(|| format!("{path} -> {}", target.display()))
        });
        warnings.extend(sentence("new symlinks that lead out of the work tree", leaving));

        let hooks = (!paths.is_empty())
            .then(|| tree.layout.hooks_dir())
            .flatten()
            .and_then(|hooks| RelPath::within(tree.path(), &hooks));
        for (what, lines) in RUNS_LATER {
            // A symlink can stand in for a directory, so each counts as one.
            let patterns = Patterns::new(&Vec::from_iter(lines.split_whitespace().map(String::from)))?;
            let in_hooks = |path: &RelPath| {
                what.starts_with("git")
                    && hooks.as_ref().is_some_and(|hooks| path.is_within(hooks) || hooks.is_within(path))
            };
            let hit = paths.iter().filter(|path| patterns.matches(path, true) || in_hooks(path));
            warnings.extend(sentence(&format!("changes to what {what}"), hit.map(ToString::to_string)));
        }
        Ok(warnings)
    }
}

/// Whether `changes` hold a version of `path` or of anything in it, or moved a directory above it. A layer hides only
/// what the tree has.
fn has_changed(changes: &RootChanges, path: &Path) -> bool {
    let Some(path) = RelPath::within(changes.root.path(), path) else { return false };
    let mut moves =
        changes.after.iter().filter_map(|(to, node)| Some((node.existing().filter(|&from| from != to)?, to)));
    changes.before.keys().chain(changes.after.keys()).any(|changed| changed.is_within(&path))
        || moves.any(|(from, to)| path.is_within(from) || path.is_within(to))
}

/// The names that lead to the node at `path`: its own, with no symlink above it, and that of what it points to.
fn names_of(path: &Path) -> Vec<PathBuf> {
    let own =
        path.ancestors().skip(1).find_map(|dir| Some(dir.canonicalize().ok()?.join(path.strip_prefix(dir).ok()?)));
    let own = own.filter(|own| !own.components().any(|part| part == Component::ParentDir));
    own.into_iter().chain(path.canonicalize().ok()).collect()
}

/// Whether a symlink at `path` to `target` may lead out of the tree, or into a git directory.
fn leaves(tree: &Path, path: &RelPath, target: &Path) -> bool {
    let (mut depth, rest) = match target.strip_prefix(tree) {
        Ok(rest) => (0, rest),
        Err(_) if target.is_absolute() => return true,
        Err(_) => (path.names().count().saturating_sub(1), target),
    };
    rest.components().any(|part| match part {
        Component::ParentDir => depth.checked_sub(1).map(|less| depth = less).is_none(),
        // A name may itself be a symlink, so there is no telling where `..` leads from there.
        Component::Normal(name) => {
            depth = 0;
            name == ".git"
        }
        _ => false,
    })
}

pub fn sentence(title: &str, items: impl Iterator<Item = String>) -> Option<String> {
    let mut items: Vec<_> = items.collect();
    let more = items.len().checked_sub(NAMED).filter(|&more| more > 0).map(|more| format!(" and {more} more"));
    items.truncate(NAMED);
    (!items.is_empty()).then(|| format!("{title}: {}{}", items.join(", "), more.unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::{Content, Meta, Node};

    /// The sandbox itself refuses to make these, so only a change set made by hand can show the second wall.
    #[test]
    fn device_nodes_and_capabilities_are_taken_out() {
        let node = |mode, body, xattr: &[u8]| {
            let meta = Meta { mode, xattrs: [(xattr.to_vec(), vec![1])].into(), ..Meta::default() };
            Node { body, meta, from: None, link: None, by: Default::default() }
        };
        let file = Body::File { content: Content::inline(Vec::new()), size: 0 };
        let after = [
            ("capable", node(libc::S_IFREG | 0o755, file, b"security.capability")),
            ("disk", node(libc::S_IFBLK | 0o666, Body::Special { rdev: 1 }, b"user.a")),
            ("fifo", node(libc::S_IFIFO | 0o666, Body::Special { rdev: 0 }, b"user.a")),
            ("memory", node(libc::S_IFCHR | 0o666, Body::Special { rdev: 1 }, b"user.a")),
        ];
        let after = after.map(|(path, node)| (RelPath::new(path).unwrap(), node)).into();
        let mut changes = ChangeSet { roots: vec![RootChanges { after, ..RootChanges::default() }] };
        Confinement::default().disarm(&mut changes);
        let left: Vec<_> =
            changes.roots[0].after.iter().map(|(path, node)| (path.to_string(), node.meta.xattrs.len())).collect();
        assert_eq!(left, [("capable".into(), 0), ("fifo".into(), 1)]);
    }
}
