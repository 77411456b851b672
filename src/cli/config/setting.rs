//! One key of a config file with its value and its place, and the options that a key can name.

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use clap::{Arg, ArgAction, Command};

use crate::cli::output::Failure;
use crate::cli::values;

/// Stands for the file of the built-in profiles.
pub const BUILT_IN: &str = "the built-in profiles";

/// Whose file a setting is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    User,
    Tree,
}

/// Which table a setting is from. The later wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Defaults,
    TreeProfile,
    UserProfile,
}

#[derive(Clone, Debug)]
pub struct Place {
    pub file: Rc<Path>,
    pub line: usize,
}

impl Place {
    pub fn fault(&self, what: impl fmt::Display, hint: impl Into<String>) -> Failure {
        Failure::usage(format!("{}, line {}: {what}", self.file.display(), self.line), hint)
    }
}

#[derive(Clone, Debug)]
pub enum Value {
    Switch(bool),
    /// One for each time that the option is given.
    Each(Vec<OsString>),
}

#[derive(Clone, Debug)]
pub struct Setting {
    pub key: String,
    pub value: Value,
    pub source: Source,
    pub place: Place,
}

impl Setting {
    pub fn values(&self) -> &[OsString] {
        match &self.value {
            Value::Switch(_) => &[],
            Value::Each(values) => values,
        }
    }

    /// Whether its values add up with those of the same key from elsewhere, flags included. A flag must not take the
    /// key's variable away from a built-in profile.
    pub fn adds_up(&self) -> bool {
        matches!(&*self.key, "protect" | "hide" | "allow-host" | "allow-port" | "add-file" | "cover")
            || (self.key == "env" && *self.place.file == *Path::new(BUILT_IN))
    }

    /// The value of a limit: a count or a size.
    pub fn amount(&self) -> Option<u64> {
        values::size(self.values().first()?.to_str()?).ok()
    }

    /// As it would be typed.
    pub fn arguments(&self) -> Vec<OsString> {
        match &self.value {
            Value::Switch(on) => on.then(|| format!("--{}", self.key).into()).into_iter().collect(),
            Value::Each(values) => values.iter().map(|value| argument(&self.key, value)).collect(),
        }
    }
}

/// Joined by `=`, so that no value can be taken for an option.
pub fn argument(key: &str, value: &OsString) -> OsString {
    let mut word = OsString::from(format!("--{key}="));
    word.push(value);
    word
}

pub fn home() -> Option<PathBuf> {
    std::env::home_dir().filter(|home| home.is_absolute())
}

/// The options of all verbs. Where several have one name, that of the verb in use comes first.
pub struct Options<'a>(Vec<(&'a str, &'a Arg)>);

impl<'a> Options<'a> {
    pub fn new(command: &'a Command, verb: Option<&str>) -> Self {
        let verbs = verb.and_then(|verb| command.find_subcommand(verb)).into_iter();
        let all = verbs.chain([command]).chain(command.get_subcommands()).flat_map(Command::get_arguments);
        let stores = |arg: &&Arg| {
            !matches!(
                arg.get_action(),
                ArgAction::Help | ArgAction::HelpShort | ArgAction::HelpLong | ArgAction::Version
            )
        };
        Self(all.filter(stores).filter_map(|arg| Some((arg.get_long()?, arg))).collect())
    }

    pub fn get(&self, key: &str) -> Option<&'a Arg> {
        self.0.iter().find(|(long, _)| *long == key).map(|(_, arg)| *arg)
    }

    pub fn nearest(&self, key: &str) -> &'a str {
        let key: String = key.trim_start_matches('-').to_lowercase().chars().take(64).collect();
        let likeness = |long| strsim::jaro_winkler(&key, long);
        let longs = self.0.iter().map(|(long, _)| *long);
        longs.max_by(|one, other| likeness(one).total_cmp(&likeness(other))).unwrap_or_default()
    }
}
