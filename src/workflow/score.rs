//! Parses the number that a scorer prints.

use crate::error::{Error, Result};

/// How much of a bad line an error quotes.
const QUOTED: usize = 200;

/// The number on the last line of `stdout` that is not blank.
pub fn parse(stdout: &[u8]) -> Result<f64> {
    let text = String::from_utf8_lossy(stdout);
    let line = text.trim_end().rsplit('\n').next().unwrap_or_default().trim();
    let is_plain = line.bytes().all(|byte| byte.is_ascii_digit() || b"+-.".contains(&byte));
    line.parse().ok().filter(|score: &f64| is_plain && score.is_finite()).ok_or_else(|| {
        let message = match line {
            "" => "the scorer printed nothing on stdout".into(),
            _ => format!("the scorer's last line is not a number: {:?}", line.chars().take(QUOTED).collect::<String>()),
        };
        Error::failed(message).with_hint("have it end its stdout with a line such as 12 or -0.5, where lower is better")
    })
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn integers_and_decimals_are_taken_with_signs_spaces_and_crlf() {
        for (text, score) in [("7", 7.0), ("x\n 12 \r\n", 12.0), ("-0.5\n", -0.5), ("+3.\n\n", 3.0), ("\t.25", 0.25)] {
            assert_eq!(parse(text.as_bytes()).unwrap(), score, "{text:?}");
        }
    }

    #[test]
    fn anything_else_is_quoted() {
        for bad in ["NaN", "inf", "-infinity", "1e3", "0x10", "1,5", "3 warnings", "--1", "-", "1.2.3", "٣"] {
            let error = parse(format!("1\n{bad}\n").as_bytes()).unwrap_err().to_string();
            assert!(error.ends_with(&format!("{bad:?}")), "{error}");
        }
        assert!(parse(b" \n").is_err() && parse("9".repeat(400).as_bytes()).is_err());
    }
}
