//! Summarises for a report what an attempt does to `HEAD`, the refs and the index.

use super::context::GitFiles;
use super::edit::is_changed;
use super::refs::Checkout;
use super::view::View;
use crate::change::ChangeSet;
use crate::sys::dir::Dir;

/// What changes do to the tree's own repository.
#[derive(Default)]
pub struct Summary {
    pub head: Option<[Option<String>; 2]>,
    pub refs: Vec<String>,
    pub index: bool,
}

impl GitFiles<'_> {
    /// Summarises `changes` before they land. Call [`Self::observe`] on them first.
    pub fn summary(&self, changes: &ChangeSet) -> Summary {
        self.sum_up(changes, false)
    }

    /// As [`Self::summary`], but compares with the repository's current state. It shows what `--force` would overwrite.
    pub fn summary_if_forced(&self, changes: &ChangeSet) -> Summary {
        self.sum_up(changes, true)
    }

    fn sum_up(&self, changes: &ChangeSet, is_forced: bool) -> Summary {
        let (number, checkout) = self.checkout(changes).unwrap_or_else(|| (0, Checkout::at_the_top()));
        let Some(given) = changes.roots.get(number) else { return Summary::default() };
        let Ok(tree) = Dir::open(given.root.path()) else { return Summary::default() };
        let old = if is_forced { View::now(&tree) } else { View::before(&tree, given, self.contents) };
        let views = [old, View::after(&tree, given, self.contents)];
        let head = checkout.moves_head(given, &views).then(|| views.map(|view| checkout.head(&view).commit));
        Summary {
            head: head.filter(|[old, new]| old != new),
            refs: checkout.changed_refs(given, &views),
            index: is_changed(given, &checkout.index()),
        }
    }
}
