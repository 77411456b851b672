//! The options of a sandbox.

use std::ffi::OsString;
use std::path::PathBuf;

use super::proxy::Rules;
use crate::error::Result;

/// Confinement for every step of an attempt. By default they can write only to the attempt's layer and to throwaway
/// space, and can reach no network, credential store or process outside. `docs/threat-model.md` has the threat model.
///
/// A path is absolute, or relative to the directory from which the tree was found.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Sandbox {
    /// Share the host's network.
    pub net: bool,
    /// Also show these paths, read-only.
    pub read: Vec<PathBuf>,
    /// Also show these paths, and let writes to them take effect at once, outside the attempt.
    pub write: Vec<PathBuf>,
    /// Hide these paths, inside the tree or outside it.
    pub hide: Vec<PathBuf>,
    /// Also pass these variables: with the given value, or else with ours.
    pub env: Vec<(OsString, Option<OsString>)>,
    /// Reach these hosts through a proxy. Each is `HOST` for ports 80 and 443, or `HOST:PORT`. `*.example.com` is any
    /// name below that. With `net` there is no proxy.
    pub allow_hosts: Vec<String>,
    /// Make these ports of the host's loopback appear on the sandbox's.
    pub allow_ports: Vec<u16>,
    /// Keep what steps write to the home directory, for as long as the attempt lasts. It never lands.
    pub keep_home: bool,
    /// Show these files beneath `/etc` with this text, read-only, unless the host has them.
    pub add_files: Vec<(PathBuf, String)>,
}

impl Sandbox {
    /// What its proxy allows; `None` if it needs none.
    pub(crate) fn proxy_rules(&self) -> Result<Option<Rules>> {
        Ok(Some(Rules::new(&self.allow_hosts, &self.allow_ports)?).filter(|rules| !rules.is_empty() && !self.net))
    }
}
