//! Collects a repository's settings from every config file and from the environment, and expands paths in them.

use std::collections::BTreeSet;
use std::env::{var, var_os};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::unistd::User;

use super::{Config, Key, read};
use crate::git::layout::real_path;

/// Every setting that may apply to a repository. Conditional includes all count, because a condition can become true
/// later.
#[derive(Default)]
pub struct Sources {
    /// The paths by which git reaches the files, which need not exist.
    pub files: BTreeSet<PathBuf>,
    pub settings: Vec<(Key, Vec<u8>)>,
}

impl Sources {
    /// Reads the system's settings, the user's, the environment's and those in `local`, with all that they include.
    pub fn read(local: impl Iterator<Item = PathBuf>) -> Self {
        let mut sources = Self::default();
        let mut waiting: Vec<_> = shared_files().chain(local).collect();
        sources.add(from_environment(), Path::new("/"), &mut waiting);
        let mut seen = BTreeSet::new();
        while let Some(file) = waiting.pop() {
            // An include is relative to the name by which its file was reached, even if that is a symlink.
            let (dir, real) = (real_path(file.parent().unwrap_or(&file)), real_path(&file));
            if seen.insert((dir.clone(), real.clone())) && real.is_file() {
                sources.add(read(&real).map(entries).unwrap_or_default(), &dir, &mut waiting);
            }
            sources.files.insert(file);
        }
        sources
    }

    fn add(&mut self, settings: Vec<(Key, Vec<u8>)>, dir: &Path, waiting: &mut Vec<PathBuf>) {
        let includes = settings.iter().filter(|(key, _)| key.is_include());
        waiting.extend(includes.filter_map(|(_, path)| Some(dir.join(expand(path)?))));
        self.settings.extend(settings);
    }
}

/// The path that a setting's `value` stands for: git expands `~`, `~user` and `%(prefix)` at its start.
pub fn expand(value: &[u8]) -> Option<PathBuf> {
    let cut = value.iter().position(|&byte| byte == b'/').unwrap_or(value.len());
    let (first, rest) = value.split_at(cut);
    let start = match first {
        b"~" => var_os("HOME")?.into(),
        [b'~', user @ ..] => User::from_name(str::from_utf8(user).ok()?).ok()??.dir,
        b"%(prefix)" => prefix()?,
        _ => return (!value.is_empty()).then(|| OsStr::from_bytes(value).into()),
    };
    Some(OsStr::from_bytes(&[start.as_os_str().as_bytes(), rest].concat()).into())
}

/// Where git is installed: `/usr` for `/usr/bin/git`.
fn prefix() -> Option<PathBuf> {
    let program = std::env::split_paths(&var_os("PATH")?).map(|dir| dir.join("git")).find(|git| git.is_file())?;
    Some(program.canonicalize().ok()?.parent()?.parent()?.into())
}

/// The system and global config files. The default paths count even while a variable overrides them.
fn shared_files() -> impl Iterator<Item = PathBuf> {
    let named = ["GIT_CONFIG_SYSTEM", "GIT_CONFIG_GLOBAL"].map(|name| var_os(name).map(PathBuf::from));
    let xdg = var_os("XDG_CONFIG_HOME").map(|dir| Path::new(&dir).join("git/config"));
    let usual = ["/etc/gitconfig", "%(prefix)/etc/gitconfig", "~/.config/git/config", "~/.gitconfig"];
    let all = named.into_iter().chain([xdg]).chain(usual.map(|path| expand(path.as_bytes())));
    all.flatten().filter(|path| path.is_absolute())
}

/// The settings under `GIT_CONFIG_COUNT`.
fn from_environment() -> Vec<(Key, Vec<u8>)> {
    let count = var("GIT_CONFIG_COUNT").ok().and_then(|count| count.parse().ok()).unwrap_or(0_usize);
    let setting = |number| {
        let name = var(format!("GIT_CONFIG_KEY_{number}")).ok()?.to_ascii_lowercase();
        let key = Key::new(name.split('.').next()?, name.rsplit('.').next()?);
        Some((key, var_os(format!("GIT_CONFIG_VALUE_{number}"))?.into_encoded_bytes()))
    };
    (0..count).map_while(setting).collect()
}

fn entries(config: Config) -> Vec<(Key, Vec<u8>)> {
    let with_key = |(key, values): (Key, Vec<_>)| values.into_iter().flatten().map(move |value| (key.clone(), value));
    config.values.into_iter().flat_map(with_key).collect()
}
