//! The state that every change to a layer updates. One lock guards it, so changes happen one at a time.

use std::io;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::attribution::Attribution;
use super::dirty::Dirty;
use super::node::{Entry, Id, Name, Node};
use super::savepoint::reverted_file::Reverted;
use super::savepoint::undo_log::{Undo, UndoLog};

#[derive(Default)]
pub struct ChangeTracker {
    /// Every node taken over from the tree, by its directory and its name there.
    pub taken: HashMap<(Id, Name), Arc<Node>>,
    pub dirty: Arc<Dirty>,
    pub undo_log: UndoLog,
    pub attribution: Attribution,
    /// What the latest return to a savepoint changed.
    pub reverted: Option<io::Result<Vec<Reverted>>>,
    /// The epoch of the first step that no return has discarded.
    pub first_step: Option<u32>,
    /// The names that changed in the tree while a node of the attempt had them.
    pub masked: HashSet<(Id, Name)>,
}

impl ChangeTracker {
    /// Sets or clears the layer's own entry for `name` in the owned directory `dir`, and records how to undo that.
    pub fn set_entry(&mut self, dir: &Arc<Node>, name: &Name, entry: Option<Entry>) -> io::Result<()> {
        let was = dir.state.write().replace_entry(name, entry)?;
        self.undo_log.record(|| Undo::Entry { dir: dir.clone(), name: name.clone(), was });
        self.dirty.name(dir.id, name);
        Ok(())
    }

    /// Adds `node` to [`Self::taken`], if it came from the tree.
    pub fn add_taken(&mut self, node: &Arc<Node>) {
        self.taken.extend(node.origin.as_ref().map(|origin| ((origin.parent, origin.name.clone()), node.clone())));
    }
}
