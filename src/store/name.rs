//! The names of attempts, which are safe to use as one component of a path.

use std::fmt;
use std::hash::{BuildHasher, RandomState};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const MAX_LENGTH: usize = 64;

const ADJECTIVES: [&str; 32] = [
    "amber", "bold", "brisk", "calm", "clever", "cosy", "deft", "eager", "fair", "fleet", "gentle", "glad", "hardy",
    "jolly", "keen", "kind", "lively", "lucky", "mellow", "merry", "nimble", "plucky", "proud", "quiet", "rapid",
    "shy", "sleek", "spry", "steady", "sunny", "tidy", "witty",
];
const NOUNS: [&str; 32] = [
    "badger", "beaver", "bison", "crane", "dingo", "egret", "falcon", "ferret", "finch", "gecko", "hare", "heron",
    "ibis", "koala", "lark", "lemur", "lynx", "marten", "moose", "newt", "otter", "owl", "panda", "puffin", "quail",
    "raven", "seal", "stoat", "tapir", "vole", "wren", "yak",
];

/// An attempt's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    pub fn new(text: &str) -> Result<Self> {
        let well_formed = text.len() <= MAX_LENGTH
            && text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.chars().all(|each| each.is_ascii_alphanumeric() || matches!(each, '-' | '_' | '.'));
        if well_formed {
            return Ok(Self(text.into()));
        }
        Err(Error::usage(format!("{text:?} cannot be the name of an attempt")).with_hint(format!(
            "use up to {MAX_LENGTH} letters, digits, `-`, `_` and `.`, starting with a letter or a digit"
        )))
    }

    /// A random name. `taken` counts the collisions so far; after several, a number is appended.
    pub(super) fn random(taken: u32) -> Self {
        let [adjective, noun, number @ ..] = RandomState::new().hash_one(taken).to_le_bytes();
        let plain = format!(
            "{}-{}",
            ADJECTIVES[usize::from(adjective) % ADJECTIVES.len()],
            NOUNS[usize::from(noun) % NOUNS.len()]
        );
        Self(if taken < 8 { plain } else { format!("{plain}-{}", u16::from_le_bytes([number[0], number[1]])) })
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Self::new(&text)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&self.0)
    }
}
