//! Records and applies ref updates for git's `reftable` backend.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::values::{ByName, Plan, Text, Update};
use crate::change::RelPath;
use crate::git::gitdir::edit::{Edit, mark_conflict};
use crate::git::gitdir::refs::reftable::LogRecords;
use crate::git::gitdir::refs::stack;
use crate::git::gitdir::view::View;
use crate::git::index::hex;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Updates {
    pub refs: ByName,
    logs: Vec<LogEntry>,
    /// The highest update index before the attempt. Entries above it are new, and are renumbered to follow the current
    /// stack.
    last: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct LogEntry {
    name: Text,
    index: u64,
    /// `None` deletes it.
    entry: Option<Text>,
}

impl Updates {
    /// Records the updates from `before` to `after`. The tables that both share may since have been compacted outside.
    pub fn between([before, after]: [View; 2], git_dir: &RelPath, earlier: Option<&Self>) -> Option<Self> {
        let (old_tables, new_tables) = (stack::tables(&before, git_dir)?, stack::tables(&after, git_dir)?);
        let shared = &old_tables[..old_tables.iter().zip(&new_tables).take_while(|(old, new)| old == new).count()];
        let (removed, added) = (&old_tables[shared.len()..], &new_tables[shared.len()..]);
        let last = last_index(old_tables.last()?)?;

        let (old_logs, new_logs) = (stack::logs(&before, removed)?, stack::logs(&after, added)?);
        let shared_logs = LazyCell::new(|| stack::logs(&before, shared).unwrap_or_default());
        let mut logs = Vec::new();
        for key in old_logs.keys().chain(new_logs.keys()).collect::<BTreeSet<_>>() {
            let (old, new) = (old_logs.get(key), new_logs.get(key));
            // If the record that deleted an entry is gone, the entry in a shared table is visible again.
            let entry = new.or_else(|| old.filter(|old| old.is_none()).and_then(|_| shared_logs.get(key)));
            let entry = entry.cloned().flatten();
            if old != Some(&entry) {
                logs.push(LogEntry { name: Text(key.0.clone()), index: key.1, entry: entry.map(Text) });
            }
        }

        let (old_refs, new_refs) = (stack::refs(&before, removed)?, stack::refs(&after, added)?);
        let (shared_refs, id_size) = (stack::refs(&before, shared), stack::header(&after, added).map(|at| at.id_size));
        let from_log = |name: &[u8]| {
            let (_, entry) =
                new_logs.range((name.to_vec(), last.checked_add(1)?)..=(name.to_vec(), u64::MAX)).next()?;
            let id = entry.as_ref()?.get(..id_size?)?;
            id.iter().any(|&byte| byte != 0).then(|| hex(id).into_bytes())
        };
        let mut refs = ByName::new();
        for name in old_refs.keys().chain(new_refs.keys()).collect::<BTreeSet<_>>() {
            let beneath =
                || shared_refs.as_ref().map_or_else(|| from_log(name), |refs| refs.get(name).cloned().flatten());
            let noted = earlier.and_then(|earlier| earlier.refs.get(&name[..])).map(|noted| noted.old.clone());
            let old = noted.unwrap_or_else(|| old_refs.get(name).cloned().unwrap_or_else(beneath).map(Text));
            let new = new_refs.get(name).cloned().unwrap_or_else(beneath).map(Text);
            if old != new || !old_refs.contains_key(name) {
                refs.insert(Text(name.clone()), Update { old, new });
            }
        }
        Some(Self { refs, logs, last })
    }

    pub fn apply(&self, edit: &mut Edit, git_dir: &RelPath, force: bool) -> Option<()> {
        let (list, now) = (git_dir.join(stack::LIST), View::now(edit.tree));
        edit.guard(&list);
        if edit.is_unchanged_outside(&list) {
            return Some(());
        }
        let tables = stack::tables(&now, git_dir)?;
        let values = stack::refs(&now, &tables)?.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        let plan = Plan::new(&self.refs, &values, force);
        plan.conflicts.iter().for_each(|name| mark_conflict(edit.changes, &git_dir.join(name)));

        let top = stack::header(&now, &tables)?.last;
        let mut logs = LogRecords::new();
        for LogEntry { name, index, entry } in &self.logs {
            let above = index.checked_sub(self.last).filter(|&above| above > 0 && entry.is_some());
            let index = above.map_or(Some(*index), |above| top.checked_add(above))?;
            logs.insert((name.to_vec(), index), entry.as_deref().map(<[u8]>::to_vec));
        }
        edit.discard(&git_dir.join(b"reftable"));
        if plan.writes.is_empty() && logs.is_empty() {
            Some(())
        } else {
            stack::push(edit, git_dir, &plan.writes, &logs)
        }
    }
}

/// Git names a table after the first and the last update index in it: `0x01-0x0a-f3c1d2e4.ref`.
fn last_index(table: &RelPath) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(table.name()).ok()?.split('-').nth(1)?.strip_prefix("0x")?, 16).ok()
}
