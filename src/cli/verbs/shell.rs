//! `shell`: work by hand inside an attempt.

use overlay_run::{AttemptOptions, AttemptState, Ending, ExecOptions, KeptAttempt, Sandbox, StartOptions, Step};

use super::live::exec;
use crate::cli::context::{Global, Which};
use crate::cli::daemons;
use crate::cli::output::Failure;
use crate::cli::run_options::StepOptions;
use crate::cli::summary;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The attempt to join, continue or begin [default: the only kept one, or a new one if there is none]
    name: Option<String>,
    #[command(flatten)]
    steps: StepOptions,
}

pub fn run(global: &Global, args: &Args) -> Result<i32, Failure> {
    let tree = global.open_tree()?;
    let mut options = args.steps.for_attempt();
    if options.sandbox.is_none() {
        // Any agent may be started by hand.
        daemons::warn(&["claude", "codex"]);
    }
    let is_new = args.name.is_none() && tree.kept()?.is_empty();
    options.name = (!is_new).then(|| Which { name: args.name.clone() }.resolve(&tree)).transpose()?;
    let shell = std::env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or_else(|| "sh".into());
    let is_live = |kept: &KeptAttempt| Some(&kept.name) == options.name.as_ref() && kept.state == AttemptState::Live;
    if let Some(KeptAttempt { name, .. }) = tree.kept()?.into_iter().find(is_live) {
        let mut joining = ExecOptions::default();
        // A plain `--sandbox` is met by any sandbox. Other options cannot be, and `start` refuses them.
        joining.needs_sandbox = options.sandbox.take_if(|sandbox| *sandbox == Sandbox::default()).is_some();
        joining.allow_prompts = true;
        let mut asked = StartOptions::default();
        asked.attempt = options;
        let live = if asks_more(&asked.attempt) { tree.start(&asked)? } else { tree.join(&name)? };
        global.tell(&format!("a shell in the live attempt {name}, with the options that it was started with."));
        return exec::execute(global, &live, Step::new("shell", [shell]), &joining);
    }
    (options.allow_prompts, options.keep_if_interrupted) = (true, true);
    let _signals = overlay_run::forward_signals(&options.control)?;
    let mut attempt = tree.begin(&options)?;
    global.tell(&format!(
        "a shell in the attempt {}. Exit it to keep what you did; the tree stays untouched.",
        attempt.name()
    ));
    let ended = attempt.run(Step::new("shell", [shell]))?;
    let report = attempt.end(Ending::Keep);
    summary::tell(&report, global);
    let is_kept = report.outcome == overlay_run::Outcome::Kept;
    Ok(if is_kept { ended.exit_code } else { report.verdict.exit_code })
}

fn asks_more(
    AttemptOptions { sandbox, keep_git_env, elsewhere, max_size, max_files, cover, .. }: &AttemptOptions,
) -> bool {
    sandbox.is_some() || !cover.is_empty() || *keep_git_env || *elsewhere || max_size.or(*max_files).is_some()
}
