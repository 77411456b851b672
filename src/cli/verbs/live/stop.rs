//! `stop`: end a live attempt's processes and its server, or the tree's warm mount.

use overlay_run::{AttemptState, StopOptions};

use crate::cli::context::{Global, Which};
use crate::cli::output::{self, Failure};
use crate::cli::summary;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The live attempt [default: the only one]
    name: Option<String>,
    /// End the tree's warm mount instead
    #[arg(long, conflicts_with = "name")]
    warm: bool,
}

pub fn run(global: &Global, args: Args) -> Result<i32, Failure> {
    let tree = global.open_tree()?;
    if args.warm {
        global.tell(if tree.stop_warm()? { "stopped the warm mount." } else { "this tree has no warm mount." });
        return Ok(0);
    }
    let name = match args.name {
        Some(name) => name,
        None => match &Vec::from_iter(tree.kept()?.into_iter().filter(|it| it.state == AttemptState::Live))[..] {
            [only] => only.name.clone(),
            _ => Which { name: None }.resolve(&tree)?,
        },
    };
    if let Some(warnings) = tree.stop(&name, &StopOptions::default())? {
        global.tell(&format!("stopped {name}. It is kept, and the tree is untouched."));
        output::say(&summary::note_lines(&warnings));
        return Ok(0);
    }
    match tree.attempts()?.into_iter().find(|listed| listed.name == name).map(|listed| listed.state) {
        Some(AttemptState::Kept) => global.tell(&format!("{name} is not live. It is kept.")),
        Some(_) => {
            return Err(Failure::new(format!("{name} is running, and not live"), "interrupt its run, or wait for it"));
        }
        None => {
            let message = format!("this tree has no live attempt named {name}");
            return Err(Failure::new(message, "`overlay-run list` shows the attempts"));
        }
    }
    Ok(0)
}
