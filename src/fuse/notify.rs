//! Sends the kernel the notifications that make it drop cached names, attributes and pages.
//!
//! Dropping a name or a page waits for any request that is using it, so those notifications go through a [`HelperPool`].
//! The messages are those of `<linux/fuse.h>`.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::gate::Gate;
use crate::layer::{Id, Stale};
use crate::process::{HelperPool, HelperResult};

const FUSE_NOTIFY_INVAL_INODE: i32 = 2;
const FUSE_NOTIFY_INVAL_ENTRY: i32 = 3;
/// The size of `fuse_out_header`.
const HEADER: usize = 16;

pub struct Notifier {
    device: OwnedFd,
    helpers: HelperPool,
    gate: Arc<Gate>,
}

impl Notifier {
    pub fn new(device: &OwnedFd, gate: Arc<Gate>) -> io::Result<Self> {
        Ok(Self { device: device.try_clone()?, helpers: HelperPool::new(device.try_clone()?, write_each), gate })
    }

    /// Returns once the kernel has dropped all that is `stale`.
    pub fn invalidate(&self, stale: &[Stale]) {
        let mut batch = Vec::new();
        for stale in stale {
            let message = match stale {
                Stale::Entry(dir, name) => inval_entry(*dir, name),
                Stale::Dir(id) | Stale::Bytes(id) => inval_inode(self.gate.number_of(*id), 0),
            };
            if batch.len() + message.len() > HelperPool::LONGEST_REQUEST {
                self.send(&std::mem::take(&mut batch));
            }
            batch.extend(message);
        }
        self.send(&batch);
    }

    /// Makes the kernel request a node's attributes again. This touches no page, so it never blocks.
    pub fn expire_attr(&self, id: Id) {
        let _ = rustix::io::write(&self.device, &inval_inode(self.gate.number_of(id), -1));
    }

    fn send(&self, batch: &[u8]) {
        if !batch.is_empty() {
            let _ = self.helpers.call(batch);
        }
    }
}

fn inval_entry(dir: Id, name: &[u8]) -> Vec<u8> {
    let (length, flags) = (name.len() as u32, 0u32);
    message(FUSE_NOTIFY_INVAL_ENTRY, &[&dir.to_ne_bytes(), &length.to_ne_bytes(), &flags.to_ne_bytes(), name, b"\0"])
}

/// Drops the attributes, and the pages from `offset` on unless that is negative.
fn inval_inode(id: Id, offset: i64) -> Vec<u8> {
    let to_the_end = 0i64;
    message(FUSE_NOTIFY_INVAL_INODE, &[&id.to_ne_bytes(), &offset.to_ne_bytes(), &to_the_end.to_ne_bytes()])
}

fn message(code: i32, fields: &[&[u8]]) -> Vec<u8> {
    let body = fields.concat();
    // A notification is a reply to request 0, with its code in the place of the error.
    let (length, request) = ((HEADER + body.len()) as u32, 0u64);
    [&length.to_ne_bytes()[..], &code.to_ne_bytes(), &request.to_ne_bytes(), &body].concat()
}

/// The kernel takes one message for each write. Each begins with its length.
fn write_each(device: BorrowedFd<'_>, mut batch: &[u8]) -> HelperResult {
    while let Some(&length) = batch.first_chunk()
        && let Some((message, rest)) = batch.split_at_checked(HEADER.max(u32::from_ne_bytes(length) as usize))
    {
        // The kernel answers with an error where it had nothing cached.
        let _ = rustix::io::write(device, message);
        batch = rest;
    }
    Ok(None)
}
