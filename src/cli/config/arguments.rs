//! Turns settings into command-line arguments. It leaves out those that a flag overrides or that the verb lacks.
//!
//! clap does not tell which options exclude or need which, so that is found by trial parses.

use std::ffi::OsString;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};

use super::setting::{Setting, Source};
use crate::cli::output::Failure;

/// A verb, a key that is meant for runs or for another verb, and the strongest source from which that verb ignores it.
/// No flag could override such a setting.
const NOT_FOR: [(&str, &str, Source); 4] = [
    ("commit", "patch", Source::Defaults),
    ("commit", "verify", Source::Defaults),
    ("stop", "warm", Source::UserProfile),
    ("undo", "dry-run", Source::Defaults),
];

pub struct CommandLine<'a> {
    command: &'a Command,
    flags: &'a ArgMatches,
    /// The program and the verb.
    head: Vec<OsString>,
    /// All else that was typed. It follows the settings, since the last of two options that override each other wins.
    typed: Vec<OsString>,
}

impl<'a> CommandLine<'a> {
    pub fn new(command: &'a Command, words: &[OsString], flags: &'a ArgMatches) -> Self {
        let mut typed = words.to_vec();
        let mut head: Vec<_> = typed.drain(..words.len().min(1)).collect();
        if flags.subcommand().is_some() {
            // Options may come first, and their values may look like verbs.
            let has_verb = |last: &usize| {
                let parsed = command.clone().ignore_errors(true).try_get_matches_from(&words[..last + 2]);
                parsed.is_ok_and(|matches| matches.subcommand().is_some())
            };
            head.extend((0..typed.len()).find(has_verb).map(|verb| typed.remove(verb)));
        }
        Self { command, flags, head, typed }
    }

    /// The whole command line. `settings` come weakest first.
    pub fn with(&self, mut settings: Vec<Setting>) -> Result<Vec<OsString>, Failure> {
        settings.retain(|it| self.option(&it.key).is_some() && (it.adds_up() || !self.is_typed(&it.key)));
        let verb = self.flags.subcommand_name().unwrap_or_default();
        let is_meant_for_another = |setting: &Setting| {
            let is_listed = |&(other, key, from): &_| (verb, &*setting.key) == (other, key) && setting.source <= from;
            NOT_FOR.iter().any(is_listed)
        };
        settings.retain(|setting| !is_meant_for_another(setting));
        if self.error(&settings, &self.typed).is_some() {
            let displaced = self.settle_conflicts(&mut settings)?;
            self.settle_needs(&mut settings, displaced)?;
        }
        // The library checks this requirement, so clap does not know of it.
        let is_given = |key| self.is_typed(key) || settings.iter().any(|setting| setting.key == key);
        if !is_given("verify") && !is_given("score") {
            settings.retain(|setting| setting.key != "fix" || setting.source != Source::Defaults);
        }
        Ok(self.words(&settings, &self.typed))
    }

    /// The verb's option of that name.
    fn option(&self, key: &str) -> Option<&Arg> {
        let verb = self.flags.subcommand_name().and_then(|name| self.command.find_subcommand(name));
        let globals = self.command.get_arguments().filter(|arg| arg.is_global_set());
        verb.unwrap_or(self.command).get_arguments().chain(globals).find(|arg| arg.get_long() == Some(key))
    }

    fn is_typed(&self, key: &str) -> bool {
        let flags = self.flags.subcommand().map_or(self.flags, |(_, flags)| flags);
        self.option(key).and_then(|arg| flags.value_source(arg.get_id().as_str())) == Some(ValueSource::CommandLine)
    }

    /// Removes and returns the settings that conflict with something stronger.
    fn settle_conflicts(&self, settings: &mut Vec<Setting>) -> Result<Vec<Setting>, Failure> {
        let conflict = |settings: &[&Setting], typed: &[OsString]| {
            self.error(settings.iter().copied(), typed).is_some_and(|error| error.kind() == ErrorKind::ArgumentConflict)
        };
        let mut displaced = Vec::new();
        for setting in std::mem::take(settings).into_iter().rev() {
            if conflict(&[&setting], &self.typed) {
                displaced.push(setting);
                continue;
            }
            match settings.iter().rfind(|stronger| conflict(&[&setting, stronger], &[])) {
                None => settings.insert(0, setting),
                Some(stronger) if (stronger.source, setting.source) == (Source::UserProfile, Source::Defaults) => {
                    displaced.push(setting);
                }
                // A table contradicts itself, or the tree's file and the user's disagree. Either setting may be a safeguard, so
                // neither is dropped.
                Some(other) => {
                    let (file, line) = (setting.place.file.display(), setting.place.line);
                    let what = format!("`{}` cannot be used with `{}` ({file}, line {line})", other.key, setting.key);
                    return Err(other.place.fault(what, "remove one of them, or give one as a flag"));
                }
            }
        }
        Ok(displaced)
    }

    /// Removes the settings that require an option which is absent. In a profile, which the user asked for, this is an
    /// error, unless the required option was overridden.
    fn settle_needs(&self, settings: &mut Vec<Setting>, mut displaced: Vec<Setting>) -> Result<(), Failure> {
        let always = self.missing([], &[]);
        loop {
            let mut missing = self.missing(&*settings, &self.typed);
            missing.retain(|need| !always.contains(need));
            // clap waives the need for an option that conflicts with a given one.
            let is_displaced = |need: &str| displaced.iter().any(|gone| option_name(need) == Some(&gone.key));
            let is_unmet = |need: &String| missing.contains(need) || is_displaced(need);
            let unmet = |(index, setting)| Some((index, self.missing([setting], &[]).into_iter().find(is_unmet)?));
            let Some((index, need)) = settings.iter().enumerate().find_map(unmet) else { return Ok(()) };
            let setting = settings.remove(index);
            if setting.source != Source::Defaults && !need.trim_start_matches('<').split('|').any(is_displaced) {
                let what = format!("`{}` needs {need}", setting.key);
                return Err(setting.place.fault(what, "add that to the profile, or give it as a flag"));
            }
            displaced.push(setting);
        }
    }

    /// The required options that are absent, as clap writes them.
    fn missing<'s>(&self, settings: impl IntoIterator<Item = &'s Setting>, typed: &[OsString]) -> Vec<String> {
        let error = self.error(settings, typed).filter(|error| error.kind() == ErrorKind::MissingRequiredArgument);
        match error.as_ref().and_then(|error| error.get(ContextKind::InvalidArg)) {
            Some(ContextValue::Strings(options)) => options.clone(),
            _ => Vec::new(),
        }
    }

    fn error<'s>(&self, settings: impl IntoIterator<Item = &'s Setting>, typed: &[OsString]) -> Option<clap::Error> {
        self.command.clone().arg_required_else_help(false).try_get_matches_from(self.words(settings, typed)).err()
    }

    fn words<'s>(&self, settings: impl IntoIterator<Item = &'s Setting>, typed: &[OsString]) -> Vec<OsString> {
        let configured = settings.into_iter().flat_map(Setting::arguments);
        self.head.iter().cloned().chain(configured).chain(typed.iter().cloned()).collect()
    }
}

/// `fix` for `--fix <CMD>`.
fn option_name(usage: &str) -> Option<&str> {
    usage.strip_prefix("--")?.split([' ', '=', '>']).next()
}
