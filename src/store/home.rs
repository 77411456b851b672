//! The kept home of a sandboxed attempt: a second log, with its own content files, in the attempt's folder.
//!
//! Its one root is `/`. Nothing ever commits it, and a return to an earlier run leaves it alone. Only the holder of the
//! attempt's lock may open it, and only once at a time.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::log::MarkKind;
use super::make_private;
use super::manifest::{CONTENTS, Manifest};
use super::run_writer::{Appender, RunWriter, unwritable};
use crate::change::{ChangeSet, RelPath, RootChanges};
use crate::error::Result;
use crate::sys::dir::Dir;
use crate::sys::remove::remove_all;

/// Its folder's name.
pub const HOME: &str = "home";

pub struct HomeLog {
    contents: Dir,
    writer: Arc<Mutex<RunWriter>>,
    /// The changes as they were last kept.
    pub kept: RootChanges,
    /// The room that its content files take.
    pub bytes: u64,
    /// A number above that of every content file.
    pub next_content_number: u64,
}

impl HomeLog {
    pub fn is_in(attempt: &Path) -> bool {
        attempt.join(HOME).exists()
    }

    /// Opens or makes the home in the folder `attempt`. What a run that died had logged of it is kept.
    pub fn open(attempt: &Path) -> Result<Self> {
        let path = attempt.join(HOME);
        Self::open_at(&path).map_err(|error| {
            let hint = format!("to go on with an empty home, remove {}", path.display());
            error.because("cannot open the attempt's kept home").with_hint(hint)
        })
    }

    fn open_at(path: &Path) -> Result<Self> {
        let open = |path: &Path| make_private(path).and_then(|()| Dir::open(path)).map_err(unwritable(path));
        let (folder, contents) = (open(path)?, open(&path.join(CONTENTS))?);
        let (mut writer, top) = (RunWriter::new(folder, path.into()), Path::new("/"));
        writer.ends_as = MarkKind::Stop;
        if writer.status()?.is_unfinished
            && let Some((manifest, _)) = writer.read_dead_run(top)?
        {
            writer.keep(&Manifest { unfinished: None, ..manifest })?;
        }
        let kept = writer.load(top)?.and_then(|manifest| manifest.changes.roots.into_iter().next()).unwrap_or_default();
        let held = writer.drop_unfinished_run()?;
        let names = Vec::from_iter(contents.list(b"").map_err(unwritable(path))?.into_iter().filter_map(RelPath::new));
        let mut unheld = names.iter().filter(|name| !held.contains(name));
        unheld.try_for_each(|name| remove_all(&contents, name)).map_err(unwritable(path))?;
        let last = names.iter().filter_map(|name| str::from_utf8(name).ok()?.parse::<u64>().ok()).max();
        let next_content_number = last.unwrap_or(0).saturating_add(1);
        let bytes =
            held.iter().filter_map(|name| contents.stat(name).ok()?).map(|it| it.size.min(it.blocks * 512)).sum();
        Ok(Self { contents, writer: Arc::new(writer.into()), kept, bytes, next_content_number })
    }

    pub fn contents(&self) -> io::Result<Dir> {
        self.contents.dir(b"")
    }

    /// Begins a run from `changes`, and returns the handle that logs what follows.
    pub fn begin(&self, changes: RootChanges) -> Result<Appender> {
        self.writer.lock().write(&Manifest { unfinished: Some(Vec::new().into()), ..manifest(changes) }, false)?;
        Ok(Appender::new(&self.writer))
    }

    /// Ends the run with `changes`, durably.
    pub fn keep(&self, changes: RootChanges) -> Result<()> {
        self.writer.lock().keep(&manifest(changes))
    }

    /// Gives the attempt in the folder `to` the home of the one in `from`, if that has one. It must not be mounted.
    pub fn share(from: &Path, to: &Path) -> Result<()> {
        if !Self::is_in(from) {
            return Ok(());
        }
        Self::open(from)?.writer.lock().share_into(&Self::make_folder(to)?)
    }

    /// Makes the empty folder for a home in the folder `attempt`.
    pub fn make_folder(attempt: &Path) -> Result<PathBuf> {
        let path = attempt.join(HOME);
        make_private(&path).map_err(unwritable(attempt)).map(|()| path)
    }
}

fn manifest(changes: RootChanges) -> Manifest {
    Manifest { changes: ChangeSet { roots: vec![changes] }, ..Manifest::default() }
}
