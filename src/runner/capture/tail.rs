//! Turns the end of a step's output into text that is bounded, and safe to print.

const MOST_BYTES: usize = 8 << 10;
const MOST_LINES: usize = 100;

/// The last lines of `output`. Of a line that was redrawn after a carriage return, only the last state is kept. Other
/// control characters, characters that reorder text, and bytes that are not UTF-8 are spelled out.
pub fn printable(output: &[u8]) -> String {
    let lines = output.trim_ascii_end().rsplit(|&byte| byte == b'\n').take(MOST_LINES);
    let (mut kept, mut room) = (Vec::new(), MOST_BYTES + 1);
    for line in lines {
        let line = line.rsplit(|&byte| byte == b'\r').find(|state| !state.is_empty()).unwrap_or_default();
        let text = escape(&line[line.len().saturating_sub(room)..]);
        let Some(for_text) = room.checked_sub(1) else { break };
        let start = text.ceil_char_boundary(text.len().saturating_sub(for_text));
        room = if start > 0 { 0 } else { for_text - text.len() };
        kept.push(text[start..].to_owned());
    }
    kept.reverse();
    kept.join("\n")
}

fn escape(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for letter in chunk.valid().chars() {
            match letter {
                '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => text.extend(letter.escape_unicode()),
                _ if letter.is_control() && letter != '\t' => text.extend(letter.escape_default()),
                _ => text.push(letter),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out_and_a_redrawn_line_keeps_its_last_state() {
        let output = b"a\tb\x07\x1b\xff\r\n10%\r99%\r\n\xc2\x9b\xe2\x80\xae\n\n";
        assert_eq!(printable(output), "a\tb\\u{7}\\u{1b}\\xff\n99%\n\\u{9b}\\u{202e}");
    }

    #[test]
    fn only_the_end_is_kept_of_many_lines_or_of_a_long_one() {
        let numbers: String = (1..=5000).map(|number| format!("{number}\n")).collect();
        assert_eq!(printable(numbers.as_bytes()), numbers[numbers.len() - 500..].trim_end());
        for filler in
            ["x", "é", "\0", "a line that is quite long ".repeat(9).as_str(), &format!("{}\n", "y".repeat(99))]
        {
            let text = printable(format!("{}end\n", filler.repeat(20_000)).as_bytes());
            assert!((MOST_BYTES - 4..=MOST_BYTES).contains(&text.len()) && text.ends_with("end"), "{filler:?}");
        }
    }
}
