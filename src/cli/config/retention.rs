//! The retention that the config sets. Its keys are options of `gc`, but every command that ends an attempt prunes.

use overlay_run::Retention;

use super::setting::Setting;
use crate::cli::values;

/// The values were checked when their file was read. A tree's file cannot have these keys.
pub fn of(settings: &[Setting]) -> Retention {
    let text = |key| settings.iter().rfind(|setting| setting.key == key)?.values().first()?.to_str();
    let duration = |key| values::duration(text(key)?).ok();
    let size = |key| values::size(text(key)?).ok();
    let mut retention = Retention::default();
    retention.count = text("count").and_then(|count| count.parse().ok()).unwrap_or(retention.count);
    retention.age = duration("age").unwrap_or(retention.age);
    retention.size = size("size").unwrap_or(retention.size);
    retention.trash_age = duration("trash-age").unwrap_or(retention.trash_age);
    retention.trash_size = size("trash-size").unwrap_or(retention.trash_size);
    retention
}
