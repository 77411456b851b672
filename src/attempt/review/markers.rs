//! Tracks the conflict markers that `resolve` wrote, so that none lands.

use serde::{Deserialize, Serialize};

use crate::change::{Body, ChangeSet, RelPath};
use crate::git::{LARGEST_MERGED, MARKERS};
use crate::sys::dir::Dir;

/// Both sides of a merge, with room for what was added since.
const LARGEST: u64 = 4 * LARGEST_MERGED;

/// A file into which markers were written.
#[derive(Clone, Serialize, Deserialize)]
pub struct MarkedFile {
    root: usize,
    /// Its path in the attempt then, and in the tree. By the second it is found after a rename.
    paths: [RelPath; 2],
    /// How many lines look like each of the [`MARKERS`] without being one, as does the underline of a heading.
    lookalikes: [usize; 3],
}

impl MarkedFile {
    /// `sides` are the texts that were merged: the base, the attempt's and the tree's.
    pub fn new(root: usize, paths: [RelPath; 2], sides: [&[u8]; 3]) -> Self {
        let [base, ours, theirs] = sides.map(count);
        let both =
            |kind: usize| (ours[kind] + theirs[kind]).saturating_sub(base[kind].max(ours[kind].min(theirs[kind])));
        Self { root, paths, lookalikes: [0, 1, 2].map(|kind| both(kind).max(ours[kind]).max(theirs[kind])) }
    }
}

/// The files of `changes` that still have a marker, each with the number of its root. One that cannot be read is left
/// for the check of damage.
pub fn left(marked: &[MarkedFile], changes: &ChangeSet, contents: &Dir) -> Vec<(usize, RelPath)> {
    let mut found = Vec::new();
    for (root, changes) in changes.roots.iter().enumerate().filter(|_| !marked.is_empty()) {
        for (path, node) in &changes.after {
            let Body::File { content, size: ..=LARGEST } = &node.body else { continue };
            let is_it = |MarkedFile { root: its, paths, .. }: &&MarkedFile| {
                *its == root && (*path == paths[0] || node.from.as_ref() == Some(&paths[1]))
            };
            // A copy cannot be followed, nor can a file that an editor replaced and that then moved. So any other file
            // is known by the two markers that have names.
            let allowed = marked.iter().find(is_it).map_or([0, usize::MAX, 0], |file| file.lookalikes);
            let text = content.open(contents).and_then(|opened| opened.read()).unwrap_or_default();
            if count(&text).into_iter().zip(allowed).any(|(now, allowed)| now > allowed) {
                found.push((root, path.clone()));
            }
        }
    }
    found
}

fn count(text: &[u8]) -> [usize; 3] {
    MARKERS
        .map(|marker| text.split(|&byte| byte == b'\n').filter(|line| line.trim_ascii() == marker.as_bytes()).count())
}
