//! From TOML to settings. The whole file is checked, so a mistake shows before the day that its profile is needed.

use std::any::TypeId;
use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use clap::error::ContextKind;
use clap::{Arg, ArgAction, Command};
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use super::setting::{self, Options, Owner, Place, Setting, Source, Value};
use super::trust;
use crate::cli::output::Failure;

type Entry<'a> = (&'a Spanned<DeString<'a>>, &'a Spanned<DeValue<'a>>);

#[derive(Debug, Default)]
pub struct Document {
    pub defaults: Vec<Setting>,
    pub profiles: BTreeMap<String, Vec<Setting>>,
}

impl Document {
    pub fn parse(text: &str, file: &Path, owner: Owner, options: &Options) -> Result<Self, Failure> {
        // CRLF is replaced inside multi-line commands too, where the shell would take the CR for part of a word.
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let line_ends = text.match_indices('\n').map(|(offset, _)| offset).collect();
        let reader = Reader { file: file.into(), line_ends, options };
        let top = DeTable::parse(&text).map_err(|cause| {
            let place = reader.place(cause.span().unwrap_or_default().start);
            place.fault(cause.message(), r#"the file is TOML, with lines such as: timeout = "5m""#)
        })?;
        let mut document = Self::default();
        for entry @ (key, _) in in_order(top.get_ref()) {
            if key.get_ref() == "profile" {
                for profile @ (name, _) in reader.table(entry)? {
                    document.profiles.insert(name.get_ref().to_string(), reader.profile(profile, owner)?);
                }
                continue;
            }
            let setting = reader.setting(entry, Source::Defaults)?;
            if owner == Owner::Tree {
                let what = format!("`{}` is outside a profile, and a tree's file holds profiles only", setting.key);
                return Err(setting.place.fault(what, "move it under [profile.NAME], and run with `-p NAME`"));
            }
            document.defaults.push(setting);
        }
        Ok(document)
    }
}

fn in_order<'a>(table: &'a DeTable<'a>) -> Vec<Entry<'a>> {
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    entries
}

struct Reader<'a> {
    file: Rc<Path>,
    line_ends: Vec<usize>,
    options: &'a Options<'a>,
}

impl Reader<'_> {
    fn place(&self, offset: usize) -> Place {
        Place { file: self.file.clone(), line: 1 + self.line_ends.partition_point(|end| *end < offset) }
    }

    fn table<'a>(&self, (key, value): Entry<'a>) -> Result<Vec<Entry<'a>>, Failure> {
        value.get_ref().as_table().map(in_order).ok_or_else(|| {
            let what = format!("`{}` is not a table", key.get_ref());
            self.place(key.span().start)
                .fault(what, "begin a profile with [profile.NAME], and choose it with `-p NAME`")
        })
    }

    fn profile(&self, profile: Entry, owner: Owner) -> Result<Vec<Setting>, Failure> {
        let read = |entry| match owner {
            Owner::User => self.setting(entry, Source::UserProfile),
            Owner::Tree => self.setting(entry, Source::TreeProfile).and_then(trust::admit),
        };
        self.table(profile)?.into_iter().map(read).collect()
    }

    fn setting(&self, (key, value): Entry, source: Source) -> Result<Setting, Failure> {
        let (place, key) = (self.place(key.span().start), key.get_ref().to_string());
        if key == "profile" {
            return Err(place.fault("a profile cannot name another", "repeat its keys, or make them defaults"));
        }
        let Some(option) = self.options.get(&key) else {
            let hint = format!("the nearest key is `{}`; keys are the long options", self.options.nearest(&key));
            return Err(place.fault(format!("unknown key `{key}`"), hint));
        };
        let value = match value.get_ref() {
            DeValue::Boolean(on) if !option.get_action().takes_values() => Value::Switch(*on),
            DeValue::Array(items) if is_repeatable(option) => {
                Value::Each(items.iter().map(|item| self.word(&key, option, item)).collect::<Result<_, _>>()?)
            }
            DeValue::Array(items) if yields::<BTreeSet<u8>>(option) && !items.is_empty() => {
                let words = items.iter().map(|item| self.word(&key, option, item)).collect::<Result<Vec<_>, _>>()?;
                Value::Each(vec![words.join(",".as_ref())])
            }
            _ => Value::Each(vec![self.word(&key, option, value)?]),
        };
        Ok(Setting { key, value, source, place })
    }

    /// One value as it would be typed, which the option's own parser has accepted.
    fn word(&self, key: &str, option: &Arg, value: &Spanned<DeValue>) -> Result<OsString, Failure> {
        let (place, value) = (self.place(value.span().start), value.get_ref());
        let wrong_type = || {
            let what = format!("`{key}` cannot take this {}", value.type_str());
            place.fault(what, format!("give it {}", expected(option)))
        };
        let word: OsString = match value {
            _ if !option.get_action().takes_values() => return Err(wrong_type()),
            DeValue::String(text) if text.contains('\0') => {
                return Err(place.fault(format!("`{key}` holds a NUL character"), "remove it"));
            }
            DeValue::String(text) if yields::<PathBuf>(option) => expand_home(text).into(),
            DeValue::String(text) => text.as_ref().into(),
            _ if is_text(option) => return Err(wrong_type()),
            DeValue::Integer(number) => {
                i128::from_str_radix(number.as_str(), number.radix()).map_err(|_| wrong_type())?.to_string().into()
            }
            DeValue::Float(number) => number.as_str().into(),
            _ => return Err(wrong_type()),
        };
        check(key, option, &word).map_err(|hint| place.fault(format!("`{key}` cannot be {word:?}"), hint))?;
        Ok(word)
    }
}

fn is_repeatable(option: &Arg) -> bool {
    matches!(option.get_action(), ArgAction::Append)
}

fn yields<T: 'static>(option: &Arg) -> bool {
    option.get_value_parser().type_id() == TypeId::of::<T>()
}

fn is_text(option: &Arg) -> bool {
    yields::<String>(option) || yields::<OsString>(option) || yields::<PathBuf>(option)
}

fn expected(option: &Arg) -> &'static str {
    match option.get_action() {
        action if !action.takes_values() => "true or false, without quotes",
        ArgAction::Append => "a string in quotes, or an array of them",
        _ if is_text(option) || !option.get_possible_values().is_empty() => "one string in quotes",
        _ => "one number, or one string in quotes",
    }
}

/// Expands a leading `~`, as the shell would on the command line.
fn expand_home(path: &str) -> PathBuf {
    let within = Path::new(path).strip_prefix("~").ok();
    within.and_then(|within| Some(setting::home()?.join(within))).unwrap_or_else(|| path.into())
}

/// The error says what kind of value is expected.
fn check(key: &str, option: &Arg, value: &OsString) -> Result<(), String> {
    let alone = Arg::new("value").long(key.to_owned()).value_parser(option.get_value_parser().clone());
    let command = Command::new("").no_binary_name(true).arg(alone.ignore_case(option.is_ignore_case_set()));
    let Err(error) = command.try_get_matches_from([setting::argument(key, value)]) else { return Ok(()) };
    let choices = error.get(ContextKind::ValidValue).map(ToString::to_string).filter(|choices| !choices.is_empty());
    Err(match (error.source(), choices) {
        (Some(cause), _) => cause.to_string(),
        (None, Some(choices)) => format!("give one of: {choices}"),
        (None, None) => format!("give it what --{key} takes"),
    })
}
