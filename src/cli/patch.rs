//! Prints a patch, for `diff` and for the prompt of `--on-success ask`.

use std::io::{self, BufWriter, IsTerminal, Write};

use anstyle::Style;
use overlay_run::FileDiff;

use super::output::{self, BOLD, CYAN, Failure, GREEN, RED, escape};

/// Prints the patch: exactly for a program, and made safe and coloured for a terminal.
pub fn show(files: impl Iterator<Item = overlay_run::Result<FileDiff>>) -> Result<i32, Failure> {
    write(&mut io::stdout().lock(), files)
}

/// As [`show`], to what leads to stdout.
pub fn write(out: &mut dyn Write, files: impl Iterator<Item = overlay_run::Result<FileDiff>>) -> Result<i32, Failure> {
    let coloured = anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never;
    let for_a_person = coloured || io::stdout().is_terminal();
    let mut out = BufWriter::new(out);
    for file in files {
        let file = file?;
        warn_of_damage(&file);
        let patch = file.patch;
        if patch.is_empty() {
            continue;
        }
        let patch = if for_a_person { readable(&patch, coloured).into_bytes() } else { patch };
        if let Err(error) = out.write_all(&patch) {
            return output::printed(Err(error));
        }
    }
    output::printed(out.flush())
}

/// Names a damaged file on stderr, where the warning cannot become part of a patch.
pub fn warn_of_damage(file: &FileDiff) {
    if let Some(damage) = file.damage {
        output::say(&output::headline(&format!("{} is damaged, since {damage}.", file.path.display())));
    }
}

/// The patch with its control characters spelled out.
pub fn readable(patch: &[u8], coloured: bool) -> String {
    let (mut text, mut in_header, mut in_binary) = (String::new(), true, false);
    for line in patch.strip_suffix(b"\n").unwrap_or(patch).split(|&byte| byte == b'\n') {
        if line.starts_with(b"diff --git ") {
            (in_header, in_binary) = (true, false);
        }
        in_header &= !line.starts_with(b"@@");
        let style = match line.first() {
            _ if in_binary => continue,
            _ if !coloured => Style::new(),
            _ if in_header => BOLD,
            Some(b'@') => CYAN,
            Some(b'+') => GREEN,
            Some(b'-') => RED,
            _ => Style::new(),
        };
        in_binary = in_header && line == b"GIT binary patch";
        let cells: Vec<_> = line.split(|&byte| byte == b'\t').map(escape).collect();
        text += &format!("{style}{}{style:#}\n", cells.join("\t"));
    }
    text
}
