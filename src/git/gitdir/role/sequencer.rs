//! Filters the state files of a rebase, `am`, cherry-pick or revert in progress. They can name programs that git runs
//! on `--continue`.
//!
//! Only the programs are removed. The rest must land, because a rebase without its to-do list would drop commits.

use crate::git::gitdir::config::Config;

/// The built-in merge strategies. For any other, git runs the program `git-merge-NAME`.
const STRATEGIES: [&[u8]; 6] = [b"ort", b"recursive", b"resolve", b"octopus", b"ours", b"subtree"];

/// The options of those strategies, none of which names a program.
const STRATEGY_OPTIONS: &str = "ours theirs subtree patience histogram diff-algorithm ignore-space-change \
    ignore-all-space ignore-space-at-eol ignore-cr-at-eol renormalize no-renormalize no-renames find-renames \
    rename-threshold";

/// What may land of a file.
pub enum Screened {
    All,
    /// The filtered contents, and the names of the parts that were removed.
    Part(Vec<u8>, Vec<String>),
    Nothing,
}

/// Whether the file `name`, in the directory of such an operation, has to be screened.
pub fn is_screened(name: &[u8]) -> bool {
    matches!(name, b"git-rebase-todo" | b"todo" | b"opts" | b"cmd" | b"author-script")
        || matches!(name, b"strategy" | b"strategy_opts" | b"gpg_sign_opt")
}

/// Decides what may land of the file `name`, which changes from `old` to `new`.
pub fn screen(name: &[u8], old: &[u8], new: &[u8]) -> Screened {
    let text = new.trim_ascii_end();
    let is_harmless = match name {
        _ if old == new || text.is_empty() => true,
        b"git-rebase-todo" | b"todo" => return without_added_commands(old, new),
        b"opts" => return without_added_programs(old, new).unwrap_or(Screened::Nothing),
        b"strategy" => STRATEGIES.contains(&text),
        b"strategy_opts" => text.split(u8::is_ascii_whitespace).all(is_strategy_option),
        // Anything after `-S` is passed to the signing program, and chooses the key.
        b"gpg_sign_opt" => text == b"-S",
        b"author-script" => text.split(|&byte| byte == b'\n').all(is_quoted_assignment),
        _ => false,
    };
    if is_harmless { Screened::All } else { Screened::Nothing }
}

fn without_added_commands(old: &[u8], new: &[u8]) -> Screened {
    let is_added_command = |line: &&[u8]| {
        let line = line.trim_ascii();
        matches!(line.split(|byte| !byte.is_ascii_alphabetic()).next(), Some(b"exec" | b"x"))
            && !old.split(|&byte| byte == b'\n').any(|known| known.trim_ascii() == line)
    };
    let (held, kept): (Vec<_>, Vec<_>) = new.split_inclusive(|&byte| byte == b'\n').partition(is_added_command);
    if held.is_empty() { Screened::All } else { Screened::Part(kept.concat(), vec!["exec".into()]) }
}

/// `sequencer/opts` is a config file. `None` if it cannot be parsed.
fn without_added_programs(old: &[u8], new: &[u8]) -> Option<Screened> {
    let (old, new) = (Config::parse(old.into()).unwrap_or_default(), Config::parse(new.into())?);
    let (mut kept, mut held) = (new.clone(), Vec::new());
    for (key, values) in new.values.iter().filter(|(key, values)| old.values.get(key) != Some(values)) {
        let mut given = values.iter().flatten();
        let is_harmless = match (key.section.as_str(), key.name.as_str()) {
            ("options", "strategy") => given.all(|name| STRATEGIES.contains(&&name[..])),
            ("options", "strategy-option") => given.all(|option| is_strategy_option(option)),
            ("options", "gpg-sign") => given.all(Vec::is_empty),
            (section, _) => section == "options",
        };
        if !is_harmless {
            kept = kept.with(key, old.values.get(key))?;
            held.push(key.shown());
        }
    }
    Some(if held.is_empty() { Screened::All } else { Screened::Part(kept.into_text(), held) })
}

/// Git has written these as `--ours`, as `'--ours'` and as `"ours"`.
fn is_strategy_option(word: &[u8]) -> bool {
    let word = String::from_utf8_lossy(word);
    let word = word.trim_matches(['\'', '"']).trim_start_matches('-');
    let (name, value) = word.split_once('=').unwrap_or((word, ""));
    (word.is_empty() || STRATEGY_OPTIONS.split(' ').any(|known| known == name))
        && value.chars().all(|letter| letter.is_alphanumeric() || "/._-+%".contains(letter))
}

/// Whether `line` is `GIT_AUTHOR_…='…'` and no more. Git before 2.34 could give the file to a shell.
fn is_quoted_assignment(line: &[u8]) -> bool {
    let line = String::from_utf8_lossy(line).replace(r"'\''", "_").replace(r"'\!'", "_");
    line.split_once("='").is_some_and(|(name, rest)| {
        matches!(name, "GIT_AUTHOR_NAME" | "GIT_AUTHOR_EMAIL" | "GIT_AUTHOR_DATE")
            && rest.strip_suffix('\'').is_some_and(|value| !value.contains('\''))
    })
}
