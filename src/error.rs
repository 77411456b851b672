//! The crate's one error type. It says what happened, and what to do next.

use std::fmt::{self, Display};
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The classes of failure that a caller may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request itself is wrong: a bad name, pattern or combination of options.
    Usage,
    /// The tree changed outside the attempt. It is untouched; see [`Error::conflicts`].
    Conflict,
    /// The command does not exist.
    CommandNotFound,
    /// The command exists but cannot be run.
    CommandNotRunnable,
    /// The attempt went past a limit on its size, its number of files or its depth.
    Limit,
    /// The changes could not be recorded as a git commit. The tree is untouched.
    GitCommit,
    /// The attempt was committed, but the push failed.
    Push,
    /// Anything else.
    Failed,
    /// A commit was refused, because it would change a path that the attempt was started to protect.
    Protected,
    /// A commit was refused, because a verifier failed on what would land.
    Rejected,
}

/// A failure. Its message includes the cause, and its hint gives the remedy.
///
/// Where a lower-level error caused it, such as an [`std::io::Error`], that is its [`source`](std::error::Error::source).
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    hint: Option<String>,
    conflicts: Vec<PathBuf>,
    signal: Option<i32>,
    /// The source is only ever read, so a panic cannot leave it half changed.
    source: Option<AssertUnwindSafe<Source>>,
}

type Source = Box<dyn std::error::Error + Send + Sync>;

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_ref()?.0.as_ref())
    }
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), hint: None, conflicts: Vec::new(), signal: None, source: None }
    }

    pub(crate) fn failed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    /// `paths` are absolute.
    pub(crate) fn conflict(message: impl Into<String>, paths: Vec<PathBuf>) -> Self {
        Self { conflicts: paths, ..Self::new(ErrorKind::Conflict, message) }
    }

    pub(crate) fn interrupted(signal: i32) -> Self {
        Self { signal: Some(signal), ..Self::failed(format!("interrupted by {}", signal_name(signal))) }
    }

    pub(crate) fn with_hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// Keeps the error that caused this one, for a message that already describes it.
    pub(crate) fn with_source(self, source: impl Into<Source>) -> Self {
        Self { source: Some(AssertUnwindSafe(source.into())), ..self }
    }

    /// Prefixes the message with the consequence of this error, as in `effect: message`.
    pub(crate) fn because(self, effect: &str) -> Self {
        Self { message: format!("{effect}: {}", self.message), ..self }
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// The class of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The signal that stopped the work, if that is the cause. The command line then exits with 128 plus its number.
    pub fn signal(&self) -> Option<i32> {
        self.signal
    }

    /// What to do next, where there is something to do.
    pub fn hint(&self) -> Option<&str> {
        self.hint.as_deref()
    }

    /// The absolute paths that conflict; empty unless the kind is [`ErrorKind::Conflict`].
    pub fn conflicts(&self) -> &[PathBuf] {
        &self.conflicts
    }
}

/// Turns a lower-level failure into an [`Error`] that says what was being done.
pub(crate) trait Context<T> {
    fn context<S: Display>(self, doing: impl FnOnce() -> S) -> Result<T>;
}

impl<T, E: Display + Into<Source>> Context<T> for std::result::Result<T, E> {
    fn context<S: Display>(self, doing: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|cause| Error::failed(format!("{}: {cause}", doing())).with_source(cause))
    }
}

/// The name of a signal for a message, such as `SIGINT`.
pub(crate) fn signal_name(signal: i32) -> String {
    nix::sys::signal::Signal::try_from(signal).map_or_else(|_| format!("signal {signal}"), |signal| signal.to_string())
}
