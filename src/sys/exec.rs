//! `execve` from arrays built beforehand, so that a forked child need not allocate.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char};
use std::ptr;

use nix::errno::Errno;

const SHELL: &CStr = c"/bin/sh";

/// The arguments and environment of a program.
pub struct ExecArgs {
    argv: Vec<*const c_char>,
    /// The shell, a slot for the script's path, then the arguments after the first.
    script_argv: Vec<Cell<*const c_char>>,
    envp: Vec<*const c_char>,
    _strings: [Vec<CString>; 2],
}

// SAFETY: the pointers lead only into strings that the value owns, or that are static, and moving it moves none of them.
// The script's slot is set anew before each use.
unsafe impl Send for ExecArgs {}

impl ExecArgs {
    pub fn new(args: Vec<CString>, env: Vec<CString>) -> Self {
        fn pointers(strings: &[CString], skip: usize) -> impl Iterator<Item = *const c_char> {
            strings.iter().skip(skip).map(|string| string.as_ptr()).chain([ptr::null()])
        }
        Self {
            argv: pointers(&args, 0).collect(),
            script_argv: [SHELL.as_ptr(); 2].into_iter().chain(pointers(&args, 1)).map(Cell::new).collect(),
            envp: pointers(&env, 0).collect(),
            _strings: [args, env],
        }
    }

    /// Executes the program at `path`. Returns only on failure.
    pub fn exec(&self, path: &CStr) -> Errno {
        // SAFETY: both arrays end in null and point into strings that `self` owns.
        unsafe { libc::execve(path.as_ptr(), self.argv.as_ptr(), self.envp.as_ptr()) };
        Errno::last()
    }

    /// Executes `/bin/sh` on the script at `path`. Returns only on failure.
    pub fn exec_script(&self, path: &CStr) -> Errno {
        if let Some(slot) = self.script_argv.get(1) {
            slot.set(path.as_ptr());
        }
        // SAFETY: as in `exec`; the slot was just pointed at `path`, and a `Cell` has the layout of its contents.
        unsafe { libc::execve(SHELL.as_ptr(), self.script_argv.as_ptr().cast(), self.envp.as_ptr()) };
        Errno::last()
    }
}
