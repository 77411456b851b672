//! What every verb starts from: the tree, with any interrupted commit finished, and the attempt that is meant.

use std::path::PathBuf;

use overlay_run::{Tree, TreeOptions};

use super::args::{Global, Which};
use super::output::{Failure, headline, say};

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
        options.tree.clone_from(&self.tree);
        Tree::find(".", &options)
    }

    /// The best name for the tree where it could not be found.
    pub fn intended_tree(&self) -> PathBuf {
        std::path::absolute(self.tree.clone().unwrap_or_else(|| ".".into())).unwrap_or_default()
    }

    /// Says that all went well, unless asked to be quiet.
    pub fn tell(&self, message: &str) {
        if !self.quiet {
            say(&headline(message));
        }
    }
}

impl Which {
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
