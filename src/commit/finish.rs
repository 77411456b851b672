//! Ends the pending commit, whichever way its journal says. It may be cut short at any call and run again.

use std::io;
use std::path::{Path, PathBuf};

use super::area::{Ground, open_root, present};
use super::attr::Attr;
use super::disk::{Disk, Entry, Writer};
use super::journal::{INTENT, Intent, JOURNAL, Journal, LANDED, SLOTS};
use super::revert::Reverter;
use super::{Recovered, apply, attempt, records};
use crate::change::{Body, Content, Root};
use crate::error::{Context, Result};
use crate::store::{Name, PENDING, Store, pending_marker};
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Stat};

pub fn pending_path(store: &Store) -> PathBuf {
    store.commits_dir().join(PENDING)
}

/// A pending commit, as found on disk.
pub struct Pending {
    pub landed: bool,
    /// `None` if no step was taken, or if all have been reversed.
    pub journal: Option<Journal>,
    pub intent: Option<Intent>,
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
        Ok(Some(Self { landed, journal, intent }))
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
            .map_err(|error| error.with_hint("nothing is lost: remove the cause, then run `overlay-run recover`"))
    }

    fn conclude(&self, store: &Store, writer: &Writer, path: &Path) -> io::Result<Recovered> {
        let (commits, pending) = (Dir::open(&store.commits_dir())?, Dir::open(path)?);
        let attempt = marked_attempt(&pending)?;
        let name = attempt.as_ref().map(Name::to_string).or_else(|| records::name_in(path));
        let mut recovered =
            Recovered { attempt: name.unwrap_or_default(), landed: self.landed, ..Recovered::default() };
        let no_intent = Intent::default();
        let intent = self.intent().unwrap_or(&no_intent);
        let ground = Ground::open(intent, &pending)?;
        // Which way we go must be durable before we set out.
        writer.dirtied(&pending)?;
        writer.sync()?;
        match &self.journal {
            Some(journal) if self.landed => {
                apply::release_locks(writer, &ground, journal)?;
                remove_staging_folders(writer, &ground, intent)?;
                tidy_record(writer, &pending, journal)?;
                attempt.iter().try_for_each(|name| attempt::settle(writer, store, name, journal.keeps))?;
                writer.sync()?;
                writer.rename((&commits, PENDING.as_bytes()), (&commits, journal.id.to_string().as_bytes()))?;
                writer.sync()?;
                return Ok(recovered);
            }
            Some(journal) => {
                let mut reverter = Reverter::new(writer, &ground, journal);
                reverter.revert()?;
                apply::release_locks(writer, &ground, journal)?;
                recovered.left = reverter.left.iter().map(|site| intent.absolute(site)).collect();
                recovered.rescued = reverter.rescue(store, &pending)?;
                writer.sync()?;
                // Unlinking a second name moves a ctime too, but only of our own content files.
                reverter.record_ctimes(store)?;
                writer.remove((&pending, JOURNAL.as_bytes()))?;
                writer.sync()?;
            }
            None => {}
        }
        // With no journal, the slots hold only what we made.
        remove_staging_folders(writer, &ground, intent)?;
        writer.remove((&pending, SLOTS.as_bytes()))?;
        attempt.iter().try_for_each(|name| attempt::restore(writer, store, name))?;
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

fn remove_staging_folders(writer: &Writer, ground: &Ground, intent: &Intent) -> io::Result<()> {
    for host in &intent.hosts {
        if let Some(host) = ground.dir(host)? {
            remove_from_root(writer, (&host, intent.folder_name().as_bytes()))?;
        }
    }
    Ok(())
}

/// Removes something of ours from a directory that may be read-only by now.
pub fn remove_from_root(writer: &Writer, at: Entry) -> io::Result<()> {
    match writer.remove(at) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let mode = Stat::of(at.0)?.mode;
            writer.set(at.0, &Attr::Mode(mode | 0o300))?;
            let removed = writer.remove(at);
            writer.set(at.0, &Attr::Mode(mode)).and(removed)
        }
        done => done,
    }
}

/// Parts the record from files that have other names, and makes the rest readable. It notes their real modes itself.
fn tidy_record(writer: &Writer, pending: &Dir, journal: &Journal) -> io::Result<()> {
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
