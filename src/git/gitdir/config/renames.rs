//! Detects config sections of a remote, a branch or a submodule that an attempt renamed or removed.
//!
//! The user wrote the keys of such a section, so they follow the rename even if they are not on the allowlist.
//! Otherwise a renamed remote would lose its `pushurl`, and the next push would go to the wrong place.

use std::collections::{BTreeMap, BTreeSet};

use super::{Config, Key, Values};

/// A section and its subsection.
type Section<'a> = (&'a str, &'a [u8]);

pub struct Renames<'a> {
    old: &'a Config,
    /// The former name of each renamed section.
    sources: BTreeMap<Section<'a>, &'a [u8]>,
    /// The sections that were removed, or renamed to something else.
    departed: BTreeSet<Section<'a>>,
}

impl<'a> Renames<'a> {
    pub fn between(old: &'a Config, new: &'a Config) -> Self {
        let (before, after) = (sections(old), sections(new));
        let url = |keys: &BTreeMap<&str, &'a Values>| keys.get("url").copied();
        // A name can be used again at once, as when `origin` becomes `upstream` and a fork is added.
        let is_same = |section: &Section| {
            before.get(section).zip(after.get(section)).is_some_and(|(old, new)| url(old) == url(new))
        };
        let mut departed: BTreeSet<_> = before.keys().filter(|section| !after.contains_key(section)).copied().collect();
        let mut sources = BTreeMap::new();
        for (to, keys) in after.iter().filter(|(section, _)| !is_same(section)) {
            let candidates = before.iter().filter(|(from, _)| from.0 == to.0 && *from != to && !is_same(from));
            let scored = candidates.filter_map(|(from, was)| {
                let has_its_url = url(keys).is_some() && url(keys) == url(was);
                let shared = keys.iter().filter(|(name, values)| was.get(*name) == Some(values)).count();
                let is_plain_rename = shared > 0 && !after.contains_key(from) && !before.contains_key(to);
                (has_its_url || is_plain_rename).then_some((has_its_url, shared, *from))
            });
            if let Some((.., from)) = scored.max() {
                sources.insert(*to, from.1);
                departed.insert(from);
            }
        }
        Self { old, sources, departed }
    }

    /// The values that `key` had, under the name that its section had then.
    pub fn former(&self, key: &Key) -> Option<&'a Values> {
        let section = section_of(key);
        match section.and_then(|section| self.sources.iter().find(|(to, _)| **to == section)) {
            Some((_, from)) => self.old.values.get(&Key { subsection: Some(from.to_vec()), ..key.clone() }),
            None if section.is_some_and(|section| self.departed.iter().any(|gone| *gone == section)) => None,
            None => self.old.values.get(key),
        }
    }

    /// Whether `values` for `key` follow from the renames and removals alone.
    pub fn explain(&self, key: &Key, values: Option<&Values>) -> bool {
        let former = self.former(key);
        let names_a_remote =
            matches!((&*key.section, &*key.name), ("remote", "pushdefault") | ("branch", "pushremote"));
        match (former.map(Vec::as_slice), values.map(Vec::as_slice)) {
            _ if former == values => true,
            (Some([Some(was)]), None) if names_a_remote => self.departed.contains(&("remote", &was[..])),
            (Some([Some(was)]), Some([Some(now)])) if names_a_remote => {
                self.sources.get(&("remote", &now[..])) == Some(&&was[..])
            }
            _ => false,
        }
    }
}

fn section_of(key: &Key) -> Option<Section<'_>> {
    let subsection = key.subsection.as_deref()?;
    matches!(&*key.section, "remote" | "branch" | "submodule").then_some((&key.section, subsection))
}

fn sections(config: &Config) -> BTreeMap<Section<'_>, BTreeMap<&str, &Values>> {
    let mut sections = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (key, values) in &config.values {
        if let Some(section) = section_of(key) {
            sections.entry(section).or_default().insert(key.name.as_str(), values);
        }
    }
    sections
}
