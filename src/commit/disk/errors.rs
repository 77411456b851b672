//! Classifies the errors of filesystem calls, and adds paths to them.

use std::{fmt, io};

use rustix::io::Errno;

use crate::change::RelPath;
use crate::sys::dir::is_absent;

/// Adds the path to an error.
pub fn at(path: &RelPath) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), PathError { path: path.clone(), source: error })
}

/// The path that [`at`] added to `error`, if the error says that nothing is there.
pub fn absent_path(error: &io::Error) -> Option<&RelPath> {
    let PathError { path, source } = error.get_ref()?.downcast_ref()?;
    is_absent(source).then_some(path)
}

#[derive(Debug)]
struct PathError {
    path: RelPath,
    source: io::Error,
}

impl fmt::Display for PathError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:?}: {}", self.path, self.source)
    }
}

impl std::error::Error for PathError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.source)
    }
}

/// Turns "nothing is there" into `None`.
pub fn present<T>(opened: io::Result<T>) -> io::Result<Option<T>> {
    match opened {
        Err(error) if is_absent(&error) => Ok(None),
        opened => opened.map(Some),
    }
}

/// Whether `error` is how a filesystem says that it lacks a call or a flag.
pub fn is_unsupported(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP))
}

/// Whether `error` is how a filesystem says that it has no symlinks, or no hard links.
pub fn lacks_links(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::PERM | Errno::NOSYS | Errno::OPNOTSUPP))
}
