//! Removes entries from a read-only directory, by making it writable for that moment.

use std::io;

use super::metadata::Attr;
use super::{Entry, Writer};
use crate::sys::dir::Dir;
use crate::sys::stat::Stat;

/// Removes something of ours from a directory that may be read-only by now.
pub fn remove_from_root(writer: &Writer, at: Entry) -> io::Result<()> {
    even_if_read_only(writer, at.0, || writer.remove(at))
}

/// Calls `remove`. If that is denied, makes `dir` writable, calls it again, and restores the mode.
pub fn even_if_read_only(writer: &Writer, dir: &Dir, remove: impl Fn() -> io::Result<()>) -> io::Result<()> {
    match remove() {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let mode = Stat::of(dir)?.mode;
            writer.set(dir, &Attr::Mode(mode | 0o300))?;
            let removed = remove();
            writer.set(dir, &Attr::Mode(mode)).and(removed)
        }
        done => done,
    }
}
