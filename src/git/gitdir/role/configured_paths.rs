//! Finds the paths in a git directory that config or symlinks make significant: included config files, `core.hooksPath`
//! and programs named in settings.
//!
//! They are read from the real files, since an attempt's changes to those settings are held back.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{Role, fold_case};
use crate::change::RelPath;
use crate::git::gitdir::config::Key;
use crate::git::gitdir::config::sources::{Sources, expand};
use crate::git::layout::{common_dir, follow, real_path, real_paths};

/// The hooks that git runs. Other files in a directory of hooks are guarded too, unless it is the git directory itself.
const HOOKS: &str = "applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg \
    commit-msg post-commit pre-rebase post-checkout post-merge pre-push pre-receive update proc-receive post-receive \
    post-update reference-transaction push-to-checkout pre-auto-gc post-rewrite sendemail-validate post-index-change";

/// The final components of the config keys whose values are commands.
const COMMANDS: &str = "askpass browser clean cmd command driver editor external fsmonitor gitproxy helper pager \
    process program receivepack smudge sshcommand textconv uploadpack";

/// The role of each configured path. Paths are relative to the git directory, in [`fold_case`] form.
pub struct ConfiguredPaths {
    git_dir: PathBuf,
    places: BTreeMap<RelPath, Role>,
}

impl ConfiguredPaths {
    /// `git_dir` is absolute, and `tree` may be its work tree.
    pub fn read(git_dir: &Path, tree: &Path) -> Self {
        let common = common_dir(git_dir).unwrap_or_else(|| git_dir.into());
        let sharing: Vec<_> = entries(&common.join("worktrees")).chain([common.clone(), git_dir.into()]).collect();
        let local = sharing.iter().map(|dir| dir.join("config.worktree")).chain([common.join("config")]);
        let Sources { files, settings } = Sources::read(local);
        let values = |name| settings.iter().filter(move |(key, _)| *key == Key::new("core", name)).map(|pair| &pair.1);

        // Hooks and commands run at the top of a work tree, or else in its git directory.
        let mut starts = sharing.clone();
        let dot_gits = sharing.iter().map(|dir| follow(&dir.join("gitdir"), b"").unwrap_or_else(|| dir.clone()));
        starts.extend(dot_gits.filter(|path| path.ends_with(".git")).filter_map(|path| Some(path.parent()?.into())));
        starts.extend(values("worktree").map(|path| common.join(OsStr::from_bytes(path))).chain([tree.into()]));
        starts.sort();
        starts.dedup();
        let places = |value: &[u8]| match expand(value) {
            Some(path) if path.is_absolute() => vec![path],
            path => path.iter().flat_map(|path| starts.iter().map(move |start| start.join(path))).collect(),
        };

        let mut roles = Self { git_dir: git_dir.into(), places: BTreeMap::new() };
        files.iter().for_each(|file| roles.add(file, Role::Config));
        for dir in values("hookspath").flat_map(|path| places(path)).chain([common.join("hooks")]) {
            roles.add(&dir, Role::HookDir);
            let is_git_dir = real_path(&dir) == git_dir;
            let hooks = HOOKS.split(' ').map(|name| dir.join(name)).filter(|hook| is_git_dir || hook.is_symlink());
            hooks.for_each(|hook| roles.add(&hook, Role::Hook));
        }
        let commands = settings.iter().filter(|(key, _)| is_command(key));
        for word in commands.flat_map(|(_, command)| command.split(|byte| b" \t\n!\"';&|()".contains(byte))) {
            let programs = word.contains(&b'/').then(|| places(word)).into_iter().flatten();
            programs.filter(|program| !program.is_dir()).for_each(|program| roles.add(&program, Role::Hook));
        }
        roles
    }

    /// Gives `role` to the target of `path`. Each symlink on the way counts as a hook, so changes to it are held back.
    fn add(&mut self, path: &Path, role: Role) {
        let (links, end) = real_paths(path);
        for (path, role) in links.into_iter().map(|link| (link, Role::Hook)).chain([(end, role)]) {
            let within = RelPath::within(&self.git_dir, &path).and_then(|within| RelPath::new(fold_case(&within)));
            if let Some(within) = within.filter(|within| !within.is_empty()) {
                self.places.entry(within).or_insert(role);
            }
        }
    }

    /// As [`Role::of`], but also considers the configured paths.
    pub fn of(&self, within: &[u8]) -> Role {
        let role = Role::of(within);
        let path = (role == Role::Plain).then(|| RelPath::new(fold_case(within))).flatten();
        let Some(path) = path.filter(|path| !path.is_empty()) else { return role };
        let by_place = |(place, role): (&RelPath, &Role)| match role {
            _ if place.is_within(&path) => Some(Role::HookDir),
            Role::HookDir if path.is_within(place) && !path.ends_with(b".sample") => Some(Role::Hook),
            _ => None,
        };
        self.places.get(&path).copied().or_else(|| self.places.iter().find_map(by_place)).unwrap_or(role)
    }
}

fn is_command(key: &Key) -> bool {
    matches!(key.section.as_str(), "alias" | "pager") || COMMANDS.split(' ').any(|name| name == key.name)
}

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}
