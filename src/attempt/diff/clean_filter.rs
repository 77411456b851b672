//! Converts files to the form in which git stores them, without letting a clean filter write to the real roots.
//!
//! A filter runs in a throwaway attempt over the unchanged tree. So it uses the tree's attributes, settings and
//! scripts, never the attempt's, and whatever it writes is rolled back. For a sandboxed attempt, the filter runs in a
//! sandbox too.

use crate::attempt::Attempt;
use crate::attempt::options::AttemptOptions;
use crate::attempt::tree::Tree;
use crate::attempt::work::Work;
use crate::change::RelPath;
use crate::error::Result;
use crate::git::Format;
use crate::git::{Git, Place};
use crate::sandbox::SandboxHistory;

pub struct CleanFilter {
    tree: Tree,
    sandbox: Option<SandboxHistory>,
    /// Begun for the first file that has a filter.
    throwaway: Option<Attempt>,
}

impl CleanFilter {
    pub fn new(tree: &Tree, sandbox: Option<SandboxHistory>) -> Self {
        Self { tree: tree.clone(), sandbox, throwaway: None }
    }

    /// What git would store for a file at `path` that holds `bytes`. If it cannot convert them, they stay as they are,
    /// so that the change can still be read.
    pub fn clean(&mut self, format: &Format, path: &RelPath, bytes: Vec<u8>) -> Vec<u8> {
        let converted = match format.runs_filter(path) {
            true => self.filter(format, path, &bytes).map(Some),
            false => format.convert(path, &bytes),
        };
        let converted = converted.inspect_err(|error| tracing::warn!("the patch for {path} may not apply: {error}"));
        converted.ok().flatten().unwrap_or(bytes)
    }

    fn filter(&mut self, format: &Format, path: &RelPath, bytes: &[u8]) -> Result<Vec<u8>> {
        let attempt = match self.throwaway.take() {
            Some(attempt) => attempt,
            None => self.begin()?,
        };
        let attempt = self.throwaway.insert(attempt);
        let (variables, control) = (attempt.environment(&[], Vec::new()), attempt.options.control.clone());
        let mounted = &*attempt.mount()?;
        let run = |launch| mounted.run("filter", launch, &control);
        let git = Git::new(&self.tree.layout, Place::Inside(&run), variables.into_iter().collect(), false, None)?;
        format.convert_with(&git, path, bytes)
    }

    fn begin(&self) -> Result<Attempt> {
        let options = AttemptOptions { no_trash: true, ..AttemptOptions::default() };
        let mut attempt = Attempt::new(&self.tree, self.tree.store.lock_attempt(None)?, &options)?;
        attempt.work.history.sandbox.clone_from(&self.sandbox);
        let Work { history, changes, .. } = &mut attempt.work;
        SandboxHistory::carry_over(
            &mut history.sandbox,
            changes,
            || Ok(None),
            &mut attempt.options.sandbox,
            &self.tree.start,
        )?;
        // The host may allow no user namespaces.
        attempt.options.elsewhere = self.sandbox.is_none() && attempt.mount().is_err();
        Ok(attempt)
    }
}
