//! Stores the bytes that an attempt writes, in memory or in files, within the attempt's limits.

pub(super) mod bases;
pub(super) mod contents;
pub(super) mod faults;
pub(super) mod quota;
pub(super) mod write_behind;
