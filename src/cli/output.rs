//! Prints messages and results. Messages go to stderr, and text that a builder chose is escaped so that it cannot
//! control the terminal.

use std::fmt::Write as _;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anstyle::{AnsiColor, Style};
use overlay_run::ErrorKind;

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const RED: Style = AnsiColor::Red.on_default();
pub const GREEN: Style = AnsiColor::Green.on_default();
pub const YELLOW: Style = AnsiColor::Yellow.on_default();
pub const CYAN: Style = AnsiColor::Cyan.on_default();

/// Why a verb stopped.
#[derive(Debug)]
pub struct Failure {
    message: String,
    hint: Option<String>,
    kind: ErrorKind,
    conflicts: Vec<PathBuf>,
    signal: Option<i32>,
}

impl Failure {
    pub fn new(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            hint: Some(hint.into()),
            kind: ErrorKind::Failed,
            conflicts: Vec::new(),
            signal: None,
        }
    }

    pub fn usage(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Usage, ..Self::new(message, hint) }
    }

    /// Shows the conflicts relative to `tree`.
    pub fn within(self, tree: &Path) -> Self {
        let conflicts = self.conflicts.iter().map(|path| path.strip_prefix(tree).unwrap_or(path).into()).collect();
        Self { conflicts, ..self }
    }

    /// Prints the error, and returns the exit status.
    pub fn announce(self) -> i32 {
        say(&format!(
            "{}{}{}",
            headline(&self.message),
            conflict_lines(&self.conflicts),
            hint_line(self.hint.as_deref())
        ));
        self.signal.map_or(self.kind.exit_code(), |signal| 128 + signal)
    }
}

impl From<overlay_run::Error> for Failure {
    fn from(error: overlay_run::Error) -> Self {
        let (hint, conflicts) = (error.hint().map(str::to_owned), error.conflicts().to_vec());
        Self { message: error.to_string(), hint, kind: error.kind(), conflicts, signal: error.signal() }
    }
}

/// Writes to stderr, in colour where that is wanted. A failed write is ignored.
pub fn say(text: &str) {
    let _ = anstream::stderr().write_all(text.as_bytes());
}

/// Writes a verb's result to stdout, in colour where that is wanted, and returns the exit status.
pub fn print(text: &str) -> Result<i32, Failure> {
    printed(anstream::stdout().write_all(text.as_bytes()))
}

pub fn print_json(value: &impl serde::Serialize) -> Result<i32, Failure> {
    printed(write_json(std::io::stdout().lock(), value))
}

pub fn write_json(out: impl Write, value: &impl serde::Serialize) -> std::io::Result<()> {
    let mut out = std::io::BufWriter::new(out);
    serde_json::to_writer_pretty(&mut out, value)?;
    out.write_all(b"\n")?;
    out.flush()
}

/// The exit status after writing to stdout. A closed pipe, as from `head`, is not an error.
pub fn printed(written: std::io::Result<()>) -> Result<i32, Failure> {
    match written {
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Failure::new(format!("cannot write to stdout: {cause}"), "send the output somewhere else"))
        }
        _ => Ok(0),
    }
}

pub fn headline(message: &str) -> String {
    format!("{BOLD}overlay-run:{BOLD:#} {}\n", escape(message.as_bytes()))
}

pub fn hint_line(hint: Option<&str>) -> String {
    let lines = hint.into_iter().flat_map(str::lines);
    lines.map(|line| format!("{CYAN}hint:{CYAN:#} {}\n", escape(line.as_bytes()))).collect()
}

pub fn conflict_lines(paths: &[PathBuf]) -> String {
    paths.iter().map(|conflict| format!("  {RED}conflict:{RED:#} {}\n", path(conflict))).collect()
}

pub fn path(path: &Path) -> String {
    escape(path.as_os_str().as_bytes())
}

/// Spells out control characters, characters that reorder text, and bytes that are not UTF-8.
pub fn escape(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for letter in chunk.valid().chars() {
            match letter {
                '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => text.extend(letter.escape_unicode()),
                _ if letter.is_control() => text.extend(letter.escape_default()),
                _ => text.push(letter),
            }
        }
        let _ = write!(text, "{}", chunk.invalid().escape_ascii());
    }
    text
}

/// `1 file`, `2 files`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Lines up rows of cells, each with its style, in columns.
pub fn table(indent: &str, rows: &[Vec<(Style, String)>]) -> String {
    const WIDEST: usize = 48;
    let width = |cell: &(Style, String)| cell.1.chars().count();
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    let widest = |column| rows.iter().filter_map(|row| row.get(column)).map(width).filter(|&one| one <= WIDEST).max();
    let widths: Vec<_> = (0..columns).map(|column| widest(column).unwrap_or(0)).collect();
    let mut text = String::new();
    for row in rows {
        let mut gap = indent.to_owned();
        for (cell @ (style, words), column) in row.iter().zip(&widths) {
            if !words.is_empty() {
                let _ = write!(text, "{}{style}{words}{style:#}", std::mem::take(&mut gap));
            }
            gap += &" ".repeat(column.saturating_sub(width(cell)) + 2);
        }
        text.push('\n');
    }
    text
}
