//! What is made from the definition of the command line: help, completions and man pages.

use crate::support::manual::follow;
use crate::support::{Run, Scratch, each_user, needs};

const REFERENCE: &str = include_str!("../../docs/commands.md");

fn help(scratch: &Scratch, verb: Option<&str>) -> String {
    scratch.overlay(verb.as_slice()).arg("--help").run().succeeds().stdout
}

fn verbs(scratch: &Scratch) -> Vec<String> {
    let help = help(scratch, None);
    let list = help.split_once("Verbs:\n").unwrap().1.split_once("\n\n").unwrap().0;
    let names = list.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let verbs: Vec<_> = names.filter(|name| !["", "help"].contains(name)).map(String::from).collect();
    assert!(verbs.contains(&"undo".into()), "{verbs:?}");
    verbs
}

#[test]
fn the_examples_in_the_help_work() {
    each_user(|scratch| {
        scratch.sh("echo 'echo more >>file' >improve; echo 'test -s file' >test; chmod +x improve test");
        let help = help(scratch, None);
        let examples =
            help.split_once("Examples:").unwrap().1.lines().filter(|line| line.starts_with("    overlay-run"));
        follow(scratch, &examples.collect::<Vec<_>>().join("\n")).succeeds();
        assert_eq!(scratch.read("file"), "more\nmore\n");
    });
}

#[test]
fn the_reference_names_every_verb_and_option() {
    let scratch = Scratch::new();
    let verbs = verbs(&scratch);
    let mut missing: Vec<_> = verbs.iter().filter(|verb| !REFERENCE.contains(&format!("| `{verb}"))).cloned().collect();
    for verb in verbs.iter().map(|verb| Some(verb.as_str())).chain([None]) {
        let is_apart = |letter: char| letter != '-' && !letter.is_ascii_alphabetic();
        let help = help(&scratch, verb);
        let options =
            help.split(is_apart).filter(|word| word.starts_with("--") && !["--help", "--version"].contains(word));
        missing
            .extend(options.filter(|option| !REFERENCE.split(is_apart).any(|word| word == *option)).map(String::from));
    }
    assert_eq!(missing, [""; 0]);
}

#[test]
fn bash_completes_verbs_options_and_their_values() {
    if !needs::tool("bash") {
        return;
    }
    let scratch = Scratch::new();
    let script = r#"
        eval "$("$OVERLAY_RUN" completions bash)"
        function=$(complete -p overlay-run | sed 's/.*-F //; s/ .*//')
        COMP_WORDS=(overlay-run "$@") COMP_CWORD=$#
        "$function" overlay-run "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[*]}"
    "#;
    for (words, offered) in
        [(&["rollb"][..], "rollback"), (&["commit", "--mer"], "--merge"), (&["--on-failure", "k"], "keep")]
    {
        let outcome = scratch.command("bash").args(["-c", script, "bash"]).args(words).run().succeeds();
        assert_eq!(outcome.stdout.trim(), offered, "{outcome}");
    }
}

#[test]
fn completions_need_no_config_and_survive_a_failed_write() {
    let scratch = Scratch::new();
    scratch.sh("mkdir -p ~/.config/overlay-run; echo 'not toml' >~/.config/overlay-run/config.toml");
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        assert!(scratch.overlay(&["completions", shell]).run().succeeds().stdout.contains("git-commit"), "{shell}");
    }
    scratch.overlay(&["completions", "tcsh"]).run().exits(2).says("bash");
    follow(&scratch, "overlay-run completions zsh >/dev/full").exits(125).says("cannot write to stdout");
}

#[test]
fn every_verb_has_a_man_page() {
    let scratch = Scratch::new();
    scratch.overlay(&["man", "new/man1"]).run().succeeds();
    assert!(scratch.read("new/man1/overlay-run.1").contains(r"\-\-dry\-run"));
    for verb in verbs(&scratch) {
        assert!(scratch.read(&format!("new/man1/overlay-run-{verb}.1")).contains(".SH SYNOPSIS"), "{verb}");
    }
    scratch.overlay(&["man", "new/man1/overlay-run.1"]).run().exits(125).says("cannot write the man pages");
}

#[test]
fn a_command_without_dashes_is_answered_with_the_line_to_type() {
    let scratch = Scratch::new();
    for (words, line) in [
        (&["-k", "cargo", "fmt", "--all"][..], "-k -- cargo fmt --all"),
        (&["--verify", "make test", "./fix", "--", ""], "--verify 'make test' -- ./fix -- ''"),
        (&["--name=a", "sh", "-c", "echo 'it' >$f"], r"--name=a -- sh -c 'echo '\''it'\'' >$f'"),
        (&["git", "status", "--help"], "-- git status --help"),
        (&["printf", "a\n\x1b"], r"-- printf $'a\n\x1b'"),
    ] {
        let outcome = scratch.overlay(words).run().exits(2).says(&format!("type: overlay-run {line}\n"));
        assert!(!outcome.stderr.contains("for the verb"), "{outcome}");
    }
}

#[test]
fn a_mistyped_verb_or_option_gets_its_suggestion() {
    let scratch = Scratch::new();
    scratch.overlay(&["-q", "comit", "a"]).run().exits(2).says("type: overlay-run -q commit a\n");
    scratch.overlay(&["stauts"]).run().exits(2).says("type: overlay-run status\n");
    scratch.overlay(&["--kep", "make"]).run().exits(2).says("--keep");
    scratch.overlay(&["diff", "a", "b"]).run().exits(2).says("unexpected argument 'b'");
}
