//! Makes pnpm use the same store inside an attempt as outside it.
//!
//! pnpm puts its store where it can hard-link to the project. Inside a mount, that is only the tree itself. pnpm
//! records the location in `node_modules`, and refuses to run if it later chooses another. So we work out its choice
//! from outside the mount, and pass that in a variable. A variable overrides the config files, so none is set if a
//! setting already gives the same store inside and outside.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, Mode, OFlags};

use crate::git::Variables;
use crate::sys::dir::mount_of;

/// pnpm 10 and earlier read this one. npm warns that it does not know it.
const OLD_VARIABLE: &str = "npm_config_store_dir";
const NEW_VARIABLE: &str = "pnpm_config_store_dir";

const PNPM_FILES: [&str; 3] = ["pnpm-lock.yaml", "pnpm-workspace.yaml", "node_modules/.modules.yaml"];
const OTHER_LOCK_FILES: [&str; 4] = ["package-lock.json", "yarn.lock", "bun.lock", "bun.lockb"];

/// How many entries of the starting directory are tried as projects.
const MOST_ENTRIES: usize = 128;
const LARGEST_CONFIG: u64 = 1 << 20;

/// Adds pnpm's store to `variables`, if the step `argv` may run pnpm.
pub fn pin_store(tree: &Path, start: &Path, argv: &[OsString], is_sandboxed: bool, variables: &mut Variables) {
    // A sandbox removes some of the variables that pnpm would use outside it.
    let mut outside = if is_sandboxed { std::env::vars_os().collect() } else { Variables::new() };
    outside.extend(variables.clone());
    let Some(home) = path_in(&outside, "HOME") else { return };
    let host = Host { tree, projects: projects(tree, start), variables: outside, home, is_sandboxed };

    let is_named = argv.iter().any(|word| word.to_string_lossy().contains("pnpm"));
    let is_expected = is_named || host.has_any(&PNPM_FILES) || host.names_pnpm_as_manager();
    let is_installed = host.program("pnpm").is_some();
    // With Node alone, a step can still fetch pnpm through npx or corepack.
    if !is_expected && !is_installed && host.program("node").is_none() {
        return;
    }
    let mut readers = vec![(NEW_VARIABLE, host.new_config_files())];
    if is_expected || (is_installed && !host.has_any(&OTHER_LOCK_FILES)) {
        readers.push((OLD_VARIABLE, host.old_config_files()));
    }
    for (variable, files) in readers {
        if let Some(store) = host.store(variable, &files) {
            variables.retain(|name, _| !name.eq_ignore_ascii_case(variable));
            variables.insert(variable.into(), store.into());
        }
    }
}

/// The starting directory and those above it; then, if it is in no project, the projects directly beneath it.
fn projects(tree: &Path, start: &Path) -> Vec<PathBuf> {
    let is_project = |dir: &PathBuf| dir.join("package.json").exists();
    let mut dirs: Vec<_> = start.ancestors().take_while(|dir| dir.starts_with(tree)).map(PathBuf::from).collect();
    if !dirs.iter().any(is_project) {
        let entries = fs::read_dir(start).into_iter().flatten().take(MOST_ENTRIES).flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        dirs.extend(folders.map(|entry| entry.path()).filter(is_project));
    }
    dirs
}

/// What pnpm would find outside the attempt.
struct Host<'a> {
    tree: &'a Path,
    projects: Vec<PathBuf>,
    variables: Variables,
    home: PathBuf,
    is_sandboxed: bool,
}

impl Host<'_> {
    fn in_projects(&self, name: &'static str) -> impl Iterator<Item = PathBuf> {
        self.projects.iter().map(move |dir| dir.join(name))
    }

    fn has_any(&self, names: &[&'static str]) -> bool {
        names.iter().flat_map(|name| self.in_projects(name)).any(|file| file.exists())
    }

    fn names_pnpm_as_manager(&self) -> bool {
        self.in_projects("package.json").filter_map(|file| text_of(&file)).any(|text| text.contains("\"pnpm@"))
    }

    fn program(&self, name: &str) -> Option<PathBuf> {
        let path = self.variables.get(OsStr::new("PATH"))?;
        std::env::split_paths(path).map(|dir| dir.join(name)).find(|file| file.is_file())
    }

    fn own_dir(&self, variable: &str, default: &str) -> PathBuf {
        path_in(&self.variables, variable).unwrap_or_else(|| self.home.join(default)).join("pnpm")
    }

    /// The config files of pnpm 10 and earlier, highest priority first.
    fn old_config_files(&self) -> Vec<PathBuf> {
        let user = path_in(&self.variables, "npm_config_userconfig").unwrap_or_else(|| self.home.join(".npmrc"));
        let beside_node = || Some(self.program("node")?.canonicalize().ok()?.ancestors().nth(2)?.join("etc/npmrc"));
        let global = path_in(&self.variables, "npm_config_globalconfig").or_else(beside_node);
        let own = self.own_dir("XDG_CONFIG_HOME", ".config").join("rc");
        let in_tree = self.in_projects("pnpm-workspace.yaml").chain(self.in_projects(".npmrc"));
        in_tree.chain([user]).chain(global).chain([own]).collect()
    }

    /// The config files of pnpm 11 and later, highest priority first.
    fn new_config_files(&self) -> Vec<PathBuf> {
        let own = path_in(&self.variables, "PNPM_CONFIG_HOME");
        let own = own.unwrap_or_else(|| self.own_dir("XDG_CONFIG_HOME", ".config"));
        self.in_projects("pnpm-workspace.yaml").chain([own.join("config.yaml")]).collect()
    }

    /// The value for `variable`; `None` if pnpm finds the same store inside the attempt without our help.
    fn store(&self, variable: &str, files: &[PathBuf]) -> Option<PathBuf> {
        let in_files = || files.iter().find_map(|file| Some((setting_in(file)?, file.starts_with(self.tree))));
        let Some((setting, is_in_tree)) = path_in(&self.variables, variable).map(|set| (set, false)).or_else(in_files)
        else {
            let data = path_in(&self.variables, "PNPM_HOME");
            return self.linkable(&data.unwrap_or_else(|| self.own_dir("XDG_DATA_HOME", ".local/share")), "store");
        };
        match setting.strip_prefix("~") {
            // pnpm treats such a setting as it does its default.
            Ok(beneath) => self.linkable(&self.home, beneath),
            Err(_) => (self.is_sandboxed && !is_in_tree && setting.is_absolute()).then_some(setting),
        }
    }

    /// pnpm's rule: use `beneath` in `base` if hard links from the tree can reach it, and otherwise the top of the
    /// tree's filesystem. Returns `None` if that is the tree itself, since the mount then makes no difference.
    fn linkable(&self, base: &Path, beneath: impl AsRef<Path>) -> Option<PathBuf> {
        let mount = mount_of(self.tree).ok()?;
        let takes_links =
            |dir: &&Path| mount_of(dir).ok() == Some(mount) && rustix::fs::access(*dir, Access::WRITE_OK).is_ok();
        if base.ancestors().find(|dir| dir.exists()).is_some_and(|dir| takes_links(&dir)) {
            return Some(base.join(beneath));
        }
        Some(self.tree.ancestors().skip(1).filter(takes_links).last()?.join(".pnpm-store"))
    }
}

/// npm's variables may be in either case.
fn path_in(variables: &Variables, name: &str) -> Option<PathBuf> {
    let exact = variables.get(OsStr::new(name));
    let any_case = || variables.iter().find(|(other, _)| name.contains("config_") && other.eq_ignore_ascii_case(name));
    exact.or_else(|| Some(any_case()?.1)).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The store that an npmrc or a YAML file names.
fn setting_in(file: &Path) -> Option<PathBuf> {
    let (key, separator) =
        if file.extension() == Some("yaml".as_ref()) { ("storeDir", ':') } else { ("store-dir", '=') };
    let text = text_of(file)?;
    let mut pairs = text.lines().filter_map(|line| line.split_once(separator));
    let value = pairs.rfind(|(name, _)| name.trim().trim_matches(['"', '\'']) == key)?.1.trim();
    let value = match value.chars().next()? {
        quote @ ('"' | '\'') => value.split(quote).nth(1)?,
        _ => value.split(" #").next()?.split(" ;").next()?.trim_end(),
    };
    Some(value).filter(|value| !value.is_empty() && !value.contains('\0')).map(PathBuf::from)
}

/// Reads a config file. It never blocks, even if the tree has a named pipe or a device of this name.
fn text_of(file: &Path) -> Option<String> {
    file.is_file().then_some(())?;
    let file = File::from(rustix::fs::open(file, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).ok()?);
    let mut bytes = Vec::new();
    file.take(LARGEST_CONFIG).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
