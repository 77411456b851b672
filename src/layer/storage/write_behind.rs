//! Writes small files to disk in the background while a step creates many of them.
//!
//! Small files are kept in memory so that the step does not wait for the disk. But each must be on disk before it can
//! be committed. A low-priority thread writes them during the step, using spare processor time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::contents::Contents;
use crate::layer::node::{Body, Id};
use crate::layer::node_table::NodeTable;

/// The thread starts when this many files are queued. Fewer are quick enough to write at commit.
const MIN_FILES: usize = 64;
/// A file waits this long, since it may be unfinished or short-lived.
const DELAY: Duration = Duration::from_millis(20);
/// The thread counts as keeping up while it is no further behind than this.
const MAX_LAG: Duration = Duration::from_millis(50);
/// Added to the thread's nice value. It is not the maximum, because a step may have to wait for a lock that the thread
/// holds.
const NICE: i32 = 10;

/// The queue of files to write out, and the thread that writes them.
pub struct WriteBehind {
    table: Arc<NodeTable>,
    contents: Arc<Contents>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Set while a step runs.
    is_running: bool,
    queue: VecDeque<(Id, Instant)>,
    thread: Option<JoinHandle<()>>,
}

/// Keeps write-behind running until it is dropped.
#[must_use]
pub struct WriteBehindGuard(Arc<WriteBehind>);

impl WriteBehind {
    pub fn new(table: Arc<NodeTable>, contents: Arc<Contents>) -> Self {
        Self { table, contents, state: Mutex::default(), changed: Condvar::new() }
    }

    pub fn start(self: &Arc<Self>) -> WriteBehindGuard {
        self.state.lock().is_running = true;
        WriteBehindGuard(self.clone())
    }

    /// Queues the file `id`, which a step has begun to write.
    pub fn enqueue(self: &Arc<Self>, id: Id) {
        let mut state = self.state.lock();
        if !state.is_running {
            return;
        }
        state.queue.push_back((id, Instant::now() + DELAY));
        if state.queue.len() == MIN_FILES && state.thread.is_none() {
            let writer = self.clone();
            state.thread = std::thread::Builder::new().name("write-behind".into()).spawn(move || writer.run()).ok();
        } else if state.queue.len() == 1 {
            self.changed.notify_one();
        }
    }

    fn run(&self) {
        // On Linux, `nice` affects only the calling thread.
        let _ = rustix::process::nice(NICE);
        let mut state = self.state.lock();
        while state.is_running {
            match state.queue.front().copied() {
                None => self.changed.wait(&mut state),
                // Waking for a batch costs less than waking for each.
                Some((_, due)) if Instant::now() < due => _ = self.changed.wait_until(&mut state, due + DELAY / 4),
                Some((id, due)) => {
                    state.queue.pop_front();
                    *self.contents.placement.homes_until.lock() = Some(due + MAX_LAG);
                    MutexGuard::unlocked(&mut state, || self.write_out(id));
                }
            }
        }
    }

    /// Moves one file from memory to disk, holding no lock during the write. If a flush has stored it already, it is
    /// not written again. If the write fails, or the file changes meanwhile, the bytes stay in memory.
    fn write_out(&self, id: Id) -> Option<()> {
        let node = self.table.get(id).ok()?;
        let (version, (dir, name)) = {
            let state = node.state.read();
            let Body::File(blob) = state.body() else { return None };
            let link = state.own.as_ref()?.links.first()?.clone();
            (blob.is_in_memory().then(|| blob.seal())?, link)
        };
        // Only edits of existing files are flushed early. A flushed file is slow to remove, and most new files are
        // temporary build output.
        let is_edit = self.table.get(dir).ok()?.state.read().entries().ok()?.own.get(&name)?.hides_tree_entry;
        version.store(Some(is_edit)).ok()?;
        let mut state = node.state.write();
        let Body::File(blob) = &mut state.own.as_mut()?.body else { return None };
        Arc::get_mut(blob)?.leave_memory(&version);
        Some(())
    }
}

impl WriteBehindGuard {
    /// Tells the thread to end after its current file, and does not wait for that.
    pub fn stop(&self) {
        self.0.state.lock().is_running = false;
        self.0.changed.notify_all();
    }
}

impl Drop for WriteBehindGuard {
    fn drop(&mut self) {
        self.stop();
        let State { thread, .. } = std::mem::take(&mut *self.0.state.lock());
        thread.into_iter().for_each(|thread| _ = thread.join());
        // The rest goes to the pack, which is quicker. Only a commit needs a file for each.
        *self.0.contents.placement.homes_until.lock() = None;
    }
}
