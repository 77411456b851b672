//! Reads and writes file contents. A file is copied up from the tree at its first write. Bytes that a truncation or a
//! full overwrite would discard are not copied.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::Errno;

use crate::layer::node::{Body, Id, Node, State, share_xattrs};
use crate::layer::storage::blob::Blob;
use crate::layer::storage::usage::Extent;
use crate::layer::tree::pins::Reason;
use crate::layer::{Layer, Process};
use crate::sys::copy::read_range;
use crate::sys::opens::lease;
use crate::sys::stat::{Kind, Stat};

impl Layer {
    pub fn read(&self, id: Id, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let node = self.table.get(id)?;
        let source = {
            let state = node.state.read();
            match state.body() {
                Body::File(blob) => return blob.read(offset, length),
                Body::Tree if state.stat.kind() == Kind::File => *state.source(),
                _ => return Err(Errno::INVAL.into()),
            }
        };
        let length = source.size.saturating_sub(offset).min(length as u64) as usize;
        let minds_writers = self.options.is_carried_over && node.state.read().first_read_epoch.is_none();
        let bytes = self.with_source(&node, &source, |file| {
            if minds_writers && lease::has_writer(file) {
                node.state.write().had_writer = true;
            }
            read_range(file, offset, length)
        })?;
        node.state.write().first_read_epoch.get_or_insert(self.epoch.load(Relaxed));
        self.pin(&node, &source, Reason::PartlyRead, bytes.len() as u64);
        Ok(bytes)
    }

    pub fn read_link(&self, id: Id) -> io::Result<Vec<u8>> {
        let node = self.table.get(id)?;
        let target = {
            let state = node.state.read();
            match state.body() {
                Body::Symlink(target) => return Ok(target.to_vec()),
                Body::Tree if state.stat.kind() == Kind::Symlink => self.source_link(&node, state.source())?,
                _ => return Err(Errno::INVAL.into()),
            }
        };
        node.state.write().first_read_epoch.get_or_insert(self.epoch.load(Relaxed));
        Ok(target)
    }

    /// Writes `data` at `offset`. The timestamps are not updated, because the kernel's writeback cache knows when the
    /// bytes were really written. The writer may have exited and never see an error, so any failure stops the attempt
    /// from committing.
    pub fn write(&self, id: Id, offset: u64, data: &[u8], process: &Process) -> io::Result<()> {
        let node = self.table.get(id)?;
        let end = offset.saturating_add(data.len() as u64);
        let overwrites_tree_file =
            |state: &State| matches!(state.body(), Body::Tree) && offset == 0 && end >= state.stat.size;
        let keep = |state: &State| if overwrites_tree_file(state) { 0 } else { u64::MAX };
        if overwrites_tree_file(&node.state.read()) {
            // If the file was edited externally, this keeps the write, and the commit reports a conflict. If the node
            // cannot be taken over, the write fails below.
            let _ = self.take_over(&mut self.tracker.lock(), &node, true);
        }
        let written = self.edit(&node, keep, offset..end, process, |blob, stat| {
            blob.write(offset, data)?;
            stat.size = stat.size.max(end);
            stat.blocks = (stat.blocks + blocks_for(data.len() as u64)).min(blocks_for(stat.size).max(stat.blocks));
            Ok(())
        });
        written.inspect_err(|error| self.note_lost_write(&node, error))
    }

    /// As `fallocate(2)`.
    pub fn allocate(&self, id: Id, offset: u64, length: u64, mode: u32, process: &Process) -> io::Result<()> {
        let end = if mode & FallocateFlags::PUNCH_HOLE.bits() == 0 { offset.saturating_add(length) } else { 0 };
        self.edit(
            &self.table.get(id)?,
            |_| u64::MAX,
            end..end,
            process,
            |blob, stat| {
                (stat.size, stat.blocks) = blob.allocate(offset, length, FallocateFlags::from_bits_retain(mode))?;
                Ok(())
            },
        )
    }

    /// Returns the offset of the next hole from `offset` if `hole` is set, else of the next data.
    pub fn seek(&self, id: Id, offset: u64, hole: bool) -> io::Result<u64> {
        let node = self.table.get(id)?;
        let state = node.state.read();
        let to = if hole { SeekFrom::Hole(offset) } else { SeekFrom::Data(offset) };
        match state.body() {
            _ if offset >= state.stat.size => Err(Errno::NXIO.into()),
            Body::Tree => self.with_source(&node, state.source(), |file| Ok(rustix::fs::seek(file, to)?)),
            Body::File(blob) => blob.seek(offset, hole),
            _ => Err(Errno::INVAL.into()),
        }
    }

    pub(in crate::layer) fn resize(&self, node: &Arc<Node>, size: u64, process: &Process) -> io::Result<()> {
        self.edit(
            node,
            |_| size,
            size..size,
            process,
            |blob, stat| {
                blob.resize(size)?;
                (stat.size, stat.blocks) = (size, stat.blocks.min(blocks_for(size)));
                Ok(())
            },
        )
    }

    /// Copies up a file, symlink or special file, so that it no longer depends on the tree.
    pub(in crate::layer) fn detach_from_tree(&self, node: &Arc<Node>, process: &Process) -> io::Result<()> {
        self.prepare_edit(node, process)?;
        let copied = self.copy_up(node, &mut node.state.write(), u64::MAX);
        let copied = copied.inspect_err(|error| self.note_disk_fault(node, error));
        self.dirty.node(node.id);
        copied
    }

    /// Lets `node`, which has taken the name of `old`, share the bytes that the two have in common. Editors and `sed -i`
    /// save a file in this way.
    pub(in crate::layer) fn note_replacement(&self, node: &Node, old: &Node) {
        let (mut state, old) = (node.state.write(), old.state.read());
        if let (Some(Body::File(blob)), Body::File(old)) = (state.own.as_mut().map(|own| &mut own.body), old.body())
            && let Some(blob) = Arc::get_mut(blob)
        {
            blob.replaces(old);
        }
    }

    /// Copies a file up and applies `change` to its contents. `written` is the range that it writes, and ends at the
    /// highest offset that it reaches. `keep` returns how many of the existing bytes, at most, the change needs.
    fn edit(
        &self,
        node: &Arc<Node>,
        keep: impl FnOnce(&State) -> u64,
        written: Range<u64>,
        process: &Process,
        change: impl FnOnce(&mut Blob, &mut Stat) -> io::Result<()>,
    ) -> io::Result<()> {
        match node.kind() {
            Kind::File => self.prepare_edit(node, process)?,
            Kind::Dir => return Err(Errno::ISDIR.into()),
            _ => return Err(Errno::INVAL.into()),
        }
        let edit = || {
            let mut state = node.state.write();
            let keep = keep(&state);
            self.copy_up(node, &mut state, keep)?;
            let State { stat, own, .. } = &mut *state;
            let own = own.as_deref_mut().ok_or(Errno::STALE)?;
            if let Some(xattrs) = own.xattrs.as_mut().filter(|xattrs| xattrs.contains_key(CAPABILITY)) {
                Arc::make_mut(xattrs).remove(CAPABILITY);
            }
            let Body::File(blob) = &mut own.body else { return Err(Errno::STALE.into()) };
            let (blob, extent) = (Blob::make_writable(blob)?, Extent { keep, end: written.end, written });
            self.contents.quota.size.admit(blob.cost_of(&extent))?;
            change(blob, stat).map(|()| blob.charge(&extent))
        };
        let edited = edit().inspect_err(|error| self.note_disk_fault(node, error));
        self.dirty.node(node.id);
        edited
    }

    fn prepare_edit(&self, node: &Arc<Node>, process: &Process) -> io::Result<()> {
        let epoch = self.epoch.load(Relaxed);
        let ready = node.state.read().own.as_ref().is_some_and(|own| own.edited == epoch);
        if !ready {
            let mut tracker = self.tracker.lock();
            self.prepare_write(&mut tracker, node)?;
            let by = tracker.attribution.writer(process);
            drop(tracker);
            self.save_base(node, false);
            let mut state = node.state.write();
            let own = state.own_mut()?;
            (own.by, own.edited) = (own.by.then(&by), epoch);
            drop(state);
            self.write_behind.enqueue(node.id);
        }
        Ok(())
    }

    fn copy_up(&self, node: &Node, state: &mut State, keep: u64) -> io::Result<()> {
        if !matches!(state.body(), Body::Tree) {
            return Ok(());
        }
        let source = *state.source();
        let length = keep.min(source.size);
        let (quota, names) = (&self.contents.quota, state.own_mut()?.links.len() as u64);
        quota.size.admit(length).and(quota.files.admit(names))?;
        let body = match source.kind() {
            Kind::File if length == 0 => Body::File(Arc::new(self.contents.empty())),
            Kind::File => {
                let mut blob = self.with_source(node, &source, |file| self.contents.copy_of(file, length))?;
                blob.charge(&Extent { keep: 0, end: length, written: 0..0 });
                Body::File(Arc::new(blob))
            }
            Kind::Symlink => Body::Symlink(self.source_link(node, &source)?.into()),
            Kind::Special => Body::Special,
            Kind::Dir => return Err(Errno::ISDIR.into()),
        };
        let mode = state.stat.mode;
        let own = state.own_mut()?;
        if own.xattrs.is_none() {
            own.xattrs = Some(share_xattrs(self.xattrs_in_use(node, &source, mode)?));
        }
        own.body = body;
        quota.files.replace(0, names);
        state.stat.nlink = own.links.len() as u32;
        if source.kind() == Kind::File {
            state.stat.size = length;
            self.watch_readers(node);
        }
        Ok(())
    }
}

/// The extended attribute that holds a file's capabilities. Any write or change of owner removes it.
pub(in crate::layer) const CAPABILITY: &[u8] = b"security.capability";

/// How many 512-byte blocks `size` bytes occupy, rounded up to whole pages.
pub(in crate::layer) fn blocks_for(size: u64) -> u64 {
    size.div_ceil(4096) * 8
}
