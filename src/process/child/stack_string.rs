//! Formatting on the stack, for forked processes, which may not allocate.

use std::ffi::CStr;
use std::fmt::Arguments;
use std::io::Write;

const CAPACITY: usize = 160;

/// A short C string, with room for a few words and numbers.
pub struct StackString([u8; CAPACITY]);

impl StackString {
    /// Text that does not fit becomes empty, which no system call mistakes for something else.
    pub fn new(text: Arguments<'_>) -> Self {
        let mut bytes = [0; CAPACITY];
        let fits = (&mut bytes[..CAPACITY - 1]).write_fmt(text).is_ok();
        Self(if fits { bytes } else { [0; CAPACITY] })
    }

    pub fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.0).unwrap_or_default()
    }
}
