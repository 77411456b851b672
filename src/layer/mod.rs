//! The copy-on-write view of one root directory, as an attempt sees it. It knows nothing of FUSE or git, and it never
//! writes to the root.
//!
//! Names and metadata are kept in memory. File contents are kept in [`Contents`]. These terms are used throughout:
//!
//! The *tree* is the real directory beneath the layer. An *external edit* is a change that another program makes to it.
//!
//! A *seen* node is a cached view of an entry of the tree. It is dropped when the caller forgets it, or when the entry
//! changes in the tree.
//!
//! An *owned* node is one that the attempt has created or changed. The first change *takes over* a seen node and every
//! directory above it. A change set is built from the owned nodes alone.
//!
//! A node's *base* is the version in the tree that the attempt started from. The commit checks it for conflicts.
//!
//! An *epoch* is a counter that increases at every step and savepoint.
//!
//! Locks are taken in this order: change tracker, dirty set, directory, entry. Only changes lock the tracker, so lookups and reads
//! share no lock. The caller must check permissions. It must not change a directory during a lookup in that directory.

mod acl;
mod attribution;
mod change_set;
mod change_tracker;
mod clock;
mod damage;
mod dirty;
mod node;
mod node_cache;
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
pub use self::change_set::flush::Logged;
pub use self::node::{Attr, Id, ROOT};
pub use self::node_cache::carry_over::SavedLayer;
pub use self::ops::metadata::{NewMeta, XattrMode};
pub use self::ops::names::{NewNode, RenameMode};
pub use self::savepoint::restore::Mark;
pub use self::stale::Stale;
pub use self::state::{Layer, Options};
pub use self::storage::contents::Contents;
pub use self::storage::quota::Limits;
pub use self::storage::write_behind::WriteBehindGuard;
