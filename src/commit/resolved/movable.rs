//! Restates a landing so that every node that it moves can be moved by a rename.

use std::collections::BTreeSet;
use std::io;

use super::Landing;
use super::directory_moves;
use crate::change::{Altered, Body, Content, Node, RelPath};
use crate::commit::disk::errors::at;
use crate::commit::disk::metadata::merged;
use crate::sys::stat::Kind;

pub fn restate(landing: &mut Landing) -> io::Result<()> {
    let mut moved = directory_moves::moved_directories(landing);
    if directory_moves::is_needed(landing) {
        directory_moves::spell_out_moves(landing, moved)?;
        // For the mount points among them, while the directories still count as leaving.
        visit_parents(landing)?;
        directory_moves::leave_directories_in_place(landing);
    } else if !moved.is_empty() {
        visit_parents(landing)?;
        // A directory goes to another quota project or encryption policy entry by entry.
        let mount = |dir: &RelPath| landing.parent(dir).ok().map(|stat| stat.mount);
        moved.retain(|(from, to)| {
            landing.crosses(from, to).unwrap_or(false)
                && mount(&from.parent().unwrap_or_default()) == mount(&landing.anchor(to))
        });
        directory_moves::spell_out_moves(landing, moved)?;
    }
    visit_parents(landing)?;
    copy_what_cannot_move(landing)
}

/// Looks at each directory that holds a changed path.
fn visit_parents(landing: &mut Landing) -> io::Result<()> {
    let Landing { before, after, .. } = &*landing;
    let mut parents: BTreeSet<_> =
        before.keys().chain(&landing.given.rules.locks).filter_map(RelPath::parent).collect();
    parents.extend(after.keys().map(|path| landing.anchor(path)));
    parents.iter().try_for_each(|dir| landing.visit(dir).map(drop).map_err(at(dir)))?;
    for (path, stat) in landing.before.iter().filter(|(path, _)| !landing.stays(path)) {
        if !stat.shares_mount_with(landing.parent(&path.parent().unwrap_or_default())?) {
            return Err(at(path)(io::Error::other("it is a mount point, which cannot be moved or removed")));
        }
    }
    Ok(())
}

/// Makes a new node of each existing one that cannot be used itself: because it would leave its domain,
/// because altering it would alter its other names, or because recovery could not tell it from what it replaces.
fn copy_what_cannot_move(landing: &mut Landing) -> io::Result<()> {
    for (from, to) in landing.survivors.clone() {
        let (Some(stat), Some(node)) = (landing.before.get(&from), landing.after.get(&to)) else { continue };
        let Body::Existing { altered } = node.body else { continue };
        let moves = !landing.stays(&from);
        let crosses = landing.crosses(&from, &to)?;
        let replaced = landing.place_in_tree(&to).and_then(|place| landing.before.get(&place));
        let meets_itself = moves && replaced.is_some_and(|other| other.ino == stat.ino);
        let shared = stat.nlink > 1 && (altered != Altered::default() || meets_itself);
        let body = match stat.kind() {
            Kind::Dir if crosses => return Err(at(&from)(io::Error::other("it cannot move to another mount"))),
            Kind::File if crosses || shared => Body::File { content: Content::Stored(from.clone()), size: stat.size },
            Kind::Symlink if crosses || shared => Body::Symlink { target: landing.dir.read_link(&from)? },
            Kind::Special if crosses || shared => Body::Special { rdev: stat.rdev },
            _ => continue,
        };
        let copy = Node { body, meta: merged(&landing.meta(&from, stat)?, &node.meta, altered), ..node.clone() };
        landing.survivors.remove(&from);
        landing.copies.insert(to.clone());
        landing.after.insert(to, copy);
    }
    Ok(())
}
