//! Finds the changes of a sandboxed attempt that the user should review before committing them.
//!
//! These are files that some tool will run later, outside the sandbox, and symlinks that lead out of the tree.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use super::history::SandboxHistory;
use crate::change::{RelPath, RootChanges, beneath};
use crate::error::Result;
use crate::git::{Layout, Patterns};
use crate::report::{Action, Change, FileType, sentence};
use crate::sys::dir::Dir;
use crate::sys::stat::Kind;

/// Files that tools run automatically once they are in the tree: a description, and gitignore patterns.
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

impl SandboxHistory {
    /// The cautions for `listed`, the changes to the work tree. `dir` is the tree.
    pub fn warnings(
        &self,
        layout: &Layout,
        dir: &Dir,
        changes: &RootChanges,
        listed: &[Change],
        contents: &Dir,
    ) -> Result<Vec<String>> {
        let mut paths = Vec::new();
        let relative = |change: &Change| RelPath::new(change.path.as_os_str().as_bytes());
        let files = changes.files(dir).unwrap_or_default();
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
            let target = link.open(dir, contents).ok()??.read().ok()?;
            let target = Path::new(std::ffi::OsStr::from_bytes(&target));
            may_escape_tree(&layout.tree, path, target).then(|| format!("{path} -> {}", target.display()))
        });
        warnings.extend(sentence("new symlinks that lead out of the work tree", leaving));

        let hooks = (!paths.is_empty())
            .then(|| layout.hooks_dir())
            .flatten()
            .and_then(|hooks| RelPath::within(&layout.tree, &hooks));
        for (what, lines) in RUNS_LATER {
            // Match every path as a directory, because a symlink can stand in for one.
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

/// Whether a symlink at `path` to `target` may lead out of the tree, or into a git directory.
fn may_escape_tree(tree: &Path, path: &RelPath, target: &Path) -> bool {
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
