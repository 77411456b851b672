//! Takes checkpoints, compares and forks an attempt at them, and hosts a live attempt, which can return to them.

mod comparison;
pub(super) mod copies;
mod host;
mod reach;
mod take;

pub use self::comparison::Comparison;
pub use self::copies::ForkOptions;
pub(crate) use self::host::{Host, HostOptions};
pub use self::reach::StopOptions;
pub use self::take::checkpoint_from_inside;
