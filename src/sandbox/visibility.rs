//! Decides which paths a sandbox shows and which it hides, from the roots, the options and the environment.
//!
//! Only the system directories and `--write` paths are mounted from the host. Everything else is seen through a
//! throwaway layer over the host's root directory, where sockets and named pipes connect to nothing. The deepest mount
//! that contains a path decides. So a path that is shown by name is visible even inside a hidden directory.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use super::environment::{HOMES, SOURCES};
use super::options::Sandbox;
use super::proxy::Proxy;
use super::reserved::{PRIVATE, holds_private, is_kernel_path};
use super::{credentials, symlinks};
use crate::change::RelPath;
use crate::error::{Error, Result};
use crate::git::{Layout, Variables};
use crate::layer::Limits;
use crate::process::{Confinement, Place, own_program};

const SYSTEM: &str = "/usr /bin /sbin /lib /lib32 /lib64 /libx32 /etc /opt /snap /nix/store /gnu/store \
    /sys/devices/system/cpu /sys/fs/cgroup";
/// How many symlinks in a row, from one `bin` directory to the next, are followed to their packages.
const MAX_PACKAGES: usize = 3;
const MAX_LINKS: usize = 40;

/// What a sandbox shows and hides. Its FUSE mounts are numbered: the roots, the caller's view, then the view for
/// `/etc` if there is one.
pub struct Visibility {
    pub confinement: Confinement,
    hidden: BTreeSet<PathBuf>,
    /// The index of the caller's view among the mounts.
    view: usize,
    /// Whether `/etc` has a view of its own, to add files to, or because the caller is root. Root owns the secrets
    /// there, so dropping capabilities does not stop it from reading them.
    pub has_view_for_etc: bool,
}

/// A path without symlinks, and those that were followed to reach it, with their targets.
struct Resolved {
    path: PathBuf,
    links: Vec<(PathBuf, PathBuf)>,
}

impl Visibility {
    pub fn new(sandbox: &Sandbox, start: &Path, state_dir: &Path, layout: &Layout, limits: Limits) -> Result<Self> {
        let roots = &layout.roots;
        let variables = sandbox.variables();
        let places = roots.iter().enumerate().map(|(index, root)| (root.clone(), Place::Mount(index))).collect();
        let [max_size, max_files] = [limits.size, limits.files].map(|limit| limit.unwrap_or(u64::MAX));
        let listen = sandbox.proxy_rules()?.iter().flat_map(Proxy::addresses).collect();
        let has_view_for_etc = rustix::process::geteuid().is_root() || !sandbox.add_files.is_empty();
        let confinement =
            Confinement { places, net: sandbox.net, listen, max_size, max_files, ..Confinement::default() };
        let mut visibility = Self { confinement, hidden: BTreeSet::new(), view: roots.len(), has_view_for_etc };
        let state: Vec<_> = name_and_target(state_dir).collect();
        let asked: Vec<_> = sandbox.hide.iter().flat_map(|path| name_and_target(&start.join(path))).collect();
        let (mut usual, present) = names_and_targets(credentials::stores(&variables));
        // A store's files may be links into a folder of dotfiles.
        let linked = present.iter().flat_map(|store| symlinks::directly_in(store)).flat_map(fs::canonicalize);
        let home = variables.get(OsStr::new("HOME")).and_then(|home| fs::canonicalize(home).ok()).unwrap_or_default();
        let is_secret = |path: &PathBuf| {
            let is_own = path.is_file() || path.parent().is_some_and(|dir| dir.starts_with(&home));
            is_own && !roots.iter().any(|root| path.starts_with(root) || root.starts_with(path))
        };
        usual.extend(Vec::from_iter(linked.filter(is_secret)));
        if let Some(root) = asked.iter().find(|path| path.parent().is_none() || is_kernel_path(path)) {
            return Err(Error::usage(format!("cannot hide {}: the sandbox has its own", root.display())));
        }

        let read = sandbox.read.iter().map(|path| ("--read", path, visibility.viewed(false)));
        let write = sandbox.write.iter().map(|path| ("--write", path, Place::Host { writable: true }));
        for (option, path, place) in Vec::from_iter(read.chain(write)) {
            let refuse = |why: &str| Error::usage(format!("cannot use `{option} {}`: {why}", path.display()));
            let found = resolve(&start.join(path)).map_err(|error| {
                refuse(&error.to_string()).with_source(error).with_hint("name a file or a directory that exists")
            })?;
            if roots.iter().any(|root| found.path.starts_with(root)) {
                return Err(refuse("it is in the tree, which steps see through the attempt")
                    .with_hint("leave the option out; `--protect` keeps a path in the tree from changing"));
            } else if found.path.parent().is_none() || is_kernel_path(&found.path) {
                return Err(refuse("the sandbox has its own").with_hint("name a path outside /dev, /proc and /sys"));
            } else if state.iter().any(|state| found.path.starts_with(state)) {
                return Err(refuse("it is in the state directory").with_hint("copy what steps need out of it"));
            } else if asked.contains(&found.path) {
                return Err(refuse("`--hide` names it too").with_hint("leave out one of the two"));
            }
            visibility.add(found, place);
        }
        visibility.hidden.extend(state.into_iter().chain(asked).chain(usual));
        visibility.add_usual_places(&variables);
        visibility.follow_symlinks(&variables);
        let alternates = layout.alternates(|store| visibility.takes_lasting_writes(store));
        for part in alternates.into_iter().chain(layout.other_worktrees().into_iter().map(|it| it.dot_git)) {
            visibility.show_unless_hidden(&part, visibility.viewed(false));
        }
        visibility.unhide_parents_of_shown_paths();
        visibility.mask_hidden_host_paths();
        visibility.pin_parents_in_writable_paths();
        let links = std::mem::take(&mut visibility.confinement.links).into_iter();
        let is_free = |link: &Path| matches!(visibility.place_of(link), None | Some(Place::Private));
        let is_clear = |link: &Path| !visibility.confinement.places.keys().any(|place| place.starts_with(link));
        visibility.confinement.links =
            links.filter(|(link, _)| is_free(link) && is_clear(link) && !is_kernel_path(link)).collect();
        Ok(visibility)
    }

    /// What a layer over `root` must hide.
    pub fn hidden_in(&self, root: &Path) -> impl Iterator<Item = RelPath> {
        self.hidden.iter().filter_map(move |path| RelPath::within(root, path)).filter(|path| !path.is_empty())
    }

    fn add_usual_places(&mut self, variables: &Variables) {
        for path in PRIVATE.map(PathBuf::from) {
            if self.place_of(&path).is_none() {
                self.confinement.places.insert(path, Place::Private);
            }
        }
        let system = Place::Host { writable: false };
        if self.has_view_for_etc {
            self.show_unless_hidden(Path::new("/etc"), Place::View { mount: self.view + 1, writable: false });
        }
        SYSTEM.split_whitespace().for_each(|path| self.show_unless_hidden(Path::new(path), system));
        if self.confinement.net {
            self.show_unless_hidden(Path::new("/etc/resolv.conf"), system);
        }
        let paths = |name: &str| variables.get(OsStr::new(name)).into_iter().flat_map(std::env::split_paths);
        // In order, so that a directory comes before those inside it.
        let homes: BTreeSet<_> = HOMES.into_iter().flat_map(paths).collect();
        homes.iter().for_each(|home| self.show_unless_hidden(home, self.viewed(true)));
        let mut sources: BTreeSet<_> = SOURCES.into_iter().chain(["PATH"]).flat_map(paths).collect();
        let bins = paths("PATH").filter(|dir| dir.is_absolute()).filter_map(|dir| self.resolve_trusted(&dir));
        for bin in bins.filter(|bin| self.is_vacant(&bin.path)) {
            sources.extend(symlinks::beside_bin(&bin.path));
        }
        sources.iter().for_each(|source| self.show_unless_hidden(source, self.viewed(false)));
        own_program::path().iter().for_each(|program| self.show_unless_hidden(program, system));
    }

    /// Shows what the symlinks on `PATH` and among the dotfiles need.
    fn follow_symlinks(&mut self, variables: &Variables) {
        let paths = |name: &str| variables.get(OsStr::new(name)).into_iter().flat_map(std::env::split_paths);
        let real = |path: PathBuf| Some(self.resolve_trusted(path.is_absolute().then_some(&path)?)?.path);
        let home = paths("HOME").find_map(real).unwrap_or_default();
        let config = paths("XDG_CONFIG_HOME").chain([home.join(".config")]).find_map(real).unwrap_or_default();
        let mut bins = BTreeSet::from_iter(paths("PATH").filter_map(real));
        for _ in 0..MAX_PACKAGES {
            let links = bins.iter().filter(|bin| self.can_choose(bin)).flat_map(|bin| symlinks::among_programs(bin));
            let mut links = Vec::from_iter(links);
            // Rustup and busybox link many names to one file. In a directory that is shown, any of them stands for all.
            let mut targets = BTreeSet::new();
            links.retain(|link| fs::read_link(link).is_ok_and(|target| targets.insert(link.with_file_name(target))));
            bins.clear();
            for link in links {
                let Some(program) = self.target_to_show(&link).filter(|program| program.is_file()) else { continue };
                for dir in symlinks::package_of(&program) {
                    if self.target_to_show(&dir).is_some() {
                        self.show_unless_hidden(&dir, self.viewed(false));
                        bins.extend(dir.ends_with("bin").then_some(dir));
                    }
                }
                self.show_unless_hidden(&link, self.viewed(false));
            }
        }
        for link in symlinks::among_dotfiles(&home, &config, |dir| !self.can_choose(dir)) {
            // Secret managers decrypt to /run, and link to that.
            if self.can_choose(&link) && self.target_to_show(&link).is_some_and(|target| !target.starts_with("/run")) {
                self.show_unless_hidden(&link, self.viewed(true));
            }
        }
    }

    /// Whether a symlink at or in `path` may choose what is shown: it is visible, and no step can have written it.
    fn can_choose(&self, path: &Path) -> bool {
        let is_read_only = matches!(self.place_of(path), Some(Place::View { .. } | Place::Host { writable: false }));
        is_read_only && !self.is_hidden(path)
    }

    /// Where `link` leads, unless that is hidden, or is so wide that it holds a root or a home, or needs nothing more.
    fn target_to_show(&self, link: &Path) -> Option<PathBuf> {
        let Resolved { path, links } = self.resolve_trusted(link)?;
        let is_wide = self.confinement.places.iter().any(|(place, kind)| {
            matches!(kind, Place::Mount(_) | Place::View { writable: true, .. }) && place.starts_with(&path)
        });
        let is_needed = self.is_vacant(&path) || links.iter().any(|(link, _)| self.is_vacant(link));
        (is_needed && !is_wide && !self.is_hidden(&path) && !links.iter().any(|(link, _)| self.is_hidden(link)))
            .then_some(path)
    }

    /// Shows `path`, if it exists and is neither hidden nor shown already.
    fn show_unless_hidden(&mut self, path: &Path, place: Place) {
        let Some(found) = Some(path).filter(|path| path.is_absolute()).and_then(|it| self.resolve_trusted(it)) else {
            return;
        };
        let is_system = matches!(place, Place::Host { .. });
        if self.is_hidden(&found.path) || holds_private(&found.path) || (is_kernel_path(&found.path) && !is_system) {
            return;
        }
        let is_read_only = matches!(
            self.place_of(&found.path),
            Some(Place::Host { writable: false } | Place::View { writable: false, .. })
        );
        let is_cache = place == self.viewed(true) && !self.confinement.places.contains_key(&found.path);
        if self.is_vacant(&found.path) || (is_cache && is_read_only) {
            self.add(found, place);
        } else {
            self.confinement.links.extend(found.links);
        }
    }

    /// Resolves `path`, unless that follows a symlink inside a root or a `--write` path. An earlier step may have
    /// planted the symlink, and must not choose what this one sees.
    fn resolve_trusted(&self, path: &Path) -> Option<Resolved> {
        resolve(path).ok().filter(|found| !found.links.iter().any(|(link, _)| self.takes_lasting_writes(link)))
    }

    fn takes_lasting_writes(&self, path: &Path) -> bool {
        matches!(self.place_of(path), Some(Place::Mount(_) | Place::Host { writable: true }))
    }

    fn add(&mut self, found: Resolved, place: Place) {
        self.confinement.links.extend(found.links);
        self.confinement.places.insert(found.path, place);
    }

    /// If a hidden directory contains a shown path, hides its other entries instead of the directory itself.
    fn unhide_parents_of_shown_paths(&mut self) {
        let mut pending = Vec::from_iter(std::mem::take(&mut self.hidden));
        while let Some(path) = pending.pop() {
            if self.confinement.places.contains_key(&path) {
                continue;
            }
            if self.confinement.places.keys().any(|place| place.starts_with(&path)) {
                // If it cannot be listed, it stays hidden, and the place in it fails to mount.
                if let Ok(entries) = fs::read_dir(&path).and_then(Iterator::collect::<io::Result<Vec<_>>>) {
                    pending.extend(entries.iter().map(fs::DirEntry::path));
                    continue;
                }
            }
            self.hidden.insert(path);
        }
    }

    /// Mounts a mask over each hidden path in a directory that is mounted from the host, since no layer can hide it
    /// there.
    fn mask_hidden_host_paths(&mut self) {
        for path in &self.hidden {
            let is_host_mounted = matches!(self.place_of(path), Some(Place::Host { .. }));
            if is_host_mounted && path.symlink_metadata().is_ok_and(|found| !found.is_symlink()) {
                self.confinement.places.insert(path.clone(), Place::Mask);
            }
        }
    }

    /// Makes a mount point of each directory between a `--write` path and a mount within it, so that none can be
    /// renamed. A rename would move the real tree, or give a hidden file a name that the next sandbox does not hide.
    fn pin_parents_in_writable_paths(&mut self) {
        let written = Place::Host { writable: true };
        let above = self.confinement.places.keys().flat_map(|place| place.ancestors().skip(1));
        let parents: Vec<_> = above.filter(|dir| self.place_of(dir) == Some(written)).map(PathBuf::from).collect();
        self.confinement.places.extend(parents.into_iter().map(|dir| (dir, written)));
    }

    fn viewed(&self, writable: bool) -> Place {
        Place::View { mount: self.view, writable }
    }

    fn place_of(&self, path: &Path) -> Option<Place> {
        path.ancestors().find_map(|dir| self.confinement.places.get(dir)).copied()
    }

    fn is_vacant(&self, path: &Path) -> bool {
        matches!(self.place_of(path), None | Some(Place::Private))
    }

    fn is_hidden(&self, path: &Path) -> bool {
        path.ancestors().any(|dir| self.hidden.contains(dir))
    }
}

/// The paths to hide so that neither the name `path` nor what it leads to can be seen.
fn name_and_target(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let name = path.parent().zip(path.file_name()).and_then(|(dir, name)| Some(dir.canonicalize().ok()?.join(name)));
    name.into_iter().chain(path.canonicalize().ok())
}

/// As [`name_and_target`] for each of `paths`, of which most are missing. Also returns those that are not.
fn names_and_targets(paths: BTreeSet<PathBuf>) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let (mut all, mut present, mut real_dirs) = (Vec::new(), Vec::new(), HashMap::new());
    for path in &paths {
        match path.parent().zip(path.file_name()).filter(|_| path.symlink_metadata().is_err()) {
            Some((dir, name)) => {
                let real = real_dirs.entry(dir).or_insert_with(|| dir.canonicalize().ok());
                all.extend(real.as_ref().map(|dir| dir.join(name)));
            }
            None => {
                all.extend(name_and_target(path));
                present.push(path.clone());
            }
        }
    }
    (all, present)
}

fn resolve(path: &Path) -> io::Result<Resolved> {
    let mut found = Resolved { path: PathBuf::new(), links: Vec::new() };
    follow(path, &mut found).map(|()| found)
}

fn follow(path: &Path, found: &mut Resolved) -> io::Result<()> {
    for part in path.components() {
        match part {
            Component::ParentDir => drop(found.path.pop()),
            Component::CurDir => {}
            part => found.path.push(part),
        }
        if part != Component::RootDir && found.path.symlink_metadata()?.is_symlink() {
            if found.links.len() == MAX_LINKS {
                return Err(io::Error::from_raw_os_error(libc::ELOOP));
            }
            let target = fs::read_link(&found.path)?;
            found.links.push((found.path.clone(), target.clone()));
            found.path.pop();
            follow(&target, found)?;
        }
    }
    Ok(())
}
