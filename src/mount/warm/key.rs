//! The key of a warm mount: a hash of everything that its caches depend on, and that no watch reports.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::change::{Root, Version, digest};
use crate::mount::options::MountOptions;
use crate::sandbox::Visibility;
use crate::sys::dir::Dir;
use crate::sys::mounts;
use crate::sys::stat::Stat;

/// A mount serves only a run with the key of the run that parked it.
pub fn of(roots: &[PathBuf], options: &MountOptions, visibility: Option<&Visibility>) -> io::Result<String> {
    let binary = Version::from(&Stat::of(rustix::fs::open(
        "/proc/self/exe",
        rustix::fs::OFlags::PATH | rustix::fs::OFlags::CLOEXEC,
        rustix::fs::Mode::empty(),
    )?)?);
    let namespaces =
        ["user", "pid", "mnt"].map(|kind| Some(std::fs::metadata(format!("/proc/self/ns/{kind}")).ok()?.ino()));
    let ids = (rustix::process::geteuid(), rustix::process::getegid(), rustix::process::getgroups()?);
    let capabilities = rustix::thread::capabilities(None)?.effective;
    let sandbox = options.sandbox.map(|sandbox| (sandbox.net, &sandbox.read, &sandbox.write));
    let mut facts = format!("{binary:?} {namespaces:?} {ids:?} {capabilities:?} {sandbox:?}");
    let mounts = mounts::list()?;
    for root in roots {
        let place = (Root::at(root)?, Stat::of(Dir::open(root)?)?.mount, mounts::flags_at(root)?);
        let hidden = Vec::from_iter(visibility.iter().flat_map(|visibility| visibility.hidden_in(root)));
        let within = Vec::from_iter(mounts.iter().filter(|mount| mount.point.starts_with(root)));
        facts += &format!("{place:?} {hidden:?} {within:?}");
    }
    Ok(format!("{:032x}", digest(facts.as_bytes())))
}
