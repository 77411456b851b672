//! Marks the files and names that lack something that a step tried to write.
//!
//! A mark is on a node, so it follows renames and hard links. It goes when the node loses its last name or is truncated
//! to nothing. If a name could not be made, the mark is on that name until something else takes it.

use std::sync::Weak;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::node::{Id, Name, Node};
use crate::change::{Damage, RelPath};

/// What a mark is on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Subject {
    Node(Id),
    /// A name in an owned directory.
    Name(Id, Name),
    /// A path whose directory is gone from the tree, or the top of the tree for [`Damage::Unknown`].
    Path(RelPath),
}

#[derive(Clone)]
pub struct DamageMark {
    pub damage: Damage,
    /// The node, or the directory of the name. It is weak, so that removing a file still frees its bytes.
    pub node: Weak<Node>,
}

/// The marks of one layer. No other lock is taken while its own is held.
#[derive(Default)]
pub struct DamageMarks {
    /// Spares the lock in an attempt that never had a mark.
    is_used: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    marks: HashMap<Subject, DamageMark>,
    /// Each change to `marks`: its epoch, and the mark that was there before.
    undo_log: Vec<(u32, Subject, Option<DamageMark>)>,
}

impl DamageMarks {
    /// Marks `subject`, unless it has a mark already.
    pub fn add(&self, epoch: u32, subject: Subject, mark: DamageMark) {
        self.is_used.store(true, Relaxed);
        let state = &mut *self.state.lock();
        if !state.marks.contains_key(&subject) {
            state.undo_log.push((epoch, subject.clone(), None));
            state.marks.insert(subject, mark);
        }
    }

    pub fn remove(&self, epoch: u32, subject: Subject) {
        let state = &mut *self.state.lock();
        if let Some(was) = state.marks.remove(&subject) {
            state.undo_log.push((epoch, subject, Some(was)));
        }
    }

    /// Undoes the changes made after `epoch`.
    pub fn return_to(&self, epoch: u32) {
        let state = &mut *self.state.lock();
        while let Some((_, subject, was)) = state.undo_log.pop_if(|(made, ..)| *made > epoch) {
            match was {
                Some(was) => state.marks.insert(subject, was),
                None => state.marks.remove(&subject),
            };
        }
    }

    pub fn count(&self) -> usize {
        if self.is_used.load(Relaxed) { self.state.lock().marks.len() } else { 0 }
    }

    pub fn all(&self) -> Vec<(Subject, DamageMark)> {
        self.state.lock().marks.clone().into_iter().collect()
    }
}
