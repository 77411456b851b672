//! What a sandboxed attempt may reach.

mod cautions;
mod environment;
mod options;
mod places;
mod reserved;
mod secrets;
mod views;

pub use self::options::Sandbox;
pub use self::places::Survey;
pub use self::views::Views;
