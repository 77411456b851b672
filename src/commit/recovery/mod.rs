//! Ends the pending commit: cleans up if it passed its commit point, and aborts it if not. This runs after every
//! commit, and after a crash. It may itself be interrupted at any call and run again.

mod abort;
pub mod attempt_folder;
mod removed_directories;
mod rescue;
mod restore_staging;
mod reversal;

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use self::abort::Aborter;
use self::rescue::Rescue;
pub use self::reversal::Exempt;
use super::disk::errors::present;
use super::disk::metadata::Attr;
use super::disk::read_only::{even_if_read_only, remove_from_root};
use super::disk::{Disk, Writer};
use super::journal::{INTENT, Intent, JOURNAL, Journal, LANDED, Op, SLOTS};
use super::records;
use super::staging::staging_area::{OpenDirs, open_root};
use super::steps::apply;
use crate::change::{Body, Content, Root};
use crate::error::{Context, Result};
use crate::store::{Name, PENDING, Store, pending_marker};
use crate::sys::dir::Dir;
use crate::sys::stat::Kind;

/// How an interrupted commit ended.
#[derive(Clone, Debug, Default)]
pub struct Recovered {
    pub attempt: String,
    /// Whether the tree is the new one. If not, it is the old one and the attempt is kept.
    pub landed: bool,
    /// Paths that were left as they are: those changed outside since the commit began, and after a commit that
    /// landed, those that we may not remove.
    pub left: Vec<PathBuf>,
    /// Paths of the old tree whose nodes were found neither in the tree nor in the staging areas.
    pub missing: Vec<PathBuf>,
    /// The folder that holds the files which could not be put back. After a commit that landed, it holds files that
    /// were written into a removed directory at the last moment.
    pub rescued: Option<PathBuf>,
}

pub fn pending_path(store: &Store) -> PathBuf {
    store.commits_dir().join(PENDING)
}

/// A pending commit, as found on disk.
pub struct Pending {
    pub landed: bool,
    /// `None` if no step was taken, or if all have been reversed.
    pub journal: Option<Journal>,
    pub intent: Option<Intent>,
    /// Directories whose contents a reversal leaves as they are.
    pub exempt: Vec<PathBuf>,
}

impl Pending {
    pub fn read(store: &Store) -> Result<Option<Self>> {
        let path = pending_path(store);
        if !path.try_exists().context(|| format!("cannot read {}", path.display()))? {
            return Ok(None);
        }
        let (landed, journal) = match Journal::read(&path.join(LANDED), store)? {
            Some(journal) => (true, Some(journal)),
            None => (false, Journal::read(&path.join(JOURNAL), store)?),
        };
        let intent = if journal.is_some() { None } else { Intent::read(&path, store)? };
        Ok(Some(Self { landed, journal, intent, exempt: Vec::new() }))
    }

    /// Asks `exempt` for its directories, if there are steps to reverse.
    pub fn ask(&self, store: &Store, exempt: Exempt) -> Vec<PathBuf> {
        match (&self.journal, Dir::open(&pending_path(store))) {
            (Some(journal), Ok(contents)) if !self.landed => exempt(reversal::changes(journal), &contents),
            _ => Vec::new(),
        }
    }

    fn intent(&self) -> Option<&Intent> {
        self.journal.as_ref().map(|journal| &journal.intent).or(self.intent.as_ref())
    }

    pub fn roots(&self) -> &[Root] {
        self.intent().map_or(&[], |intent| &intent.roots)
    }

    pub fn finish(&self, store: &Store, disk: &dyn Disk) -> Result<Recovered> {
        let path = pending_path(store);
        if self.journal.is_some() && !self.landed {
            self.roots().iter().try_for_each(|root| open_root(root).map(drop)).map_err(|error| {
                error.with_hint(format!(
                    "a commit to it was interrupted: move it back and run `overlay-run recover`, or move away {}, \
                     which holds the files that the commit displaced",
                    path.display()
                ))
            })?;
        }
        self.conclude(store, &Writer::new(disk), &path)
            .context(|| format!("cannot finish the commit in {}", path.display()))
            .map_err(|error| error.with_hint("keep that folder: remove the cause, then run `overlay-run recover`"))
    }

    fn conclude(&self, store: &Store, writer: &Writer, path: &Path) -> io::Result<Recovered> {
        let (commits, pending) = (Dir::open(&store.commits_dir())?, Dir::open(path)?);
        let attempt = marked_attempt(&pending)?;
        let name = attempt.as_ref().map(Name::to_string).or_else(|| records::name_in(path));
        let mut recovered =
            Recovered { attempt: name.unwrap_or_default(), landed: self.landed, ..Recovered::default() };
        let no_intent = Intent::default();
        let intent = self.intent().unwrap_or(&no_intent);
        let mut open_dirs = OpenDirs::open(intent, &pending)?;
        // The journal's name decides between cleaning up and aborting, so it must be durable before either starts.
        writer.dirtied(&pending)?;
        writer.sync()?;
        let lost_a_folder = open_dirs.areas.iter().any(Option::is_none);
        if let Some(journal) = self.journal.as_ref().filter(|_| !self.landed) {
            // If this fails, the files are reported as missing and their copies rescued.
            if restore_staging::staging_folders(writer, &open_dirs, &pending, journal).unwrap_or(true) {
                open_dirs = OpenDirs::open(intent, &pending)?;
            }
        }
        let rescue = Rescue { writer, open_dirs: &open_dirs, intent, store };
        let mut short_of_space = None;
        match &self.journal {
            Some(journal) if self.landed => {
                apply::release_locks(writer, &open_dirs, journal)?;
                recovered.left = removed_directories::delete_directories(&rescue, &pending, journal)?;
                recovered.rescued = rescue.folder();
                recovered.left.extend(remove_staging_folders(writer, &open_dirs, intent)?);
                recovered.left.extend(remove_emptied(writer, &open_dirs, journal)?);
                close_directories(writer, &open_dirs, journal)?;
                detach_record(writer, &pending, journal)?;
                attempt.iter().try_for_each(|name| attempt_folder::settle(writer, store, name, journal.keeps))?;
                writer.sync()?;
                writer.rename((&commits, PENDING.as_bytes()), (&commits, journal.id.to_string().as_bytes()))?;
                writer.sync()?;
                return Ok(recovered);
            }
            Some(journal) => {
                let mut aborter = Aborter::new(writer, &open_dirs, journal, &self.exempt);
                aborter.abort()?;
                apply::release_locks(writer, &open_dirs, journal)?;
                let missing = aborter.missing(&rescue)?;
                let left = aborter.left.iter().filter(|tree_path| !missing.contains(tree_path));
                recovered.left = left.map(|tree_path| intent.absolute(tree_path)).collect();
                recovered.missing = missing.iter().map(|tree_path| intent.absolute(tree_path)).collect();
                let needs_copies = !missing.is_empty() || (lost_a_folder && !aborter.left.is_empty());
                aborter.rescue(&rescue, &pending, needs_copies)?;
                recovered.rescued = rescue.folder();
                writer.sync()?;
                // Removing the slots later changes ctimes too, but only those of our own content files.
                match aborter.record_ctimes(store) {
                    Err(error) if is_full(&error) => short_of_space = Some(aborter),
                    done => done?,
                }
                writer.remove((&pending, JOURNAL.as_bytes()))?;
                writer.sync()?;
            }
            None => {}
        }
        // With no journal, the slots hold only what we made.
        recovered.left.extend(remove_staging_folders(writer, &open_dirs, intent)?);
        writer.remove((&pending, SLOTS.as_bytes()))?;
        // Retry, now that removing the journal and the slots has freed space. If the disk is still full, give up: a
        // false conflict later is better than a commit that cannot end.
        match short_of_space.map_or(Ok(()), |aborter| aborter.record_ctimes(store)) {
            Err(error) if is_full(&error) => {}
            done => done?,
        }
        attempt.iter().try_for_each(|name| attempt_folder::restore(writer, store, name))?;
        writer.sync()?;
        writer.remove((&pending, INTENT.as_bytes()))?;
        writer.remove((&commits, PENDING.as_bytes()))?;
        Ok(recovered)
    }
}

fn marked_attempt(pending: &Dir) -> io::Result<Option<Name>> {
    Ok(pending.list(b"")?.iter().find_map(|entry| {
        let entry = str::from_utf8(entry).ok()?;
        Name::new(entry.split_once('.')?.1).ok().filter(|name| pending_marker(name) == entry)
    }))
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// Whether a removal failed permanently. Such a failure is tolerated, or it would block every later command.
fn is_refused(removed: io::Result<()>) -> io::Result<bool> {
    use io::ErrorKind::{DirectoryNotEmpty, PermissionDenied, ResourceBusy};
    match removed {
        Err(error) if matches!(error.kind(), PermissionDenied | ResourceBusy | DirectoryNotEmpty) => Ok(true),
        removed => removed.map(|()| false),
    }
}

/// Removes the staging folders inside the roots. Returns those that cannot be removed.
fn remove_staging_folders(writer: &Writer, open_dirs: &OpenDirs, intent: &Intent) -> io::Result<Vec<PathBuf>> {
    let (name, mut left) = (intent.folder_name(), Vec::new());
    for host in &intent.hosts {
        if let Some(dir) = open_dirs.dir(host)?
            && is_refused(remove_from_root(writer, (&dir, name.as_bytes())))?
        {
            left.push(intent.absolute(host).join(&name));
        }
    }
    Ok(left)
}

/// Removes the directories that the commit emptied. Returns those that cannot be removed.
fn remove_emptied(writer: &Writer, open_dirs: &OpenDirs, journal: &Journal) -> io::Result<Vec<PathBuf>> {
    let mut left = Vec::new();
    for (tree_path, ino) in journal.emptied.iter().rev() {
        if let Some(open_entry) = open_dirs.tree_path(tree_path)?
            && open_entry.stat()?.is_some_and(|stat| stat.kind() == Kind::Dir && stat.ino == *ino)
            && is_refused(even_if_read_only(writer, &open_entry.dir, || writer.remove_dir(open_entry.entry())))?
        {
            left.push(journal.intent.absolute(tree_path));
        }
    }
    Ok(left)
}

/// Restores the modes of directories that an interrupted [`even_if_read_only`] left writable.
fn close_directories(writer: &Writer, open_dirs: &OpenDirs, journal: &Journal) -> io::Result<()> {
    let mut seen = HashSet::new();
    for op in journal.ops.iter().rev() {
        if let Op::Set { tree_path, ino, new: last @ Attr::Mode(mode), .. } = op
            && seen.insert((tree_path.root, ino))
            && Kind::of(*mode) == Kind::Dir
            && mode & 0o300 != 0o300
            && let Ok(Some((dir, stat))) = apply::find(open_dirs, tree_path, *ino)
            && stat.mode == mode | 0o300
        {
            writer.dirtied(&dir)?;
            writer.set(&dir, last)?;
        }
    }
    Ok(())
}

/// Removes the undo record's hard links to files that have other names, and makes its other files readable. Their real
/// modes are in the journal.
fn detach_record(writer: &Writer, pending: &Dir, journal: &Journal) -> io::Result<()> {
    let unless_not_ours = |done: io::Result<()>| match done {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        done => done,
    };
    for (parent, name) in journal.aliases.iter().filter_map(|alias| alias.split()) {
        if let Some(dir) = present(pending.dir(&parent))? {
            unless_not_ours(remove_from_root(writer, (&dir, name)))?;
        }
    }
    for node in
        journal.undo.roots.iter().flat_map(|root| root.after.values()).filter(|node| node.meta.mode & 0o400 == 0)
    {
        if let Body::File { content: Content::Stored(path), .. } = &node.body
            && pending.stat(path)?.is_some_and(|stat| stat.kind() == Kind::File && stat.nlink == 1)
        {
            unless_not_ours(writer.set(pending.node(path)?, &Attr::Mode(0o600)))?;
        }
    }
    Ok(())
}
