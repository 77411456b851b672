//! Arguments in; text, JSON and an exit status out. Built on the library's public API alone, with a file for each verb.

mod args;
mod ask;
mod config;
mod context;
mod daemons;
mod output;
mod pager;
mod patch;
mod pick;
mod progress;
mod prompt;
mod report_file;
mod run_options;
mod sandbox_options;
mod summary;
mod usage_hint;
mod values;
mod verbs;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{ArgMatches, Command, CommandFactory, FromArgMatches};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use self::args::{Args, Verb};
use self::output::Failure;
use self::verbs::live::{checkpoint, exec, fork, start, stop};
use self::verbs::{
    commit, completions, diff, doctor, export, gc, list, log, man, race, recover, resolve, restore, rollback, run,
    shell, show, status, undo,
};

pub fn main() -> ExitCode {
    let status = start_tracing().and_then(|()| dispatch(parse()?)).unwrap_or_else(Failure::announce);
    ExitCode::from(status as u8)
}

fn parse() -> Result<Args, Failure> {
    let words: Vec<_> = std::env::args_os().collect();
    let mut command = Args::command();
    let typed = command.try_get_matches_from_mut(&words);
    let flags = match &typed {
        Ok(flags) => flags.clone(),
        // The config may have what is missing.
        Err(error) if error.kind() == ErrorKind::MissingRequiredArgument => {
            Args::command().ignore_errors(true).get_matches_from(&words)
        }
        Err(error) => return Err(usage_hint::for_stray_word(&words, error).unwrap_or_else(|| error.exit())),
    };
    refuse_options_before_verb(&command, &flags)?;
    // A mistake in the config must not break the start of every shell.
    let needs_config = !matches!(flags.subcommand_name(), Some("completions" | "man"));
    let configured =
        needs_config.then(|| config::complete(&mut command, &words, &flags)).transpose()?.unwrap_or_default();
    let matches = match configured.words {
        Some(words) => Args::command().try_get_matches_from(words),
        None => typed,
    };
    let mut args = matches.and_then(|matches| Args::from_arg_matches(&matches)).unwrap_or_else(|error| error.exit());
    args.global.retention = configured.retention;
    Ok(args)
}

/// clap would take a run's option before a verb, and nothing would read it.
fn refuse_options_before_verb(command: &Command, matches: &ArgMatches) -> Result<(), Failure> {
    let given = |arg: &&clap::Arg| matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
    if let Some(verb) = matches.subcommand_name()
        && let Some(stray) = command.get_arguments().filter(|arg| !arg.is_global_set()).find(given)
    {
        let hint = format!("put the verb first; `overlay-run {verb} --help` lists its options");
        return Err(Failure::usage(format!("{stray} cannot come before `{verb}`"), hint));
    }
    Ok(())
}

fn dispatch(Args { verb, run, global }: Args) -> Result<i32, Failure> {
    match verb {
        None => run::run(&global, run),
        Some(Verb::Completions(args)) => completions::run(Args::command(), &global, &args),
        Some(Verb::Man(args)) => man::run(Args::command(), &global, &args),
        Some(Verb::List(args)) => list::run(&global, &args),
        Some(Verb::Status(args)) => status::run(&global, &args),
        Some(Verb::Diff(args)) => diff::run(&global, &args),
        Some(Verb::Commit(args)) => commit::run(&global, args),
        Some(Verb::Rollback(args)) => rollback::run(&global, &args),
        Some(Verb::Resolve(args)) => resolve::run(&global, args),
        Some(Verb::Restore(args)) => restore::run(&global, args),
        Some(Verb::Show(args)) => show::run(&global, &args),
        Some(Verb::Export(args)) => export::run(&global, &args),
        Some(Verb::Shell(args)) => shell::run(&global, &args),
        Some(Verb::Start(args)) => start::run(&global, args),
        Some(Verb::Exec(args)) => exec::run(&global, args),
        Some(Verb::Stop(args)) => stop::run(&global, args),
        Some(Verb::Checkpoint(args)) => checkpoint::run(&global, args),
        Some(Verb::Fork(args)) => fork::run(&global, args),
        Some(Verb::Race(args)) => race::run(&global, &args),
        Some(Verb::Log(args)) => log::run(&global, &args),
        Some(Verb::Undo(args)) => undo::run(&global, &args),
        Some(Verb::Recover(args)) => recover::run(&global, &args),
        Some(Verb::Gc(args)) => gc::run(&global, &args),
        Some(Verb::Doctor(args)) => doctor::run(&global, &args),
    }
}

fn start_tracing() -> Result<(), Failure> {
    let Some(filter) = std::env::var_os("OVERLAY_RUN_LOG").filter(|filter| !filter.is_empty()) else { return Ok(()) };
    let filter: Targets = filter.to_string_lossy().parse().map_err(|cause| {
        Failure::usage(format!("OVERLAY_RUN_LOG is not a filter: {cause}"), "try `debug` or `overlay_run::fuse=trace`")
    })?;
    tracing_subscriber::registry()
        .with(tracing_subscriber::fmt::layer().with_writer(std::io::stderr))
        .with(filter)
        .init();
    Ok(())
}
