//! Resolves the paths that git's files contain, without reading the filesystem.

use std::path::Path;

use crate::change::RelPath;

/// Resolves `text`, a path read from a file in `dir`, without following symlinks. `None` if it leads out of `root`.
pub fn resolve(root: &Path, dir: &RelPath, text: &[u8]) -> Option<RelPath> {
    let text = text.trim_ascii_end();
    let top = RelPath::within(Path::new("/"), root)?;
    let mut path = if text.starts_with(b"/") { RelPath::root() } else { top.join(dir) };
    for name in text.split(|&byte| byte == b'/') {
        path = match name {
            b"" | b"." => continue,
            b".." => path.parent()?,
            name => path.join(name),
        };
    }
    RelPath::new(path.strip(&top)?)
}
