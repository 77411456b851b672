//! The options of a sandbox.

use std::ffi::OsString;
use std::path::PathBuf;

/// Confinement for every step of an attempt. By default they can write only to the attempt's layer and to throwaway
/// space, and can reach no network, credential store or process outside. `docs/threat-model.md` has the threat model.
///
/// A path is absolute, or relative to the directory from which the tree was found.
#[derive(Clone, Debug, Default)]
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
}
