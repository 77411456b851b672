//! Words a list of paths as one line of a report.

/// How many items one line names.
const NAMED: usize = 10;

/// `title: one, two and 3 more`, or `None` if there are no items.
pub fn sentence(title: &str, items: impl Iterator<Item = String>) -> Option<String> {
    let mut items: Vec<_> = items.collect();
    let more = items.len().checked_sub(NAMED).filter(|&more| more > 0).map(|more| format!(" and {more} more"));
    items.truncate(NAMED);
    (!items.is_empty()).then(|| format!("{title}: {}{}", items.join(", "), more.unwrap_or_default()))
}
