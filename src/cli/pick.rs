//! `commit --patch`: asks about each hunk, with the keys of `git add --patch`.

use std::io::{self, IsTerminal};

use overlay_run::{Action, Attempt, Choice, CommitOptions, Control};

use super::output::{self, BOLD, Failure, count, say};
use super::{patch, prompt};

const HELP: &str = "\
y  land this
n  keep this in the attempt
a  land this, and the rest of the file
d  keep this, and the rest of the file
k  go back to the one before
q  keep all the rest, and commit what was chosen
Ctrl-C or Ctrl-D commits nothing
";

pub fn check_has_terminal() -> Result<(), Failure> {
    if io::stdin().is_terminal() && io::stderr().is_terminal() {
        return Ok(());
    }
    Err(Failure::usage("--patch needs a terminal", "in a script, choose with `commit -- PATH` or `rollback -- PATH`"))
}

/// Returns `options` with what a person chose. `None` if they chose nothing, or gave up.
pub fn choose(
    attempt: &mut Attempt,
    control: &Control,
    mut options: CommitOptions,
) -> overlay_run::Result<Option<CommitOptions>> {
    let (mut choices, mut index) = (attempt.choices(&options)?, 0);
    let tree = attempt.tree_path().to_owned();
    while let Some(choice) = choices.get(index) {
        let end_of_file = index + choices[index..].iter().take_while(|other| other.path == choice.path).count();
        match (&choice.hunk, choice.action) {
            (Some(hunk), _) => {
                say(&format!("{BOLD}{}{BOLD:#}\n{}", output::path(&choice.path), patch::readable(hunk, true)))
            }
            (None, Some(_)) => {
                let path = tree.join(&choice.path);
                // The patch of a directory would show what is asked about later.
                for file in attempt.diff(&[path])?.flatten().filter(|file| file.path == choice.path) {
                    say(&patch::readable(&file.patch, true));
                }
            }
            (None, None) => {}
        }
        let question =
            format!("{BOLD}({}/{}) Land {} [y,n,a,d,k,q,?]?{BOLD:#} ", index + 1, choices.len(), what(choice));
        let (answered, is_chosen) = loop {
            let Some(answer) = prompt::ask(&question, control) else { return Ok(None) };
            match answer.as_str() {
                "y" | "yes" => break (index..index + 1, true),
                "n" | "no" => break (index..index + 1, false),
                "a" => break (index..end_of_file, true),
                "d" => break (index..end_of_file, false),
                "k" => break (index.saturating_sub(1)..index.saturating_sub(1), false),
                "q" => break (index..choices.len(), false),
                _ => say(HELP),
            }
        };
        index = answered.end;
        choices[answered].iter_mut().for_each(|choice| choice.is_chosen = is_chosen);
    }
    let has_any = choices.iter().any(|choice| choice.is_chosen);
    options.choices = Some(choices);
    Ok(has_any.then_some(options))
}

fn what(choice: &Choice) -> String {
    let path = output::path(&choice.path);
    match choice.action {
        _ if choice.hunk.is_some() => "this hunk".into(),
        None if choice.changes == 0 => format!("the changes to git's own files in {path}/"),
        None => format!("{} in {path}/", count(choice.changes, "change")),
        Some(Action::Added) => format!("the new {path}"),
        Some(Action::Deleted) => format!("the deletion of {path}"),
        Some(Action::Renamed) => format!("the rename to {path}"),
        Some(_) => format!("the change to {path}"),
    }
}
