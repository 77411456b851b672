//! The values of options, as people write and read them.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// A number of seconds, or a duration with units.
pub fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let parsed = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    parsed.filter(|limit| !limit.is_zero()).ok_or_else(|| "give a time above zero, such as 90, 90s, 5m or 1h".into())
}

/// A command for `sh -c`. An empty one, as from an unset variable, would pass without checking anything.
pub fn command(text: &str) -> Result<String, String> {
    if text.trim().is_empty() { Err("the command is empty".into()) } else { Ok(text.into()) }
}

/// A git commit's message.
pub fn message(text: &str) -> Result<String, String> {
    if text.trim().is_empty() { Err("git takes no empty message".into()) } else { Ok(text.into()) }
}

/// A number of bytes, with an optional unit. Every unit is a power of 1,024.
pub fn size(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(|letter: char| letter.is_ascii_alphabetic()).unwrap_or(text.len()));
    let is_unit =
        |name: &&str| [&name[..1], &name.replace('i', ""), name].iter().any(|form| form.eq_ignore_ascii_case(unit));
    let power = if unit.is_empty() { Some(0) } else { UNITS.iter().position(is_unit) };
    let bytes = power.zip(number.trim().parse::<f64>().ok()).map(|(power, number)| number * 1024f64.powi(power as i32));
    let bytes = bytes.filter(|bytes| (0.0..u64::MAX as f64).contains(bytes));
    bytes.map(|bytes| bytes as u64).ok_or_else(|| "give a size such as 4096, 500M or 2GiB".into())
}

/// `12 B`, `1.5 MiB`.
pub fn bytes(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
    let number = format!("{:.1}", bytes as f64 / 1024f64.powi(power as i32));
    format!("{} {}", number.trim_end_matches(".0"), UNITS[power])
}

/// `3 hours ago`.
pub fn age(since: SystemTime) -> String {
    let seconds = since.elapsed().unwrap_or_default().as_secs() as usize;
    let unit = [(86_400, "day"), (3600, "hour"), (60, "minute")].into_iter().find(|(length, _)| seconds >= *length);
    unit.map_or("just now".into(), |(length, unit)| super::output::count(seconds / length, unit) + " ago")
}

/// A step's command on one short line. For `sh -c`, it is the script.
pub fn command_line(words: &[String]) -> String {
    const WIDEST: usize = 60;
    let line = match words {
        [shell, flag, script] if shell == "sh" && flag == "-c" => script.trim().to_owned(),
        words => words.join(" "),
    };
    let start: String = line.chars().take_while(|&letter| letter != '\n').take(WIDEST).collect();
    super::output::escape(start.as_bytes()) + if start.len() < line.len() { "…" } else { "" }
}

/// Exit statuses with commas between them.
pub fn statuses(text: &str) -> Result<BTreeSet<u8>, &'static str> {
    let statuses = text.split(',').map(|status| status.trim().parse());
    statuses.collect::<Result<_, _>>().or(Err("give numbers from 0 to 255, with commas between them: 0,1"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_reads_back_as_it_is_written() {
        for (text, number) in [("0", 0), ("4096", 4096), ("1k", 1024), ("1.5 MB", 3 << 19), ("2GiB", 2 << 30)] {
            assert_eq!(size(text), Ok(number));
            assert_eq!(size(&bytes(number)), Ok(number));
        }
        for bad in ["", "-1", "nan", "inf", "1X", "M", "1e3", "99999999999T"] {
            assert!(size(bad).is_err(), "{bad}");
        }
    }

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
