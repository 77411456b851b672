//! Every call that changes a log or its folder passes through [`call`], where tests inject faults.

use std::io;

/// The kinds of call that change the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Create,
    Write,
    Truncate,
    Sync,
    Link,
    Rename,
    Remove,
}

#[cfg(test)]
type Hook = Box<dyn FnMut(Call) -> io::Result<()>>;

#[cfg(test)]
thread_local! {
    /// Runs before each call of this thread. If it fails, the call is not made.
    pub static HOOK: std::cell::RefCell<Option<Hook>> = const { std::cell::RefCell::new(None) };
}

#[cfg_attr(not(test), expect(unused_variables, reason = "only tests tell the calls apart"))]
pub fn call<T, E: Into<io::Error>>(call: Call, act: impl FnOnce() -> Result<T, E>) -> io::Result<T> {
    #[cfg(test)]
    HOOK.with_borrow_mut(|hook| hook.as_mut().map_or(Ok(()), |hook| hook(call)))?;
    act().map_err(Into::into)
}
