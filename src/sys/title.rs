//! Sets a forked process's title: what `ps` shows, and what `pkill` matches.

use std::ffi::CStr;
use std::ops::Range;

use rustix::fs::{Mode, OFlags};
use rustix::io::{pwrite, read};

/// Replaces the name and, where `/proc` allows it, the command line. Nothing may read the arguments afterwards.
pub fn set(title: &CStr) {
    let _ = rustix::thread::set_name(title);
    let Some(arguments) = arguments() else { return };
    let Ok(memory) = rustix::fs::open(c"/proc/self/mem", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty()) else {
        return;
    };
    let zeros = [0; 4096];
    let write = |bytes: &[u8], at: u64, end: u64| pwrite(&memory, &bytes[..bytes.len().min((end - at) as usize)], at);
    for at in arguments.clone().step_by(zeros.len()) {
        let _ = write(&zeros, at, arguments.end);
    }
    let _ = write(title.to_bytes(), arguments.start, arguments.end - 1);
}

/// The addresses of the command line, which are fields 48 and 49 of `stat`.
fn arguments() -> Option<Range<u64>> {
    let mut buffer = [0; 2048];
    let stat = rustix::fs::open(c"/proc/self/stat", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let length = read(stat, &mut buffer).ok()?;
    // Field 2 is the name, in brackets.
    let after_name = str::from_utf8(buffer[..length].rsplit(|&byte| byte == b')').next()?).ok()?;
    let mut fields = after_name.split_whitespace().skip(48 - 3).map(|field| field.parse().ok());
    Some(fields.next()??..fields.next()??).filter(|addresses| !addresses.is_empty())
}
