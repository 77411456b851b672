//! Reads a node's contents from the tree, which may change at any time. Every read is checked against the version that
//! the node reports. So a reader gets that version or `ESTALE`, never a mix of two versions.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;

use super::pins::Reason;
use crate::change::RelPath;
use crate::layer::node::{Body, Node};
use crate::layer::storage::descriptors::FileKey;
use crate::layer::{Layer, acl};
use crate::sys::copy::read_range;
use crate::sys::dir::is_absent;
use crate::sys::stat::{Kind, Stat};
use crate::sys::xattr::{self, Xattrs};

/// The largest file whose base is saved.
const MAX_SAVED_BASE: u64 = 1024 * 1024;

impl Layer {
    /// Calls `read` on the tree's file behind `node`. Fails with `ESTALE` unless the file still matches `source`
    /// afterwards.
    pub(in crate::layer) fn with_source<T>(
        &self,
        node: &Node,
        source: &Stat,
        read: impl FnOnce(&File) -> io::Result<T>,
    ) -> io::Result<T> {
        let checked =
            |file: io::Result<File>| file.and_then(|file| self.check_unchanged(node, source, &file).map(|()| file));
        let open = || {
            checked(self.tree.file(&node.tree_path()?).map_err(stale_if_absent))
                .or_else(|error| self.pins.open(node.id).and_then(|file| checked(file).ok()).ok_or(error))
        };
        let key = FileKey::Tree { mount: source.mount, ino: source.ino, ctime: source.ctime };
        let file = self.contents.descriptor(key, open)?;
        let result = read(&file);
        self.check_unchanged(node, source, &file).and(result)
    }

    /// Pins the tree's file behind `node`, so that it stays readable. `read` is how many bytes were just read from it.
    pub(in crate::layer) fn pin(&self, node: &Node, source: &Stat, reason: Reason, read: u64) {
        let is_immutable =
            reason == Reason::PartlyRead && read < source.size && matches_filter(self.options.is_immutable, node);
        let open = || self.tree.node(&node.tree_path().ok()?).ok();
        self.pins.note(node.id, if is_immutable { Reason::Immutable } else { reason }, (read, source.size), open);
    }

    /// Watches the tree's file behind `node` for external readers, now that the attempt has replaced or removed it.
    pub(in crate::layer) fn watch_readers(&self, node: &Node) {
        if let Ok(path) = node.tree_path() {
            self.readers.watch(&self.tree, path, self.epoch.load(Relaxed));
        }
    }

    pub(in crate::layer) fn source_link(&self, node: &Node, source: &Stat) -> io::Result<Vec<u8>> {
        let link = self.tree.node(&node.tree_path()?).map_err(stale_if_absent)?;
        self.check_unchanged(node, source, &link)?;
        Ok(rustix::fs::readlinkat(link, "", Vec::new())?.into_bytes())
    }

    /// The extended attributes of the tree's node, with its ACL adjusted to `mode`.
    pub(in crate::layer) fn source_xattrs(&self, node: &Node, mode: u32) -> io::Result<Xattrs> {
        let mut xattrs = match self.tree.node(&node.tree_path()?) {
            Err(error) if is_absent(&error) => Xattrs::new(),
            opened => xattr::read_all(opened?)?,
        };
        acl::follow_mode(&mut xattrs, mode);
        Ok(xattrs)
    }

    /// As [`Self::source_xattrs`], for a node that still has the tree's contents. A file's descriptor stays cached for
    /// the read or the write that usually follows.
    pub(in crate::layer) fn xattrs_in_use(&self, node: &Node, source: &Stat, mode: u32) -> io::Result<Xattrs> {
        let has_none = || self.with_source(node, source, |file| Ok(xattr::has_none(file))).unwrap_or(false);
        if source.kind() == Kind::File && has_none() { Ok(Xattrs::new()) } else { self.source_xattrs(node, mode) }
    }

    /// Saves the contents of a small text file that is about to be replaced, so that it can be compared and merged
    /// after an external edit. Failures are ignored: without the saved base, such an edit is simply a conflict.
    pub(in crate::layer) fn save_base(&self, node: &Node, deleting: bool) {
        let mut state = node.state.write();
        let Some(own) = state.own.as_deref_mut().filter(|own| matches!(own.body, Body::Tree)) else { return };
        let Some(taken) = own.taken.as_deref_mut().filter(|taken| taken.saved.is_none()) else { return };
        let source = taken.source;
        let is_always_saved = matches_filter(self.options.keeps_base, node);
        let wanted = source.kind() == Kind::File
            && (is_always_saved || source.size <= MAX_SAVED_BASE)
            && taken.base.matches(&source);
        if !wanted || (deleting && !self.contents.bases.may_save_deletion(source.size)) {
            return;
        }
        let read = |file: &File| -> io::Result<Option<Vec<u8>>> {
            let start = read_range(file, 0, source.size.min(4096) as usize)?;
            if !is_always_saved && start.contains(&0) {
                return Ok(None);
            }
            Ok(Some(if start.len() as u64 == source.size { start } else { read_range(file, 0, source.size as usize)? }))
        };
        let bytes = self.with_source(node, &source, read).ok().flatten();
        // A base that does not fit fails the run, but not the step's change.
        let bytes = bytes.filter(|_| self.contents.quota.size.spend(source.size).is_ok() || is_always_saved);
        taken.saved = bytes.and_then(|bytes| self.contents.save_base(bytes).ok());
    }

    /// Fails with `ESTALE` unless `file` still has the contents that it had when its status was `source`.
    fn check_unchanged(&self, node: &Node, source: &Stat, file: impl std::os::fd::AsFd) -> io::Result<()> {
        let now = Stat::of(file)?;
        let same = (now.ino, now.kind(), now.size) == (source.ino, source.kind(), source.size);
        // If the ctime changed for no other visible reason, the file was written and its mtime was then restored.
        let explained = now.ctime == source.ctime || now.nlink != source.nlink || now.mode != source.mode;
        let was_moved = || {
            node.tree_path()
                .and_then(|path| self.tree.stat(&path))
                .is_ok_and(|at| at.is_none_or(|at| at.ino != now.ino))
        };
        let unwritten = (now.mtime == source.mtime && (explained || was_moved()))
            || matches_filter(self.options.is_immutable, node);
        if same && unwritten { Ok(()) } else { Err(Errno::STALE.into()) }
    }
}

fn matches_filter(choice: Option<fn(&RelPath) -> bool>, node: &Node) -> bool {
    choice.is_some_and(|choice| node.tree_path().is_ok_and(|path| choice(&path)))
}

fn stale_if_absent(error: io::Error) -> io::Error {
    if is_absent(&error) { Errno::STALE.into() } else { error }
}
