//! Opens the sockets of a mounted attempt, and serves them during an ordinary run.

use std::fs::Permissions;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::checkpointer::Checkpointer;
use super::socket_handles::{SocketThread, StepSocket};
use super::{Mounted, Mounts};
use crate::socket::{Access, Event, Listener};
use crate::sys::dir::Dir;
use crate::sys::threads::spawn;

/// The name of the socket that takes only checkpoints.
const CHANNEL: &str = "checkpoint.socket";

impl Mounted {
    /// Listens at `name` in the attempt's `folder`, and also where steps can reach it if they cannot reach that.
    pub fn listen(&mut self, folder: &Path, name: &'static str) -> io::Result<Listener> {
        let mut listener = Listener::new();
        listener.listen(Dir::open(folder)?.as_fd(), name, Access::Full)?;
        let in_sandbox =
            if let Some(Mounts::InPlace(namespace)) = &self.mounts { namespace.shared_dir() } else { None };
        self.step_socket = Some(if let Some((dir, path)) = in_sandbox {
            listener.listen(dir, CHANNEL, Access::Checkpoints)?;
            StepSocket { path: path.join(CHANNEL), _spare: None }
        } else if self.layers.iter().any(|layer| folder.starts_with(layer.root().path())) {
            let private = Permissions::from_mode(0o700);
            let spare = tempfile::Builder::new().prefix("overlay-run-").permissions(private).tempdir()?;
            listener.listen(Dir::open(spare.path())?.as_fd(), CHANNEL, Access::Checkpoints)?;
            StepSocket { path: spare.path().join(CHANNEL), _spare: Some(spare) }
        } else {
            StepSocket { path: folder.join(name), _spare: None }
        });
        Ok(listener)
    }

    /// Answers `listener` on another thread, until the mounts end.
    pub fn serve_in_background(&mut self, mut listener: Listener, checkpointer: Checkpointer) -> io::Result<()> {
        let (stopped, stop) = io::pipe()?;
        let serve = move || {
            loop {
                match listener.next(&[stopped.as_fd()]) {
                    Event::Request(client, request) => {
                        listener.reply(client, &checkpointer.answer(request).into(), &[])
                    }
                    Event::Left(_) => {}
                    Event::Woken => return,
                }
            }
        };
        let thread = Some(spawn("socket", serve)?);
        self.socket_thread = Some(SocketThread { stop, thread });
        Ok(())
    }
}
