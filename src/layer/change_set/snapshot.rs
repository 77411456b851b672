//! Builds a change set from the layer's net changes. It visits only the owned nodes.

use foldhash::HashSet;

use super::slot::{Described, Slot, SlotName, Unstored};
use crate::change::{Damage, RootChanges};
use crate::error::Result;
use crate::layer::Layer;
use crate::layer::change_tracker::ChangeTracker;
use crate::layer::storage::faults::DISK_HINT;

impl Layer {
    /// What the attempt has changed so far. Nothing may be changing the layer.
    pub fn changes(&self) -> Result<RootChanges> {
        let mut changes = RootChanges { root: self.root.clone(), ..RootChanges::default() };
        self.each_slot(&self.tracker.lock(), |slot| {
            let Described { before, after, sealed, unstored } = self.describe_slot(slot, true)?;
            if let Some(Unstored { path, cause, .. }) = unstored {
                self.contents.faults.record(format!("cannot store {path}: {cause}"), DISK_HINT, Some(&cause));
                changes.rules.damaged.insert(path, Damage::LostWrite);
            }
            sealed.inspect(|sealed| sealed.keep());
            changes.before.extend(before);
            changes.after.extend(after);
            Ok(())
        })?;
        changes.rules.damaged.extend(self.damaged());
        Ok(changes)
    }

    /// Visits the slots that have a path, and then those of the tree's nodes in directories that were removed.
    pub(super) fn each_slot(&self, tracker: &ChangeTracker, mut visit: impl FnMut(Slot) -> Result<()>) -> Result<()> {
        let (mut pending, mut dirs) = (vec![SlotName::root()], HashSet::default());
        while let Some(at) = pending.pop() {
            dirs.insert(at.dir);
            visit(self.slot(tracker, at, Some(&mut pending)))?;
        }
        for ((dir, name), node) in tracker.taken.iter().filter(|((dir, _), _)| !dirs.contains(dir)) {
            let at = SlotName { dir: *dir, name: name.clone(), path: None, place: node.tree_path().ok() };
            visit(self.slot(tracker, at, None))?;
        }
        Ok(())
    }
}
