//! Takes a checkpoint of an attempt that is kept, running or live.

use crate::attempt::tree::Tree;
use crate::error::{Error, Result};
use crate::runner::ATTEMPT_VARIABLE;
use crate::socket::{Connection, Reply, Request, SOCKET_VARIABLE, check_label};
use crate::store::{MarkKind, Name, not_kept};

impl Tree {
    /// Records the present state of the attempt `name`, and returns its number. Runs and checkpoints share one
    /// numbering from 1. The state has every write that was closed or synced before the call.
    pub fn checkpoint(&self, name: &str, label: Option<&str>) -> Result<usize> {
        let name = Name::new(name)?;
        check_label(label)?;
        if let Some(server) = self.connect(&name)? {
            return ask(server, label);
        }
        self.recover()?;
        let attempt_lock = self.lock_settled(|| self.store.lock_kept_attempt(&name))?;
        let manifest = attempt_lock.load()?.ok_or_else(|| not_kept(&name))?;
        let marked = attempt_lock.appender().mark(MarkKind::Checkpoint(label.map(Into::into)), Vec::new())?;
        attempt_lock.take_no_number();
        attempt_lock.save(&manifest)?;
        attempt_lock.release().map(|()| marked.number)
    }
}

/// As [`Tree::checkpoint`], for a step that takes a checkpoint of its own attempt. It works in a sandbox too.
///
/// Returns `None` if this process is in no attempt, or if `name` is given and is that of another.
pub fn checkpoint_from_inside(name: Option<&str>, label: Option<&str>) -> Result<Option<usize>> {
    let own = std::env::var(ATTEMPT_VARIABLE).ok().filter(|own| name.is_none_or(|name| name == own));
    let Some(own) = own else { return Ok(None) };
    check_label(label)?;
    let server = std::env::var_os(SOCKET_VARIABLE).map(|path| Connection::open(path.as_ref(), &own)).transpose()?;
    let server = server.flatten().ok_or_else(|| {
        Error::failed(format!("cannot reach the attempt {own} from inside"))
            .with_hint(format!("pass on {SOCKET_VARIABLE} unchanged, or take the checkpoint from outside"))
    })?;
    ask(server, label).map(Some)
}

fn ask(mut server: Connection, label: Option<&str>) -> Result<usize> {
    match server.ask(&Request::Checkpoint { label: label.map(Into::into) })? {
        Reply::Number(number) => Ok(number),
        _ => Err(server.unexpected()),
    }
}
