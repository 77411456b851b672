//! What a mount adds to the layers for its own sake, and so must take out of their changes again.
//!
//! A flush logs the layers as they are, together with this. Whoever reads that state applies it.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::elsewhere::GitPointers;
use crate::change::{ChangeSet, RootChanges};
use crate::error::{Context, Result};
use crate::git::hook_index::HookIndex;
use crate::layer::Layer;
use crate::store::{Manifest, Notes};
use crate::sys::dir::Dir;

const NOTE: &str = "mount";

#[derive(Serialize, Deserialize)]
pub struct Restatement {
    pub(super) pointers: GitPointers,
    pub(super) hook_index: Option<HookIndex>,
    /// Steps that keep `GIT_INDEX_FILE` find the file at its own path, and need not be shown it.
    #[serde(skip)]
    pub(super) shows_hook_index: bool,
}

impl Restatement {
    /// Applies the kept `changes` of the root `number` to its `layer`, as the steps are to see them.
    pub(super) fn resume(&mut self, number: usize, changes: &RootChanges, layer: &Layer) -> Result<()> {
        let mut shown = Cow::Borrowed(changes);
        if let Some(index) = self.hook_index.as_mut().filter(|index| self.shows_hook_index && index.is_in(number)) {
            index.show(shown.to_mut(), layer.tree());
        }
        layer.resume(&shown)
    }

    pub(super) fn apply(&self, changes: &mut ChangeSet, contents: &Dir) {
        self.pointers.leave_out(changes);
        self.hook_index.iter().for_each(|index| index.restate(changes, contents));
    }

    pub(super) fn to_notes(&self) -> Result<Notes> {
        Ok([(NOTE.into(), postcard::to_stdvec(self).context(|| "cannot record the mount")?.into())].into())
    }

    /// If a flush logged `manifest`, gives it the changes that the mount would have reported.
    pub fn apply_logged(manifest: &mut Manifest, contents: &Dir) -> Result<()> {
        let Some(note) = manifest.notes.remove(NOTE) else { return Ok(()) };
        let logged: Self = postcard::from_bytes(&note).context(|| "the attempt's mount cannot be read")?;
        logged.apply(&mut manifest.changes, contents);
        Ok(())
    }
}
