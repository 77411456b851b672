//! The machine's mounts, as `/proc/self/mountinfo` lists them.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use rustix::fs::StatVfsMountFlags;

/// A tmpfs whose source has this prefix renames the mount that covers it: the rest counts as that one's source. A mount
/// that is used again cannot change its own.
pub const LABEL_PREFIX: &str = "overlay-run:";

#[derive(Debug)]
pub struct Mount {
    pub id: u64,
    parent: u64,
    device: Vec<u8>,
    /// The directory of the filesystem that is mounted: mountinfo's "root" field.
    part: PathBuf,
    pub point: PathBuf,
    /// The type of its filesystem.
    pub kind: Vec<u8>,
    /// With the kernel's escapes left in.
    pub source: Vec<u8>,
}

pub fn list() -> io::Result<Vec<Mount>> {
    const FILE: &str = "/proc/self/mountinfo";
    let explain = |error: io::Error| io::Error::new(error.kind(), format!("{FILE}: {error}"));
    std::fs::read(FILE).map(|text| parse(&text)).map_err(explain)
}

/// The flags of the mount that holds `path`. The error is nix's, whose text includes the errno's name.
pub fn flags_at(path: &Path) -> nix::Result<StatVfsMountFlags> {
    rustix::fs::statvfs(path).map(|found| found.f_flag).map_err(|errno| Errno::from_raw(errno.raw_os_error()))
}

pub fn parse(text: &[u8]) -> Vec<Mount> {
    let mount = |line: &[u8]| {
        let mut fields = line.split(|&byte| byte == b' ');
        let mut number = || str::from_utf8(fields.next()?).ok()?.parse().ok();
        let (id, parent) = (number()?, number()?);
        let (device, part, point) = (fields.next()?.into(), unescape(fields.next()?), unescape(fields.next()?));
        let mut filesystem = fields.skip_while(|field| *field != b"-").skip(1).map(Vec::from);
        let [kind, source] = [(); 2].map(|()| filesystem.next().unwrap_or_default());
        Some(Mount { id, parent, device, part, point, kind, source })
    };
    let mut mounts = Vec::from_iter(text.split(|&byte| byte == b'\n').filter_map(mount));
    let label = |mount: &Mount| Some((mount.id, mount.source.strip_prefix(LABEL_PREFIX.as_bytes())?.to_vec()));
    for (id, label) in Vec::from_iter(mounts.iter().filter_map(label)) {
        mounts.iter_mut().filter(|mount| mount.parent == id).for_each(|mount| mount.source = label.clone());
    }
    mounts
}

fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        path.extend(str::from_utf8(digits).ok().and_then(|digits| u8::from_str_radix(digits, 8).ok()));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

/// `dir`, and every other path at which a bind mount shows it or a part of it.
pub fn paths_to(dir: &Path, mounts: &[Mount]) -> Vec<PathBuf> {
    // Of mounts at one point, the last is on top.
    let holder = mounts.iter().filter(|mount| dir.starts_with(&mount.point));
    let holder = holder.max_by_key(|mount| mount.point.as_os_str().len());
    let own = holder.and_then(|mount| Some((&mount.device, mount.part.join(dir.strip_prefix(&mount.point).ok()?))));
    let within = mounts.iter().filter(|mount| mount.point.starts_with(dir));
    let mut paths = vec![dir.to_owned()];
    for (device, part) in own.into_iter().chain(within.map(|mount| (&mount.device, mount.part.clone()))) {
        for other in mounts.iter().filter(|other| other.device == *device) {
            match part.strip_prefix(&other.part) {
                Ok(rest) => paths.push(other.point.components().chain(rest.components()).collect()),
                Err(_) if other.part.starts_with(&part) => paths.push(other.point.clone()),
                Err(_) => {}
            }
        }
    }
    paths.sort();
    paths.dedup_by(|later, earlier| later.starts_with(earlier));
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bind_mounts_above_within_and_beneath_a_directory_all_lead_to_it() {
        let mounts = parse(
            br"1 0 8:1 / / rw
2 1 8:1 /home /mnt/all\040homes rw
3 1 8:1 /home/me/app/src /srv/src rw
4 1 8:1 /home/me/apple /srv/apple rw
5 1 8:2 /cache /home/me/app/target rw
6 1 8:2 / /disk rw",
        );
        let expected = ["/disk/cache", "/home/me/app", "/mnt/all homes/me/app", "/srv/src"];
        assert_eq!(paths_to(Path::new("/home/me/app"), &mounts), expected.map(PathBuf::from));
    }
}
