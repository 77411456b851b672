//! `completions`: print a shell's completion script. Those for bash, zsh and fish call this verb again for the names of
//! the attempts.

use std::collections::BTreeSet;
use std::io::Write;

use clap::Command;
use clap_complete::Shell;
use overlay_run::AttemptState;

use crate::cli::context::Global;
use crate::cli::output::{self, Failure};

/// After a verb it offers names, unless an option is being typed or waits for its value.
const BASH: &str = r#"
_overlay_run_with_attempts() {
    _overlay__run "$@"
    local word verb='' typed=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}
    for word in "${COMP_WORDS[@]:1:COMP_CWORD - 1}"; do
        [[ $word != -- ]] || return 0
        [[ -n $verb || " VERBS " != *" $word "* ]] || verb=$word
    done
    [[ -n $verb && $typed != -* && " TAKE_VALUES " != *" $previous "* ]] || return 0
    mapfile -t COMPREPLY < <(compgen -W "$("$1" completions bash --attempts-for "$verb" 2>/dev/null)" -- "$typed")
}
complete -F _overlay_run_with_attempts -o bashdefault -o default overlay-run
"#;

const ZSH: &str = r#"
_overlay_run_attempts() {
    local -a names=(${(f)"$(overlay-run completions zsh --attempts-for $words[1] 2>/dev/null)"})
    compadd -a names
}
"#;

const FISH: &str = r#"complete -c overlay-run -n "__fish_overlay_run_using_subcommand VERB; and not contains -- -- (commandline -opc)" -f -a "(overlay-run completions fish --attempts-for VERB 2>/dev/null)"
"#;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The shell to complete for
    shell: Shell,
    /// Print the names that this verb can take instead
    #[arg(long, value_name = "VERB", hide = true)]
    attempts_for: Option<String>,
}

pub fn run(mut command: Command, global: &Global, args: &Args) -> Result<i32, Failure> {
    if let Some(verb) = &args.attempts_for {
        return output::print(&String::from_iter(names_for(verb, global)?.into_iter().map(|name| name + "\n")));
    }
    // The generator panics if a write fails, so it writes to a buffer.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, env!("CARGO_BIN_NAME"), &mut script);
    // For bash it spells the hyphen in our name in two ways, so that no verb's options would be found.
    let script = String::from_utf8_lossy(&script).replace("overlay__subcmd__run", "overlay__run");
    output::printed(std::io::stdout().write_all(with_attempts(script, args.shell, &command).as_bytes()))
}

fn with_attempts(script: String, shell: Shell, command: &Command) -> String {
    let verbs = command.get_subcommands().filter(|verb| verb.get_positionals().any(|arg| arg.get_id() == "name"));
    let verbs = Vec::from_iter(verbs).into_iter();
    let names = Vec::from_iter(verbs.clone().flat_map(Command::get_name_and_visible_aliases));
    match shell {
        Shell::Bash => {
            let valued = verbs.flat_map(Command::get_opts);
            let spellings = valued.flat_map(|it| {
                [it.get_long().map(|long| format!("--{long}")), it.get_short().map(|short| format!("-{short}"))]
            });
            let valued = Vec::from_iter(BTreeSet::from_iter(spellings.flatten())).join(" ");
            script + &BASH.replace("VERBS", &names.join(" ")).replace("TAKE_VALUES", &valued)
        }
        Shell::Zsh => {
            let complete = |line: &str| match line.trim_start_matches(['\'', ':']).starts_with("name -- ") {
                true => line.replace(":_default'", ":_overlay_run_attempts'"),
                false if line.starts_with("autoload ") => format!("{line}{ZSH}"),
                false => line.into(),
            };
            script.split_inclusive('\n').map(complete).collect()
        }
        Shell::Fish => script + &String::from_iter(names.iter().map(|verb| FISH.replace("VERB", verb))),
        _ => script,
    }
}

fn names_for(verb: &str, global: &Global) -> Result<BTreeSet<String>, Failure> {
    let tree = global.find_tree()?;
    let mut names = BTreeSet::new();
    if !matches!(verb, "restore" | "undo") {
        let is_usable = |state| verb != "stop" || state == AttemptState::Live;
        names.extend(tree.attempts()?.into_iter().filter(|it| is_usable(it.state)).map(|it| it.name));
    }
    if matches!(verb, "undo" | "show") {
        names.extend(tree.log()?.into_iter().map(|commit| commit.attempt));
    }
    if matches!(verb, "restore" | "show") {
        names.extend(
            tree.history(None)?
                .into_iter()
                .filter(|past| past.state == AttemptState::Discarded)
                .map(|past| past.attempt),
        );
    }
    Ok(names)
}
