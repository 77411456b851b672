//! A bounded cache of open files.

use std::fs::File;
use std::hash::BuildHasher;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::change::content::ranges::FileId;
use crate::sys::stat::Time;

/// How many descriptors stay open.
const SLOTS: usize = 24;

/// What a cached descriptor refers to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum FileKey {
    Readable(FileId),
    Writable(FileId),
    Tree { mount: u64, ino: u64, ctime: Time },
}

type Slot = Mutex<Option<(FileKey, Arc<File>)>>;

#[derive(Default)]
pub struct Descriptors([Slot; SLOTS]);

impl Descriptors {
    pub fn get(&self, key: FileKey) -> Option<Arc<File>> {
        self.slot(key).lock().as_ref().filter(|(cached, _)| *cached == key).map(|(_, file)| file.clone())
    }

    /// Returns the cached descriptor for `key`. On a miss it calls `open`, and the result evicts whatever was in its
    /// slot.
    pub fn get_or_open(&self, key: FileKey, open: impl FnOnce() -> io::Result<File>) -> io::Result<Arc<File>> {
        if let Some(file) = self.get(key) {
            return Ok(file);
        }
        let file = Arc::new(open()?);
        *self.slot(key).lock() = Some((key, file.clone()));
        Ok(file)
    }

    pub fn close(&self, key: FileKey) {
        self.slot(key).lock().take_if(|(cached, _)| *cached == key);
    }

    fn slot(&self, key: FileKey) -> &Slot {
        &self.0[foldhash::fast::FixedState::default().hash_one(key) as usize % SLOTS]
    }
}
