//! Defaults and profiles: TOML files whose keys are the long options.
//!
//! Settings are turned into arguments before the command line is parsed, and all that is known of an option is asked of
//! clap, so a new option needs nothing here. The tree's file is read only for `--profile`, and never loosens anything.

mod arguments;
mod document;
mod file;
mod precedence;
mod retention;
mod setting;
#[cfg(test)]
mod tests;
mod trust;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{ArgMatches, Command, FromArgMatches};
use overlay_run::{Retention, Tree, TreeOptions};

use self::arguments::CommandLine;
use self::document::Document;
use self::setting::{BUILT_IN, Options, Owner, Value};
use super::context::Global;
use super::output::Failure;

const TREE_FILE: &str = ".overlay-run.toml";

/// What the config files add to a command line.
#[derive(Default)]
pub struct Configured {
    /// The command line with the configured options added. `None` if nothing is configured.
    pub words: Option<Vec<OsString>>,
    pub retention: Retention,
}

/// Reads the config for `words`, which were parsed as `flags`.
pub fn complete(command: &mut Command, words: &[OsString], flags: &ArgMatches) -> Result<Configured, Failure> {
    let global = Global::from_arg_matches(flags).unwrap_or_else(|error| error.exit());
    let user_file = user_file();
    if global.profile.is_none() && user_file.as_ref().is_none_or(|path| file::is_missing(path)) {
        return Ok(Configured::default());
    }
    // The verbs have no options until then.
    command.build();
    let options = Options::new(command, flags.subcommand_name());
    let mut user =
        user_file.as_deref().map(|path| file::read(path, Owner::User, &options)).transpose()?.unwrap_or_default();
    let mut tree = Document::default();
    if let Some(name) = &global.profile {
        let top = find_tree(&global, &user, name)?.path().to_owned();
        let tree_file = top.join(TREE_FILE);
        tree = file::read(&tree_file, Owner::Tree, &options)?;
        // It must hide the same files wherever in the tree the run starts.
        for setting in tree.profiles.values_mut().flatten().filter(|setting| setting.key == "hide") {
            setting.value = Value::Each(setting.values().iter().map(|path| top.join(path).into()).collect());
        }
        add_built_in_profiles(&mut user, &options)?;
        if !user.profiles.contains_key(name) && !tree.profiles.contains_key(name) {
            return Err(unknown_profile(name, [&user, &tree], user_file.into_iter().chain([tree_file])));
        }
    }
    let settings = precedence::combine(user, tree, global.profile.as_deref());
    if settings.is_empty() {
        return Ok(Configured::default());
    }
    let retention = retention::of(&settings);
    Ok(Configured { words: Some(CommandLine::new(command, words, flags).with(settings)?), retention })
}

/// The user's own profile of the same name replaces one whole.
fn add_built_in_profiles(user: &mut Document, options: &Options) -> Result<(), Failure> {
    let built_in = Document::parse(include_str!("built_in.toml"), Path::new(BUILT_IN), Owner::User, options)?;
    for (name, settings) in built_in.profiles {
        user.profiles.entry(name).or_insert(settings);
    }
    Ok(())
}

fn user_file() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    Some(named.or_else(|| Some(setting::home()?.join(".config")))?.join("overlay-run/config.toml"))
}

/// The user's own file may say which tree is meant.
fn find_tree(global: &Global, user: &Document, profile: &str) -> overlay_run::Result<Tree> {
    let mut settings = user.profiles.get(profile).into_iter().flatten().chain(&user.defaults);
    let configured = settings.find(|setting| setting.key == "tree").and_then(|setting| setting.values().first());
    let mut options = TreeOptions::default();
    options.tree = global.tree.clone().or_else(|| configured.map(PathBuf::from));
    Tree::find(".", &options)
}

fn unknown_profile(name: &str, documents: [&Document; 2], files: impl Iterator<Item = PathBuf>) -> Failure {
    let mut known: Vec<_> = documents.iter().flat_map(|document| document.profiles.keys()).cloned().collect();
    known.sort();
    known.dedup();
    let files: Vec<_> = files.map(|file| file.display().to_string()).collect();
    let hint = format!("add a [profile.{name}] table; the profiles are: {}", known.join(", "));
    Failure::usage(format!("there is no profile `{name}` in {}", files.join(" or ")), hint)
}
