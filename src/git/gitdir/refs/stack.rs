//! Reads and extends a stack of reftables: the files listed in `tables.list`, where a later one overrides earlier ones.

use super::reftable::{self, Header, LogRecords, RefRecords};
use crate::change::{Phase, Policy, RelPath, digest};
use crate::git::gitdir::edit::{Edit, lock};
use crate::git::gitdir::view::View;

pub const LIST: &[u8] = b"reftable/tables.list";

/// The paths of the tables, oldest first. `None` if the git directory keeps its refs in files.
pub fn tables(view: &View, git_dir: &RelPath) -> Option<Vec<RelPath>> {
    let list = view.read(&git_dir.join(LIST))?;
    let names = list.split(|&byte| byte == b'\n').filter(|name| !name.is_empty()).filter_map(RelPath::new);
    Some(names.map(|name| git_dir.join(b"reftable").join(&name)).collect())
}

/// Merges the refs of `tables`. Returns `None` if one cannot be read.
pub fn refs(view: &View, tables: &[RelPath]) -> Option<RefRecords> {
    let mut refs = RefRecords::new();
    tables.iter().try_for_each(|table| reftable::read_refs(&view.read(table)?, &mut refs)).map(|()| refs)
}

pub fn logs(view: &View, tables: &[RelPath]) -> Option<LogRecords> {
    let mut logs = LogRecords::new();
    tables.iter().try_for_each(|table| reftable::read_logs(&view.read(table)?, &mut logs)).map(|()| logs)
}

/// The header of the newest of `tables`.
pub fn header(view: &View, tables: &[RelPath]) -> Option<Header> {
    Header::read(&view.read(tables.last()?)?)
}

/// Adds a change that puts a new table on top of the stack. Returns `None` if the table cannot be written.
pub fn push(edit: &mut Edit, git_dir: &RelPath, refs: &RefRecords, logs: &LogRecords) -> Option<()> {
    let below = tables(&edit.after(), git_dir)?;
    let header = header(&edit.after(), &below)?;
    let first = header.last.checked_add(1)?;
    let last = logs.keys().map(|(_, index)| *index).fold(first, u64::max);
    let bytes = reftable::write(header.id_size, [first, last], refs, logs)?;
    let name = format!("0x{first:012x}-0x{last:012x}-{:08x}.ref", digest(&bytes) as u32);
    let (table, list) = (git_dir.join(b"reftable").join(name.as_bytes()), git_dir.join(LIST));
    let names = below.iter().chain([&table]).flat_map(|table| [table.name(), b"\n"].concat()).collect();
    edit.write(&table, bytes)?;
    edit.set_treatment(&table, Phase::First, Policy::Conflict);
    edit.write(&list, names)?;
    edit.set_treatment(&list, Phase::Last, Policy::Conflict);
    lock(edit.changes, &list);
    Some(())
}
