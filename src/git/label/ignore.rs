//! Matches paths against git's ignore rules, reading each directory's `.gitignore` once.
//!
//! The patterns are matched here rather than by libgit2, which loses a `!` rule that overrides a parent directory's
//! and stats every ignore file again for each path.

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use git2::RepositoryOpenFlags as Open;
use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::{Pattern, wildmatch};

use crate::change::RelPath;
use crate::error::Result;
use crate::git::layout::{self, Repository};
use crate::git::program;
use crate::sys::dir::Dir;

/// Git skips an ignore file that is larger than this.
const MAX_FILE_SIZE: u64 = 100 << 20;

/// One work tree's rules, as they are on disk. Quickest when asked about paths in order.
pub struct Ignores<'a> {
    work_tree: &'a Dir,
    case: Case,
    /// The top of the work tree, and each directory from there down to the last path asked about.
    levels: Vec<Level>,
}

struct Level {
    dir: RelPath,
    /// Nothing beneath an ignored directory can be included again.
    ignored: bool,
    /// A later pattern overrides an earlier one.
    patterns: Vec<Pattern>,
}

impl<'a> Ignores<'a> {
    pub fn new(repository: &Repository, work_tree: &'a Dir) -> Self {
        let settings = Settings::from_libgit2(repository).or_else(|refusal| {
            tracing::debug!("asking git for its settings, since libgit2 refused: {refusal}");
            Settings::from_git(repository)
        });
        let settings = settings.unwrap_or_else(|error| {
            tracing::warn!("core.excludesFile is not applied: {error}");
            Settings::default()
        });
        let personal = settings.excludes_file.or_else(default_excludes_file);
        let files =
            [personal.map(|path| repository.work_tree.join(path)), Some(repository.common_dir.join("info/exclude"))];
        let mut patterns: Vec<_> = files.iter().flatten().flat_map(|path| parse(layout::open(path))).collect();
        patterns.extend(parse(work_tree.file(b".gitignore")));
        let case = if settings.ignore_case { Case::Fold } else { Case::Sensitive };
        Self { work_tree, case, levels: vec![Level { dir: RelPath::root(), ignored: false, patterns }] }
    }

    pub fn is_ignored(&mut self, path: &RelPath, is_dir: bool) -> bool {
        let Some(parent) = path.parent() else { return false };
        while self.levels.pop_if(|level| !parent.is_within(&level.dir)).is_some() {}
        while let Some(level) = self.levels.last() {
            if level.ignored {
                return true;
            }
            let rest = parent.strip(&level.dir).unwrap_or_default();
            let Some(name) = rest.split(|&byte| byte == b'/').find(|name| !name.is_empty()) else { break };
            let dir = level.dir.join(name);
            let ignored = self.matches(&dir, true);
            let patterns = if ignored { Vec::new() } else { parse(self.work_tree.file(&dir.join(b".gitignore"))) };
            self.levels.push(Level { dir, ignored, patterns });
        }
        self.matches(path, is_dir)
    }

    /// Whether the rules exclude `path`, an entry of the deepest level.
    fn matches(&self, path: &RelPath, is_dir: bool) -> bool {
        let deciding = self.levels.iter().rev().find_map(|level| {
            let rest = path.strip(&level.dir)?;
            let name_start = rest.iter().rposition(|&byte| byte == b'/').map(|slash| slash + 1);
            let mode = wildmatch::Mode::NO_MATCH_SLASH_LITERAL;
            let applies = |pattern: &&Pattern| {
                pattern.matches_repo_relative_path(rest.into(), name_start, Some(is_dir), self.case, mode)
            };
            level.patterns.iter().rfind(applies)
        });
        deciding.is_some_and(|pattern| !pattern.is_negative())
    }
}

/// The patterns in `file`. As in git, one that is missing or unreadable has none.
fn parse(file: std::io::Result<std::fs::File>) -> Vec<Pattern> {
    let mut text = Vec::new();
    match file.and_then(|file| file.take(MAX_FILE_SIZE).read_to_end(&mut text)) {
        Ok(_) => gix_ignore::parse(&text, false).map(|(pattern, ..)| pattern).collect(),
        Err(_) => Vec::new(),
    }
}

fn default_excludes_file() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    Some(variable("XDG_CONFIG_HOME").or_else(|| Some(variable("HOME")?.join(".config")))?.join("git/ignore"))
}

/// Whether the environment may change the settings that are read here. libgit2 does not look at it.
fn environment_has_settings() -> bool {
    std::env::vars_os().any(|(name, value)| match &*name.to_string_lossy() {
        "GIT_CONFIG_GLOBAL" | "GIT_CONFIG_SYSTEM" => Path::new(&value).is_file(),
        name if name == "GIT_CONFIG_PARAMETERS" || name.starts_with("GIT_CONFIG_KEY_") => {
            let keys = value.to_string_lossy().to_lowercase();
            ["core.excludesfile", "core.ignorecase", "include"].iter().any(|key| keys.contains(key))
        }
        _ => false,
    })
}

#[derive(Default)]
struct Settings {
    excludes_file: Option<PathBuf>,
    ignore_case: bool,
}

impl Settings {
    /// Fails for reftable, SHA-256, another user's repository, and settings that only git reads correctly.
    fn from_libgit2(repository: &Repository) -> Result<Self, git2::Error> {
        let flags = Open::NO_SEARCH | Open::NO_DOTGIT | Open::BARE;
        let config = git2::Repository::open_ext(&repository.git_dir, flags, [] as [&Path; 0])?.config()?;
        let mut needs_git = environment_has_settings();
        config.entries(Some(r"^(core\.excludesfile|includeif\..*|include\.path)$"))?.for_each(|entry| {
            let value = if entry.has_value() { entry.value_bytes() } else { &[] };
            let is_expanded_by_git = match value {
                [b'~', b'/', ..] => false,
                path => path.starts_with(b"~") || path.starts_with(b"%(prefix)"),
            };
            needs_git |= is_expanded_by_git || entry.name_bytes().starts_with(b"includeif.hasconfig:");
        })?;
        if needs_git {
            return Err(git2::Error::from_str("some settings are beyond it"));
        }
        Ok(Self {
            excludes_file: config.get_path("core.excludesFile").ok(),
            ignore_case: config.get_bool("core.ignoreCase").unwrap_or(false),
        })
    }

    fn from_git(repository: &Repository) -> Result<Self> {
        let get = |kind, key| {
            let mut value = program::run(repository, &["config", kind, "--default=", "--get", key], program::BUDGET)?;
            value.pop_if(|last| *last == b'\n');
            Ok(value)
        };
        let path = get("--type=path", "core.excludesFile")?;
        Ok(Self {
            excludes_file: (!path.is_empty()).then(|| OsString::from_vec(path).into()),
            ignore_case: get("--type=bool", "core.ignoreCase")? == b"true",
        })
    }
}
