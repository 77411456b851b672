//! Parsers for the values of options.

use std::time::Duration;

/// A number of seconds, or a duration with units.
pub fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let parsed = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    parsed.filter(|limit| !limit.is_zero()).ok_or_else(|| "give a time above zero, such as 90, 90s, 5m or 1h".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_is_in_seconds_unless_it_has_a_unit() {
        for (text, seconds) in [("90", 90.0), ("0.5", 0.5), ("90s", 90.0), ("5m", 300.0), ("1h 30m", 5400.0)] {
            assert_eq!(duration(text), Ok(Duration::from_secs_f64(seconds)));
        }
        for bad in ["", "0", "-1", "nan", "inf", "soon"] {
            assert!(duration(bad).is_err(), "{bad}");
        }
    }
}
