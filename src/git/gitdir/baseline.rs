//! Takes a snapshot of the index and `HEAD` when a run begins, so that later changes can be compared with it.

use std::io::ErrorKind;
use std::sync::Arc;

use super::refs::{Checkout, Head};
use super::view::View;
use crate::git::index::Index;
use crate::git::layout::{Layout, Repository};
use crate::sys::dir::Dir;
use crate::sys::stat::Time;

/// The index and `HEAD` as they were when the attempt began.
#[derive(Debug)]
pub struct Baseline {
    pub index: Option<Arc<Index>>,
    pub(super) start: RunStart,
}

impl Baseline {
    pub fn take(layout: &Layout) -> Self {
        Self { start: RunStart::take(layout), index: layout.repository.as_ref().and_then(open_index).map(Arc::new) }
    }

    /// Starts reading the index in the background, so that labelling need not wait for it.
    pub fn read_ahead(&self) {
        self.index.iter().for_each(Index::read_ahead);
    }
}

/// The start time of a run, and `HEAD` of the tree's own repository then. For any other repository, only the time is
/// available to tell whether its files changed.
#[derive(Debug)]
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
