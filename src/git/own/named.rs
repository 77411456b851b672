//! The places in a git directory that its own settings give a role: included config files and `core.hooksPath`.
//!
//! They are read from the tree, since an attempt's changes to those settings are held back.

use std::collections::BTreeMap;
use std::path::Path;

use super::config::{Config, Key};
use super::resolve;
use super::role::Role;
use super::view::View;
use crate::change::RelPath;

/// By path within the git directory.
pub struct Roles(BTreeMap<RelPath, Role>);

impl Roles {
    pub fn read(root: &Path, git_dir: &RelPath, view: &View) -> Self {
        let mut named = BTreeMap::new();
        let mut waiting = vec![git_dir.join(b"config"), git_dir.join(b"config.worktree")];
        while let Some(file) = waiting.pop() {
            let Some((config, dir)) = view.read(&file).and_then(Config::parse).zip(file.parent()) else { continue };
            let is_include = |key: &Key| matches!(key.section.as_str(), "include" | "includeif") && key.name == "path";
            let includes = config.values.iter().filter(|(key, _)| is_include(key)).flat_map(|(_, values)| values);
            for path in includes.flatten().filter_map(|path| resolve(root, &dir, path)) {
                if named.insert(path.clone(), Role::Config).is_none() {
                    waiting.push(path);
                }
            }
            // Hooks run at the top of the work tree, or else in the git directory.
            let top = git_dir.parent().filter(|_| git_dir.name() == b".git").unwrap_or_else(|| git_dir.clone());
            if let Some(hooks) = config.last(&Key::new("core", "hookspath")).and_then(|path| resolve(root, &top, path))
            {
                named.entry(hooks).or_insert(Role::HookDir);
            }
        }
        let within = |(path, role): (RelPath, Role)| Some((RelPath::new(path.strip(git_dir)?)?, role));
        Self(named.into_iter().filter_map(within).filter(|(path, _)| !path.is_empty()).collect())
    }

    /// As [`Role::of`], with these places too.
    pub fn of(&self, within: &[u8]) -> Role {
        let role = Role::of(within);
        let Some(path) = RelPath::new(within).filter(|path| role == Role::Plain && !path.is_empty()) else {
            return role;
        };
        let by_place = |(place, role): (&RelPath, &Role)| match role {
            _ if *place == path => Some(*role),
            _ if place.is_within(&path) => Some(Role::HookDir),
            Role::HookDir if path.is_within(place) && !path.ends_with(b".sample") => Some(Role::Hook),
            _ => None,
        };
        self.0.iter().find_map(by_place).unwrap_or(role)
    }
}
