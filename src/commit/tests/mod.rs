//! Commits of change sets that are worked out from a plain directory, with faults injected through the disk.

mod conflicts;
mod crashes;
mod damage;
mod landing;
mod records;
mod script;
mod world;
