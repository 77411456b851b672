//! Saying what each changed path was before the attempt.
//!
//! Labels inform and never protect, so labelling cannot fail: a path that git cannot vouch for counts as untracked.

mod ignore;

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
    /// Git's index had it, or something beneath it.
    Tracked,
    /// It was on disk but not in the index, so git could not bring it back.
    UntrackedExisting,
    /// It was neither on disk nor in the index.
    New,
}

/// What git makes of a changed path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub disposition: Disposition,
    /// By the tree's rules, not the attempt's. A tracked path is never ignored.
    pub ignored: bool,
}

/// Labels each of `paths`, given as: the path in the tree, whether it was on disk, and whether it is a directory.
///
/// Call it before the commit. A path in a submodule or a nested repository is judged by that repository, as it is now.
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
        // It is asked about every path, since it may track files in a directory that later became a repository.
        let mut questions: Vec<_> = (paths.iter().enumerate())
            .map(|(number, (path, _, is_dir))| Question { number, path: prefix.join(path), is_dir: *is_dir })
            .collect();
        mark_tracked(repository, baseline.index.as_deref(), &questions, &mut labels);
        let mut elsewhere = vec![false; paths.len()];
        nested.values().flat_map(|(_, questions)| questions).for_each(|question| elsewhere[question.number] = true);
        questions.retain(|question| !elsewhere[question.number]);
        mark_ignored(repository, questions, &mut labels);
    }
    for (repository, questions) in nested.into_values() {
        mark_tracked(&repository, open_index(&repository).as_ref(), &questions, &mut labels);
        mark_ignored(&repository, questions, &mut labels);
    }
    labels
}

/// A path within one repository's work tree, and the place of its label.
struct Question {
    number: usize,
    path: RelPath,
    is_dir: bool,
}

/// The repositories beneath the top of the tree, by directory, each with the paths to which it is the nearest.
fn nested_repositories(
    layout: &Layout,
    paths: &[(RelPath, bool, bool)],
) -> BTreeMap<RelPath, (Repository, Vec<Question>)> {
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
            // Asking the descriptor first keeps a symlink on the way from being followed.
            if matches!(tree.stat(&dir.join(b".git")), Ok(Some(_)))
                && let Some(repository) = Repository::at(&layout.tree.join(dir.as_path()))
            {
                nested.insert(dir.clone(), (repository, Vec::new()));
                top = Some(dir.clone());
            }
            nearest.insert(dir, top.clone());
        }
        if let Some(top) = top
            && let (Some((_, questions)), Some(path)) = (nested.get_mut(&top), path.strip(&top).and_then(RelPath::new))
        {
            questions.push(Question { number, path, is_dir: *is_dir });
        }
    }
    nested.retain(|_, (_, questions)| !questions.is_empty());
    nested
}

fn mark_tracked(repository: &Repository, index: Option<&Index>, questions: &[Question], labels: &mut [Label]) {
    let Some(index) = index else { return };
    let paths: Vec<&[u8]> = questions.iter().map(|question| &question.path[..]).collect();
    match index.tracks(repository, &paths) {
        Ok(answers) => {
            // The top of the work tree has no entry of its own.
            for (question, _) in
                questions.iter().zip(answers).filter(|(question, yes)| *yes || question.path.is_empty())
            {
                labels[question.number].disposition = Disposition::Tracked;
            }
        }
        Err(error) => tracing::warn!("tracked files are shown as untracked: {error}"),
    }
}

fn mark_ignored(repository: &Repository, mut questions: Vec<Question>, labels: &mut [Label]) {
    questions.retain(|question| labels[question.number].disposition != Disposition::Tracked);
    if questions.is_empty() {
        return;
    }
    let work_tree = match Dir::open(&repository.work_tree) {
        Ok(dir) => dir,
        Err(error) => return tracing::warn!("cannot read ignore rules in {}: {error}", repository.work_tree.display()),
    };
    questions.sort_by(|one, other| one.path.cmp(&other.path));
    let mut ignores = Ignores::new(repository, &work_tree);
    for question in questions {
        labels[question.number].ignored = ignores.is_ignored(&question.path, question.is_dir);
    }
}
