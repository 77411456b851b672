//! The options that verbs share, and what they select: the tree and the kept attempt.

use std::path::PathBuf;
use std::time::Duration;

use overlay_run::{AttemptOptions, Retention, Tree, TreeOptions};

use super::output::{Failure, headline, say};
use super::values;

// Options that every verb takes.
#[derive(Debug, clap::Args)]
pub struct Global {
    /// The tree [default: the git work tree around the current directory, else that directory]
    #[arg(long, value_name = "DIR", global = true)]
    pub tree: Option<PathBuf>,
    /// Take options from `[profile.NAME]` in your config file or the tree's .overlay-run.toml; flags win
    #[arg(short, long, value_name = "NAME", global = true)]
    pub profile: Option<String>,
    /// Say nothing unless something goes wrong
    #[arg(short, long, global = true, overrides_with = "verbose")]
    pub quiet: bool,
    /// List every change, the steps and the mount's request counts
    #[arg(short, long, global = true)]
    pub verbose: bool,
    /// From the user's config. Only `gc` has flags for it.
    #[arg(skip)]
    pub retention: Retention,
}

// Names a kept attempt.
#[derive(Debug, clap::Args)]
pub struct Which {
    /// The attempt [default: the only one that is kept or live]
    pub name: Option<String>,
}

// How a verb's own calls of git behave.
#[derive(Debug, clap::Args)]
pub struct GitCalls {
    /// A shorter limit for each call of git than its usual 30s, or 5m for a push; also the limit for a verifier
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    timeout: Option<Duration>,
    /// Let git ask for credentials on the terminal
    #[arg(long)]
    allow_prompts: bool,
    /// For hosts without user namespaces: run git in a mount at a private path
    #[arg(long)]
    elsewhere: bool,
}

impl GitCalls {
    /// For opening the kept attempt `name`.
    pub fn options(&self, name: String) -> AttemptOptions {
        let mut options = AttemptOptions::default();
        (options.name, options.git_timeout, options.allow_prompts) = (Some(name), self.timeout, self.allow_prompts);
        options.elsewhere = self.elsewhere;
        options
    }
}

impl Global {
    /// The tree, ready for use.
    pub fn open_tree(&self) -> overlay_run::Result<Tree> {
        let tree = self.find_tree()?;
        if let Some(recovery) = tree.recover()? {
            say(&headline(&format!("{recovery}.")));
        }
        Ok(tree)
    }

    pub fn find_tree(&self) -> overlay_run::Result<Tree> {
        let mut options = TreeOptions::default();
        (options.tree, options.retention) = (self.tree.clone(), self.retention);
        Tree::find(".", &options)
    }

    /// The path to report for the tree when finding it failed.
    pub fn intended_tree(&self) -> PathBuf {
        std::path::absolute(self.tree.clone().unwrap_or_else(|| ".".into())).unwrap_or_default()
    }

    /// Prints a message of success, unless `--quiet` was given.
    pub fn tell(&self, message: &str) {
        if !self.quiet {
            say(&headline(message));
        }
    }
}

impl Which {
    /// As [`Self::resolve`], but a running attempt counts if there is no other.
    pub fn resolve_or_running(&self, tree: &Tree) -> Result<String, Failure> {
        self.resolve(tree).or_else(|failure| match &tree.attempts()?[..] {
            [only] => Ok(only.name.clone()),
            _ => Err(failure),
        })
    }

    pub fn resolve(&self, tree: &Tree) -> Result<String, Failure> {
        if let Some(name) = &self.name {
            return Ok(name.clone());
        }
        let names: Vec<_> = tree.kept()?.into_iter().map(|kept| kept.name).collect();
        match &names[..] {
            [only] => Ok(only.clone()),
            [] => Err(Failure::new("this tree has no kept attempt", "`overlay-run --keep -- COMMAND` makes one")),
            _ => Err(Failure::usage(
                format!("this tree has {} kept attempts", names.len()),
                format!("name one of them: {}", names.join(", ")),
            )),
        }
    }
}
