//! The files that a sandbox adds to its view of `/etc`. That is where agents read the settings of a whole machine.

use std::path::Path;

use super::options::Sandbox;
use crate::change::{Body, Content, Meta, Node, RelPath, RootChanges};
use crate::error::{Error, Result};
use crate::sys::stat::Time;

impl Sandbox {
    pub(super) fn check_added_files(&self) -> Result<()> {
        let is_usable = |path: &Path| {
            let holds_another = self.add_files.iter().any(|(other, _)| other != path && other.starts_with(path));
            RelPath::within(Path::new("/etc"), path).is_some_and(|within| !within.is_empty()) && !holds_another
        };
        match self.add_files.iter().find(|(path, _)| !is_usable(path)) {
            Some((path, _)) => Err(Error::usage(format!("cannot add the file {}", path.display()))
                .with_hint("name a file beneath /etc, as in `--add-file /etc/tool.conf=TEXT`")),
            None => Ok(()),
        }
    }

    /// The added files as changes to `/`. One that the host has in its way is left out, since that may be the policy of
    /// an administrator.
    pub(crate) fn added_files(&self) -> RootChanges {
        let (mut changes, now) = (RootChanges::default(), Time::now());
        let node = |body, mode| {
            let meta = Meta { mode, atime: now, mtime: now, ..Meta::default() };
            Node { body, meta, from: None, link: None, by: Default::default() }
        };
        for (path, text) in self.add_files.iter().filter(|(path, _)| !is_blocked(path)) {
            let new = path.ancestors().take_while(|path| !path.exists());
            for new in new.filter_map(|new| RelPath::within(Path::new("/"), new)) {
                changes.after.entry(new).or_insert_with(|| node(Body::Dir, libc::S_IFDIR | 0o755));
            }
            let body = Body::File { content: Content::inline(text.clone().into()), size: text.len() as u64 };
            changes.after.extend(RelPath::within(Path::new("/"), path).zip(Some(node(body, libc::S_IFREG | 0o444))));
        }
        changes
    }

    pub(super) fn blocked_files(&self) -> impl Iterator<Item = String> {
        self.add_files.iter().filter(|(path, _)| is_blocked(path)).map(|(path, _)| path.display().to_string())
    }
}

/// Whether the host has something at `path`, or anything but a directory above it.
fn is_blocked(path: &Path) -> bool {
    let is_in_the_way = |place: &Path| match place.symlink_metadata() {
        Ok(found) => place == path || !found.is_dir(),
        Err(error) => error.kind() != std::io::ErrorKind::NotFound,
    };
    path.ancestors().any(is_in_the_way)
}
