//! Commits of change sets that are worked out from a plain directory, with faults injected through the disk.

mod conflicts;
mod crashes;
mod damage;
mod displaced;
mod filesystems;
mod fixture;
mod model;
#[expect(dead_code, reason = "shared with the integration tests, which use the rest")]
#[allow(clippy::duplicate_mod)]
#[path = "../../../tests/it/support/needs.rs"]
mod needs;
mod records;
mod script;
mod threads;
