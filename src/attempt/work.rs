//! What an attempt has done so far, in the form in which it is kept.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::listing::{self, Labels};
use super::{Change, StepRecord, Tree, Verdict};
use crate::change::{ChangeSet, RootChanges};
use crate::error::{Context, Error, Result};
use crate::git::{self, Baseline};
use crate::store::Manifest;
use crate::sys::dir::Dir;

/// The manifest's notes: JSON where fields will be added, and postcard where there is one entry for each path.
const HISTORY: &str = "history";
const LABELS: &str = "labels";

#[derive(Clone, Default)]
pub struct Work {
    pub changes: ChangeSet,
    pub history: History,
    labels: Labels,
}

/// What happened in the runs so far.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub steps: Vec<StepRecord>,
    /// That of the latest run.
    pub verdict: Verdict,
}

impl Work {
    /// Nothing yet, over the roots as they are now.
    pub fn new(tree: &Tree) -> Result<Self> {
        let roots = tree.roots()?.into_iter().map(|root| RootChanges { root, ..RootChanges::default() }).collect();
        Ok(Self { changes: ChangeSet { roots }, ..Self::default() })
    }

    pub fn from_manifest(manifest: Manifest) -> Result<Self> {
        fn note<T: DeserializeOwned + Default, E: std::fmt::Display>(
            manifest: &Manifest,
            key: &str,
            parse: impl FnOnce(&[u8]) -> Result<T, E>,
        ) -> Result<T> {
            let parsed = manifest.notes.get(key).map(|bytes| parse(bytes)).transpose();
            parsed.map(Option::unwrap_or_default).context(|| format!("the kept attempt's {key} cannot be read"))
        }
        let history = note(&manifest, HISTORY, |bytes| serde_json::from_slice(bytes))?;
        let labels = note(&manifest, LABELS, |bytes| postcard::from_bytes(bytes))?;
        Ok(Self { changes: manifest.changes, history, labels })
    }

    /// A manifest of `changes`, which are these or some of them.
    pub fn manifest(&self, changes: ChangeSet) -> Result<Manifest> {
        let history = serde_json::to_vec(&self.history).context(|| "cannot record the attempt's steps")?;
        let labels = postcard::to_stdvec(&self.labels).context(|| "cannot record the attempt's labels")?;
        Ok(Manifest { changes, notes: [(HISTORY.into(), history.into()), (LABELS.into(), labels.into())].into() })
    }

    /// The changes to work-tree paths. A path keeps the label that it first got.
    pub fn list(&mut self, tree: &Tree, baseline: &Baseline, contents: &Dir) -> Result<Vec<Change>> {
        let changes = self.changes.roots.first().ok_or_else(|| Error::failed("the attempt covers no tree"))?;
        let dir = Dir::open(tree.path()).context(|| format!("cannot open {}", tree.path().display()))?;
        let listed = listing::list(changes, &dir, contents);
        let paths = listing::unlabelled(&listed, &self.labels);
        let labels = git::label(&tree.layout, baseline, &paths);
        self.labels.extend(paths.into_iter().map(|(path, ..)| path).zip(labels));
        Ok(listed.iter().map(|one| one.labelled(&self.labels)).collect())
    }
}
