//! The folder for files that belong neither in the tree nor in an undo record, and that must not be deleted.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use crate::commit::disk::errors::lacks_links;
use crate::commit::disk::{Entry, Writer};
use crate::commit::journal::Intent;
use crate::commit::staging::staging_area::OpenDirs;
use crate::store::Store;
use crate::sys::dir::Dir;

const RESCUED: &str = "rescued";

pub struct Rescue<'a> {
    pub writer: &'a Writer<'a>,
    pub open_dirs: &'a OpenDirs,
    pub intent: &'a Intent,
    pub store: &'a Store,
}

impl Rescue<'_> {
    /// Moves `entry`, which lies in the staging area numbered `area`, to `name` in the folder.
    pub fn take(&self, area: usize, entry: Entry, name: &[u8]) -> io::Result<()> {
        let (writer, folder) = (self.writer, self.make_folder()?);
        let Some(host) = area.checked_sub(1).and_then(|index| self.intent.hosts.get(index)) else {
            return writer.rename(entry, (&folder, name));
        };
        // The state directory is out of reach of a rename. So the file stays on its own mount, and a symlink points to
        // it.
        let beside = format!(".overlay-run-rescued-{}", self.token());
        let target = self.intent.absolute(host).join(&beside).join(OsStr::from_bytes(name));
        let target = target.as_os_str().as_bytes();
        if folder.stat(name)?.is_none() {
            match writer.symlink((&folder, name), target) {
                Err(error) if lacks_links(&error) => {
                    writer.create((&folder, name), |mut file| file.write_all(target))?;
                }
                done => done?,
            }
        }
        let host = self.open_dirs.dir(host)?.ok_or(io::ErrorKind::NotFound)?;
        writer.rename(entry, (&writer.ensure_dir((&host, beside.as_bytes()))?, name))
    }

    /// The folder, if anything was rescued.
    pub fn folder(&self) -> Option<PathBuf> {
        Some(self.store.folder().join(RESCUED).join(self.token())).filter(|path| path.exists())
    }

    fn make_folder(&self) -> io::Result<Dir> {
        let all = self.writer.ensure_dir((&Dir::open(self.store.folder())?, RESCUED.as_bytes()))?;
        self.writer.ensure_dir((&all, self.token().as_bytes()))
    }

    fn token(&self) -> String {
        format!("{:016x}", self.intent.token)
    }
}
