//! What the mounts hold of their sockets.

use std::io::PipeWriter;
use std::path::PathBuf;
use std::thread::JoinHandle;

use tempfile::TempDir;

/// The socket through which steps reach their own attempt.
pub(super) struct StepSocket {
    pub path: PathBuf,
    /// Holds it if the attempt's folder is inside a root, where steps cannot see it.
    pub _spare: Option<TempDir>,
}

/// Dropping it stops it.
pub(super) struct SocketThread {
    pub stop: PipeWriter,
    pub thread: Option<JoinHandle<()>>,
}

impl Drop for SocketThread {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread forked still shares the descriptor.
        let _ = rustix::io::write(&self.stop, b"!");
        self.thread.take().map(JoinHandle::join);
    }
}
