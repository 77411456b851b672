//! Wraps git's plumbing commands for reading and writing `HEAD`, the index and blobs.
//!
//! Asking git itself means that filters apply and that every repository format works.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;

use super::{BUDGET, Git, line};
use crate::change::RelPath;
use crate::error::{Error, Result};

/// The mode of a submodule's entry.
pub const GITLINK: u32 = 0o160_000;

/// A path's mode and object id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub mode: u32,
    pub id: String,
}

/// Index entries, keyed by path within the work tree.
pub type Entries = BTreeMap<RelPath, Entry>;

/// The flags of an index entry that make git ignore changes to the file on disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags {
    pub assume_unchanged: bool,
    pub skip_worktree: bool,
}

impl Flags {
    pub fn any(self) -> bool {
        self.assume_unchanged || self.skip_worktree
    }
}

/// The entries that have a flag, by path within the work tree.
pub type Flagged = BTreeMap<RelPath, Flags>;

/// What to put at each path; `None` removes it.
pub type Updates = BTreeMap<RelPath, Option<Entry>>;

impl Git<'_> {
    /// The commit that `HEAD` names; `None` on an unborn branch.
    pub fn head(&self) -> Result<Option<String>> {
        self.resolve("HEAD")
    }

    /// The full name of the branch that is checked out; `None` if `HEAD` is detached.
    pub fn branch(&self) -> Result<Option<String>> {
        self.ask(&["symbolic-ref", "--quiet", "HEAD"])
    }

    /// The object that `name` stands for, if there is one.
    pub fn resolve(&self, name: &str) -> Result<Option<String>> {
        self.ask(&["rev-parse", "--quiet", "--verify", name])
    }

    /// Where [`Self::scratch_index`] keeps its index. It is written only inside a mount, and never lands.
    pub fn scratch_index_path(&self) -> PathBuf {
        self.repository.git_dir.join("overlay-run-index")
    }

    /// Returns a `Git` that uses a temporary index, filled from the commit `head`.
    pub fn scratch_index(&self, head: Option<&str>) -> Result<Self> {
        let scratch = self.with("GIT_INDEX_FILE", self.scratch_index_path());
        // The path is relative because, with `--elsewhere`, the mount is not at the tree's own path.
        let output = crate::git::layout::relative_path(&self.repository.work_tree, &self.scratch_index_path());
        let output = output.to_str().map(|path| format!("--index-output={path}"));
        match (head, output) {
            // Starting from the real index keeps its cached file status, so no file is hashed again.
            (Some(head), Some(output)) => self.run(&["read-tree", "--reset", "-i", &output, head]),
            (head, _) => scratch.run(&["read-tree", head.unwrap_or("--empty")]),
        }?;
        Ok(scratch)
    }

    /// The index's entries at the `wanted` paths, and its submodules.
    pub fn entries(&self, wanted: &BTreeSet<&RelPath>) -> Result<Entries> {
        self.entries_and_flags(|path| wanted.contains(path)).map(|(entries, _)| entries)
    }

    /// As [`Self::entries`], with the flags of every entry, wanted or not.
    pub fn entries_and_flags(&self, is_wanted: impl Fn(&RelPath) -> bool) -> Result<(Entries, Flagged)> {
        let listing = self.run(&["ls-files", "--stage", "-v", "-z"])?;
        let (mut entries, mut flagged) = (Entries::new(), Flagged::new());
        let parsed = records(&listing).filter_map(|record| {
            let (facts, path) = record.split_at(record.iter().position(|&byte| byte == b'\t')?);
            let mut facts = str::from_utf8(facts).ok()?.split(' ');
            let (tag, mode) = (facts.next()?, u32::from_str_radix(facts.next()?, 8).ok()?);
            Some((RelPath::new(path.get(1..)?)?, tag, mode, facts.next()?))
        });
        for (path, tag, mode, id) in parsed {
            let flags = Flags { assume_unchanged: matches!(tag, "h" | "s"), skip_worktree: matches!(tag, "S" | "s") };
            if flags.any() {
                flagged.insert(path.clone(), flags);
            }
            if mode == GITLINK || is_wanted(&path) {
                entries.insert(path, Entry { mode, id: id.into() });
            }
        }
        Ok((entries, flagged))
    }

    /// Stages the work tree's files at `paths`, and returns their entries. `flagged` are this index's flags, which
    /// would keep git from reading a file.
    pub fn stage(&self, paths: &BTreeSet<&RelPath>, mut flagged: Flagged) -> Result<Entries> {
        if paths.is_empty() {
            return Ok(Entries::new());
        }
        flagged.retain(|path, _| paths.contains(path));
        self.switch_flags(&flagged, "--no-")?;
        // `--remove` is for a file that the sandbox hides.
        let args = ["update-index", "--add", "--remove", "--replace", "-z", "--stdin"];
        self.feed(&args, &joined(paths.iter().copied(), b""))?;
        self.entries(paths).map(|entries| entries.into_iter().filter(|(path, _)| paths.contains(path)).collect())
    }

    /// Gives these flags to those of the paths that the index has.
    pub fn set_flags(&self, flagged: &Flagged) -> Result<()> {
        if flagged.is_empty() {
            return Ok(());
        }
        let (present, mut flagged) = (self.entries(&flagged.keys().collect())?, flagged.clone());
        flagged.retain(|path, _| present.contains_key(path));
        self.switch_flags(&flagged, "--")
    }

    /// Git sets or clears only one kind of flag in a call.
    fn switch_flags(&self, flagged: &Flagged, prefix: &str) -> Result<()> {
        let having =
            |has: fn(&Flags) -> bool| joined(flagged.iter().filter(|(_, flags)| has(flags)).map(|(path, _)| path), b"");
        let kinds = [
            ("assume-unchanged", having(|flags| flags.assume_unchanged)),
            ("skip-worktree", having(|flags| flags.skip_worktree)),
        ];
        for (name, paths) in kinds.iter().filter(|(_, paths)| !paths.is_empty()) {
            self.feed(&["update-index", &format!("{prefix}{name}"), "-z", "--stdin"], paths)?;
        }
        Ok(())
    }

    /// Sets or removes index entries. `like` is any object id of this repository, and gives the length of an id.
    pub fn set_entries(&self, entries: &Updates, like: &str) -> Result<()> {
        let none = Entry { mode: 0, id: "0".repeat(like.len()) };
        // Removals come first, because a directory may replace a file.
        let ordered = entries
            .iter()
            .filter(|(_, entry)| entry.is_none())
            .chain(entries.iter().filter(|(_, entry)| entry.is_some()));
        let lines = ordered.flat_map(|(path, entry)| {
            let Entry { mode, id } = entry.as_ref().unwrap_or(&none);
            [format!("{mode:o} {id}\t").as_bytes(), path, b"\0"].concat()
        });
        self.feed(&["update-index", "-z", "--index-info"], &Vec::from_iter(lines)).map(drop)
    }

    /// Returns the entries that `commit` changed from its parent.
    pub fn changed_by(&self, commit: &str) -> Result<Updates> {
        let listing = self.run(&[
            "diff-tree",
            "-r",
            "-z",
            "--root",
            "--no-commit-id",
            "--no-renames",
            "--no-abbrev",
            "--ignore-submodules=none",
            commit,
        ])?;
        let records: Vec<_> = records(&listing).collect();
        let changed = records.chunks_exact(2).filter_map(|pair| {
            let facts: Vec<_> = str::from_utf8(pair[0]).ok()?.split(' ').collect();
            let entry = Entry { mode: u32::from_str_radix(facts.get(1)?, 8).ok()?, id: (*facts.get(3)?).into() };
            Some((RelPath::new(pair[1])?, (entry.mode != 0).then_some(entry)))
        });
        Ok(changed.collect())
    }

    /// Those of `paths` that git ignores.
    pub fn ignored<'p>(&self, paths: impl Iterator<Item = &'p RelPath>) -> Result<BTreeSet<RelPath>> {
        // The prefix stops git from reading a leading colon as pathspec magic.
        let (args, input) = (["check-ignore", "-z", "--stdin"], joined(paths, b"./"));
        if input.is_empty() {
            return Ok(BTreeSet::new());
        }
        let output = self.call(&args, &input, BUDGET)?;
        let listing = if output.code == 1 { Vec::new() } else { output.checked(&args)? };
        Ok(records(&listing).filter_map(|path| RelPath::new(path.strip_prefix(b"./").unwrap_or(path))).collect())
    }

    /// The bytes of these blobs, by id.
    pub fn blobs(&self, ids: BTreeSet<&str>) -> Result<HashMap<String, Vec<u8>>> {
        let mut blobs = HashMap::new();
        if ids.is_empty() {
            return Ok(blobs);
        }
        let output = self.feed(&["cat-file", "--batch"], Vec::from_iter(ids.iter().copied()).join("\n").as_bytes())?;
        let mut rest = &output[..];
        for id in ids {
            let mut next = || {
                let (header, body) = rest.split_at(rest.iter().position(|&byte| byte == b'\n')? + 1);
                let (bytes, after) = body.split_at_checked(line(header).rsplit(' ').next()?.parse().ok()?)?;
                rest = after.get(1..)?;
                Some(bytes.to_vec())
            };
            blobs.insert(id.into(), next().ok_or_else(|| Error::failed(format!("git cannot read the object {id}")))?);
        }
        Ok(blobs)
    }

    /// Stores `bytes` as they are, and returns their id.
    pub fn write_blob(&self, bytes: &[u8]) -> Result<String> {
        self.feed(&["hash-object", "-w", "--no-filters", "--stdin"], bytes).map(|id| line(&id))
    }
}

fn records(listing: &[u8]) -> impl Iterator<Item = &[u8]> {
    listing.split(|&byte| byte == 0).filter(|record| !record.is_empty())
}

fn joined<'p>(paths: impl Iterator<Item = &'p RelPath>, prefix: &[u8]) -> Vec<u8> {
    paths.flat_map(|path| [prefix, path, b"\0"].concat()).collect()
}
