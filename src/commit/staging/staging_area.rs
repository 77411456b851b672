//! Makes a staging area on each mount that a commit renames within, and opens the places that a journal names.

use std::io::{self, Write};
use std::sync::Arc;

use foldhash::HashMap;
use rustix::fs::Access;
use rustix::io::Errno;

use crate::change::{RelPath, Root};
use crate::commit::disk::errors::{at, is_unsupported, lacks_links, present};
use crate::commit::disk::metadata::Attr;
use crate::commit::disk::{Entry, Writer};
use crate::commit::journal::{INTENT, Intent, Place, SLOTS, Slot, TreePath};
use crate::commit::resolved::directory_moves::is_on_overlayfs;
use crate::commit::resolved::{RenameDomain, ResolvedRoot};
use crate::error::{Error, Result};
use crate::sys::dir::{Dir, is_absent, path_of};
use crate::sys::stat::Stat;
use crate::sys::xattr::{DEFAULT_ACL, has_default_acl, policy_of};

/// Opens a root, if it is still the directory that it was.
pub fn open_root(root: &Root) -> Result<Dir> {
    let path = root.path().display();
    let open = || Dir::open(root.path()).and_then(|dir| Ok((Root::at(&path_of(&dir))?, dir)));
    // Overlayfs gives a directory a new birth time when it copies it up, at the first write beneath it.
    let same_birth =
        |now: &Root, dir: &Dir| now.born.zip(root.born).is_none_or(|(now, then)| now == then) || is_on_overlayfs(dir);
    match open() {
        Ok((now, dir)) if now.ino == root.ino && same_birth(&now, &dir) => Ok(dir),
        Err(error) if !is_absent(&error) => {
            Err(Error::failed(format!("cannot open {path}: {error}")).with_source(error))
        }
        Err(_) => Err(Error::failed(format!("{path} has been moved or removed since these changes were made"))
            .with_hint(
                "move it back; or make it again with `mkdir`, and add --force; or name the other paths after `--`",
            )),
        Ok(_) => Err(Error::failed(format!("{path} has been moved or replaced since these changes were made"))
            .with_hint("move the original directory back, or `overlay-run commit --merge` to apply them to this one")),
    }
}

/// A name in an open directory.
pub struct OpenEntry {
    pub dir: Arc<Dir>,
    pub name: Vec<u8>,
}

impl OpenEntry {
    pub fn entry(&self) -> Entry<'_> {
        (&self.dir, &self.name)
    }

    pub fn stat(&self) -> io::Result<Option<Stat>> {
        self.dir.stat(&self.name)
    }
}

/// The open roots and staging areas of a commit. After a crash, any of them may be gone.
pub struct OpenDirs {
    pub roots: Vec<Option<Arc<Dir>>>,
    pub areas: Vec<Option<Arc<Dir>>>,
}

impl OpenDirs {
    pub fn open(intent: &Intent, pending: &Dir) -> io::Result<Self> {
        let roots = intent.roots.iter().map(|root| open_root(root).ok().map(Arc::new)).collect();
        let mut open_dirs = Self { roots, areas: vec![present(pending.dir(SLOTS.as_bytes()))?.map(Arc::new)] };
        for host in &intent.hosts {
            let folder = TreePath { root: host.root, path: host.path.join(intent.folder_name().as_bytes()) };
            open_dirs.areas.push(open_dirs.dir(&folder)?.map(Arc::new));
        }
        Ok(open_dirs)
    }

    pub fn root(&self, tree_path: &TreePath) -> Option<&Dir> {
        self.roots.get(tree_path.root)?.as_deref()
    }

    pub fn dir(&self, tree_path: &TreePath) -> io::Result<Option<Dir>> {
        self.root(tree_path).map_or(Ok(None), |root| present(root.dir(&tree_path.path)))
    }

    pub fn slot(&self, slot: Slot) -> Option<OpenEntry> {
        Some(OpenEntry { dir: self.areas.get(slot.area)?.clone()?, name: slot.name().into() })
    }

    pub fn tree_path(&self, tree_path: &TreePath) -> io::Result<Option<OpenEntry>> {
        let Some((path, name)) = tree_path.path.split() else { return Ok(None) };
        Ok(self
            .dir(&TreePath { root: tree_path.root, path })?
            .map(|dir| OpenEntry { dir: Arc::new(dir), name: name.into() }))
    }

    /// `None` unless the directory of `place` is where the plan has it.
    pub fn place(&self, place: &Place) -> io::Result<Option<OpenEntry>> {
        match place {
            Place::Slot(slot) => Ok(self.slot(*slot)),
            Place::Tree { tree_path, parent } => match self.tree_path(tree_path)? {
                Some(open_entry) if open_entry.dir.identity()?.1 == *parent => Ok(Some(open_entry)),
                _ => Ok(None),
            },
        }
    }
}

/// Hands out the slots of a commit that is being prepared.
pub struct StagingAreas {
    pub open_dirs: OpenDirs,
    by_domain: HashMap<RenameDomain, usize>,
    can_exchange: HashMap<usize, bool>,
    slots: u64,
}

impl StagingAreas {
    /// Makes a staging area in each rename domain that the changes need. Areas inside the roots are recorded in
    /// `intent` first. With `in_roots`, the state directory is assumed to be out of reach of renames.
    pub fn make(
        writer: &Writer,
        pending: &Dir,
        intent: &mut Intent,
        resolved_roots: &[ResolvedRoot],
        in_roots: bool,
    ) -> io::Result<Self> {
        let home = writer.make_dir((pending, SLOTS.as_bytes()))?;
        let home_domain = domain_of(&home)?;
        let mut found: HashMap<RenameDomain, Option<usize>> =
            HashMap::from_iter((!in_roots).then_some((home_domain, Some(0))));
        let mut hosts = Vec::new();
        for (root, resolved) in resolved_roots.iter().enumerate() {
            let dirs = resolved.departures().filter_map(|(path, _)| path.parent());
            let dirs = dirs.chain(resolved.arrivals().map(|(path, _)| resolved.anchor(path)));
            for dir in dirs.chain(resolved.locks().map(|(_, dir)| dir)) {
                let domain = resolved.domain(&dir)?;
                let area = found.entry(domain).or_default();
                if area.is_none()
                    && let Some((path, host)) = host(resolved, &dir, domain)?
                {
                    intent.hosts.push(TreePath { root, path });
                    hosts.push(host);
                    *area = Some(hosts.len());
                }
            }
        }
        // Some renames between the domains of one mount do work, so the state directory is worth a try.
        let or_home = |(domain, area): (RenameDomain, Option<usize>)| {
            Some((domain, area.or((domain.0 == home_domain.0).then_some(0))?))
        };
        let Some(by_domain) = found.into_iter().map(or_home).collect() else {
            return Err(io::Error::other(
                "the changes are on another mount than the state directory, with no writable directory to stage them in",
            ));
        };
        let mut areas = vec![Some(Arc::new(home))];
        if !hosts.is_empty() {
            writer.publish((pending, INTENT.as_bytes()), Intent::MAGIC, intent)?;
        }
        for host in &hosts {
            let area = writer.make_dir((host, intent.folder_name().as_bytes()))?;
            // Keeps `git add` and `git clean` away from it.
            writer.create((&area, b".gitignore"), |mut file| file.write_all(b"*\n"))?;
            areas.push(Some(Arc::new(area)));
        }
        // A staged node must not inherit an ACL from the staging area.
        for area in areas.iter().flatten().filter(|area| has_default_acl(area)) {
            writer.set(area, &Attr::Xattr { name: DEFAULT_ACL.into(), value: None })?;
        }
        let roots = resolved_roots.iter().map(|resolved| Some(resolved.dir.clone())).collect();
        Ok(Self { open_dirs: OpenDirs { roots, areas }, by_domain, can_exchange: HashMap::default(), slots: 0 })
    }

    /// An unused slot in the domain of the tree's directory `dir`.
    pub fn slot_for(&mut self, resolved: &ResolvedRoot, dir: &RelPath) -> io::Result<Slot> {
        let area = *self.by_domain.get(&resolved.domain(dir)?).ok_or(Errno::XDEV)?;
        self.slots += 1;
        Ok(Slot { area, number: self.slots })
    }

    pub fn open_entry(&self, slot: Slot) -> io::Result<OpenEntry> {
        Ok(self.open_dirs.slot(slot).ok_or(Errno::NOENT)?)
    }

    /// Whether the filesystem of `slot` supports `RENAME_EXCHANGE`. It is probed once for each area.
    pub fn can_exchange(&mut self, writer: &Writer, slot: Slot) -> io::Result<bool> {
        if let Some(&known) = self.can_exchange.get(&slot.area) {
            return Ok(known);
        }
        let dir = self.open_entry(slot)?.dir;
        let probes: [Entry; 2] = [(&dir, b"probe.a"), (&dir, b"probe.b")];
        // A symlink is the cheapest thing to make, since it needs no sync.
        probes.iter().try_for_each(|&probe| match writer.symlink(probe, b".") {
            Err(error) if lacks_links(&error) => writer.create(probe, |_| Ok(())).map(drop),
            done => done,
        })?;
        let can = match writer.exchange(probes[0], probes[1]) {
            Err(error) if is_unsupported(&error) => false,
            done => done.map(|()| true)?,
        };
        probes.iter().try_for_each(|&probe| writer.remove(probe))?;
        self.can_exchange.insert(slot.area, can);
        Ok(can)
    }
}

fn domain_of(dir: &Dir) -> io::Result<RenameDomain> {
    Ok((Stat::of(dir)?.mount, policy_of(dir, b"")))
}

/// Chooses a writable directory of `domain` that the commit does not move, to hold a staging folder. It prefers the
/// root's `.git`, which `git clean` never enters, and then the topmost directory at or above `dir`.
fn host(resolved: &ResolvedRoot, dir: &RelPath, domain: RenameDomain) -> io::Result<Option<(RelPath, Dir)>> {
    let stays = |path: &RelPath| resolved.stays(path) && !resolved.emptied.contains_key(path);
    let fits = |host: &Dir| {
        domain_of(host).map(|found| found == domain && rustix::fs::access(path_of(host), Access::WRITE_OK).is_ok())
    };
    let sheltered = RelPath::root().join(b".git");
    if let Ok(host) = resolved.dir.dir(&sheltered)
        && stays(&sheltered)
        && fits(&host)?
    {
        return Ok(Some((sheltered, host)));
    }
    let upwards: Vec<_> = std::iter::once(dir.clone()).chain(dir.ancestors()).collect();
    for path in upwards.into_iter().rev().take_while(|path| resolved.stays(path)) {
        let host = resolved.dir.dir(&path).map_err(at(&path))?;
        if fits(&host)? {
            return Ok(Some((path, host)));
        }
    }
    Ok(None)
}
