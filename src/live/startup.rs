//! What a client tells a new server on its stdin, and the server's answer. Both are JSON.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::attempt::{AttemptOptions, HostOptions, Protection, Retention, Tree, TreeOptions};
use crate::error::Result;
use crate::sandbox::Sandbox;
use crate::socket::Refusal;

/// The first argument of a server. The attempt's name and the tree follow, for `ps` alone.
pub const SERVE_FLAG: &str = "--serve-live-attempt";

/// Paths are strings here, so that any of them can be serialised.
#[derive(Serialize, Deserialize)]
pub struct Startup {
    start: OsString,
    tree: OsString,
    state_dir: OsString,
    retention: (usize, Duration, u64, Duration, u64),
    name: Option<String>,
    cover: Vec<OsString>,
    sandbox: Option<SandboxOptions>,
    keep_git_env: bool,
    elsewhere: bool,
    max_size: Option<u64>,
    max_files: Option<u64>,
    mount: Option<OsString>,
    protection: Protection,
    must_exist: bool,
}

#[derive(Serialize, Deserialize)]
struct SandboxOptions {
    net: bool,
    /// To read, to write and to hide.
    paths: [Vec<OsString>; 3],
    env: Vec<(OsString, Option<OsString>)>,
    allow_hosts: Vec<String>,
    allow_ports: Vec<u16>,
    keep_home: bool,
    add_files: Vec<(OsString, String)>,
}

#[derive(Serialize, Deserialize)]
pub struct Started {
    pub name: String,
    pub warnings: Vec<String>,
}

pub type Answer = Result<Started, Refusal>;

impl Startup {
    pub fn new(tree: &Tree, HostOptions { attempt, mount, protection, must_exist }: HostOptions) -> Self {
        let Retention { count, age, size, trash_age, trash_size } = tree.retention;
        let AttemptOptions { name, cover, sandbox, keep_git_env, elsewhere, max_size, max_files, .. } = attempt;
        let sandbox =
            sandbox.map(|Sandbox { net, read, write, hide, env, allow_hosts, allow_ports, keep_home, add_files }| {
                let paths = [read, write, hide].map(|paths| paths.into_iter().map(Into::into).collect());
                let add_files = add_files.into_iter().map(|(path, text)| (path.into(), text)).collect();
                SandboxOptions { net, paths, env, allow_hosts, allow_ports, keep_home, add_files }
            });
        Self {
            start: tree.start.clone().into(),
            tree: tree.path().into(),
            state_dir: tree.store.state_dir().into(),
            retention: (count, age, size, trash_age, trash_size),
            name,
            cover: cover.into_iter().map(Into::into).collect(),
            sandbox,
            keep_git_env,
            elsewhere,
            max_size,
            max_files,
            mount: mount.map(|dir| tree.start.join(dir).into()),
            protection,
            must_exist,
        }
    }

    pub fn open(self) -> Result<(Tree, HostOptions)> {
        let Self { name, keep_git_env, elsewhere, max_size, max_files, protection, must_exist, .. } = self;
        let (count, age, size, trash_age, trash_size) = self.retention;
        let retention = Retention { count, age, size, trash_age, trash_size };
        let options = TreeOptions { tree: Some(self.tree.into()), state_dir: Some(self.state_dir.into()), retention };
        let sandbox =
            self.sandbox.map(|SandboxOptions { net, paths, env, allow_hosts, allow_ports, keep_home, add_files }| {
                let [read, write, hide] = paths.map(|paths| paths.into_iter().map(PathBuf::from).collect());
                let add_files = add_files.into_iter().map(|(path, text)| (path.into(), text)).collect();
                Sandbox { net, read, write, hide, env, allow_hosts, allow_ports, keep_home, add_files }
            });
        let cover = self.cover.into_iter().map(Into::into).collect();
        let attempt =
            AttemptOptions { name, cover, sandbox, keep_git_env, elsewhere, max_size, max_files, ..Default::default() };
        let mount = self.mount.map(Into::into);
        Ok((Tree::find(self.start, &options)?, HostOptions { attempt, mount, protection, must_exist }))
    }
}
