//! The guide's commands print what it shows.

use crate::support::each_user;
use crate::support::manual::{blocks, follow};

const GUIDE: &str = include_str!("../../docs/guide.md");

/// The guide's session as it appears: each command after its prompt, then its output.
fn transcript() -> String {
    blocks(GUIDE, "console").concat()
}

/// A script that types the commands of `transcript` into one shell, and prints the transcript that results.
fn replay(transcript: &str) -> String {
    let mut script = String::from("set +e; exec 2>&1\n");
    let mut lines = transcript.lines();
    while let Some(line) = lines.next() {
        let Some(mut command) = line.strip_prefix("$ ").map(str::to_owned) else { continue };
        while command.ends_with('\\') {
            command = format!("{command}\n{}", lines.next().unwrap());
        }
        script += &format!("last=$?; cat <<'END'\n$ {command}\nEND\n(exit $last)\n{command}\n");
    }
    script
}

/// The words of each line, less what differs between runs: git's ids, sizes, ages, and the name of the writing process,
/// which is best effort.
fn steady_part(transcript: &str) -> Vec<String> {
    let is_id =
        |word: &str| word.len() >= 7 && word.chars().all(|letter| letter.is_ascii_hexdigit() || ".,".contains(letter));
    let steady = |line: &str| {
        let mut words: Vec<_> = line.split_whitespace().filter(|word| !is_id(word)).collect();
        if let Some(unit) = words.iter().position(|word| ["B", "KiB"].contains(word)) {
            words.drain(unit - 1..=unit);
            let counted = words.iter().rposition(|word| word.starts_with("change") || word.starts_with("run")).unwrap();
            let age = words.iter().position(|word| ["now", "ago"].contains(word)).unwrap();
            words.drain(age - 1..counted - 1);
        }
        words.pop_if(|word| line.starts_with("  ") && word.starts_with('('));
        words.join(" ")
    };
    transcript.lines().map(steady).collect()
}

#[test]
fn the_guide_prints_what_it_shows() {
    each_user(|scratch| {
        let seen = follow(scratch, &replay(&transcript())).succeeds().stdout;
        let (found, shown) = (steady_part(&seen), steady_part(&transcript()));
        for (found, shown) in found.iter().zip(&shown) {
            assert_eq!(found, shown, "the whole session:\n{seen}");
        }
        assert_eq!(found.len(), shown.len(), "{seen}");
    });
}
