//! Keeps the inode of a directory that was removed and made again, so that a shell or a watcher in it stays in the tree.

use std::io;

use super::ResolvedRoot;
use crate::change::{Altered, Body, Node};
use crate::commit::disk::errors::at;
use crate::commit::disk::metadata::is_security_label;
use crate::sys::stat::Kind;

/// Reuses each removed directory as the new directory in its place. Its entries then change one by one.
pub fn keep_directories(resolved: &mut ResolvedRoot) -> io::Result<()> {
    let us = rustix::process::geteuid();
    let made = resolved.after.iter().filter(|(_, node)| node.body == Body::Dir);
    // Parents come first, and keeping one gives its entries a place in the tree.
    for path in made.map(|(path, _)| path.clone()).collect::<Vec<_>>() {
        let place = resolved.place_in_tree(&path).filter(|place| !resolved.survivors.contains_key(place));
        let Some((place, node)) = place.zip(resolved.after.get(&path)) else { continue };
        let Some(stat) = resolved.before.get(&place).filter(|stat| stat.kind() == Kind::Dir) else { continue };
        let (old, mut meta) = (resolved.meta(&place, stat).map_err(at(&place))?, node.meta.clone());
        for (name, value) in old.xattrs.iter().filter(|(name, _)| is_security_label(name)) {
            meta.xattrs.entry(name.clone()).or_insert_with(|| value.clone());
        }
        let is_ours = us.is_root() || us.as_raw() == old.uid;
        let altered = Altered {
            mode: meta.mode != old.mode,
            owner: is_ours && (meta.uid, meta.gid) != (old.uid, old.gid),
            xattrs: meta.xattrs != old.xattrs,
            times: is_ours,
        };
        // Only its owner could give it the new mode or attributes.
        if is_ours || !altered.beyond_times() {
            let kept = Node { body: Body::Existing { altered }, meta, from: Some(place.clone()), ..node.clone() };
            resolved.after.insert(path.clone(), kept);
            resolved.survivors.insert(place, path);
        }
    }
    resolved.forget_anchors();
    Ok(())
}
