//! Asks git about the files that an undo record saved.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;

use serde::{Deserialize, Serialize};

use crate::change::{ChangeSet, Node, RelPath};
use crate::commit::{Classifier, Record};
use crate::error::{Context, Result};
use crate::git::{self, Baseline, GitFiles, Preconditions};
use crate::report::{Action, Report};
use crate::store::Store;

/// The field of a record's note that pruning reads. Format 1 lacks it.
#[derive(Deserialize)]
struct Note {
    ignored_dirs: BTreeSet<RelPath>,
}

/// The note to store in the undo record of `changes`, which `report` describes.
///
/// It has the state of the repository, by which an undo tells whether git has moved on since. It also has the ignored
/// directories that change, by the rules from before the attempt.
pub fn note_for_undo(git_files: GitFiles, changes: &ChangeSet, report: &Report) -> Result<Vec<u8>> {
    #[derive(Serialize)]
    struct Whole {
        #[serde(flatten)]
        git: Preconditions,
        ignored_dirs: BTreeSet<RelPath>,
    }
    let in_place = report.changes.iter().filter(|change| change.action != Action::Renamed);
    let mut dirs = Vec::from_iter(in_place.filter_map(|change| Some(change.ignored_dir.as_ref()?.as_os_str())));
    dirs.dedup();
    let ignored_dirs = dirs.into_iter().filter_map(|dir| RelPath::new(dir.as_bytes())).collect();
    let note = Whole { git: git_files.notes_for_undo(changes), ignored_dirs };
    serde_json::to_vec(&note).context(|| "cannot record the state of the repository")
}

pub struct GitClassifier<'a>(pub &'a Store);

impl Classifier for GitClassifier<'_> {
    fn ignored_dirs(&self, record: &Record) -> BTreeSet<RelPath> {
        match serde_json::from_slice::<Note>(&record.note) {
            Ok(note) => note.ignored_dirs,
            Err(_) => self.ignored_now(record).unwrap_or_default(),
        }
    }

    fn is_in_git(&self, record: &Record, root: usize, files: &[(&RelPath, &Node)]) -> Vec<bool> {
        let folder = self.0.commits_dir().join(record.info.id.to_string());
        git::is_replaceable(&record.changes.roots[root], files, (&record.contents, &folder))
    }
}

impl GitClassifier<'_> {
    /// By today's rules, unless the commit may have changed them.
    fn ignored_now(&self, record: &Record) -> Option<BTreeSet<RelPath>> {
        let undo = record.changes.roots.first()?;
        if undo.before.keys().any(|path| matches!(path.name(), b".gitignore" | b"exclude")) {
            return None;
        }
        let layout = git::find_layout(self.0.tree(), Some(self.0.tree())).ok()?;
        let dirs = BTreeSet::from_iter(undo.after.keys().filter_map(RelPath::parent));
        let dirs = BTreeSet::from_iter(dirs.iter().flat_map(|dir| dir.ancestors().chain([dir.clone()])));
        let asked = Vec::from_iter(dirs.into_iter().filter(|dir| !dir.is_empty()).map(|dir| (dir, true, true)));
        let labels = git::label(&layout, &Baseline::take(&layout), &asked);
        Some(asked.into_iter().zip(labels).filter(|(_, label)| label.ignored).map(|((dir, ..), _)| dir).collect())
    }
}
