//! The rules of a change set: extra instructions for its commit.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::damage::Damage;
use super::path::RelPath;
use super::version::Version;

/// Extra instructions for a commit. The layer sets `damaged`, and `git/` sets the rest for git's own files.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredRules", into = "StoredRules")]
pub struct Rules {
    /// Paths that are not treated in the default way.
    pub treatments: BTreeMap<RelPath, Treatment>,
    /// Lock files, such as `index.lock`, to create exclusively and hold while the commit changes the tree.
    pub locks: Vec<RelPath>,
    /// Paths that must still have this version, or still be missing, once the locks are held.
    pub guards: BTreeMap<RelPath, Option<Version>>,
    /// The final paths that do not hold what the steps wrote. Such a path need not be among the changes: the write
    /// that was lost may have been the only one.
    pub damaged: BTreeMap<RelPath, Damage>,
}

/// When a path lands, and what an outside change to it means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Treatment {
    pub phase: Phase,
    pub policy: Policy,
}

/// The order in which changes land.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Phase {
    First,
    #[default]
    Main,
    Last,
}

/// What an outside change to a changed path means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Policy {
    #[default]
    Conflict,
    /// The attempt's side lands regardless.
    Overwrite,
    /// An addition that is skipped if the name exists, and that undo leaves in place.
    AddPermanently,
}

/// [`Rules`] as they are stored. Format 1 has three fields, so the damaged paths share the third with the guards.
#[derive(Serialize, Deserialize)]
struct StoredRules {
    treatments: BTreeMap<RelPath, Treatment>,
    locks: Vec<RelPath>,
    conditions: Vec<(RelPath, Condition)>,
}

/// Postcard encodes the first two variants as it does format 1's `Option<Version>`.
#[derive(Serialize, Deserialize)]
enum Condition {
    Missing,
    Unchanged(Version),
    Damaged(Damage),
}

impl From<Rules> for StoredRules {
    fn from(Rules { treatments, locks, guards, damaged }: Rules) -> Self {
        let guards =
            guards.into_iter().map(|(path, guard)| (path, guard.map_or(Condition::Missing, Condition::Unchanged)));
        let damaged = damaged.into_iter().map(|(path, damage)| (path, Condition::Damaged(damage)));
        Self { treatments, locks, conditions: guards.chain(damaged).collect() }
    }
}

impl From<StoredRules> for Rules {
    fn from(StoredRules { treatments, locks, conditions }: StoredRules) -> Self {
        let mut rules = Self { treatments, locks, ..Self::default() };
        for (path, condition) in conditions {
            match condition {
                Condition::Missing => _ = rules.guards.insert(path, None),
                Condition::Unchanged(version) => _ = rules.guards.insert(path, Some(version)),
                Condition::Damaged(damage) => _ = rules.damaged.insert(path, damage),
            }
        }
        rules
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_without_damage_are_stored_as_in_format_1_and_damage_survives() {
        let [one, other] = ["a", "b"].map(|path| RelPath::new(path).unwrap());
        let guards = [(one.clone(), None), (other, Some(Version { ino: 7, ..Version::default() }))].into();
        let mut rules = Rules { guards, locks: vec![one.clone()], ..Rules::default() };
        let format_1 = postcard::to_stdvec(&(&rules.treatments, &rules.locks, &rules.guards)).unwrap();
        assert_eq!(postcard::to_stdvec(&rules).unwrap(), format_1);
        rules.damaged.insert(one, Damage::Limit);
        assert_eq!(postcard::from_bytes::<Rules>(&postcard::to_stdvec(&rules).unwrap()).unwrap(), rules);
    }
}
