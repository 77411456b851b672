//! Compares the old and new values of refs with their current values, to find the writes to make and the conflicts.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::ops::Deref;

use serde::{Deserialize, Serialize};

use crate::git::gitdir::refs::Table;
use crate::git::gitdir::refs::reftable::RefRecords;

/// Bytes that are mostly ASCII. JSON holds them as a string, with one character for each byte.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Text(pub Vec<u8>);

impl From<String> for Text {
    fn from(text: String) -> Self {
        Self(text.chars().map(|letter| letter as u8).collect())
    }
}

impl From<Text> for String {
    fn from(text: Text) -> Self {
        text.0.into_iter().map(char::from).collect()
    }
}

impl Deref for Text {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Borrow<[u8]> for Text {
    fn borrow(&self) -> &[u8] {
        self
    }
}

/// A ref's old and new value. `None` means that the ref does not exist.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Update {
    pub old: Option<Text>,
    pub new: Option<Text>,
}

pub type ByName = BTreeMap<Text, Update>;

/// The writes that bring the current refs to their new values, and the conflicts.
#[derive(Default)]
pub struct Plan {
    pub writes: RefRecords,
    /// The refs that were also changed outside. Empty under `force`.
    pub conflicts: Vec<Vec<u8>>,
}

impl Plan {
    /// `now` must include each updated ref, and every ref whose name is a path prefix or an extension of one.
    pub fn new(updates: &ByName, now: &Table, force: bool) -> Self {
        let mut plan = Self::default();
        for (name, Update { old, new }) in updates.iter().filter(|(_, update)| update.old != update.new) {
            let value = now.get(&name[..]).map(Vec::as_slice);
            if value != new.as_deref() {
                plan.writes.insert(name.to_vec(), new.as_deref().map(<[u8]>::to_vec));
                plan.conflicts.extend((value != old.as_deref() && !is_scratch(name)).then(|| name.to_vec()));
            }
        }
        // Git cannot have both `a` and `a/b`.
        let made = plan.writes.iter().filter(|(_, value)| value.is_some()).map(|(name, _)| name);
        let clashes = made.flat_map(|name| clashing(now, name)).filter(|other| !plan.writes.contains_key(*other));
        for other in clashes.cloned().collect::<Vec<_>>() {
            plan.writes.insert(other.clone(), None);
            plan.conflicts.push(other);
        }
        plan.conflicts.retain(|_| !force);
        plan
    }
}

/// Whether git overwrites this ref routinely, so that it never conflicts. With reftables, these are stored as refs.
fn is_scratch(name: &[u8]) -> bool {
    matches!(name, b"ORIG_HEAD" | b"AUTO_MERGE")
}

fn clashing<'a>(refs: &'a Table, name: &'a [u8]) -> impl Iterator<Item = &'a Vec<u8>> {
    let ends = name.iter().enumerate().filter(|(_, byte)| **byte == b'/');
    let above = ends.filter_map(move |(end, _)| refs.get_key_value(&name[..end]));
    // `0` is the byte after `/`.
    above.chain(refs.range([name, b"/"].concat()..[name, b"0"].concat())).map(|(name, _)| name)
}
