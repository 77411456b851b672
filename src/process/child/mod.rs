//! What all forked children share: a channel to the host, failure reports, and calls that do not allocate.

pub mod channel;
pub mod descriptors;
pub mod failure;
pub mod namespace_fds;
pub mod privileges;
pub mod stack_string;
