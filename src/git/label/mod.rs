//! Labels each changed path with its git status before the attempt: tracked, untracked or new, and whether ignored.
//!
//! Labels are only for reports, so labelling never fails. If the index cannot be read, a path counts as untracked.

mod ignore;
pub(super) mod replaceable;

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use self::ignore::Ignores;
use super::gitdir::baseline::{Baseline, open_index};
use super::index::Index;
use super::layout::{Layout, Repository};
use crate::change::RelPath;
use crate::sys::dir::Dir;

/// What a path was before the attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Disposition {
    /// The path, or something beneath it, was in git's index.
    Tracked,
    /// It was on disk but not in the index, so git could not bring it back.
    UntrackedExisting,
    /// It was neither on disk nor in the index.
    New,
}

/// The git status of a changed path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub disposition: Disposition,
    /// Whether the real tree's ignore rules match it, whatever the attempt did to them. A tracked path never is.
    pub ignored: bool,
}

/// Labels each of `paths`, given as: the path in the tree, whether it was on disk, and whether it is a directory.
///
/// Call it before the commit. A path in a submodule or a nested repository is looked up in that repository's current
/// index.
pub fn label(layout: &Layout, baseline: &Baseline, paths: &[(RelPath, bool, bool)]) -> Vec<Label> {
    let untracked = |existed| if existed { Disposition::UntrackedExisting } else { Disposition::New };
    let mut labels: Vec<_> =
        paths.iter().map(|&(_, existed, _)| Label { disposition: untracked(existed), ignored: false }).collect();
    if paths.is_empty() {
        return labels;
    }
    let nested = nested_repositories(layout, paths);

    if let Some(repository) = &layout.repository
        && let Some(prefix) = RelPath::within(&repository.work_tree, &layout.tree)
    {
        // The outer repository is asked about every path. It may track files in a directory that later became a
        // repository.
        let mut lookups: Vec<_> = (paths.iter().enumerate())
            .map(|(number, (path, _, is_dir))| Lookup { number, path: prefix.join(path), is_dir: *is_dir })
            .collect();
        mark_tracked(repository, baseline.index.as_deref(), &lookups, &mut labels);
        let mut elsewhere = vec![false; paths.len()];
        nested.values().flat_map(|(_, lookups)| lookups).for_each(|lookup| elsewhere[lookup.number] = true);
        lookups.retain(|lookup| !elsewhere[lookup.number]);
        mark_ignored(repository, lookups, &mut labels);
    }
    for (repository, lookups) in nested.into_values() {
        mark_tracked(&repository, open_index(&repository).as_ref(), &lookups, &mut labels);
        mark_ignored(&repository, lookups, &mut labels);
    }
    labels
}

/// A path within one repository's work tree, and the position of its label in the result.
struct Lookup {
    number: usize,
    path: RelPath,
    is_dir: bool,
}

/// Finds the nested repositories, keyed by directory. Each comes with the paths for which it is the innermost one.
fn nested_repositories(
    layout: &Layout,
    paths: &[(RelPath, bool, bool)],
) -> BTreeMap<RelPath, (Repository, Vec<Lookup>)> {
    let mut nested = BTreeMap::new();
    let Ok(tree) = Dir::open(&layout.tree) else { return nested };
    let mut nearest = HashMap::from([(RelPath::root(), None)]);
    for (number, (path, _, is_dir)) in paths.iter().enumerate() {
        let mut unseen = Vec::new();
        let known = path.ancestors().find_map(|dir| {
            let known = nearest.get(&dir).cloned();
            unseen.extend(known.is_none().then_some(dir));
            known
        });
        let mut top: Option<RelPath> = known.flatten();
        for dir in unseen.into_iter().rev() {
            // Checking through the directory descriptor first avoids following a symlink in the path.
            if matches!(tree.stat(&dir.join(b".git")), Ok(Some(_)))
                && let Some(repository) = Repository::at(&layout.tree.join(dir.as_path()))
            {
                nested.insert(dir.clone(), (repository, Vec::new()));
                top = Some(dir.clone());
            }
            nearest.insert(dir, top.clone());
        }
        if let Some(top) = top
            && let (Some((_, lookups)), Some(path)) = (nested.get_mut(&top), path.strip(&top).and_then(RelPath::new))
        {
            lookups.push(Lookup { number, path, is_dir: *is_dir });
        }
    }
    nested.retain(|_, (_, lookups)| !lookups.is_empty());
    nested
}

fn mark_tracked(repository: &Repository, index: Option<&Index>, lookups: &[Lookup], labels: &mut [Label]) {
    let Some(index) = index else { return };
    let paths: Vec<&[u8]> = lookups.iter().map(|lookup| &lookup.path[..]).collect();
    match index.tracks(repository, &paths) {
        Ok(answers) => {
            // The top of the work tree has no entry of its own.
            for (lookup, _) in lookups.iter().zip(answers).filter(|(lookup, yes)| *yes || lookup.path.is_empty()) {
                labels[lookup.number].disposition = Disposition::Tracked;
            }
        }
        Err(error) => tracing::warn!("tracked files are shown as untracked: {error}"),
    }
}

fn mark_ignored(repository: &Repository, mut lookups: Vec<Lookup>, labels: &mut [Label]) {
    lookups.retain(|lookup| labels[lookup.number].disposition != Disposition::Tracked);
    if lookups.is_empty() {
        return;
    }
    let work_tree = match Dir::open(&repository.work_tree) {
        Ok(dir) => dir,
        Err(error) => return tracing::warn!("cannot read ignore rules in {}: {error}", repository.work_tree.display()),
    };
    lookups.sort_by(|one, other| one.path.cmp(&other.path));
    let mut ignores = Ignores::new(repository, &work_tree);
    for lookup in lookups {
        labels[lookup.number].ignored = ignores.is_ignored(&lookup.path, lookup.is_dir);
    }
}
