//! Describes what the kernel must drop from its caches after an external edit or a return to a savepoint.

use super::node::{Id, Name};

/// Something that a cache above the layer must drop.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Stale {
    Entry(Id, Name),
    /// A directory's attributes and listing.
    Dir(Id),
    /// What was read of a file, which still has its version.
    Bytes(Id),
}
