//! Describes what the kernel must drop from its caches after an external edit or a return to a savepoint.

use super::node::{Id, Name};

/// Something that is out of date in a cache above the layer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Stale {
    Entry(Id, Name),
    /// A directory's attributes and listing.
    Dir(Id),
    /// The cached pages of a file. The node itself is still valid.
    Bytes(Id),
}
