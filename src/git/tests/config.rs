//! The config reader against `git config --list -z`, on generated text.

use std::collections::BTreeMap;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::TestRunner;

use super::{Folder, hermetic, needs, seeded};
use crate::git::gitdir::config::Config;

/// What the text means, as `git config --list -z` prints it. `None` if it is refused.
fn listing(text: &[u8]) -> Option<Vec<u8>> {
    let config = Config::parse(text.to_vec())?;
    let mut values: BTreeMap<_, _> = config.values.iter().map(|(key, values)| (key, values.iter())).collect();
    let entries = config.order().flat_map(|key| {
        let section = match &key.subsection {
            Some(subsection) => [key.section.as_bytes(), b".", subsection, b"."].concat(),
            None if key.section.is_empty() => Vec::new(),
            None => [key.section.as_bytes(), b"."].concat(),
        };
        let value = values.get_mut(key).unwrap().next().unwrap().as_ref().map(|value| [b"\n", &value[..]].concat());
        [&section[..], key.name.as_bytes(), &value.unwrap_or_default(), b"\0"].concat()
    });
    Some(entries.collect())
}

#[track_caller]
fn assert_read_as_git_does(folder: &Folder, text: &[u8]) {
    std::fs::write(folder.path.join("config"), text).unwrap();
    let by_git = folder.git(&["config", "--file", "config", "--list", "-z"], b"");
    let shown = |listing: Option<Vec<u8>>| listing.map(|bytes| bytes.escape_ascii().to_string());
    assert_eq!(shown(listing(text)), shown(by_git), "{}", text.escape_ascii());
}

/// Text that git accepts.
fn well_formed() -> impl Strategy<Value = Vec<u8>> {
    let header = r#"\[[aAb][a1.-]{0,2}([ \t]{1,2}"([aA. #\]]|\\["\\t]){0,3}")?\]"#;
    let value = r#"([aA= \t\r\x0b\xff]|\\[ntb"\\]|\\\r?\n|"([a #;\t]|\\[n"]|\\\n){0,3}"){0,6}"#;
    let comment = r#"([#;][a "\\\[]{0,3})?"#;
    let entry = format!(r"[aAb][a1-]?[ \t]?(={value}{comment})?");
    let line = format!(r"[ \t]?({header}{comment}|{header} ?{entry}|{entry}|{entry}|{comment})");
    proptest::string::bytes_regex(&format!(r"(?-u)(\xef\xbb\xbf)?({line}\r?\n){{0,5}}{line}")).unwrap()
}

/// The same with a few bytes added or removed, so that git refuses much of it. No NUL is added: git cuts a value short
/// there, and the reader refuses the file.
fn damaged() -> impl Strategy<Value = Vec<u8>> {
    let byte = proptest::option::weighted(0.7, select(&b"[]\"\\=.#_1 \r\n\x0c\xef"[..]));
    (well_formed(), vec((any::<Index>(), byte), 1..3)).prop_map(|(mut text, edits)| {
        for (place, byte) in edits {
            match byte {
                Some(byte) => text.insert(place.index(text.len() + 1), byte),
                None if text.is_empty() => {}
                None => _ = text.remove(place.index(text.len())),
            }
        }
        text
    })
}

fn compare(texts: impl Strategy<Value = Vec<u8>>) {
    if needs::newer_git(hermetic::is_at_least(2, 45), "git 2.45, which keeps the tabs within a value") {
        let folder = Folder::with("");
        let result = TestRunner::new(seeded(400)).run(&texts, |text| {
            assert_read_as_git_does(&folder, &text);
            Ok(())
        });
        result.unwrap();
    }
}

#[test]
fn well_formed_text_has_the_keys_and_values_that_git_lists() {
    compare(well_formed());
}

#[test]
fn damaged_text_is_refused_or_read_as_git_does() {
    compare(damaged());
}

#[test]
fn nearly_valid_headers_and_keys_are_refused_or_read_as_git_does() {
    let folder = Folder::with("");
    for text in ["[]\na", "[ \"b\"]\na", "[.]a", "[a\"b\"]\nc", "[a\r\"b\"]c", "[a ]b", "[a]b\r=1", "[a]b\r", "[a]b #"]
    {
        assert_read_as_git_does(&folder, text.as_bytes());
    }
}
