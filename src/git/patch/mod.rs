//! Writes one file's part of a patch, in the form that `git apply` takes.
//!
//! libgit2 supplies the hunks and the binary encoding. It knows nothing of modes or renames between bare buffers, so
//! the header is written here.

mod format;

use std::io::Write;

use git2::DiffOptions;

pub use self::format::Format;
use crate::change::RelPath;
use crate::error::{Context, Result};

/// One side of a patch.
#[derive(Clone, Copy)]
pub struct Blob<'a> {
    pub path: &'a RelPath,
    /// As [`git_mode`] gives it.
    pub mode: u32,
    /// May be left empty on both sides where they are known to be equal.
    pub bytes: &'a [u8],
}

/// The text of a patch, and its size in lines.
#[derive(Default)]
pub struct Patch {
    pub text: Vec<u8>,
    pub added: usize,
    pub removed: usize,
    pub binary: bool,
}

/// The mode that git records for a file or a symlink.
pub fn git_mode(mode: u32) -> u32 {
    match mode & libc::S_IFMT {
        libc::S_IFLNK => libc::S_IFLNK,
        _ if mode & 0o100 != 0 => libc::S_IFREG | 0o755,
        _ => libc::S_IFREG | 0o644,
    }
}

impl Patch {
    /// Appends the change from `old` to `new`, which are of one type. With `too_large`, it only says that they differ.
    pub fn push(
        &mut self,
        old: Option<Blob<'_>>,
        new: Option<Blob<'_>>,
        too_large: bool,
        format: &Format,
    ) -> Result<()> {
        let (Some(first), Some(second)) = (old.or(new), new.or(old)) else { return Ok(()) };
        let [old_bytes, new_bytes] = [old, new].map(|side| side.map(|side| side.bytes).unwrap_or_default());
        let mut header = Vec::new();
        match (old, new) {
            (None, _) => header.push(format!("new file mode {:o}", second.mode)),
            (_, None) => header.push(format!("deleted file mode {:o}", first.mode)),
            _ if first.mode != second.mode => {
                header.push(format!("old mode {:o}\nnew mode {:o}", first.mode, second.mode))
            }
            _ => {}
        }
        if first.path != second.path {
            header.extend((old_bytes == new_bytes && !too_large).then(|| "similarity index 100%".into()));
            header.push(format!("rename from {}\nrename to {}", quote("", first.path), quote("", second.path)));
        }
        let label = |prefix, side: Option<Blob>| side.map_or("/dev/null".into(), |side| quote(prefix, side.path));
        let (old_label, new_label) = (label("a/", old), label("b/", new));
        let mut body = Vec::new();
        if too_large {
            self.binary = true;
            header.push(format!("Binary files {old_label} and {new_label} differ"));
        } else if old_bytes != new_bytes {
            let comparing = || format!("cannot compare the versions of {}", second.path);
            let id = |side: Option<Blob>| format.id(side.map(|side| side.bytes));
            let mode = if header.is_empty() { format!(" {:o}", first.mode) } else { String::new() };
            header.push(format!("index {}..{}{mode}", id(old)?, id(new)?));
            body = self.body(old_bytes, new_bytes).context(comparing)?;
            if body.starts_with(b"@@") {
                // The tab shows where a name with spaces ends.
                let tab = |label: &str| if label.contains(' ') { "\t" } else { "" };
                header.push(format!("--- {old_label}{}\n+++ {new_label}{}", tab(&old_label), tab(&new_label)));
            }
        }
        if !header.is_empty() {
            let (a, b) = (quote("a/", first.path), quote("b/", second.path));
            let _ = writeln!(self.text, "diff --git {a} {b}\n{}", header.join("\n"));
            self.text.extend(body);
        }
        Ok(())
    }

    fn body(&mut self, old: &[u8], new: &[u8]) -> Result<Vec<u8>, git2::Error> {
        let mut options = DiffOptions::new();
        let options = options.show_binary(true).indent_heuristic(true);
        let mut patch = git2::Patch::from_buffers(old, None, new, None, Some(options))?;
        let (_, added, removed) = patch.line_stats()?;
        (self.added, self.removed) = (self.added + added, self.removed + removed);
        self.binary |= patch.num_hunks() == 0;
        let text = patch.to_buf()?;
        let lines = text.split_inclusive(|&byte| byte == b'\n');
        let body = lines.skip_while(|line| !line.starts_with(b"@@") && !line.starts_with(b"GIT binary patch"));
        Ok(body.flatten().copied().collect())
    }
}

/// A path as git writes it: bare, or in C's quotes if it holds anything but printable ASCII.
fn quote(prefix: &str, path: &[u8]) -> String {
    let mut text = prefix.to_owned();
    for &byte in path {
        match byte {
            b'"' | b'\\' => text.extend(['\\', byte.into()]),
            b' '..=b'~' => text.push(byte.into()),
            _ => text += &format!("\\{byte:03o}"),
        }
    }
    if text.contains('\\') { format!("\"{text}\"") } else { text }
}
