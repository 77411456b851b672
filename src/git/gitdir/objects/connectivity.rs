//! Runs `git rev-list` to check that every object reachable from some tips exists.
//!
//! Git runs in a temporary repository that borrows the objects as alternates. It has only our settings and no remote,
//! so no program that the repository or the user configured can run. As in git's own check after a fetch, the walk
//! stops at existing refs, so it visits only new objects.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;

use tempfile::TempDir;

use super::database::{Database, Source};
use super::references::Id;
use crate::change::RelPath;
use crate::error::{Context, Error, Result};
use crate::git::gitdir::refs::Checkout;
use crate::git::gitdir::view::View;
use crate::git::index::{hex, unhex};
use crate::git::layout::{Layout, Repository};
use crate::git::program::{Git, Output, Place};
use crate::process::Control;
use crate::sys::dir::{Dir, path_of};

/// Enough for all of a large history, which one fetch can bring.
const BUDGET: Duration = Duration::from_secs(30 * 60);
/// How git exits when an object is missing.
const FATAL: i32 = 128;

pub enum Connectivity {
    /// Nothing is missing. Holds the objects that no existing ref reaches.
    Complete(Vec<Id>),
    /// Something is missing. Holds git's error.
    Broken(Error),
}

pub struct Walker {
    /// The names and contents of `shallow` and `info/grafts`, which say where history ends.
    history: [(&'static str, Option<Vec<u8>>); 2],
    distrusts_own_refs: bool,
    /// The values of the existing refs.
    known: Option<BTreeSet<Id>>,
    scratch: Option<TempDir>,
}

impl Walker {
    pub fn new(history: [(&'static str, Option<Vec<u8>>); 2], distrusts_own_refs: bool) -> Self {
        Self { history, distrusts_own_refs, known: None, scratch: None }
    }

    /// Walks from `tips`, each of which exists.
    pub fn reach<'a>(&mut self, database: &Database, tips: impl Iterator<Item = &'a Id>) -> Result<Connectivity> {
        let mut tips = tips.peekable();
        let Some(id_size) = tips.peek().map(|id| id.len()) else { return Ok(Connectivity::Complete(Vec::new())) };
        let trusted = database.dirs.iter().skip(self.distrusts_own_refs.into());
        let known = self.known.get_or_insert_with(|| trusted.flat_map(|objects| ref_values(objects)).collect());
        let mut input: String = tips.filter(|id| !known.contains(*id)).map(|id| hex(id) + "\n").collect();
        if input.is_empty() || !is_git_installed() {
            return Ok(Connectivity::Complete(Vec::new()));
        }
        input.extend(known.iter().filter(|id| id.len() == id_size).map(|id| format!("^{}\n", hex(id))));
        let missing = if database.is_partial() { "--missing=allow-promisor" } else { "--missing=error" };
        // `--ignore-missing`: an existing ref that is already broken must not stop the commit.
        let args = ["rev-list", "--objects", "--no-object-names", missing, "--ignore-missing", "--stdin"];
        let output = self.git(database, id_size, &args, &input)?;
        match (output.code, output.checked(&args)) {
            (_, Ok(ids)) => Ok(Connectivity::Complete(ids.split(|&byte| byte == b'\n').filter_map(unhex).collect())),
            (FATAL, Err(error)) => Ok(Connectivity::Broken(error)),
            (_, Err(error)) => Err(cannot_check(error)),
        }
    }

    /// Whether a partial clone's remote has promised each of `ids`, which are missing.
    pub fn are_promised<'a>(&mut self, database: &Database, ids: impl Iterator<Item = &'a Id>) -> Result<bool> {
        let mut ids = ids.peekable();
        let Some(id_size) = ids.peek().map(|id| id.len()).filter(|_| is_git_installed()) else { return Ok(true) };
        // Git tells this only for objects that it meets on a walk, so put them in a tree and walk that.
        let entries: String = ids.map(|id| format!("100644 blob {0}\t{0}\n", hex(id))).collect();
        let args = ["mktree", "--missing"];
        let tree = self.git(database, id_size, &args, &entries)?.checked(&args).map_err(cannot_check)?;
        Ok(matches!(self.reach(database, unhex(tree.trim_ascii()).iter())?, Connectivity::Complete(_)))
    }

    fn git(&mut self, database: &Database, id_size: usize, args: &[&str], input: &str) -> Result<Output> {
        let failed = || "cannot set up a scratch repository to check git's objects. The tree is untouched";
        let scratch = match self.scratch.take() {
            Some(scratch) => scratch,
            None => self.set_up(database, id_size).context(failed)?,
        };
        let top = self.scratch.insert(scratch).path();
        let (mut layout, control) = (Layout::plain(top), Control::default());
        layout.repository = Repository::at(top);
        let variables = std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "LD_LIBRARY_PATH").collect();
        let git = Git::new(&layout, Place::Outside(&control), variables, false, None)?;
        let git = git.with("GIT_DIR", top.join(".git")).with("GIT_CONFIG_NOSYSTEM", "1").with("GIT_ALLOW_PROTOCOL", "");
        git.call(args, input.as_bytes(), BUDGET).map_err(cannot_check)
    }

    fn set_up(&self, database: &Database, id_size: usize) -> io::Result<TempDir> {
        let contents = fs::read_link(path_of(database.contents))?;
        let prefix = "overlay-run-objects-";
        let scratch = TempDir::with_prefix(prefix).or_else(|_| TempDir::with_prefix_in(prefix, &contents))?;
        let (git_dir, objects) = (scratch.path().join(".git"), scratch.path().join(".git/objects"));
        ["refs", "info", "objects/info"].iter().try_for_each(|dir| fs::create_dir_all(git_dir.join(dir)))?;
        let format = if id_size == 32 { "objectFormat = sha256\n" } else { "" };
        let partial = if database.is_partial() { "partialClone = none\n" } else { "" };
        let config =
            format!("[core]\nrepositoryFormatVersion = 1\ncommitGraph = false\n[extensions]\n{format}{partial}");
        fs::write(git_dir.join("config"), config)?;
        fs::write(git_dir.join("HEAD"), "ref: refs/heads/none\n")?;
        for (name, text) in &self.history {
            text.iter().try_for_each(|text| fs::write(git_dir.join(name), text))?;
        }

        let mut alternates = String::new();
        for (number, dir) in database.dirs.iter().enumerate() {
            let borrowed = objects.join(format!("borrowed-{number}"));
            alternates += &format!("borrowed-{number}\n");
            if !self.distrusts_own_refs {
                symlink(dir, borrowed)?;
                continue;
            }
            // Leave out `info`, so that git does not follow the directory's current alternates.
            fs::create_dir(&borrowed)?;
            let mut names = (0..=u8::MAX).map(|fan| hex(&[fan])).chain(["pack".into()]);
            names.try_for_each(|name| symlink(dir.join(&name), borrowed.join(&name)))?;
        }
        fs::write(objects.join("info/alternates"), alternates)?;

        for (name, source) in database.added.iter().filter(|(name, _)| !name.starts_with("info")) {
            let path = objects.join(name);
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            match source {
                Source::Moved(file) => symlink(file, path)?,
                Source::Content(content) => match content.whole_file(database.contents) {
                    Some(file) => symlink(contents.join(file.as_path()), path)?,
                    None => content.open(database.contents)?.copy_to(&File::create(path)?)?,
                },
            }
        }
        Ok(scratch)
    }
}

/// The ids that the refs of the repository around the directory `objects` have now.
fn ref_values(objects: &Path) -> Vec<Id> {
    let Some(git_dir) = objects.parent().and_then(|dir| Dir::open(dir).ok()) else { return Vec::new() };
    let checkout = Checkout { own: RelPath::root(), common: RelPath::root() };
    checkout.values(&View::now(&git_dir)).iter().filter_map(|value| unhex(value)).collect()
}

/// Without git, only the objects that are named directly can be looked for.
fn is_git_installed() -> bool {
    std::env::var_os("PATH").is_some_and(|path| std::env::split_paths(&path).any(|dir| dir.join("git").is_file()))
}

fn cannot_check(error: Error) -> Error {
    error.because("the tree is untouched, since git's objects cannot be checked")
}
