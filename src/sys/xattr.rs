//! Reading extended attributes.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;

use rustix::io::Errno;

use super::dir::path_of;

/// Extended attributes by name.
pub type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

/// The access list that a directory hands down to what is made in it.
pub const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";

pub fn has_default_acl(dir: impl AsFd) -> bool {
    rustix::fs::getxattr(path_of(dir.as_fd()), DEFAULT_ACL, &mut [0u8; 0]).is_ok()
}

/// Every attribute of `node` that we may read. `node` may be an `O_PATH` descriptor.
pub fn read_all(node: impl AsFd) -> io::Result<Xattrs> {
    let node = node.as_fd();
    // Asking by descriptor is several times quicker, and nearly always finds none.
    if rustix::fs::flistxattr(node, &mut [0u8; 1]) == Ok(0) {
        return Ok(Xattrs::new());
    }
    let path = path_of(node);
    let names = match fetch(|buffer| rustix::fs::listxattr(&path, buffer)) {
        Err(Errno::OPNOTSUPP) => Vec::new(),
        names => names?,
    };
    let mut all = Xattrs::new();
    for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        match fetch(|buffer| rustix::fs::getxattr(&path, name, buffer)) {
            Ok(value) => drop(all.insert(name.to_vec(), value)),
            Err(Errno::NODATA | Errno::ACCESS | Errno::PERM | Errno::OPNOTSUPP) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(all)
}

/// The bytes that `call` gives: few as a rule, and never more than the kernel's limit.
fn fetch(call: impl Fn(&mut [u8]) -> Result<usize, Errno>) -> Result<Vec<u8>, Errno> {
    let with_room = |room| {
        let mut buffer = vec![0; room];
        call(&mut buffer).map(|length| buffer[..length].to_vec())
    };
    match with_room(1024) {
        Err(Errno::RANGE) => with_room(64 * 1024),
        fetched => fetched,
    }
}
