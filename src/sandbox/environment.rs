//! The environment variables that a sandboxed step inherits. They name a directory, a locale or an author, and hold no
//! secret.

use std::ffi::OsStr;

use super::options::Sandbox;
use super::reserved::can_be_home;
use crate::error::{Error, Result};
use crate::git::Variables;
use crate::report::sentence;

/// These name the home directory, and directories in which toolchains keep their caches. Writes to them go to a
/// throwaway layer.
pub const HOMES: [&str; 13] = [
    "HOME",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "XDG_STATE_HOME",
    "CARGO_HOME",
    "RUSTUP_HOME",
    "GOPATH",
    "GOCACHE",
    "GOMODCACHE",
    "GRADLE_USER_HOME",
    "NVM_DIR",
    "PYENV_ROOT",
];

/// These name what is shown read-only: toolchains, settings, and the certificates that TLS clients trust.
pub const SOURCES: [&str; 13] = [
    "GOROOT",
    "JAVA_HOME",
    "VIRTUAL_ENV",
    "GIT_CONFIG_GLOBAL",
    "GIT_CONFIG_SYSTEM",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "PIP_CERT",
];

const GENERAL: [&str; 11] =
    ["PATH", "USER", "LOGNAME", "SHELL", "TERM", "COLORTERM", "NO_COLOR", "LANG", "LANGUAGE", "TZ", "CI"];
const TOOLS: [&str; 4] = ["RUSTUP_TOOLCHAIN", "PYENV_VERSION", "EMAIL", "GIT_CONFIG_NOSYSTEM"];
/// These are removed later, unless `--keep-git-env` is given.
const REPOSITORY: [&str; 5] = ["GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX"];
const PREFIXES: [&str; 3] = ["LC_", "GIT_AUTHOR_", "GIT_COMMITTER_"];

impl Sandbox {
    /// What steps get of this process's environment, and of [`Sandbox::env`].
    pub(crate) fn variables(&self) -> Variables {
        let mut variables: Variables = std::env::vars_os().filter(|(name, _)| is_allowed(name)).collect();
        let asked = self.env.iter().map(|(name, value)| (name, value.clone().or_else(|| std::env::var_os(name))));
        variables.extend(asked.filter_map(|(name, value)| Some((name.clone(), value?))));
        let home = variables.get(OsStr::new("HOME"));
        if !home.is_some_and(|home| can_be_home(home.as_ref())) {
            variables.insert("HOME".into(), "/tmp".into());
        }
        variables
    }

    /// Names what it was asked for and cannot give.
    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        let unset = self.env.iter().filter(|(name, value)| value.is_none() && std::env::var_os(name).is_none());
        let unset = sentence("--env passes nothing for what is not set", unset.map(|(it, _)| it.display().to_string()));
        unset
            .into_iter()
            .chain(sentence("--add-file leaves this machine's own files as they are", self.blocked_files()))
    }

    pub(super) fn check_names(&self) -> Result<()> {
        match self.env.iter().find(|(name, _)| name.is_empty() || name.as_encoded_bytes().contains(&b'=')) {
            Some((name, _)) => Err(Error::usage(format!("{name:?} is not the name of a variable"))
                .with_hint("write `--env NAME` or `--env NAME=VALUE`")),
            None => Ok(()),
        }
    }
}

fn is_allowed(name: &OsStr) -> bool {
    let mut listed = [&HOMES[..], &SOURCES, &GENERAL, &TOOLS, &REPOSITORY].into_iter().flatten();
    listed.any(|listed| name == *listed)
        || PREFIXES.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}
