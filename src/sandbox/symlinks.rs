//! Finds where the symlinks on `PATH` and among the dotfiles lead, and what must be shown for them to work.
//!
//! Package managers such as Homebrew, pipx and npm put only a link on `PATH`. Stow and its kin do the same for dotfiles.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

/// What the programs in a `bin` directory may need from beside it.
const BESIDE_BIN: [&str; 6] = ["lib", "lib64", "libexec", "share", "include", "pyvenv.cfg"];
/// What a Homebrew package needs of its prefix.
const IN_HOMEBREW: [&str; 4] = ["Cellar", "opt", "etc", "lib"];
/// The distribution's own programs are many, and lead nowhere else.
const PACKAGED: [&str; 4] = ["/usr/bin", "/usr/sbin", "/bin", "/sbin"];
/// How many entries of a directory are looked at.
const MOST_PROGRAMS: usize = 4096;
const MOST_DOTFILES: usize = 512;
/// These hold no settings, and can be large.
const NOT_SETTINGS: [&str; 2] = [".cache", ".git"];

/// The symlinks in the directory `bin`.
pub fn among_programs(bin: &Path) -> Vec<PathBuf> {
    if PACKAGED.iter().any(|packaged| bin == Path::new(packaged)) { Vec::new() } else { in_dir(bin, MOST_PROGRAMS).0 }
}

/// The symlinks in `dir`.
pub fn directly_in(dir: &Path) -> Vec<PathBuf> {
    in_dir(dir, MOST_DOTFILES).0
}

/// The dotfiles that are symlinks: in `home`, in its dot directories, and two levels down in `config`. It leaves out the
/// directories that are `skipped`.
pub fn among_dotfiles(home: &Path, config: &Path, is_skipped: impl Fn(&Path) -> bool) -> Vec<PathBuf> {
    let is_dotfile = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default();
        name.as_encoded_bytes().starts_with(b".") && !NOT_SETTINGS.iter().any(|other| name == *other)
    };
    let ((mut links, mut dirs), (in_config, config_dirs)) =
        (in_dir(home, MOST_DOTFILES), in_dir(config, MOST_DOTFILES));
    links.retain(is_dotfile);
    dirs.retain(|dir| is_dotfile(dir) && dir != config);
    let deeper = dirs.iter().chain(&config_dirs).filter(|dir| !is_skipped(dir)).flat_map(|dir| directly_in(dir));
    links.into_iter().chain(in_config).chain(deeper).collect()
}

/// The directories that the program at the real path `program` is likely to need.
pub fn package_of(program: &Path) -> Vec<PathBuf> {
    let outermost = |name: &str| program.ancestors().filter(|dir| dir.file_name() == Some(OsStr::new(name))).last();
    if let Some(cellar) = outermost("Cellar") {
        return IN_HOMEBREW.map(|name| cellar.with_file_name(name)).into();
    }
    let Some(dir) = outermost("node_modules").or(program.parent()) else { return Vec::new() };
    std::iter::once(dir.into()).chain(beside_bin(dir)).collect()
}

/// Nothing, unless `dir` is named `bin`.
pub fn beside_bin(dir: &Path) -> impl Iterator<Item = PathBuf> {
    BESIDE_BIN.into_iter().filter(|_| dir.ends_with("bin")).map(|name| dir.with_file_name(name))
}

/// The symlinks and the directories.
fn in_dir(dir: &Path, most: usize) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let (mut links, mut dirs) = (Vec::new(), Vec::new());
    for entry in fs::read_dir(dir).into_iter().flatten().take(most).flatten() {
        match entry.file_type() {
            Ok(kind) if kind.is_symlink() => links.push(entry.path()),
            Ok(kind) if kind.is_dir() => dirs.push(entry.path()),
            _ => {}
        }
    }
    (links, dirs)
}
