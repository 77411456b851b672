//! Compares two states of one attempt.

use std::path::PathBuf;

use crate::attempt::diff::diff_between;
use crate::attempt::tree::Tree;
use crate::attempt::work::Work;
use crate::error::Result;
use crate::report::FileDiff;
use crate::store::Name;
use crate::sys::dir::Dir;
use crate::sys::stat::Time;

/// Two states of one attempt.
pub struct Comparison {
    tree: Tree,
    from: Work,
    to: Work,
    contents: Dir,
}

impl Tree {
    /// Reads the attempt `name`, which may be kept, running or live, at two of its runs or checkpoints. Number 0 is its
    /// start. If `to` is `None`, the second state is the present one.
    pub fn compare(&self, name: &str, from: usize, to: Option<usize>) -> Result<Comparison> {
        let name = Name::new(name)?;
        self.recover()?;
        if to.is_none() {
            self.flush(&name, true);
        }
        let (latest, contents) = self.store.peek_running(&name)?;
        let read = |manifest| Work::from_logged(manifest, &contents, Time::now()).map(|(work, _)| work);
        let latest = read(latest)?;
        let at = |number| match number {
            0 => Work::new(self),
            number => read(self.store.peek_at(&name, number)?.0),
        };
        let (from, mut to) = (at(from)?, to.map_or_else(|| Ok(latest.clone()), at)?);
        // Git's filters must run in the sandbox if either state was written in one.
        to.history.sandbox = latest.history.sandbox;
        Ok(Comparison { tree: self.clone(), from, to, contents })
    }
}

impl Comparison {
    /// The patch that turns the first state into the second. `paths` are as for [`crate::KeptView::diff`].
    pub fn diff(&self, paths: &[PathBuf]) -> Result<impl Iterator<Item = Result<FileDiff>> + use<'_>> {
        diff_between(&self.tree, &self.from, &self.to, &self.contents, paths)
    }
}
