//! Reading a config file's text. Whatever lies at the path, this neither blocks nor reads without limit.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use super::document::Document;
use super::setting::{Options, Owner, Place};
use crate::cli::output::Failure;

const MAX_BYTES: u64 = 1 << 20;

/// A file that does not exist reads as an empty one.
pub fn read(path: &Path, owner: Owner, options: &Options) -> Result<Document, Failure> {
    let bytes = match bytes(path, owner) {
        Ok(bytes) => bytes,
        Err(cause) if is_absent(path, &cause) => return Ok(Document::default()),
        Err(cause) => {
            let hint = "put a TOML file of your own there, of 1 MiB at most, or remove it";
            return Err(Failure::usage(format!("cannot use {}: {cause}", path.display()), hint));
        }
    };
    let text = std::str::from_utf8(&bytes).map_err(|cause| {
        let line = bytes[..cause.valid_up_to()].split(|byte| *byte == b'\n').count();
        Place { file: path.into(), line }.fault("this is not UTF-8", "save the file as UTF-8")
    })?;
    Document::parse(text, path, owner, options)
}

pub fn is_missing(path: &Path) -> bool {
    path.symlink_metadata().is_err_and(|cause| cause.kind() == ErrorKind::NotFound)
}

/// A home directory that cannot be searched counts as having no config. It is another user's, inherited through `su`
/// or a container's environment.
fn is_absent(path: &Path, cause: &io::Error) -> bool {
    match cause.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::PermissionDenied => {
            path.symlink_metadata().is_err()
        }
        _ => false,
    }
}

fn bytes(path: &Path, owner: Owner) -> io::Result<Vec<u8>> {
    let refuse = |why| Err(io::Error::other(why));
    let no_follow = if owner == Owner::Tree { libc::O_NOFOLLOW } else { 0 };
    let file = match File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY | no_follow).open(path) {
        Err(_) if owner == Owner::Tree && path.is_symlink() => return refuse("it is a symlink"),
        opened => opened?,
    };
    let status = file.metadata()?;
    if !status.is_file() {
        return refuse("it is not a regular file");
    }
    // Anybody can leave a file in a directory such as /tmp.
    if owner == Owner::Tree
        && status.uid() != rustix::process::geteuid().as_raw()
        && status.uid() != path.with_file_name(".").metadata()?.uid()
    {
        return refuse("it belongs neither to you nor to the tree's owner");
    }
    let mut bytes = Vec::new();
    if file.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return refuse("it is larger than 1 MiB");
    }
    Ok(bytes)
}
