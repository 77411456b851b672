//! Answers a forgotten `--` or a mistyped verb with the line to type.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use clap::CommandFactory;
use clap::error::ErrorKind;

use super::args::Args;
use super::output::{Failure, escape};

/// How similar to a verb a word must be, from 0 to 1, to count as a typo of it.
const LIKE_A_VERB: f64 = 0.6;

/// Explains a word that is neither an option nor a verb. `None` if clap's `error` is about something else.
pub fn for_stray_word(words: &[OsString], error: &clap::Error) -> Option<Failure> {
    if !is_unknown_word(error) {
        return None;
    }
    // Only clap knows which words are the values of options, so it is asked about each beginning of the line.
    let parse = |words: &[OsString]| Args::command().try_get_matches_from(words);
    let stray = (1..words.len()).find(|&last| parse(&words[..=last]).is_err_and(|error| is_unknown_word(&error)))?;
    let (before, command) = words.split_at(stray);
    let word = command[0].as_bytes();
    let follows_verb = Args::command().ignore_errors(true).try_get_matches_from(before).ok()?.subcommand().is_some();
    if word.starts_with(b"-") || follows_verb {
        return None;
    }
    let line_with = |inserted: &str, rest: &[OsString]| {
        let words = before[1..].iter().cloned().chain([inserted.into()]).chain(rest.iter().cloned());
        words.fold("overlay-run".to_owned(), |line, word| format!("{line} {}", quote(word.as_bytes())))
    };
    let as_command = format!("to run it as a command, type: {}", line_with("--", command));
    Some(match similar_verb(&String::from_utf8_lossy(word)).filter(|_| !is_program(&command[0])) {
        Some(verb) => Failure::usage(
            format!("`{}` is not a verb", escape(word)),
            format!("for the verb `{verb}`, type: {}\n{as_command}", line_with(&verb, &command[1..])),
        ),
        None => Failure::usage(format!("`{}` is not a verb, and a command must follow `--`", escape(word)), as_command),
    })
}

fn is_unknown_word(error: &clap::Error) -> bool {
    matches!(error.kind(), ErrorKind::UnknownArgument | ErrorKind::InvalidSubcommand)
}

fn similar_verb(word: &str) -> Option<String> {
    let command = Args::command();
    let verbs = command.get_subcommands().flat_map(|verb| verb.get_name_and_visible_aliases()).chain(["help"]);
    let scored = verbs.map(|verb| (strsim::normalized_damerau_levenshtein(word, verb), verb));
    let (likeness, verb) = scored.max_by(|one, other| one.0.total_cmp(&other.0))?;
    (likeness >= LIKE_A_VERB).then(|| verb.to_owned())
}

fn is_program(word: &OsString) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    word.as_bytes().contains(&b'/') || std::env::split_paths(&path).any(|dir| dir.join(Path::new(word)).is_file())
}

/// Spells `word` so that a shell reads it back unchanged.
fn quote(word: &[u8]) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"%+,-./:=@_".contains(byte);
    let text = escape(word);
    if text.as_bytes() != word {
        // Control characters are never printed as they are, so they need the `$'...'` form.
        format!("$'{}'", word.escape_ascii())
    } else if !word.is_empty() && word.iter().all(is_plain) {
        text
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}
