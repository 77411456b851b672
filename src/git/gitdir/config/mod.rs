//! Parses and edits one git config file, in the syntax of git-config(1). Includes are not followed.
//!
//! An edit preserves every byte outside the entries that it changes.

pub(super) mod allowlist;
pub(super) mod damage;
mod renames;
pub(super) mod sources;

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use crate::git::layout;

/// A section, a subsection and a name. The first and the last are in lower case.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub section: String,
    pub subsection: Option<Vec<u8>>,
    pub name: String,
}

/// A key's values, in order. A key with no `=` has the value `None`, which means true.
pub type Values = Vec<Option<Vec<u8>>>;

#[derive(Clone, Default)]
pub struct Config {
    text: Vec<u8>,
    entries: Vec<(Key, Range<usize>)>,
    pub values: BTreeMap<Key, Values>,
}

impl Key {
    pub fn new(section: &str, name: &str) -> Self {
        Self { section: section.into(), subsection: None, name: name.into() }
    }

    pub fn is_include(&self) -> bool {
        matches!(self.section.as_str(), "include" | "includeif") && self.name == "path"
    }

    /// Its name for a report. A subsection can be a URL, whose credentials are left out.
    pub fn shown(&self) -> String {
        let Some(subsection) = &self.subsection else { return format!("{}.{}", self.section, self.name) };
        let subsection = String::from_utf8_lossy(subsection);
        match subsection.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?.1))) {
            Some((scheme, host)) => format!("{}.{scheme}://***@{host}.{}", self.section, self.name),
            None => format!("{}.{subsection}.{}", self.section, self.name),
        }
    }

    fn header(&self) -> Vec<u8> {
        let subsection = self.subsection.as_ref().map(|name| [b" \"", &escaped(name, false)[..], b"\""].concat());
        [b"[", self.section.as_bytes(), &subsection.unwrap_or_default(), b"]\n"].concat()
    }

    fn line(&self, value: Option<&[u8]>) -> Vec<u8> {
        let assignment = value.map(|value| {
            let needs_quotes = value.trim_ascii() != value || value.iter().any(|byte| b";#\r".contains(byte));
            let quote: &[u8] = if needs_quotes { b"\"" } else { b"" };
            [b" = ", quote, &escaped(value, true), quote].concat()
        });
        [b"\t", self.name.as_bytes(), &assignment.unwrap_or_default(), b"\n"].concat()
    }
}

fn escaped(text: &[u8], is_value: bool) -> Vec<u8> {
    let escape = |&byte: &u8| match byte {
        b'"' | b'\\' => vec![b'\\', byte],
        b'\n' if is_value => b"\\n".to_vec(),
        b'\t' if is_value => b"\\t".to_vec(),
        _ => vec![byte],
    };
    text.iter().flat_map(escape).collect()
}

impl Config {
    /// Parses `text`. Returns `None` if git would refuse it.
    pub fn parse(text: Vec<u8>) -> Option<Self> {
        let mut input = Input { text: &text, at: if text.starts_with(b"\xef\xbb\xbf") { 3 } else { 0 } };
        let (mut section, mut entries, mut values) = (Key::default(), Vec::new(), BTreeMap::<Key, Values>::new());
        while input.at < text.len() {
            let start = input.at;
            input.skip_blanks();
            match input.peek() {
                b'#' | b';' | b'\n' => while input.next() != b'\n' {},
                b'[' => section = input.header()?,
                letter if letter.is_ascii_alphabetic() => {
                    let key = Key { name: input.word(b"-"), ..section.clone() };
                    values.entry(key.clone()).or_default().push(input.assignment()?);
                    entries.push((key, start..input.at));
                }
                _ => return None,
            }
        }
        (!text.contains(&0)).then_some(Self { text, entries, values })
    }

    pub fn into_text(self) -> Vec<u8> {
        self.text
    }

    /// The key of each entry, in the order of the file.
    pub fn order(&self) -> impl Iterator<Item = &Key> {
        self.entries.iter().map(|(key, _)| key)
    }

    /// The effective value of `key`, which is the last one.
    pub fn last(&self, key: &Key) -> Option<&[u8]> {
        Some(self.values.get(key)?.last()?.as_deref().unwrap_or(b"true"))
    }

    pub fn is_true(&self, key: &Key) -> bool {
        self.last(key).is_some_and(|value| matches!(&value.to_ascii_lowercase()[..], b"true" | b"yes" | b"on" | b"1"))
    }

    /// Returns a copy with `key` set to `values`. Returns `None` if the edited text does not parse back to exactly
    /// that.
    pub fn with(&self, key: &Key, values: Option<&Values>) -> Option<Self> {
        let mut lines: Vec<u8> = values.into_iter().flatten().flat_map(|value| key.line(value.as_deref())).collect();
        let last = |wanted: &dyn Fn(&Key) -> bool| self.entries.iter().rfind(|(other, _)| wanted(other));
        let sibling = last(&|other| other == key)
            .or_else(|| last(&|other| (&other.section, &other.subsection) == (&key.section, &key.subsection)));
        let at = sibling.map_or(self.text.len(), |(_, span)| span.end);
        let mut text = self.text.clone();
        if !lines.is_empty() {
            lines.splice(..0, if sibling.is_none() { key.header() } else { Vec::new() });
            lines.splice(..0, text[..at].last().filter(|&&byte| byte != b'\n').map(|_| b'\n'));
            text.splice(at..at, lines);
        }
        for (_, span) in self.entries.iter().rev().filter(|(other, _)| other == key) {
            text.drain(span.clone());
        }
        let mut expected = self.values.clone();
        expected.remove(key);
        expected.extend(values.map(|values| (key.clone(), values.clone())));
        Self::parse(text).filter(|edited| edited.values == expected)
    }
}

/// Reads the config file at `path`. Returns `None` if it is unreadable or invalid.
pub fn read(path: &Path) -> Option<Config> {
    let mut text = Vec::new();
    layout::open(path).ok()?.read_to_end(&mut text).ok()?;
    Config::parse(text)
}

/// Text in which a line ends with `\n`, `\r\n` or the end of the file.
struct Input<'a> {
    text: &'a [u8],
    at: usize,
}

impl Input<'_> {
    fn next(&mut self) -> u8 {
        let (byte, length) = match self.text[self.at..] {
            [] => (b'\n', 0),
            [b'\r', b'\n', ..] => (b'\n', 2),
            [byte, ..] => (byte, 1),
        };
        self.at += length;
        byte
    }

    fn peek(&self) -> u8 {
        Self { ..*self }.next()
    }

    fn skip_blanks(&mut self) {
        while matches!(self.peek(), b' ' | b'\t' | b'\r') {
            self.next();
        }
    }

    fn word(&mut self, also: &[u8]) -> String {
        let mut word = String::new();
        while self.peek().is_ascii_alphanumeric() || also.contains(&self.peek()) {
            word.push(self.next().to_ascii_lowercase().into());
        }
        word
    }

    fn header(&mut self) -> Option<Key> {
        self.next();
        let mut name = self.word(b"-.").into_bytes();
        if self.peek() != b']' {
            (self.peek() != b'"').then(|| self.skip_blanks())?;
            (self.next() == b'"').then(|| name.push(b'.'))?;
            loop {
                match self.next() {
                    b'"' => break,
                    b'\\' => name.push(self.next()),
                    byte => name.push(byte),
                }
                name.last().filter(|&&byte| byte != b'\n')?;
            }
        }
        let mut parts = name.splitn(2, |&byte| byte == b'.');
        let section = String::from_utf8(parts.next()?.to_vec()).ok()?;
        (self.next() == b']' && !name.is_empty()).then(|| Key {
            section,
            subsection: parts.next().map(<[u8]>::to_vec),
            name: String::new(),
        })
    }

    /// Parses the rest of the line after a key's name.
    fn assignment(&mut self) -> Option<Option<Vec<u8>>> {
        // Git treats a lone carriage return as whitespace everywhere but here.
        while matches!(self.peek(), b' ' | b'\t') {
            self.next();
        }
        match self.next() {
            b'\n' => return Some(None),
            b'=' => {}
            _ => return None,
        }
        // Trailing whitespace is dropped. `length` is the length of the value without it.
        let (mut value, mut length, mut quoted, mut comment) = (Vec::new(), 0, false, false);
        loop {
            match self.next() {
                b'\n' => return (!quoted).then(|| Some(value[..length].to_vec())),
                _ if comment => continue,
                blank @ (b' ' | b'\t' | b'\r') if !quoted => {
                    value.extend((length > 0).then_some(blank));
                    continue;
                }
                b'#' | b';' if !quoted => {
                    comment = true;
                    continue;
                }
                b'"' => quoted = !quoted,
                b'\\' => match self.next() {
                    b'\n' => {}
                    b'n' => value.push(b'\n'),
                    b't' => value.push(b'\t'),
                    b'b' => value.push(8),
                    byte @ (b'"' | b'\\') => value.push(byte),
                    _ => return None,
                },
                byte => value.push(byte),
            }
            length = value.len();
        }
    }
}
