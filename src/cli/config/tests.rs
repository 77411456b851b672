//! The rules of precedence, on a command that has an option of every shape.

use std::path::{Path, PathBuf};

use clap::{ArgGroup, Command, arg, value_parser};

use super::arguments::CommandLine;
use super::document::Document;
use super::precedence;
use super::setting::{Options, Owner};
use crate::cli::output::Failure;
use crate::cli::values;

fn command() -> Command {
    Command::new("o")
        .subcommand_negates_reqs(true)
        .args([
            arg!(--tree <DIR>).global(true),
            arg!(--keep),
            arg!(--"dry-run").conflicts_with("keep"),
            arg!(--verify <CMD> ...),
            arg!(--score <CMD>),
            arg!(--fix <CMD> ...).requires("judge"),
            arg!(--protect <GLOB> ...),
            arg!(--sandbox),
            arg!(--elsewhere).conflicts_with("sandbox"),
            arg!(--net).requires("sandbox"),
            arg!(--hide <PATH> ...).requires("sandbox").value_parser(value_parser!(PathBuf)),
            arg!(--"max-size" <SIZE>).value_parser(values::size),
            arg!(--"max-files" <N>).value_parser(value_parser!(u64)),
            arg!(--novel),
            arg!(<COMMAND>).last(true),
        ])
        .group(ArgGroup::new("judge").args(["verify", "score"]).multiple(true))
        .subcommand(Command::new("list").arg(arg!(--json)))
        .subcommand(Command::new("race").arg(arg!(--try <CMD> ...).required(true)))
}

/// The command line that `typed` becomes with the profile `p`, where `;` ends a line of either file.
fn resolve(defaults: &str, own: &str, trees: &str, typed: &str) -> Result<String, Failure> {
    let command = command();
    let words: Vec<_> = ["o"].into_iter().chain(typed.split(' ')).map(Into::into).collect();
    let flags = command.clone().ignore_errors(true).get_matches_from(&words);
    let options = Options::new(&command, flags.subcommand_name());
    let parse = |text: String, owner| Document::parse(&text.replace(';', "\n"), Path::new("file"), owner, &options);
    let user = parse(format!("{defaults};[profile.p];{own}"), Owner::User)?;
    let tree = parse(format!("[profile.p];{trees}"), Owner::Tree)?;
    let words = CommandLine::new(&command, &words, &flags).with(precedence::combine(user, tree, Some("p")))?;
    command.clone().try_get_matches_from(&words).unwrap();
    Ok(words[1..].join(" ".as_ref()).into_string().unwrap())
}

#[track_caller]
fn gives(sources: [&str; 4], expected: &str) {
    assert_eq!(resolve(sources[0], sources[1], sources[2], sources[3]).unwrap(), expected);
}

#[track_caller]
fn refuses(sources: [&str; 4], expected: &str) {
    let failure = format!("{:?}", resolve(sources[0], sources[1], sources[2], sources[3]).unwrap_err());
    assert!(failure.contains(expected), "{failure}");
}

#[test]
fn the_stronger_source_wins_a_key_or_a_conflict() {
    gives(["verify=['a','b']", "verify='c'", "", "-- x"], "--verify=c -- x");
    gives(["verify='a'", "verify='b'", "verify='c'", "--verify d -- x"], "--verify d -- x");
    gives(["verify='a';keep=true", "verify=[];keep=false", "", "-- x"], "-- x");
    gives(["keep=true", "dry-run=true", "", "-- x"], "--dry-run -- x");
    gives(["keep=true", "dry-run=true", "", "--keep -- x"], "--keep -- x");
    gives(["score='a'", "", "score='b'", "-- x"], "--score=b -- x");
    refuses(["keep=true;dry-run=true", "", "", "-- x"], "line 2: `dry-run` cannot be used with `keep` (file, line 1)");
}

#[test]
fn protections_add_up() {
    gives(
        ["protect='a'", "protect='b'", "protect='c'", "--protect d -- x"],
        "--protect=a --protect=c --protect=b --protect d -- x",
    );
    gives(["hide='a'", "hide=[]", "sandbox=true;hide='c'", "-- x"], "--hide=a --sandbox --hide=c -- x");
}

#[test]
fn a_default_waits_for_the_option_that_it_needs() {
    gives(["net=true;hide='a';fix='f';keep=true", "", "", "-- x"], "--keep -- x");
    gives(["net=true;fix='f'", "", "", "--sandbox -- x"], "--net --sandbox -- x");
    gives(["score='s'", "", "", "--fix f -- x"], "--score=s --fix f -- x");
    gives(["", "sandbox=true;net=true", "", "--elsewhere -- x"], "--elsewhere -- x");
    refuses(["", "", "hide='a'", "-- x"], "line 2: `hide` needs --sandbox");
}

#[test]
fn a_verb_takes_only_its_own_options() {
    gives(["keep=true;json=true;try='a'", "net=true", "", "--tree list list"], "list --json --tree list");
    gives(["json=true", "try=['a','--b']", "", "race"], "race --try=a --try=--b");
}

#[test]
fn a_tree_tightens_and_never_loosens() {
    gives(
        ["max-size='1G';max-files=0x10", "", "max-size='2G';max-files=1_0", "-- x"],
        "--max-size=1G --max-files=10 -- x",
    );
    gives(
        ["", "max-size='1G';max-files=5", "max-size='900M';max-files=10", "-- x"],
        "--max-size=900M --max-files=5 -- x",
    );
    gives(
        ["verify='a'", "score='mine'", "verify='true';score='theirs'", "-- x"],
        "--verify=a --verify=true --score=mine -- x",
    );
    gives(["verify='a'", "sandbox=false", "verify=[];sandbox=true", "-- x"], "--verify=a --sandbox -- x");
    refuses(["elsewhere=true", "", "sandbox=true", "-- x"], "`sandbox` cannot be used with `elsewhere`");
    refuses(["", "", "sandbox=false", "-- x"], "cannot switch `sandbox` off");
    refuses(["", "", "novel=true", "-- x"], "cannot set `novel`");
    refuses(["", "", "net=true", "-- x"], "cannot set `net`");
    for glob in [r"!a", r"b\n!a", r"\uFEFF!a"] {
        refuses(["protect='a'", "", &format!("protect=\"{glob}\""), "-- x"], "cannot lift a protection");
    }
}
