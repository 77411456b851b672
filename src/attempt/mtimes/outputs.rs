//! Finds the build outputs that must keep their old times. One that is older than some source in the tree may be out of
//! date, and a new time would hide that.

use std::collections::HashSet;

use crate::attempt::tree::Tree;
use crate::change::{Authors, Content, Opened, RelPath, Version};
use crate::git::{self, Baseline, Disposition, Label};
use crate::sys::dir::Dir;
use crate::sys::stat::{Kind, Time};

/// The search for a newer source gives up after so many entries, and assumes that there is one.
const MOST_ENTRIES: usize = 200_000;
/// A file is binary if there is a NUL in so many of its first bytes.
const SAMPLE: usize = 1024;

/// A file that is about to appear at a path.
pub struct IncomingFile {
    pub path: RelPath,
    pub mtime: Time,
    pub size: u64,
    /// What the path had until now.
    pub replaced: Option<Version>,
    /// It changes the contents at the path, and not only the mtime.
    pub is_change: bool,
    /// The attempt added the path.
    pub is_new: bool,
    /// Who changed the path.
    pub by: Authors,
    /// Its contents, or `None` if they are those of a file in the tree.
    pub content: Option<Content>,
}

/// For each of `incoming`, whether it looks like an output and is older than a source that is not among them.
pub fn maybe_stale(
    tree: &Tree,
    dir: &Dir,
    contents: &Dir,
    incoming: &[IncomingFile],
    has_unseen_changes: bool,
) -> Vec<bool> {
    if incoming.is_empty() {
        return Vec::new();
    }
    let baseline = Baseline::take(&tree.layout);
    let label = |paths: &[(RelPath, bool, bool)]| git::label(&tree.layout, &baseline, paths);
    let labels = label(&Vec::from_iter(incoming.iter().map(|file| (file.path.clone(), true, false))));
    let outputs =
        Vec::from_iter(incoming.iter().zip(labels).map(|(file, label)| is_output(file, label, dir, contents)));
    let oldest = incoming.iter().zip(&outputs).filter(|(_, is_output)| **is_output).map(|(file, _)| file.mtime).min();
    let Some(oldest) = oldest.filter(|_| !has_unseen_changes) else { return outputs };
    let Some(newest) = newest_source(dir, tree, incoming, oldest, label) else { return outputs };
    incoming.iter().zip(outputs).map(|(file, is_output)| is_output && file.mtime < newest).collect()
}

fn is_output(file: &IncomingFile, label: Label, dir: &Dir, contents: &Dir) -> bool {
    let is_verifier = |step: &str| step == "score" || step.starts_with("verify:");
    let by_verifiers = !file.by.steps.is_empty() && file.by.steps.iter().all(|step| is_verifier(step));
    // An ignored dotfile at the top, such as `.env`, holds settings.
    let is_setting = file.path.starts_with(b".") && file.path.names().count() == 1;
    label.disposition != Disposition::Tracked
        && (file.is_new || by_verifiers || (label.ignored && !is_setting) || is_binary(file, dir, contents))
}

fn is_binary(file: &IncomingFile, dir: &Dir, contents: &Dir) -> bool {
    let opened = match &file.content {
        Some(content) => content.open(contents),
        None if matches!(dir.stat(&file.path), Ok(Some(found)) if found.kind() == Kind::File) => {
            dir.file(&file.path).map(Opened::File)
        }
        None => return false,
    };
    opened.and_then(|opened| opened.read_at(0, SAMPLE)).is_ok_and(|start| start.contains(&0))
}

/// The latest mtime among the files that are not ignored and not among `incoming`, and at least `floor`. `None` if the
/// tree is too large to tell.
fn newest_source(
    dir: &Dir,
    tree: &Tree,
    incoming: &[IncomingFile],
    floor: Time,
    label: impl Fn(&[(RelPath, bool, bool)]) -> Vec<Label>,
) -> Option<Time> {
    let state = RelPath::within(tree.path(), tree.store.state_dir());
    let left_out: HashSet<_> = incoming.iter().map(|file| &file.path).chain(&state).collect();
    let (mut level, mut newest, mut room) = (vec![RelPath::root()], floor, MOST_ENTRIES);
    // A level at a time, so that git is asked about many paths at once.
    while !level.is_empty() {
        let (mut paths, mut times) = (Vec::new(), Vec::new());
        for parent in level.drain(..) {
            let Ok(opened) = dir.dir(&parent) else { continue };
            for name in opened.list(b"").unwrap_or_default().iter().filter(|name| name[..] != *b".git") {
                room = room.checked_sub(1)?;
                let (path, Ok(Some(found))) = (parent.join(name), opened.stat(name)) else { continue };
                let is_dir = found.kind() == Kind::Dir;
                if (is_dir || found.mtime > newest) && !left_out.contains(&path) {
                    paths.push((path, true, is_dir));
                    times.push(found.mtime);
                }
            }
        }
        let labels = label(&paths);
        for (((path, _, is_dir), mtime), _) in
            paths.into_iter().zip(times).zip(labels).filter(|(_, label)| !label.ignored)
        {
            if is_dir { level.push(path) } else { newest = newest.max(mtime) }
        }
    }
    Some(newest)
}
