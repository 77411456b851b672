//! Carries a layer's seen nodes over to the next layer of the same root, for a mount that outlives its attempt.
//!
//! The kernel goes on using the node ids that it was given, so the next layer must know them. Nothing that the attempt
//! made or changed is carried over: the kernel must forget those nodes first.

pub(super) mod cached_reads;
pub(super) mod carry_over;
pub(super) mod file;
