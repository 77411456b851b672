//! The copy-on-write tree: one root, as an attempt sees it. Knows nothing of FUSE or git, and never writes to the root.
//!
//! Names and metadata live in memory, contents in [`Contents`]. A node starts out *seen*: a cached view of an entry of
//! the tree, dropped when its user forgets it or the tree moves on. Its first change makes it, and every directory above
//! it, *owned*, and owned nodes are all that a change set is made of.
//!
//! Locks are taken in the order ledger, directory, entry. Only changes take the ledger, so lookups and reads share no
//! lock. The caller checks permissions, and does not overlap a change to a directory with a lookup in it.

mod acl;
mod attribution;
mod change_set;
mod change_tracker;
mod clock;
mod node;
mod node_table;
mod ops;
mod savepoint;
mod stale;
mod state;
mod storage;
#[cfg(test)]
mod tests;
mod tree;

pub use self::attribution::Process;
#[cfg(test)]
pub use self::node::ROOT;
pub use self::node::{Attr, Id};
pub use self::ops::metadata::{NewMeta, XattrMode};
pub use self::ops::names::{NewNode, RenameMode};
pub use self::savepoint::restore::Mark;
pub use self::stale::Stale;
pub use self::state::{Layer, Options};
pub use self::storage::contents::Contents;
pub use self::storage::quota::Limits;
