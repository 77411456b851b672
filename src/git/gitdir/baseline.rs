//! Takes a snapshot of the index and `HEAD` when a run begins, so that later changes can be compared with it.

use std::fs::File;
use std::io::ErrorKind;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::refs::{Checkout, Head};
use super::view::View;
use crate::change::{RelPath, Version};
use crate::git::index::Index;
use crate::git::layout::{Layout, Repository};
use crate::sys::dir::Dir;
use crate::sys::stat::{Stat, Time};

/// The index and `HEAD` as they were when the attempt began.
#[derive(Clone, Debug)]
pub struct Baseline {
    pub index: Option<Arc<Index>>,
    pub(super) start: RunStart,
}

/// A [`Baseline`] as it is stored. Of the index it has only the version.
#[derive(Serialize, Deserialize)]
pub struct SavedBaseline {
    time: Time,
    branch: Option<RelPath>,
    commit: Option<String>,
    index: Option<Version>,
}

impl SavedBaseline {
    /// Whether both have the same `HEAD` and index.
    pub fn is_same_state(&self, other: &Self) -> bool {
        (&self.branch, &self.commit, self.index) == (&other.branch, &other.commit, other.index)
    }
}

impl Baseline {
    pub fn take(layout: &Layout) -> Self {
        Self { start: RunStart::take(layout), index: layout.repository.as_ref().and_then(open_index).map(Arc::new) }
    }

    pub fn save(&self) -> SavedBaseline {
        let RunStart { time, head: Head { branch, commit } } = self.start.clone();
        let index = self.index.as_ref().and_then(|index| Stat::of(&index.file).ok());
        SavedBaseline { time, branch, commit, index: index.as_ref().map(Version::from) }
    }

    /// `copy` has the index that `saved` names. It is used only if git has replaced that index since.
    pub fn restore(layout: &Layout, saved: &SavedBaseline, copy: Option<File>) -> Self {
        let index = saved.index.zip(layout.repository.as_ref()).and_then(|(version, repository)| {
            let now = open_index(repository);
            let is_same = |index: &Index| Stat::of(&index.file).is_ok_and(|found| version.matches(&found));
            let is_whole = |copy: &File| Stat::of(copy).is_ok_and(|found| found.size == version.size);
            let copy = copy.filter(|copy| is_whole(copy) && !now.as_ref().is_some_and(is_same));
            copy.map(|copy| Index::in_file(copy, repository)).or(now)
        });
        let head = Head { branch: saved.branch.clone(), commit: saved.commit.clone() };
        Self { index: index.map(Arc::new), start: RunStart { time: saved.time, head } }
    }
}

/// The start time of a run, and `HEAD` of the tree's own repository then. For any other repository, only the time is
/// available to tell whether its files changed.
#[derive(Clone, Debug)]
pub struct RunStart {
    pub time: Time,
    pub head: Head,
}

impl RunStart {
    pub fn take(layout: &Layout) -> Self {
        let head = |repository: &Repository| {
            let (root, checkout) =
                layout.roots.iter().find_map(|root| Some((root, Checkout::within(root, repository)?)))?;
            Some(checkout.head(&View::now(&Dir::open(root).ok()?)))
        };
        Self { time: Time::now(), head: layout.started_in.as_ref().and_then(head).unwrap_or_default() }
    }
}

/// Opens the index, if there is one. Any other failure is logged as a warning.
pub fn open_index(repository: &Repository) -> Option<Index> {
    match Index::open(repository) {
        Ok(index) => Some(index),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => {
            let git_dir = repository.git_dir.display();
            tracing::warn!("tracked files will be shown as untracked: cannot open the index in {git_dir}: {error}");
            None
        }
    }
}
